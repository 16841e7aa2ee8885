//! The two control threads and the socket between them, with random delays. Side 0 builds the links.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::World;
use super::scenario::{MS, one_in, pick};
use super::side::Life;
use crate::config::Transport;
use crate::error::Fault;
use crate::gpu::fake::{self, FakeCopier};
use crate::memory::id::{Id, MAX_ENTRIES};
use crate::memory::keys::RemoteKeys;
use crate::memory::segments::{Segments, View};
use crate::memory::window::Window;
use crate::memory::{Place, Rights};
use crate::rail::RailSpec;
use crate::shared::Notice;
use crate::transport::shm::Offer;
use crate::transport::{Link, NicEvent};

pub(super) enum Event {
    Notice(Notice),
    /// This NIC may have events.
    Nic(usize),
    /// This side's end of a new link.
    Use(u32, Rail, Box<dyn Link>),
    /// The peer's end of a rail is quiet.
    Down(u32),
    Lost(Fault),
    Forget,
    Ask {
        region: Id,
        grant: Id,
    },
    Deny {
        grant: Id,
    },
    Export {
        region: Id,
    },
    Answer {
        region: Id,
        is_mapped: bool,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Rail {
    /// Which of the links that the two sides want it is.
    berth: usize,
    is_primary: bool,
    is_quiet_here: bool,
    is_quiet_there: bool,
}

/// One side's control thread.
#[derive(Default)]
pub(super) struct ControlSide {
    events: VecDeque<(u64, Event)>,
    rails: BTreeMap<u32, Rail>,
    exported: Vec<Id>,
    tables: Vec<Arc<RemoteKeys>>,
    /// The buffers of its workers' staging that the peer may import, and the memory of all.
    buffers: BTreeMap<Id, Window>,
    staging: Vec<Arc<Vec<u128>>>,
    pub is_peer_gone: bool,
}

#[derive(Default)]
pub(super) struct Plane {
    pub sides: [ControlSide; 2],
    last_rail: u32,
    build_at_ns: u64,
}

pub(super) fn nic_name(side: usize, nic: usize) -> &'static str {
    [["a0", "a1", "a2"], ["b0", "b1", "b2"]][side][nic]
}

impl World {
    /// A side's control thread sees this a little later, and after all that is already on its way.
    pub(super) fn post(&mut self, side: usize, event: Event) {
        let due_ns = self.now_ns + self.control_delay_ns();
        self.plane.sides[side].events.push_back((due_ns, event));
    }

    fn control_delay_ns(&mut self) -> u64 {
        let longest_ns = self.scenario.longest_control_delay_ns;
        let longest_ns = if one_in(&mut self.random, 4) { longest_ns } else { longest_ns / 50 };
        self.random.u64(..longest_ns)
    }

    pub(super) fn join_by_shm(&mut self) {
        for id in 1..=self.scenario.links_per_nic as u32 {
            let offers = [0, 1].map(|_| Offer::new().unwrap());
            let fds =
                [1, 0].map(|side| offers[side].fds().map(|fd| fd.try_clone_to_owned().unwrap()));
            for ((offer, fds), side) in offers.into_iter().zip(fds).zip(&self.sides) {
                let link = Box::new(offer.connect(fds).unwrap());
                let worker = (id > 1).then_some(id as usize % side.stand.workers.wakers.len());
                let spec = RailSpec { id, link, nics: None, worker };
                side.stand.workers.add_rail(&side.stand.state, spec).unwrap();
            }
        }
        (0..2).for_each(|side| self.sides[side].stand.import_from(&self.sides[1 - side].stand));
        // A run is too short to get far with staging that it has yet to ask for and export.
        for side in 0..2 {
            if self.scenario.gpu_polls.is_some() && !one_in(&mut self.random, 4) {
                self.stage(side, self.sides[side].stand.state.home, 0);
                let buffers: Vec<_> = self.plane.sides[side].buffers.keys().copied().collect();
                buffers.into_iter().for_each(|region| self.export(side, region));
            }
        }
    }

    /// One turn of a side's control thread.
    pub(super) fn control(&mut self, side: usize) -> usize {
        while let Ok(notice) = self.sides[side].stand.workers.notices.try_recv() {
            if !matches!(notice, Notice::Garbage(_) | Notice::WriteFailed { .. }) {
                self.post(side, Event::Notice(notice));
            }
        }
        let mut work = 0;
        while self.plane.sides[side].events.front().is_some_and(|(due, _)| *due <= self.now_ns)
            && let Some((_, event)) = self.plane.sides[side].events.pop_front()
        {
            self.handle(side, event);
            work += 1;
        }
        if side == 0 && self.now_ns >= self.plane.build_at_ns && !self.is_lost(0) {
            self.plane.build_at_ns = self.now_ns + self.control_delay_ns().min(MS);
            work += usize::from(self.build_link().is_some());
        }
        self.sides[side].stand.workers.flush();
        work
    }

    fn is_lost(&self, side: usize) -> bool {
        self.sides[side].stand.state.lost.get().is_some()
    }

    fn berths(&self) -> std::ops::Range<usize> {
        0..self.scenario.nics * self.scenario.links_per_nic
    }

    /// Builds one link that is missing and would pass its probe.
    fn build_link(&mut self) -> Option<()> {
        let (rails, nics) = (&self.plane.sides[0].rails, self.scenario.nics);
        let is_primary = !rails.values().any(|rail| rail.is_primary);
        let sound = self.berths().filter(|berth| (0..2).all(|at| self.is_sound(at, berth % nics)));
        let is_taken = |berth: &usize| rails.values().any(|rail| rail.berth == *berth);
        let berth = sound.filter(|berth| is_primary || !is_taken(berth)).min_by_key(is_taken)?;
        let [near, far] =
            [0, 1].map(|side| self.sides[side].stand.nics[berth % nics].clone().endpoint());
        // A NIC may be refusing a post.
        let (near, far) = (near.ok()?, far.ok()?);
        let addresses = [near.address(), far.address()];
        let (near, far) =
            (near.connect(&addresses[1]).unwrap(), far.connect(&addresses[0]).unwrap());
        self.plane.last_rail += 1;
        let id = self.plane.last_rail;
        let rail = Rail { berth, is_primary, is_quiet_here: false, is_quiet_there: false };
        self.count(if is_primary && id > 1 { "new primary" } else { "link" });
        self.handle(0, Event::Use(id, rail, near));
        self.post(1, Event::Use(id, rail, far));
        Some(())
    }

    /// Whether every link is up at both ends, and nothing is on its way.
    pub(super) fn is_connected(&self) -> bool {
        let is_whole = |side: usize| {
            let ControlSide { events, rails, .. } = &self.plane.sides[side];
            let up = self.sides[side].stand.state.counters.rails_up.get();
            events.is_empty()
                && up == rails.len() as u64
                && rails.values().all(|rail| !rail.is_quiet_there)
                && rails.values().any(|rail| rail.is_primary)
                && self.berths().all(|berth| rails.values().any(|rail| rail.berth == berth))
        };
        self.scenario.transport == Transport::Shm || (0..2).all(is_whole)
    }

    fn handle(&mut self, side: usize, event: Event) {
        let stand = &self.sides[side].stand;
        let (workers, state, other) = (stand.workers.clone(), stand.state.clone(), 1 - side);
        match event {
            Event::Notice(Notice::PeerQuiet { .. }) => {
                state.ledger.close();
                state.attend();
                self.post(side, Event::Forget);
            }
            Event::Notice(Notice::PeerGone { .. }) => self.plane.sides[side].is_peer_gone = true,
            Event::Notice(Notice::Retired { .. }) => state.ledger.collect(),
            Event::Forget => workers.forget_peer(&state),
            Event::Nic(nic) => self.take_nic_events(side, nic),
            _ if self.is_lost(side) => {}
            Event::Notice(Notice::PeerFailed { cause, .. }) | Event::Lost(cause) => {
                assert!(self.is_ending, "side {side} lost its peer for no reason: {cause}");
                assert_ne!(cause, Fault::Protocol);
                self.lose_peer(side, cause);
            }
            Event::Use(id, rail, link) => {
                self.trace(format_args!("side {side} gets rail {id}, primary {}", rail.is_primary));
                let nic = rail.berth % self.scenario.nics;
                let worker = (!rail.is_primary).then_some(nic % workers.wakers.len());
                workers
                    .add_rail(&state, RailSpec { id, link, nics: Some((nic, nic)), worker })
                    .unwrap();
                self.plane.sides[side].rails.insert(id, rail);
            }
            Event::Notice(Notice::RailDown { rail, cause, .. }) => {
                self.trace(format_args!("side {side} has rail {rail} down: {cause}"));
                self.post(other, Event::Down(rail));
                self.close_rail(side, rail, |rail| rail.is_quiet_here = true);
            }
            Event::Down(rail) => {
                workers.rail_drained(&state, rail);
                self.close_rail(side, rail, |rail| rail.is_quiet_there = true);
            }
            Event::Notice(Notice::Export { region, .. }) => self.export(side, region),
            Event::Notice(Notice::Stage { worker, gpu }) => self.stage(side, worker, gpu),
            Event::Notice(Notice::ImportOnGpu { region, gpu, .. }) => {
                if state.gpu_imports.get(gpu, region).is_none() {
                    let is_refused = one_in(&mut self.random, 4);
                    let window =
                        if is_refused { Window::REFUSED } else { self.window(other, region) };
                    self.count(if is_refused { "import refused" } else { "import" });
                    state.gpu_imports.open(gpu, region, window);
                }
                state.attend();
            }
            Event::Notice(Notice::Import { region, grant, .. }) => {
                self.post(other, Event::Ask { region, grant });
            }
            Event::Ask { region, grant } => match state.ledger.window(grant) {
                Some(_) => self.export(side, region),
                None => self.post(other, Event::Deny { grant }),
            },
            Event::Deny { grant } => workers.refuse_import(&state, grant),
            Event::Export { region } if state.transport == Transport::Verbs => {
                let memory = self.sides[other].memory(region);
                let ranges: Vec<_> = memory.view(0).parts(memory.len).collect();
                let (nics, keys) = memory.rkeys.all();
                let (table, nics) = (state.keys.of(region), (nics, self.scenario.nics));
                assert!(table.fill(Segments::new(&ranges).unwrap(), nics, (&keys, &[]), 0));
                self.plane.sides[side].tables.push(table);
                self.count("table of keys");
                state.attend();
            }
            Event::Export { region } => {
                let window = self.map(other, region);
                state.imported.open(region, window);
                state.attend();
                self.post(other, Event::Answer { region, is_mapped: window != Window::REFUSED });
            }
            Event::Answer { region, is_mapped } => {
                let rights = if is_mapped { Rights::READ } else { Rights::NONE };
                state.exported.open(region, Window { rights, ..Window::REFUSED });
                state.attend();
            }
            Event::Notice(
                Notice::Garbage(_) | Notice::WriteFailed { .. } | Notice::Demand { .. },
            ) => {}
        }
    }

    fn take_nic_events(&mut self, side: usize, nic: usize) {
        let stand = &self.sides[side].stand;
        let rails = self.plane.sides[side].rails.iter();
        let on_nic = rails.filter(|(_, rail)| rail.berth % self.scenario.nics == nic);
        for event in stand.nics[nic].events() {
            match event {
                NicEvent::PortDown => on_nic.clone().for_each(|(&id, _)| {
                    stand.workers.shut_rail(&stand.state, id, Fault::LinkDown)
                }),
                NicEvent::LinkFatal => stand.workers.attend_all(),
                _ => {}
            }
        }
    }

    fn close_rail(&mut self, side: usize, id: u32, note: impl FnOnce(&mut Rail)) {
        let rails = &mut self.plane.sides[side].rails;
        note(rails.get_mut(&id).expect("a rail goes down once at each end"));
        rails.retain(|_, rail| !(rail.is_quiet_here && rail.is_quiet_there));
    }

    fn export(&mut self, side: usize, region: Id) {
        if !self.plane.sides[side].exported.contains(&region) {
            self.plane.sides[side].exported.push(region);
            self.post(1 - side, Event::Export { region });
        }
    }

    /// Now and then there is no memory for it, or one of its copy engines will fail.
    fn stage(&mut self, side: usize, worker: usize, gpu: u32) {
        let workers = self.sides[side].stand.workers.clone();
        let Some([len, _]) = self.scenario.staging.filter(|_| !one_in(&mut self.random, 8)) else {
            self.count("no staging");
            return workers.add_staging(worker, gpu, None);
        };
        let engines = [(); 2].map(|()| {
            let engine = FakeCopier::new(pick(&mut self.random, &[1, 3, 20]));
            match self.scenario.gpu_failure {
                Some((at, call)) if at == side && self.random.bool() => engine.failing_at(call),
                _ => engine,
            }
        });
        let ((mut staging, memory), held) =
            (fake::staging(len, engines), &mut self.plane.sides[side]);
        held.staging.push(memory);
        if self.scenario.transport == Transport::Shm {
            let buffers = [(staging.host, Place::Host), (staging.device, Place::Gpu(gpu))];
            staging.regions = buffers.map(|(address, place)| {
                let id =
                    Id((MAX_ENTRIES + workers.settings.max_regions - 1 - held.buffers.len())
                        as u64);
                let window = Window { start: View::at(address, place), len, rights: Rights::READ };
                held.buffers.insert(id, window);
                Some(id)
            });
        }
        workers.add_staging(worker, gpu, Some(Box::new(staging)));
    }

    /// All of a side's region, for its peer to read.
    fn window(&self, owner: usize, region: Id) -> Window {
        self.plane.sides[owner].buffers.get(&region).copied().unwrap_or_else(|| {
            let memory = self.sides[owner].memory(region);
            // SAFETY: A side keeps its regions until the world ends.
            unsafe { Window::new(memory.view(0), memory.len, Rights::READ) }
        })
    }

    /// Now and then a mapping fails, or is for another GPU than the one that needs it.
    fn map(&mut self, owner: usize, region: Id) -> Window {
        let mut window = self.window(owner, region);
        match window.start.place {
            _ if one_in(&mut self.random, 8) => return Window::REFUSED,
            Place::Gpu(_) if one_in(&mut self.random, 4) => window.start.place = Place::Gpu(1),
            _ => {}
        }
        window
    }

    pub(super) fn lose_peer(&mut self, side: usize, cause: Fault) {
        self.trace(format_args!("side {side} loses its peer"));
        self.is_ending = true;
        if self.sides[side].life == Life::Running {
            self.sides[side].stand.workers.lose_peer(&self.sides[side].stand.state, cause);
        }
        self.post(1 - side, Event::Lost(Fault::PeerClosed));
    }
}
