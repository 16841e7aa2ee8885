//! `bench handoff`: from a caller to a spinning poller on another core, and back, in one process.
//!
//! A host may move virtual CPUs at any time, so the engine and its floors take turns in short
//! rounds. Each round has its own engine, since a floor needs the poller's core.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use spinlane::config::parse_cores;
use spinlane::topology::pin_current_thread;
use spinlane::{
    Builder, Completion, Drive, Idle, Operation, Path, Plan, Port, Rights, Token, Transport, Write,
};

use crate::args::Options;
use crate::cache::{Deal, Expected, Memory, Pattern};
use crate::failure::{Failure, Outcome, within};
use crate::report::{Report, median, progress};
use crate::setup::{Setup, core_apart_from, refuse_addresses};

const ROUNDS: u64 = 9;
const MAX_ITERS: u64 = 100_000_000;
const DEPTH: usize = 256;
const PATIENCE: Duration = Duration::from_secs(60);

/// The long plan has this many pages, so small that it needs little memory.
const MANY_PAGES: usize = 1_000_000;
const PAGE_BYTES: u64 = 8;

pub fn run(iters: u64, options: &Options) -> Outcome<Report> {
    refuse_addresses("bench handoff", options)?;
    within("--iters", iters, 1, MAX_ITERS)?;
    let setup = Setup::new(options)?;
    if setup.drive()? == Drive::Inline {
        return Err(Failure::usage("an inline engine hands nothing off; use --drive thread"));
    }
    let [poller, caller] = cores(&setup, options)?;
    let builder = setup.set("core", poller).set("listen", "none").builder()?;
    let builder = builder.idle(Idle::Spin).transport(Transport::Shm);
    pin_current_thread(caller)?;
    let (bar, count) = (progress(ROUNDS + 1), iters.div_ceil(ROUNDS));
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let floor = cache_line_ns(poller, count)?;
        let [submit, round_trip] = empty_writes_ns(builder.clone(), count)?;
        rounds.push([submit, round_trip, floor, channel_send_ns(poller, count)?]);
        bar.inc(1);
    }
    let ([one_page, many_pages], path, is_verified) = plans_ns(builder, count.min(1000))?;
    let report = Report::default()
        .with("command", "handoff")
        .with("transport", Transport::Local)
        .with("path", path.map(Path::name))
        .with("drive", Drive::Thread)
        .with("poller_core", poller)
        .with("caller_core", caller);
    let keys = ["submit_ns", "round_trip_ns", "floor_ns", "channel_send_ns"];
    let report = keys.into_iter().enumerate().fold(report, |report, (index, key)| {
        report.figure(key, median(rounds.iter().map(|round| round[index]).collect()))
    });
    Ok(report
        .figure("submit_1_page_ns", one_page)
        .figure("submit_1m_pages_ns", many_pages)
        .with("verified", is_verified))
}

/// The poller's core and the caller's: `--core` and `--peer-core`, or two that are apart.
fn cores(setup: &Setup, options: &Options) -> Outcome<[usize; 2]> {
    let named = setup.named_cores()?;
    let caller = options.peer_core.first().map(|list| parse_cores(list)).transpose()?;
    let caller = caller.map(|cores| cores[0]).or(named.get(1).copied());
    let poller = named.first().copied().unwrap_or_else(|| core_apart_from(caller.as_slice()));
    match caller.unwrap_or_else(|| core_apart_from(&[poller])) {
        caller if caller != poller => Ok([poller, caller]),
        _ => Err(Failure::usage(
            "bench handoff needs two different cores; name them with --core and --peer-core, \
             or widen the allowed set",
        )),
    }
}

/// Times single calls, each with the cost of the clock next to it.
#[derive(Default)]
struct Stopwatch {
    calls_ns: Vec<u32>,
    clock_ns: Vec<u32>,
}

impl Stopwatch {
    #[inline(always)]
    fn time<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let (before, start) = (Instant::now(), Instant::now());
        let result = call();
        self.calls_ns.push(start.elapsed().as_nanos() as u32);
        self.clock_ns.push((start - before).as_nanos() as u32);
        result
    }

    /// The mean of the middle half, which resolves less than the clock's step and drops interrupts.
    fn typical_ns(self) -> f64 {
        let [call, clock] = [self.calls_ns, self.clock_ns].map(|mut all| {
            all.sort_unstable();
            let middle = &all[all.len() / 4..all.len() - all.len() / 4];
            middle.iter().copied().map(f64::from).sum::<f64>() / middle.len() as f64
        });
        (call - clock).max(0.0)
    }
}

/// The mean time of a lap, in the median of stretches that are too short for most interruptions.
fn lap_ns(count: u64, mut lap: impl FnMut() -> Outcome<()>) -> Outcome<f64> {
    const STRETCH: u64 = 32;
    let stretch = |_| {
        let start = Instant::now();
        (0..STRETCH).try_for_each(|_| lap())?;
        Ok(start.elapsed().as_nanos() as f64 / STRETCH as f64)
    };
    Ok(median((0..count.div_ceil(STRETCH)).map(stretch).collect::<Outcome<_>>()?))
}

#[inline(always)]
fn wait(port: &mut Port, token: Token) -> Outcome<Completion> {
    port.wait(token, PATIENCE)?.ok_or_else(|| Failure::new("the poller gave no answer"))
}

#[inline(always)]
fn perform(port: &mut Port, operation: impl Operation) -> Outcome<Completion> {
    let token = port.submit(operation)?;
    Ok(wait(port, token)?.into_result()?)
}

/// The time of a submit, and of a round trip.
fn empty_writes_ns(builder: Builder, count: u64) -> Outcome<[f64; 2]> {
    let engine = builder.start()?;
    let (myself, region) = (engine.myself()?, Memory::Engine.region(&engine, PAGE_BYTES)?);
    let grant = myself.grant(&region, Rights::WRITE)?;
    let (remote, mut port) = (myself.import(grant.descriptor())?, engine.port(DEPTH)?);
    let write = || Write::new(region.slice(..0), &remote);
    let mut submits = Stopwatch::default();
    for _ in 0..count {
        let token = submits.time(|| port.submit(write()))?;
        wait(&mut port, token)?.result?;
    }
    Ok([submits.typical_ns(), lap_ns(count, || perform(&mut port, write()).map(drop))?])
}

/// The time to submit a plan of one page and one of many, their path, and whether the bytes arrive.
fn plans_ns(builder: Builder, count: u64) -> Outcome<([f64; 2], Option<Path>, bool)> {
    let (engine, len) = (builder.start()?, MANY_PAGES as u64 * PAGE_BYTES);
    let source = Pattern::SOURCE.region(&engine, Memory::Engine, len)?;
    let destination = Pattern::DESTINATION.region(&engine, Memory::Engine, len)?;
    let myself = engine.myself()?;
    let grant = myself.grant(&destination, Rights::WRITE)?;
    let (remote, mut port) = (myself.import(grant.descriptor())?, engine.port(DEPTH)?);
    let deal = Deal::new(0, MANY_PAGES, MANY_PAGES);
    let one = || Plan::pages(PAGE_BYTES, &deal.source[..1], &deal.destination[..1]);
    let plans = [one()?, deal.plan(PAGE_BYTES)?, one()?];
    let mut submits = <[Stopwatch; 3]>::default();
    for _ in 0..count {
        // The long plan leaves the caches cold, so a third warms them before each of the two.
        for which in [2, 2, 2, 0, 2, 2, 2, 1] {
            let write = Write::plan(&source, &remote, &plans[which]);
            let token = submits[which].time(|| port.submit(write))?;
            port.cancel(token)?;
            // A wait might sleep, and cool them again.
            while port.poll(token)?.is_none() {}
        }
    }
    let path = perform(&mut port, Write::plan(&source, &remote, &plans[1]))?.path;
    let mut expected = Expected::new(PAGE_BYTES, MANY_PAGES);
    expected.apply(&deal);
    let [one_page, many_pages, _] = submits.map(Stopwatch::typical_ns);
    Ok(([one_page, many_pages], path, expected.matches(&destination)?))
}

/// Runs `there` on a thread pinned to `core`, and `here` on this one.
fn beside<T>(core: usize, there: impl FnOnce() + Send, here: impl FnOnce() -> T) -> Outcome<T> {
    std::thread::scope(|scope| {
        let (report, pinned) = crossbeam_channel::bounded(1);
        scope.spawn(move || {
            let outcome = pin_current_thread(core);
            if report.send(outcome.clone()).is_ok() && outcome.is_ok() {
                there();
            }
        });
        pinned.recv().map_err(Failure::new)??;
        Ok(here())
    })
}

/// One word goes back and forth: the caller makes it odd, and the other core even.
fn cache_line_ns(core: usize, count: u64) -> Outcome<f64> {
    const OVER: u64 = u64::MAX;
    // Relaxed throughout: the word publishes nothing but itself.
    let word = CachePadded::new(AtomicU64::new(0));
    let answer = || loop {
        match word.load(Ordering::Relaxed) {
            OVER => return,
            odd if odd % 2 == 1 => word.store(odd + 1, Ordering::Relaxed),
            _ => {}
        }
    };
    beside(core, answer, || {
        let mut even = 0;
        let time = lap_ns(count, || {
            word.store(even + 1, Ordering::Relaxed);
            even += 2;
            while word.load(Ordering::Relaxed) != even {}
            Ok(())
        });
        word.store(OVER, Ordering::Relaxed);
        time
    })?
}

/// One word into an empty bounded channel, whose receiver spins on it.
fn channel_send_ns(core: usize, count: u64) -> Outcome<f64> {
    let (sender, receiver) = crossbeam_channel::bounded(DEPTH);
    // Relaxed throughout: it only paces the sender.
    let received = CachePadded::new(AtomicU64::new(0));
    let receive = || {
        while received.load(Ordering::Relaxed) < count {
            if let Ok(number) = receiver.try_recv() {
                received.store(number, Ordering::Relaxed);
            }
        }
    };
    beside(core, receive, || {
        let mut sends = Stopwatch::default();
        for number in 1..=count {
            sends.time(|| sender.try_send(number)).expect("the last word has been received");
            while received.load(Ordering::Relaxed) != number {}
        }
        sends.typical_ns()
    })
}
