//! Links on fake EFAs. One thread steps every end, and plays the hubs' threads.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::SrdNic;
use super::inbox::Inbox;
use super::packet::{Cells, widen};
use crate::config::VerbsSettings;
use crate::error::{ErrorKind, Fault};
use crate::memory::batch::{Batch, Grid};
use crate::memory::span::Span;
use crate::sys::os::memory::Mapping;
use crate::sys::verbs::fake::{FakeFabric, FakeSpec, Live};
use crate::transport::contract::{LANES, read, receive, send};
use crate::transport::{Direction, Lane, Link, Nic, Registration, Source};

const PAGE_BYTES: usize = 512;
const PAGES: usize = 64;

struct Network {
    fabric: FakeFabric,
    nics: Vec<Arc<SrdNic>>,
}

type Ends = [Box<dyn Link>; 2];

impl Network {
    /// The NICs are named by their numbers.
    fn new(seed: u64, count: usize, spec: &FakeSpec, settings: &VerbsSettings) -> Self {
        let fabric = FakeFabric::new(seed);
        let open = |number: usize| {
            fabric.plug(&number.to_string(), spec.clone());
            SrdNic::on(fabric.device(&number.to_string()).unwrap(), 1, settings).unwrap()
        };
        Self { nics: (0..count).map(open).collect(), fabric }
    }

    fn plain(seed: u64, count: usize) -> Self {
        Self::new(seed, count, &FakeSpec::efa(), &VerbsSettings::default())
    }

    /// From NIC 0 to this one.
    fn link(&self, to: usize) -> Ends {
        let [near, far] = [0, to].map(|nic| self.nics[nic].clone().endpoint().unwrap());
        let addresses = [near.address(), far.address()];
        [near.connect(&addresses[1]).unwrap(), far.connect(&addresses[0]).unwrap()]
    }

    fn tick(&self) {
        self.fabric.advance(Duration::from_micros(5));
        self.nics.iter().for_each(|nic| nic.tend());
        assert!(self.fabric.now() < Duration::from_secs(1), "it never happened");
    }

    /// One pass of ends that must not fail.
    fn pass(&self, ends: &mut [Box<dyn Link>]) {
        ends.iter_mut().for_each(|end| end.flush().unwrap());
        self.tick();
        ends.iter_mut().for_each(|end| _ = end.poll().unwrap());
    }

    fn stop(&self, end: &mut dyn Link) {
        end.shut();
        while !end.is_quiet() {
            self.tick();
        }
    }

    fn pages(&self, nic: usize, byte: u8) -> Pages {
        let memory = Mapping::anonymous(PAGES * PAGE_BYTES).unwrap();
        let (address, len) = (memory.span().ptr as u64, memory.span().len as u64);
        // SAFETY: The memory is dropped after its registration, and reached only by pointer.
        let registration =
            unsafe { self.nics[nic].register(Source::Host { address, len }, true, true) };
        let pages = Pages(registration.unwrap(), memory);
        pages.fill(byte);
        pages
    }

    fn has_seen(&self, what: &str) -> bool {
        self.fabric.srd_tally().contains_key(what)
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.nics.clear();
        if !std::thread::panicking() {
            assert_eq!(
                (self.fabric.take_violations(), self.fabric.live()),
                (vec![], Live::default())
            );
        }
    }
}

struct Pages(Registration, Mapping);

impl Pages {
    fn fill(&self, byte: u8) {
        // SAFETY: The memory is ours.
        unsafe { self.1.span().ptr.write_bytes(byte, PAGES * PAGE_BYTES) };
    }

    fn count(&self, byte: u8) -> usize {
        read(self.1.span()).iter().filter(|&&it| it == byte).count() / PAGE_BYTES
    }

    /// Posts a read for each page of `source`, with the id 7.
    fn read_from(&self, end: &mut dyn Link, source: &Self) {
        let (len, pairs) = (PAGE_BYTES as u64, (0..PAGES as u32).rev().map(|page| [page; 2]));
        let grid =
            Grid { source: 0, destination: 0, source_stride: len, destination_stride: len, len };
        let (nic, pairs) = (end.one_sided().unwrap(), Vec::from_iter(pairs));
        let (batch, keys) = (Batch::Pages(grid, &pairs), (self.0.local(), source.0.remote()));
        // SAFETY: Tests keep their pages for longer than their links.
        assert_eq!(unsafe { nic.post(Direction::Read, batch, keys.0, keys.1, true) }, PAGES);
        nic.name_posted(7);
    }
}

fn has_read(end: &mut dyn Link) -> bool {
    end.one_sided().unwrap().next_completed().is_some()
}

/// Sends slots of every length on both lanes, to an end that takes them now and then.
fn stream(network: &Network, seed: u64) {
    let (mut ends, mut random) = (network.link(1), fastrand::Rng::with_seed(seed));
    let (mut in_flight, mut taken) = ([VecDeque::new(), VecDeque::new()], 0);
    let noise = Vec::from_iter((0..70_000).map(|_| random.u8(..)));
    while taken < 400 {
        let lane = LANES[random.usize(..2)];
        let most = ends[0].slot_bytes(lane);
        for _ in 0..random.usize(..8) {
            let len = [1, 24, random.usize(1..=most), most][random.usize(..4)];
            let bytes = &noise[random.usize(..999)..][..len];
            if send(&mut *ends[0], lane, bytes) {
                in_flight[lane as usize].push_back(bytes);
            }
        }
        network.pass(&mut ends);
        while random.u8(..4) > 0
            && let Some(bytes) = receive(&mut *ends[1], lane)
        {
            assert!(Some(&bytes[..]) == in_flight[lane as usize].pop_front(), "seed {seed}");
            taken += 1;
        }
    }
}

#[test]
fn slots_arrive_whole_once_and_in_order_and_always_find_a_receive() {
    for (seed, bulk_slots) in [(0, 1), (1, 2), (2, 4)] {
        let settings = VerbsSettings { bulk_slots, ..VerbsSettings::default() };
        let network = Network::new(seed, 2, &FakeSpec::efa(), &settings);
        stream(&network, seed);
        assert!(
            network.has_seen("completion out of order") && network.has_seen("repeated delivery")
        );
        assert!(!network.has_seen("receiver not ready"));
    }
}

#[test]
fn a_packet_that_finds_no_receive_is_sent_again() {
    let mut spec = FakeSpec::efa();
    spec.limits.max_queue_depth = 8;
    let network = Network::new(3, 2, &spec, &VerbsSettings::default());
    let mut ends = network.link(1);
    (0..32).for_each(|number| assert!(send(&mut *ends[0], Lane::Message, &[number])));
    while !network.has_seen("receiver not ready") {
        assert!(!ends[0].is_flushed() && network.fabric.now() < Duration::from_secs(1));
        network.fabric.step();
    }
    for number in 0..32 {
        while ends[1].arrived(Lane::Message).is_none() {
            network.pass(&mut ends);
        }
        assert_eq!(receive(&mut *ends[1], Lane::Message).unwrap(), [number]);
    }
}

#[test]
fn a_frozen_puller_reads_nothing_once_its_link_is_quiet_and_other_peers_go_on() {
    for seed in 0..20 {
        let network = Network::plain(seed, 3);
        let (source, theirs) = (network.pages(0, 1), network.pages(2, 3));
        let into = [network.pages(1, 0), network.pages(2, 0), network.pages(0, 0)];
        let ([mut owner, mut frozen], mut others) = (network.link(1), network.link(2));
        into[0].read_from(&mut *frozen, &source);
        into[1].read_from(&mut *others[1], &source);
        into[2].read_from(&mut *others[0], &theirs);
        network.pass(&mut others);
        network.stop(&mut *owner);
        source.fill(2);
        let mut are_done = [false; 2];
        while are_done != [true; 2] {
            frozen.flush().and(frozen.poll()).unwrap();
            network.pass(&mut others);
            (0..2).for_each(|end| are_done[end] |= has_read(&mut *others[end]));
        }
        assert!(!has_read(&mut *frozen) && into[0].count(0) == PAGES);
        assert_eq!((into[1].count(0), into[2].count(3)), (0, PAGES));
    }
}

#[test]
fn a_read_that_has_timed_out_lands_no_more_once_its_link_is_quiet() {
    for is_stopped in [false, true] {
        let network = Network::plain(0, 2);
        let (into, source) = (network.pages(0, 0), network.pages(1, 1));
        let [mut reader, _owner] = network.link(1);
        into.read_from(&mut *reader, &source);
        reader.flush().unwrap();
        network.tick();
        network.fabric.lose_packets("1");
        while reader.poll().is_ok() {
            network.tick();
        }
        assert_eq!(reader.poll(), Err(Fault::Verbs { status: 12, vendor: 13 }));
        (0..1000).for_each(|_| network.tick());
        if is_stopped {
            network.stop(&mut *reader);
        }
        into.fill(0);
        network.fabric.heal("1");
        (0..100).for_each(|_| network.tick());
        assert_eq!(into.count(0) == PAGES, is_stopped);
    }
}

#[test]
fn a_thousand_links_share_two_queue_pairs_and_a_dead_one_holds_none_up() {
    let settings = VerbsSettings {
        receive_depth: 2,
        bulk_slots: 1,
        bulk_slot_bytes: 4096,
        ..VerbsSettings::default()
    };
    let network = Network::new(0, 3, &FakeSpec::efa(), &settings);
    let (into, source) = (network.pages(0, 0), network.pages(2, 1));
    // Each end has a descriptor.
    crate::sys::os::raise_descriptor_limit();
    let mut living = Vec::from_iter((0..999).flat_map(|_| network.link(1)));
    let [mut bereft, _dead] = network.link(2);
    let live = network.fabric.live();
    assert_eq!((live.queue_pairs, live.address_handles), (3 * 2, 2 * 1000));

    network.fabric.lose_packets("2");
    into.read_from(&mut *bereft, &source);
    while send(&mut *bereft, Lane::Message, b"unheard") {}
    bereft.flush().unwrap();
    let exchange = |living: &mut [Box<dyn Link>]| {
        for (number, end) in living.iter_mut().enumerate() {
            assert!(send(&mut **end, Lane::Message, &number.to_le_bytes()));
        }
        while living.iter_mut().any(|end| end.arrived(Lane::Message).is_none()) {
            network.pass(living);
        }
        for (number, end) in living.iter_mut().enumerate() {
            assert_eq!(receive(&mut **end, Lane::Message).unwrap(), (number ^ 1).to_le_bytes());
        }
    };
    exchange(&mut living);
    assert!(bereft.poll().is_ok(), "the others have waited for its time-outs");

    network.stop(&mut *bereft);
    drop(bereft);
    while network.fabric.live().address_handles == 2 * 1000 {
        network.tick();
    }
    (0..50).for_each(|_| network.pass(&mut living));
    exchange(&mut living);
    assert_eq!(network.fabric.live().queue_pairs, 3 * 2);
}

#[test]
fn a_full_device_is_named_and_still_stops_its_links() {
    let mut spec = FakeSpec::efa();
    spec.limits.max_queue_pairs = 2;
    let network = Network::new(0, 2, &spec, &VerbsSettings::default());
    let (into, source) = (network.pages(1, 0), network.pages(0, 1));
    let (mut first, mut second) = (network.link(1), network.link(1));
    let other = SrdNic::on(network.fabric.device("0").unwrap(), 1, &VerbsSettings::default());
    let error = other.unwrap().endpoint().err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Limit);
    assert!(error.to_string().contains("all processes share its 2 queue pairs"), "{error}");

    network.stop(&mut *first[0]);
    into.read_from(&mut *second[1], &source);
    while !has_read(&mut *second[1]) {
        network.pass(&mut second);
    }
    assert_eq!(into.count(1), PAGES);
}

#[test]
fn a_probe_needs_no_help_and_one_with_no_answer_names_the_security_group() {
    for max_message_bytes in [0, 1 << 30] {
        let spec = FakeSpec { max_message_bytes, ..FakeSpec::efa() };
        let network = Network::new(0, 2, &spec, &VerbsSettings::default());
        let [mut near, _far] = network.link(1);
        assert_eq!(near.probe_with_full_packets(), 8192);
        while !near.is_flushed() {
            network.tick();
        }
        (0..50).for_each(|_| network.tick());
        assert_eq!(near.one_sided().is_some(), network.has_seen("no such QP"));
        network.fabric.lose_packets("1");
        near.probe();
        while near.poll().is_ok() {
            network.tick();
        }
        assert!(near.probe_advice().unwrap().contains("security group"));
    }
}

#[test]
fn a_packet_that_does_not_fit_its_lane_is_refused() {
    let mut inbox = Inbox::new(Cells { count: 4, bytes: 64, slot_bytes: 128 }).unwrap();
    // SAFETY: The payload is a slice.
    let mut put = |words, len| unsafe { inbox.put(words, Span::of(&[1; 65][..len])) }.is_ok();
    assert!(!put([0, 0, 0], 0) && !put([0, 129, 0], 64) && !put([0, 64, 1], 0));
    assert!(!put([0, 100, 1], 64) && !put([0, 100, 0], 65) && !put([3, 100, 0], 64));
    assert!(put([0, 100, 1], 36) && put([2, 8, 0], 8) && put([u32::MAX, 8, 0], 8));
    assert!(inbox.take().is_none());
    assert_eq!((widen(3, u32::MAX.into()), widen(u32::MAX, 1 << 32)), (Some((1 << 32) + 3), None));
}
