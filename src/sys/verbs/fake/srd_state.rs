//! What the fake fabric knows of SRD. Its mutex owns this.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::lines::Lines;
use super::state::Bell;
use crate::sys::verbs::srd::{Destination, SrdRead, SrdSend, SrdShape};
use crate::sys::verbs::work::{Completion, Segment};

/// Handles, QPs and requests have ids that are never used again.
#[derive(Default)]
pub(super) struct Srd {
    last_id: usize,
    /// The domain of each, and the NIC that it leads to.
    pub handles: BTreeMap<usize, (usize, usize)>,
    pub qps: BTreeMap<usize, Qp>,
    /// By NIC and number.
    pub numbered: BTreeMap<(usize, u32), usize>,
    pub flights: BTreeMap<usize, Flight>,
    /// Of a timed fabric. Its tokens are the ids of flights.
    pub lines: Option<Lines<usize>>,
    /// How often each awkward thing has happened.
    pub tally: BTreeMap<&'static str, u64>,
}

impl Srd {
    pub fn next_id(&mut self) -> usize {
        self.last_id += 1;
        self.last_id
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }
}

pub(super) struct Qp {
    pub nic: usize,
    pub domain: usize,
    pub shape: SrdShape,
    /// Until their completions are polled.
    pub used_sends: u32,
    pub receives: VecDeque<(u64, Segment)>,
    /// Each with whether it is of the send queue.
    pub completions: VecDeque<(Completion, bool)>,
    /// Its requests go on, and nothing reports them.
    pub is_broken: bool,
    pub is_armed: bool,
    pub bell: Arc<Bell>,
}

#[derive(Clone, Copy)]
pub(super) enum Work {
    Send(SrdSend),
    Read(SrdRead),
}

/// A request that has been posted, and may still have an effect.
pub(super) struct Flight {
    pub qp: usize,
    pub to: Destination,
    /// Its own NIC, and the peer's.
    pub nics: [usize; 2],
    pub work: Work,
    pub due_ns: u64,
    pub times_out_ns: u64,
    pub has_timed_out: bool,
    /// A send's bytes.
    pub sent: Vec<u8>,
    /// Once the peer has served it: the bytes that it read, or the status of its refusal.
    pub answer: Option<Result<Vec<u8>, u32>>,
}
