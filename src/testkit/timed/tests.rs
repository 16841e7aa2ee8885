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

/// Writes of one page with a signal, as a layer's share of a request, under so many grants.
fn signalled(grants: usize) -> Load {
    let one = Load::pages(Write, 16 << 10, 1);
    let (transfer_bytes, transfers, in_flight) = (one.page_bytes, 2048, 128);
    Load { transfer_bytes, transfers, in_flight, grants, is_signalled: true, ..one }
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
    println!("{share:.3} of {lines:?} Gb/s over {round_trip_ns} ns: {figures:.2?}, {load:?}");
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
fn one_queue_pair_holds_reads_to_its_depth() {
    let settings = VerbsSettings { read_qps: Some(1), ..VerbsSettings::default() };
    let load = Load { transfers: 1, ..Load::pages(Read, 4096, 1) };
    let rate = connect(&[nic(400.0, 10)], settings).run(load).rate;
    println!("one QP: {rate:.2} GB/s");
    assert!((0.97..1.0).contains(&(rate / (16.0 * 4096.0 / 10_000.0))));
}

#[test]
fn small_signalled_writes_fill_the_line_for_the_price_of_their_posts() {
    for (round_trip_us, grants, in_flight) in
        [(5, 128, 128), (10, 128, 128), (10, 1, 128), (10, 128, 64), (10, 128, 96), (10, 128, 512)]
    {
        let load = Load { in_flight, transfer_ns: 0, ..signalled(grants) };
        assert!(run(&[nic(400.0, round_trip_us)], load).0 > 0.9);
    }
}

/// A transfer takes the poller longer than 16 KiB take the line, and less long than 32 KiB.
#[test]
fn with_all_costs_the_poller_bounds_signalled_writes_below_32_kib() {
    for round_trip_us in [5, 10] {
        let (nics, small) = ([nic(400.0, round_trip_us)], signalled(128));
        assert!((0.6..0.9).contains(&run(&nics, small).0));
        let load = Load { page_bytes: 32 << 10, transfer_bytes: 32 << 10, ..small };
        assert!(run(&nics, load).0 > 0.9);
    }
}

#[test]
fn packing_loses_from_the_default_size_on() {
    let default_bytes = VerbsSettings::default().pack_below_bytes as u64;
    for page_bytes in [128, 256, 512, 1024] {
        let [writes, reads] = [Write, Read].map(|direction| {
            let load = Load::pages(direction, page_bytes, 1);
            let load = Load { transfer_bytes: 8192 * page_bytes, transfers: 1, ..load };
            [1 << 20, 0].map(|pack_below_bytes| {
                let settings = VerbsSettings { pack_below_bytes, ..VerbsSettings::default() };
                connect(&[nic(400.0, 10)], settings).run(load).rate
            })
        });
        println!("{page_bytes} B, packed and posted: writes {writes:.2?}, reads {reads:.2?}");
        let packing_wins = [writes, reads].iter().any(|[packed, posted]| packed > posted);
        assert_eq!(packing_wins, page_bytes < default_bytes);
    }
}

#[test]
fn equal_rails_all_fill() {
    for rails in [2, 4] {
        let nics = vec![nic(400.0, 10); rails];
        let (share, figures) = run(&nics, Load::pages(Write, 64 << 10, 4 * rails as u64));
        assert!(share > 0.9 && figures.shares.iter().all(|it| it * rails as f64 > 0.95));
    }
}

/// A GPU of a p5 instance has four EFAs of 100 Gb/s.
#[test]
fn the_four_efas_of_a_gpu_all_fill() {
    for direction in [Write, Read] {
        let load =
            Load { transfer_bytes: 320 << 20, ..request(Load::pages(direction, 32 << 10, 4)) };
        let (share, figures) = run(&vec![FakeSpec::efa(); 4], load);
        assert!(share > 0.9 && figures.shares.iter().all(|&it| it > 0.23));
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
