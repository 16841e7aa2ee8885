//! The driver's tick, and how it spends nothing on what is idle: parked cells, and sleep.

use std::time::Duration;

use super::cell::Cell;
use super::gates::Wait;
use super::marks::mark;
use super::{Driver, TICK_NS};

/// A cell that has been idle this long is parked, unless it is the only active one.
const PARK_NS: u64 = 20_000_000;

/// How often a sleeping driver looks at a gate that only a GPU or another thread opens.
const GATE_NAP: Duration = Duration::from_micros(50);

/// How often a sleeping driver looks at grace periods and default deadlines.
const TIMER_NAP: Duration = Duration::from_millis(5);

/// Makes a parked cell active.
pub(super) fn unpark(
    cells: &mut [Option<Box<Cell>>],
    active: &mut Vec<usize>,
    parked: &mut usize,
    index: usize,
    now: u64,
) {
    let Some(Some(cell)) = cells.get_mut(index) else { return };
    if !cell.is_active {
        (cell.is_active, cell.worked_at) = (true, now);
        cell.link().into_iter().for_each(|link| link.disarm());
        active.push(index);
        *parked -= 1;
    }
}

impl Driver {
    /// Makes a cell active because its wake descriptor is readable, or it has been given work.
    #[cold]
    pub fn unpark(&mut self, index: usize) {
        unpark(&mut self.cells, &mut self.active, &mut self.parked, index, self.cx.now);
    }

    /// Whether some links are heard only through the mailbox's epoll set.
    #[inline]
    pub fn has_parked(&self) -> bool {
        self.parked > 0
    }

    #[cold]
    pub(super) fn tick(&mut self) -> usize {
        self.tick_at = self.cx.now + TICK_NS;
        let mut work = self.expire();
        self.sweep_ports();
        let Self { active, cells, cx, parked, .. } = self;
        let mut awake = active.len();
        active.retain(|&index| {
            let Some(cell) = &mut cells[index] else { return false };
            work += cell.tick(cx);
            let is_idle = cx.now >= cell.worked_at + PARK_NS && cell.needs_no_tick();
            if awake == 1 || !is_idle || cell.is_gone() {
                return true;
            }
            // After a step that does nothing, only its link or a wake-up can give it work.
            if cell.step(cx) > 0 {
                work += 1;
                return true;
            }
            if let Some(link) = cell.link()
                && !link.arm()
            {
                link.disarm();
                return true;
            }
            mark("park");
            cell.is_active = false;
            (awake, *parked) = (awake - 1, *parked + 1);
            false
        });
        self.sweep();
        work
    }

    /// After a pass that did nothing: arms every link, and says how long the caller may sleep on
    /// the mailbox's epoll set. `None` is for ever. [`rise`](Self::rise) follows in every case.
    pub fn lie_down(&mut self) -> Option<Duration> {
        let mut nap = None;
        let mut at_most = |most: Duration| nap = Some(nap.map_or(most, |nap| most.min(nap)));
        for &index in &self.active {
            let Some(cell) = &mut self.cells[index] else { continue };
            if cell.link().is_some_and(|link| !link.arm()) {
                at_most(Duration::ZERO);
            } else if cell.must_be_polled() {
                at_most(GATE_NAP);
            } else if !cell.needs_no_tick() {
                at_most(TIMER_NAP);
            }
        }
        if self.cx.gpus.is_busy() {
            at_most(Duration::ZERO);
        }
        let is_clearing_up = self.cx.ops.ports.iter().flatten().any(|end| end.orphaned.is_some());
        if self.cx.has_notices() || is_clearing_up || self.cx.transfers > 0 {
            at_most(TIMER_NAP);
        }
        if let Some((deadline_ns, _)) = self.cx.ops.next_timer() {
            let due = deadline_ns.max(self.tick_at);
            at_most(Duration::from_nanos(due.saturating_sub(self.cx.now)));
        }
        if self.cx.gates.have(Wait::Due) {
            at_most(Duration::ZERO);
        } else if self.cx.gates.must_be_polled() {
            at_most(GATE_NAP);
        }
        nap
    }

    /// Ends [`lie_down`](Self::lie_down). Cells that the sleep woke are unparked after this.
    pub fn rise(&mut self) {
        for &index in &self.active {
            let link = self.cells[index].as_mut().and_then(|cell| cell.link());
            link.into_iter().for_each(|link| link.disarm());
        }
        self.cx.gates.note_sleep();
    }
}
