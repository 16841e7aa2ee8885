//! One pair of NICs: how its links have fared, and when it is worth another try. Plain data.

use std::time::{Duration, Instant};

use super::message::Pair;
use crate::topology::{Costs, Site};

const FIRST_BACK_OFF: Duration = Duration::from_millis(50);

/// For a pair that has worked, and for any pair while the peer is cut off.
pub(super) const LONGEST_BACK_OFF: Duration = Duration::from_secs(1);

/// A pair that has never worked may be on two networks, and is not worth a try every second.
const LONGEST_UNPROVEN_BACK_OFF: Duration = Duration::from_secs(60);

/// Failures in a row, over about 2.5 s, before a new peer does without verbs.
const SET_UP_TRIES: u32 = 7;

/// A link that fails sooner than this has flapped.
pub(super) const STEADY: Duration = Duration::from_secs(60);

/// After a pair's second flap in a row, and doubling from there. Each failure holds transfers up
/// until the NIC has given up, so a bad pair is worse than none.
const FIRST_FLAP_BACK_OFF: Duration = Duration::from_millis(250);
pub(super) const LONGEST_FLAP_BACK_OFF: Duration = Duration::from_secs(16);

pub(super) struct Candidate {
    pub pair: Pair,
    /// Of the leader's NIC, and of the follower's.
    costs: [Costs; 2],
    pub is_proven: bool,
    pub failures: u32,
    /// Whether the last news of it is that an attempt or a link failed.
    pub is_suspect: bool,
    /// The last failure, until the pair works or a port comes up.
    failed_at: Option<Instant>,
    /// Whether the last failure was one that only other settings can end.
    is_misconfigured: bool,
    /// How many links in a row have passed their probe and then flapped, and when the last did.
    flaps: Option<(u32, Instant)>,
}

impl Candidate {
    pub fn new(pair: Pair, costs: [Costs; 2]) -> Self {
        Self {
            pair,
            costs,
            is_proven: false,
            failures: 0,
            is_suspect: false,
            failed_at: None,
            is_misconfigured: false,
            flaps: None,
        }
    }

    /// For memory at the leader's site and at the follower's.
    pub fn cost(&self, [leader, follower]: [Site; 2]) -> u16 {
        u16::from(self.costs[0].of(leader)) + u16::from(self.costs[1].of(follower))
    }

    pub fn is_hopeless(&self) -> bool {
        !self.is_proven && (self.is_misconfigured || self.failures >= SET_UP_TRIES)
    }

    pub fn worked(&mut self) {
        (self.is_proven, self.is_suspect, self.failures, self.failed_at) = (true, false, 0, None);
    }

    pub fn failed(&mut self, is_misconfigured: bool, now: Instant) {
        (self.is_suspect, self.failures) = (true, self.failures.saturating_add(1));
        (self.failed_at, self.is_misconfigured) = (Some(now), is_misconfigured);
    }

    pub fn lost(&mut self, after: Duration, now: Instant) {
        let count = self.flaps.map_or(0, |(count, _)| count).saturating_add(1);
        (self.is_suspect, self.flaps) = (true, (after < STEADY).then_some((count, now)));
    }

    pub fn hasten(&mut self) {
        (self.is_suspect, self.failures, self.failed_at, self.flaps) = (false, 0, None, None);
    }

    /// The end of its back-off.
    pub fn due(&self, is_cut_off: bool) -> Option<Instant> {
        let longest =
            if self.is_proven || is_cut_off { LONGEST_BACK_OFF } else { LONGEST_UNPROVEN_BACK_OFF };
        let back_off = FIRST_BACK_OFF * (1 << self.failures.saturating_sub(1).min(16));
        let after_flaps = self.flaps.filter(|&(count, _)| count > 1).map(|(count, at)| {
            let longest = if is_cut_off { LONGEST_BACK_OFF } else { LONGEST_FLAP_BACK_OFF };
            at + (FIRST_FLAP_BACK_OFF * (1 << (count - 2).min(16))).min(longest)
        });
        self.failed_at.map(|at| at + back_off.min(longest)).max(after_flaps)
    }
}
