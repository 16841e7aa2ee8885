//! An engine with its ports, which every Python object that came from it keeps alive.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;

use super::patience::blocking;
use super::ports::{Ports, ThreadPort};
use super::{lock, log};
use crate::{Builder, Drive, Engine, Rejection};

/// A list that keeps nothing alive, and forgets what has gone as it grows.
pub struct Living<T>(Vec<Weak<T>>);

impl<T> Living<T> {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn add(&mut self, item: &Arc<T>) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|item| item.strong_count() > 0);
            // So that a nearly full list is not swept at every call.
            self.0.reserve(self.0.len());
        }
        self.0.push(Arc::downgrade(item));
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.iter().filter_map(Weak::upgrade).collect()
    }
}

/// Locked only with the GIL, so a fork never finds it locked.
static RUNTIMES: Mutex<Living<Runtime>> = Mutex::new(Living::new());

pub struct Runtime {
    engine: Engine,
    ports: Ports,
    process: u32,
    is_closed: AtomicBool,
}

impl Runtime {
    pub fn start(py: Python<'_>, builder: Builder, depth: usize) -> PyResult<Arc<Self>> {
        let runtime = blocking(py, None, |_| {
            // An inline engine would serve its peers only while Python waits in it.
            let engine = builder.drive(Drive::Thread).start()?;
            let (ports, process) = (Ports::new(depth), std::process::id());
            let runtime = Self { engine, ports, process, is_closed: AtomicBool::new(false) };
            // This finds a bad depth now.
            runtime.port()?;
            Ok(Arc::new(runtime))
        })?;
        lock(&RUNTIMES).add(&runtime);
        Ok(runtime)
    }

    /// Must come before any lock is taken: a fork copies locks that other threads hold.
    pub fn check_process(&self) -> Result<(), Rejection> {
        (self.process == std::process::id()).then_some(()).ok_or(Rejection::Forked)
    }

    pub fn engine(&self) -> Result<&Engine, Rejection> {
        self.check_process()?;
        // Relaxed: the engine refuses a call that misses it.
        (!self.is_closed.load(Ordering::Relaxed)).then_some(&self.engine).ok_or(Rejection::Closed)
    }

    /// The calling thread's port.
    pub fn port(&self) -> crate::Result<Arc<ThreadPort>> {
        self.ports.of_this_thread(self.engine()?)
    }

    /// Collects completions that nobody waits for, which lets go of their memory.
    pub fn poll(&self) {
        self.ports.poll();
    }

    pub fn close(&self) {
        if self.check_process().is_ok() {
            // Relaxed: see `engine`.
            self.is_closed.store(true, Ordering::Relaxed);
            self.engine.shutdown();
            self.poll();
        }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.close();
    }
}

/// Stops every engine before the interpreter, and CUDA after it, take their memory away.
#[pyfunction]
pub fn close_all(py: Python<'_>) -> PyResult<()> {
    log::prepare_for_exit(py);
    let runtimes = lock(&RUNTIMES).all();
    blocking(py, None, |_| {
        runtimes.iter().for_each(|runtime| runtime.close());
        Ok(())
    })
}
