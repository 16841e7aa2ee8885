//! What a worker steps: a peer's connection with its primary rail, or one more rail of some peer.
//!
//! A task that is idle is *parked*: its link is armed and heard through epoll, and a pass skips it.

use crate::conn::Connection;
use crate::error::Fault;
use crate::memory::id::Id;
use crate::op::Context;
use crate::rail::Rail;
use crate::shared::defects::reached;
use crate::shared::{Garbage, Notice, TaskLease};
use crate::transport::Link;

/// A task that has been idle this long is parked, unless it is the only active one.
const PARK_NS: u64 = 20_000_000;

/// Gets a connection's messages first, and returns its work unless the connection is to read on.
pub(super) trait Reader {
    fn read(
        &mut self,
        cx: &mut Context,
        conn: &mut Connection,
        link: Option<&mut dyn Link>,
    ) -> Option<usize>;
}

impl Reader for () {
    fn read(
        &mut self,
        _: &mut Context,
        _: &mut Connection,
        _: Option<&mut dyn Link>,
    ) -> Option<usize> {
        None
    }
}

#[repr(align(128))]
pub(super) struct Task {
    pub conn: Option<Connection>,
    pub rail: Option<Box<Rail>>,
    /// Handed back once it is flushed.
    pub flush_waiter: Option<Garbage>,
    is_active: bool,
    /// When it last did work.
    worked_at: u64,
    /// Of a lone rail: its number. That of a connection's task is the peer's index.
    _lease: Option<TaskLease>,
}

impl Task {
    pub fn new(conn: Option<Connection>, rail: Option<(Box<Rail>, TaskLease)>) -> Box<Self> {
        let (rail, _lease) = rail.unzip();
        Box::new(Self { conn, rail, flush_waiter: None, is_active: false, worked_at: 0, _lease })
    }

    /// One pass over it. Returns how much it did.
    #[inline]
    pub fn step(&mut self, cx: &mut Context, reader: &mut impl Reader) -> usize {
        let Self { conn, rail, .. } = self;
        let mut work = rail.as_mut().map_or(0, |rail| rail.take_in(cx));
        if let Some(conn) = conn {
            let read = reader.read(cx, conn, link_of(rail));
            work += read.unwrap_or_else(|| conn.read(cx, link_of(rail)));
            work += conn.step(cx, link_of(rail));
        }
        work += rail.as_mut().map_or(0, |rail| rail.give_out(cx, work));
        if let Some(dead) = rail.take_if(|rail| rail.is_dead()) {
            cx.discard(dead);
        }
        work
    }

    /// Looks at its timers. Returns 0 unless that has left something for the next pass.
    fn tick(&mut self, cx: &mut Context) -> usize {
        if self.flush_waiter.is_some() && self.is_flushed() {
            self.flush_waiter.take().into_iter().for_each(|it| cx.notify(Notice::Garbage(it)));
        }
        self.conn.as_mut().map_or(0, |conn| conn.tick(cx))
            + self.rail.as_mut().map_or(0, |rail| rail.tick(cx))
    }

    pub fn link(&mut self) -> Option<&mut dyn Link> {
        link_of(&mut self.rail)
    }

    #[inline(always)]
    pub fn conn_and_link(&mut self) -> Option<(&mut Connection, &mut dyn Link)> {
        self.conn.as_mut().zip(link_of(&mut self.rail))
    }

    /// Whether only its link, a command or an operation can give it work.
    pub fn is_at_rest(&self) -> bool {
        self.flush_waiter.is_none()
            && self.conn.as_ref().is_none_or(Connection::is_at_rest)
            && self.rail.as_ref().is_none_or(|rail| rail.is_at_rest())
    }

    /// Whether it is at rest, and none of its operations can stall.
    pub fn needs_no_tick(&self) -> bool {
        self.is_at_rest() && !self.conn.as_ref().is_some_and(Connection::awaits_peer)
    }

    /// Whether the peer would get all that it was promised if this end went now.
    pub fn is_flushed(&mut self) -> bool {
        self.conn.as_ref().is_none_or(Connection::is_flushed)
            && self.rail.as_mut().is_none_or(|rail| rail.is_flushed())
    }

    fn is_gone(&self) -> bool {
        self.rail.is_none() && self.conn.as_ref().is_none_or(Connection::is_gone)
    }

    /// Arms its link, and says whether only that or a wake-up can now give it work.
    fn arm(&mut self) -> bool {
        let Some(link) = self.link() else { return true };
        let is_armed = link.arm();
        if !is_armed {
            link.disarm();
        }
        is_armed
    }
}

#[inline(always)]
fn link_of(rail: &mut Option<Box<Rail>>) -> Option<&mut dyn Link> {
    rail.as_mut()?.usable_link()
}

pub(super) struct Tasks {
    /// By number.
    all: Vec<Option<Box<Task>>>,
    /// The numbers of those that every pass steps.
    active: Vec<usize>,
    parked: usize,
    /// By index, the last peer that has been lost, and why.
    departed: Vec<(Id, Fault)>,
}

impl Tasks {
    pub fn new(tasks: usize, peers: usize) -> Self {
        Self {
            all: (0..tasks).map(|_| None).collect(),
            active: Vec::with_capacity(tasks),
            parked: 0,
            departed: vec![(Id::NONE, Fault::PeerClosed); peers],
        }
    }

    pub fn add(&mut self, number: usize, mut task: Box<Task>, now: u64) {
        // A number is used again only after its last holder was dropped.
        debug_assert!(self.all[number].is_none());
        (task.is_active, task.worked_at) = (true, now);
        self.all[number] = Some(task);
        self.active.push(number);
    }

    #[cold]
    pub fn unpark(&mut self, number: usize, now: u64) {
        if let Some(Some(task)) = self.all.get_mut(number)
            && !task.is_active
        {
            (task.is_active, task.worked_at) = (true, now);
            task.link().into_iter().for_each(|link| link.disarm());
            self.active.push(number);
            self.parked -= 1;
        }
    }

    #[inline]
    pub fn has_parked(&self) -> bool {
        self.parked > 0
    }

    /// A peer's task, made active, unless the peer has gone.
    #[inline(always)]
    pub fn of(&mut self, peer: Id, now: u64) -> Option<&mut Task> {
        if !self.all.get(peer.index())?.as_ref()?.is_active {
            self.unpark(peer.index(), now);
        }
        let task = self.all[peer.index()].as_deref_mut()?;
        (task.conn.as_ref()?.id() == peer).then_some(task)
    }

    /// The connection of that task.
    #[inline(always)]
    pub fn conn(&mut self, peer: Id, now: u64) -> Option<&mut Connection> {
        self.of(peer, now)?.conn.as_mut()
    }

    pub fn note_departure(&mut self, peer: Id, cause: Fault) {
        self.departed[peer.index()] = (peer, cause);
    }

    /// Why a peer was lost, if it was.
    pub fn loss_of(&self, peer: Id) -> Option<Fault> {
        let conn = self.all.get(peer.index()).and_then(|task| task.as_ref()?.conn.as_ref());
        let known = self.departed.get(peer.index()).filter(|(departed, _)| *departed == peer);
        match conn.filter(|conn| conn.id() == peer) {
            Some(conn) => conn.loss(),
            None => Some(known.map_or(Fault::PeerClosed, |&(_, cause)| cause)),
        }
    }

    /// The one active task, if there is exactly one.
    #[inline(always)]
    pub fn lone(&mut self) -> Option<&mut Task> {
        let [number] = self.active[..] else { return None };
        self.all[number].as_deref_mut()
    }

    #[inline]
    pub fn any_active(&self) -> bool {
        !self.active.is_empty()
    }

    #[inline(always)]
    pub fn for_each_active(&mut self, mut act: impl FnMut(&mut Task)) {
        for &number in &self.active {
            self.all[number].as_deref_mut().into_iter().for_each(&mut act);
        }
    }

    /// The parked ones too.
    pub fn all(&mut self) -> impl Iterator<Item = &mut Task> {
        self.all.iter_mut().filter_map(Option::as_deref_mut)
    }

    #[inline]
    pub fn step(&mut self, cx: &mut Context, reader: &mut impl Reader) -> usize {
        let mut work = 0;
        self.for_each_active(|task| {
            let done = task.step(cx, reader);
            if done > 0 {
                (task.worked_at, work) = (cx.now, work + done);
            }
        });
        work
    }

    /// Looks at the timers of the active tasks, and parks those that are idle.
    pub fn tick(&mut self, cx: &mut Context, reader: &mut impl Reader) -> usize {
        let (mut awake, mut work) = (self.active.len(), 0);
        self.active.retain(|&number| {
            let Some(task) = &mut self.all[number] else { return false };
            work += task.tick(cx);
            let is_idle = cx.now >= task.worked_at + PARK_NS && task.needs_no_tick();
            if awake == 1 || !is_idle || task.is_gone() {
                return true;
            }
            let done = task.step(cx, reader);
            work += done;
            if done == 0 && task.arm() {
                reached("park");
                (task.is_active, awake) = (false, awake - 1);
                self.parked += 1;
            }
            task.is_active
        });
        work
    }

    /// Lets go of tasks that have ended. It runs on a tick, and after a notice, as most ends make one.
    #[cold]
    pub fn sweep(&mut self, cx: &mut Context) {
        self.active.retain(|&number| {
            let Some(task) = self.all[number].take_if(|task| task.is_gone()) else { return true };
            let peer = task.conn.as_ref().map(Connection::id);
            cx.discard(task);
            if let Some(peer) = peer {
                cx.backlog.retain(|&waiting| waiting != peer);
                cx.notify(Notice::PeerGone { peer });
            }
            false
        });
    }
}
