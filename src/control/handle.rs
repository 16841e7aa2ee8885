//! What callers share with the control thread. Any cold thread may use it.

use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;

use super::directory::Directory;
use super::mailbox::Mailbox;
use super::nic::{Built, OpenNic};
use super::registry::Registry;
use super::thread_pool::ThreadPool;
use crate::error::{Error, ErrorKind, Fault, Rejection, Result};
use crate::gpu::Device;
use crate::memory::MAX_GPUS;
use crate::memory::id::Id;
use crate::shared::PeerState;
use crate::sync::lock;
use crate::sys::os::event::EventFd;
use crate::sys::os::fork::{self, CloseOnFork};
use crate::topology::{Sites, allowed_cores};
use crate::worker::Workers;

/// How many peers' memory is mapped or unmapped at a time.
pub(super) const MAPPERS: usize = 16;

/// Between tries at opening a NIC that has failed, doubling from the first.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct ControlHandle {
    pub workers: Arc<Workers>,
    pub nics: Vec<OpenNic>,
    pub sites: Sites,
    /// Deregisters memory and drops its owners, in order.
    pub releases: Arc<ThreadPool>,
    pub(super) mappers: Arc<ThreadPool>,
    /// Those that the process may run on.
    pub cores: Vec<usize>,
    pub directory: Directory,
    pub registry: Registry,
    pub(super) commands: Mailbox<Command>,
    /// The GPUs for which every worker has a copier.
    gpus: Mutex<Vec<u32>>,
}

/// Work for the control thread. A connection is named by its key there.
pub(super) enum Command {
    Dial(CloseOnFork<TcpStream>, Dial),
    Myself(Reply),
    /// The sender is dropped when it is done.
    Close(Id, Sender<()>),
    Withdraw(Id),
    KeysRenewed,
    /// This NIC works again.
    Reopened(usize),
    Built {
        conn: u64,
        rail: u32,
        outcome: Result<Built>,
    },
    Stop,
}

/// A call of `connect`.
pub(super) struct Dial {
    /// The address as the caller wrote it.
    pub name: String,
    pub address: SocketAddr,
    pub reply: Reply,
}

pub(super) type Reply = Sender<Result<Arc<PeerState>, Refused>>;

/// Why a dial made no peer.
#[derive(Clone)]
pub(super) struct Refused {
    pub error: Error,
    /// Whether to dial again.
    pub is_passing: bool,
}

impl From<Error> for Refused {
    fn from(error: Error) -> Self {
        Self { error, is_passing: false }
    }
}

impl ControlHandle {
    pub fn new(workers: Arc<Workers>, nics: Vec<OpenNic>, sites: Sites) -> Result<Arc<Self>> {
        let cores = allowed_cores();
        Ok(Arc::new(Self {
            directory: Directory::new(workers.clone()),
            registry: Registry::new(workers.settings.max_regions, !nics.is_empty()),
            commands: Mailbox::new(Arc::new(EventFd::new()?)),
            workers,
            nics,
            sites,
            releases: ThreadPool::new("spinlane-free", 1, cores.clone()),
            mappers: ThreadPool::new("spinlane-map", MAPPERS, cores.clone()),
            cores,
            gpus: Mutex::default(),
        }))
    }

    /// In a forked child any lock may be held for ever, by a thread that the child lacks.
    pub fn is_inherited(&self) -> bool {
        self.workers.fork != fork::generation()
    }

    /// Fails once the engine has shut down, and in a forked child.
    pub fn check(&self, action: &str) -> Result<()> {
        match self.is_inherited() || self.directory.is_closed() {
            true => Err(self.closed(action)),
            false => Ok(()),
        }
    }

    pub(super) fn closed(&self, action: &str) -> Error {
        match self.workers.stopped.get() {
            _ if self.is_inherited() => Error::new(ErrorKind::Closed, action, Rejection::Forked),
            Some(Fault::Panicked) => Error::new(ErrorKind::Closed, action, Fault::Panicked),
            _ => Error::new(ErrorKind::Closed, action, Rejection::Closed),
        }
    }

    /// Drops something on a thread that may block: a worker, or after shutdown, the caller.
    pub fn release(&self, what: impl Send + 'static) {
        if self.commands.is_open() {
            self.releases.add(move || drop(what));
        }
    }

    /// Waits until the background work is done, or the time is up.
    pub fn wait_for_jobs(&self, timeout: Duration) {
        let start = Instant::now();
        let builders = self.nics.iter().map(|nic| &nic.builders);
        for pool in [&self.releases, &self.mappers].into_iter().chain(builders) {
            pool.wait(timeout.saturating_sub(start.elapsed()));
        }
    }

    /// Opens a NIC that has failed as soon as that works, and registers all memory on it again.
    /// It blocks until then, or until the engine shuts down.
    pub(super) fn reopen(&self, index: usize) {
        let (nic, mut pause) = (&self.nics[index], FIRST_PAUSE);
        let verbs = loop {
            self.directory.pause(pause);
            pause = (pause * 2).min(LONGEST_PAUSE);
            if self.check("reopen a NIC").is_err() {
                return;
            }
            match nic.open_again(&self.workers.settings) {
                Ok(verbs) => break verbs,
                Err(error) => tracing::debug!(%error, "a NIC that has failed is not back yet"),
            }
        };
        let old = nic.verbs();
        old.note_replaced();
        self.renew_keys(index, || nic.replace(verbs));
        self.commands.send(Command::Reopened(index));
    }

    /// Runs `reopen`, which puts a new device behind a NIC, and registers every memory on that.
    /// Peers hear of the new keys before any command that follows. It may take seconds.
    pub fn renew_keys(&self, nic: usize, reopen: impl FnOnce()) {
        self.registry.register_again(nic, reopen, || self.commands.send(Command::KeysRenewed));
    }

    /// Takes a memory back from the peers that have its mapping or rkeys. The caller still has its
    /// hold.
    pub fn withdraw(&self, id: Id) {
        if self.registry.remove(id) {
            self.commands.send(Command::Withdraw(id));
        }
    }

    /// Gives every worker a copier for this GPU, unless they have one.
    pub fn use_gpu(&self, device: &Device) -> Result<()> {
        let (ordinal, mut gpus) = (device.ordinal(), lock(&self.gpus));
        if ordinal as usize >= MAX_GPUS {
            let cause = format!("an engine uses only the first {MAX_GPUS}");
            return Err(Error::new(ErrorKind::Limit, format!("use GPU {ordinal}"), cause)
                .remedy("choose among them with CUDA_VISIBLE_DEVICES"));
        }
        if !gpus.contains(&ordinal) {
            let copiers = self.workers.wakers.iter().map(|_| device.copier());
            for (worker, copier) in copiers.collect::<Result<Vec<_>>>()?.into_iter().enumerate() {
                self.workers.add_copier(worker, ordinal, copier);
            }
            gpus.push(ordinal);
            self.workers.has_gpu.get_or_init(|| ());
        }
        Ok(())
    }

    /// The GPUs on which the engine has had memory.
    pub(super) fn gpus(&self) -> Vec<u32> {
        lock(&self.gpus).clone()
    }
}
