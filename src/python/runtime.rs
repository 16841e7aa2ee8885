//! An engine with its ports, which every Python object that came from it keeps alive.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;

use super::background::{Background, Polled};
use super::inbox::Inbox;
use super::living::Living;
use super::mutex::lock;
use super::patience::blocking;
use super::ports::{Ports, ThreadPort};
use crate::{Builder, Drive, Engine, ErrorKind, PeerId, Rejection};

/// How long an exit waits for the handlers of the last log records.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// Locked only with the GIL, so a fork never finds it locked.
static RUNTIMES: Mutex<Living<Runtime>> = Mutex::new(Living::new());

pub struct Runtime {
    engine: Engine,
    ports: Arc<Ports>,
    pub inbox: Inbox,
    process: u32,
    is_closing: AtomicBool,
    is_closed: AtomicBool,
}

impl Runtime {
    pub fn start(py: Python<'_>, builder: Builder, depth: usize) -> PyResult<Arc<Self>> {
        let background = Background::start(py)?;
        let runtime = blocking(py, None, |_| {
            let runtime = Self {
                // An inline engine would serve its peers only while Python waits in it.
                engine: builder.drive(Drive::Thread).start()?,
                ports: Arc::new(Ports::new(depth)),
                inbox: Inbox::default(),
                process: std::process::id(),
                is_closing: AtomicBool::new(false),
                is_closed: AtomicBool::new(false),
            };
            // This finds a bad depth now.
            runtime.port()?;
            background.watch(&(runtime.ports.clone() as Arc<dyn Polled>));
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
        (!self.is_closing.load(Ordering::Relaxed)).then_some(&self.engine).ok_or(Rejection::Closed)
    }

    /// Refuses only once a close has finished, and so all memory is quiet.
    pub fn check_not_closed(&self) -> Result<(), Rejection> {
        self.check_process()?;
        // Acquire: pairs with `close`.
        (!self.is_closed.load(Ordering::Acquire)).then_some(()).ok_or(Rejection::Closed)
    }

    /// The peer that a completion or an event names.
    pub fn peer(&self, id: PeerId) -> Option<crate::Peer> {
        self.engine.known_peer(id)
    }

    /// The calling thread's port.
    pub fn port(&self) -> crate::Result<Arc<ThreadPort>> {
        self.ports.of_this_thread(self.engine()?)
    }

    /// Collects completions that nobody waits for, which lets go of their memory.
    pub fn poll(&self) {
        self.ports.poll();
    }

    /// Makes memory. Operations that have ended may still hold some, so it tries twice.
    pub fn with_room<T>(&self, make: impl Fn(&Engine) -> crate::Result<T>) -> crate::Result<T> {
        make(self.engine()?).or_else(|error| match error.kind() {
            ErrorKind::Limit | ErrorKind::LockedMemory | ErrorKind::OutOfMemory => {
                self.poll();
                self.inbox.drop_spares();
                make(self.engine()?)
            }
            _ => Err(error),
        })
    }

    pub fn close(&self) {
        if self.check_process().is_ok() {
            // Relaxed: see `engine`. Release: pairs with `check_not_closed`.
            self.is_closing.store(true, Ordering::Relaxed);
            self.engine.shutdown();
            self.poll();
            self.is_closed.store(true, Ordering::Release);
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
pub fn close_all(py: Python<'_>) {
    let runtimes = lock(&RUNTIMES).all();
    py.detach(|| {
        runtimes.iter().for_each(|runtime| runtime.close());
        crate::nixl::close_all();
        Background::current().inspect(|background| background.flush(EXIT_PATIENCE));
    });
}
