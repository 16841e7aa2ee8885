//! With `--nocapture` these print the modelled figures of docs/performance.md.

use fastrand::Rng;

use super::rc::connect;
use super::{Figures, Load};
use crate::config::VerbsSettings;
use crate::sys::verbs::fake::FakeSpec;
use crate::sys::verbs::fake::lines::Timing;
use crate::transport::Direction::{Read, Write};

fn nic(line_gbps: f64, round_trip_us: u64) -> FakeSpec {
    let timing = Timing { line_gbps, round_trip_ns: 1000 * round_trip_us, ..Timing::default() };
    FakeSpec { timing, ..FakeSpec::default() }
}

/// One request of 64 MiB.
fn request(load: Load) -> Load {
    Load { transfer_bytes: 64 << 20, transfers: 1, ..load }
}

/// The share of the NICs' lines that a load reaches with the default settings.
fn run(nics: &[FakeSpec], load: Load) -> (f64, Figures) {
    let figures = connect(nics, VerbsSettings::default()).run(load);
    let lines = Vec::from_iter(nics.iter().map(|nic| nic.timing.line_gbps));
    let share = 8.0 * figures.rate / lines.iter().sum::<f64>();
    let round_trip_ns = nics[0].timing.round_trip_ns;
    println!("{lines:?} Gb/s, {round_trip_ns} ns: {share:.3} of the line, {figures:.2?}, {load:?}");
    (share, figures)
}

#[test]
fn scattered_pages_fill_the_line() {
    for (gbps, round_trip_us) in [(100.0, 10), (400.0, 5), (400.0, 10)] {
        for direction in [Write, Read] {
            let load = request(Load::pages(direction, 4096, 1));
            assert!((0.9..0.98).contains(&run(&[nic(gbps, round_trip_us)], load).0));
        }
    }
}

#[test]
fn equal_rails_all_fill() {
    for rails in [2, 8] {
        let nics = vec![nic(400.0, 10); rails];
        let (share, figures) = run(&nics, Load::pages(Write, 64 << 10, 4 * rails as u64));
        assert!(share > 0.9 && figures.shares.iter().all(|it| it * rails as f64 > 0.95));
    }
}

#[test]
fn a_short_transfer_takes_every_rail() {
    let mut timed = connect(&vec![nic(400.0, 10); 4], VerbsSettings::default());
    let long = Load::pages(Write, 64 << 10, 4);
    timed.run(long);
    let figures = timed.run(Load { transfer_bytes: 1 << 20, ..long });
    assert!(figures.shares.iter().all(|&share| share > 0.18), "{figures:?}");
}

/// As in a guest with more pollers than cores, where a stripe of any rail but the primary waits
/// for two of them in turn.
#[test]
fn rails_whose_pollers_lose_their_cores_get_a_third_each() {
    for (seed, gbps, slice_ms) in [(0, 0.25, 8), (1, 0.5, 12), (2, 0.5, 16), (3, 2.0, 12)] {
        let mut timed = connect(&[nic(gbps, 200), nic(gbps, 200)], VerbsSettings::default());
        (timed.time_slice_ns, timed.random) = (slice_ms * 1_000_000, Rng::with_seed(seed));
        let figures = timed.run(Load::pages(Write, 64 << 10, 1));
        println!("{gbps} Gb/s, slices of {slice_ms} ms: {figures:.3?}");
        assert!(figures.shares.iter().all(|&share| share > 1.0 / 3.0));
    }
}

#[test]
fn unequal_rails_come_close_to_their_sum() {
    let (share, _) = run(&[nic(400.0, 10), nic(100.0, 10)], Load::pages(Write, 64 << 10, 16));
    assert!(share > 0.85);
    let load = Load { transfer_bytes: 4 << 20, ..Load::pages(Write, 4096, 1) };
    assert!(run(&[nic(0.016, 200), nic(0.004, 200)], load).0 > 0.85);
}
