//! The work of the package's one Python thread, which runs `spinlane/_log.py`.
//!
//! No thread of the engine may take the GIL, and the program may never call us again. So this
//! thread passes log records on, collects the completions that nobody waits for, and releases the
//! objects that the engine has finished with. It takes the GIL only for a record or an object.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use crossbeam_utils::atomic::AtomicCell;
use pyo3::prelude::*;

use super::living::Living;
use super::mutex::lock;

/// Later records are dropped until these have been passed on.
const MAX_WAITING: usize = 4096;

const TICK: Duration = Duration::from_millis(50);

/// A level of `logging`, the text, and the seconds since the epoch.
pub type Line = (u8, String, f64);

/// Something with completions to collect.
pub trait Polled: Send + Sync {
    fn poll(&self);
}

/// A forked child makes its own, as its parent's threads may have been in the middle of this one.
static CURRENT: AtomicCell<Option<&'static Background>> = AtomicCell::new(None);

// Every atomic is relaxed: each is a count or a hint, and nothing is read behind it.
pub struct Background {
    process: u32,
    lines: (Sender<Line>, Receiver<Line>),
    queued: AtomicU64,
    taken: AtomicU64,
    passed_on: AtomicU64,
    has_objects: AtomicBool,
    polled: Mutex<Living<dyn Polled>>,
}

impl Background {
    pub fn current() -> Option<&'static Self> {
        CURRENT.load().filter(|background| background.process == std::process::id())
    }

    /// Starts the thread, unless this process has it.
    pub fn start(py: Python<'_>) -> PyResult<&'static Self> {
        // First, since an import lets go of the GIL, which alone keeps two callers apart.
        let module = py.import("spinlane._log")?;
        if let Some(background) = Self::current() {
            return Ok(background);
        }
        let background = &*Box::leak(Box::new(Self {
            process: std::process::id(),
            lines: bounded(MAX_WAITING),
            queued: AtomicU64::new(0),
            taken: AtomicU64::new(0),
            passed_on: AtomicU64::new(0),
            has_objects: AtomicBool::new(false),
            polled: Mutex::new(Living::new()),
        }));
        CURRENT.store(Some(background));
        module.call_method0("start").inspect_err(|_| CURRENT.store(None))?;
        Ok(background)
    }

    pub fn watch(&self, polled: &Arc<dyn Polled>) {
        lock(&self.polled).add(polled);
    }

    pub fn log(&self, line: Line) {
        if self.lines.0.try_send(line).is_ok() {
            self.queued.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// A thread with no GIL has dropped an object, which PyO3 releases once one takes the GIL.
    pub fn release_objects(&self) {
        self.has_objects.store(true, Ordering::Relaxed);
    }

    /// How many records there have been.
    pub fn logged(&self) -> u64 {
        self.queued.load(Ordering::Relaxed)
    }

    /// Waits until the records so far have left, or the time is up. The GIL must be free.
    pub fn flush(&self, timeout: Duration) {
        let (start, logged) = (Instant::now(), self.logged());
        while self.passed_on.load(Ordering::Relaxed) < logged && start.elapsed() < timeout {
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    fn next_record(&self) -> Option<Line> {
        self.passed_on.store(self.taken.load(Ordering::Relaxed), Ordering::Relaxed);
        loop {
            let polled = lock(&self.polled).all();
            polled.iter().for_each(|polled| polled.poll());
            if self.has_objects.swap(false, Ordering::Relaxed) {
                return None;
            }
            if let Ok(line) = self.lines.1.recv_timeout(TICK) {
                self.taken.fetch_add(1, Ordering::Relaxed);
                return Some(line);
            }
        }
    }
}

/// Waits for the next record, and counts the last as passed on. None is for objects to release.
#[pyfunction]
pub fn next_record(py: Python<'_>) -> Option<Line> {
    py.detach(|| Background::current()?.next_record())
}
