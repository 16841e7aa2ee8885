//! The thread that answers peers' requests, and takes in their responses to ours.
//!
//! It never waits for one peer. Each has one receive and at most one send in the thread's port, and
//! its own backlog, so a peer that is paused or sends nonsense costs the others nothing.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};
use pyo3::PyResult;

use super::client::Client;
use super::contact::{Contact, Key, Service};
use super::registry::Own;
use super::rpc::encode;
use crate::python::errors::LimitError;
use crate::python::mutex::lock;
use crate::python::runtime::Runtime;
use crate::{
    Buf, Completion, Engine, Fault, Message, Peer, PeerId, Place, Pool, Port, Receive, Signal,
    Token, Transport,
};

/// Room for 4,095 peers.
const PORT_DEPTH: usize = 8192;

/// The buffers of the first pool. Each further one has twice as many as the last.
const FIRST_POOL_SLOTS: usize = 64;

/// The signal by which other threads wake this one.
const WAKE: u32 = 0;

/// The thread, as other threads use it.
pub struct Server {
    pub service: Service,
    clients: Mutex<HashMap<PeerId, Arc<Client>>>,
    closed: Sender<Vec<Key>>,
    waker: Mutex<(Port, Peer)>,
}

impl Server {
    /// Starts the thread, and one that wakes it when peers come. Both end with the engine.
    pub fn start(runtime: &Arc<Runtime>, name: &str, expects_rdma: bool) -> PyResult<Arc<Self>> {
        let (engine, (closed, closings)) = (runtime.engine()?, unbounded());
        let waker = Mutex::new((engine.port(8)?, engine.myself()?));
        let (registry, notifications, clients) = Default::default();
        let service = Service { name: name.to_owned(), registry, notifications };
        let server = Arc::new(Self { service, clients, closed, waker });
        let event_loop = EventLoop {
            runtime: runtime.clone(),
            server: server.clone(),
            port: engine.port(PORT_DEPTH)?,
            pools: vec![pool(engine, 0)?],
            contacts: HashMap::new(),
            awaited: HashMap::new(),
            closings,
            expects_rdma,
        };
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        let refusal = |error| LimitError::new_err(format!("cannot start a thread: {error}"));
        let (served, watched, woken) = (runtime.clone(), runtime.clone(), server.clone());
        thread("spinlane-rpc")
            .spawn(move || event_loop.run(served.engine().ok()?))
            .map_err(refusal)?;
        let watch = move || -> Option<()> {
            loop {
                watched.engine().ok()?.next_event(Duration::MAX)?;
                woken.wake();
            }
        };
        thread("spinlane-peers").spawn(watch).map_err(refusal)?;
        Ok(server)
    }

    fn wake(&self) {
        let (port, myself) = &mut *lock(&self.waker);
        port.drain().for_each(drop);
        // If the port is full, an earlier signal is still on its way.
        port.submit(Signal::raise(myself, WAKE)).ok();
    }

    pub fn client(&self, peer: &Peer) -> Arc<Client> {
        let mut clients = lock(&self.clients);
        clients.entry(peer.id()).or_insert_with(|| Client::new(peer.clone())).clone()
    }

    /// Tells the peers that had found these registrations, and waits for none.
    pub fn withdraw(&self, rows: &[Own]) {
        self.closed.send(rows.iter().map(|row| (row.address, row.item.made)).collect()).ok();
        self.wake();
    }
}

enum Awaited {
    Received(PeerId),
    Sent(PeerId),
}

struct EventLoop {
    runtime: Arc<Runtime>,
    server: Arc<Server>,
    port: Port,
    pools: Vec<Pool>,
    contacts: HashMap<PeerId, Contact>,
    awaited: HashMap<Token, Awaited>,
    closings: Receiver<Vec<Key>>,
    expects_rdma: bool,
}

fn pool(engine: &Engine, number: usize) -> crate::Result<Pool> {
    engine.pool(FIRST_POOL_SLOTS << number, Message::MAX_COPIED_BYTES, Place::Host)
}

impl EventLoop {
    fn run(mut self, engine: &Engine) -> Option<()> {
        loop {
            let wake = self.port.submit(Signal::wait(WAKE, engine.signal(WAKE) + 1)).ok()?;
            self.catch_up(engine);
            loop {
                let completion = self.port.next(Duration::MAX)?;
                if completion.token == wake {
                    break completion.result.ok()?;
                }
                // So that no removal follows the answer that finds its successor.
                if !self.closings.is_empty() {
                    self.catch_up(engine);
                }
                self.complete(completion);
            }
        }
    }

    /// Takes in the peers that have come or gone, and the registrations that have closed.
    fn catch_up(&mut self, engine: &Engine) {
        self.contacts.retain(|_, contact| contact.client.peer.fault().is_none());
        lock(&self.server.clients).retain(|_, client| client.peer.fault().is_none());
        self.server.service.notifications.keep_senders(|peer| self.contacts.contains_key(&peer));
        for peer in engine.peers() {
            if !self.contacts.contains_key(&peer.id()) {
                self.admit(engine, &peer);
            }
        }
        let closed = Vec::from_iter(self.closings.try_iter().flatten());
        for id in Vec::from_iter(self.contacts.keys().copied()) {
            self.serve(id, |_, contact| {
                contact.withdraw(&closed);
                Ok(())
            });
        }
    }

    fn admit(&mut self, engine: &Engine, peer: &Peer) {
        if self.expects_rdma && peer.transport() == Transport::Tcp {
            tracing::warn!(
                "falling back to TCP: neither RDMA nor shared memory reaches {}",
                peer.name()
            );
        }
        self.contacts.insert(peer.id(), Contact::new(self.server.client(peer)));
        self.serve(peer.id(), |this, _| {
            if 2 * (this.contacts.len() + 1) >= PORT_DEPTH {
                return Err(format!("the drop-in has {} peers", this.contacts.len()));
            }
            let buf = this.free_buf(engine).map_err(|error| error.to_string())?;
            this.receive(peer, buf)
        });
    }

    fn free_buf(&mut self, engine: &Engine) -> crate::Result<Buf> {
        loop {
            if let Some(buf) = self.pools.iter().find_map(|pool| pool.take().ok()) {
                return Ok(buf);
            }
            self.pools.push(pool(engine, self.pools.len())?);
        }
    }

    fn receive(&mut self, peer: &Peer, buf: Buf) -> Result<(), String> {
        let token = self.port.submit(Receive::new(buf).from(peer)).map_err(|e| e.to_string())?;
        self.awaited.insert(token, Awaited::Received(peer.id()));
        Ok(())
    }

    fn complete(&mut self, Completion { token, result, buf, .. }: Completion) {
        if result == Err(Fault::Shutdown) {
            return;
        }
        let result = result.map_err(|fault| fault.to_string());
        match (self.awaited.remove(&token), buf) {
            (Some(Awaited::Received(id)), Some(buf)) => self.serve(id, |this, contact| {
                result?;
                contact.take(buf.as_slice().unwrap_or_default())?;
                this.receive(&contact.client.peer, buf)
            }),
            (Some(Awaited::Sent(id)), _) => self.serve(id, |_, contact| {
                contact.is_sending = false;
                result
            }),
            _ => {}
        }
    }

    /// Does `work` for a peer and sends it its next message. A failure ends its connection.
    fn serve(
        &mut self,
        id: PeerId,
        work: impl FnOnce(&mut Self, &mut Contact) -> Result<(), String>,
    ) {
        let Some(mut contact) = self.contacts.remove(&id) else { return };
        if let Err(cause) = work(self, &mut contact).and_then(|()| self.send(&mut contact))
            && self.runtime.engine().is_ok()
        {
            contact.dismiss(&cause);
        }
        self.contacts.insert(id, contact);
    }

    fn send(&mut self, contact: &mut Contact) -> Result<(), String> {
        if let Some(message) = contact.next_message(&self.server.service) {
            let (peer, bytes) = (&contact.client.peer, encode(&message));
            let token =
                self.port.submit(Message::bytes(peer, &bytes)).map_err(|e| e.to_string())?;
            self.awaited.insert(token, Awaited::Sent(peer.id()));
            contact.is_sending = true;
        }
        Ok(())
    }
}
