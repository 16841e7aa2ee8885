//! What a driver steps: a peer's session with its carrier, or one more rail of some session.

use super::context::Context;
use super::hub::{Garbage, Notice};
use super::rail::Rail;
use super::session::Session;
use crate::transport::Link;

#[repr(align(128))]
pub(super) struct Cell {
    pub session: Option<Session>,
    pub rail: Option<Box<Rail>>,
    /// Whether it is in the driver's list. If not, its link is armed.
    pub is_active: bool,
    /// When it last did work.
    pub worked_at: u64,
    /// Handed back once it is flushed.
    pub flush_waiter: Option<Garbage>,
}

impl Cell {
    pub fn home(session: Session) -> Self {
        Self {
            session: Some(session),
            rail: None,
            is_active: false,
            worked_at: 0,
            flush_waiter: None,
        }
    }

    pub fn away(rail: Box<Rail>) -> Self {
        Self { session: None, rail: Some(rail), is_active: false, worked_at: 0, flush_waiter: None }
    }

    /// One pass over the cell. Returns how much it did.
    #[inline]
    pub fn step(&mut self, cx: &mut Context) -> usize {
        let Some(rail) = &mut self.rail else {
            return self.session.as_mut().map_or(0, |session| session.step(cx, None));
        };
        let mut work = rail.take_in(cx);
        if let Some(session) = &mut self.session {
            work += session.step(cx, rail.usable_link());
        }
        work += rail.give_out(cx, work);
        if rail.is_dead() {
            self.bury_rail(cx);
        }
        work
    }

    #[cold]
    fn bury_rail(&mut self, cx: &mut Context) {
        if let Some(rail) = self.rail.take() {
            cx.discard(rail);
        }
    }

    /// Looks at the cell's timers. Returns 0 unless that has left something for the next pass.
    pub fn tick(&mut self, cx: &mut Context) -> usize {
        if self.flush_waiter.is_some() && self.is_flushed() {
            self.flush_waiter
                .take()
                .into_iter()
                .for_each(|waiter| cx.notify(Notice::Garbage(waiter)));
        }
        self.session.as_mut().map_or(0, |session| session.tick(cx))
            + self.rail.as_mut().map_or(0, |rail| rail.tick(cx))
    }

    pub fn link(&mut self) -> Option<&mut dyn Link> {
        self.rail.as_mut().and_then(|rail| rail.usable_link())
    }

    /// Its link, if a slot shows there with no poll.
    #[inline(always)]
    pub fn in_shared_memory(&mut self) -> Option<&mut dyn Link> {
        self.session.as_ref().filter(|session| session.shares_memory())?;
        self.link()
    }

    /// Whether only its link, a command or an operation can give it work.
    pub fn is_at_rest(&self) -> bool {
        self.flush_waiter.is_none()
            && self.session.as_ref().is_none_or(Session::is_at_rest)
            && self.rail.as_ref().is_none_or(|rail| rail.is_at_rest())
    }

    /// Whether only news can give it work, and none of its operations can stall.
    pub fn needs_no_tick(&self) -> bool {
        self.is_at_rest() && !self.session.as_ref().is_some_and(Session::awaits_peer)
    }

    /// Whether it waits for something that wakes nobody.
    pub fn must_be_polled(&self) -> bool {
        self.rail.as_ref().is_some_and(|rail| rail.is_stopping())
    }

    /// Whether the peer would get all that it was promised if this end went now.
    pub fn is_flushed(&mut self) -> bool {
        self.session.as_ref().is_none_or(Session::is_flushed)
            && self.rail.as_mut().is_none_or(|rail| rail.is_flushed())
    }

    pub fn is_gone(&self) -> bool {
        self.rail.is_none() && self.session.as_ref().is_none_or(Session::is_gone)
    }
}
