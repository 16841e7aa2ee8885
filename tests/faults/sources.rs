//! No byte of the next request reaches a peer. The first side owns the source, and freezes its child.

use std::time::Duration;

use spinlane::{Drive, Fault, Read, Region, Revoke, Rights, Transport, Write};

use crate::count;
use crate::load::{BYTES, await_bytes, endless};
use crate::support::{A_WHILE, Memory, Setup, Side, contents, pair};

everywhere! {
    the_source_of_a_cancelled_write_is_free,
    the_source_of_a_write_to_a_closed_peer_is_free,
    the_source_of_an_engine_that_has_shut_down_is_free,
    the_memory_of_a_revoked_read_grant_is_free,
    the_memory_of_a_read_grant_to_a_closed_peer_is_free,
}

#[test]
#[ignore = "needs a GPU"]
fn every_source_is_free_on_gpu() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let setup = Setup::new(transport, Drive::Thread).memory(Memory::Gpu, Memory::Gpu);
        the_source_of_a_cancelled_write_is_free(setup.clone());
        the_source_of_a_write_to_a_closed_peer_is_free(setup.clone());
        the_source_of_an_engine_that_has_shut_down_is_free(setup.clone());
        the_memory_of_a_revoked_read_grant_is_free(setup.clone());
        the_memory_of_a_read_grant_to_a_closed_peer_is_free(setup);
    }
}

const THIS_REQUEST: u8 = 1;
const NEXT_REQUEST: u8 = 2;

/// A frozen peer is waited for only briefly.
fn impatient(setup: Setup) -> Setup {
    setup.set("linger", "10ms").tweak(|builder, side| match side {
        0 => builder.grace(Duration::from_millis(20)),
        _ => builder,
    })
}

fn set_all(region: &Region, byte: u8) {
    region.write(0, &vec![byte; BYTES]).unwrap();
}

/// Freezes the peer in mid-transfer, has `end` free the source, and reuses that.
fn reuse(side: &mut Side, source: &Region, end: impl FnOnce(&mut Side)) {
    side.barrier();
    side.partner.stop();
    side.pause(A_WHILE);
    end(side);
    set_all(source, NEXT_REQUEST);
    side.partner.resume();
    side.barrier();
}

/// The peer's half of [`reuse`].
fn verify_no_leak(side: &mut Side, destination: &Region, end: impl FnOnce(&mut Side)) {
    await_bytes(side, destination);
    side.barrier();
    side.barrier();
    side.pause(A_WHILE);
    end(side);
    assert!(!contents(destination).contains(&NEXT_REQUEST), "the next request has leaked");
}

fn end_write(setup: Setup, end: impl FnOnce(&mut Side, spinlane::Token)) {
    pair(
        &impatient(setup),
        |side| {
            let (source, remote) = (side.region(BYTES), side.borrow());
            set_all(&source, THIS_REQUEST);
            let write = side.port.start(Write::plan(&source, &remote, &endless()));
            reuse(side, &source, |side| {
                end(side, write);
                side.port.end(write).result.unwrap_err();
            });
        },
        |side| {
            let destination = side.guarded(BYTES);
            let _grant = side.lend(&destination, Rights::WRITE);
            verify_no_leak(side, &destination, |_| ());
        },
    );
}

fn the_source_of_a_cancelled_write_is_free(setup: Setup) {
    end_write(setup, |side, write| side.port.cancel(write).unwrap());
}

fn the_source_of_a_write_to_a_closed_peer_is_free(setup: Setup) {
    end_write(setup, |side, _| side.peer.close());
}

fn the_source_of_an_engine_that_has_shut_down_is_free(setup: Setup) {
    end_write(setup, |side, _| side.engine.shutdown());
}

fn end_read(setup: Setup, before_revoking: impl FnOnce(&mut Side)) {
    pair(
        &impatient(setup),
        |side| {
            let source = side.region(BYTES);
            set_all(&source, THIS_REQUEST);
            let grant = side.lend(&source, Rights::READ);
            reuse(side, &source, |side| {
                before_revoking(side);
                side.port.run(Revoke::new(&grant));
            });
        },
        |side| {
            let (destination, remote) = (side.guarded(BYTES), side.borrow());
            let read = side.port.start(Read::plan(&remote, &destination, &endless()));
            verify_no_leak(side, &destination, |side| {
                assert_ne!(side.port.end(read).result.unwrap_err(), Fault::TimedOut);
            });
        },
    );
}

fn the_memory_of_a_revoked_read_grant_is_free(setup: Setup) {
    (0..count(&setup, [3, 1, 100])).for_each(|_| end_read(setup.clone(), |_| ()));
}

fn the_memory_of_a_read_grant_to_a_closed_peer_is_free(setup: Setup) {
    end_read(setup, |side| side.peer.close());
}
