//! `bench kv`: a KV cache, as pages picked at random from a pool of twice its size on each side.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use spinlane::{Completion, Drive, Plan, Read, Region, Remote, Transport, Write};

use super::{MAX_RUNS, floor};
use crate::args::Op;
use crate::cache::{Deal, Expected, Load, Pattern};
use crate::failure::{Outcome, within};
use crate::report::{Report, gb_per_s, median, progress};
use crate::side::Side;

#[derive(Serialize, Deserialize)]
pub struct Kv {
    pub load: Load,
    pub op: Op,
    pub runs: u64,
}

impl Kv {
    pub fn check(&self) -> Outcome<()> {
        self.load.check()?;
        within("--runs", self.runs, 1, MAX_RUNS)
    }

    /// The seeds of the transfers that build their plan while timed, then of those that do so
    /// before. The first of each warms up.
    fn rounds(&self) -> [Range<u64>; 2] {
        let each = 1 + self.runs;
        [0..each, each..2 * each]
    }

    fn deal(&self, seed: u64) -> Deal {
        Deal::new(seed, 2 * self.load.pages(), self.load.pages())
    }

    /// This side's pool, and what it must come to hold if it is the destination.
    fn pool(&self, side: &Side, is_destination: bool) -> Outcome<(Region, Option<Expected>)> {
        let pattern = if is_destination { Pattern::DESTINATION } else { Pattern::SOURCE };
        let pool = pattern.region(&side.engine, side.memories[0], 2 * self.load.bytes())?;
        let expected = || Expected::new(self.load.page_bytes, 2 * self.load.pages());
        Ok((pool, is_destination.then(expected)))
    }

    /// Checks the destination after a round, while the other side waits.
    fn verify(
        &self,
        side: &mut Side,
        (pool, expected): &mut (Region, Option<Expected>),
        seeds: Range<u64>,
    ) -> Outcome<()> {
        let Some(expected) = expected else { return side.hear() };
        seeds.for_each(|seed| expected.apply(&self.deal(seed)));
        side.expect(expected.matches(pool)?);
        side.tell(())
    }

    pub fn lead(&self, side: &mut Side) -> Outcome<Report> {
        let (page_bytes, bytes) = (self.load.page_bytes, self.load.bytes());
        let bar = progress(self.rounds()[1].end + 1);
        let mut held = self.pool(side, self.op == Op::Read)?;
        let pool = held.0.clone();
        let spins = side.drive == Drive::Thread && has_core_to_spare(side);
        let (mut path, mut medians, mut bytes_per_nic) = (None, Vec::new(), BTreeMap::new());
        for (seeds, is_prebuilt) in self.rounds().into_iter().zip([false, true]) {
            let mut seconds = Vec::new();
            side.borrow(|side, remote| {
                for seed in seeds.clone() {
                    let deal = self.deal(seed);
                    let prebuilt = is_prebuilt.then(|| deal.plan(page_bytes));
                    let start = Instant::now();
                    let plan = prebuilt.unwrap_or_else(|| deal.plan(page_bytes))?;
                    path = self.transfer(side, (&pool, remote), &plan, spins)?.path;
                    seconds.push(start.elapsed().as_secs_f64());
                    bar.inc(1);
                }
                Ok(())
            })?;
            medians.push(median(seconds.split_off(1)));
            self.verify(side, &mut held, seeds)?;
        }
        for nic in side.engine.metrics().nics {
            *bytes_per_nic.entry(nic.name).or_insert(0) += nic.bytes;
        }
        let report = side
            .report("kv", path)
            .with("op", self.op)
            .with("page", page_bytes)
            .with("bytes", bytes)
            .with("runs", self.runs)
            .figure("ms", medians[0] * 1e3)
            .figure("gb_per_s", gb_per_s(bytes, medians[0]))
            .figure("prebuilt_gb_per_s", gb_per_s(bytes, medians[1]))
            .figure("floor_gb_per_s", None)
            .with("bytes_per_nic", bytes_per_nic);
        let (report, floor) = self.conclude_with_floor(side, report, pool)?;
        Ok(report.figure("floor_gb_per_s", floor.map(|seconds| gb_per_s(bytes, seconds))))
    }

    fn transfer(
        &self,
        side: &mut Side,
        (pool, remote): (&Region, &Remote),
        plan: &Plan,
        spins: bool,
    ) -> Outcome<Completion> {
        let token = match self.op {
            Op::Write => side.port.submit(Write::plan(pool, remote, plan))?,
            Op::Read => side.port.submit(Read::plan(remote, pool, plan))?,
        };
        if !spins {
            return side.finish(token);
        }
        // The engine's deadline ends a transfer that makes no progress.
        loop {
            match side.port.poll(token)? {
                Some(done) => return Ok(done.into_result()?),
                None => std::hint::spin_loop(),
            }
        }
    }

    /// Also returns the floor's seconds. What a CPU does for it follows the end of the engines, so
    /// that no spinning poller slows it.
    fn conclude_with_floor(
        &self,
        side: &mut Side,
        report: Report,
        pool: Region,
    ) -> Outcome<(Report, Option<f64>)> {
        let bytes = self.load.bytes();
        match (side.peer.transport(), side.memories.map(|memory| memory.is_gpu())) {
            (Transport::Shm, [true, true]) => {
                let seconds = floor::device_copy(&pool, bytes, self.runs)?;
                Ok((side.conclude(report)?, Some(seconds)))
            }
            (Transport::Shm, [false, false]) => {
                let other = side.memories[1].region(&side.engine, pool.len())?;
                let report = side.conclude(report)?;
                side.pin()?;
                let sides = if self.op == Op::Write { [pool, other] } else { [other, pool] };
                let deals = self.rounds()[0].clone().map(|seed| self.deal(seed));
                Ok((report, Some(floor::memcpy_pages(&sides, self.load.page_bytes, deals))))
            }
            (Transport::Tcp, _) => {
                let socket = floor::connect(side)?;
                let report = side.conclude(report)?;
                side.pin()?;
                Ok((
                    report,
                    socket.map(|socket| floor::send(socket, bytes, self.runs)).transpose()?,
                ))
            }
            _ => Ok((side.conclude(report)?, None)),
        }
    }

    pub fn follow(&self, side: &mut Side) -> Outcome<Report> {
        let mut held = self.pool(side, self.op == Op::Write)?;
        for seeds in self.rounds() {
            side.lend(&held.0, |_| Ok(()))?;
            self.verify(side, &mut held, seeds)?;
        }
        let is_tcp = side.peer.transport() == Transport::Tcp;
        let socket = if is_tcp { floor::accept(side)? } else { None };
        let report = side.agree()?;
        if let Some(socket) = socket {
            side.pin()?;
            floor::receive(socket, self.load.bytes(), self.runs)?;
        }
        Ok(report)
    }
}

/// Whether the caller can spin on its token and take nothing from either process's pollers.
fn has_core_to_spare(side: &Side) -> bool {
    let pollers = side.engine.metrics().nics.len().max(1);
    std::thread::available_parallelism().is_ok_and(|cores| cores.get() >= 2 * pollers + 2)
}
