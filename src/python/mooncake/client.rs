//! Requests to one peer, and what is known of its registrations.
//!
//! A transfer looks up the addresses that it does not know, so an owner never waits for a peer in
//! order to register. Callers ask and wait. The server's thread enters what peers say.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use pyo3::PyResult;

use super::rpc::{Entry, MAX_PAYLOAD_BYTES, Request, Response, Rpc, encode};
use super::table::{Row, Table};
use crate::python::errors::LimitError;
use crate::python::mutex::lock;
use crate::python::patience::Patience;
use crate::python::ports::{Flight, ThreadPort};
use crate::{Message, Path, Peer, Rejected, Remote};

/// An answer gives ages as of its sending. If a round trip took longer than this, the request is
/// taken to have been held up, so that a late one does not find newer memory to be old enough.
const LONGEST_ANSWER: Duration = Duration::from_secs(1);

pub struct Import {
    pub remote: Remote,
    /// When the lookup that found it was sent.
    asked: Instant,
    /// It was registered no earlier than this.
    made: Option<Instant>,
}

/// Which imports a transfer may use.
#[derive(Clone, Copy)]
pub struct Validity {
    /// When the call began. It must not reach what was registered at its addresses afterwards: the
    /// owner has given up on it, and the memory has another use.
    pub began: Instant,
    /// What was looked up before this is known to be stale.
    pub stale_before: Option<Instant>,
}

impl Validity {
    pub fn admits(self, import: &Import) -> bool {
        import.made <= Some(self.began) && Some(import.asked) >= self.stale_before
    }
}

/// A number, or why the peer refuses.
type Answer = Result<u64, String>;

pub struct Client {
    pub peer: Peer,
    imports: RwLock<Table<Import>>,
    /// By request: when it was sent, and where its answer goes.
    waiters: Mutex<HashMap<u64, (Instant, Sender<Answer>)>>,
    ids: AtomicU64,
    /// Those that have been logged.
    paths: Mutex<Vec<Path>>,
}

/// A request that has been sent. Dropping it gives up on the answer.
pub struct Pending {
    client: Arc<Client>,
    id: u64,
    sent: Arc<Flight>,
    answer: Receiver<Answer>,
}

impl Pending {
    pub fn wait(&self, timeout: Duration) -> Option<PyResult<u64>> {
        let refusal = |cause| LimitError::new_err(format!("the peer says: {cause}"));
        match self.answer.recv_timeout(timeout) {
            Ok(answer) => Some(answer.map_err(refusal)),
            Err(_) => self
                .client
                .peer
                .fault()
                .or_else(|| self.sent.poll()?.err())
                .map(|fault| Err(fault.into())),
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        lock(&self.client.waiters).remove(&self.id);
        // Left behind, it would take room in this thread's port from its other peers.
        self.sent.cancel();
    }
}

impl Client {
    pub fn new(peer: Peer) -> Arc<Self> {
        let (imports, waiters, ids, paths) = Default::default();
        Arc::new(Self { peer, imports, waiters, ids, paths })
    }

    pub fn imports(&self) -> RwLockReadGuard<'_, Table<Import>> {
        self.imports.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn imports_mut(&self) -> RwLockWriteGuard<'_, Table<Import>> {
        self.imports.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn new_id(&self) -> u64 {
        // Relaxed: it only has to be unique.
        self.ids.fetch_add(1, Ordering::Relaxed)
    }

    /// How many requests wait for their answers.
    pub fn outstanding(&self) -> usize {
        lock(&self.waiters).len()
    }

    pub fn send(
        self: &Arc<Self>,
        request: Request,
        port: &ThreadPort,
    ) -> Result<Pending, Rejected> {
        let (id, (sender, answer)) = (self.new_id(), bounded(1));
        let bytes = encode(&Rpc::Request(id, request));
        lock(&self.waiters).insert(id, (Instant::now(), sender));
        let sent = port.submit(None, |port| port.submit(Message::bytes(&self.peer, &bytes)));
        let sent = sent.inspect_err(|_| drop(lock(&self.waiters).remove(&id)))?;
        Ok(Pending { client: self.clone(), id, sent, answer })
    }

    /// Makes a round trip.
    pub fn ask(
        self: &Arc<Self>,
        request: Request,
        port: &ThreadPort,
        patience: &mut Patience,
    ) -> PyResult<u64> {
        let pending = self.send(request, port)?;
        patience.until("an answer from the peer", |slice| pending.wait(slice))?
    }

    /// Returns once the peer can take the notification, which is not empty.
    pub fn notify(
        self: &Arc<Self>,
        bytes: &[u8],
        port: &ThreadPort,
        patience: &mut Patience,
    ) -> PyResult<()> {
        let (notification, mut parts) = (self.new_id(), bytes.chunks(MAX_PAYLOAD_BYTES));
        while let Some(part) = parts.next() {
            let (bytes, is_last) = (part.to_vec(), parts.len() == 0);
            self.ask(Request::Notify { notification, bytes, is_last }, port, patience)?;
        }
        Ok(())
    }

    /// Enters a response, unless its caller has given up.
    pub fn receive(&self, id: u64, response: Response) {
        let Some((asked, waiter)) = lock(&self.waiters).get(&id).cloned() else { return };
        let enter = |Entry { address, age, descriptor }| {
            // It fails if the grant has been revoked since.
            if let Ok(remote) = self.peer.import(&descriptor) {
                let since = age.saturating_add(asked.elapsed().min(LONGEST_ANSWER));
                let (len, made) = (remote.len(), Instant::now().checked_sub(since));
                self.imports_mut().insert(Row {
                    address,
                    len,
                    item: Import { remote, asked, made },
                });
            }
        };
        let answer = match response {
            Response::Done(answer) => Some(answer),
            Response::Found { entries, is_last } => {
                entries.into_iter().for_each(enter);
                is_last.then_some(Ok(0))
            }
        };
        answer.into_iter().for_each(|answer| drop(waiter.try_send(answer)));
    }

    pub fn forget(&self, addresses: &[u64]) {
        let mut imports = self.imports_mut();
        addresses.iter().for_each(|&address| imports.remove(address));
    }

    /// Logs a path that no transfer with this peer has taken before.
    pub fn log_path(&self, name: &str, path: Path) {
        let mut paths = lock(&self.paths);
        if !paths.contains(&path) {
            paths.push(path);
            let (transport, path) = (self.peer.transport(), path.name());
            tracing::info!("transfers with {name} use transport {transport}, path {path}");
        }
    }
}
