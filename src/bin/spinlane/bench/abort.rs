//! `bench abort`: the leader receives requests, revokes each in mid-transfer and reuses its pages.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use spinlane::{
    Completion, Descriptor, Fault, Grant, LocalCopy, Pages, Region, Revoke, Rights, Token, Write,
};

use super::MAX_RUNS;
use crate::cache::{CHUNK_BYTES, Deal, Expected, Load, Pattern, in_chunks, scramble};
use crate::failure::{Outcome, within};
use crate::report::{Report, Times, median, progress};
use crate::side::{Side, read_note};

const CANARY: u8 = 0xa5;

/// Requests that run to their end. The first warms up.
const WHOLE_REQUESTS: u64 = 4;

/// How often the leader looks whether a transfer has come far enough.
const LOOK_INTERVAL: Duration = Duration::from_micros(20);

#[derive(Serialize, Deserialize)]
pub struct Abort {
    pub load: Load,
    pub iters: u64,
}

/// How the sender's token ended.
#[derive(Serialize, Deserialize)]
struct End {
    seconds: f64,
    path: Option<String>,
    was_interrupted: bool,
}

impl Abort {
    pub fn check(&self) -> Outcome<()> {
        self.load.check()?;
        within("--iters", self.iters, 1, MAX_RUNS)
    }

    fn deal(&self) -> Deal {
        Deal::new(0, self.load.pages(), self.load.pages())
    }

    pub fn lead(&self, side: &mut Side) -> Outcome<Report> {
        let (page_bytes, pages, deal) = (self.load.page_bytes, self.load.pages(), self.deal());
        let bar = progress(WHOLE_REQUESTS + self.iters);
        let cache =
            Pattern::DESTINATION.region(&side.engine, side.memories[0], self.load.bytes())?;
        let (mut seconds, mut path) = (Vec::new(), None);
        for _ in 0..WHOLE_REQUESTS {
            let (grant, ending) = request(side, &cache)?;
            let end: End = read_note(side.finish(ending)?)?;
            side.perform(Revoke::new(&grant)).map(drop)?;
            seconds.push(end.seconds);
            path = end.path;
            bar.inc(1);
        }
        let mut expected = Expected::new(page_bytes, pages);
        expected.apply(&deal);
        side.expect(expected.matches(&cache)?);

        let canary = side.memories[0].region(&side.engine, page_bytes)?;
        in_chunks(page_bytes, |offset, chunk| {
            chunk.fill(CANARY);
            Ok(canary.write(offset, chunk)?)
        })?;
        // A late byte would land just past the watched page, so the canary starts there.
        let cover_from = |first: usize| {
            let order = [&deal.destination[first..], &deal.destination[..first]].concat();
            Pages::new(page_bytes).strides(0, page_bytes).plan(&order, &order)
        };
        LocalCopy::plan(&canary, &cache, &cover_from(0)?).run()?;
        let (mut times, mut interrupted, mut late_bytes) = (Times::new(), 0, 0);
        for number in 0..self.iters {
            let watched = (scramble(number) % pages.div_ceil(2) as u64) as usize;
            let cover = cover_from(watched)?;
            let (grant, ending) = request(side, &cache)?;
            let offset = u64::from(deal.destination[watched]) * page_bytes;
            let ended = wait_for_bytes(side, ending, &cache, offset..offset + page_bytes.min(8))?;
            let start = Instant::now();
            side.perform(Revoke::new(&grant)).map(drop)?;
            times.record(start.elapsed());
            LocalCopy::plan(&canary, &cache, &cover).run()?;
            let end: End = read_note(ended.map_or_else(|| side.finish(ending), Ok)?)?;
            interrupted += u64::from(end.was_interrupted);
            late_bytes += count_wrong(&cache)?;
            bar.inc(1);
        }
        side.expect(late_bytes == 0);
        let report = side
            .report("abort", None)
            .with("path", path)
            .with("page", page_bytes)
            .with("bytes", self.load.bytes())
            .with("revocations", self.iters)
            .with("interrupted", interrupted)
            .figure("revoke_p50_us", times.quantile_us(0.5))
            .figure("revoke_p99_us", times.quantile_us(0.99))
            .figure("revoke_max_us", times.quantile_us(1.0))
            .figure("request_ms", median(seconds.split_off(1)) * 1e3)
            .with("late_bytes", late_bytes);
        side.conclude(report)
    }

    pub fn follow(&self, side: &mut Side) -> Outcome<Report> {
        let cache = Pattern::SOURCE.region(&side.engine, side.memories[0], self.load.bytes())?;
        let plan = self.deal().plan(self.load.page_bytes)?;
        for _ in 0..WHOLE_REQUESTS + self.iters {
            let descriptor: Descriptor = side.hear()?;
            let remote = side.peer.import(&descriptor)?;
            let start = Instant::now();
            let token = side.port.submit(Write::plan(&cache, &remote, &plan))?;
            let done = side.wait(token)?;
            let seconds = start.elapsed().as_secs_f64();
            let was_interrupted = matches!(done.result, Err(Fault::Revoked | Fault::ShutOut));
            let path = if was_interrupted { None } else { done.into_result()?.path };
            side.tell(End { seconds, path: path.map(|path| path.to_string()), was_interrupted })?;
        }
        side.agree()
    }
}

/// Asks for a transfer under a new grant. The token is that of the sender's [`End`].
fn request(side: &mut Side, cache: &Region) -> Outcome<(Grant, Token)> {
    let grant = side.peer.grant(cache, Rights::WRITE)?;
    side.tell(grant.descriptor())?;
    Ok((grant, side.expect_note()?))
}

/// Waits until these few bytes no longer hold the canary, or else returns the sender's [`End`].
fn wait_for_bytes(
    side: &mut Side,
    ending: Token,
    cache: &Region,
    watched: std::ops::Range<u64>,
) -> Outcome<Option<Completion>> {
    let bytes = &mut [CANARY; 8][..(watched.end - watched.start) as usize];
    while bytes.iter().all(|&byte| byte == CANARY) {
        if let Some(ended) = side.port.wait(ending, LOOK_INTERVAL)? {
            return Ok(Some(ended.into_result()?));
        }
        cache.read(watched.start, bytes)?;
    }
    Ok(None)
}

fn count_wrong(cache: &Region) -> Outcome<u64> {
    let (whole, mut wrong) = (vec![CANARY; CHUNK_BYTES as usize], 0);
    in_chunks(cache.len(), |offset, chunk| {
        cache.read(offset, chunk)?;
        if !whole.starts_with(chunk) {
            wrong += chunk.iter().filter(|&&byte| byte != CANARY).count() as u64;
        }
        Ok(())
    })?;
    Ok(wrong)
}
