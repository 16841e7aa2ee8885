//! Deadlines, at a cost to a tick that does not grow with the operations that wait.
//!
//! An operation's own deadline is in a tree. The engine's deadline moves with every bit of progress,
//! which must stay one store. So ticks go round the slots, a few at a time.

use super::Driver;
use crate::error::Fault;

/// A round takes this part of the engine's deadline at most, and a stall is noticed that late.
const ROUNDS_PER_DEADLINE: u64 = 32;

const FEWEST_SLOTS_PER_TICK: u64 = 64;

/// Where the round has come to, and when.
#[derive(Default)]
pub(super) struct Sweep {
    port: usize,
    slot: usize,
    moved_at: u64,
}

impl Driver {
    /// Ends the operations whose time is up, and returns how many.
    pub(super) fn expire(&mut self) -> usize {
        let mut expired = 0;
        while let Some((_, id)) = self.cx.ops.next_timer().filter(|&(due, _)| due <= self.cx.now) {
            self.cx.ops.clear_timer(id);
            self.abort(id, Fault::TimedOut);
            expired += 1;
        }
        let elapsed_ns = self.cx.now - std::mem::replace(&mut self.sweep.moved_at, self.cx.now);
        if self.may_stall() { expired + self.find_stalls(elapsed_ns) } else { expired }
    }

    /// Whether any operation may have started.
    fn may_stall(&self) -> bool {
        let mut cells = self.active.iter().filter_map(|&index| self.cells[index].as_deref());
        self.is_timing() || cells.any(|cell| !cell.needs_no_tick())
    }

    fn find_stalls(&mut self, elapsed_ns: u64) -> usize {
        let ports = self.cx.ops.ports.iter().flatten().filter(|end| end.live > 0);
        let slots: u64 = ports.map(|end| end.ops.len() as u64).sum();
        let round_ns = (self.cx.patience.deadline_ns / ROUNDS_PER_DEADLINE).max(1);
        let share = slots.saturating_mul(elapsed_ns).div_ceil(round_ns);
        let (mut left, mut stalled) = (share.max(FEWEST_SLOTS_PER_TICK).min(slots), 0);
        let mut skips = self.cx.ops.ports.len() + 1;
        while left > 0 && skips > 0 {
            let Sweep { port, slot, .. } = &mut self.sweep;
            let end = self.cx.ops.ports.get(*port).and_then(Option::as_ref);
            let Some(end) = end.filter(|end| end.live > 0 && *slot < end.ops.len()) else {
                (*port, *slot, skips) = ((*port + 1) % self.cx.ops.ports.len(), 0, skips - 1);
                continue;
            };
            let id = end.ops.id(*slot);
            (*slot, left) = (*slot + 1, left - 1);
            let op = &self.cx.ops[id];
            if op.has_started() && op.fault.is_none() {
                let peer = op.request.peer;
                self.with_session(peer, |session, cx| stalled += session.check_progress(cx, id));
            }
        }
        stalled
    }
}
