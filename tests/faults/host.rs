//! What happens to the process that hosts an engine: it forks, or a poller panics.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use spinlane::{
    Buf, Drive, Engine, ErrorKind, Fault, Message, Place, Pool, Rejection, Revoke, Rights, Write,
};

use crate::load::{BYTES, Load, Target, await_bytes, await_loss, exchange, write_canary};
use crate::support::{
    Memory, PATIENCE, Setup, Side, TestPort, are_cold_threads_at_rest, fill, pair, verify,
};

everywhere! {
    a_forked_child_cannot_hurt_its_parent,
    a_forked_child_keeps_no_connection_open,
    a_killed_engine_is_missed_at_once_and_frees_its_port_though_its_fork_lives,
    #[cfg(feature = "testkit")]
    a_panic_in_a_poller_fails_its_tokens_and_spares_the_host,
}

/// A fork of this process, which is killed when this is dropped.
struct Fork(libc::pid_t);

impl Fork {
    fn run(body: impl FnOnce()) -> Self {
        // SAFETY: The child never returns into the test, and glibc keeps its allocator usable.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "cannot fork");
        if pid == 0 {
            // The test's own output is captured in memory that the parent does not share.
            let report =
                |text: String| std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
            let outcome = catch_unwind(AssertUnwindSafe(body));
            if let Err(panic) = &outcome {
                report(format!("the fork panicked: {:?}\n", panic.downcast_ref::<String>())).ok();
            }
            // SAFETY: It ends the child, and runs nothing of the parent's.
            unsafe { libc::_exit(outcome.is_err().into()) };
        }
        Self(pid)
    }

    /// Waits for it to end, and returns its raw status.
    fn status(self, side: &mut Side) -> i32 {
        let mut status = 0;
        // SAFETY: The process is our own child, and `status` is writable.
        let mut has_ended = || unsafe { libc::waitpid(self.0, &mut status, libc::WNOHANG) } != 0;
        side.until("the fork ends", |_| has_ended());
        std::mem::forget(self);
        status
    }
}

impl Drop for Fork {
    fn drop(&mut self) {
        // SAFETY: The process is one that this test forked, and has not been waited for.
        unsafe {
            libc::kill(self.0, libc::SIGKILL);
            libc::waitpid(self.0, std::ptr::null_mut(), 0);
        }
    }
}

/// In a fork: tries every kind of handle, and then drops them all.
fn use_and_drop(side: &mut Side, load: &Load, target: &Target, (pool, buf): (&Pool, &Buf)) {
    let Side { engine, peer, port, their_address, .. } = side;
    let closed = [
        engine.port(1).err(),
        engine.connect(*their_address, PATIENCE).err(),
        engine.accept(PATIENCE).err(),
        engine.myself().err(),
        engine.allocate(1, Place::Host).err(),
        engine.adopt(vec![0]).err(),
        engine.pool(1, 1, Place::Host).err(),
    ];
    assert_eq!(closed.map(|error| error.map(|error| error.kind())), [Some(ErrorKind::Closed); 7]);
    assert!(engine.peers().is_empty() && engine.peer(peer.id()).is_none());
    assert!(engine.next_event(PATIENCE).is_none() && engine.metrics().peers.is_empty());

    let forked = [
        port.submit(Message::bytes(peer, b"from the fork")).unwrap_err().reason,
        port.submit(Write::new(&target.region, &load.remote)).unwrap_err().reason,
        port.submit(Revoke::new(&target.grant)).unwrap_err().reason,
        port.poll(load.tokens[0]).unwrap_err(),
        port.wait(load.tokens[0], PATIENCE).unwrap_err(),
        port.cancel(load.tokens[0]).unwrap_err(),
    ];
    assert_eq!(forked, [Rejection::Forked; 6]);
    assert!(port.next(PATIENCE).is_none() && port.drain().next().is_none());

    let forked = [
        peer.grant(&target.region, Rights::WRITE).err(),
        target.region.write(0, b"from the fork").err(),
        target.region.read(0, &mut [0]).err(),
    ];
    let expected = Some(ErrorKind::Closed);
    assert_eq!(forked.map(|error| error.map(|error| error.kind())), [expected; 3]);

    // SAFETY: The fork exits without using or dropping the originals.
    let (mut buf, pool, handles) = unsafe {
        use std::ptr::read;
        (read(buf), read(pool), (read(load), read(target), read(peer), read(engine)))
    };
    buf.as_mut_slice().unwrap().fill(0);
    pool.take().unwrap().as_mut_slice().unwrap().fill(0);
    peer.close();
    engine.shutdown();
    drop((port.take(), buf, pool, handles));
}

/// In a fork: an engine of its own works.
fn start_afresh() {
    let setup = Setup::new(spinlane::Transport::Local, Drive::Inline);
    let engine: Engine = setup.builder(0).start().unwrap();
    let (me, mut port) = (engine.myself().unwrap(), TestPort::open(&engine, &setup));
    let [from, to] = [(); 2].map(|()| Memory::Engine.region(&engine, BYTES));
    fill(&from, 3);
    let grant = me.grant(&to, Rights::WRITE).unwrap();
    port.run(Write::new(&from, &me.import(grant.descriptor()).unwrap()));
    verify(&to, 3);
}

fn a_forked_child_cannot_hurt_its_parent(setup: Setup) {
    pair(
        &setup.patient(),
        |side| {
            let (target, load) = (Target::start(side), Load::without_receive(side));
            let pool = side.pool(2, 16);
            let mut buf = pool.take().unwrap();
            buf.fill(b"the parent's own").unwrap();
            side.barrier();

            // A thread that starts or ends holds a lock of `std`, which the fork's threads need.
            side.until("the cold threads rest", |_| are_cold_threads_at_rest());
            let fork = Fork::run(|| {
                use_and_drop(side, &load, &target, (&pool, &buf));
                start_afresh();
            });
            assert_eq!(fork.status(side), 0);

            assert_eq!((buf.as_slice(), pool.available()), (Some(&b"the parent's own"[..]), 1));
            side.barrier();
            carry_on(side, &load, &target);
            side.respawn();
            exchange(side);
        },
        |side| {
            if side.life() == 0 {
                let (load, target) = (Load::without_receive(side), Target::start(side));
                side.barrier();
                side.barrier();
                carry_on(side, &load, &target);
                crate::peers::await_death(side);
            }
            exchange(side);
        },
    );
}

/// Both sides call it: their loads are still running, and new work succeeds.
fn carry_on(side: &mut Side, load: &Load, target: &Target) {
    write_canary(&target.region);
    await_bytes(side, &target.region);
    side.barrier();
    for &token in load.tokens.iter().rev() {
        side.port.cancel(token).unwrap();
        assert_eq!(side.port.end(token).result, Err(Fault::Cancelled));
    }
    exchange(side);
}

fn a_forked_child_keeps_no_connection_open(setup: Setup) {
    pair(
        &setup,
        |side| {
            let _target = Target::start(side);
            let _fork = Fork::run(|| std::thread::sleep(Duration::from_secs(100)));
            let address = side.engine.local_address().unwrap();
            drop(side.port.take());
            side.engine.shutdown();
            side.barrier();
            side.setup.builder(0).listen(address).start().unwrap();
        },
        |side| {
            Load::start(side).assert_fails(side, Fault::PeerClosed);
            assert_eq!(await_loss(side), Fault::PeerClosed);
            side.barrier();
        },
    );
}

fn a_killed_engine_is_missed_at_once_and_frees_its_port_though_its_fork_lives(setup: Setup) {
    pair(
        &setup,
        |side| {
            let _fork = Fork(side.hear());
            side.partner.kill();
            assert_eq!(await_loss(side), Fault::PeerClosed);
            // The port is free once the fork has begun to run.
            let address = side.their_address;
            side.until("the port is free", |_| std::net::TcpListener::bind(address).is_ok());
        },
        |side| {
            let fork = Fork::run(|| std::thread::sleep(3 * PATIENCE));
            side.tell(&fork.0);
            crate::peers::await_death(side);
        },
    );
}

#[test]
fn a_forked_child_has_no_socket_of_the_engine_and_can_use_its_memory() {
    let sockets = || {
        let fds = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        let targets = fds.flat_map(|fd| std::fs::read_link(fd.path()));
        targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
    };
    for setup in Setup::on_host() {
        // In the child, which runs no other test.
        pair(&setup, Side::barrier, |side| {
            let region = side.region(BYTES);
            region.write(9, &[1]).unwrap();
            let byte = region.as_ptr().wrapping_add(9);
            let fork = Fork::run(|| {
                // Standard input, and the partner's copy of it.
                assert_eq!(sockets(), 2);
                // SAFETY: The region is alive, and the fork has one thread.
                unsafe { assert_eq!((byte.replace(2), byte.read_volatile()), (1, 2)) };
            });
            assert_eq!(fork.status(side), 0);
            let mut own = [0];
            region.read(9, &mut own).unwrap();
            assert_eq!(own, [1]);
            side.barrier();
        });
    }
}

#[cfg(feature = "testkit")]
pub fn a_panic_in_a_poller_fails_its_tokens_and_spares_the_host(setup: Setup) {
    pair(
        &setup,
        |side| {
            let (target, load) = (Target::start(side), Load::without_receive(side));
            side.barrier();
            side.port.panic_worker(side.engine.metrics().pollers.len() - 1);
            load.assert_fails(side, Fault::Panicked);
            write_canary(&target.region);
            assert_eq!(await_loss(side), Fault::Panicked);
            let late = side.port.submit(Message::bytes(&side.peer, b"too late"));
            assert_eq!(late.unwrap_err().reason, Rejection::Closed);
            let refused = side.engine.port(1).unwrap_err();
            assert!(refused.to_string().contains("panicked"), "{refused}");
            side.barrier();
            crate::load::verify_canary(&target.region);

            side.engine = side.setup.builder(0).start().unwrap();
            side.reopen_port();
            side.tell(&side.engine.local_address().unwrap());
            crate::peers::reconnect(side);
            exchange(side);
        },
        |side| {
            let (load, _target) = (Load::without_receive(side), Target::start(side));
            side.barrier();
            load.assert_fails(side, Fault::PeerClosed);
            side.barrier();
            side.their_address = side.hear();
            crate::peers::reconnect(side);
            exchange(side);
        },
    );
}
