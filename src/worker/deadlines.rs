//! Deadlines, at a cost to a tick that does not grow with the operations that wait.
//!
//! An operation's own deadline is in a tree. The engine's deadline moves with every bit of progress,
//! which must stay one store. So ticks go round the slots, a few at a time.

use super::dispatch::Dispatcher;
use crate::error::Fault;

/// A round takes this part of the engine's deadline at most, and a stall is noticed that late.
const ROUNDS_PER_DEADLINE: u64 = 32;

const FEWEST_SLOTS_PER_TICK: u64 = 64;

/// Where the round has come to, and when.
#[derive(Default)]
pub(super) struct Deadlines {
    port: usize,
    slot: usize,
    moved_at: u64,
}

impl Deadlines {
    /// Ends the operations whose time is up, and returns how many.
    pub fn expire(&mut self, all: &mut Dispatcher) -> usize {
        let (now, mut expired) = (all.cx.now, 0);
        while let Some((_, id)) = all.cx.ops.next_timer().filter(|&(due, _)| due <= now) {
            all.cx.ops.clear_timer(id);
            all.abort(id, Fault::TimedOut);
            expired += 1;
        }
        let elapsed_ns = now - std::mem::replace(&mut self.moved_at, now);
        let mut may_stall = all.cx.transfers > 0;
        all.tasks.for_each_active(|task| may_stall = may_stall || !task.needs_no_tick());
        if may_stall { expired + self.find_stalls(all, elapsed_ns) } else { expired }
    }

    fn find_stalls(&mut self, all: &mut Dispatcher, elapsed_ns: u64) -> usize {
        let ports = all.cx.ops.ports.iter().flatten().filter(|end| end.live > 0);
        let slots: u64 = ports.map(|end| end.ops.len() as u64).sum();
        let round_ns = (all.cx.timeouts.deadline_ns / ROUNDS_PER_DEADLINE).max(1);
        let share = slots.saturating_mul(elapsed_ns).div_ceil(round_ns);
        let (mut left, mut stalled) = (share.max(FEWEST_SLOTS_PER_TICK).min(slots), 0);
        let mut skips = all.cx.ops.ports.len() + 1;
        while left > 0 && skips > 0 {
            let end = all.cx.ops.ports.get(self.port).and_then(Option::as_ref);
            let Some(end) = end.filter(|end| end.live > 0 && self.slot < end.ops.len()) else {
                (self.port, self.slot) = ((self.port + 1) % all.cx.ops.ports.len(), 0);
                skips -= 1;
                continue;
            };
            let id = end.ops.id(self.slot);
            (self.slot, left) = (self.slot + 1, left - 1);
            let op = &all.cx.ops[id];
            if op.has_started() && op.fault.is_none() {
                let has_ended =
                    all.with_conn(op.request.peer, |conn, cx| conn.check_progress(cx, id));
                stalled += usize::from(has_ended == Some(true));
            }
        }
        stalled
    }
}
