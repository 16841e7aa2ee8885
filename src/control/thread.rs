//! The control thread: its state, and the loop in which it sleeps.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::desk::{Desk, Order};
use super::doorman::Errand;
use super::greeting::{Greeting, random_bytes};
use super::listen::Listeners;
use super::message::Profile;
use super::nic::OpenNic;
use super::peers::Known;
use super::session::{Session, Stage};
use crate::error::{Error, Fault, Result};
use crate::memory::id::{Id, Ids};
use crate::shared::Terms;
use crate::sys::os::event::Epoll;
use crate::sys::os::{affinity, host_id};
use crate::transport::verbs::NicEvent;
use crate::wire::handshake::{Gate, Trust};
use crate::worker::Pollers;

/// Everything that depends on time is looked at this often, or more often for quick heartbeats.
const LONGEST_TICK: Duration = Duration::from_millis(100);
const SHORTEST_TICK: Duration = Duration::from_millis(1);

/// How many notices are handled before the sockets get a turn.
const NOTICES_PER_TURN: usize = 256;

// Sockets count their keys upward from 1, and NICs downward from `NIC_KEYS`.
const ORDERS_KEY: u64 = u64::MAX;
const NOTICES_KEY: u64 = u64::MAX - 1;
pub(super) const LISTENERS_KEY: u64 = u64::MAX - 2;
const NIC_KEYS: u64 = u64::MAX - 3;

/// The workers of the peers that use no NIC.
#[derive(Clone, Copy)]
pub(crate) struct Homes {
    pub shm: usize,
    pub tcp: usize,
}

pub(crate) struct Control {
    pub(super) desk: Arc<Desk>,
    pub(super) pollers: Arc<Pollers>,
    pub(super) homes: Homes,
    pub(super) gate: Gate,
    pub(super) profile: Profile,
    pub(super) epoll: Epoll,
    pub(super) listeners: Option<Listeners>,
    /// The next tick tries again.
    pub(super) accept_failed: bool,
    /// The last that was logged, and when.
    pub(super) last_refusal: Option<(String, Instant)>,
    pub(super) last_key: u64,
    pub(super) greetings: BTreeMap<u64, (Greeting, Errand)>,
    pub(super) sessions: BTreeMap<u64, Box<Session>>,
    /// The accepted sockets that are not yet admitted or attached: on TCP, and at the door.
    pub(super) pending: [BTreeSet<u64>; 2],
    pub(super) peers: HashMap<Id, Known>,
    pub(super) ids: Ids,
    /// The keys whose turn ended with work left.
    pub(super) again: Vec<u64>,
    pub(super) tick: Duration,
    next_tick: Instant,
    is_stopping: bool,
}

/// The running control thread.
pub(crate) struct ControlThread {
    desk: Arc<Desk>,
    thread: JoinHandle<()>,
}

impl ControlThread {
    /// Closes every socket. Call it after the workers have stopped, since they report to it.
    pub fn stop(self) {
        self.desk.order(Order::Stop);
        if self.thread.join().is_err() {
            tracing::error!("the control thread panicked");
        }
    }
}

impl Control {
    /// Binds the listeners, if the settings ask for them. `no_nic` says why the desk has none.
    pub fn new(
        desk: Arc<Desk>,
        pollers: Arc<Pollers>,
        homes: Homes,
        no_nic: String,
    ) -> Result<Self> {
        let settings = &desk.workers.settings;
        let trust =
            Trust::new(settings.secret.as_ref().map(|secret| &*secret.0), settings.insecure);
        let gate = Gate { trust, door: random_bytes()?, voucher_key: random_bytes()? };
        let listeners =
            settings.listen.as_ref().map(|at| Listeners::bind(at, &gate)).transpose()?;
        let epoll = Epoll::new()?;
        epoll.add(&desk.alarm, ORDERS_KEY, false)?;
        epoll.add(&desk.workers.notice_alarm, NOTICES_KEY, false)?;
        for fd in listeners.iter().flat_map(Listeners::fds) {
            epoll.add(fd, LISTENERS_KEY, false)?;
        }
        for (index, nic) in desk.nics.iter().enumerate() {
            epoll.add(nic.verbs().event_fd(), NIC_KEYS - index as u64, false)?;
        }
        let profile = Profile {
            instance: random_bytes()?,
            host: host_id(),
            door: gate.door,
            transports: settings.transports.clone(),
            nics: desk.nics.iter().map(OpenNic::card).collect(),
            no_nic,
            links_per_pair: settings.verbs.qps,
            bulk_slot_bytes: settings.verbs.bulk_slot_bytes,
            handshake_timeout: settings.handshake_timeout,
            peer_timeout: settings.peer_timeout,
            terms: Terms::of(settings),
        };
        Ok(Self {
            ids: Ids::new(settings.max_peers),
            desk,
            pollers,
            homes,
            gate,
            profile,
            epoll,
            listeners,
            accept_failed: false,
            last_refusal: None,
            last_key: 0,
            greetings: BTreeMap::new(),
            sessions: BTreeMap::new(),
            pending: Default::default(),
            peers: HashMap::new(),
            again: Vec::new(),
            tick: LONGEST_TICK,
            next_tick: Instant::now(),
            is_stopping: false,
        })
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.listeners.as_ref().map(|listeners| listeners.address)
    }

    pub fn spawn(self) -> Result<ControlThread> {
        let desk = self.desk.clone();
        let thread = thread::Builder::new().name("spinlane-ctl".into()).spawn(|| self.run());
        let thread = thread.map_err(|error| Error::os("start the control thread", error))?;
        Ok(ControlThread { desk, thread })
    }

    fn run(mut self) {
        // The thread that started the engine may have been pinned.
        affinity::spread(&self.desk.cores);
        // After a poller's panic, closing the sockets is what tells the peers.
        while !self.is_stopping && self.desk.workers.stopped.get().is_none() {
            let is_busy = self.pollers.tend();
            let mut keys = std::mem::take(&mut self.again);
            let until_tick = self.next_tick.saturating_duration_since(Instant::now());
            let timeout = if keys.is_empty() && !is_busy { until_tick } else { Duration::ZERO };
            self.epoll.wait(Some(timeout), |key| keys.push(key));
            keys.sort_unstable();
            keys.dedup();
            keys.into_iter().for_each(|key| self.serve(key));
            let now = Instant::now();
            if now >= self.next_tick {
                self.on_tick(now);
            }
        }
    }

    fn serve(&mut self, key: u64) {
        match key {
            ORDERS_KEY => {
                self.desk.alarm.clear();
                self.desk.take_orders().into_iter().for_each(|order| self.obey(order));
            }
            NOTICES_KEY => self.take_notices(),
            LISTENERS_KEY => self.accept(),
            _ if key > self.last_key => self.take_nic_events((NIC_KEYS - key) as usize),
            _ if self.greetings.contains_key(&key) => self.greet(key),
            _ => self.with_session(key, |_| {}),
        }
    }

    fn on_tick(&mut self, now: Instant) {
        if self.accept_failed {
            self.accept();
        }
        let late = self.greetings.iter().filter(|(_, (greeting, _))| now >= greeting.deadline);
        self.again.extend(late.map(|(&key, _)| key));
        let own = self.desk.workers.settings.heartbeat;
        self.tick = LONGEST_TICK;
        self.next_tick = now + self.tick;
        if let Some(quickest) = self.sessions.values().map(|session| session.heartbeat(own)).min() {
            self.quicken(quickest);
        }
        let mut from = 0;
        while let Some((&key, _)) = self.sessions.range(from..).next() {
            self.tick_session(key, now);
            from = key + 1;
        }
        self.tick_peers(now);
    }

    /// Makes the ticks come often enough for heartbeats at this interval.
    pub(super) fn quicken(&mut self, heartbeat: Duration) {
        self.tick = self.tick.min(heartbeat / 2).max(SHORTEST_TICK);
        self.next_tick = self.next_tick.min(Instant::now() + self.tick);
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Dial(socket, dial) => self.dial(socket, dial),
            Order::Myself(reply) => _ = reply.send(self.myself()),
            Order::Close(peer, _done) => self.close_peer(peer),
            Order::Withdraw(region) => {
                let loans = self.sessions.values_mut().filter_map(|session| session.lending());
                loans.for_each(|lending| lending.withdraw(region));
                for session in self.sessions.values_mut() {
                    session.keys.withdraw(&mut session.channel, region);
                }
            }
            Order::KeysRenewed => {
                for session in self.sessions.values_mut() {
                    if let Stage::Up { rails: Some(_), .. } = session.stage {
                        session.keys.renew(&mut session.channel);
                    }
                }
            }
            Order::Reopened(index) => {
                let nic = &self.desk.nics[index];
                nic.set_failed(false);
                if let Err(error) =
                    self.epoll.add(nic.verbs().event_fd(), NIC_KEYS - index as u64, false)
                {
                    tracing::warn!(nic = nic.choice.name, %error, "a NIC's events go unheard");
                }
                tracing::info!(nic = nic.choice.name, "the NIC is open again");
                self.spread_nic_event(index, NicEvent::PortUp);
            }
            Order::Built { session, rail, outcome } => self.with_session(session, |session| {
                if let Some((rails, channel)) = session.rails() {
                    rails.built(channel, rail, outcome);
                }
            }),
            Order::Loan { session, step } => {
                let mut step = Some(step);
                self.with_session(session, |session| {
                    session.lending().into_iter().for_each(|lending| {
                        step.take().into_iter().for_each(|step| step(lending));
                    });
                });
                step.into_iter().for_each(|step| self.desk.mappers.add(move || drop(step)));
            }
            Order::Stop => self.is_stopping = true,
        }
    }

    fn take_notices(&mut self) {
        self.desk.workers.notice_alarm.clear();
        for _ in 0..NOTICES_PER_TURN {
            let Ok(notice) = self.desk.workers.notices.try_recv() else { return };
            self.notice(notice);
        }
        self.again.push(NOTICES_KEY);
    }

    fn take_nic_events(&mut self, index: usize) {
        let desk = self.desk.clone();
        let (nic, verbs) = (&desk.nics[index], desk.nics[index].verbs());
        for event in verbs.events() {
            tracing::info!(nic = nic.choice.name, ?event, "the NIC reports an event");
            if event == NicEvent::DeviceFatal && !nic.set_failed(true) {
                tracing::warn!(nic = nic.choice.name, "the NIC has failed, and will be reopened");
                self.epoll.remove(verbs.event_fd());
                let desk = desk.clone();
                nic.builders.add(move || desk.reopen(index));
            }
            self.spread_nic_event(index, event);
        }
    }

    fn spread_nic_event(&mut self, index: usize, event: NicEvent) {
        match event {
            NicEvent::PortUp | NicEvent::AddressChanged => {
                self.profile.nics[index] = self.desk.nics[index].card();
            }
            _ => self.desk.workers.wakers.iter().for_each(|waker| waker.wake()),
        }
        for key in self.sessions.keys().copied().collect::<Vec<_>>() {
            self.with_session(key, |session| {
                if let Some((rails, channel)) = session.rails() {
                    rails.nic_event(channel, index, event);
                }
            });
        }
    }
}

impl Drop for Control {
    /// Also runs if the thread panics, so that no caller and no peer is left waiting.
    fn drop(&mut self) {
        let stopped = self.desk.workers.stopped.get().copied();
        let cause =
            stopped.unwrap_or(if thread::panicking() { Fault::Panicked } else { Fault::Shutdown });
        self.desk.close();
        self.listeners = None;
        while let Some((_, mut session)) = self.sessions.pop_first() {
            session.waiters.clear();
            self.end(*session, cause.into());
        }
        for (_, known) in std::mem::take(&mut self.peers) {
            self.desk.workers.lose_peer(&known.state, cause);
            self.desk.leave(known.state.id, cause);
            if stopped.is_some() {
                known.state.ledger.close();
            }
            // An inline engine's worker may still be at work.
            known.lending.into_iter().for_each(|lending| lending.end_behind_barrier());
        }
        self.desk.abandon();
    }
}
