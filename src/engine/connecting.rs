//! A connection that is being made in the background. A thread of its own dials.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::{Engine, handle};
use crate::control::dial;
use crate::error::{Fault, Rejection, Result};
use crate::peer::Peer;
use crate::sync::lock;
use crate::sys::os::fork;
use crate::worker::Workers;

/// The token of [`Engine::start_connect`]. Any thread may use it, and clones share it.
///
/// Dropping it does not end the attempt: the peer then shows only in the engine's events.
#[derive(Clone)]
pub struct Connecting(Arc<Attempt>);

struct Attempt {
    workers: Arc<Workers>,
    outcome: Mutex<Option<Result<Peer>>>,
    ended: Condvar,
}

impl Engine {
    /// Starts to [`connect`](Self::connect), and returns at once.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let server = spinlane::Engine::builder().listen("127.0.0.1:0").start()?;
    /// # let (engine, address) = (spinlane::Engine::builder().start()?, server.local_address().unwrap());
    /// let connecting = engine.start_connect(address, Duration::from_secs(30))?;
    /// let peer = loop {
    ///     // ... one step of the server ...
    ///     if let Some(outcome) = connecting.wait(Duration::ZERO) {
    ///         break outcome?;
    ///     }
    /// };
    /// # assert!(peer.fault().is_none());
    /// # Ok::<(), spinlane::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the engine has shut down, or no thread can be started. All other errors of `connect` come
    /// from [`Connecting::wait`].
    pub fn start_connect(
        &self,
        address: impl fmt::Display,
        timeout: Duration,
    ) -> Result<Connecting> {
        let (address, control) = (address.to_string(), self.control.clone());
        let action = format!("connect to {address}");
        control.check(&action)?;
        let (outcome, ended) = Default::default();
        let attempt = Arc::new(Attempt { workers: control.workers.clone(), outcome, ended });
        let connecting = Connecting(attempt.clone());
        dial::spawn(&self.control, "spinlane-dial", &action, move || {
            let state =
                dial::connect(&control, &address, timeout, || lock(&attempt.outcome).is_some());
            attempt.end(state.map(|state| handle(&control, state)));
        })?;
        Ok(connecting)
    }
}

impl Attempt {
    /// Only the first outcome counts.
    fn end(&self, outcome: Result<Peer>) {
        lock(&self.outcome).get_or_insert(outcome);
        self.ended.notify_all();
        self.workers.tell_application();
    }

    fn is_inherited(&self) -> bool {
        self.workers.fork != fork::generation()
    }
}

impl Connecting {
    /// What `connect` would have returned, as often as it is asked for.
    ///
    /// `None` means that this wait's time ran out, and the attempt goes on. Zero only polls.
    pub fn wait(&self, timeout: Duration) -> Option<Result<Peer>> {
        if self.0.is_inherited() {
            return Some(Err(Rejection::Forked.into()));
        }
        let is_pending = |outcome: &mut Option<_>| outcome.is_none();
        let waited = self.0.ended.wait_timeout_while(lock(&self.0.outcome), timeout, is_pending);
        waited.unwrap_or_else(PoisonError::into_inner).0.clone()
    }

    /// Ends the attempt with [`Fault::Cancelled`], unless it has ended. A handshake that has begun
    /// may still make a peer.
    pub fn cancel(&self) {
        if !self.0.is_inherited() {
            self.0.end(Err(Fault::Cancelled.into()));
        }
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connecting").field(&self.wait(Duration::ZERO)).finish()
    }
}
