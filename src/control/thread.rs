//! The control thread's loop: it sleeps in epoll, and hands what wakes it to the part concerned.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::acceptor::Acceptor;
use super::binding::Binding;
use super::connection::Context;
use super::connections::Connections;
use super::directory::PeerChange;
use super::handle::{Command, ControlHandle};
use super::handshake::{HandshakeError, random_bytes};
use super::handshakes::Handshakes;
use super::message::{Message, Profile};
use super::nic::OpenNic;
use super::peers::Peers;
use super::setup::Homes;
use super::sharing::Steps;
use crate::error::{Error, Fault, Result};
use crate::shared::{Notice, Terms};
use crate::sys::os::event::Epoll;
use crate::sys::os::{affinity, host_id};
use crate::transport::NicEvent;
use crate::wire::handshake::{Gate, Trust};
use crate::worker::Pollers;

/// How many notices are handled before the sockets get a turn.
const NOTICES_PER_TURN: usize = 256;

/// How many sockets are accepted before those in their handshakes get a turn.
const ACCEPTS_PER_TURN: usize = 16;

// Sockets count their keys upward from 1, and NICs downward from `NIC_KEYS`.
const COMMANDS_KEY: u64 = u64::MAX;
const NOTICES_KEY: u64 = u64::MAX - 1;
const ACCEPTOR_KEY: u64 = u64::MAX - 2;
const NIC_KEYS: u64 = u64::MAX - 3;

/// The running control thread.
pub(crate) struct ControlThread {
    control: Arc<ControlHandle>,
    thread: JoinHandle<()>,
    /// Where it listens, if the settings ask for that.
    pub binding: Option<Binding>,
}

impl ControlThread {
    /// `no_nic` says why the engine has none.
    pub fn start(
        control: Arc<ControlHandle>,
        pollers: Arc<Pollers>,
        homes: Homes,
        no_nic: String,
    ) -> Result<Self> {
        let state = EventLoop::new(control.clone(), pollers, homes, no_nic)?;
        let binding = state.acceptor.as_ref().map(|acceptor| acceptor.binding.clone());
        let thread = thread::Builder::new().name("spinlane-ctl".into()).spawn(|| state.run());
        let thread = thread.map_err(|error| Error::os("start the control thread", error))?;
        Ok(Self { control, thread, binding })
    }

    /// Closes every socket. Call it after the workers have stopped, since they report to it.
    pub fn stop(self) {
        self.control.commands.send(Command::Stop);
        if self.thread.join().is_err() {
            tracing::error!("the control thread panicked");
        }
    }
}

struct EventLoop {
    control: Arc<ControlHandle>,
    pollers: Arc<Pollers>,
    acceptor: Option<Acceptor>,
    conns: Connections,
    is_stopping: bool,
}

impl EventLoop {
    fn new(
        control: Arc<ControlHandle>,
        pollers: Arc<Pollers>,
        homes: Homes,
        no_nic: String,
    ) -> Result<Self> {
        let settings = &control.workers.settings;
        let trust =
            Trust::new(settings.secret.as_ref().map(|secret| &*secret.0), settings.insecure);
        let gate = Gate { trust, unix: random_bytes()?, voucher_key: random_bytes()? };
        let acceptor = Acceptor::bind(&gate, control.clone())?;
        let epoll = Arc::new(Epoll::new()?);
        epoll.add(&*control.commands.alarm, COMMANDS_KEY, false)?;
        epoll.add(&control.workers.notice_alarm, NOTICES_KEY, false)?;
        for fd in acceptor.iter().flat_map(Acceptor::fds) {
            epoll.add(fd, ACCEPTOR_KEY, false)?;
        }
        for (index, nic) in control.nics.iter().enumerate() {
            epoll.add(nic.verbs().event_fd(), NIC_KEYS - index as u64, false)?;
        }
        let profile = Profile {
            instance: random_bytes()?,
            host: host_id(),
            unix: gate.unix,
            transports: settings.transports.clone(),
            nics: control.nics.iter().map(OpenNic::info).collect(),
            no_nic,
            home: control.sites.home(),
            links_per_pair: settings.verbs.qps,
            shm_pollers: homes.shm.len(),
            tcp_pollers: homes.tcp.len(),
            bulk_slot_bytes: settings.verbs.bulk_slot_bytes,
            handshake_timeout: settings.handshake_timeout,
            peer_timeout: settings.peer_timeout,
            terms: Terms::of(settings),
        };
        let conns = Connections::new(Context {
            handshakes: Handshakes::new(gate, settings.handshake_timeout, epoll.clone()),
            peers: Peers::new(control.clone(), pollers.clone()),
            steps: Arc::new(Steps::new(control.commands.alarm.clone())),
            control: control.clone(),
            epoll,
            homes,
            profile,
        });
        Ok(Self { control, pollers, acceptor, conns, is_stopping: false })
    }

    fn run(mut self) {
        // The thread that started the engine may have been pinned.
        affinity::spread(&self.control.cores);
        // After a poller's panic, closing the sockets is what tells the peers.
        while !self.is_stopping && self.control.workers.stopped.get().is_none() {
            let is_busy = self.pollers.tend();
            let mut keys = std::mem::take(&mut self.conns.again);
            let until_tick = self.conns.next_tick.saturating_duration_since(Instant::now());
            let timeout = if keys.is_empty() && !is_busy { until_tick } else { Duration::ZERO };
            self.conns.cx.epoll.wait(Some(timeout), |key| keys.push(key));
            keys.sort_unstable();
            keys.dedup();
            keys.into_iter().for_each(|key| self.serve(key));
            let now = Instant::now();
            if now >= self.conns.next_tick {
                let is_pending = |key| self.conns.is_pending(key);
                if self.acceptor.as_mut().is_some_and(|acceptor| acceptor.tick(is_pending)) {
                    self.accept();
                }
                self.conns.tick(now);
            }
        }
    }

    fn serve(&mut self, key: u64) {
        match key {
            COMMANDS_KEY => self.take_commands(),
            NOTICES_KEY => self.take_notices(),
            ACCEPTOR_KEY => self.accept(),
            _ if key > u64::MAX / 2 => self.take_nic_events((NIC_KEYS - key) as usize),
            _ => {
                if let (Err(error), Some(acceptor)) = (self.conns.serve(key), &mut self.acceptor) {
                    acceptor.note_refusal(error);
                }
            }
        }
    }

    fn accept(&mut self) {
        let (Some(acceptor), conns) = (&mut self.acceptor, &mut self.conns) else { return };
        for _ in 0..ACCEPTS_PER_TURN {
            let Some(accepted) = acceptor.accept() else { return };
            let admitted = accepted.and_then(|socket| {
                let pending = acceptor.pending(&socket);
                if let Some(oldest) = pending.make_room(|key| conns.is_pending(key)) {
                    conns.cx.handshakes.give_up(oldest, &HandshakeError::TimedOut);
                    conns.end(oldest, Fault::PeerSilent.into());
                }
                conns.cx.handshakes.accept(socket).map(|key| pending.add(key))
            });
            admitted.unwrap_or_else(|error| acceptor.note_refusal(error));
        }
        conns.again.push(ACCEPTOR_KEY);
    }

    fn take_commands(&mut self) {
        self.control.commands.alarm.clear();
        self.control.commands.take().into_iter().for_each(|command| self.obey(command));
        for (key, step) in self.conns.cx.steps.take() {
            let mut step = Some(step);
            self.conns.with(key, |conn| {
                conn.sharing().into_iter().for_each(|sharing| {
                    step.take().into_iter().for_each(|step| step(sharing));
                });
            });
            step.into_iter().for_each(|step| self.control.mappers.add(move || drop(step)));
        }
    }

    fn obey(&mut self, command: Command) {
        let cx = &mut self.conns.cx;
        match command {
            Command::Dial(socket, dial) => cx.handshakes.dial(socket, dial),
            Command::Myself(reply) => _ = reply.send(cx.peers.myself(&cx.profile, cx.homes.shm[0])),
            Command::Close(peer, _done) => {
                self.conns.drop_peer(peer, Fault::PeerClosed);
                self.conns.cx.peers.forget(peer);
            }
            Command::Withdraw(region) => self.conns.iter_mut().for_each(|it| it.withdraw(region)),
            Command::KeysRenewed => self.conns.iter_mut().for_each(|conn| conn.renew_keys()),
            Command::Reopened(index) => {
                let (nic, key) = (&self.control.nics[index], NIC_KEYS - index as u64);
                nic.set_failed(false);
                if let Err(error) = cx.epoll.add(nic.verbs().event_fd(), key, false) {
                    tracing::warn!(nic = nic.choice.name, %error, "a NIC's events go unheard");
                }
                tracing::info!(nic = nic.choice.name, "the NIC is open again");
                self.spread_nic_event(index, NicEvent::PortUp);
            }
            Command::Built { conn, rail, outcome } => self.conns.with(conn, |conn| {
                if let Some((rails, channel)) = conn.rails() {
                    rails.built(channel, rail, outcome);
                }
            }),
            Command::Stop => self.is_stopping = true,
        }
    }

    fn take_notices(&mut self) {
        self.control.workers.notice_alarm.clear();
        for _ in 0..NOTICES_PER_TURN {
            let Ok(notice) = self.control.workers.notices.try_recv() else { return };
            self.notice(notice);
        }
        self.conns.again.push(NOTICES_KEY);
    }

    fn notice(&mut self, notice: Notice) {
        let conns = &mut self.conns;
        match notice {
            Notice::RailDown { peer, rail, cause } => {
                let mut outcome = Ok(());
                conns.with_peer(peer, |conn| outcome = conn.rail_down(rail, cause));
                outcome.unwrap_or_else(|cause| conns.drop_peer(peer, cause));
            }
            Notice::PeerFailed { peer, cause } => {
                // What the peer said before it went still counts.
                conns.with_peer(peer, |_| {});
                conns.drop_peer(peer, cause);
            }
            Notice::PeerQuiet { peer } => conns.cx.peers.note_quiet(peer),
            Notice::PeerGone { peer } => conns.cx.peers.remove(peer),
            Notice::Export { peer, region } => conns.with_peer(peer, |conn| {
                conn.sharing().into_iter().for_each(|sharing| sharing.export(region));
            }),
            Notice::ImportOnGpu { peer, region, gpu } => conns.with_peer(peer, |conn| {
                conn.sharing().into_iter().for_each(|sharing| sharing.import_on(region, gpu));
            }),
            Notice::Stage { worker, gpu } => super::staging::stage(&self.control, worker, gpu),
            Notice::Import { peer, region, grant } => {
                conns.with_peer(peer, |conn| conn.ask(region, grant));
            }
            Notice::Demand { peer, demand } => conns.with_peer(peer, |conn| {
                conn.rails().into_iter().for_each(|(rails, channel)| rails.demand(channel, demand));
            }),
            Notice::WriteFailed { peer, grant, fault } => match conns.cx.peers.get(peer) {
                Some(state) if state.caps.is_loopback => {
                    self.control.directory.tell(peer, PeerChange::WriteFailed(grant, fault));
                }
                _ => conns.with_peer(peer, |conn| {
                    // A peer that is this far behind would drop the oldest of them anyway.
                    if !conn.channel.is_backed_up() {
                        conn.channel.send(&Message::WriteFailed { grant, cause: fault.into() });
                    }
                }),
            },
            Notice::Retired { peer } => {
                conns.cx.peers.get(peer).iter().for_each(|state| state.ledger.collect());
            }
            Notice::Garbage(garbage) => drop(garbage),
        }
    }

    fn take_nic_events(&mut self, index: usize) {
        let control = self.control.clone();
        let (nic, verbs) = (&control.nics[index], control.nics[index].verbs());
        for event in verbs.events() {
            tracing::info!(nic = nic.choice.name, ?event, "the NIC reports an event");
            if event == NicEvent::DeviceFatal && !nic.set_failed(true) {
                tracing::warn!(nic = nic.choice.name, "the NIC has failed, and will be reopened");
                self.conns.cx.epoll.remove(verbs.event_fd());
                let control = control.clone();
                nic.builders.add(move || control.reopen(index));
            }
            self.spread_nic_event(index, event);
        }
    }

    fn spread_nic_event(&mut self, index: usize, event: NicEvent) {
        match event {
            NicEvent::PortUp | NicEvent::AddressChanged => {
                self.conns.cx.profile.nics[index] = self.control.nics[index].info();
            }
            _ => self.control.workers.wakers.iter().for_each(|waker| waker.wake()),
        }
        for key in self.conns.keys() {
            self.conns.with(key, |conn| {
                if let Some((rails, channel)) = conn.rails() {
                    rails.nic_event(channel, index, event);
                }
            });
        }
    }
}

impl Drop for EventLoop {
    /// Also runs if the thread panics, so that no caller and no peer is left waiting.
    fn drop(&mut self) {
        let stopped = self.control.workers.stopped.get().copied();
        let cause =
            stopped.unwrap_or(if thread::panicking() { Fault::Panicked } else { Fault::Shutdown });
        self.control.directory.close();
        self.acceptor = None;
        self.conns.iter_mut().for_each(|conn| conn.drop_waiters());
        self.conns.keys().into_iter().for_each(|key| self.conns.end(key, cause.into()));
        self.conns.cx.peers.lose_all(cause, stopped.is_some());
        let left = (self.control.commands.close(), self.conns.cx.steps.close());
        self.control.directory.clear();
        drop(left);
    }
}
