//! One engine of the simulation, and what its pollers would do.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::scenario::{Scenario, pick};
use crate::error::Fault;
use crate::gpu::Trigger;
use crate::gpu::fake::FakeCopier;
use crate::memory::id::Id;
use crate::memory::region::Memory;
use crate::memory::{Place, Pool, Region};
use crate::port::Port;
use crate::shared::nanoseconds;
use crate::testkit::arena::{ARENA_BYTES, Arena, Watched};
use crate::testkit::stand::{GPU, Stand};
use crate::worker::Rest;

pub(super) const POOL_BUFS: usize = 2;
pub(super) const BUF_BYTES: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Life {
    Running,
    Halting,
    Stopped,
}

/// The thread of one worker.
#[derive(Clone, Copy, Default)]
pub(super) struct Seat {
    /// It is descheduled until then.
    pub stalled_until_ns: u64,
    asleep_until_ns: Option<u64>,
}

pub(super) struct Side {
    /// The second takes only transfers, and may be dropped under them.
    pub ports: [Option<Port>; 2],
    /// Each is all of the arena. The first is host memory that NICs and peers reach.
    pub regions: Vec<Region>,
    /// If there are any, transfers take these in place of the regions that NICs and peers reach.
    pub segmented: Vec<Region>,
    pub pool: Pool,
    pub trigger: Trigger,
    pub seats: Vec<Seat>,
    /// Its whole process is stopped until then, though not its NICs.
    pub frozen_until_ns: u64,
    pub life: Life,
    /// Whether it has had no link for the grace period, which fails its operations.
    pub had_outage: bool,
    linkless_since_ns: Option<u64>,
    pub stand: Stand,
}

impl Side {
    pub fn new(
        mut stand: Stand,
        side: usize,
        (scenario, arena): (&Scenario, &Arc<Arena>),
        random: &mut Rng,
    ) -> Self {
        let mut places = vec![Place::Host];
        if let Some(polls) = scenario.gpu_polls {
            places.push(GPU);
            for worker in 0..stand.pollers.len() {
                let copier = match scenario.gpu_failure {
                    Some((at, launch)) if at == side && worker == 0 => {
                        FakeCopier::new(polls).failing_at(launch)
                    }
                    _ => FakeCopier::new(polls),
                };
                stand.workers.add_copier(worker, 0, Watched::new(copier, arena, side));
            }
        }
        let kinds = places.into_iter().flat_map(|place| [(place, true), (place, false)]);
        let regions =
            kinds.map(|(place, is_direct)| stand.region(arena, place, is_direct)).collect();
        let bufs = arena.lot(side, Place::Host, 0, POOL_BUFS as u64 * BUF_BYTES);
        Self {
            ports: [pick(random, &[6, 16, 48]), 4].map(|depth| Some(stand.port(depth))),
            regions,
            segmented: Vec::new(),
            pool: Pool::new(
                stand.memory(arena, Place::Host, 0, &[bufs.start, bufs.range().end]),
                BUF_BYTES as _,
            )
            .unwrap(),
            trigger: Trigger::new(),
            seats: vec![Seat::default(); stand.pollers.len()],
            frozen_until_ns: 0,
            life: Life::Running,
            had_outage: false,
            linkless_since_ns: None,
            stand,
        }
    }

    /// Makes a region of many segments for each place, which one of several NICs may refuse. Edges
    /// lie where the first lots will, and some lie close together.
    pub fn add_segmented(&mut self, arena: &Arc<Arena>, random: &mut Rng) {
        for place in Vec::from_iter(self.regions.iter().step_by(2).map(Region::place)) {
            let mut edges = vec![0];
            for _ in 0..120 {
                let longest = pick(random, &[8, 100, 1000, 10_000]);
                edges.push(edges[edges.len() - 1] + random.u64(1..=longest));
            }
            edges.push(ARENA_BYTES as u64);
            let nics = match self.stand.nics.len() {
                count @ 2.. if random.bool() => !(1 << random.usize(..count)),
                _ => u64::MAX,
            };
            self.segmented.push(Region::new(self.stand.memory(arena, place, nics, &edges)));
        }
    }

    pub fn memory(&self, id: Id) -> &Memory {
        let mut all = self.regions.iter().chain(&self.segmented).map(Region::memory);
        all.find(|memory| memory.id == id).expect("no region is dropped")
    }

    pub fn is_awake(&self, now_ns: u64) -> bool {
        self.life == Life::Running && now_ns >= self.frozen_until_ns
    }

    /// One turn of the polling loop. A sleep lasts until what would end a real one.
    pub fn step(&mut self, index: usize, now_ns: u64) -> usize {
        let (seat, poller) = (&mut self.seats[index], &mut self.stand.pollers[index]);
        let mut epoll = [PollFd::new(&self.stand.workers.wakers[index].epoll, PollFlags::IN)];
        let mut is_woken = || poll(&mut epoll, Some(&Timespec::default())) == Ok(1);
        let is_asleep =
            seat.asleep_until_ns.is_some_and(|until_ns| now_ns < until_ns && !is_woken());
        if now_ns < seat.stalled_until_ns || is_asleep {
            return 0;
        }
        if seat.asleep_until_ns.take().is_some() {
            poller.sleep(Some(Duration::ZERO));
        }
        // A rest begins with one more pass.
        let busy_passes = &self.stand.workers.wakers[index].counters.busy_passes;
        let before = busy_passes.get();
        if poller.timed_pass() == 0
            && let Rest::Sleep(nap) = poller.begin_rest(|| false)
        {
            seat.asleep_until_ns = Some(nap.map_or(u64::MAX, |nap| now_ns + nanoseconds(nap)));
        }
        let work = (busy_passes.get() - before) as usize;
        self.watch_links(now_ns);
        work
    }

    fn watch_links(&mut self, now_ns: u64) {
        if let Some(since_ns) = self.linkless_since_ns {
            self.had_outage |= now_ns >= since_ns + nanoseconds(self.stand.workers.settings.grace);
        }
        let is_linkless = self.stand.state.counters.rails_up.get() == 0;
        self.linkless_since_ns = is_linkless.then(|| self.linkless_since_ns.unwrap_or(now_ns));
    }

    /// Takes a halting engine's shutdown further, and says whether that was its end.
    pub fn halt(&mut self) -> bool {
        let Stand { pollers, workers, .. } = &mut self.stand;
        if pollers.iter_mut().filter_map(|poller| (!poller.worker.halt()).then_some(())).count() > 0
        {
            return false;
        }
        pollers.drain(..).for_each(|poller| poller.worker.conclude(Fault::Shutdown));
        workers.stopped.set(Fault::Shutdown).unwrap();
        workers.discard();
        self.life = Life::Stopped;
        true
    }
}
