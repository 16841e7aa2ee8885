//! What the drivers of one engine share, and how cold threads talk to them.
//!
//! Cold threads send commands through the [`Hub`]'s methods, which never block. Drivers answer with
//! [`Notice`]s. Whatever a driver has finished with comes back in a notice, to be dropped elsewhere.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::cell::Cell;
use super::counters::{DriverCounters, NicCounters};
use super::notifier::Notifier;
use super::party::{Party, Terms};
use super::ports::PortEnd;
use super::rail::{self, Rail};
use super::session::rails::RailEnd;
use super::session::{KEPT_SLOT_BYTES, Session};
use super::waiting::InlineDriver;
use super::{Driver, MAX_RAILS};
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::gpu::copier::Copier;
use crate::memory::id::Id;
use crate::memory::region::EngineId;
use crate::memory::room::check_room;
use crate::sync::bell::Bell;
use crate::sync::flags::Flags;
use crate::sync::words::Words;
use crate::sync::{counted, lock};
use crate::sys::os::event::{Epoll, EventFd};
use crate::sys::os::{clock, fork};
use crate::transport::Link;

/// Something that a driver has finished with. Dropping it may block or free memory.
pub(crate) type Garbage = Box<dyn Any + Send>;

/// The epoll key of a driver's own alarm. Links have the number of their cell.
pub(crate) const ALARM_KEY: u64 = u64::MAX;

/// A link, and its place among a peer's rails.
pub(crate) struct RailSpec {
    /// The same at both ends, and never used again for this peer.
    pub id: u32,
    pub link: Box<dyn Link>,
    /// On verbs, the NIC at this end and at the peer's, as indices into each engine's NICs.
    pub nics: Option<(usize, usize)>,
    /// The driver that steps it. `None` makes it the carrier, which the home driver steps and which
    /// also carries the messages. Both ends agree on which link that is.
    pub driver: Option<usize>,
}

/// What a driver tells the control thread.
pub(crate) enum Notice {
    /// A verbs rail failed or was shut, and is now quiet at this end. Tell the peer, so that its
    /// control thread calls [`Hub::rail_drained`]. If it was the carrier, a new one may be added.
    RailDown { peer: Id, rail: u32, cause: Fault },
    /// A shm or TCP link failed, or the peer broke the protocol. Call [`Hub::lose_peer`].
    PeerFailed { peer: Id, cause: Fault },
    /// After `lose_peer`: every rail is quiet. Call `close` on the peer's ledger, then
    /// [`Hub::attend`]. Whatever was borrowed from the peer may be unmapped. Messages that had
    /// arrived can still be received.
    PeerQuiet { peer: Id },
    /// After `PeerQuiet`, once those messages are gone or [`Hub::forget_peer`] was called: the
    /// drivers hold nothing of the peer, and its id may be given back.
    PeerGone { peer: Id },
    /// Lend this region of ours to the peer, and record the answer in [`Party::lent`]. It may repeat.
    Lend { peer: Id, region: Id },
    /// Ask the peer for the region behind its grant, and record the answer in [`Party::borrowed`],
    /// or on verbs in [`Party::keys`].
    /// It may repeat. If the grant is dead, call [`Hub::refuse_borrow`], which leaves the region open
    /// to a later request.
    Borrow { peer: Id, region: Id, grant: Id },
    /// Tell the peer that a write under its grant failed.
    WriteFailed { peer: Id, grant: Id, fault: Fault },
    /// A region waits for grants that have just become quiet. Call `collect` on the peer's ledger.
    Retired { peer: Id },
    /// Drop this.
    Garbage(Garbage),
}

pub(super) enum Command {
    AddPort(Box<PortEnd>),
    /// With what its operations point to.
    RemovePort(u32, Garbage),
    AddCell(usize, Box<Cell>),
    /// For a peer's session: one more rail, and the rail itself if it is the carrier.
    AddRail(Id, Box<RailEnd>, Option<Box<Rail>>),
    ShutRail(Id, u32, Fault),
    RailDrained(Id, u32),
    RefuseBorrow(Id, Id),
    Flush(Id, Garbage),
    LosePeer(Id, Fault),
    ForgetPeer(Id),
    AddCopier(u32, Box<dyn Copier>),
    Barrier(Garbage),
    #[cfg(feature = "testkit")]
    Panic,
}

/// The durations of the settings, as drivers count time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Patience {
    pub deadline_ns: u64,
    pub grace_ns: u64,
}

/// How long a device that was told to stop may take, before its memory is given up as leaked.
pub(crate) const QUIET_LIMIT_NS: u64 = 10_000_000_000;

pub(crate) fn nanoseconds(duration: Duration) -> u64 {
    // Far enough to be never, and small enough to add to a time.
    duration.as_nanos().min(1 << 62) as u64
}

/// No less than a driver's queues take for each peer that it may have, and for each cell.
const PEER_ENTRY_BYTES: usize = 2 * size_of::<Command>() + 6 * size_of::<Notice>() + 512;
const CELL_ENTRY_BYTES: usize = 32;

/// No less than the tables of one peer take, between its party and its session.
fn peer_bytes(settings: &Settings, theirs: Terms) -> usize {
    let entries = 2 * settings.max_grants + settings.max_regions;
    let their_entries = theirs.max_grants as usize + theirs.max_regions as usize;
    let kept_bytes = theirs.message_slots as usize * KEPT_SLOT_BYTES;
    settings.inbox_bytes + 64 * (entries + their_entries) + kept_bytes
}

/// One driver, as other threads see it.
pub(crate) struct Mailbox {
    commands: Mutex<Commands>,
    /// The cells that have work which their links will not announce.
    pub(super) attention: Flags,
    cells: usize,
    /// Whether the driver may ever sleep. If not, waking it needs no fence.
    may_sleep: bool,
    pub bell: CachePadded<Bell>,
    /// Ends the driver's sleep.
    pub alarm: EventFd,
    /// The alarm, and the wake descriptors of the driver's links.
    pub epoll: Epoll,
    pub counters: CachePadded<DriverCounters>,
}

struct Commands {
    /// Gone once the driver has.
    sender: Option<counted::Sender<Command>>,
    /// What found the channel full, as when an inline engine is not polled.
    waiting: VecDeque<Command>,
    /// Cells for rails that are no carrier. The cells below them belong to sessions.
    free_cells: Vec<usize>,
}

impl Commands {
    fn flush(&mut self) {
        let Some(sender) = &mut self.sender else { return };
        while let Some(command) = self.waiting.pop_front() {
            if let Err(command) = sender.send(command) {
                self.waiting.push_front(command);
                break;
            }
        }
        sender.publish();
    }
}

impl Mailbox {
    /// Ends the driver's sleep, after the caller has made work for it.
    #[inline]
    pub fn wake(&self) {
        if self.may_sleep && self.bell.ring() {
            self.alarm.ring();
        }
    }

    /// Makes the driver step a cell even if it has parked it.
    pub(super) fn attend(&self, cell: usize) {
        self.attention.raise(cell);
        self.wake();
    }

    pub(super) fn send(&self, command: Command) {
        let mut commands = lock(&self.commands);
        if commands.sender.is_none() {
            // A command may hold the lease of a cell, which takes this lock.
            drop(commands);
            return;
        }
        commands.waiting.push_back(command);
        commands.flush();
        drop(commands);
        self.wake();
    }

    /// A cell number for a rail, which comes back when the lease is dropped.
    fn lease_cell(self: &Arc<Self>) -> Option<CellLease> {
        let cell = lock(&self.commands).free_cells.pop()?;
        Some(CellLease { mailbox: Arc::clone(self), cell })
    }
}

pub(super) struct CellLease {
    mailbox: Arc<Mailbox>,
    cell: usize,
}

impl Drop for CellLease {
    fn drop(&mut self) {
        lock(&self.mailbox.commands).free_cells.push(self.cell);
    }
}

/// One engine's drivers, as other threads see them.
pub(crate) struct Hub {
    pub id: EngineId,
    /// The fork generation of the process that made it.
    pub fork: u32,
    pub settings: Settings,
    /// When the engine started.
    pub started_ns: u64,
    pub mailboxes: Box<[Arc<Mailbox>]>,
    pub signals: Words,
    /// The signals that have risen since the driver that waits for them last looked.
    pub(super) risen: Flags,
    /// By NIC.
    pub nics: Box<[CachePadded<NicCounters>]>,
    /// Submissions refused because their port was full.
    pub back_pressure: CachePadded<AtomicU64>,
    /// For the control thread, which takes them all whenever `notice_alarm` is readable.
    pub notices: crossbeam_channel::Receiver<Notice>,
    pub notice_alarm: EventFd,
    pub(super) notice_sender: crossbeam_channel::Sender<Notice>,
    pub(super) patience: Patience,
    /// Why the engine stopped, once no driver or device touches memory any more. If a poller
    /// panicked, that is how the control thread learns of it; `notice_alarm` rings.
    pub stopped: OnceLock<Fault>,
    /// Once the application has asked for one.
    pub notifier: OnceLock<Notifier>,
    pub inline: OnceLock<Weak<dyn InlineDriver>>,
}

impl Hub {
    /// Makes a hub for an engine with this many NICs, and a driver for each entry of `may_sleep`.
    pub fn new(
        settings: Settings,
        nics: usize,
        may_sleep: &[bool],
    ) -> Result<(Arc<Self>, Vec<Driver>)> {
        static ENGINES: AtomicU32 = AtomicU32::new(0);
        fork::watch();
        let peers = settings.max_peers;
        let cells = peers + (peers * MAX_RAILS).min(1 << 14) * usize::from(nics > 0);
        let driver_bytes = PEER_ENTRY_BYTES * peers + CELL_ENTRY_BYTES * cells;
        let bytes = may_sleep.len() * driver_bytes
            + size_of::<u64>() * settings.signals
            + peer_bytes(&settings, Terms::of(&settings));
        check_room(
            bytes,
            "start an engine",
            "lower inbox_bytes, max_grants, max_regions, max_peers or signals",
        )?;
        let mut mailboxes = Vec::new();
        let mut inboxes = Vec::new();
        for &may_sleep in may_sleep {
            let (sender, receiver) = counted::channel(2 * peers + 64);
            let (alarm, epoll) = (EventFd::new()?, Epoll::new()?);
            epoll.add(&alarm, ALARM_KEY, false)?;
            let free_cells = (peers..cells).rev().collect();
            mailboxes.push(Arc::new(Mailbox {
                commands: Mutex::new(Commands {
                    sender: Some(sender),
                    waiting: VecDeque::new(),
                    free_cells,
                }),
                attention: Flags::new(cells),
                cells,
                may_sleep,
                bell: CachePadded::new(Bell::new()),
                alarm,
                epoll,
                counters: CachePadded::default(),
            }));
            inboxes.push(receiver);
        }
        let (notice_sender, notices) = crossbeam_channel::bounded(2 * peers + 64);
        let hub = Arc::new(Self {
            // Relaxed: it only has to be unique.
            id: ENGINES.fetch_add(1, Ordering::Relaxed),
            fork: fork::generation(),
            started_ns: clock::precise_ns(),
            mailboxes: mailboxes.into(),
            signals: Words::new(settings.signals),
            risen: Flags::new(settings.signals),
            nics: (0..nics).map(|_| CachePadded::default()).collect(),
            back_pressure: CachePadded::default(),
            notices,
            notice_alarm: EventFd::new()?,
            notice_sender,
            patience: Patience {
                deadline_ns: nanoseconds(settings.deadline),
                grace_ns: nanoseconds(settings.grace),
            },
            stopped: OnceLock::new(),
            notifier: OnceLock::new(),
            inline: OnceLock::new(),
            settings,
        });
        let driver = |(index, commands)| Driver::new(Arc::clone(&hub), index, commands, cells);
        let drivers = inboxes.into_iter().enumerate().map(driver).collect();
        Ok((hub, drivers))
    }

    /// After anything that a [`Notifier`] announces.
    #[inline]
    pub fn tell_application(&self) {
        if let Some(notifier) = self.notifier.get() {
            notifier.notify();
        }
    }

    fn home(&self, party: &Party) -> &Arc<Mailbox> {
        &self.mailboxes[party.home]
    }

    /// Before a party is made for a peer with these terms.
    pub fn check_room_for_peer(&self, theirs: Terms) -> Result<()> {
        let remedy = "lower inbox_bytes, or max_grants or max_regions at either end";
        check_room(peer_bytes(&self.settings, theirs), "add a peer", remedy)
    }

    /// Gives a peer its session. Operations may name it on return, and wait for its first rail.
    pub fn add_peer(&self, party: &Arc<Party>) -> Result<()> {
        let home = self.home(party);
        if !lock(&home.commands).waiting.is_empty() {
            return Err(Error::new(
                ErrorKind::Limit,
                "add a peer",
                "the engine is not being polled",
            ));
        }
        let session = Session::new(Arc::clone(party), &self.settings);
        home.send(Command::AddCell(party.id.index(), Box::new(Cell::home(session))));
        Ok(())
    }

    /// Adds a rail. A peer has at most [`MAX_RAILS`] that are not yet drained at both ends. On shm
    /// and TCP it has one, the carrier.
    pub fn add_rail(&self, party: &Arc<Party>, spec: RailSpec) -> Result<()> {
        let home = self.home(party);
        let Some(driver) = spec.driver else {
            let (rail, end) = rail::couple(party, spec, home, party.id.index(), None)?;
            home.send(Command::AddRail(party.id, end, Some(rail)));
            return Ok(());
        };
        let away = &self.mailboxes[driver];
        let full = || Error::new(ErrorKind::Limit, "add a link", "its poller has too many");
        let lease = away.lease_cell().ok_or_else(full)?;
        let cell = lease.cell;
        let (rail, end) = rail::couple(party, spec, away, cell, Some((home, lease)))?;
        // In this order, so that the rail's first report finds its end with the session.
        home.send(Command::AddRail(party.id, end, None));
        away.send(Command::AddCell(cell, Box::new(Cell::away(rail))));
        Ok(())
    }

    /// Stops a rail at this end. [`Notice::RailDown`] follows, unless it was down already.
    pub fn shut_rail(&self, party: &Party, rail: u32, cause: Fault) {
        self.home(party).send(Command::ShutRail(party.id, rail, cause));
    }

    /// The peer's end of a rail is quiet. Ours is shut too, and its unfinished work moves on.
    pub fn rail_drained(&self, party: &Party, rail: u32) {
        self.home(party).send(Command::RailDrained(party.id, rail));
    }

    /// Answers a [`Notice::Borrow`] whose grant is dead: the reads that wait for it fail. Those
    /// that wait under other grants ask again.
    pub fn refuse_borrow(&self, party: &Party, grant: Id) {
        self.home(party).send(Command::RefuseBorrow(party.id, grant));
    }

    /// Makes the session look again, after a change to the party's `lent`, `borrowed` or ledger.
    pub fn attend(&self, party: &Party) {
        self.home(party).attend(party.id.index());
    }

    /// Waits, for the `linger` time at most, until what was sent to a peer would survive a close.
    pub fn linger(&self, party: &Party) {
        let (flushed, waiter) = crossbeam_channel::bounded::<()>(0);
        self.home(party).send(Command::Flush(party.id, Box::new(flushed)));
        self.wait_until(self.settings.linger, || {
            waiter.try_recv().is_err_and(|error| error.is_disconnected())
        });
    }

    /// Makes every driver poll every link. A link whose completion queue has failed wakes nobody.
    pub fn attend_all(&self) {
        for mailbox in &self.mailboxes {
            (0..mailbox.cells).for_each(|cell| mailbox.attention.raise(cell));
            mailbox.wake();
        }
    }

    /// Takes in what has already arrived, then fails the peer's operations and shuts its rails.
    /// Only the first cause counts. No rail may be added afterwards.
    pub fn lose_peer(&self, party: &Party, cause: Fault) {
        if party.lost.set(cause).is_ok() {
            self.home(party).send(Command::LosePeer(party.id, cause));
        }
    }

    /// After `lose_peer`: discards the messages that nobody has received.
    pub fn forget_peer(&self, party: &Party) {
        self.home(party).send(Command::ForgetPeer(party.id));
    }

    /// Returns `garbage` once no copy uses a `borrowed` window that was closed before this call.
    pub fn barrier(&self, party: &Party, garbage: Garbage) {
        self.home(party).send(Command::Barrier(garbage));
    }

    /// Gives a driver its copier for a GPU, once, before any memory of that GPU is handed out.
    pub fn add_copier(&self, driver: usize, ordinal: u32, copier: Box<dyn Copier>) {
        self.mailboxes[driver].send(Command::AddCopier(ordinal, copier));
    }

    #[cfg(feature = "testkit")]
    pub fn panic_driver(&self, driver: usize) {
        self.mailboxes[driver].send(Command::Panic);
    }

    pub fn add_port(&self, driver: usize, end: Box<PortEnd>) {
        self.mailboxes[driver].send(Command::AddPort(end));
    }

    /// Cancels a port's operations on one driver. `held` is returned when they have all ended.
    pub fn remove_port(&self, driver: usize, port: u32, held: Garbage) {
        self.mailboxes[driver].send(Command::RemovePort(port, held));
    }

    /// Passes on commands that found a channel full. The control thread calls it on every tick.
    pub fn flush(&self) {
        for mailbox in &self.mailboxes {
            let mut commands = lock(&mailbox.commands);
            if !commands.waiting.is_empty() {
                commands.flush();
                drop(commands);
                mailbox.wake();
            }
        }
    }

    /// After the drivers have gone: drops what is still queued, and from now on whatever is sent.
    pub fn discard(&self) {
        for mailbox in &self.mailboxes {
            let mut commands = lock(&mailbox.commands);
            let queued = (commands.sender.take(), std::mem::take(&mut commands.waiting));
            // As in `send`.
            drop(commands);
            drop(queued);
        }
        self.notices.try_iter().for_each(drop);
    }
}
