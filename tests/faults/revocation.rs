//! No byte lands after a revocation. The first side owns the pages, and its child uses them.

use std::sync::Arc;
use std::time::Duration;

use spinlane::{
    Atomic, Descriptor, ErrorKind, Fault, Read, Region, Revoke, Rights, Transport, Write,
};

use crate::count;
use crate::load::{
    BYTES, Target, await_bytes, endless, exchange, pause_at_random, scattered, verify_canary,
    write_canary,
};
use crate::support::{
    GUARD, PATIENCE, Setup, Side, assert_same, contents, fill, nic_info, pair, pattern, verify,
};

everywhere! {
    writes_leave_every_canary_whole,
    a_stopped_writer_leaves_every_canary_whole,
    without_the_revocation_the_canary_breaks,
    no_read_succeeds_with_a_canary,
    no_read_of_a_stopped_reader_succeeds_with_a_canary,
    without_the_revocation_a_read_sees_the_canary,
    other_transfers_go_on,
    a_revoked_descriptor_is_of_no_use,
    a_dropped_region_is_released_only_once_it_is_quiet,
}

/// What the owner does before it writes the canary.
#[derive(Clone, Copy, PartialEq)]
pub enum Abort {
    Revoke,
    /// It stops the peer, revokes, and lets the peer go on after the canary.
    RevokeWhileStopped,
    /// Nothing, which shows that the test can see a late byte.
    Skip,
}

impl Abort {
    /// Only a peer that is stopped is ever shut out, and it waits for its new link.
    fn setup(self, setup: Setup) -> Setup {
        setup.tweak(move |builder, side| match (self, side) {
            (Self::RevokeWhileStopped, 0) => builder.grace(Duration::from_millis(20)),
            _ => builder.grace(PATIENCE),
        })
    }

    fn carry_out(self, side: &mut Side, target: &Target) {
        match self {
            Self::Revoke => target.take_back(side),
            Self::RevokeWhileStopped => {
                side.partner.stop();
                target.take_back(side);
                side.partner.resume();
            }
            Self::Skip => write_canary(&target.region),
        }
    }

    /// A stopped peer had to be shut out only if its NIC did the work, which on EFA is no write.
    fn verify_shut_outs(self, side: &Side, rights: Rights, rounds: u32) {
        let is_needed = self == Self::RevokeWhileStopped
            && side.setup.transport == Transport::Verbs
            && (rights == Rights::READ || !nic_info().is_efa());
        let shut_outs = side.engine.metrics().peers[0].shut_outs;
        assert_eq!(shut_outs, if is_needed { rounds.into() } else { 0 });
    }
}

/// Each write has begun to land and cannot finish, so each revocation falls in mid-transfer.
pub fn abort_writes(setup: Setup, abort: Abort, rounds: u32) {
    pair(
        &abort.setup(setup),
        |side| {
            let region = side.guarded(BYTES);
            for _ in 0..rounds {
                let grant = side.lend(&region, Rights::WRITE);
                let target = Target { grant, region: region.clone() };
                await_bytes(side, &region);
                abort.carry_out(side, &target);
                if abort == Abort::Skip {
                    await_bytes(side, &region);
                    target.take_back(side);
                }
                // The writer has given up, so all that it ever sent is behind us.
                side.barrier();
                verify_canary(&region);
            }
            abort.verify_shut_outs(side, Rights::WRITE, rounds);
            assert_eq!(side.engine.signal(0), 0);
        },
        |side| {
            let (source, plan) = (side.filled(BYTES, 1), endless());
            for _ in 0..rounds {
                let remote = side.borrow();
                let write = Write::plan(&source, &remote, &plan).then_signal(0);
                assert_eq!(side.port.attempt(write).result, Err(Fault::Revoked));
                side.barrier();
            }
        },
    );
}

/// The reader always has reads in flight, and checks each one that succeeds.
pub fn abort_reads(setup: Setup, abort: Abort, rounds: u32) {
    pair(
        &abort.setup(setup),
        |side| {
            let region = side.region(BYTES);
            for round in 0..rounds {
                fill(&region, round.into());
                let grant = side.lend(&region, Rights::READ);
                let target = Target { grant, region: region.clone() };
                side.barrier();
                abort.carry_out(side, &target);
                let has_seen_canary: bool = side.hear();
                assert_eq!(has_seen_canary, abort == Abort::Skip, "round {round}");
                target.take_back(side);
            }
            abort.verify_shut_outs(side, Rights::READ, rounds);
        },
        |side| {
            let regions = [(); 3].map(|()| side.region(BYTES));
            for round in 0..rounds {
                let has_seen_canary = read_until_the_end(side, &regions, round.into());
                side.tell(&has_seen_canary);
            }
        },
    );
}

/// Reads until the grant is revoked, or a read succeeds with other bytes. Says which.
fn read_until_the_end(side: &mut Side, regions: &[Region; 3], seed: u64) -> bool {
    let (remote, plan, expected) = (side.borrow(), scattered(1), pattern(seed, BYTES));
    let start = |side: &mut Side, into| side.port.start(Read::plan(&remote, into, &plan));
    let mut reads = Vec::from_iter(regions.iter().map(|into| (start(side, into), into)));
    let (mut is_first, mut is_revoked, mut has_seen_canary) = (true, false, false);
    while !reads.is_empty() {
        let (token, into) = reads.remove(0);
        match side.port.end(token).result {
            Ok(()) => has_seen_canary |= contents(into) != expected,
            Err(Fault::Revoked) if !is_first => is_revoked = true,
            Err(fault) => panic!("a read failed: {fault}"),
        }
        if !is_revoked && !has_seen_canary {
            reads.push((start(side, into), into));
        }
        if std::mem::take(&mut is_first) {
            side.barrier();
        }
    }
    has_seen_canary
}

fn writes_leave_every_canary_whole(setup: Setup) {
    let rounds = count(&setup, [100, 15, 1000]);
    abort_writes(setup, Abort::Revoke, rounds);
}

fn a_stopped_writer_leaves_every_canary_whole(setup: Setup) {
    let rounds = count(&setup, [50, 5, 1000]);
    abort_writes(setup, Abort::RevokeWhileStopped, rounds);
}

fn without_the_revocation_the_canary_breaks(setup: Setup) {
    abort_writes(setup, Abort::Skip, 2);
}

fn no_read_succeeds_with_a_canary(setup: Setup) {
    let rounds = count(&setup, [100, 10, 1000]);
    abort_reads(setup, Abort::Revoke, rounds);
}

fn no_read_of_a_stopped_reader_succeeds_with_a_canary(setup: Setup) {
    let rounds = count(&setup, [50, 5, 1000]);
    abort_reads(setup, Abort::RevokeWhileStopped, rounds);
}

fn without_the_revocation_a_read_sees_the_canary(setup: Setup) {
    abort_reads(setup, Abort::Skip, 2);
}

fn other_transfers_go_on(setup: Setup) {
    pair(
        &Abort::Revoke.setup(setup),
        |side| {
            let bystander = Target::start(side);
            for _ in 0..3 {
                let target = Target::start(side);
                target.take_back(side);
                write_canary(&bystander.region);
                await_bytes(side, &bystander.region);
                side.barrier();
                verify_canary(&target.region);
            }
            exchange(side);
            // Dropping the bystander's grant would revoke it before the write is cancelled.
            side.barrier();
        },
        |side| {
            let (source, plan, remote) = (side.filled(BYTES, 1), endless(), side.borrow());
            let bystander = side.port.start(Write::plan(&source, &remote, &plan));
            for _ in 0..3 {
                let remote = side.borrow();
                let revoked = side.port.attempt(Write::plan(&source, &remote, &plan));
                assert_eq!(revoked.result, Err(Fault::Revoked));
                side.barrier();
            }
            exchange(side);
            side.port.cancel(bystander).unwrap();
            assert_eq!(side.port.end(bystander).result, Err(Fault::Cancelled));
            side.barrier();
        },
    );
}

/// The next grant of the same pages takes the revoked one's place in the ledger.
fn a_revoked_descriptor_is_of_no_use(setup: Setup) {
    pair(
        &Abort::Revoke.setup(setup),
        |side| {
            let old = Target::offer(side);
            side.barrier();
            old.take_back(side);
            side.port.run(Revoke::new(&old.grant));
            let _new = side.lend(&old.region, Rights::WRITE);
            side.barrier();
            verify_canary(&old.region);
            assert_eq!(side.engine.signal(0), 0);
            side.barrier();
            side.barrier();
            verify(&old.region, 1);
        },
        |side| {
            let (source, into) = (side.filled(BYTES, 1), side.region(BYTES));
            let descriptor: Descriptor = side.hear();
            let old = side.peer.import(&descriptor).unwrap();
            side.port.run(Read::new(&old, &into));
            side.barrier();
            let new = side.borrow();
            let results = [
                side.port.attempt(Write::new(&source, &old).then_signal(0)).result,
                side.port.attempt(Read::new(&old, &into)).result,
                side.port.attempt(Atomic::fetch_add(&old, 0, 1)).result,
            ];
            assert_eq!(results, [Err(Fault::Revoked); 3]);
            match side.peer.import(&descriptor) {
                Ok(again) => {
                    let write = side.port.attempt(Write::new(&source, &again));
                    assert_eq!(write.result, Err(Fault::Revoked));
                }
                Err(error) => assert_eq!(error.kind(), ErrorKind::BadDescriptor),
            }
            side.barrier();
            side.barrier();
            side.port.run(Write::new(&source, &new));
            side.barrier();
        },
    );
}

/// The test keeps the bytes itself, and reuses them the moment that the owner is released.
fn a_dropped_region_is_released_only_once_it_is_quiet(setup: Setup) {
    pair(
        &Abort::Revoke.setup(setup),
        |side| {
            let (mut bytes, owner) = (vec![GUARD; BYTES], Arc::new(()));
            let pointer = bytes.as_mut_ptr();
            // SAFETY: The bytes are left alone, and live, until the owner's clone has gone.
            let region = unsafe { side.engine.register(pointer, BYTES as u64, owner.clone()) };
            let region = region.unwrap();
            let _grant = side.lend(&region, Rights::WRITE);
            await_bytes(side, &region);
            pause_at_random(side);
            drop(region);
            side.until("the owner is released", |_| Arc::strong_count(&owner) == 1);
            bytes.fill(GUARD);
            side.barrier();
            assert_same(&bytes, &vec![GUARD; BYTES]);
        },
        |side| {
            let (source, plan, remote) = (side.filled(BYTES, 1), endless(), side.borrow());
            let write = side.port.attempt(Write::plan(&source, &remote, &plan));
            assert_eq!(write.result, Err(Fault::Revoked));
            side.barrier();
        },
    );
}
