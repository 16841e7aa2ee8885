//! The job of `doctor`: pages go to the follower and come back, by one path and no other.

use serde::{Deserialize, Serialize};
use spinlane::{Engine, Fault, Path, Plan, Read, Region, Remote, Rights, Write};

use crate::cache::{Deal, Expected, Memory, Pattern};
use crate::failure::{Failure, Outcome};
use crate::report::Report;
use crate::side::Side;

const PAGE_BYTES: u64 = 4096;

/// So few that they fit the usual limit on locked memory.
const PAGES: usize = 128;

const POOL_BYTES: u64 = PAGE_BYTES * PAGES as u64;

#[derive(Serialize, Deserialize)]
pub struct Probe {
    /// The name of the path.
    pub path: String,
}

fn deal() -> Deal {
    Deal::new(0, PAGES, PAGES / 2)
}

fn holds(region: &Region, deal: &Deal) -> Outcome<bool> {
    let mut expected = Expected::new(PAGE_BYTES, PAGES);
    expected.apply(deal);
    expected.matches(region)
}

impl Probe {
    /// The report has the key `refusal` if the engine does not offer the path.
    pub fn lead(&self, side: &mut Side) -> Outcome<Report> {
        let [source, back] = [Pattern::SOURCE, Pattern::DESTINATION]
            .map(|pattern| pattern.region(&side.engine, side.memories[0], POOL_BYTES));
        let (source, back) = (source?, back?);
        let path = side.borrow(|side, remote| self.there_and_back(side, &source, remote, &back))?;
        side.tell(path.is_some())?;
        let mut report = side.report("probe", path);
        if path.is_some() {
            let Deal { source, .. } = deal();
            side.expect(holds(&back, &Deal { destination: source.clone(), source })?);
        } else {
            report = report.with("refusal", source.nic_refusal().unwrap_or_default());
        }
        side.conclude(report)
    }

    fn there_and_back(
        &self,
        side: &mut Side,
        source: &Region,
        remote: &Remote,
        back: &Region,
    ) -> Outcome<Option<Path>> {
        let deal = deal();
        let there = deal.plan(PAGE_BYTES)?;
        let home = Plan::pages(PAGE_BYTES, &deal.destination, &deal.source)?;
        let others = || Path::ALL.iter().copied().filter(|path| path.name() != self.path);
        let write = others().fold(Write::plan(source, remote, &there), Write::forbid);
        let token = side.port.submit(write)?;
        let done = side.wait(token)?;
        if done.result == Err(Fault::PathForbidden) {
            return Ok(None);
        }
        done.result?;
        Ok(side.perform(others().fold(Read::plan(remote, back, &home), Read::forbid))?.path)
    }

    pub fn follow(&self, side: &mut Side) -> Outcome<Report> {
        let pool = Pattern::DESTINATION.region(&side.engine, side.memories[0], POOL_BYTES)?;
        side.lend(&pool, |_| Ok(()))?;
        if side.hear()? {
            side.expect(holds(&pool, &deal())?);
        }
        side.agree()
    }
}

/// Moves pages within one engine, and says whether they arrived.
pub fn locally(engine: &Engine, memory: Memory) -> Outcome<bool> {
    let source = Pattern::SOURCE.region(engine, memory, POOL_BYTES)?;
    let destination = Pattern::DESTINATION.region(engine, memory, POOL_BYTES)?;
    let (myself, mut port, plan) = (engine.myself()?, engine.port(1)?, deal().plan(PAGE_BYTES)?);
    let grant = myself.grant(&destination, Rights::WRITE)?;
    let remote = myself.import(grant.descriptor())?;
    let token = port.submit(Write::plan(&source, &remote, &plan).forbid(Path::Packed))?;
    let done = port.wait(token, std::time::Duration::from_secs(60))?;
    done.ok_or_else(|| Failure::new("the transfer did not end"))?.result?;
    holds(&destination, &deal())
}
