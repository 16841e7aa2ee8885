//! Who steps the workers: a pinned thread each, or the one port of an inline engine.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::dormant::Dormant;
use super::handle::Workers;
use super::poller::Poller;
use super::step::Worker;
use crate::config::{Drive, Idle, Settings};
use crate::error::{Error, Fault, Result};
use crate::op::ports::PortShared;
use crate::shared::InlineWorker;
use crate::shared::{QUIET_LIMIT_NS, nanoseconds};
use crate::sync::biased::{Biased, Owner};
use crate::sync::lock;
use crate::sys::os::affinity::ThreadId;
use crate::sys::os::{clock, fork, futex};
use crate::topology::{Layout, PollerChoice, pin_current_thread};

/// The most passes that another thread makes at a time in place of an inline engine's port.
const TENDING_PASSES: usize = 64;

/// An engine's workers, and whatever steps them.
pub(crate) struct Pollers {
    pub workers: Arc<Workers>,
    /// So many of the first workers can be a peer's home, and so have its messages.
    pub homes: usize,
    /// Of an inline engine: its worker, until that stops. The port is the owner.
    inline: OnceLock<Arc<Biased<Option<Poller>>>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// From the start until the stop.
    dormant: Mutex<Option<Dormant>>,
    /// Why the engine is stopping, and the same as a flag for the polling loop.
    cause: OnceLock<Fault>,
    is_stopping: AtomicBool,
    /// The threads that may have messages to send. Relaxed: a count alone.
    lingering: AtomicIsize,
    /// The workers that have halted, and whether all of them became quiet.
    halted: Mutex<(Vec<Worker>, bool)>,
    /// The engine's ports, whose threads are woken when it has stopped.
    pub ports: Mutex<Vec<Weak<PortShared>>>,
}

impl Pollers {
    /// For an engine whose workers nothing steps yet.
    pub fn new(workers: Arc<Workers>, homes: usize) -> Arc<Self> {
        Arc::new(Self {
            workers,
            homes,
            inline: OnceLock::new(),
            threads: Mutex::new(Vec::new()),
            dormant: Mutex::new(None),
            cause: OnceLock::new(),
            is_stopping: AtomicBool::new(false),
            lingering: AtomicIsize::new(0),
            halted: Mutex::new((Vec::new(), true)),
            ports: Mutex::new(Vec::new()),
        })
    }

    /// Starts the workers of a layout, but for those that start on demand.
    pub fn start(settings: Settings, layout: Layout) -> Result<Arc<Self>> {
        let (is_inline, choices) = (settings.drive == Drive::Inline, layout.pollers.clone());
        let may_sleep: Vec<_> = choices.iter().map(|choice| choice.idle == Idle::Sleep).collect();
        let (workers, made) = Workers::new(settings, layout.nics.len(), &may_sleep)?;
        let pollers = Self::new(workers, choices.iter().filter(|it| it.is_home).count());
        let (mut started, mut dormant) = (Vec::new(), Vec::new());
        // A poller that panics at once must still find the dormant ones.
        let mut held = lock(&pollers.dormant);
        for (worker, choice) in made.into_iter().zip(&choices) {
            let mut poller = Some(Poller::new(worker, choice.idle, pollers.workers.settings.spin));
            if is_inline {
                pollers.inline.get_or_init(|| Biased::new(poller.take()));
                pollers.workers.inline.get_or_init(|| Arc::<Self>::downgrade(&pollers));
            } else if !choice.is_on_demand {
                started.push(pollers.spawn(&mut poller, choice));
            }
            dormant.push(poller);
        }
        let first = started.first().and_then(|first| first.as_ref().ok()).copied();
        *held = Some(Dormant::new(layout, dormant, first));
        drop(held);
        if let Some(first) = choices.iter().position(|choice| choice.is_on_demand) {
            let weak = Arc::downgrade(&pollers);
            let start = move |worker, nic| weak.upgrade().map_or(Ok(()), |it| it.wake(worker, nic));
            pollers.workers.on_demand.get_or_init(|| (first, Box::new(start)));
        }
        started.into_iter().try_for_each(|it| it.map(drop)).inspect_err(|_| pollers.stop())?;
        Ok(pollers)
    }

    /// Before a worker gets a link of this NIC.
    fn wake(self: &Arc<Self>, worker: usize, nic: usize) -> Result<()> {
        let mut dormant = lock(&self.dormant);
        let Some(dormant) = dormant.as_mut().filter(|_| !self.is_stopping()) else { return Ok(()) };
        let Some((poller, choice)) = dormant.wake(worker, nic) else { return Ok(()) };
        let mut poller = Some(poller);
        let started = self.spawn(&mut poller, &choice);
        poller.into_iter().for_each(|poller| dormant.put_back(worker, poller));
        started.map(drop)
    }

    /// Takes the poller, unless there is no thread to be had.
    fn spawn(self: &Arc<Self>, poller: &mut Option<Poller>, at: &PollerChoice) -> Result<ThreadId> {
        let ((give, take), (report, pinned)) = (mpsc::channel(), mpsc::channel());
        let (pollers, core) = (Arc::clone(self), at.core);
        let thread = thread::Builder::new().name(at.name.clone()).spawn(move || {
            report.send(core.map_or(Ok(()), pin_current_thread).map(|()| ThreadId::current())).ok();
            if let Ok(Some(poller)) = take.recv() {
                pollers.run(poller);
            }
        });
        lock(&self.threads).push(thread.map_err(|cause| Error::os("start a poller", cause))?);
        give.send(poller.take()).ok();
        pinned.recv().expect("the thread reports before it does anything else")
    }

    #[cfg(test)]
    pub fn thread_count(&self) -> usize {
        lock(&self.threads).len()
    }

    /// A poller's life.
    fn run(&self, mut poller: Poller) {
        self.lingering.fetch_add(1, Ordering::Relaxed);
        let polled = catch_unwind(AssertUnwindSafe(|| {
            while !self.is_stopping() {
                if poller.timed_pass() == 0 {
                    poller.idle(None, || self.is_stopping());
                }
            }
        }));
        self.retire(poller, polled.is_err());
    }

    #[inline]
    pub fn is_stopping(&self) -> bool {
        // Relaxed: a flag alone. `Waker::wake` makes a sleeper see it.
        self.is_stopping.load(Ordering::Relaxed)
    }

    /// Why the engine is stopping, from before any worker shuts a link for that reason.
    pub fn stop_cause(&self) -> Option<Fault> {
        self.cause.get().copied()
    }

    fn begin_stopping(&self, cause: Fault) {
        self.cause.get_or_init(|| cause);
        // Relaxed: see `is_stopping`.
        self.is_stopping.store(true, Ordering::Relaxed);
        self.workers.wakers.iter().for_each(|waker| waker.wake());
    }

    /// Stops one worker. The last to stop fails every operation, as only then is all memory quiet.
    pub fn retire(&self, mut poller: Poller, has_panicked: bool) {
        self.begin_stopping(if has_panicked { Fault::Panicked } else { Fault::Shutdown });
        let wait_for = |limit_ns: u64, done: &mut dyn FnMut() -> bool| {
            let until = clock::precise_ns() + limit_ns;
            catch_unwind(AssertUnwindSafe(|| {
                while !done() {
                    if clock::precise_ns() >= until {
                        return false;
                    }
                    thread::sleep(Duration::from_micros(50));
                }
                true
            }))
            .unwrap_or(false)
        };
        if !has_panicked {
            wait_for(nanoseconds(self.workers.settings.linger), &mut || {
                poller.worker.leave_fast_path();
                (0..TENDING_PASSES).any(|_| poller.timed_pass() == 0);
                poller.worker.is_flushed()
            });
        }
        // A peer on TCP is lost with any of its links, so none is shut while another lingers.
        self.lingering.fetch_sub(1, Ordering::Relaxed);
        if !has_panicked {
            wait_for(nanoseconds(self.workers.settings.linger), &mut || {
                self.lingering.load(Ordering::Relaxed) <= 0
            });
        }
        let mut worker = poller.worker;
        let is_quiet = wait_for(QUIET_LIMIT_NS, &mut || worker.halt());
        let unstarted = Vec::from_iter(lock(&self.dormant).iter_mut().flat_map(Dormant::take_all));
        let mut halted = lock(&self.halted);
        halted.0.extend(unstarted.into_iter().map(|poller| poller.worker).chain([worker]));
        halted.1 &= is_quiet;
        if halted.0.len() == self.workers.wakers.len() {
            let (workers, are_quiet) = std::mem::take(&mut *halted);
            drop(halted);
            self.conclude(workers, are_quiet);
        }
    }

    fn conclude(&self, workers: Vec<Worker>, are_quiet: bool) {
        let cause = self.cause.get().copied().filter(|_| are_quiet).unwrap_or(Fault::Leaked);
        for worker in workers {
            // Ports fail whatever this leaves undone, once they see that the engine has stopped.
            catch_unwind(AssertUnwindSafe(|| worker.conclude(cause))).ok();
        }
        self.workers.stopped.get_or_init(|| cause);
        if are_quiet {
            self.workers.discard();
        }
        self.workers.notice_alarm.ring();
        self.workers.tell_application();
        for port in lock(&self.ports).iter().filter_map(Weak::upgrade) {
            if port.bell.ring() {
                futex::wake(port.bell.futex().0);
            }
        }
    }

    /// Lets messages that were sent leave, stops every worker and fails every operation. Call it
    /// before closing the peers' control sockets. It is bounded, and does nothing in a forked child.
    pub fn stop(&self) {
        if self.workers.fork != fork::generation() {
            return;
        }
        self.begin_stopping(Fault::Shutdown);
        if self.inline.get().is_some() {
            self.workers.wait_until(Duration::MAX, || self.workers.stopped.get().is_some());
        }
        // A poller that is being started is among the threads once this lock is free.
        drop(lock(&self.dormant));
        let threads = std::mem::take(&mut *lock(&self.threads));
        for thread in threads {
            // A poller drops what it holds when it stops, and that may be the last of an engine.
            if thread.thread().id() != thread::current().id() {
                thread.join().ok();
            }
        }
        // Other engines may have the cores now. A poller that has yet to retire needs the dormant ones.
        if self.workers.stopped.get().is_some() {
            lock(&self.dormant).take();
        }
    }

    /// For the control thread, on every turn of its loop: passes on waiting commands, and steps an
    /// inline engine's worker while no port has it. Says whether to call again at once.
    pub fn tend(&self) -> bool {
        self.workers.flush();
        let visit = |inline: &Arc<Biased<_>>| inline.visit_unowned(Self::step_as_guest);
        self.inline.get().and_then(visit).is_some_and(|stepped| self.is_busy_after(stepped))
    }

    /// Says whether there is more to do. A worker that has panicked is taken out.
    fn step_as_guest(inline: &mut Option<Poller>) -> Result<bool, Option<Box<Poller>>> {
        let Some(poller) = inline else { return Ok(false) };
        let is_busy = || (0..TENDING_PASSES).all(|_| poller.guest_pass() > 0);
        catch_unwind(AssertUnwindSafe(is_busy)).map_err(|_| inline.take().map(Box::new))
    }

    /// Outside the lock, since what a stopping worker drops may come back to it.
    fn is_busy_after(&self, stepped: Result<bool, Option<Box<Poller>>>) -> bool {
        stepped.unwrap_or_else(|panicked| {
            panicked.into_iter().for_each(|poller| self.retire(*poller, true));
            false
        })
    }

    /// For an inline engine's port: the worker, unless another port has it.
    pub fn claim_inline(&self) -> Option<Owner<Option<Poller>>> {
        self.inline.get()?.claim()
    }
}

impl InlineWorker for Pollers {
    fn step_for_caller(&self) {
        let Some(inline) = self.inline.get() else { return };
        if self.is_stopping() {
            let poller = inline.visit(Option::take).flatten();
            poller.into_iter().for_each(|poller| self.retire(poller, false));
        } else if let Some(stepped) = inline.visit(Self::step_as_guest) {
            self.is_busy_after(stepped);
        }
    }
}
