//! Grants. Any thread may use them.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;

use super::descriptor::Descriptor;
use super::errors::InputError;
use super::holds::Brings;
use super::options::After;
use super::patience::{Patience, blocking};
use super::region::Region;
use super::runtime::Runtime;
use super::token::{Call, Token};
use crate::{Revoke, Rights};

fn rights(letters: &str) -> PyResult<Rights> {
    let add = |rights: Rights, letter| match letter {
        'r' => Some(rights | Rights::READ),
        'w' => Some(rights | Rights::WRITE),
        'a' => Some(rights | Rights::ATOMIC),
        _ => None,
    };
    let rights = letters.chars().try_fold(Rights::NONE, add);
    rights.filter(|&rights| rights != Rights::NONE).ok_or_else(|| {
        let known = "give any of r (read), w (write) and a (atomic operations), as in \"rw\"";
        InputError::new_err(format!("{letters:?} are no rights; {known}"))
    })
}

/// One peer's right to some memory.
///
/// Dropping it starts its revocation. Leaving its `with` block also waits for that to finish.
#[pyclass(module = "spinlane", frozen)]
pub struct Grant {
    runtime: Arc<Runtime>,
    peer: crate::Peer,
    grant: Arc<crate::Grant>,
    /// A peer's NIC needs nothing of us but the descriptor, so that is held back until this.
    after: After,
}

impl Grant {
    pub(super) fn new(
        py: Python<'_>,
        (runtime, peer): (&Arc<Runtime>, &crate::Peer),
        region: &Region,
        letters: &str,
        after: Option<After>,
    ) -> PyResult<Self> {
        runtime.engine()?;
        let after =
            After::or_current(py, after, region.follows(), (None, Brings::Arrivals(runtime)))?;
        let grant = Arc::new(peer.grant(region.part()?.slice(), rights(letters)?)?);
        let (runtime, peer) = (runtime.clone(), peer.clone());
        Ok(Self { runtime, peer, grant, after })
    }
}

#[pymethods]
impl Grant {
    /// What the peer needs in order to use the grant.
    ///
    /// It waits for what the grant waits for: by default, the work that was in the memory's current
    /// CUDA stream when the grant was made.
    #[getter]
    fn descriptor(&self, py: Python<'_>) -> PyResult<Descriptor> {
        if !self.ready()? {
            blocking(py, None, |patience| self.after.wait(patience))?;
        }
        Ok(Descriptor(self.grant.descriptor().clone()))
    }

    /// Whether `descriptor` would return at once. It never blocks.
    fn ready(&self) -> PyResult<bool> {
        if !matches!(self.after, After::Now) {
            self.runtime.check_process()?;
        }
        Ok(self.after.has_passed()?)
    }

    /// The number by which a PeerEvent names it. No other grant to its peer has it.
    #[getter]
    fn id(&self) -> u64 {
        self.grant.id()
    }

    /// Revokes it, however busy the thread is. Once the token has succeeded no byte of the grant
    /// lands, however slow or frozen the peer is, and the memory can be reused.
    fn revoke(&self) -> PyResult<Token> {
        self.runtime.check_not_closed()?;
        let revoke = |port: &mut crate::Port| port.submit(Revoke::new(&self.grant));
        if let Some(flight) =
            self.runtime.port().ok().and_then(|port| port.submit(None, revoke).ok())
        {
            return Ok(Token::new(&self.runtime, flight, Some(&self.peer)));
        }
        // This starts it. The token tells the outcome.
        self.grant.revoke(Duration::ZERO).ok();
        Ok(Token::of_call(&self.runtime, Call::Revoke(self.grant.clone(), self.peer.clone())))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        if self.runtime.check_process().is_err() {
            return Ok(());
        }
        let revoke = |slice| self.grant.revoke(slice);
        Patience::to_the_end().block(py, |patience| patience.until_quiet(revoke))
    }
}
