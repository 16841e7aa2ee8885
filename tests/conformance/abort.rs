//! Safe abort on every kind of memory: once a revocation has completed, no byte lands.

use spinlane::{Fault, Pages, Plan, Read, Revoke, Rights, Transport, Write};

use crate::suite::{assert_holds, is_cut, write_once_linked};
use crate::support::{A_WHILE, GUARD, Side, contents, pattern, verify};

suite! {
    on_any_memory: [
        nothing_lands_after_a_revocation_in_mid_transfer,
        nothing_lands_from_a_sender_that_was_frozen,
        a_revoked_grant_cannot_be_read,
        a_source_that_dies_in_mid_copy_leaves_the_other_side_working,
    ],
}

const LEN: usize = 256 << 10;

/// Is under way for as long as any test takes.
fn endless() -> Plan {
    repeated(u32::MAX)
}

/// Moves the same bytes again and again.
fn repeated(times: u32) -> Plan {
    let pages: Vec<u32> = (0..(LEN / 4096) as u32).rev().collect();
    Pages::new(4096).layers(times, 0, 0).plan(&pages, &pages).unwrap()
}

fn nothing_lands_after_a_revocation_in_mid_transfer(side: &mut Side) {
    revoke_under_fire(side, false);
}

fn nothing_lands_from_a_sender_that_was_frozen(side: &mut Side) {
    revoke_under_fire(side, side.setup.transport != Transport::Local);
}

/// The first side owns the target, and the second writes it. The self peer does both.
fn revoke_under_fire(side: &mut Side, freeze: bool) {
    let is_writer = !side.is_first() || side.setup.transport == Transport::Local;
    let (source, target) = (side.filled(LEN, 1), side.guarded(LEN));
    let grant = side.lend(&target, Rights::WRITE);
    let remote = side.borrow();
    let write = is_writer
        .then(|| side.port.start(Write::plan(&source, &remote, &endless()).then_signal(0)));
    if side.is_first() {
        let sent = pattern(1, LEN);
        side.until("the write is under way", |_| contents(&target) == sent);
        if freeze {
            side.partner.stop();
        }
        side.port.run(Revoke::new(&grant));
        target.write(0, &[GUARD; LEN]).unwrap();
        if freeze {
            side.partner.resume();
        }
    }
    if let Some(write) = write {
        let result = side.port.end(write).result;
        assert!(result == Err(Fault::Revoked) || freeze && is_cut(side, result), "{result:?}");
        assert_eq!(write_once_linked(side, &source, &remote), Err(Fault::Revoked));
    }
    side.barrier();
    side.pause(A_WHILE);
    assert_holds(&target, []);
    assert_eq!(side.engine.signal(0), 0);

    let _next = side.lend(&target, Rights::WRITE);
    let remote = side.borrow();
    write_once_linked(side, &source, &remote).unwrap();
    side.barrier();
    verify(&target, 1);
}

/// A reader on the same host may copy on to the end, but then does not call those bytes good.
fn a_revoked_grant_cannot_be_read(side: &mut Side) {
    let (source, into) = (side.filled(LEN, 1), side.region(LEN));
    let grant = side.lend(&source, Rights::READ);
    let remote = side.borrow();
    let read = side.port.start(Read::plan(&remote, &into, &repeated(400)));
    let sent = pattern(1, LEN);
    side.until("the read is under way", |_| contents(&into) == sent);
    side.barrier();
    side.port.run(Revoke::new(&grant));
    source.write(0, &[GUARD; LEN]).unwrap();
    match side.port.end(read).result {
        Ok(()) => verify(&into, 1),
        Err(fault) => assert_eq!(fault, Fault::Revoked),
    }
    side.barrier();
    assert_eq!(side.port.attempt(Read::new(&remote, &into)).result, Err(Fault::Revoked));
}

fn a_source_that_dies_in_mid_copy_leaves_the_other_side_working(side: &mut Side) {
    if side.setup.transport == Transport::Local {
        return;
    }
    let (source, written, read) = (side.filled(LEN, 1), side.region(LEN), side.region(LEN));
    let _grants = [side.lend(&source, Rights::READ), side.lend(&written, Rights::WRITE)];
    let (readable, writable) = (side.borrow(), side.borrow());
    if !side.is_first() {
        side.port.start(Write::plan(&source, &writable, &endless()));
        return side.hear();
    }
    let (token, sent) =
        (side.port.start(Read::plan(&readable, &read, &endless())), pattern(1, LEN));
    side.until("both are under way", |_| contents(&read) == sent && contents(&written) == sent);
    side.partner.kill();
    // The kernel takes a killed process's keys before its queue pairs, so a NIC may notice first.
    let fault = side.port.end(token).result.unwrap_err();
    assert!(matches!(fault, Fault::PeerClosed | Fault::Verbs { status: 10, .. }), "{fault}");
    side.until("the peer says why", |side| side.peer.fault() == Some(Fault::PeerClosed));

    let (myself, copy) = (side.engine.myself().unwrap(), side.region(LEN));
    let grant = myself.grant(&copy, Rights::WRITE).unwrap();
    side.port.run(Write::new(&source, &myself.import(grant.descriptor()).unwrap()));
    verify(&copy, 1);
}
