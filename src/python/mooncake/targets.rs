//! From the names that callers give to connected peers. Any thread may use it, without the GIL.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;

use super::client::Client;
use super::rpc::Request;
use super::server::Server;
use crate::python::errors::PeerError;
use crate::python::mutex::lock;
use crate::python::patience::Patience;
use crate::python::runtime::Runtime;
use crate::{ErrorKind, Fault, Peer};

/// How long a call keeps trying where nobody listens. The servers do their own retrying.
const REFUSAL_PATIENCE: Duration = Duration::from_millis(200);

pub struct Targets {
    runtime: Arc<Runtime>,
    server: Arc<Server>,
    /// Asks a metadata server for a name's address. Without one, a name is an address.
    resolve: Option<Py<PyAny>>,
    known: Mutex<HashMap<String, Arc<Client>>>,
}

impl Targets {
    pub fn new(runtime: &Arc<Runtime>, server: &Arc<Server>, resolve: Option<Py<PyAny>>) -> Self {
        Self { runtime: runtime.clone(), server: server.clone(), resolve, known: Mutex::default() }
    }

    /// Connects on first use, and again once the peer has been lost. An error of `check` ends that.
    pub fn client(
        &self,
        name: &str,
        patience: &mut Patience,
        mut check: impl FnMut() -> PyResult<()>,
    ) -> PyResult<Arc<Client>> {
        let engine = self.runtime.engine()?;
        let known = lock(&self.known).get(name).cloned();
        if let Some(client) = known.filter(|client| client.peer.fault().is_none()) {
            return Ok(client);
        }
        let address = match &self.resolve {
            Some(resolve) => Python::try_attach(|py| resolve.call1(py, (name,))?.extract(py))
                .ok_or(Fault::Shutdown)??,
            None => name.to_owned(),
        };
        // A NAT need not lead back to the host that is behind it.
        let peer = match engine.advertised_address() == Some(&address) {
            true => engine.myself()?,
            false => self.connect(&address, patience, &mut check)?,
        };
        let client = self.server.client(&peer);
        if self.resolve.is_some() {
            let pending = client.send(Request::IsNamed(name.to_owned()), &*self.runtime.port()?)?;
            let answer =
                |slice| check().map_or_else(|error| Some(Err(error)), |()| pending.wait(slice));
            if patience.until("an answer from the peer", answer)?? == 0 {
                let text =
                    format!("the engine that published {address} has gone, and another is there");
                return Err(PeerError::new_err(text));
            }
        }
        let mut known = lock(&self.known);
        known.retain(|_, client| client.peer.fault().is_none());
        known.insert(name.to_owned(), client.clone());
        Ok(client)
    }

    /// A host that takes the socket and then says nothing may be paused, so it gets the call's whole
    /// time. Where no socket connects, `connect_timeout` ends the attempt.
    fn connect(
        &self,
        address: &str,
        patience: &mut Patience,
        check: &mut impl FnMut() -> PyResult<()>,
    ) -> PyResult<Peer> {
        let mut timeout = REFUSAL_PATIENCE;
        loop {
            let connecting = self.runtime.engine()?.start_connect(address, timeout)?;
            let outcome = patience.until("a connection", |slice| match check() {
                Ok(()) => connecting.wait(slice).map(Ok),
                Err(error) => Some(Err(error)),
            });
            connecting.cancel();
            match outcome?? {
                Err(error) if error.kind() == ErrorKind::TimedOut && !patience.has_run_out() => {
                    timeout = Duration::MAX;
                }
                outcome => return Ok(outcome?),
            }
        }
    }
}
