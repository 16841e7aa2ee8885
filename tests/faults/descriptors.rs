//! A process that has no file descriptor free, or only a few. It is always the child.

use std::os::fd::{AsFd, OwnedFd};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spinlane::{Drive, Engine, Path, Read, Rights, Transport, Write};

use crate::load::{BYTES, exchange};
use crate::support::{PATIENCE, Setup, Side, pair, verify};

everywhere! {
    a_connection_in_a_shortage_works_or_names_it_and_costs_no_other_peer,
}

/// More than a connection needs on any transport.
const ENOUGH: usize = 12;

/// Holds all descriptors but a few, until it is dropped.
struct Shortage {
    limit: Rlimit,
    _held: Vec<OwnedFd>,
}

impl Shortage {
    fn leaving(free: usize) -> Self {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(256), ..limit }).unwrap();
        let another = || std::io::stdin().as_fd().try_clone_to_owned().ok();
        let mut held: Vec<_> = std::iter::from_fn(another).collect();
        held.truncate(held.len() - free);
        Self { limit, _held: held }
    }
}

impl Drop for Shortage {
    fn drop(&mut self) {
        setrlimit(Resource::Nofile, self.limit).unwrap();
    }
}

/// Says whether it worked.
fn connect(engine: &Engine, address: std::net::SocketAddr) -> bool {
    let outcome = engine.connect(address, PATIENCE).map(|peer| peer.close());
    outcome
        .inspect_err(|error| assert!(error.to_string().contains("open files"), "{error}"))
        .is_ok()
}

fn a_connection_in_a_shortage_works_or_names_it_and_costs_no_other_peer(setup: Setup) {
    if setup.drive == Drive::Inline {
        return;
    }
    pair(
        &setup,
        |side| {
            let third = side.setup.builder(0).start().unwrap();
            side.tell(&third.local_address().unwrap());
            let mut worked = Vec::new();
            for _ in 0..=ENOUGH {
                side.barrier();
                let inward = connect(&third, side.their_address);
                side.barrier();
                worked.push([inward, side.hear::<bool>()]);
            }
            assert_eq!([worked[0][0], worked[ENOUGH][0]], [false, true], "{worked:?}");
            assert!(worked.iter().any(|[_, outward]| !outward) && worked[ENOUGH][1], "{worked:?}");
            exchange(side);
        },
        |side| {
            let third = side.hear();
            for free in 0..=ENOUGH {
                let shortage = Shortage::leaving(free);
                side.barrier();
                side.barrier();
                side.until("the third engine has gone", |side| side.engine.peers().len() == 1);
                drop(shortage);
                let _shortage = Shortage::leaving(free);
                let worked = connect(&side.engine, third);
                side.tell(&worked);
            }
            exchange(side);
        },
    );
}

#[test]
fn a_region_is_packed_while_its_descriptor_cannot_be_taken_and_is_mapped_afterwards() {
    // Both sides write and read, so the child lends in its shortage as well as borrows.
    let half = |side: &mut Side| {
        let [source, target, back] =
            [side.filled(BYTES, 1), side.region(BYTES), side.region(BYTES)];
        let _grant = side.lend(&target, Rights::READ | Rights::WRITE);
        let remote = side.borrow();
        let paths = |side: &mut Side| {
            let write = side.port.run(Write::new(&source, &remote));
            [write.path.unwrap(), side.port.run(Read::new(&remote, &back)).path.unwrap()]
        };
        let shortage = (!side.is_first()).then(|| Shortage::leaving(0));
        side.barrier();
        let (packed, mapped) = (Path::Packed, Path::Mapped);
        assert_eq!(paths(side), if side.is_first() { [packed, mapped] } else { [mapped, packed] });
        side.barrier();
        verify(&target, 1);
        verify(&back, 1);
        drop(shortage);
        side.until("both are mapped", |side| paths(side) == [mapped; 2]);
        side.barrier();
    };
    pair(&Setup::new(Transport::Shm, Drive::Thread), half, half);
}
