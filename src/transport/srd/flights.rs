//! Which requests of a ring are with the NIC, and which have succeeded. The hub's lock owns it.
//!
//! Requests are counted as they are made, and end in any order. Those that were refused, or lost
//! with their QP, are posted again once no other is in flight.

use std::ops::Range;

pub(super) struct Flights {
    /// By place. The length is a power of two.
    has_succeeded: Box<[bool]>,
    /// All before it have succeeded.
    retired: u64,
    /// The next to post, and the first that has never been posted.
    next: u64,
    fresh: u64,
    in_flight: u32,
    is_refused: bool,
}

impl Flights {
    pub fn new(places: usize) -> Self {
        let has_succeeded = vec![false; places].into();
        Self { has_succeeded, retired: 0, next: 0, fresh: 0, in_flight: 0, is_refused: false }
    }

    #[inline(always)]
    fn place(&self, count: u64) -> usize {
        count as usize & (self.has_succeeded.len() - 1)
    }

    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    #[inline(always)]
    pub fn succeed(&mut self, place: usize) {
        self.has_succeeded[place] = true;
        self.in_flight -= 1;
    }

    /// A request has ended with no effect. Nothing is posted until the next rewind.
    pub fn refuse(&mut self) {
        self.is_refused = true;
        self.in_flight -= 1;
    }

    pub fn is_refused(&self) -> bool {
        self.is_refused
    }

    /// Forgets those in flight, and starts again with the first that has not succeeded.
    pub fn rewind(&mut self) {
        (self.next, self.in_flight, self.is_refused) = (self.retired, 0, false);
    }

    /// How many leading requests have succeeded.
    #[inline]
    pub fn retire(&mut self) -> u64 {
        while std::mem::take(&mut self.has_succeeded[self.place(self.retired)]) {
            self.retired += 1;
        }
        self.next = self.next.max(self.retired);
        self.retired
    }

    /// Takes the places of the next requests to post, out of the `made` ones.
    ///
    /// Of a queue that all links share and that has `free` places, a ring takes no more than it
    /// leaves. So peers that answer nothing never hold all of it.
    #[inline]
    pub fn take(&mut self, made: u64, free: u32) -> Option<Range<usize>> {
        while self.next < self.fresh && self.has_succeeded[self.place(self.next)] {
            self.next += 1;
        }
        let (start, left) = (self.place(self.next), made - self.next);
        let most = if self.next < self.fresh { 1 } else { self.has_succeeded.len() - start };
        let room = free.saturating_sub(self.in_flight).div_ceil(2);
        let count = left.min(room.into()).min(most as u64);
        if count == 0 || self.is_refused {
            return None;
        }
        (self.next, self.in_flight) = (self.next + count, self.in_flight + count as u32);
        self.fresh = self.fresh.max(self.next);
        Some(start..start + count as usize)
    }

    /// The NIC has not taken these after all.
    pub fn drop_taken(&mut self, places: Range<usize>) {
        self.in_flight -= places.len() as u32;
    }

    /// Whether only the completions of other links can let it post.
    pub fn is_starved(&self, made: u64) -> bool {
        self.next < made && self.in_flight == 0 && !self.is_refused
    }
}
