use std::time::{Duration, Instant};

use super::scenario::Scenario;
use super::{Defect, Tally, simulate, simulate_with};
use crate::config::Transport;

/// So many seeds run however long they take. Each of the [`EVENTS`] happens among them.
const FEWEST_SEEDS: u64 = 400;

const TIME: Duration = Duration::from_secs(20);

const EVENTS: [&str; 30] = [
    "answer ahead of a read",
    "fences in one slot",
    "table of keys",
    "short part",
    "staged gather",
    "staged scatter",
    "no staging",
    "long packets lost",
    "failover",
    "shut-out",
    "detach",
    "replay",
    "restart",
    "park",
    "new primary",
    "peer lost",
    "shutdown",
    "rdma",
    "gpudirect",
    "packed",
    "mapped",
    "cuda-ipc",
    "message",
    "reduction",
    "abandoned",
    "cancelled",
    "timed_out",
    "revoked",
    "link_down",
    "gpu",
];

fn number_in(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a whole number")))
}

fn pass(seed: u64, is_traced: bool) -> Tally {
    simulate(seed, is_traced)
        .unwrap_or_else(|why| panic!("{why}\nreplay it with SPINLANE_TEST_SEED={seed}"))
}

#[test]
fn every_seed_keeps_the_guarantees() {
    if let Some(seed) = number_in("SPINLANE_TEST_SEED") {
        return println!("{:?}", pass(seed, true));
    }
    let (count, start) = (number_in("SPINLANE_TEST_SEEDS"), Instant::now());
    let is_due = |&seed: &u64| match count {
        Some(count) => seed < count,
        None => seed < FEWEST_SEEDS || start.elapsed() < TIME,
    };
    let mut all = Tally::new();
    for seed in (0..).take_while(is_due) {
        for (what, times) in pass(seed, false).into_iter().chain([("seeds", 1)]) {
            *all.entry(what).or_default() += times;
        }
    }
    println!("{all:?}");
    for event in EVENTS.into_iter().filter(|_| all.get("seeds") >= Some(&FEWEST_SEEDS)) {
        assert!(all.get(event) > Some(&0), "no seed reached `{event}`");
    }
}

/// Few seeds have both a GPU and shared memory, so these are picked out.
#[test]
fn gpus_on_one_host_keep_the_guarantees() {
    let is_wanted = |&seed: &u64| {
        let scenario = Scenario::new(&mut fastrand::Rng::with_seed(seed));
        scenario.transport == Transport::Shm && scenario.gpu_polls.is_some()
    };
    let count = number_in("SPINLANE_TEST_SEEDS").map_or(80, |count| count as usize / 5);
    let seeds = (FEWEST_SEEDS..).filter(is_wanted).take(count);
    let all: Tally = seeds.flat_map(|seed| pass(seed, false)).collect();
    for event in ["exported payload", "pull from host", "import", "import refused", "layers"] {
        assert!(count < 80 || all.contains_key(event), "no seed reached `{event}`");
    }
}

fn srd_seeds(first: u64) -> impl Iterator<Item = u64> {
    (first..).filter(|&seed| Scenario::new(&mut fastrand::Rng::with_seed(seed)).is_srd)
}

#[test]
fn srd_keeps_the_guarantees() {
    let count = number_in("SPINLANE_TEST_SEEDS").unwrap_or(100) as usize;
    let mut all = Tally::new();
    for (what, times) in srd_seeds(FEWEST_SEEDS).take(count).flat_map(|seed| pass(seed, false)) {
        *all.entry(what).or_default() += times;
    }
    println!("{all:?}");
    let of_the_nic = [
        "completion out of order",
        "repeated delivery",
        "landing after a time-out",
        "receiver not ready",
        "no such QP",
    ];
    for event in of_the_nic.into_iter().chain(["rendezvous", "packed", "failover", "shut-out"]) {
        assert!(count < 100 || all.get(event) > Some(&0), "no seed reached `{event}`");
    }
}

#[test]
fn a_defect_is_noticed_on_srd() {
    let defects =
        [(Defect::OrderedFence, 15), (Defect::HastyCancel, 632), (Defect::HastyRevocation, 350)];
    defects.into_iter().for_each(|(defect, first)| notice(defect, srd_seeds(first)));
}

fn notice(defect: Defect, seeds: impl Iterator<Item = u64>) {
    let fails = |seed| Some((seed, simulate_with(seed, false, Some(defect)).err()?));
    let found = seeds.take(10_000).find_map(fails);
    let (seed, why) = found.unwrap_or_else(|| panic!("{defect:?} goes unnoticed"));
    println!("{defect:?} fails seed {seed}: {why:.100}");
    pass(seed, false);
}

#[test]
fn a_seed_replays_exactly() {
    (0..20).for_each(|seed| assert_eq!(pass(seed, false), pass(seed, false)));
}

/// SRD sends a packet again and again, for as long as its frozen peer has no receive.
#[test]
fn a_long_run_of_resends_ends_with_the_freeze() {
    assert!(pass(63_056, false).get("receiver not ready") > Some(&10_000));
}

#[test]
fn a_defect_in_the_worker_is_noticed() {
    // The search starts at a seed that is known to work, so that it is usually short.
    let defects = [
        (Defect::HastyRevocation, 50),
        (Defect::NoQuiesce, 667),
        (Defect::EarlyResend, 1734),
        (Defect::NoFence, 141),
        (Defect::HastySuccess, 26),
        (Defect::NoRecall, 219),
        (Defect::EndlessFailover, 0),
        (Defect::NoReplay, 46),
    ];
    defects.into_iter().for_each(|(defect, first)| notice(defect, first..));
}
