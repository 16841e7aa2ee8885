//! Stopping a link's queue pairs, off its worker: `ibv_modify_qp` waits for the NIC's firmware,
//! for a minute if that is in trouble. The worker says what it wants, and the NIC's stopping
//! thread does it.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::sys::verbs::provider::Stopper;

/// How long markers have to come back. irdma flushes none that is posted to a pair which has
/// failed by itself.
pub(super) const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// What a link needs of its pairs.
#[derive(Clone, Copy)]
pub(super) enum Wish {
    /// The error state. Markers will tell when they have drained.
    Stop = 1,
    /// Markers cannot tell.
    Reset,
    /// They have drained.
    Nothing,
}

const RUNNING: u8 = 0;
const STOPPED: u8 = 1;
const RESET: u8 = 2;
const REFUSED: u8 = 3;

pub(super) struct Stop {
    pairs: Arc<dyn Stopper>,
    count: usize,
    /// A [`Wish`], or 0 before the first.
    wish: AtomicU8,
    state: AtomicU8,
    stopped_at: OnceLock<Instant>,
}

impl Stop {
    pub fn new(pairs: Arc<dyn Stopper>, count: usize) -> Self {
        let (wish, state) = (AtomicU8::new(0), AtomicU8::new(RUNNING));
        Self { pairs, count, wish, state, stopped_at: OnceLock::new() }
    }

    pub fn wish(&self, wish: Wish) {
        // Release, with `work`: the markers are posted before the pairs stop.
        self.wish.store(wish as u8, Ordering::Release);
    }

    /// Whether no device touches memory through the pairs again.
    pub fn is_quiet(&self, are_markers_back: bool) -> bool {
        let state = self.state();
        state == RESET || (state == STOPPED && are_markers_back)
    }

    /// Whether the device would not even reset them.
    pub fn is_refused(&self) -> bool {
        self.state() == REFUSED
    }

    fn state(&self) -> u8 {
        // Acquire, with `work`: the commands have ended.
        self.state.load(Ordering::Acquire)
    }

    /// Whether [`work`](Self::work) has something to do, now or after [`DRAIN_TIMEOUT`].
    pub fn is_pending(&self) -> bool {
        // Relaxed: waking the thread orders it.
        let wish = self.wish.load(Ordering::Relaxed);
        wish != 0 && wish != Wish::Nothing as u8 && self.state() <= STOPPED
    }

    /// Gives the commands that are due. One thread at a time calls it, and with no clock the
    /// markers have for ever.
    pub fn work(&self, now: Option<Instant>) {
        // Acquire: see `wish`.
        let mut must_reset = self.wish.load(Ordering::Acquire) == Wish::Reset as u8;
        let on_all = |command: &dyn Fn(usize) -> bool| {
            (0..self.count).filter(|&pair| !command(pair)).count() == 0
        };
        if self.state() == RUNNING {
            must_reset |= !on_all(&|pair| self.pairs.stop(pair).is_ok());
        }
        must_reset |=
            now.is_some_and(|now| now >= *self.stopped_at.get_or_init(|| now) + DRAIN_TIMEOUT);
        let state = match must_reset {
            false => STOPPED,
            true if on_all(&|pair| self.pairs.reset(pair).is_ok()) => RESET,
            true => REFUSED,
        };
        // Release: see `state`.
        self.state.store(state, Ordering::Release);
    }
}
