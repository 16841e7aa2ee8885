//! The worker of an inline engine, as its one port runs it. The port's thread owns it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::slots::Slots;
use crate::memory::id::Id;
use crate::op::ports::PortEnd;
use crate::op::{Done, Extent, Request};
use crate::sync::biased::Owner;
use crate::sys::os::clock;
use crate::worker::{Poller, Pollers, Sent};

pub(super) struct Inline {
    /// Empty once the worker has stopped.
    poller: Owner<Option<Poller>>,
    /// The port's place in the worker.
    place: u16,
}

/// The box keeps a worker off the hot path's stack.
#[cold]
fn take_boxed(inline: &mut Option<Poller>) -> Option<Box<Poller>> {
    inline.take().map(Box::new)
}

#[cold]
fn retire(poller: Box<Poller>, pollers: &Pollers, has_panicked: bool) {
    pollers.retire(*poller, has_panicked);
}

impl Inline {
    pub fn new(mut poller: Owner<Option<Poller>>, end: Box<PortEnd>) -> Self {
        // If the worker has just stopped, the port rejects everything.
        let place = poller.with(|it| it.as_mut().map_or(0, |it| it.worker.add_inline_port(end)));
        Self { poller, place }
    }

    /// Runs the worker, unless it has stopped. If it panics, the engine stops and the caller lives on.
    #[inline(always)]
    pub fn run<R>(&mut self, pollers: &Pollers, run: impl FnOnce(&mut Poller) -> R) -> Option<R> {
        let mut panicked = None;
        let outcome = self.poller.with(
            #[inline(always)]
            |inline| {
                let poller = inline.as_mut()?;
                let outcome = catch_unwind(AssertUnwindSafe(|| run(poller))).ok();
                if outcome.is_none() {
                    panicked = take_boxed(inline);
                }
                outcome
            },
        );
        if let Some(poller) = panicked {
            retire(poller, pollers, true);
        }
        outcome
    }

    #[inline(always)]
    pub fn submit(&mut self, pollers: &Pollers, request: Request) {
        let (place, now_ns) = (self.place, clock::precise_ns());
        self.run(pollers, |poller| poller.worker.submit(place, request, now_ns));
    }

    #[inline(always)]
    pub fn send_fast(&mut self, peer: Id, bytes: &[u8]) -> Option<Sent> {
        self.poller.with(
            #[inline(always)]
            |poller| poller.as_mut()?.worker.send_fast(peer, bytes),
        )
    }

    #[inline(always)]
    pub fn receive_fast(&mut self, peer: Id, serial: u64, into: Extent) -> bool {
        self.poller.with(
            #[inline(always)]
            |poller| poller.as_mut().is_some_and(|it| it.worker.receive_fast(peer, serial, into)),
        )
    }

    /// Ends the receives that a [`Done::RUN`] names.
    #[inline(always)]
    pub fn end_run(&mut self, slots: &mut Slots, done: Done) {
        self.poller.with(|poller| {
            // If the worker has stopped, these receives fail with the rest.
            let Some(poller) = poller else { return };
            let entries = poller.worker.fast_receives();
            let (first, end) = ((done.value >> 32) as usize, done.value as u32);
            for count in first..first + end.wrapping_sub(first as u32) as usize {
                let entry = entries[count & (entries.len() - 1)];
                slots.end_plainly(entry.serial as u16, done.peer, entry.len);
            }
        });
    }

    /// For an engine that is stopping.
    pub fn stop(&mut self, pollers: &Pollers) {
        if let Some(poller) = self.poller.with(take_boxed) {
            retire(poller, pollers, false);
        }
    }
}
