//! The cases on fake NICs of many shapes, and the faults that only those can inject.

use std::cell::Cell;
use std::sync::Mutex;
use std::time::Duration;

use super::*;
use crate::sys::verbs::LinkLayer;
use crate::sys::verbs::fake::{Dma, FakeFabric, FakeSpec, Live};

pub const NAMES: [&str; 2] = ["fake0", "fake1"];

/// Two fake NICs on one fabric.
pub struct Fakes {
    pub fabric: FakeFabric,
    nics: [Arc<VerbsNic>; 2],
    ticks: Cell<u32>,
}

impl Fakes {
    pub fn on(fabric: FakeFabric, ends: [(FakeSpec, VerbsSettings); 2]) -> Self {
        let nics = [0, 1].map(|end| {
            fabric.plug(NAMES[end], ends[end].0.clone());
            fabric.open(NAMES[end], &ends[end].1).unwrap()
        });
        Self { fabric, nics, ticks: Cell::new(0) }
    }

    pub fn plain(seed: u64) -> Self {
        Self::on(FakeFabric::new(seed), [0, 1].map(|_| (FakeSpec::default(), cramped())))
    }

    /// Two ends that differ in every limit and setting.
    fn varied(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(!seed);
        let link_layer = [LinkLayer::Ethernet, LinkLayer::InfiniBand][random.usize(0..2)];
        let has_roce_v2 = random.bool();
        let mut pick = |choices: &[u32]| choices[random.usize(..choices.len())];
        let ends = [0, 1].map(|_| {
            let mut spec = FakeSpec {
                link_layer,
                has_roce_v2,
                mtu_bytes: pick(&[256, 1024, 4096]),
                max_message_bytes: pick(&[4096, 1 << 18, 1 << 30]),
                inline_bytes: pick(&[0, 32, 512]),
                has_relaxed_ordering: pick(&[0, 1, 1]) == 1,
                ..FakeSpec::default()
            };
            spec.limits.max_queue_depth = pick(&[8, 50, 1 << 15, 1 << 15]);
            spec.limits.max_completion_depth = pick(&[100, 1 << 20, 1 << 20]);
            (spec.limits.max_reads_in, spec.limits.max_reads_out) =
                (pick(&[1, 16]), pick(&[2, 16]));
            let settings = VerbsSettings {
                send_depth: pick(&[4, 33, 512]),
                receive_depth: pick(&[1, 2, 5, 32]),
                bulk_slots: pick(&[1, 2, 3, 4, 9]),
                bulk_slot_bytes: pick(&[2048, 5000, 16384]) as usize,
                read_qps: Some(pick(&[1, 2, 5]) as usize),
                ack_timeout: 4,
                ..VerbsSettings::default()
            };
            (spec, settings)
        });
        Self::on(FakeFabric::new(seed), ends)
    }

    /// Checks that nothing was violated, and that nothing outlives the NICs.
    pub fn finish(self) {
        drop(self.nics);
        assert_eq!(self.fabric.take_violations(), []);
        assert_eq!(self.fabric.live(), Live::default());
    }
}

impl Network for Fakes {
    fn nic(&self, end: usize) -> &Arc<VerbsNic> {
        &self.nics[end]
    }

    fn tick(&self) {
        self.ticks.set(self.ticks.get() + 1);
        assert!(self.ticks.get() < 200_000, "stuck: {:?}", self.fabric.take_violations());
        self.fabric.advance(Duration::from_micros(if self.ticks.get() < 50_000 { 1 } else { 999 }));
    }
}

/// Runs `test` for each seed: 100 of them, or `SPINLANE_TEST_SEEDS`.
fn for_each_seed(test: impl Fn(&Fakes, Rig)) {
    let seeds = std::env::var("SPINLANE_TEST_SEEDS").map_or(100, |count| count.parse().unwrap());
    for seed in 0..seeds {
        // A failed test shows its output, whose last line is then the seed.
        println!("seed {seed}");
        let fakes = Fakes::varied(seed);
        test(&fakes, Rig::new(&fakes, seed));
        fakes.finish();
    }
}

macro_rules! on_fakes {
    ($($case:ident),+) => {$(
        #[test]
        fn $case() {
            for_each_seed(|_, rig| cases::$case(rig));
        }
    )+};
}
cases::for_each_case!(on_fakes);

/// From now on, records every access to memory.
fn record(fabric: &FakeFabric) -> Arc<Mutex<Vec<Dma>>> {
    let log = Arc::<Mutex<Vec<_>>>::default();
    let writer = log.clone();
    fabric.on_dma(move |dma| writer.lock().unwrap().push(dma));
    log
}

#[test]
fn any_fault_ends_in_one_cause_and_then_quiet() {
    for_each_seed(|fakes, mut rig| {
        let (local, remote) = (rig.area(0, 64 << 10), rig.area(1, 64 << 10));
        let pages = rig.shuffled_pages(64);
        let batch = Batch::Pages(grid(1024), &pages);
        let (kind, fault_at) = (rig.random.u8(0..5), rig.random.u32(0..30));
        let mut pass = 0;
        let fault = loop {
            match kind {
                _ if pass != fault_at => {}
                0 => fakes.fabric.cut(NAMES[1]),
                1 => fakes.fabric.lose_packets(NAMES[0]),
                2 => fakes.fabric.refuse_post_after(NAMES[0], rig.random.u32(0..20)),
                3 => fakes.fabric.break_pair(NAMES[0]),
                _ => fakes.fabric.break_completions(NAMES[0]),
            }
            pass += 1;
            let direction = [Direction::Read, Direction::Write][rig.random.usize(0..2)];
            post(&mut rig.links[0], direction, batch, &local, &remote);
            fakes.tick();
            if let Err(fault) = rig.links[0].flush().and(rig.links[0].poll()) {
                break fault;
            }
        };
        match kind {
            0 | 1 => assert!(matches!(fault, Fault::Verbs { status: 12, .. }), "{fault}"),
            2 => assert!(matches!(fault, Fault::Os { .. }), "{fault}"),
            _ => assert_eq!(fault, Fault::LinkDown),
        }
        NAMES.into_iter().for_each(|name| fakes.fabric.heal(name));
        rig.quieten(0);
        assert_eq!(rig.links[0].poll(), Err(fault));

        let (log, ours) = (record(&fakes.fabric), local.memory.span().ptr as u64);
        while fakes.fabric.step() {}
        assert!(
            log.lock().unwrap().iter().all(|dma| !(ours..ours + 65536).contains(&dma.range.start))
        );
        drop(rig);
        cases::pages_land_before_the_slot_behind_them(Rig::new(fakes, 0));
    });
}

#[test]
fn a_fatal_event_fails_its_link_and_no_other() {
    let fakes = Fakes::plain(0);
    let mut first = Rig::new(&fakes, 0);
    fakes.fabric.break_completions(NAMES[0]);
    let mut second = Rig::new(&fakes, 0);
    assert_eq!(fakes.nic(0).events(), [NicEvent::LinkFatal]);
    assert_eq!(first.links[0].poll(), Err(Fault::LinkDown));
    second.signal();

    fakes.fabric.kill(NAMES[0]);
    assert!(second.links[0].poll().is_ok());
    assert_eq!(fakes.nic(0).events(), [NicEvent::DeviceFatal]);
    assert!(!second.links[0].arm());
    assert_eq!(second.links[0].poll(), Err(Fault::LinkDown));
    // A device that refuses every command cannot be shown to be quiet.
    second.links[0].shut();
    assert!(!second.links[0].is_quiet());
    drop((first, second));
    fakes.finish();
}

#[test]
fn a_nic_that_flushes_no_late_send_is_drained_all_the_same() {
    let spec = FakeSpec { flushes_late_sends: false, ..FakeSpec::default() };
    for seed in 0..20 {
        let fakes = Fakes::on(FakeFabric::new(seed), [0, 1].map(|_| (spec.clone(), cramped())));
        let mut rig = Rig::new(&fakes, seed);
        let (source, target) = (rig.area(0, 512), rig.area(1, 512));
        rig.post(Direction::Write, whole(512), &source, &target);
        rig.links[0].flush().unwrap();
        rig.quieten(0);
        rig.quieten(1);
        let log = record(&fakes.fabric);
        while fakes.fabric.step() {}
        assert_eq!(*log.lock().unwrap(), []);
        drop((rig, source, target));
        fakes.finish();
    }
}

#[test]
fn a_port_that_flaps_is_reported_and_its_moved_gid_found() {
    let fakes = Fakes::plain(0);
    let set = crate::sys::os::event::Epoll::new().unwrap();
    set.add(fakes.nic(0).event_fd(), 0, false).unwrap();
    fakes.fabric.cut(NAMES[0]);
    let mut wake_ups = 0;
    set.wait(Some(Duration::ZERO), |_| wake_ups += 1);
    assert_eq!((wake_ups, fakes.nic(0).events()), (1, vec![NicEvent::PortDown]));
    assert!(!fakes.nic(0).is_active() && Endpoint::new(fakes.nic(0)).is_err());
    fakes.fabric.heal(NAMES[0]);
    assert_eq!(fakes.nic(0).events(), [NicEvent::PortUp, NicEvent::AddressChanged]);
    Rig::new(&fakes, 0).signal();
    fakes.finish();
}

#[test]
fn a_seed_replays() {
    let run = |seed| {
        let fakes = Fakes::varied(seed);
        let log = record(&fakes.fabric);
        cases::ranges_of_any_length_move_both_ways(Rig::new(&fakes, 1));
        let shape = |dma: &Dma| (dma.range.end - dma.range.start, dma.is_write);
        (fakes.fabric.now(), log.lock().unwrap().iter().map(shape).collect::<Vec<_>>())
    };
    assert!(run(7) == run(7) && run(7) != run(8));
}

#[test]
fn an_instant_fabric_carries_slots_and_copies_no_page() {
    let ends = [0, 1].map(|_| (FakeSpec::default(), VerbsSettings::default()));
    let fakes = Fakes::on(FakeFabric::instant(), ends);
    let mut rig = Rig::new(&fakes, 0);
    let (source, target) = (rig.area(0, 1 << 20), rig.area(1, 1 << 20));
    let (pages, before) =
        ((0..256).map(|page| [page, 255 - page]).collect::<Vec<_>>(), target.bytes());
    let [sender, receiver] = &mut rig.links;
    let batch = Batch::Pages(grid(4096), &pages);
    assert_eq!(post(sender, Direction::Write, batch, &source, &target), 256);
    assert!(send(sender, Lane::Bulk, b"done"));
    sender.flush().unwrap();
    assert_eq!((sender.poll(), receiver.poll()), (Ok(true), Ok(true)));
    assert_eq!((sender.requests()[1], sender.doorbells()), (257, 5));
    assert_eq!(take(receiver, Lane::Bulk).unwrap(), b"done");
    assert!(target.bytes() == before);
    sender.shut();
    assert!(sender.is_quiet());
}
