//! A port for each thread that has work, and operations that any thread can wait for.
//!
//! Only its own thread submits to a port or sleeps in it. Another thread only ever tries the lock
//! and polls, so it never holds a submission up. Whoever has the lock publishes every completion.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::time::{Duration, Instant};

use super::background::Polled;
use super::lease::Lease;
use super::mutex::lock;
use super::patience::nap;
use crate::{Completion, Engine, Fault, Path, PeerId, Port, Rejected, Token};
use crossbeam_channel::{Receiver, Sender, unbounded};

/// A number that no other thread of the process ever has.
fn this_thread() -> u64 {
    static THREADS: AtomicU64 = AtomicU64::new(0);
    // Relaxed: it only has to be unique.
    thread_local!(static NUMBER: u64 = THREADS.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|number| *number)
}

/// One engine's ports, by thread.
pub struct Ports {
    depth: usize,
    open: Mutex<HashMap<u64, Arc<ThreadPort>>>,
}

impl Ports {
    pub fn new(depth: usize) -> Self {
        Self { depth, open: Mutex::default() }
    }

    /// A thread keeps its port while it holds this value or has an operation in flight. After that
    /// another may take it, so that threads which idle or have ended count against no limit.
    pub fn of_this_thread(&self, engine: &Engine) -> crate::Result<Arc<ThreadPort>> {
        let (thread, mut open) = (this_thread(), lock(&self.open));
        if let Some(port) = open.get(&thread) {
            return Ok(port.clone());
        }
        let idle = open.iter().find(|(_, port)| Arc::strong_count(port) == 1 && port.0.is_idle());
        let port = match idle.map(|(&thread, _)| thread).and_then(|thread| open.remove(&thread)) {
            Some(port) => port,
            None => {
                let state = State { port: engine.port(self.depth)?, flights: HashMap::new() };
                let (thread, cancels) = (AtomicU64::new(thread), unbounded());
                Arc::new(ThreadPort(Arc::new(Shared { thread, state: state.into(), cancels })))
            }
        };
        // Relaxed: it only decides whether a waiter sleeps in the port, and either way is safe.
        port.0.thread.store(thread, Ordering::Relaxed);
        open.insert(thread, port.clone());
        Ok(port)
    }
}

impl Polled for Ports {
    /// Publishes what has ended. After shutdown that is everything.
    fn poll(&self) {
        let ports = Vec::from_iter(lock(&self.open).values().map(|port| port.0.clone()));
        ports.iter().for_each(|port| port.poll());
    }
}

pub struct ThreadPort(Arc<Shared>);

struct Shared {
    thread: AtomicU64,
    state: Mutex<State>,
    /// Those that the port has not been given yet.
    cancels: (Sender<Token>, Receiver<Token>),
}

struct State {
    port: Port,
    flights: HashMap<Token, Arc<Flight>>,
}

impl ThreadPort {
    /// Publishes what has ended.
    pub fn poll(&self) {
        self.0.poll();
    }

    /// Starts an operation. `lease` is where its buffer, if it has one, goes back to.
    pub fn submit(
        &self,
        lease: Option<&Lease>,
        submit: impl FnOnce(&mut Port) -> Result<Token, Rejected>,
    ) -> Result<Arc<Flight>, Rejected> {
        let mut state = lock(&self.0.state);
        self.0.advance(&mut state, Duration::ZERO);
        let token = submit(&mut state.port)?;
        let (port, lease) = (self.0.clone(), lease.cloned());
        let flight = Arc::new(Flight { port, token, lease, outcome: OnceLock::new() });
        state.flights.insert(token, flight.clone());
        Ok(flight)
    }
}

impl Shared {
    /// Publishes what has ended, unless another thread has the port.
    fn try_advance(&self) -> Option<MutexGuard<'_, State>> {
        let mut state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        self.advance(&mut state, Duration::ZERO);
        Some(state)
    }

    fn poll(&self) {
        self.try_advance();
    }

    fn is_idle(&self) -> bool {
        self.try_advance().is_some_and(|state| state.flights.is_empty())
    }

    /// Passes cancels on, and publishes completions, waiting for the first for at most `timeout`.
    fn advance(&self, State { port, flights }: &mut State, mut timeout: Duration) {
        for token in self.cancels.1.try_iter() {
            // It fails only if the operation has been collected since.
            port.cancel(token).ok();
        }
        while !flights.is_empty()
            && let Some(completion) = port.next(std::mem::take(&mut timeout))
        {
            if let Some(flight) = flights.remove(&completion.token) {
                flight.end(completion);
            }
        }
    }
}

/// What a successful operation reports.
#[derive(Clone, Copy, Default)]
pub struct Success {
    pub value: u64,
    pub path: Option<Path>,
    pub peer: Option<PeerId>,
    pub duration: Duration,
}

pub type Outcome = Result<Success, Fault>;

/// One operation, from its submission on.
pub struct Flight {
    port: Arc<Shared>,
    token: Token,
    lease: Option<Lease>,
    outcome: OnceLock<Outcome>,
}

impl Flight {
    fn end(&self, Completion { result, value, path, peer, duration, buf, .. }: Completion) {
        if let Some(lease) = &self.lease {
            lease.give_back(buf);
        }
        self.outcome.get_or_init(|| result.map(|()| Success { value, path, peer, duration }));
    }

    /// It never blocks.
    pub fn poll(&self) -> Option<Outcome> {
        if self.outcome.get().is_none() {
            self.port.poll();
        }
        self.outcome.get().copied()
    }

    pub fn shares_port_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.port, &other.port)
    }

    /// Waits for at most `slice`, as part of a wait that began at `start`.
    pub fn rest(&self, start: Instant, slice: Duration) -> Option<Outcome> {
        self.rest_unless(start, slice, || self.outcome.get().is_some());
        self.poll()
    }

    /// As [`rest`](Self::rest), for any operation of its port. `has_news` looks at
    /// [`outcome`](Self::outcome)s.
    pub fn rest_unless(&self, start: Instant, slice: Duration, has_news: impl Fn() -> bool) {
        // Relaxed: see `of_this_thread`.
        if self.port.thread.load(Ordering::Relaxed) == this_thread() {
            let mut state = lock(&self.port.state);
            if !has_news() {
                self.port.advance(&mut state, slice);
            }
        } else {
            self.port.poll();
            if !has_news() {
                nap(start, slice);
            }
        }
    }

    /// As far as it has been published.
    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome.get().copied()
    }

    /// The next thread that waits for it, or that uses its port, passes the cancel on.
    pub fn ask_to_cancel(&self) {
        if self.outcome.get().is_none() {
            self.port.cancels.0.send(self.token).ok();
        }
    }

    /// Passes the cancel on now. A thread that sleeps in the port does so after its slice.
    pub fn cancel(&self) {
        self.ask_to_cancel();
        self.poll();
    }
}
