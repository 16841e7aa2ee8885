//! The engine: its threads, NICs, peers and memory. Any thread may call it, and every call is cold.

mod connecting;
mod event;
#[cfg(all(any(test, feature = "testkit"), not(spinlane_loom)))]
pub(crate) mod fake;
mod memory;
mod mrs;
mod register;
mod start;
#[cfg(all(test, not(spinlane_loom)))]
mod tests;

use std::fmt;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

pub use connecting::Connecting;
pub use event::PeerEvent;

use crate::config::{Builder, Drive};
use crate::control::{Binding, ControlHandle, ControlThread, dial};
use crate::error::{Error, ErrorKind, Result};
use crate::metrics::Metrics;
use crate::peer::{Closer, Peer, PeerId};
use crate::port::Port;
use crate::shared::Notifier;
use crate::shared::PeerState;
use crate::sync::lock;
use crate::worker::Pollers;

/// How long shutdown waits for owners to be dropped, and for links that are still being built.
const JOBS_TIMEOUT: Duration = Duration::from_secs(2);

/// Owns the NICs, pollers and registrations of one process.
///
/// Share it between threads by reference or in an `Arc`. Its calls are cold and may block; the hot
/// path is a [`Port`]. Dropping it [shuts it down](Self::shutdown). In a forked child every call
/// fails, and neither a call nor a drop affects the parent's engine.
///
/// ```
/// use std::time::Duration;
/// use spinlane::Engine;
///
/// let server = Engine::builder().listen("127.0.0.1:0").start()?;
/// let client = Engine::builder().start()?;
/// let timeout = Duration::from_secs(30);
/// let to_server = client.connect(server.local_address().unwrap(), timeout)?;
/// let to_client = server.accept(timeout)?;
/// assert_eq!(to_server.transport(), to_client.transport());
/// # Ok::<(), spinlane::Error>(())
/// ```
pub struct Engine {
    control: Arc<ControlHandle>,
    pollers: Arc<Pollers>,
    binding: Option<Binding>,
    /// `None` after shutdown.
    running: Mutex<Option<ControlThread>>,
}

impl Engine {
    /// The default settings, which the environment and a file may change.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Where the engine [listens](Builder::listen), with the port that it was given if it asked
    /// for port 0.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.binding.as_ref().map(|binding| binding.local)
    }

    /// The `host:port` to give to peers: what the engine [advertises](Builder::advertise), or else
    /// where it listens.
    pub fn advertised_address(&self) -> Option<&str> {
        self.binding.as_ref().map(|binding| &*binding.advertised)
    }

    /// Connects to the engine that listens at `host:port`, and keeps trying while nobody does.
    ///
    /// Two engines have one connection. If they have it already, from either side, this returns
    /// that peer. The engine's own address gives [`myself`](Self::myself).
    /// [`start_connect`](Self::start_connect) does the same without blocking.
    ///
    /// # Errors
    ///
    /// | Kind | Cause |
    /// |---|---|
    /// | [`InvalidInput`](ErrorKind::InvalidInput) | the address is malformed |
    /// | [`Connect`](ErrorKind::Connect) | an unknown host, nobody listening, no socket within `connect_timeout`, another version, or no transport that works |
    /// | [`Auth`](ErrorKind::Auth) | the secrets differ, or there is none and the peer is not this user on this host |
    /// | [`Limit`](ErrorKind::Limit) | either side has `max_peers` peers |
    /// | [`TimedOut`](ErrorKind::TimedOut) | no answer came; the connection may still come about |
    /// | [`Closed`](ErrorKind::Closed) | the engine has shut down |
    pub fn connect(&self, address: impl fmt::Display, timeout: Duration) -> Result<Peer> {
        dial::connect(&self.control, &address.to_string(), timeout, || false)
            .map(|state| self.handle(state))
    }

    /// The next peer that has connected to this engine. Each is returned once.
    ///
    /// Peers are let in whether or not this is called. One that has already gone is returned only
    /// while messages that it left can be received.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::TimedOut`] if none comes, [`ErrorKind::InvalidInput`] if the engine does not
    /// listen, and [`ErrorKind::Closed`] once it has shut down.
    pub fn accept(&self, timeout: Duration) -> Result<Peer> {
        let action = "accept a peer";
        self.control.check(action)?;
        if self.binding.is_none() {
            return Err(Error::new(ErrorKind::InvalidInput, action, "the engine does not listen")
                .remedy("give it an address with `listen`"));
        }
        let state = self.control.directory.accept(timeout);
        self.control.check(action)?;
        state.map(|state| self.handle(state)).ok_or_else(|| {
            let refusal = self.control.directory.take_refusal();
            let refusal =
                refusal.map_or(String::new(), |why| format!(", but one was refused: {why}"));
            Error::new(
                ErrorKind::TimedOut,
                action,
                format!("none came within {timeout:?}{refusal}"),
            )
        })
    }

    /// The engine's connection to itself, over [`Transport::Local`](crate::Transport::Local).
    ///
    /// # Errors
    ///
    /// If the engine has shut down, or has `max_peers` peers.
    pub fn myself(&self) -> Result<Peer> {
        dial::myself(&self.control).map(|state| self.handle(state))
    }

    /// The peers that are connected now.
    pub fn peers(&self) -> Vec<Peer> {
        if self.control.is_inherited() {
            return Vec::new();
        }
        self.control.directory.peers().into_iter().map(|state| self.handle(state)).collect()
    }

    /// The peer that a completion or an event names, while it is connected.
    pub fn peer(&self, id: PeerId) -> Option<Peer> {
        if self.control.is_inherited() {
            return None;
        }
        self.control.directory.peer(id.0).map(|state| self.handle(state))
    }

    /// As [`peer`](Self::peer), but also one that is lost, whose [`fault`](Peer::fault) says why.
    ///
    /// The engine remembers the last 4,096 that it has lost, after a shutdown too.
    pub fn known_peer(&self, id: PeerId) -> Option<Peer> {
        if self.control.is_inherited() {
            return None;
        }
        self.control.directory.known_peer(id.0).map(|state| self.handle(state))
    }

    /// The engine's file descriptor for an event loop. Every call gives the same one.
    ///
    /// Until the first call it costs nothing. From then on a poller makes one system call for each
    /// time that it is cleared.
    ///
    /// # Errors
    ///
    /// If the engine is inline, has shut down, or the process has no descriptor left.
    pub fn notifier(&self) -> Result<Notifier> {
        let (action, workers) = ("make a notifier", &self.control.workers);
        self.control.check(action)?;
        if workers.settings.drive == Drive::Inline {
            let cause = "an inline engine has no news while its port is not polled";
            return Err(
                Error::new(ErrorKind::Unsupported, action, cause).remedy("use the thread drive")
            );
        }
        let made = workers.notifier.get().cloned().map_or_else(Notifier::new, Ok)?;
        Ok(workers.notifier.get_or_init(|| made).clone())
    }

    /// Whether this is the engine that `peer` leads to, from any engine of this process.
    pub fn is_other_end_of(&self, peer: &Peer) -> bool {
        self.peers().first().is_some_and(|own| own.state.instances.0 == peer.state.instances.1)
    }

    /// The oldest event that has not been taken, waiting for one for at most `timeout`.
    ///
    /// The engine keeps the last 4,096. After shutdown this returns what is left, and never waits.
    pub fn next_event(&self, timeout: Duration) -> Option<PeerEvent> {
        if self.control.is_inherited() {
            return None;
        }
        self.control
            .directory
            .next_change(timeout)
            .map(|(peer, news)| PeerEvent::new(&self.control, peer, news))
    }

    /// A port with room for `depth` operations at a time.
    ///
    /// # Errors
    ///
    /// If the depth is out of range, the engine is inline and already has its one port, or the
    /// engine has shut down.
    pub fn port(&self, depth: usize) -> Result<Port> {
        self.control.check("open a port")?;
        Port::new(&self.pollers, depth)
    }

    /// How often peers have raised this signal. It stays 0 for a number that the engine lacks.
    ///
    /// The bytes of the operations that it counts are visible to the caller. It takes no lock.
    #[inline]
    pub fn signal(&self, number: u32) -> u64 {
        self.control.workers.signals.get(number as usize)
    }

    /// A snapshot of the engine's counters. It never stalls a poller.
    pub fn metrics(&self) -> Metrics {
        let peers = self.peers();
        let nics = self.control.nics.iter().map(|nic| &nic.choice);
        let nics = nics.map(|nic| (&*nic.name, nic.port, nic.poller));
        Metrics::snapshot(&self.control.workers, nics, peers.iter().map(|peer| &*peer.state))
    }

    /// Stops the engine, in bounded time and with no help from any peer.
    ///
    /// Messages that were already sent get the `linger` time to leave. Then every operation fails,
    /// every grant ends and every peer is lost. On return neither the engine nor a peer touches any
    /// of its memory, whichever thread called first, and whatever its ports do later. Regions and
    /// pools stay valid as plain memory.
    pub fn shutdown(&self) {
        if self.control.is_inherited() {
            return;
        }
        self.control.directory.close();
        // The lock is kept, so that a second caller too returns only when all has stopped.
        let mut running = lock(&self.running);
        if let Some(running) = running.take() {
            // In this order, so that messages leave before the peers learn of the end.
            self.pollers.stop();
            running.stop();
            self.control.wait_for_jobs(JOBS_TIMEOUT);
        }
    }

    fn handle(&self, state: Arc<PeerState>) -> Peer {
        handle(&self.control, state)
    }
}

fn handle(control: &Arc<ControlHandle>, state: Arc<PeerState>) -> Peer {
    Peer::new(state, control.workers.clone(), Arc::new(Arc::downgrade(control)))
}

/// Weak, so that a peer's handle keeps no NIC open.
impl Closer for Weak<ControlHandle> {
    fn close(&self, peer: &PeerState) {
        if let Some(control) = self.upgrade() {
            dial::close_peer(&control, peer.id);
            control.workers.wait_until(Duration::MAX, || {
                peer.ledger.is_closed() || control.workers.stopped.get().is_some()
            });
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.control.is_inherited() {
            // The threads are not here, and all that they share with this handle is the parent's.
            let running = std::mem::take(&mut self.running);
            let _ = ManuallyDrop::new((running, self.control.clone(), self.pollers.clone()));
        }
        self.shutdown();
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nics: Vec<_> = self.control.nics.iter().map(|nic| &nic.choice.name).collect();
        f.debug_struct("Engine")
            .field("address", &self.local_address())
            .field("nics", &nics)
            .finish()
    }
}
