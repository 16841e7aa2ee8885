//! The seeded simulation: two engines' workers, ports and links, on one thread and in virtual time.
//!
//! A run has random operations and faults, then a calm in which everything must end and new work
//! must succeed, and then the connection's end, after which everything must have been given back.

mod audit;
mod faults;
mod model;
mod plane;
mod scenario;
mod side;
#[cfg(test)]
mod tests;
mod workload;

use std::collections::BTreeMap;
use std::fmt;
use std::panic::catch_unwind;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use model::{Kind, Model, Outcome};
use plane::{Event, Plane, nic_name};
use scenario::{MS, Scenario, one_in, pick};
use side::{Life, POOL_BUFS, Side};

use super::arena::{Arena, Toucher};
use super::stand::{Design, Stand};
use crate::config::Transport;
use crate::error::Fault;
use crate::shared::Terms;
use crate::shared::defects::{Defect, REACHED, SIMULATING};
use crate::sys::os::clock::VIRTUAL_NS;
use crate::sys::verbs::fake::{FakeFabric, Live};
use crate::transport;

/// Time passes at least this fast, and doubles its pace while nothing happens.
const BRISK_PACE_NS: u64 = 1000;

/// What takes more turns than this, with no fault to wait for, hangs.
const MAX_TURNS: usize = 20_000;

/// How often each thing happened.
pub type Tally = BTreeMap<&'static str, u64>;

/// Runs one seed. With `is_traced` it prints what happens.
///
/// # Errors
///
/// The guarantee that was broken.
pub fn simulate(seed: u64, is_traced: bool) -> Result<Tally, String> {
    simulate_with(seed, is_traced, None)
}

fn simulate_with(seed: u64, is_traced: bool, defect: Option<Defect>) -> Result<Tally, String> {
    SIMULATING.set(Some(defect));
    let outcome = catch_unwind(|| World::new(seed, is_traced).run());
    SIMULATING.set(None);
    VIRTUAL_NS.set(None);
    let marks = REACHED.take();
    let mut tally = outcome.map_err(|panic| match panic.downcast::<String>() {
        Ok(text) => *text,
        Err(panic) => panic.downcast_ref::<&str>().copied().unwrap_or_default().to_owned(),
    })?;
    marks.into_iter().for_each(|mark| *tally.entry(mark).or_default() += 1);
    Ok(tally)
}

struct World {
    scenario: Scenario,
    random: Rng,
    now_ns: u64,
    pace_ns: u64,
    model: Model,
    sides: [Side; 2],
    plane: Plane,
    fabric: FakeFabric,
    /// By side and NIC: when a port that passes nothing comes back.
    healing_at_ns: [[Option<u64>; 3]; 2],
    arena: Arc<Arena>,
    /// No more faults come, and operations are plain.
    is_calm: bool,
    /// The connection or an engine has been told to end.
    is_ending: bool,
    is_traced: bool,
    tally: Tally,
}

impl World {
    fn new(seed: u64, is_traced: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let scenario = Scenario::new(&mut random);
        let (fabric, arena) = (FakeFabric::new(random.u64(..)), Arena::new());
        let watcher = Arc::clone(&arena);
        fabric.on_dma(move |dma| watcher.touch(Toucher::Nic, dma.range, dma.is_write));
        let (spec, settings) =
            (scenario.nic(&mut random), [0, 1].map(|_| scenario.settings(&mut random)));
        let sides = [0, 1].map(|side| {
            let open = |nic| {
                fabric.plug(nic_name(side, nic), spec.clone());
                let device = fabric.device(nic_name(side, nic)).unwrap();
                transport::open(device, 1, &settings[side].verbs).unwrap()
            };
            let stand = Stand::new(Design {
                side,
                settings: settings[side].clone(),
                peer_terms: Terms::of(&settings[1 - side]),
                transport: scenario.transport,
                nics: (0..scenario.nics).map(open).collect(),
                pollers: scenario.pollers[side],
                home: random.usize(..scenario.pollers[side]),
                idle: scenario.idle,
            });
            let mut made = Side::new(stand, side, (&scenario, &arena), &mut random);
            // One seed in four has segments: at both ends, or at one.
            if [3, 11, [1, 9][side]].contains(&(seed % 16)) {
                made.add_segmented(&arena, &mut random);
            }
            made
        });
        let mut world = Self {
            scenario,
            random,
            now_ns: 1000 * MS,
            pace_ns: BRISK_PACE_NS,
            model: Model::default(),
            sides,
            plane: Plane::default(),
            fabric,
            healing_at_ns: Default::default(),
            arena,
            is_calm: false,
            is_ending: false,
            is_traced,
            tally: Tally::new(),
        };
        world.trace(format_args!("{:?}", world.scenario));
        VIRTUAL_NS.set(Some(world.now_ns));
        (0..2).for_each(|side| world.add_counter(side));
        if world.scenario.transport == Transport::Shm {
            world.join_by_shm();
        }
        world
    }

    fn trace(&self, what: fmt::Arguments<'_>) {
        if self.is_traced {
            eprintln!("{:>12} {what}", self.now_ns);
        }
    }

    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// Lets everything run once, and time pass, at most until `limit_ns`.
    fn turn(&mut self, limit_ns: u64) {
        let (first, mut work) = (self.random.usize(..2), 0);
        for side in [first, 1 - first] {
            if self.now_ns >= self.sides[side].frozen_until_ns {
                self.sides[side].stand.nics.iter().for_each(|nic| nic.tend());
            }
            if self.sides[side].life == Life::Halting && self.sides[side].halt() {
                self.observe(side);
                self.end_grants(side);
                self.post(1 - side, Event::Lost(Fault::PeerClosed));
            }
            if !self.sides[side].is_awake(self.now_ns) {
                continue;
            }
            work += self.control(side);
            for worker in 0..self.sides[side].seats.len() {
                if one_in(&mut self.random, 8) {
                    continue;
                }
                let done = self.sides[side].step(worker, self.now_ns);
                if done > 0 {
                    self.observe(side);
                }
                work += done;
            }
        }
        self.pace_ns = if work > 0 { BRISK_PACE_NS } else { (2 * self.pace_ns).min(2 * MS) };
        let step_ns = self.random.u64(1..2 * self.pace_ns).min(limit_ns - self.now_ns);
        self.now_ns += step_ns;
        VIRTUAL_NS.set(Some(self.now_ns));
        self.heal(self.now_ns);
        self.fabric.advance(Duration::from_nanos(step_ns));
        if self.arena.check_touches() {
            self.pace_ns = BRISK_PACE_NS;
        }
    }

    fn pass_time(&mut self, time_ns: u64) {
        let until_ns = self.now_ns + time_ns;
        while self.now_ns < until_ns {
            self.turn(until_ns);
        }
    }

    fn until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        self.trace(format_args!("waiting for {what}"));
        for _ in 0..MAX_TURNS {
            if is_done(self) {
                return;
            }
            self.turn(u64::MAX);
        }
        let pending =
            self.model.ops.iter().enumerate().filter(|(_, op)| op.outcome == Outcome::Pending);
        panic!("it hangs waiting for {what}, with {:?}", pending.collect::<Vec<_>>());
    }

    fn run(mut self) -> Tally {
        self.until("the first links", |world| world.is_connected());
        self.storm();
        self.calm_down();
        self.settle();
        if !self.is_ending {
            if self.scenario.has_short_deadline && self.scenario.nics > 0 {
                self.drop_long_packets();
            }
            self.work_again();
        }
        self.wind_up();
        self.give_back()
    }

    /// Operations and faults, mostly so close together that they meet.
    fn storm(&mut self) {
        for _ in 0..self.scenario.actions {
            let side = self.random.usize(..2);
            if self.scenario.has_faults && one_in(&mut self.random, 7) {
                self.disrupt(side);
            } else if !self.sides[side].is_awake(self.now_ns) {
            } else if self.scenario.may_end_early && !self.is_ending && one_in(&mut self.random, 24)
            {
                self.end_early(side);
            } else {
                self.act(side);
            }
            let longest_ns = match self.random.u8(..64) {
                0 => 40 * MS,
                1..6 => 3 * MS,
                _ => pick(&mut self.random, &[0, 4_000, 15_000, 40_000]),
            };
            let gap_ns = self.random.u64(..=longest_ns);
            self.pace_ns = BRISK_PACE_NS;
            self.pass_time(gap_ns);
        }
        self.is_calm = true;
    }

    /// Opens every gate, and receives until all but the waits have ended.
    fn settle(&mut self) {
        self.sides.iter().for_each(|side| side.trigger.bump());
        self.until("the operations to end", |world| {
            world.keep_receiving();
            world.model.ops.iter().all(|op| op.outcome != Outcome::Pending || op.is_a_wait())
        });
    }

    fn keep_receiving(&mut self) {
        for side in (0..2).filter(|_| !self.is_ending).collect::<Vec<_>>() {
            let mut pending = self.model.ops.iter().filter(|op| op.outcome == Outcome::Pending);
            if !pending.any(|op| op.side == side && matches!(op.kind, Kind::Receive(..))) {
                self.receive(side, self.model.needed_bytes[side].max(200));
            }
        }
    }

    fn cancel_waits(&mut self) {
        (0..self.model.ops.len()).for_each(|tag| self.cancel(tag));
        self.until("the cancels", |world| world.is_idle());
    }

    fn is_idle(&self) -> bool {
        self.model.ops.iter().all(|op| op.outcome != Outcome::Pending)
    }

    /// Once the links are back, transfers succeed, and a last message shows that nothing was lost.
    fn work_again(&mut self) {
        self.cancel_waits();
        // A slow GPU may still be serving transfers that have been given up.
        self.until("the GPUs to finish", |world| {
            let mut pollers = world.sides.iter().flat_map(|side| &side.stand.pollers);
            world.arena.running_kernels() == 0 && !pollers.any(|it| it.worker.has_gpu_work())
        });
        // A fault that no end had noticed may still spoil an attempt.
        for attempt in 0.. {
            assert!(attempt < 3, "nothing works although the faults have ended");
            self.until("the links to return", |world| world.is_connected());
            let first = self.model.ops.len();
            (0..2).for_each(|side| self.request(side));
            self.settle();
            (0..2).for_each(|side| self.send(side));
            self.settle();
            if self.model.ops[first..].iter().all(|op| op.has_succeeded() || op.is_a_wait()) {
                break;
            }
        }
        self.until("the last messages", |world| {
            world.keep_receiving();
            let has_arrived = |side: usize| {
                let last = world.model.messages[side].last().expect("it has just sent one");
                last.taken_by.is_some()
            };
            (0..2).all(has_arrived)
        });
        // An earlier receive may still wait for its kernel.
        self.cancel_waits();
        (0..2).for_each(|side| self.check_nothing_is_lost(side));
    }

    /// Ends the waits and the grants, and then the connection.
    fn wind_up(&mut self) {
        self.until("the shutdown", |world| world.sides.iter().all(|s| s.life != Life::Halting));
        self.cancel_waits();
        for grant in 0..self.model.grants.len() {
            if !self.model.grants[grant].is_quiet {
                let side = self.model.grants[grant].side;
                self.until("room in a port", |world| world.port(side).room() > 0);
                self.revoke(grant);
            }
        }
        self.until("the revocations", |world| world.is_idle());
        assert!(self.model.grants.iter().all(|grant| grant.is_quiet));
        let side = self.random.usize(..2);
        self.lose_peer(side, Fault::PeerClosed);
        self.until("the peers to go", |world| {
            let is_over = |side: usize| {
                world.plane.sides[side].is_peer_gone || world.sides[side].life == Life::Stopped
            };
            (0..2).all(is_over)
        });
    }

    fn end_grants(&mut self, side: usize) {
        for grant in 0..self.model.grants.len() {
            if self.model.grants[grant].side == side {
                self.end_grant(grant);
            }
        }
    }

    fn give_back(mut self) -> Tally {
        (0..2).for_each(|side| self.check_history(side));
        if self.sides.iter().all(|side| side.life == Life::Running) {
            self.plane = Plane::default();
            self.until("every queue pair to go", |world| world.fabric.live().queue_pairs == 0);
            assert_eq!(self.arena.leased_stages(), 0, "staging slots were not given back");
        }
        for side in &self.sides {
            assert!(side.ports.iter().flatten().all(|port| port.in_flight() == 0));
            assert_eq!(side.pool.available(), POOL_BUFS);
            *self.tally.entry("shut-out").or_default() += side.stand.state.counters.shut_outs.get();
        }
        self.tally.extend(self.fabric.srd_tally());
        self.tally.insert("virtual us", self.now_ns / 1000 - 1_000_000);
        let states = self.sides.each_ref().map(|side| Arc::downgrade(&side.stand.state));
        drop((self.model, self.sides, self.plane));
        self.arena.check_canaries();
        assert_eq!(self.fabric.take_violations(), []);
        assert_eq!(self.fabric.live(), Live::default());
        assert!(states.iter().all(|state| state.strong_count() == 0), "a peer was leaked");
        self.tally
    }
}
