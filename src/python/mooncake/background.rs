//! Asynchronous calls. Each peer that has some gets a thread, so a paused one holds up no other.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use pyo3::prelude::*;

use super::call::Call;
use crate::PeerId;
use crate::gpu::Latch;
use crate::python::errors::{InputError, LimitError};
use crate::python::mutex::lock;
use crate::python::patience::{Aside, blocking};
use crate::python::ports::ThreadPort;
use crate::python::runtime::Runtime;

/// How long a thread outlasts its last call.
const LINGER: Duration = Duration::from_secs(1);

/// The bounds of a wait for the oldest call, which a new one or the end of another does not cut short.
const SHORTEST_REST: Duration = Duration::from_micros(20);
const LONGEST_REST: Duration = Duration::from_millis(1);

/// Who waits for a call.
pub enum Waiter {
    Caller(Sender<PyResult<()>>),
    /// Dropping the latch lets the stream go on.
    Stream(Latch),
}

type Job = (Call, Waiter);

#[derive(Default)]
pub struct Threads(Mutex<HashMap<PeerId, Sender<Job>>>);

impl Threads {
    /// Makes sure that the peer has a thread, and only then asks `start` who waits for the call.
    /// Gives the call back if nobody does.
    pub fn submit(
        self: &Arc<Self>,
        runtime: &Arc<Runtime>,
        call: Call,
        start: impl FnOnce() -> Option<Waiter>,
    ) -> PyResult<Option<Call>> {
        let (peer, mut queues) = (call.client.peer.id(), lock(&self.0));
        let queue = match queues.entry(peer) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let ((sender, jobs), (report, started)) = (unbounded(), bounded(1));
                let (threads, runtime) = (self.clone(), runtime.clone());
                let thread = std::thread::Builder::new().name("spinlane-async".into());
                let run = move || match runtime.port() {
                    Ok(port) => {
                        report.send(Ok(())).ok();
                        threads.run(peer, &jobs, &runtime, &port);
                    }
                    Err(error) => drop(report.send(Err(error))),
                };
                let refusal =
                    |error| LimitError::new_err(format!("cannot start a thread: {error}"));
                thread.spawn(run).map_err(refusal)?;
                started.recv().unwrap_or(Ok(()))?;
                entry.insert(sender)
            }
        };
        let Some(waiter) = start() else { return Ok(Some(call)) };
        // The thread ends only once it has taken its queue out of the table.
        queue.send((call, waiter)).ok();
        Ok(None)
    }

    fn run(&self, peer: PeerId, queue: &Receiver<Job>, runtime: &Runtime, port: &ThreadPort) {
        let (mut jobs, mut last_news) = (Vec::new(), Instant::now());
        loop {
            if jobs.is_empty() {
                let last_look = || {
                    let mut queues = lock(&self.0);
                    queue.try_recv().inspect_err(|_| drop(queues.remove(&peer)))
                };
                let Ok(job) = queue.recv_timeout(LINGER).or_else(|_| last_look()) else { return };
                jobs.push(job);
                last_news = Instant::now();
            }
            jobs.extend(queue.try_iter().take(queue.len()));
            let (count, mut has_room) = (jobs.len(), true);
            let mut ended = Vec::new();
            let has_ended = |(call, _): &mut Job| {
                call.advance(port, &mut has_room).map(|outcome| ended.push(outcome)).is_some()
            };
            let gone = Vec::from_iter(jobs.extract_if(.., has_ended));
            gone.into_iter().zip(ended).for_each(|(job, outcome)| end(job, outcome, runtime));
            if jobs.len() < count {
                last_news = Instant::now();
            } else if queue.is_empty() {
                jobs[0].0.rest((last_news.elapsed() / 16).clamp(SHORTEST_REST, LONGEST_REST));
            }
            port.poll();
        }
    }
}

fn end((call, waiter): Job, outcome: PyResult<()>, runtime: &Runtime) {
    let target = call.target.clone();
    // First, so that whoever hears of the end finds the memory free.
    drop(call);
    match (waiter, outcome) {
        (Waiter::Caller(caller), outcome) => drop(caller.send(outcome)),
        // As in Mooncake.
        (Waiter::Stream(_held), Err(error)) if runtime.engine().is_ok() => {
            // An exception's text needs the GIL, whose holder may be waiting for the stream.
            let cause = Aside::start(move || error.to_string()).take(LINGER).unwrap_or_default();
            eprintln!(
                "spinlane: a transfer with {target} that a CUDA stream waits for has failed. The \
                 process ends, since the stream would go on with wrong bytes. {cause}"
            );
            std::process::abort();
        }
        (Waiter::Stream(latch), _) => drop(latch),
    }
}

/// An asynchronous call of spinlane.mooncake.TransferEngine. Its outcome can be taken once.
#[pyclass(module = "spinlane._native", frozen)]
pub struct MooncakeBatch {
    runtime: Arc<Runtime>,
    outcome: Receiver<PyResult<()>>,
}

impl MooncakeBatch {
    pub(super) fn new(runtime: &Arc<Runtime>) -> (Self, Waiter) {
        let (sender, outcome) = bounded(1);
        (Self { runtime: runtime.clone(), outcome }, Waiter::Caller(sender))
    }

    fn take(&self, timeout: Duration) -> Option<PyResult<()>> {
        match self.outcome.recv_timeout(timeout) {
            Err(error) if error.is_timeout() => None,
            taken => {
                Some(taken.unwrap_or_else(|_| Err(InputError::new_err("it was collected before"))))
            }
        }
    }
}

#[pymethods]
impl MooncakeBatch {
    /// Whether it has succeeded by now. It raises if it has failed.
    fn poll(&self, py: Python<'_>) -> PyResult<bool> {
        self.runtime.check_process()?;
        let look = || {
            // Callers spin on it, and may have the core that the transfer needs.
            self.outcome.is_empty().then(std::thread::yield_now);
            self.take(Duration::ZERO).transpose().map(|ended| ended.is_some())
        };
        py.detach(look)
    }

    /// Waits for its end, which the call's own time bounds.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.runtime.check_process()?;
        blocking(py, None, |patience| patience.until("the transfer", |slice| self.take(slice))?)
    }
}
