//! Tokens and completions. Any thread may use them.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use super::arguments::{instance, items};
use super::errors::InputError;
use super::patience::{Seconds, blocking, nap};
use super::peer::Peer;
use super::ports::{Flight, Success};
use super::runtime::Runtime;
use crate::{Fault, Path};

/// More than all ports of an engine usually hold, and still quick to look through.
const MAX_AWAITED: usize = 1 << 24;

/// What needs no port.
pub enum Call {
    Connect(crate::Connecting),
    /// A cancel ends only the wait for it.
    Revoke(Arc<crate::Grant>, crate::Peer),
}

impl Call {
    fn wait(&self, timeout: Duration) -> Option<crate::Result<crate::Peer>> {
        match self {
            Self::Connect(connecting) => connecting.wait(timeout),
            Self::Revoke(grant, peer) => match grant.revoke(timeout) {
                Err(Fault::TimedOut) => None,
                outcome => Some(outcome.map(|()| peer.clone()).map_err(Into::into)),
            },
        }
    }
}

type Outcome = crate::Result<(Success, Option<crate::Peer>)>;

enum Work {
    Operation(Arc<Flight>),
    Call { call: Call, start: Instant, outcome: OnceLock<Outcome> },
}

/// One operation. Any thread may use it, and dropping it does not end the operation.
#[pyclass(module = "spinlane", frozen)]
pub struct Token {
    runtime: Arc<Runtime>,
    work: Work,
    /// The peer that the operation names.
    peer: Option<crate::Peer>,
    is_atomic: bool,
}

impl Token {
    pub(super) fn new(
        runtime: &Arc<Runtime>,
        flight: Arc<Flight>,
        peer: Option<&crate::Peer>,
    ) -> Self {
        let (work, peer) = (Work::Operation(flight), peer.cloned());
        Self { runtime: runtime.clone(), work, peer, is_atomic: false }
    }

    /// Its completion has the word's value, and not a count of bytes.
    pub(super) fn of_atomic(self) -> Self {
        Self { is_atomic: true, ..self }
    }

    pub(super) fn of_call(runtime: &Arc<Runtime>, call: Call) -> Self {
        let work = Work::Call { call, start: Instant::now(), outcome: OnceLock::new() };
        Self { runtime: runtime.clone(), work, peer: None, is_atomic: false }
    }

    fn flight(&self) -> Option<&Flight> {
        match &self.work {
            Work::Operation(flight) => Some(flight),
            Work::Call { .. } => None,
        }
    }

    /// Waits for at most `slice`, as part of a wait that began at `since`.
    fn rest(&self, since: Instant, slice: Duration) -> Option<Outcome> {
        match &self.work {
            Work::Operation(flight) => {
                let outcome =
                    if slice.is_zero() { flight.poll() } else { flight.rest(since, slice) };
                Some(outcome?.map(|success| (success, None)).map_err(Into::into))
            }
            Work::Call { call, start, outcome } => outcome.get().cloned().or_else(|| {
                let ended = call.wait(slice)?;
                let success = Success { duration: start.elapsed(), ..Success::default() };
                Some(outcome.get_or_init(|| ended.map(|peer| (success, Some(peer)))).clone())
            }),
        }
    }

    fn poll(&self) -> Option<Outcome> {
        self.rest(Instant::now(), Duration::ZERO)
    }
}

#[pymethods]
impl Token {
    /// Whether the operation has ended, well or badly. It never blocks.
    fn done(&self) -> PyResult<bool> {
        self.runtime.check_process()?;
        Ok(self.poll().is_some())
    }

    /// Waits for the operation's end, and returns its completion or raises its Fault. Either means
    /// that the engine has finished with the local memory.
    ///
    /// TimedOutError and KeyboardInterrupt end only the wait: the operation goes on.
    #[pyo3(signature = (timeout = None))]
    pub(super) fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Completion> {
        self.runtime.check_process()?;
        let since = Instant::now();
        let outcome = match self.poll() {
            Some(outcome) => outcome,
            None => blocking(py, timeout, |patience| {
                patience.until("an operation, which goes on", |slice| self.rest(since, slice))
            })?,
        };
        let (success, peer) = outcome?;
        let peer = peer.or(self.peer.clone()).or_else(|| self.runtime.peer(success.peer?));
        Ok(Completion { runtime: self.runtime.clone(), success, peer, is_atomic: self.is_atomic })
    }

    /// Asks for the operation to end early. It still has to be waited for, and ends with
    /// CancelledFault, or with its real outcome if the cancel came too late.
    pub(super) fn cancel(&self) -> PyResult<()> {
        self.runtime.check_process()?;
        match &self.work {
            Work::Operation(flight) => flight.cancel(),
            Work::Call { call, outcome, .. } if self.poll().is_none() => {
                if let Call::Connect(connecting) = call {
                    connecting.cancel();
                }
                outcome.get_or_init(|| Err(Fault::Cancelled.into()));
            }
            Work::Call { .. } => {}
        }
        Ok(())
    }
}

/// Waits until one of these tokens is done, and returns the first in the list that is.
///
/// They may come from any threads and engines. The token's own wait then gives its outcome.
#[pyfunction]
#[pyo3(signature = (tokens, timeout = None))]
pub fn wait_any(tokens: &Bound<'_, PyAny>, timeout: Option<Seconds>) -> PyResult<Py<Token>> {
    let py = tokens.py();
    let mut listed = items(tokens, "tokens", MAX_AWAITED, instance::<Token>)?;
    let tokens = Vec::from_iter(listed.iter().map(Py::get));
    let Some(first) = tokens.first() else {
        return Err(InputError::new_err("give at least one token to wait for"));
    };
    let mut runtimes = Vec::from_iter(tokens.iter().map(|token| &token.runtime));
    runtimes.dedup_by(|one, other| Arc::ptr_eq(one, other));
    runtimes.iter().try_for_each(|runtime| runtime.check_process())?;
    let shares_port = |first: &&Flight| {
        tokens.iter().all(|token| token.flight().is_some_and(|it| it.shares_port_with(first)))
    };
    let (only_port, since) = (first.flight().filter(shares_port), Instant::now());
    let has_ended = |token: &&Token| token.flight().and_then(Flight::outcome).is_some();
    let found = blocking(py, timeout, |patience| {
        patience.until("any of the operations, which go on", |slice| match only_port {
            Some(flight) => {
                flight.rest_unless(since, slice, || tokens.iter().any(has_ended));
                tokens.iter().position(has_ended)
            }
            None => tokens.iter().position(|token| token.poll().is_some()).or_else(|| {
                nap(since, slice);
                None
            }),
        })
    })?;
    Ok(listed.swap_remove(found))
}

/// What an operation that succeeded reports.
#[pyclass(module = "spinlane", frozen)]
pub struct Completion {
    runtime: Arc<Runtime>,
    success: Success,
    peer: Option<crate::Peer>,
    is_atomic: bool,
}

#[pymethods]
impl Completion {
    /// The bytes that were sent, received, read or written.
    #[getter]
    fn nbytes(&self) -> u64 {
        if self.is_atomic { 8 } else { self.success.value }
    }

    /// What the word of an atomic operation held before it.
    #[getter]
    fn value(&self) -> Option<u64> {
        self.is_atomic.then_some(self.success.value)
    }

    /// How a read or a write moved its bytes, such as "gpudirect" or "packed".
    #[getter]
    fn path(&self) -> Option<&'static str> {
        self.success.path.map(Path::name)
    }

    /// The peer at the other end, also if it has been lost since.
    #[getter]
    pub(super) fn peer(&self) -> Option<Peer> {
        self.peer.clone().map(|peer| Peer::new(&self.runtime, peer))
    }

    /// The seconds from the operation's submission to its end.
    #[getter]
    fn duration(&self) -> f64 {
        self.success.duration.as_secs_f64()
    }

    fn __repr__(&self) -> String {
        let path = self.path().map(|path| format!(" by {path}")).unwrap_or_default();
        format!("<spinlane.Completion of {} bytes{path}>", self.nbytes())
    }
}
