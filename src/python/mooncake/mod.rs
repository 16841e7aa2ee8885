//! What `spinlane.mooncake.TransferEngine` runs on: transfers between raw addresses. Any thread
//! may call it. It raises exceptions, which the Python class turns into Mooncake's return codes.

#![allow(unsafe_code)]

mod batch;
mod directory;
mod imports;
mod note;
mod registry;
mod table;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use batch::{Batch, Call};
use directory::Directory;
use pyo3::prelude::*;
use registry::Registration;
use table::Row;

use super::engine::DEFAULT_DEPTH;
use super::errors::InputError;
use super::mutex::lock;
use super::patience::{Patience, Seconds, blocking};
use super::runtime::Runtime;
use super::{integers, region};
use crate::{Engine, ErrorKind, Nic, Path, Peer, Transport};

/// How long a call keeps trying where nobody listens. The servers do their own retrying.
const REFUSAL_PATIENCE: Duration = Duration::from_millis(200);

/// A peer as callers name it.
struct Target {
    peer: Peer,
    /// The paths that have been logged.
    paths: Vec<Path>,
}

/// The native half of spinlane.mooncake.TransferEngine.
#[pyclass(module = "spinlane._native", frozen)]
pub struct Mooncake {
    runtime: Arc<Runtime>,
    directory: Arc<Directory>,
    targets: Mutex<HashMap<String, Target>>,
    timeout: Seconds,
}

impl Mooncake {
    /// Connects on first use, and again once the peer has been lost.
    fn peer(&self, name: &str, patience: &mut Patience) -> PyResult<Peer> {
        let known = lock(&self.targets).get(name).map(|target| target.peer.clone());
        if let Some(peer) = known.filter(|peer| peer.fault().is_none()) {
            return Ok(peer);
        }
        let mut connect = |timeout| {
            let connecting = self.runtime.engine()?.start_connect(name, timeout)?;
            let outcome = patience.until("a connection", |slice| connecting.wait(slice));
            connecting.cancel();
            outcome
        };
        let peer = match connect(REFUSAL_PATIENCE)? {
            Err(error) if error.kind() == ErrorKind::TimedOut => connect(self.timeout.0)??,
            outcome => outcome?,
        };
        let mut targets = lock(&self.targets);
        targets.retain(|_, target| target.peer.fault().is_none());
        targets.entry(name.to_owned()).or_insert(Target { peer: peer.clone(), paths: Vec::new() });
        Ok(peer)
    }

    fn log_new_paths(&self, name: &str, paths: &[Path]) {
        let mut targets = lock(&self.targets);
        let Some(target) = targets.get_mut(name) else { return };
        for path in paths {
            if !target.paths.contains(path) {
                target.paths.push(*path);
                let (transport, path) = (target.peer.transport(), path.name());
                tracing::info!("transfers with {name} use transport {transport}, path {path}");
            }
        }
    }
}

/// The directory's threads hold the runtime until it is closed.
impl Drop for Mooncake {
    fn drop(&mut self) {
        self.runtime.close();
    }
}

#[pymethods]
impl Mooncake {
    #[new]
    fn new(
        py: Python<'_>,
        listen: &str,
        only_tcp: bool,
        devices: &str,
        timeout: Seconds,
    ) -> PyResult<Self> {
        let mut builder = Engine::builder().listen(listen);
        if only_tcp {
            builder = builder.transport(Transport::Tcp);
        } else if !devices.is_empty() {
            builder = builder.nic(Nic::select(devices)?);
        }
        let runtime = Runtime::start(py, builder, DEFAULT_DEPTH)?;
        let directory = blocking(py, None, |_| Directory::start(&runtime))?;
        Ok(Self { runtime, directory, targets: Mutex::default(), timeout })
    }

    fn port(&self) -> PyResult<u16> {
        Ok(self.runtime.engine()?.local_address().map_or(0, |address| address.port()))
    }

    /// Registers all of the ranges, or none. False if one overlaps another registration.
    fn register(
        &self,
        py: Python<'_>,
        addresses: &Bound<'_, PyAny>,
        lengths: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        let addresses = integers::flat::<u64>(addresses, "the list of addresses")?;
        let lengths = integers::flat::<u64>(lengths, "the list of lengths")?;
        check_lengths(&[&addresses, &lengths])?;
        self.runtime.engine()?;
        blocking(py, None, |patience| {
            let mut rows = Vec::new();
            for (&address, &len) in addresses.iter().zip(&lengths) {
                if len == 0 {
                    return Err(InputError::new_err(format!("the range at {address:#x} is empty")));
                }
                // SAFETY: The engine checks that the range is mapped. As with Mooncake, the caller
                // keeps it so until it has been unregistered, which waits until it is quiet. If
                // this call fails, nothing is granted the region and no transfer uses it.
                let register =
                    move |it: &Engine| unsafe { it.register(address as *mut u8, len, ()) };
                let region = region::make(&self.runtime, patience, len, register)?;
                rows.push(Row { address, len, item: Registration::new(region) });
                patience.hear_signals()?;
            }
            Ok(self.directory.registry.add(rows))
        })
    }

    /// Returns once nothing can touch the ranges any more. False if one was not registered.
    fn unregister(&self, py: Python<'_>, addresses: &Bound<'_, PyAny>) -> PyResult<bool> {
        let mut addresses = integers::flat::<u64>(addresses, "the list of addresses")?;
        self.runtime.check_process()?;
        blocking(py, Some(self.timeout), |patience| {
            let (registry, count) = (&self.directory.registry, addresses.len());
            addresses.sort_unstable();
            addresses.dedup();
            let rows = registry.start_closing(&addresses);
            let were_all_known = rows.len() == count;
            self.directory.withdraw(&rows);
            registry.finish_closing(&rows, patience)?;
            Ok(were_all_known)
        })
    }

    fn transfer(
        &self,
        target: &str,
        is_write: bool,
        local: &Bound<'_, PyAny>,
        remote: &Bound<'_, PyAny>,
        lengths: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let began = Instant::now();
        let batch = Batch {
            is_write,
            local: integers::flat(local, "the list of local addresses")?,
            remote: integers::flat(remote, "the list of remote addresses")?,
            lengths: integers::flat(lengths, "the list of lengths")?,
        };
        check_lengths(&[&batch.local, &batch.remote, &batch.lengths])?;
        blocking(local.py(), Some(self.timeout), |patience| {
            let (port, peer) = (self.runtime.port()?, self.peer(target, patience)?);
            let (registry, imports) = (&self.directory.registry, self.directory.imports(&peer));
            let mut call =
                Call { registry, imports: &imports, port: &port, patience, paths: Vec::new() };
            call.transfer(&batch, began)?;
            self.log_new_paths(target, &call.paths);
            Ok(())
        })
    }

    /// Makes a round trip to the peer.
    fn probe(&self, py: Python<'_>, target: &str) -> PyResult<()> {
        self.runtime.engine()?;
        blocking(py, Some(self.timeout), |patience| {
            let (port, peer) = (self.runtime.port()?, self.peer(target, patience)?);
            self.directory.imports(&peer).look_up((0, 0), 0, &port, patience).map(drop)
        })
    }
}

fn check_lengths(lists: &[&Vec<u64>]) -> PyResult<()> {
    if lists.iter().all(|list| list.len() == lists[0].len()) {
        return Ok(());
    }
    let lengths = Vec::from_iter(lists.iter().map(|list| list.len()));
    Err(InputError::new_err(format!("the lists differ in length: {lengths:?}")))
}
