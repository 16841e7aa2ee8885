//! What an engine tells the program unasked: peer events, and peers to accept. Any thread may take them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;

use super::mutex::lock;
use super::patience::Patience;
use super::peer::Peer;
use super::runtime::Runtime;
use crate::Fault;

/// What came together with Ctrl-C, for the next call. It is locked only with the GIL.
///
/// Python raises a pending exception as soon as a call has returned, and drops the call's value.
pub struct Kept<T>(Mutex<VecDeque<T>>);

impl<T: Send> Kept<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// The next item, here or from `attempt`, unless the time runs out.
    pub fn take(
        &self,
        py: Python<'_>,
        patience: &mut Patience,
        attempt: impl FnMut(Duration) -> Option<crate::Result<T>> + Send,
    ) -> PyResult<Option<T>> {
        if lock(&self.0).is_empty() {
            let item = patience.block(py, |patience| patience.until_or_none(attempt))?;
            lock(&self.0).extend(item.transpose()?);
        }
        py.check_signals()?;
        Ok(lock(&self.0).pop_front())
    }
}

/// Something that happened to a peer. Engine.next_event gives it.
#[pyclass(module = "spinlane", frozen)]
pub struct PeerEvent {
    runtime: Arc<Runtime>,
    peer: Option<crate::Peer>,
    fault: Option<Fault>,
    /// "up" or "down" for the peer, "link_up" or "link_down" for one of its verbs links, and
    /// "write_failed" for its write into our memory, bytes of which may land until a revocation.
    #[pyo3(get)]
    kind: &'static str,
    /// The NIC at our end of a link.
    #[pyo3(get)]
    nic: Option<String>,
    /// The Grant.id under which a write has failed.
    #[pyo3(get)]
    grant_id: Option<u64>,
}

impl PeerEvent {
    pub(super) fn new(runtime: &Arc<Runtime>, event: crate::PeerEvent) -> Self {
        use crate::PeerEvent::{Down, LinkDown, LinkUp, Up, WriteFailed};
        let peer = runtime.peer(event.peer());
        let (kind, fault, nic, grant_id) = match event {
            Up { .. } => ("up", None, None, None),
            Down { cause, .. } => ("down", Some(cause), None, None),
            LinkUp { nic, .. } => ("link_up", None, Some(nic), None),
            LinkDown { nic, cause, .. } => ("link_down", Some(cause), Some(nic), None),
            WriteFailed { grant, cause, .. } => ("write_failed", Some(cause), None, Some(grant)),
        };
        Self { runtime: runtime.clone(), peer, fault, kind, nic, grant_id }
    }
}

#[pymethods]
impl PeerEvent {
    /// The peer that it happened to.
    #[getter]
    fn peer(&self) -> Option<Peer> {
        self.peer.clone().map(|peer| Peer::new(&self.runtime, peer))
    }

    /// Why the peer or the link went down, or the write failed.
    #[getter]
    fn fault(&self) -> Option<PyErr> {
        self.fault.map(PyErr::from)
    }

    fn __repr__(&self) -> String {
        let name = self.peer.as_ref().map_or("a lost peer", |peer| peer.name());
        let cause = self.fault.map(|fault| format!(": {fault}")).unwrap_or_default();
        format!("<spinlane.PeerEvent {} of {name}{cause}>", self.kind)
    }
}
