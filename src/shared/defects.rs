//! How the simulation sees that it reaches the rare paths, and that it would notice a defect.
//!
//! The state belongs to the thread that steps the worker, and exists only in builds for tests.

#[cfg(any(test, feature = "testkit"))]
use std::cell::{Cell, RefCell};

/// A defect that a test can switch on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Defect {
    /// A revocation waits for no word from the peer.
    HastyRevocation,
    /// A revocation waits for no kernel.
    NoQuiesce,
    /// A dead rail's stripes move before the peer's end is drained.
    EarlyResend,
    /// No fence follows a transfer's stripes.
    NoFence,
    /// Only a write that is announced gets a fence.
    HastySuccess,
    /// An importer stores what it has loaded without looking for a recall.
    NoRecall,
    /// A failover counts as progress.
    EndlessFailover,
    /// A new primary sends nothing again.
    NoReplay,
    /// A target answers right behind its reads, as if the link kept them in order.
    OrderedFence,
    /// A cancelled write lets go of a source that the peer's NIC may yet read.
    HastyCancel,
}

#[cfg(any(test, feature = "testkit"))]
thread_local! {
    pub(crate) static REACHED: RefCell<Vec<&'static str>> = const { RefCell::new(Vec::new()) };
    /// `None` outside a simulation, and then nothing is noted.
    pub(crate) static SIMULATING: Cell<Option<Option<Defect>>> = const { Cell::new(None) };
    /// Whether this is the timed simulation, in which a poller pays for its copies.
    pub(crate) static IS_TIMED: Cell<bool> = const { Cell::new(false) };
}

/// Notes that the CPU copies so many pieces and bytes into a slot, or out of one.
#[inline(always)]
pub(crate) fn copied(_pieces: usize, _bytes: u64) {
    #[cfg(any(test, feature = "testkit"))]
    if IS_TIMED.get() {
        crate::sys::verbs::fake::cost::copied(_pieces, _bytes);
    }
}

/// Notes that something rare has happened.
#[inline(always)]
pub(crate) fn reached(_what: &'static str) {
    #[cfg(any(test, feature = "testkit"))]
    if SIMULATING.get().is_some() {
        REACHED.with_borrow_mut(|reached| reached.push(_what));
    }
}

impl Defect {
    #[inline(always)]
    pub(crate) fn is_on(self) -> bool {
        #[cfg(any(test, feature = "testkit"))]
        if SIMULATING.get() == Some(Some(self)) {
            return true;
        }
        false
    }
}
