//! Work that cannot finish, so that a fault always finds it in progress.

use std::time::Duration;

use spinlane::{
    Fault, Grant, Message, Pages, PeerEvent, Plan, Read, Receive, Region, Rejection, Remote,
    Revoke, Rights, Token, Write,
};

use crate::support::{GUARD, Side, assert_same, contents, verify};

pub const PAGE_BYTES: usize = 4096;
pub const PAGES: u32 = 64;
/// The length of both sides of [`endless`].
pub const BYTES: usize = PAGES as usize * PAGE_BYTES;
/// More than an inbox holds, so that its send waits for a receive.
pub const LONG_MESSAGE_BYTES: usize = 2 << 20;

/// Copies each page to its own place, out of order, so many times over.
pub fn scattered(times: u32) -> Plan {
    let pages: Vec<u32> = (0..PAGES).map(|page| page * 37 % PAGES).collect();
    Pages::new(PAGE_BYTES as u64).layers(times, 0, 0).plan(&pages, &pages).unwrap()
}

/// 256 TiB that all land on the same pages. So any late byte hits a canary that covers them.
pub fn endless() -> Plan {
    scattered(1 << 30)
}

pub fn write_canary(region: &Region) {
    region.write(0, &vec![GUARD; region.len() as usize]).unwrap();
}

#[track_caller]
pub fn verify_canary(region: &Region) {
    assert_same(&contents(region), &vec![GUARD; region.len() as usize]);
}

/// Waits until the canary over a region's first page is broken.
#[track_caller]
pub fn await_bytes(side: &mut Side, region: &Region) {
    side.until("bytes land", |_| {
        let mut start = [0; 64];
        region.read(0, &mut start).unwrap();
        start != [GUARD; 64]
    });
}

/// Lets up to 3 ms pass.
pub fn pause_at_random(side: &mut Side) {
    side.pause(Duration::from_micros(fastrand::u64(..3000)));
}

/// Takes events until `pick` wants one.
#[track_caller]
pub fn await_event<T>(side: &mut Side, pick: impl Fn(PeerEvent) -> Option<T>) -> T {
    let mut found = None;
    side.until("the event comes", |side| {
        found = std::iter::from_fn(|| side.engine.next_event(Duration::ZERO)).find_map(&pick);
        found.is_some()
    });
    found.unwrap()
}

/// Waits for the event that says why the peer was lost, which its handle must say too.
#[track_caller]
pub fn await_loss(side: &mut Side) -> Fault {
    let id = side.peer.id();
    let cause = await_event(side, |event| match event {
        PeerEvent::Down { peer, cause, .. } if peer == id => Some(cause),
        _ => None,
    });
    assert_eq!(side.peer.fault(), Some(cause));
    cause
}

/// Collects each token's fault, and checks that there is no second completion.
#[track_caller]
pub fn assert_all_fail(side: &mut Side, tokens: &[Token], cause: Fault) {
    // The kernel takes a killed process's keys before its queue pairs, so a NIC may notice first.
    let of_a_death = |fault| match fault {
        Fault::Verbs { status: 10, .. } if cause == Fault::PeerClosed => cause,
        fault => fault,
    };
    let end = |&token: &Token| side.port.end(token).result.map_err(of_a_death);
    let results: Vec<_> = tokens.iter().map(end).collect();
    assert_eq!(results, vec![Err(cause); tokens.len()]);
    for &token in tokens {
        assert_eq!(side.port.poll(token).err(), Some(Rejection::StaleToken));
    }
}

/// Both sides call it: each writes to the other and reads that back.
pub fn exchange(side: &mut Side) {
    let seed = u64::from(side.is_first());
    let (source, target, back) = (side.filled(BYTES, seed), side.region(BYTES), side.region(BYTES));
    let _grant = side.lend(&target, Rights::READ | Rights::WRITE);
    let remote = side.borrow();
    side.port.run(Write::plan(&source, &remote, &scattered(1)));
    side.port.run(Read::new(&remote, &back));
    side.barrier();
    verify(&target, 1 - seed);
    verify(&back, seed);
}

/// The initiator's half of a load: one of each kind of operation that can be kept waiting.
pub struct Load {
    pub tokens: Vec<Token>,
    pub remote: Remote,
}

impl Load {
    /// The other side makes a [`Target`].
    pub fn start(side: &mut Side) -> Self {
        let (mut load, into) = (Self::without_receive(side), side.region(1));
        load.tokens.push(side.port.start(Receive::new(&into).from(&side.peer)));
        load
    }

    /// For when the peer sends too, or is not to be lost.
    pub fn without_receive(side: &mut Side) -> Self {
        let (source, into) = (side.filled(BYTES, 1), side.region(BYTES));
        let (long, plan, remote) = (side.region(LONG_MESSAGE_BYTES), endless(), side.borrow());
        let tokens = vec![
            side.port.start(Write::plan(&source, &remote, &plan)),
            side.port.start(Write::plan(&source, &remote, &plan).then_signal(0).then_send(b"end")),
            side.port.start(Read::plan(&remote, &into, &plan)),
            side.port.start(Message::new(&side.peer, &long)),
            side.port.start(Message::bytes(&side.peer, b"behind the long one")),
        ];
        Self { tokens, remote }
    }

    /// All of it fails with this cause, and the port is left empty.
    #[track_caller]
    pub fn assert_fails(&self, side: &mut Side, cause: Fault) {
        assert_all_fail(side, &self.tokens, cause);
        assert_eq!(side.port.in_flight(), 0);
    }
}

/// The target's half of a load.
pub struct Target {
    pub region: Region,
    pub grant: Grant,
}

impl Target {
    /// Returns once the load's first bytes have landed.
    pub fn start(side: &mut Side) -> Self {
        let target = Self::offer(side);
        await_bytes(side, &target.region);
        target
    }

    pub fn offer(side: &mut Side) -> Self {
        let region = side.guarded(BYTES);
        let grant = side.lend(&region, Rights::READ | Rights::WRITE | Rights::ATOMIC);
        Self { region, grant }
    }

    /// Revokes the grant, and at once covers its pages with a canary.
    pub fn take_back(&self, side: &mut Side) {
        side.port.run(Revoke::new(&self.grant));
        write_canary(&self.region);
    }
}
