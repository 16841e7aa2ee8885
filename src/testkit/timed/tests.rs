//! With `--nocapture` these print the modelled figures of docs/performance.md.

use super::rc::connect;
use super::{Figures, Load};
use crate::config::VerbsSettings;
use crate::sys::verbs::fake::FakeSpec;
use crate::sys::verbs::fake::lines::Timing;
use crate::transport::Direction::Write;

fn nic(line_gbps: f64, round_trip_us: u64) -> FakeSpec {
    let messages_per_second = Timing::default().messages_per_second * (line_gbps / 400.0).max(1.0);
    let timing = Timing { line_gbps, messages_per_second, round_trip_ns: 1000 * round_trip_us };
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
fn scattered_writes_fill_the_line() {
    for round_trip_us in [5, 10] {
        let (share, _) = run(&[nic(400.0, round_trip_us)], request(Load::pages(Write, 4096, 1)));
        assert!((0.9..0.98).contains(&share));
    }
}

#[test]
fn a_long_request_fills_two_rails() {
    let (share, figures) =
        run(&[nic(400.0, 10), nic(400.0, 10)], request(Load::pages(Write, 4096, 1)));
    assert!(share > 0.9 && figures.shares.iter().all(|&share| share > 0.45));
}
