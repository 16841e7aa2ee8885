//! Waking a peer that sleeps, without a fence for each message. The link's worker owns the state.
//!
//! A sleeper stores that it sleeps and then looks for news. A sender stores news and then looks
//! whether the peer sleeps. Unless each has a full fence in between, both can miss the other.
//! But a fence makes the sender wait for the cache line that it has just written.
//!
//! So each side counts its naps in a word, and a sender that keeps finding the same count says,
//! in a word of its own, that it leaves the fence out while the count stays so. The sleeper that
//! moves on from this very count then has the kernel run the fence in the sender's thread. That
//! costs microseconds, once for each stream of messages that ends in a sleep.

use std::io;

use bitflags::bitflags;

use super::segment::Field;
use crate::sync::shim::full_fence;

bitflags! {
    /// What a side says of itself before the link starts.
    #[derive(Clone, Copy)]
    pub(super) struct Habits: u64 {
        /// It can run fences in other processes, and they can in it.
        const REMOTE_FENCES = 1;
    }
}

/// A nap word is a count in units of `STEP`, with two flags below. It starts at 0.
const STEP: u64 = 4;
const ASLEEP: u64 = 1;
const WANTS_CREDIT: u64 = 2;

/// An unfenced word is the peer's nap word with this bit, so that the first, 0, matches none.
const DECLARED: u64 = 1 << 63;

/// The fences that a sender pays before it stops: about what one remote fence costs.
const FENCED_STREAK: u32 = if cfg!(spinlane_loom) { 1 } else { 128 };

/// The two segments' words and the machine's fences, or a model of them.
pub(super) trait Board {
    /// Relaxed, in this side's segment.
    fn store(&self, field: Field, value: u64);
    /// Relaxed, from the peer's segment.
    fn load(&self, field: Field) -> u64;
    /// Costs nothing, and acts as a full fence against the peer's `heavy_fence`.
    fn light_fence(&self);
    fn heavy_fence(&self) -> io::Result<()>;
}

/// One side's part, as sleeper and as sender. The fences order every access to the board.
pub(super) struct Waker<B> {
    board: B,
    remote_fences: bool,
    /// This side's nap word.
    nap: u64,
    /// The peer's nap word as last seen behind a fence, and how many times in a row.
    seen: u64,
    streak: u32,
    /// This side's unfenced word.
    unfenced: u64,
    /// The peer's nap word when it was last woken.
    woken: u64,
}

impl<B: Board> Waker<B> {
    pub fn new(board: B, own: Habits, peer: Habits) -> Self {
        Self {
            board,
            remote_fences: (own & peer).contains(Habits::REMOTE_FENCES),
            nap: 0,
            seen: 0,
            streak: 0,
            unfenced: 0,
            woken: 0,
        }
    }

    /// After storing news: whether the peer must be woken for it.
    #[inline(always)]
    pub fn must_wake(&mut self, only_credit: bool) -> bool {
        self.board.light_fence();
        self.board.load(Field::Nap) | DECLARED != self.unfenced
            && self.must_wake_fenced(only_credit)
    }

    #[inline(never)]
    fn must_wake_fenced(&mut self, only_credit: bool) -> bool {
        // With the fence in `lie_down`.
        full_fence("wake.send");
        let nap = self.board.load(Field::Nap);
        self.streak = if nap == self.seen { self.streak.saturating_add(1) } else { 1 };
        self.seen = nap;
        if nap & ASLEEP != 0 {
            let wake = nap != self.woken && (!only_credit || nap & WANTS_CREDIT != 0);
            self.woken = if wake { nap } else { self.woken };
            return wake;
        }
        if self.remote_fences && self.streak >= FENCED_STREAK {
            self.unfenced = nap | DECLARED;
            self.board.store(Field::Unfenced, self.unfenced);
            // With the fence in `lie_down`: the sleeper sees this word, or we see its next nap.
            full_fence("wake.declare");
        }
        false
    }

    /// Tells the peer that this side sleeps. News that the caller does not find after this
    /// call makes the peer's `must_wake` true.
    pub fn lie_down(&mut self, wants_credit: bool) -> io::Result<()> {
        let before = self.nap;
        self.step(ASLEEP | if wants_credit { WANTS_CREDIT } else { 0 });
        // With the fences in `must_wake_fenced`.
        full_fence("wake.sleep");
        if self.remote_fences && self.board.load(Field::Unfenced) == before | DECLARED {
            self.board.heavy_fence()?;
        }
        Ok(())
    }

    pub fn get_up(&mut self) {
        if self.nap & ASLEEP != 0 {
            self.step(0);
        }
    }

    fn step(&mut self, flags: u64) {
        self.nap = (self.nap / STEP + 1) * STEP + flags;
        self.board.store(Field::Nap, self.nap);
    }
}

#[cfg(all(test, spinlane_loom))]
mod models {
    use std::sync::Arc;

    use super::*;
    use crate::sync::shim::model::holds_and_needs;
    use crate::sync::shim::{AtomicU64, Ordering, ordering};

    /// One direction: the sleeper's nap word, and the sender's unfenced word and count of slots.
    #[derive(Default)]
    struct Words {
        nap: AtomicU64,
        unfenced: AtomicU64,
        slots: AtomicU64,
        /// A light and a heavy fence happen one before the other, as two changes of a word do.
        fences: AtomicU64,
    }

    impl Words {
        fn word(&self, field: Field) -> &AtomicU64 {
            if matches!(field, Field::Nap) { &self.nap } else { &self.unfenced }
        }
    }

    impl Board for Arc<Words> {
        fn store(&self, field: Field, value: u64) {
            self.word(field).store(value, Ordering::Relaxed);
        }

        fn load(&self, field: Field) -> u64 {
            self.word(field).load(Ordering::Relaxed)
        }

        fn light_fence(&self) {
            self.fences.fetch_add(1, Ordering::AcqRel);
        }

        fn heavy_fence(&self) -> io::Result<()> {
            self.fences.fetch_add(1, ordering("wake.heavy", Ordering::AcqRel));
            Ok(())
        }
    }

    /// The first slot is sent behind a fence. With remote fences, the second may not be.
    fn no_wake_up_is_lost(habits: Habits) {
        let words = Arc::new(Words::default());
        let sender = loom::thread::spawn({
            let words = words.clone();
            move || {
                let mut waker = Waker::new(words.clone(), habits, habits);
                [1, 2].into_iter().fold(false, |woke, slots| {
                    words.slots.store(slots, Ordering::Relaxed);
                    waker.must_wake(false) | woke
                })
            }
        });
        Waker::new(words.clone(), habits, habits).lie_down(false).unwrap();
        let found = words.slots.load(Ordering::Relaxed);
        assert!(sender.join().unwrap() || found == 2, "asleep with a slot waiting");
    }

    #[test]
    fn loom_a_sender_that_fences_wakes_its_peer() {
        holds_and_needs(&["wake.send", "wake.sleep"], || no_wake_up_is_lost(Habits::empty()));
    }

    #[test]
    fn loom_a_sender_that_has_stopped_fencing_wakes_its_peer() {
        holds_and_needs(&["wake.declare", "wake.sleep", "wake.heavy"], || {
            no_wake_up_is_lost(Habits::all());
        });
    }
}
