//! `spinlane demo`: a cache goes to the follower in shuffled pages, and must hash the same there.

use std::io::Write as _;
use std::path::Path;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use spinlane::{LocalCopy, Plan, Region, Write};

use crate::args::{self, Options};
use crate::cache::{Deal, Load, MAX_PAGES, MAX_TOTAL_BYTES, Memory, Pattern, in_chunks};
use crate::failure::{Failure, Outcome, cannot, within};
use crate::files::{Input, check_output, write_output};
use crate::job::Job;
use crate::report::{Report, gb_per_s, progress};
use crate::side::Side;

/// The follower puts this much of the cache back in order at a time, or one page if that is more.
const GATHER_BYTES: u64 = 1 << 20;

const MAX_PAGE_BYTES: u64 = 1 << 30;

/// The first transfer also maps the peer's memory. The second, to other places, is timed and kept.
const SEEDS: [u64; 2] = [0, 1];

/// The total may be 0, and need not be a whole number of pages.
#[derive(Serialize, Deserialize)]
pub struct Demo(Load);

pub fn run(demo: &args::Demo, options: &Options) -> Outcome<Report> {
    if options.listen.is_some() && demo.input.is_some() {
        return Err(Failure::usage(
            "the listener receives; give --input to the side that connects",
        ));
    }
    if options.connect.is_some() && demo.output.is_some() {
        return Err(Failure::usage("the connecting side sends; give --output to the listener"));
    }
    demo.output.as_deref().map(check_output).transpose()?;
    let input = demo.input.as_deref().map(Input::open).transpose()?;
    let total_bytes = input.as_ref().map_or(demo.load.total_bytes, |input| input.len);
    let job = Job::Demo(Demo(Load { total_bytes, ..demo.load }));
    crate::run::run(options, &job, input, demo.output.as_deref())
}

impl Demo {
    pub fn check(&self) -> Outcome<()> {
        let Load { page_bytes, total_bytes } = self.0;
        within("the cache, in bytes,", total_bytes, 0, MAX_TOTAL_BYTES)?;
        let least = total_bytes.div_ceil(MAX_PAGES).max(1);
        within("--page, for this cache,", page_bytes, least, MAX_PAGE_BYTES)
    }

    fn pages(&self) -> usize {
        self.0.total_bytes.div_ceil(self.0.page_bytes) as usize
    }

    /// The last page is padded with zeros.
    fn cache(&self, side: &Side) -> Outcome<Region> {
        side.memories[0].region(&side.engine, self.pages() as u64 * self.0.page_bytes)
    }

    pub fn lead(&self, side: &mut Side, mut input: Option<Input>) -> Outcome<Report> {
        let Load { page_bytes, total_bytes } = self.0;
        let bar = progress(4);
        let (cache, mut hash) = (self.cache(side)?, Sha256::new());
        in_chunks(total_bytes, |offset, chunk| {
            match &mut input {
                Some(input) => input.bytes.read_exact(chunk).map_err(cannot("read the input"))?,
                None => Pattern::SOURCE.write(offset, chunk),
            }
            hash.update(&*chunk);
            Ok(cache.write(offset, chunk)?)
        })?;
        let sha256 = format!("{:x}", hash.finalize());
        side.tell(&sha256)?;
        let (path, seconds) = side.borrow(|side, remote| {
            SEEDS.into_iter().try_fold((None, 0.0), |_, seed| {
                bar.inc(1);
                let deal = Deal::new(seed, self.pages(), self.pages());
                let start = Instant::now();
                let done = side.perform(Write::plan(&cache, remote, &deal.plan(page_bytes)?))?;
                Ok((done.path, start.elapsed().as_secs_f64()))
            })
        })?;
        bar.inc(1);
        let report = side
            .report("demo", path)
            .with("path", path.map_or("none", spinlane::Path::name))
            .with("bytes", total_bytes)
            .with("page", page_bytes)
            .with("pages", self.pages())
            .with("sha256", sha256)
            .figure("ms", seconds * 1e3)
            .figure("gb_per_s", gb_per_s(total_bytes, seconds));
        side.conclude(report)
    }

    pub fn follow(&self, side: &mut Side, output: Option<&Path>) -> Outcome<Report> {
        let cache = self.cache(side)?;
        let sent: String = side.hear()?;
        side.lend(&cache, |_| Ok(()))?;
        let mut hash = Sha256::new();
        self.in_order(side, &cache, |bytes| {
            hash.update(bytes);
            Ok(())
        })?;
        let is_right = format!("{:x}", hash.finalize()) == sent;
        side.expect(is_right);
        if let Some(path) = output.filter(|_| is_right) {
            let failed = cannot(format!("write {}", path.display()));
            write_output(path, |file| {
                self.in_order(side, &cache, |bytes| file.write_all(bytes).map_err(&failed))
            })?;
        }
        side.agree()
    }

    /// Visits the bytes of the follower's cache in the order that they had at the leader.
    fn in_order(
        &self,
        side: &Side,
        cache: &Region,
        mut visit: impl FnMut(&[u8]) -> Outcome<()>,
    ) -> Outcome<()> {
        let Load { page_bytes, total_bytes: mut left } = self.0;
        let deal = Deal::new(SEEDS[1], self.pages(), self.pages());
        let mut places = vec![0; self.pages()];
        for (&page, &place) in deal.source.iter().zip(&deal.destination) {
            places[page as usize] = place;
        }
        let slots: Vec<u32> = (0..(GATHER_BYTES / page_bytes).max(1) as u32).collect();
        let gathered = Memory::Caller.region(&side.engine, slots.len() as u64 * page_bytes)?;
        for places in places.chunks(slots.len()) {
            LocalCopy::plan(
                cache,
                &gathered,
                &Plan::pages(page_bytes, places, &slots[..places.len()])?,
            )
            .run()?;
            let len = left.min(gathered.len());
            in_chunks(len, |offset, chunk| {
                gathered.read(offset, chunk)?;
                visit(chunk)
            })?;
            left -= len;
        }
        Ok(())
    }
}
