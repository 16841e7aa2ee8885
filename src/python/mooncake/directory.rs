//! The thread that answers peers' lookups, and takes in their answers to ours.
//!
//! It never waits for one peer. Each has one receive and at most one send in the thread's port, and
//! its own backlog, so a peer that is paused or sends nonsense costs the others nothing.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, unbounded};
use pyo3::PyResult;

use super::imports::Imports;
use super::note::{Entry, Lookup, MAX_ADDRESSES, MAX_LIST_BYTES, Note, encode};
use super::registry::{Own, Registry};
use crate::python::mutex::lock;
use crate::python::runtime::Runtime;
use crate::{
    Buf, Completion, Engine, Fault, Grant, Message, Peer, PeerId, Place, Pool, Port, Receive,
    Rights, Signal, Token,
};

/// Room for 4,095 peers.
const PORT_DEPTH: usize = 8192;

/// The buffers of the first pool. Each further one has twice as many as the last.
const FIRST_POOL_SLOTS: usize = 64;

/// A peer with more unanswered lookups is not reading the answers.
const MAX_BACKLOG: usize = 4096;

/// The signal by which other threads wake this one.
const WAKE: u32 = 0;

/// A registration's address, and when it was made.
type Key = (u64, Instant);

pub struct Directory {
    pub registry: Registry,
    imports: Mutex<HashMap<PeerId, Arc<Imports>>>,
    closed: Sender<Vec<Key>>,
    waker: Mutex<(Port, Peer)>,
}

impl Directory {
    /// Starts the thread, and one that wakes it when peers come. Both end with the engine.
    pub fn start(runtime: &Arc<Runtime>) -> PyResult<Arc<Self>> {
        let (engine, (closed, closings)) = (runtime.engine()?, unbounded());
        let waker = Mutex::new((engine.port(8)?, engine.myself()?));
        let (registry, imports) = Default::default();
        let directory = Arc::new(Self { registry, imports, closed, waker });
        let server = Server {
            directory: directory.clone(),
            port: engine.port(PORT_DEPTH)?,
            pools: vec![pool(engine, 0)?],
            contacts: HashMap::new(),
            awaited: HashMap::new(),
            closings,
        };
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        let (served, watched, woken) = (runtime.clone(), runtime.clone(), directory.clone());
        thread("spinlane-table").spawn(move || server.run(served.engine().ok()?))?;
        thread("spinlane-peers").spawn(move || -> Option<()> {
            loop {
                watched.engine().ok()?.next_event(Duration::MAX)?;
                woken.wake();
            }
        })?;
        Ok(directory)
    }

    fn wake(&self) {
        let (port, myself) = &mut *lock(&self.waker);
        port.drain().for_each(drop);
        // If the port is full, an earlier signal is still on its way.
        port.submit(Signal::raise(myself, WAKE)).ok();
    }

    pub fn imports(&self, peer: &Peer) -> Arc<Imports> {
        let mut imports = lock(&self.imports);
        imports.entry(peer.id()).or_insert_with(|| Imports::new(peer.clone())).clone()
    }

    /// Tells the peers that had found these registrations, and waits for none.
    pub fn withdraw(&self, rows: &[Own]) {
        self.closed.send(rows.iter().map(|row| (row.address, row.item.made)).collect()).ok();
        self.wake();
    }
}

/// A peer, as this thread serves it.
struct Contact {
    imports: Arc<Imports>,
    grants: HashMap<Key, Grant>,
    lookups: VecDeque<Lookup>,
    /// The addresses whose removal it has yet to be told.
    removed: BTreeSet<u64>,
    is_sending: bool,
    is_dismissed: bool,
}

impl Contact {
    fn take(&mut self, bytes: &[u8]) -> Result<(), String> {
        match postcard::from_bytes(bytes).map_err(|_| "it sent what no drop-in sends")? {
            Note::Lookup(_) if self.lookups.len() == MAX_BACKLOG => {
                return Err("it does not read the answers to its lookups".into());
            }
            Note::Lookup(lookup) => self.lookups.push_back(lookup),
            Note::Found { lookup, entries, is_last } => {
                self.imports.found(lookup, entries, is_last)
            }
            Note::Removed(addresses) => self.imports.forget(&addresses),
        }
        Ok(())
    }

    /// Removals go first, so that none takes away what a later answer has found.
    fn next_note(&mut self, registry: &Registry) -> Option<Note> {
        if !self.removed.is_empty() {
            let addresses = std::iter::from_fn(|| self.removed.pop_first());
            return Some(Note::Removed(addresses.take(MAX_ADDRESSES).collect()));
        }
        let lookup = self.lookups.pop_front()?;
        let (entries, rest) = match self.answer(&lookup, registry) {
            Ok((entries, rest)) => (Ok(entries), rest),
            Err(error) => (Err(error.to_string()), None),
        };
        let is_last = rest.is_none();
        self.lookups.extend(rest);
        Some(Note::Found { lookup: lookup.id, entries, is_last })
    }

    /// Grants as many of the registrations as one note can tell of, and says what is left to ask.
    fn answer(
        &mut self,
        &Lookup { id, address: start, len, count }: &Lookup,
        registry: &Registry,
    ) -> crate::Result<(Vec<Entry>, Option<Lookup>)> {
        let (table, mut entries, mut bytes) = (registry.read(), Vec::new(), 0);
        let rows = table.overlapping(start, len).take(count);
        for &Own { address, ref item, .. } in rows.take_while(|row| !row.item.is_closing()) {
            let key = (address, item.made);
            let grant = match self.grants.remove(&key) {
                Some(grant) => Ok(grant),
                None => self.imports.peer.grant(&item.region, Rights::READ | Rights::WRITE),
            };
            let grant = match grant {
                Ok(grant) => grant,
                Err(error) if entries.is_empty() => return Err(error),
                Err(_) => break,
            };
            let (age, descriptor) = (item.made.elapsed(), grant.descriptor().clone());
            let entry = Entry { address, age, descriptor };
            self.grants.insert(key, grant);
            bytes += encode(&entry).len();
            if bytes > MAX_LIST_BYTES && !entries.is_empty() {
                let (len, count) = (len - (address - start), count - entries.len());
                return Ok((entries, Some(Lookup { id, address, len, count })));
            }
            entries.push(entry);
        }
        Ok((entries, None))
    }

    /// Ends the connection, from another thread: a close waits for sent messages to leave.
    fn dismiss(&mut self, cause: &str) {
        let peer = self.imports.peer.clone();
        if !std::mem::replace(&mut self.is_dismissed, true) && peer.fault().is_none() {
            tracing::warn!(cause, "closing the connection to {}", peer.name());
            let thread = std::thread::Builder::new().name("spinlane-close".into());
            if thread.spawn(move || peer.close()).is_err() {
                self.imports.peer.close();
            }
        }
    }
}

enum Awaited {
    Note(PeerId),
    Sent(PeerId),
}

struct Server {
    directory: Arc<Directory>,
    port: Port,
    pools: Vec<Pool>,
    contacts: HashMap<PeerId, Contact>,
    awaited: HashMap<Token, Awaited>,
    closings: Receiver<Vec<Key>>,
}

fn pool(engine: &Engine, number: usize) -> crate::Result<Pool> {
    engine.pool(FIRST_POOL_SLOTS << number, Message::MAX_COPIED_BYTES, Place::Host)
}

impl Server {
    fn run(mut self, engine: &Engine) -> Option<()> {
        loop {
            let wake = self.port.submit(Signal::wait(WAKE, engine.signal(WAKE) + 1)).ok()?;
            self.catch_up(engine);
            loop {
                let completion = self.port.next(Duration::MAX)?;
                if completion.token == wake {
                    break completion.result.ok()?;
                }
                self.complete(completion);
            }
        }
    }

    /// Takes in the peers that have come or gone, and the registrations that have closed.
    fn catch_up(&mut self, engine: &Engine) {
        self.contacts.retain(|_, contact| contact.imports.peer.fault().is_none());
        lock(&self.directory.imports).retain(|_, imports| imports.peer.fault().is_none());
        for peer in engine.peers() {
            if !self.contacts.contains_key(&peer.id()) {
                self.admit(engine, &peer);
            }
        }
        let closed = Vec::from_iter(self.closings.try_iter().flatten());
        for id in Vec::from_iter(self.contacts.keys().copied()) {
            self.serve(id, |_, Contact { grants, removed, .. }| {
                let granted = closed.iter().filter(|key| grants.remove(key).is_some());
                removed.extend(granted.map(|(address, _)| address));
                Ok(())
            });
        }
    }

    fn admit(&mut self, engine: &Engine, peer: &Peer) {
        let (grants, lookups, removed, is_sending, is_dismissed) = Default::default();
        let imports = self.directory.imports(peer);
        let contact = Contact { imports, grants, lookups, removed, is_sending, is_dismissed };
        self.contacts.insert(peer.id(), contact);
        self.serve(peer.id(), |server, _| {
            if 2 * (server.contacts.len() + 1) >= PORT_DEPTH {
                return Err(format!("the drop-in has {} peers", server.contacts.len()));
            }
            let buf = server.free_buf(engine).map_err(|error| error.to_string())?;
            server.receive(peer, buf)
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
        self.awaited.insert(token, Awaited::Note(peer.id()));
        Ok(())
    }

    fn complete(&mut self, Completion { token, result, buf, .. }: Completion) {
        if result == Err(Fault::Shutdown) {
            return;
        }
        let result = result.map_err(|fault| fault.to_string());
        match (self.awaited.remove(&token), buf) {
            (Some(Awaited::Note(id)), Some(buf)) => self.serve(id, |server, contact| {
                result?;
                contact.take(buf.as_slice().unwrap_or_default())?;
                server.receive(&contact.imports.peer, buf)
            }),
            (Some(Awaited::Sent(id)), _) => self.serve(id, |_, contact| {
                contact.is_sending = false;
                result
            }),
            _ => {}
        }
    }

    /// Does `work` for a peer and sends it its next note. A failure ends its connection.
    fn serve(
        &mut self,
        id: PeerId,
        work: impl FnOnce(&mut Self, &mut Contact) -> Result<(), String>,
    ) {
        let Some(mut contact) = self.contacts.remove(&id) else { return };
        if let Err(cause) = work(self, &mut contact).and_then(|()| self.send(&mut contact)) {
            contact.dismiss(&cause);
        }
        self.contacts.insert(id, contact);
    }

    fn send(&mut self, contact: &mut Contact) -> Result<(), String> {
        if !contact.is_sending
            && !contact.is_dismissed
            && let Some(note) = contact.next_note(&self.directory.registry)
        {
            let (peer, bytes) = (&contact.imports.peer, encode(&note));
            let token =
                self.port.submit(Message::bytes(peer, &bytes)).map_err(|e| e.to_string())?;
            self.awaited.insert(token, Awaited::Sent(peer.id()));
            contact.is_sending = true;
        }
        Ok(())
    }
}
