//! Where callers and the control thread meet. Any cold thread may use it, under its locks.

use std::any::Any;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, PoisonError, RwLock, Weak};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;

use super::chores::Chores;
use super::lending::Lending;
use super::nic::OpenNic;
use super::rails::Built;
use crate::error::{Error, ErrorKind, Fault, Rejection, Result};
use crate::gpu::{Device, IpcExport};
use crate::memory::MAX_GPUS;
use crate::memory::id::{Id, Ids};
use crate::memory::region::Memory;
use crate::shared::{Introduction, PeerState};
use crate::sync::lock;
use crate::sys::os::event::EventFd;
use crate::sys::os::fork::{self, CloseOnFork};
use crate::topology::allowed_cores;
use crate::worker::Workers;

/// Older news makes room for new.
pub(crate) const MAX_NEWS: usize = 4096;

/// How many peers' memory is mapped or unmapped at a time.
pub(super) const MAPPERS: usize = 16;

pub(crate) struct Desk {
    pub workers: Arc<Workers>,
    pub nics: Vec<OpenNic>,
    /// Deregisters memory and drops its owners, in order.
    pub releases: Arc<Chores>,
    pub(super) mappers: Arc<Chores>,
    /// Those that the process may run on.
    pub cores: Vec<usize>,
    pub(super) alarm: EventFd,
    /// `None` once the control thread has gone.
    orders: Mutex<Option<Vec<Order>>>,
    roster: Mutex<Roster>,
    roster_changed: Condvar,
    shelf: Mutex<Shelf>,
    /// Shared by registrations, so that none is missed by a NIC that is being reopened.
    reopening: RwLock<()>,
    /// The GPUs for which every worker has a copier.
    gpus: Mutex<Vec<u32>>,
}

/// Work for the control thread. A session is named by its key there.
pub(super) enum Order {
    Dial(CloseOnFork<TcpStream>, Dial),
    Myself(Reply),
    /// The sender is dropped when it is done.
    Close(Id, Sender<()>),
    Withdraw(Id),
    KeysRenewed,
    /// This NIC works again.
    Reopened(usize),
    Built {
        session: u64,
        rail: u32,
        outcome: Result<Built>,
    },
    /// Goes on with a loan after a chore. Dropping it may block.
    Loan {
        session: u64,
        step: Box<dyn FnOnce(&mut Lending) + Send>,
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

/// Something that happened to a peer. NICs are named by their index.
#[derive(Clone, Copy, Debug)]
pub(crate) enum News {
    Up,
    Down(Fault),
    LinkUp(usize),
    LinkDown(usize, Fault),
    WriteFailed(Id, Fault),
}

#[derive(Default)]
struct Roster {
    live: BTreeMap<Id, Arc<PeerState>>,
    /// As many as there is news, and their ids in the order of their loss.
    lost: HashMap<Id, Lost>,
    losses: VecDeque<Id>,
    unaccepted: VecDeque<Arc<PeerState>>,
    news: VecDeque<(Id, News)>,
    is_closed: bool,
    /// Why a connection was last kept out, until a caller has been told.
    refusal: Option<Error>,
}

/// Enough of a lost peer to make a handle of it, and none of its tables.
#[derive(Clone)]
struct Lost {
    who: Introduction,
    cause: Fault,
    /// While the workers hold something of it.
    state: Weak<PeerState>,
}

/// The engine's memories.
struct Shelf {
    ids: Ids,
    lendable: HashMap<Id, Lendable>,
    /// Those that a reopened NIC must be shown again.
    registered: HashMap<Id, Weak<Memory>>,
}

/// What a peer on this host needs in order to map a region.
#[derive(Clone)]
pub(crate) enum Lendable {
    Memfd(Arc<OwnedFd>, u64),
    /// An export for each segment, and what keeps their allocations alive.
    Ipc(Arc<[IpcExport]>, Hold),
    /// Segments from `cuMemMap`, whose mappings are looked up for each loan.
    Vmm(Arc<Device>, Arc<[(u64, u64)]>, Hold),
}

/// A share in a memory's owner. Give it to [`Desk::release`], since its drop may run any code.
pub(crate) type Hold = Arc<dyn Any + Send + Sync>;

impl Desk {
    pub fn new(workers: Arc<Workers>, nics: Vec<OpenNic>) -> Result<Arc<Self>> {
        let cores = allowed_cores();
        let ids = Ids::new(workers.settings.max_regions);
        Ok(Arc::new(Self {
            workers,
            nics,
            releases: Chores::new("spinlane-free", 1, cores.clone()),
            mappers: Chores::new("spinlane-map", MAPPERS, cores.clone()),
            cores,
            alarm: EventFd::new()?,
            orders: Mutex::new(Some(Vec::new())),
            roster: Mutex::default(),
            roster_changed: Condvar::new(),
            shelf: Mutex::new(Shelf { ids, lendable: HashMap::new(), registered: HashMap::new() }),
            reopening: RwLock::default(),
            gpus: Mutex::default(),
        }))
    }

    /// In a forked child any lock may be held for ever, by a thread that the child lacks.
    pub fn is_inherited(&self) -> bool {
        self.workers.fork != fork::generation()
    }

    /// Fails once the engine has shut down, and in a forked child.
    pub fn check(&self, action: &str) -> Result<()> {
        match self.is_inherited() || lock(&self.roster).is_closed {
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

    /// Makes every later call fail, and ends those that wait.
    pub fn close(&self) {
        self.change_roster(|roster| roster.is_closed = true);
    }

    /// Once the control thread has gone, the order is dropped.
    pub(super) fn order(&self, order: Order) {
        if let Some(orders) = &mut *lock(&self.orders) {
            orders.push(order);
            self.alarm.ring();
        }
    }

    pub(super) fn take_orders(&self) -> Vec<Order> {
        lock(&self.orders).as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// For the control thread as it goes.
    pub(super) fn abandon(&self) {
        let orders = lock(&self.orders).take();
        let peers = self.change_roster(|roster| {
            roster.is_closed = true;
            (std::mem::take(&mut roster.live), std::mem::take(&mut roster.unaccepted))
        });
        drop((orders, peers));
    }

    /// Drops something on a thread that may block: a worker, or after shutdown, the caller.
    pub fn release(&self, what: impl Send + 'static) {
        let is_running = lock(&self.orders).is_some();
        if is_running {
            self.releases.add(move || drop(what));
        }
    }

    /// Waits until the background work is done, or the time is up.
    pub fn wait_for_chores(&self, timeout: Duration) {
        let start = Instant::now();
        let builders = self.nics.iter().map(|nic| &nic.builders);
        for chores in [&self.releases, &self.mappers].into_iter().chain(builders) {
            chores.wait(timeout.saturating_sub(start.elapsed()));
        }
    }

    pub fn peers(&self) -> Vec<Arc<PeerState>> {
        lock(&self.roster).live.values().cloned().collect()
    }

    pub fn peer(&self, id: Id) -> Option<Arc<PeerState>> {
        lock(&self.roster).live.get(&id).cloned()
    }

    /// As [`peer`](Self::peer), or one of the last [`MAX_NEWS`] that were lost.
    pub fn known_peer(&self, id: Id) -> Option<Arc<PeerState>> {
        let live = self.peer(id);
        live.or_else(|| {
            let Lost { who, cause, state } = lock(&self.roster).lost.get(&id)?.clone();
            Some(
                state.upgrade().unwrap_or_else(|| {
                    Arc::new(PeerState::departed(&self.workers.shared, who, cause))
                }),
            )
        })
    }

    pub fn accept(&self, timeout: Duration) -> Option<Arc<PeerState>> {
        self.wait(timeout, |roster| roster.unaccepted.pop_front())
    }

    pub fn next_news(&self, timeout: Duration) -> Option<(Id, News)> {
        self.wait(timeout, |roster| roster.news.pop_front())
    }

    /// Sleeps for this long, unless the engine shuts down first.
    pub(super) fn pause(&self, time: Duration) {
        self.wait(time, |_| None::<()>);
    }

    pub(super) fn enter(&self, state: &Arc<PeerState>) {
        lock(&self.roster).live.insert(state.id, state.clone());
        self.tell(state.id, News::Up);
    }

    pub(super) fn offer_to_accept(&self, state: &Arc<PeerState>) {
        self.change_roster(|roster| roster.unaccepted.push_back(state.clone()));
    }

    pub(super) fn note_refusal(&self, error: Error) {
        lock(&self.roster).refusal = Some(error);
    }

    pub fn take_refusal(&self) -> Option<Error> {
        lock(&self.roster).refusal.take()
    }

    pub(super) fn leave(&self, peer: Id, cause: Fault) {
        let mut roster = lock(&self.roster);
        let Some(state) = roster.live.remove(&peer) else { return };
        if roster.losses.len() == MAX_NEWS
            && let Some(oldest) = roster.losses.pop_front()
        {
            roster.lost.remove(&oldest);
        }
        roster.losses.push_back(peer);
        let lost = Lost { who: state.introduction(), cause, state: Arc::downgrade(&state) };
        roster.lost.insert(peer, lost);
        drop(roster);
        self.tell(peer, News::Down(cause));
    }

    /// The peer has left nothing to receive, so it is no longer worth accepting.
    pub(super) fn forget(&self, peer: Id) {
        let mut roster = lock(&self.roster);
        roster.unaccepted.retain(|state| state.id != peer);
        roster.lost.get_mut(&peer).into_iter().for_each(|lost| lost.state = Weak::new());
    }

    pub fn tell(&self, peer: Id, news: News) {
        self.change_roster(|roster| {
            if roster.news.len() == MAX_NEWS {
                roster.news.pop_front();
            }
            roster.news.push_back((peer, news));
        });
    }

    fn change_roster<T>(&self, change: impl FnOnce(&mut Roster) -> T) -> T {
        let outcome = change(&mut lock(&self.roster));
        self.roster_changed.notify_all();
        self.workers.tell_application();
        outcome
    }

    fn wait<T>(
        &self,
        timeout: Duration,
        mut take: impl FnMut(&mut Roster) -> Option<T>,
    ) -> Option<T> {
        let mut found = None;
        let waited =
            self.roster_changed.wait_timeout_while(lock(&self.roster), timeout, |roster| {
                found = take(roster);
                found.is_none() && !roster.is_closed
            });
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        found
    }

    /// Gives a new memory its id, unless there are `max_regions` already.
    pub fn shelve(&self, lendable: Option<Lendable>) -> Option<Id> {
        let mut shelf = lock(&self.shelf);
        let id = shelf.ids.take()?;
        shelf.lendable.extend(lendable.map(|lendable| (id, lendable)));
        Some(id)
    }

    /// Runs `make`, which registers a memory, while no NIC is reopened.
    pub fn register(&self, make: impl FnOnce() -> Result<Arc<Memory>>) -> Result<Arc<Memory>> {
        let _shared = self.reopening.read().unwrap_or_else(PoisonError::into_inner);
        let memory = make()?;
        if !self.nics.is_empty() {
            lock(&self.shelf).registered.insert(memory.id, Arc::downgrade(&memory));
        }
        Ok(memory)
    }

    /// Runs `reopen`, which puts a new device behind a NIC, and registers every memory on that.
    /// Peers hear of the new keys before any order that follows. It may take seconds.
    pub fn renew_keys(&self, nic: usize, reopen: impl FnOnce()) {
        let _alone = self.reopening.write().unwrap_or_else(PoisonError::into_inner);
        reopen();
        let all: Vec<_> = lock(&self.shelf).registered.values().cloned().collect();
        for memory in all.iter().filter_map(Weak::upgrade) {
            memory.keeper.register_again(&memory, nic);
        }
        self.order(Order::KeysRenewed);
    }

    /// Takes a memory back from the peers that have borrowed it. The caller still has its hold.
    pub fn unshelve(&self, id: Id) {
        let mut shelf = lock(&self.shelf);
        shelf.ids.give(id);
        let lendable = shelf.lendable.remove(&id);
        let was_registered = shelf.registered.remove(&id).is_some();
        drop(shelf);
        if lendable.is_some() || was_registered {
            self.order(Order::Withdraw(id));
        }
    }

    pub(super) fn lendable(&self, id: Id) -> Option<Lendable> {
        lock(&self.shelf).lendable.get(&id).cloned()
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
