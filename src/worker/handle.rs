//! An engine's workers, as cold threads see them.
//!
//! Its methods send commands and never block. Workers answer with notices. Whatever a worker has
//! finished with comes back in a notice, to be dropped elsewhere.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock};

use super::command::Command;
use super::step::Worker;
use super::tasks::Task;
use crate::config::Settings;
use crate::conn::{Connection, KEPT_SLOT_BYTES, Nearest, RailEnd};
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::gpu::copier::Copier;
use crate::gpu::stager::Staging;
use crate::memory::id::Id;
use crate::memory::room::{check_room, check_sparse_room};
use crate::op::gpus::Gpu;
use crate::op::ports::PortEnd;
use crate::rail::{Rail, RailSpec};
use crate::shared::{Garbage, MAX_RAILS, Notice, PeerState, Shared, Terms, Waker};
use crate::sync::{counted, lock};
use crate::topology::{Costs, Site};

/// No less than a worker's queues take for each peer that it may have, and for each task.
const PEER_ENTRY_BYTES: usize = 2 * size_of::<Command>() + 6 * size_of::<Notice>() + 512;
const TASK_ENTRY_BYTES: usize = 32;

/// Checks that `bytes` and the tables of one peer, between its state and its connection, fit.
fn check_room_with_peer(
    bytes: usize,
    (settings, theirs): (&Settings, Terms),
    action: &str,
    remedy: &str,
) -> Result<()> {
    let entries = 2 * settings.max_grants + settings.max_regions;
    let their_entries = theirs.max_grants as usize + theirs.max_regions as usize;
    let bytes = bytes + settings.inbox_bytes + theirs.message_slots as usize * KEPT_SLOT_BYTES;
    check_room(bytes, action, remedy)?;
    check_sparse_room(bytes + 64 * (entries + their_entries), action, remedy)
}

/// The way to one worker.
struct Commands {
    /// Gone once the worker has.
    sender: Option<counted::Sender<Command>>,
    /// What found the channel full, as when an inline engine is not polled.
    waiting: VecDeque<Command>,
}

/// Is told of a worker, and the NIC of a link that it is about to get.
type Starter = Box<dyn Fn(usize, usize) -> Result<()> + Send + Sync>;

/// It derefs to what they share with every other thread.
pub(crate) struct Workers {
    pub shared: Arc<Shared>,
    commands: Box<[Mutex<Commands>]>,
    /// If some workers start on demand: the first of them, and what starts one.
    pub(super) on_demand: OnceLock<(usize, Starter)>,
}

impl Deref for Workers {
    type Target = Shared;

    #[inline(always)]
    fn deref(&self) -> &Shared {
        &self.shared
    }
}

impl Workers {
    /// For an engine with this many NICs. It makes a worker for each entry of `may_sleep`.
    pub fn new(
        settings: Settings,
        nics: usize,
        may_sleep: &[bool],
    ) -> Result<(Arc<Self>, Vec<Worker>)> {
        let peers = settings.max_peers;
        let tasks = peers + (peers * MAX_RAILS).min(1 << 14);
        let worker_bytes = PEER_ENTRY_BYTES * peers + TASK_ENTRY_BYTES * tasks;
        let bytes = may_sleep.len() * worker_bytes + size_of::<u64>() * settings.signals;
        check_room_with_peer(
            bytes,
            (&settings, Terms::of(&settings)),
            "start an engine",
            "lower inbox_bytes, max_grants, max_regions, max_peers or signals",
        )?;
        let wakers = may_sleep.iter().map(|&may_sleep| Waker::new(peers, tasks, may_sleep));
        let shared = Shared::new(settings, nics, wakers.collect::<Result<_>>()?)?;
        let make = |index| {
            let (sender, receiver) = counted::channel(2 * peers + 64);
            let commands = Commands { sender: Some(sender), waiting: VecDeque::new() };
            (Mutex::new(commands), Worker::new(Arc::clone(&shared), index, receiver))
        };
        let (commands, workers): (Vec<_>, _) = (0..may_sleep.len()).map(make).unzip();
        Ok((
            Arc::new(Self { shared, commands: commands.into(), on_demand: OnceLock::new() }),
            workers,
        ))
    }

    /// So many of the first workers start with the engine. The others have only verbs rails.
    pub fn not_on_demand(&self) -> usize {
        self.on_demand.get().map_or(self.wakers.len(), |&(first, _)| first)
    }

    fn send(&self, worker: usize, command: Command) {
        let mut commands = lock(&self.commands[worker]);
        // If the worker has gone, the command is dropped after the lock: it may hold anything.
        if commands.sender.is_some() {
            commands.waiting.push_back(command);
            self.pass_on(worker, &mut commands);
        }
    }

    fn pass_on(&self, worker: usize, Commands { sender, waiting }: &mut Commands) {
        let Some(sender) = sender.as_mut().filter(|_| !waiting.is_empty()) else { return };
        while let Some(command) = waiting.pop_front() {
            if let Err(command) = sender.send(command) {
                waiting.push_front(command);
                break;
            }
        }
        sender.publish();
        self.wakers[worker].wake();
    }

    /// Passes on commands that found a channel full. The control thread calls it on every tick.
    pub fn flush(&self) {
        (0..self.commands.len()).for_each(|it| self.pass_on(it, &mut lock(&self.commands[it])));
    }

    /// After the workers have gone: drops what is still queued, and from now on whatever is sent.
    pub fn discard(&self) {
        for commands in &self.commands {
            let gone = Commands { sender: None, waiting: VecDeque::new() };
            // As in `send`, the lock goes first.
            let _queued = std::mem::replace(&mut *lock(commands), gone);
        }
        self.notices.try_iter().for_each(drop);
    }

    /// Before the state of a peer with these terms is made.
    pub fn check_room_for_peer(&self, theirs: Terms) -> Result<()> {
        let remedy = "lower inbox_bytes, or max_grants or max_regions at either end";
        check_room_with_peer(0, (&self.settings, theirs), "add a peer", remedy)
    }

    /// Gives a peer its connection. Operations may name it on return, and wait for its first rail.
    pub fn add_peer(&self, peer: &Arc<PeerState>) -> Result<()> {
        if !lock(&self.commands[peer.home]).waiting.is_empty() {
            return Err(Error::new(
                ErrorKind::Limit,
                "add a peer",
                "the engine is not being polled",
            ));
        }
        let conn = Connection::new(Arc::clone(peer), &self.settings);
        self.send(peer.home, Command::AddTask(peer.id.index(), Task::new(Some(conn), None)));
        Ok(())
    }

    /// Adds a rail. A peer has at most [`MAX_RAILS`] that are not yet drained at both ends.
    pub fn add_rail(&self, peer: &Arc<PeerState>, spec: RailSpec) -> Result<()> {
        if let (Some((_, start)), Some((nic, _))) = (self.on_demand.get(), spec.nics) {
            start(spec.worker.unwrap_or(peer.home), nic)?;
        }
        let home = &self.wakers[peer.home];
        let Some(worker) = spec.worker else {
            let (rail, handle) = Rail::new(peer, spec, (home, peer.id.index()), None)?;
            self.send(peer.home, Command::AddRail(peer.id, RailEnd::new(handle), Some(rail)));
            return Ok(());
        };
        let full = || Error::new(ErrorKind::Limit, "add a link", "its poller has too many");
        let lease = self.wakers[worker].lease_task().ok_or_else(full)?;
        let (rail, handle) = Rail::new(peer, spec, (&self.wakers[worker], lease.task), Some(home))?;
        // In this order, so that the rail's first report finds its end with the connection.
        self.send(peer.home, Command::AddRail(peer.id, RailEnd::new(handle), None));
        self.send(worker, Command::AddTask(lease.task, Task::new(None, Some((rail, lease)))));
        Ok(())
    }

    /// From now on a peer's stripes take the rails that cost least, by our NICs' costs and by its
    /// own, and `Notice::Demand` asks for others. Call it once, before a rail between NICs is added.
    pub fn prefer_nearest(&self, peer: &PeerState, costs: [Vec<Costs>; 2]) {
        self.send(peer.home, Command::AddNearest(peer.id, Nearest::new(peer.id, costs)));
    }

    /// The rails that a demand has led to have been added.
    pub fn answer_demand(&self, peer: &PeerState, sites: [Site; 2]) {
        self.send(peer.home, Command::AnswerDemand(peer.id, sites));
    }

    /// Stops a rail at this end. `Notice::RailDown` follows, unless it was down already.
    pub fn shut_rail(&self, peer: &PeerState, rail: u32, cause: Fault) {
        self.send(peer.home, Command::ShutRail { peer: peer.id, rail, cause, is_drained: false });
    }

    /// The peer's end of a rail is quiet. Ours is shut too, and its unfinished work moves on.
    pub fn rail_drained(&self, peer: &PeerState, rail: u32) {
        let cause = Fault::LinkDown;
        self.send(peer.home, Command::ShutRail { peer: peer.id, rail, cause, is_drained: true });
    }

    /// Answers a `Notice::Import` whose grant is dead: the reads that wait for it fail. Those
    /// that wait under other grants ask again.
    pub fn refuse_import(&self, peer: &PeerState, grant: Id) {
        self.send(peer.home, Command::RefuseImport(peer.id, grant));
    }

    /// Waits, for the `linger` time at most, until what was sent to a peer would survive a close.
    pub fn linger(&self, peer: &PeerState) {
        let (flushed, waiter) = crossbeam_channel::bounded::<()>(0);
        self.send(peer.home, Command::Flush(peer.id, Box::new(flushed)));
        self.wait_until(self.settings.linger, || {
            waiter.try_recv().is_err_and(|error| error.is_disconnected())
        });
    }

    /// Makes every worker poll every link. A link whose completion queue has failed wakes nobody.
    pub fn attend_all(&self) {
        for waker in &self.wakers {
            (0..waker.tasks).for_each(|task| waker.attention.raise(task));
            waker.wake();
        }
    }

    /// Takes in what has already arrived, then fails the peer's operations and shuts its rails.
    /// Only the first cause counts. No rail may be added afterwards.
    pub fn lose_peer(&self, peer: &PeerState, cause: Fault) {
        if peer.lost.set(cause).is_ok() {
            self.send(peer.home, Command::LosePeer(peer.id, cause));
        }
    }

    /// After `lose_peer`: discards the messages that nobody has received.
    pub fn forget_peer(&self, peer: &PeerState) {
        self.send(peer.home, Command::ForgetPeer(peer.id));
    }

    /// Drops `garbage`, on the control thread, once no copy uses an `imported` window that was closed
    /// before this call. Any worker may have a rail of the peer.
    pub fn barrier(&self, garbage: Garbage) {
        let shares = std::iter::repeat_n(Arc::new(Mutex::new(garbage)), self.not_on_demand());
        shares.enumerate().for_each(|(it, share)| self.send(it, Command::Barrier(Box::new(share))));
    }

    /// Gives a worker its copier for a GPU, once, before any memory of that GPU is handed out.
    pub fn add_copier(&self, worker: usize, ordinal: u32, copier: Box<dyn Copier>) {
        self.send(worker, Command::AddCopier(ordinal, Gpu::new(copier)));
    }

    /// Answers a [`Notice::Stage`].
    pub fn add_staging(&self, worker: usize, ordinal: u32, staging: Option<Box<Staging>>) {
        self.send(worker, Command::AddStaging(ordinal, staging));
    }

    #[cfg(feature = "testkit")]
    pub fn panic_worker(&self, worker: usize) {
        self.send(worker, Command::Panic);
    }

    pub fn add_port(&self, worker: usize, end: Box<PortEnd>) {
        self.send(worker, Command::AddPort(end));
    }

    /// Cancels a port's operations on one worker. `held` is returned when they have all ended.
    pub fn remove_port(&self, worker: usize, port: u32, held: Garbage) {
        self.send(worker, Command::RemovePort(port, held));
    }
}
