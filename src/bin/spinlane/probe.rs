//! The job of `doctor`: pages go to the follower and come back, by one path and no other.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use spinlane::{Engine, Fault, Operation, Path, Plan, Read, Region, Remote, Rights, Write};

use crate::cache::{Deal, Expected, Load, Memory, Pattern};
use crate::failure::{Failure, Outcome};
use crate::report::{Report, gb_per_s};
use crate::side::Side;

/// So little that it fits the usual limit on locked memory.
const SMALL: Load = Load { page_bytes: 4096, total_bytes: 256 << 10 };

/// So many transfers are timed together, which hides the wait for the last.
const TIMED_TRANSFERS: u64 = 8;

#[derive(Serialize, Deserialize)]
pub struct Probe {
    /// The name of the path.
    pub path: String,
    /// What to move, if its speed is wanted.
    pub timed: Option<Load>,
}

/// In GB/s, if it was measured.
type Speed = Option<f64>;

/// Half of the pages of a pool.
fn deal(load: Load) -> Deal {
    Deal::new(0, 2 * load.pages(), load.pages())
}

fn holds(region: &Region, load: Load, deal: &Deal) -> Outcome<bool> {
    let mut expected = Expected::new(load.page_bytes, 2 * load.pages());
    expected.apply(deal);
    expected.matches(region)
}

impl Probe {
    pub fn load(&self) -> Load {
        self.timed.unwrap_or(SMALL)
    }

    /// The report has the key `refusal` if the engine does not offer the path.
    pub fn lead(&self, side: &mut Side) -> Outcome<Report> {
        let [source, back] = [Pattern::SOURCE, Pattern::DESTINATION]
            .map(|pattern| pattern.region(&side.engine, side.memories[0], 2 * self.load().bytes()));
        let (source, back) = (source?, back?);
        let moved =
            side.borrow(|side, remote| self.there_and_back(side, &source, remote, &back))?;
        side.tell(moved.is_some())?;
        let mut report = side.report("probe", moved.and_then(|(path, _)| path));
        if let Some((_, [write, read])) = moved {
            report = report.figure("write_gb_per_s", write).figure("read_gb_per_s", read);
            let Deal { source, .. } = deal(self.load());
            side.expect(holds(&back, self.load(), &Deal { destination: source.clone(), source })?);
        } else {
            report = report.with("refusal", source.nic_refusal().unwrap_or_default());
        }
        side.conclude(report)
    }

    /// Returns the path, and the speeds of writes and reads.
    fn there_and_back(
        &self,
        side: &mut Side,
        source: &Region,
        remote: &Remote,
        back: &Region,
    ) -> Outcome<Option<(Option<Path>, [Speed; 2])>> {
        let deal = deal(self.load());
        let there = deal.plan(self.load().page_bytes)?;
        let home = Plan::pages(self.load().page_bytes, &deal.destination, &deal.source)?;
        let others = || Path::ALL.iter().copied().filter(|path| path.name() != self.path);
        let write = || others().fold(Write::plan(source, remote, &there), Write::forbid);
        let token = side.port.submit(write())?;
        let done = side.wait(token)?;
        if done.result == Err(Fault::PathForbidden) {
            return Ok(None);
        }
        done.result?;
        let read = || others().fold(Read::plan(remote, back, &home), Read::forbid);
        let path = side.perform(read())?.path;
        Ok(Some((path, [self.time(side, write)?, self.time(side, read)?])))
    }

    fn time<T: Operation>(&self, side: &mut Side, transfer: impl Fn() -> T) -> Outcome<Speed> {
        let Some(load) = self.timed else { return Ok(None) };
        let start = Instant::now();
        for _ in 0..TIMED_TRANSFERS {
            let _token = side.port.submit(transfer())?;
        }
        (0..TIMED_TRANSFERS).try_for_each(|_| side.finish_any().map(drop))?;
        Ok(Some(gb_per_s(TIMED_TRANSFERS * load.bytes(), start.elapsed().as_secs_f64())))
    }

    pub fn follow(&self, side: &mut Side) -> Outcome<Report> {
        let pool =
            Pattern::DESTINATION.region(&side.engine, side.memories[0], 2 * self.load().bytes())?;
        side.lend(&pool, |_| Ok(()))?;
        if side.hear()? {
            side.expect(holds(&pool, self.load(), &deal(self.load()))?);
        }
        side.agree()
    }
}

/// Moves pages within one engine, and says whether they arrived.
pub fn locally(engine: &Engine, memory: Memory) -> Outcome<bool> {
    let source = Pattern::SOURCE.region(engine, memory, 2 * SMALL.bytes())?;
    let destination = Pattern::DESTINATION.region(engine, memory, 2 * SMALL.bytes())?;
    let (myself, mut port, plan) =
        (engine.myself()?, engine.port(1)?, deal(SMALL).plan(SMALL.page_bytes)?);
    let grant = myself.grant(&destination, Rights::WRITE)?;
    let remote = myself.import(grant.descriptor())?;
    let token = port.submit(Write::plan(&source, &remote, &plan).forbid(Path::Packed))?;
    let done = port.wait(token, std::time::Duration::from_secs(60))?;
    done.ok_or_else(|| Failure::new("the transfer did not end"))?.result?;
    holds(&destination, SMALL, &deal(SMALL))
}
