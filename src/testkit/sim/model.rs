//! What the simulation remembers of its operations, to judge the engines by. Plain data.

use std::sync::LazyLock;

use crate::error::Fault;
use crate::memory::batch::Piece;
use crate::peer::{Grant, Remote};
use crate::port::Token;
use crate::reduce::Element;
use crate::shared::Path;
use crate::testkit::arena::Lot;
use crate::transport::Direction;

/// What sources hold. None of its bytes is a canary.
pub(super) static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(0);
    (0..2 << 20).map(|_| random.u8(..0x80)).collect()
});

#[derive(Clone, Debug)]
pub(super) enum Kind {
    /// A message, and the lot that it comes from unless it was copied.
    Send(usize, Option<Lot>),
    Receive(Lot, Option<Element>),
    /// One transfer, or those of a scatter.
    Transfers(std::ops::Range<usize>),
    Signal(u32),
    SignalWait(u32),
    /// It adds 1 to this pair of bits of the peer's counter, if that holds what it expects.
    Atomic(u32, Option<u64>),
    Revoke(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Pending,
    /// With the completion's value.
    Succeeded(u64),
    Failed(Fault),
    /// Its port was dropped.
    Orphaned,
}

#[derive(Debug)]
pub(super) struct Op {
    pub side: usize,
    pub port: usize,
    pub token: Token,
    pub kind: Kind,
    pub is_cancelled: bool,
    pub deadline_ns: Option<u64>,
    pub outcome: Outcome,
}

impl Op {
    /// Whether it may rightly stay in progress for ever.
    pub fn is_a_wait(&self) -> bool {
        matches!(self.kind, Kind::Receive(..) | Kind::SignalWait(_))
    }

    pub fn has_succeeded(&self) -> bool {
        matches!(self.outcome, Outcome::Succeeded(_))
    }
}

/// No two messages of one side have the same length, which is how a receive tells them apart.
pub(super) struct Message {
    pub op: usize,
    pub len: u64,
    /// Where its bytes start in [`NOISE`].
    pub noise: usize,
    /// The transfer that it trails.
    pub trails: Option<usize>,
    /// The receive that took it.
    pub taken_by: Option<usize>,
}

impl Message {
    pub fn bytes(&self) -> &'static [u8] {
        &NOISE[self.noise..][..self.len as usize]
    }
}

pub(super) struct Signal {
    pub op: usize,
    pub trails: Option<usize>,
    pub is_seen: bool,
}

pub(super) struct Transfer {
    pub direction: Direction,
    pub near: Lot,
    pub far: Lot,
    pub grant: usize,
    pub pieces: Vec<Piece>,
    /// Where the source lot's bytes start in [`NOISE`].
    pub noise: usize,
    pub forbidden: Option<Path>,
    pub has_succeeded: bool,
    /// Once its destination has closed: whether all bytes were there.
    pub had_landed: Option<bool>,
}

impl Transfer {
    pub fn destination(&self) -> Lot {
        if self.direction == Direction::Write { self.far } else { self.near }
    }
}

pub(super) struct Granted {
    pub side: usize,
    pub grant: Grant,
    pub is_revoking: bool,
    pub is_quiet: bool,
}

/// A word that the peer adds to.
pub(super) struct Counter {
    pub lot: Lot,
    pub _grant: Grant,
    pub remote: Remote,
    pub updates: u32,
}

#[derive(Default)]
pub(super) struct Model {
    /// By tag.
    pub ops: Vec<Op>,
    pub transfers: Vec<Transfer>,
    pub grants: Vec<Granted>,
    /// By the side that sends them, in the order of submission. A signal's place is its number.
    pub messages: [Vec<Message>; 2],
    pub signals: [Vec<Signal>; 2],
    /// By the side that owns them.
    pub counters: Vec<Counter>,
    /// By side: what the last receive was too short for.
    pub needed_bytes: [u64; 2],
    /// By side: receives that failed in a way that may have cost them their message.
    pub spoilt_receives: [usize; 2],
}
