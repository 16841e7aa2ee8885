//! Who steps the drivers: a pinned thread each, or the one port of an inline engine.

mod stepper;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub(crate) use stepper::Stepper;

use crate::config::{Drive, Idle, Settings};
use crate::driver::Driver;
use crate::driver::hub::{Hub, QUIET_LIMIT_NS, nanoseconds};
use crate::driver::ports::PortShared;
use crate::driver::waiting::InlineDriver;
use crate::error::{Error, Fault, Result};
use crate::sync::biased::{Biased, Owner};
use crate::sync::lock;
use crate::sys::os::{clock, fork, futex};
use crate::topology::{PollerChoice, pin_current_thread};

/// The most passes that another thread makes at a time in place of an inline engine's port.
const TENDING_PASSES: usize = 64;

/// An engine's drivers, and whatever steps them.
pub(crate) struct Pollers {
    pub hub: Arc<Hub>,
    /// Of an inline engine: its driver, until that stops. The port is the owner.
    inline: OnceLock<Arc<Biased<Option<Stepper>>>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// Why the engine is stopping, and the same as a flag for the polling loop.
    cause: OnceLock<Fault>,
    is_stopping: AtomicBool,
    /// The drivers that have halted, and whether all of them became quiet.
    halted: Mutex<(Vec<Driver>, bool)>,
    /// The engine's ports, whose threads are woken when it has stopped.
    pub ports: Mutex<Vec<Weak<PortShared>>>,
}

impl Pollers {
    /// For a hub whose drivers nothing steps yet.
    pub fn new(hub: Arc<Hub>) -> Arc<Self> {
        Arc::new(Self {
            hub,
            inline: OnceLock::new(),
            threads: Mutex::new(Vec::new()),
            cause: OnceLock::new(),
            is_stopping: AtomicBool::new(false),
            halted: Mutex::new((Vec::new(), true)),
            ports: Mutex::new(Vec::new()),
        })
    }

    /// Starts a driver for each choice, for an engine with this many NICs.
    pub fn start(settings: Settings, nics: usize, choices: &[PollerChoice]) -> Result<Arc<Self>> {
        let is_inline = settings.drive == Drive::Inline;
        let may_sleep: Vec<_> = choices.iter().map(|choice| choice.idle == Idle::Sleep).collect();
        let (hub, drivers) = Hub::new(settings, nics, &may_sleep)?;
        let pollers = Self::new(hub);
        let mut started = Ok(());
        for (driver, choice) in drivers.into_iter().zip(choices) {
            let stepper = Stepper::new(driver, choice.idle, pollers.hub.settings.spin);
            if is_inline {
                pollers.inline.get_or_init(|| Biased::new(Some(stepper)));
                pollers.hub.inline.get_or_init(|| Arc::<Self>::downgrade(&pollers));
            } else {
                started = started.and(pollers.spawn(stepper, choice));
            }
        }
        started.inspect_err(|_| pollers.stop())?;
        Ok(pollers)
    }

    fn spawn(self: &Arc<Self>, stepper: Stepper, choice: &PollerChoice) -> Result<()> {
        let (report, pinned) = mpsc::channel();
        let (pollers, core) = (Arc::clone(self), choice.core);
        let thread = thread::Builder::new().name(choice.name.clone()).spawn(move || {
            report.send(core.map_or(Ok(()), pin_current_thread)).ok();
            pollers.run(stepper);
        });
        lock(&self.threads).push(thread.map_err(|cause| Error::os("start a poller", cause))?);
        pinned.recv().unwrap_or(Ok(()))
    }

    /// A poller's life.
    fn run(&self, mut stepper: Stepper) {
        let polled = catch_unwind(AssertUnwindSafe(|| {
            while !self.is_stopping() {
                if stepper.timed_pass() == 0 {
                    stepper.idle(None, || self.is_stopping());
                }
            }
        }));
        self.retire(stepper, polled.is_err());
    }

    #[inline]
    pub fn is_stopping(&self) -> bool {
        // Relaxed: a flag alone. `Mailbox::wake` makes a sleeper see it.
        self.is_stopping.load(Ordering::Relaxed)
    }

    /// Why the engine is stopping, from before any driver shuts a link for that reason.
    pub fn stop_cause(&self) -> Option<Fault> {
        self.cause.get().copied()
    }

    fn begin_stopping(&self, cause: Fault) {
        self.cause.get_or_init(|| cause);
        // Relaxed: see `is_stopping`.
        self.is_stopping.store(true, Ordering::Relaxed);
        self.hub.mailboxes.iter().for_each(|mailbox| mailbox.wake());
    }

    /// Stops one driver. The last to stop fails every operation, as only then is all memory quiet.
    pub fn retire(&self, mut stepper: Stepper, has_panicked: bool) {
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
            wait_for(nanoseconds(self.hub.settings.linger), &mut || {
                stepper.driver.take_over_from_port();
                (0..TENDING_PASSES).any(|_| stepper.timed_pass() == 0);
                stepper.driver.is_flushed()
            });
        }
        let mut driver = stepper.driver;
        let is_quiet = wait_for(QUIET_LIMIT_NS, &mut || {
            driver.halt();
            driver.is_quiet()
        });
        let mut halted = lock(&self.halted);
        halted.0.push(driver);
        halted.1 &= is_quiet;
        if halted.0.len() == self.hub.mailboxes.len() {
            let (drivers, are_quiet) = std::mem::take(&mut *halted);
            drop(halted);
            self.conclude(drivers, are_quiet);
        }
    }

    fn conclude(&self, drivers: Vec<Driver>, are_quiet: bool) {
        let cause = self.cause.get().copied().filter(|_| are_quiet).unwrap_or(Fault::Leaked);
        for driver in drivers {
            // Ports fail whatever this leaves undone, once they see that the engine has stopped.
            catch_unwind(AssertUnwindSafe(|| driver.conclude(cause))).ok();
        }
        self.hub.stopped.get_or_init(|| cause);
        if are_quiet {
            self.hub.discard();
        }
        self.hub.notice_alarm.ring();
        self.hub.tell_application();
        for port in lock(&self.ports).iter().filter_map(Weak::upgrade) {
            if port.bell.ring() {
                futex::wake(port.bell.futex().0);
            }
        }
    }

    /// Lets messages that were sent leave, stops every driver and fails every operation. Call it
    /// before closing the peers' control sockets. It is bounded, and does nothing in a forked child.
    pub fn stop(&self) {
        if self.hub.fork != fork::generation() {
            return;
        }
        self.begin_stopping(Fault::Shutdown);
        if self.inline.get().is_some() {
            self.hub.wait_until(Duration::MAX, || self.hub.stopped.get().is_some());
        }
        let threads = std::mem::take(&mut *lock(&self.threads));
        for thread in threads {
            // A poller drops what it holds when it stops, and that may be the last of an engine.
            if thread.thread().id() != thread::current().id() {
                thread.join().ok();
            }
        }
    }

    /// For the control thread, on every turn of its loop: passes on waiting commands, and steps an
    /// inline engine's driver while no port has it. Says whether to call again at once.
    pub fn tend(&self) -> bool {
        self.hub.flush();
        let visit = |inline: &Arc<Biased<_>>| inline.visit_unowned(Self::step_as_guest);
        self.inline.get().and_then(visit).is_some_and(|stepped| self.is_busy_after(stepped))
    }

    /// Says whether there is more to do. A driver that has panicked is taken out.
    fn step_as_guest(inline: &mut Option<Stepper>) -> Result<bool, Option<Box<Stepper>>> {
        let Some(stepper) = inline else { return Ok(false) };
        let is_busy = || (0..TENDING_PASSES).all(|_| stepper.tending_pass() > 0);
        catch_unwind(AssertUnwindSafe(is_busy)).map_err(|_| inline.take().map(Box::new))
    }

    /// Outside the lock, since what a stopping driver drops may come back to it.
    fn is_busy_after(&self, stepped: Result<bool, Option<Box<Stepper>>>) -> bool {
        stepped.unwrap_or_else(|panicked| {
            panicked.into_iter().for_each(|stepper| self.retire(*stepper, true));
            false
        })
    }

    /// For an inline engine's port: the driver, unless another port has it.
    pub fn claim_inline(&self) -> Option<Owner<Option<Stepper>>> {
        self.inline.get()?.claim()
    }
}

impl InlineDriver for Pollers {
    fn step_for_caller(&self) {
        let Some(inline) = self.inline.get() else { return };
        if self.is_stopping() {
            let stepper = inline.visit(Option::take).flatten();
            stepper.into_iter().for_each(|stepper| self.retire(stepper, false));
        } else if let Some(stepped) = inline.visit(Self::step_as_guest) {
            self.is_busy_after(stepped);
        }
    }
}
