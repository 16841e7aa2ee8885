//! A worker and its pass. It has no clock and no thread, and never blocks.
//!
//! One thread at a time owns a worker: a poller, the inline port, or a test.

use std::hint::spin_loop;
use std::sync::Arc;
use std::time::Duration;

use super::command::Command;
use super::deadlines::Deadlines;
use super::dispatch::Dispatcher;
use super::fast::{Awaited, FastPath, Receive, Sent};
use super::gates::Gates;
use super::tasks::Tasks;
use crate::error::Fault;
use crate::memory::id::Id;
use crate::op::ports::PortEnd;
use crate::op::{Context, Extent, Request, Wait, Work};
use crate::shared::{Shared, Waker};
use crate::sync::counted;
use crate::transport::Lane;

/// How often timers are looked at.
const TICK_NS: u64 = 1_000_000;

/// How often a sleeping worker looks at what wakes nobody, such as a gate that a GPU opens.
const POLLING_NAP: Duration = Duration::from_micros(50);

/// How often a sleeping worker looks at grace periods and default deadlines.
const TIMER_NAP: Duration = Duration::from_millis(5);

/// How often [`Worker::watch`] looks, with a pause after each look: about a microsecond in all.
const LOOKS: usize = 32;

pub(crate) struct Worker {
    all: Dispatcher,
    commands: counted::Receiver<Command>,
    fast: FastPath,
    deadlines: Deadlines,
    /// Whether only news on its one link can give it work, if that has been found out since a pass.
    is_calm: Option<bool>,
}

impl Worker {
    pub(super) fn new(
        shared: Arc<Shared>,
        index: usize,
        commands: counted::Receiver<Command>,
    ) -> Self {
        let tasks = Tasks::new(shared.wakers[index].tasks, shared.settings.max_peers);
        let cx = Context::new(shared, index);
        let all = Dispatcher { cx, tasks, gates: Gates::new(), tick_at: 0 };
        Self {
            all,
            commands,
            fast: FastPath::new(0, 0),
            deadlines: Deadlines::default(),
            is_calm: None,
        }
    }

    /// Whether GPU memory has moved so lately that more is likely to. Waking takes as long as a GPU
    /// does to move hundreds of megabytes.
    pub fn expects_gpu_work(&self, now_ns: u64) -> bool {
        let cx = &self.all.cx;
        cx.gpus.used_at != 0
            && now_ns < cx.gpus.used_at + crate::shared::nanoseconds(cx.shared.settings.gpu.spin)
    }

    /// One bounded pass. Returns how much it did.
    #[inline]
    pub fn step(&mut self, now_ns: u64) -> usize {
        self.all.cx.set_time(now_ns);
        self.is_calm = None;
        self.fast.begin_pass(&mut self.all);
        let mut work = self.take_commands() + self.take_wake_ups() + self.take_requests();
        let Self { all, fast, .. } = self;
        if all.cx.gpus.is_busy() {
            work += all.cx.poll_gpus();
        }
        work += all.tasks.step(&mut all.cx, fast);
        if all.gates.want_a_look(&all.cx.shared) {
            work += all.open_gates(work == 0, |all, id| {
                if matches!(all.cx.ops[id].request.work, Work::Receive(_)) {
                    fast.admit_all(all);
                }
            });
        }
        if all.cx.now >= all.tick_at {
            work += self.tick();
        }
        let Dispatcher { cx, tasks, .. } = &mut self.all;
        if cx.ops.owes_wake {
            cx.wake_ports();
        }
        if cx.has_notices() {
            tasks.sweep(cx);
            cx.send_notices();
        }
        work
    }

    #[inline]
    fn take_commands(&mut self) -> usize {
        if self.commands.look().is_some() { self.obey_all() } else { 0 }
    }

    #[cold]
    fn obey_all(&mut self) -> usize {
        while let Some(command) = self.commands.take() {
            command.obey(&mut self.all);
        }
        1
    }

    #[inline]
    fn take_wake_ups(&mut self) -> usize {
        let Dispatcher { cx, tasks, .. } = &mut self.all;
        let has_any = cx.waker.attention.has_any();
        if has_any {
            cx.waker.attention.take(|task| tasks.unpark(task, cx.now));
        }
        has_any.into()
    }

    #[inline]
    fn take_requests(&mut self) -> usize {
        let mut work = 0;
        for port in 0..self.all.cx.ops.ports.len() {
            let Some(Some(end)) = self.all.cx.ops.ports.get_mut(port) else { continue };
            let Some(news) = end.requests.look() else { continue };
            // Whatever the requests name was announced before they were sent.
            self.take_commands();
            if let Some(Some(_)) = self.all.cx.ops.ports.get(port) {
                work += 1 + self.all.accept_all(port as u16);
                if news.poked {
                    self.fast.admit_all(&mut self.all);
                    self.all.take_cancels(port as u16);
                }
            }
        }
        work
    }

    #[cold]
    fn tick(&mut self) -> usize {
        self.all.tick_at = self.all.cx.now + TICK_NS;
        let expired = self.deadlines.expire(&mut self.all);
        let Dispatcher { cx, tasks, .. } = &mut self.all;
        cx.sweep_ports();
        let work = tasks.tick(cx, &mut self.fast);
        tasks.sweep(cx);
        expired + work
    }

    pub fn waker(&self) -> &Arc<Waker> {
        &self.all.cx.waker
    }

    /// Whether a read or a write is in progress, whose latency wants a precise clock.
    #[inline]
    pub fn is_timing(&self) -> bool {
        self.all.cx.transfers > 0
    }

    #[cfg(any(test, feature = "testkit"))]
    pub fn has_gpu_work(&self) -> bool {
        self.all.cx.gpus.is_busy()
    }

    /// Whether some links are heard only through the waker's epoll set.
    #[inline]
    pub fn has_parked(&self) -> bool {
        self.all.tasks.has_parked()
    }

    /// Makes a task active because its wake descriptor is readable.
    pub fn unpark(&mut self, task: usize) {
        self.all.tasks.unpark(task, self.all.cx.now);
    }

    /// For a spinning poller: watches the ports and shared memory for a moment, so that their news
    /// is seen at once and not half a pass later. It returns at once if anything has to be polled.
    #[inline]
    pub fn watch(&mut self) {
        let Dispatcher { cx, tasks, gates, .. } = &mut self.all;
        let any_active = tasks.any_active();
        let lone = tasks.lone().and_then(|task| task.conn_and_link());
        let mut link =
            lone.filter(|(conn, _)| conn.peer().caps.shares_memory).map(|(_, link)| link);
        if cx.gpus.is_busy() || (any_active && link.is_none()) {
            return;
        }
        for _ in 0..LOOKS / cx.ops.ports.len().max(1) {
            if let Some(end) = cx.ops.ports.iter().flatten().find(|end| end.requests.has_news()) {
                return end.requests.expect();
            }
            let has_slot = link.as_mut().is_some_and(|link| {
                link.arrived(Lane::Message).is_some() || link.arrived(Lane::Bulk).is_some()
            });
            if has_slot || gates.want_a_look(&cx.shared) {
                return;
            }
            spin_loop();
        }
    }

    /// After a pass that did nothing: arms every link, and says how long the caller may sleep on
    /// the waker's epoll set. `None` is for ever. [`disarm`](Self::disarm) follows in every case.
    pub fn arm(&mut self) -> Option<Duration> {
        let Dispatcher { cx, tasks, gates, tick_at } = &mut self.all;
        let mut nap = None;
        let mut at_most = |is_so: bool, most: Duration| {
            nap = nap.into_iter().chain(is_so.then_some(most)).min();
        };
        tasks.for_each_active(|task| {
            at_most(task.link().is_some_and(|link| !link.arm()), Duration::ZERO);
            at_most(task.rail.as_ref().is_some_and(|rail| rail.is_stopping()), POLLING_NAP);
            at_most(!task.needs_no_tick(), TIMER_NAP);
        });
        at_most(cx.gpus.is_busy() || gates.have(Wait::Due), Duration::ZERO);
        at_most(gates.must_be_polled(), POLLING_NAP);
        let is_clearing_up = cx.ops.ports.iter().flatten().any(|end| end.orphaned.is_some());
        at_most(cx.has_notices() || is_clearing_up || cx.transfers > 0, TIMER_NAP);
        if let Some((deadline_ns, _)) = cx.ops.next_timer() {
            at_most(true, Duration::from_nanos(deadline_ns.max(*tick_at).saturating_sub(cx.now)));
        }
        nap
    }

    /// Tasks that the sleep woke are unparked after this.
    pub fn disarm(&mut self) {
        self.all.tasks.for_each_active(|task| task.link().into_iter().for_each(|it| it.disarm()));
        self.all.gates.note_sleep();
    }
}

/// What the inline port asks of its worker, with no channel between them.
impl Worker {
    /// Returns the port's place.
    pub fn add_inline_port(&mut self, mut end: Box<PortEnd>) -> u16 {
        end.is_inline = true;
        let depth = end.ops.len();
        let place = self.all.cx.ops.add_port(end);
        self.fast = FastPath::new(place, depth);
        place
    }

    /// Takes any request.
    #[inline(never)]
    pub fn submit(&mut self, port: u16, request: Request, now_ns: u64) {
        self.fast.end_burst(&mut self.all);
        self.take_commands();
        self.all.cx.set_time(now_ns);
        if matches!(request.work, Work::Receive(_)) {
            self.fast.admit_all(&mut self.all);
        }
        self.all.accept(port, request);
    }

    #[inline(always)]
    pub fn send_fast(&mut self, peer: Id, message: &[u8]) -> Option<Sent> {
        self.fast.send(&mut self.all, peer, message)
    }

    #[inline(always)]
    pub fn receive_fast(&mut self, peer: Id, serial: u64, into: Extent) -> bool {
        self.fast.receive(&mut self.all, peer, serial, into)
    }

    #[inline(always)]
    pub fn fast_receives(&self) -> &[Receive] {
        self.fast.receives()
    }

    /// Waits a moment for a message in place of a pass, unless a pass may have other work.
    #[inline(always)]
    pub fn await_message(&mut self, now_ns: u64) -> Awaited {
        let Self { all, commands, is_calm, .. } = self;
        let may_wait = *is_calm.get_or_insert_with(|| Self::find_calm(all))
            && now_ns < all.tick_at
            && !commands.has_news()
            && !all.cx.waker.attention.has_any();
        let awaited = if may_wait { self.fast.await_message(all) } else { Awaited::Nothing };
        *is_calm = Some(matches!(awaited, Awaited::Message { .. }));
        awaited
    }

    #[inline(never)]
    fn find_calm(all: &mut Dispatcher) -> bool {
        let is_busy = all.gates.want_a_look(&all.cx.shared) || all.cx.gpus.is_busy();
        !is_busy && all.tasks.lone().is_some_and(|task| task.is_at_rest())
    }

    /// Before the port goes, or another thread makes a pass.
    pub fn leave_fast_path(&mut self) {
        self.fast.end_burst(&mut self.all);
        self.fast.admit_all(&mut self.all);
    }
}

/// How it ends.
impl Worker {
    /// Whether every peer would get all that it was promised if the engine went now.
    pub fn is_flushed(&mut self) -> bool {
        self.all.tasks.all().all(|task| task.is_flushed())
    }

    /// Shuts every link, and says whether no NIC and no GPU touches memory for this worker any more.
    /// It relies on little, so that it works after a panic too.
    pub fn halt(&mut self) -> bool {
        let Dispatcher { cx, tasks, .. } = &mut self.all;
        cx.gpus.shut_out(|_| true);
        cx.gpus.poll(cx.now);
        tasks.all().filter_map(|task| task.rail.as_mut()).fold(
            !cx.gpus.is_busy(),
            |is_quiet, rail| {
                rail.halt();
                rail.link().is_quiet() & is_quiet
            },
        )
    }

    /// Once all of the engine's workers are quiet: fails every operation and ends every grant.
    ///
    /// With [`Fault::Leaked`] they are not, and no memory that they might touch is ever released.
    pub fn conclude(mut self, fault: Fault) {
        self.commands.look();
        let mut held = Vec::new();
        while let Some(command) = self.commands.take() {
            match command {
                Command::AddPort(_) | Command::AddTask(..) => command.obey(&mut self.all),
                other => held.push(other),
            }
        }
        for conn in self.all.tasks.all().filter_map(|task| task.conn.as_ref()) {
            if fault == Fault::Leaked {
                conn.peer().ledger.leak();
            }
            conn.peer().ledger.close();
        }
        self.all.cx.ops.stop_all(fault);
        self.all.cx.wake_ports();
        if fault == Fault::Leaked {
            std::mem::forget((self, held));
        }
    }
}
