//! Waiting between passes, where news can show, so that it is seen at once and not half a pass later.

use std::hint::spin_loop;

use super::Driver;
use super::cell::Cell;
use super::request::Glanced;
use super::session::Session;
use crate::transport::Lane;

/// How often a poller looks, with a pause after each look. Together they take about a microsecond.
const LOOKS: usize = 32;

/// Whether a glance may stand in for a pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Calm {
    /// Another thread has made a pass, and the inline port may not have seen its completions.
    Visited,
    /// A pass has just ended.
    Unknown,
    /// Since then there have been only lone messages, which leave a pass no work.
    Yes,
    No,
}

impl Driver {
    /// Watches the one active link for a moment in place of a pass, so that the inline port can return a
    /// message with none. It does nothing if a pass may have work, or if several peers are busy.
    #[inline(always)]
    pub fn glance(&mut self, now_ns: u64) -> Glanced {
        if self.calm == Calm::Unknown {
            self.calm = if self.is_calm() { Calm::Yes } else { Calm::No };
        }
        let may_glance = self.calm == Calm::Yes
            && now_ns < self.tick_at
            && !self.commands.has_news()
            && !self.mailbox.attention.has_any();
        let cell = self.active.first().and_then(|&index| self.cells[index].as_deref_mut());
        let Some(Cell { session: Some(session), rail: Some(rail), .. }) =
            cell.filter(|_| may_glance)
        else {
            return Glanced::Nothing;
        };
        let Some(link) = rail.usable_link() else { return Glanced::Nothing };
        let glanced = session.glance(&mut self.cx, link);
        if !matches!(glanced, Glanced::Message { .. }) {
            self.calm = Calm::No;
        }
        glanced
    }

    /// After a pass by another thread, whose completions the inline port must take first.
    pub fn forbid_glance(&mut self) {
        self.calm = Calm::Visited;
    }

    /// Whether the inline port must make a pass and take its completions before it sleeps.
    pub fn must_be_stepped(&self) -> bool {
        self.calm == Calm::Visited
    }

    /// Whether one cell is active, and only news can give a pass work.
    #[inline(never)]
    fn is_calm(&self) -> bool {
        let [index] = self.active[..] else { return false };
        let can_glance = |cell: &Cell| {
            cell.session.as_ref().is_some_and(Session::can_glance) && cell.is_at_rest()
        };
        !self.cx.gates.want_a_look(&self.cx.hub)
            && !self.cx.gpus.is_busy()
            && self.cells[index].as_deref().is_some_and(can_glance)
    }

    /// Watches the ports and shared memory for a moment, and returns as soon as they have news.
    ///
    /// For a spinning poller. It returns at once if a link or a GPU has to be polled.
    #[inline]
    pub fn watch(&mut self) {
        let mut link = match self.active[..] {
            _ if self.cx.gpus.is_busy() || self.cx.gates.want_a_look(&self.cx.hub) => return,
            [] => None,
            [index] => match self.cells[index].as_deref_mut().and_then(Cell::in_shared_memory) {
                Some(link) => Some(link),
                None => return,
            },
            _ => return,
        };
        let ports = &self.cx.ops.ports;
        for _ in 0..LOOKS / ports.len().max(1) {
            if let Some(end) = ports.iter().flatten().find(|end| end.requests.has_news()) {
                return end.requests.expect();
            }
            if link.as_mut().is_some_and(|link| {
                link.arrived(Lane::Message).is_some() || link.arrived(Lane::Bulk).is_some()
            }) {
                return;
            }
            if self.cx.gates.want_a_look(&self.cx.hub) {
                return;
            }
            spin_loop();
        }
    }
}
