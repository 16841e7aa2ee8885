//! Everything that the fake fabric knows, and its completions and events. Its mutex owns this.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::lines::Lines;
use super::memory::{Placement, Region};
use super::srd_state::Srd;
use super::{Dma, FakeSpec, Violation};
use crate::sys::os::event::EventFd;
use crate::sys::verbs::provider::{Event, PairShape, Path};
use crate::sys::verbs::work::{Completion, Opcode, Segment, SendFlags};
use crate::sys::verbs::{GidInfo, GidKind, LinkLayer};

/// The network's number for the pair at index 0.
pub(super) const FIRST_PAIR_NUMBER: u32 = 17;

pub(super) struct State {
    pub now_ns: u64,
    pub random: fastrand::Rng,
    pub is_instant: bool,
    /// Of a timed fabric, with a port for each NIC.
    pub lines: Option<Lines<Arrival>>,
    pub places_late: bool,
    pub srd: Srd,
    pub nics: Vec<Nic>,
    pub domains: Vec<Domain>,
    /// Indexes are never used again.
    pub sets: Vec<Set>,
    pub pairs: Vec<Pair>,
    pub live_pairs: Vec<usize>,
    /// By local key, which is even. The remote key is one more.
    pub regions: BTreeMap<u32, Region>,
    pub last_key: u32,
    pub gpu: Vec<Range<u64>>,
    pub dma_bufs: BTreeMap<RawFd, Range<u64>>,
    pub violations: Vec<Violation>,
    pub hook: Option<Box<dyn FnMut(Dma) + Send>>,
    pub stop_hook: Option<Arc<dyn Fn() + Send + Sync>>,
}

pub(super) struct Nic {
    pub name: String,
    pub spec: FakeSpec,
    pub is_up: bool,
    pub is_lossy: bool,
    pub longest_packet_bytes: u32,
    pub is_dead: bool,
    pub gid_shift: u8,
    pub locked_bytes: u64,
    pub posts_left: Option<u32>,
    pub write_failure: Option<u32>,
}

/// What reaches a NIC of a timed fabric, with the pair that posted the request.
#[derive(Clone, Copy)]
pub(super) enum Arrival {
    Request(usize),
    Answer(usize),
}

/// One opening of a NIC.
pub(super) struct Domain {
    pub nic: usize,
    pub is_open: bool,
    pub is_dead: bool,
    pub events: VecDeque<Event>,
    pub bell: Arc<Bell>,
}

/// The completion queue and channel of some pairs.
pub(super) struct Set {
    pub pairs: Range<usize>,
    pub domain: usize,
    pub cookie: usize,
    pub completions: VecDeque<Reported>,
    pub depth: usize,
    pub is_broken: bool,
    pub is_armed: bool,
    pub bell: Arc<Bell>,
    pub locked_bytes: u64,
}

/// A completion, and the places that polling it frees.
pub(super) struct Reported {
    pub completion: Completion,
    pub pair: usize,
    pub sends: u32,
    pub receives: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Unconnected,
    Ready,
    /// Told to stop, and still working until this time.
    Stopping(u64),
    Flushed,
    /// Reset or destroyed.
    Gone,
}

pub(super) struct Pair {
    pub set: usize,
    pub nic: usize,
    pub domain: usize,
    pub shape: PairShape,
    pub partition_key: u16,
    pub phase: Phase,
    pub path: Option<Path>,
    pub sends: VecDeque<Work>,
    /// How many leading sends have reached the peer, and how many of those are reads.
    pub delivered: usize,
    pub reads_out: u8,
    /// The same of those that a timed fabric has put on its lines.
    pub launched: usize,
    pub reads_launched: u8,
    /// Sends that have succeeded with no completion since the last one.
    pub unreported: u32,
    pub used_sends: u32,
    pub used_receives: u32,
    pub receives: VecDeque<(u64, Segment)>,
    /// What has arrived through this pair and is not in memory yet.
    pub unplaced: Vec<Placement>,
    pub stalled_since_ns: Option<u64>,
}

/// A posted send request.
pub(super) struct Work {
    pub id: u64,
    pub opcode: Opcode,
    pub flags: SendFlags,
    pub immediate: u32,
    pub segment: Segment,
    pub remote_address: u64,
    pub remote_key: u32,
    /// The payload: from the post if it is inline, else that of a send from its delivery.
    pub bytes: Vec<u8>,
    /// When its next stage can happen.
    pub due_ns: u64,
    /// The status with which it will fail.
    pub doom: Option<u32>,
}

/// A descriptor that exists only once someone asks for it, so that most runs make no system call.
#[derive(Default)]
pub(super) struct Bell {
    fd: OnceLock<EventFd>,
    /// Relaxed: it is used only under the fabric's mutex.
    is_rung: AtomicBool,
}

impl Bell {
    pub fn set(&self, is_rung: bool) {
        let was_rung = self.is_rung.swap(is_rung, Ordering::Relaxed);
        match self.fd.get() {
            Some(fd) if is_rung => fd.ring(),
            Some(fd) if was_rung => fd.clear(),
            _ => {}
        }
    }

    /// `_locked` shows that the caller holds the fabric's mutex.
    pub fn fd(&self, _locked: &State) -> BorrowedFd<'_> {
        let create = || {
            let fd = EventFd::new().expect("the fake NIC needs a descriptor");
            if self.is_rung.load(Ordering::Relaxed) {
                fd.ring();
            }
            fd
        };
        self.fd.get_or_init(create).as_fd()
    }
}

impl Nic {
    pub fn new(name: &str, spec: FakeSpec) -> Self {
        Self {
            name: name.to_owned(),
            spec,
            is_up: true,
            is_lossy: false,
            longest_packet_bytes: u32::MAX,
            is_dead: false,
            gid_shift: 0,
            locked_bytes: 0,
            posts_left: None,
            write_failure: None,
        }
    }

    /// Counts memory as locked, unless that would pass the limit.
    pub fn lock(&mut self, bytes: u64) -> bool {
        let fits = self.locked_bytes + bytes <= self.spec.locked_limit_bytes.unwrap_or(u64::MAX);
        self.locked_bytes += if fits { bytes } else { 0 };
        fits
    }
}

impl State {
    pub fn new(seed: u64) -> Self {
        Self {
            now_ns: 0,
            random: fastrand::Rng::with_seed(seed),
            is_instant: false,
            lines: None,
            places_late: true,
            srd: Srd::default(),
            nics: Vec::new(),
            domains: Vec::new(),
            sets: Vec::new(),
            pairs: Vec::new(),
            live_pairs: Vec::new(),
            regions: BTreeMap::new(),
            last_key: 0x100,
            gpu: Vec::new(),
            dma_bufs: BTreeMap::new(),
            violations: Vec::new(),
            hook: None,
            stop_hook: None,
        }
    }

    pub fn nic_named(&self, name: &str) -> usize {
        self.nics.iter().position(|nic| nic.name == name).expect("no such fake NIC")
    }

    pub fn random_set(&mut self, name: &str) -> Option<usize> {
        let nic = self.nic_named(name);
        let pairs = self.live_pairs.iter().map(|&pair| &self.pairs[pair]);
        self.random.choice(Vec::from_iter(pairs.filter(|it| it.nic == nic).map(|it| it.set)))
    }

    pub fn lid(&self, nic: usize) -> u16 {
        match self.nics[nic].spec.link_layer {
            LinkLayer::InfiniBand => nic as u16 + 1,
            LinkLayer::Ethernet | LinkLayer::Efa => 0,
        }
    }

    /// The GID of a NIC on InfiniBand, and its link-local one on Ethernet; then its routable one.
    pub fn addresses(nic: usize) -> [Ipv6Addr; 2] {
        let host = nic as u16 + 1;
        let routable = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + host as u32);
        [Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, host), routable.to_ipv6_mapped()]
    }

    pub fn gids(&self, nic: usize) -> Vec<GidInfo> {
        let (Nic { spec, gid_shift, .. }, [local, routable]) =
            (&self.nics[nic], Self::addresses(nic));
        let entry = |(index, value, kind)| GidInfo { index, value, kind, netdev: None };
        if spec.link_layer != LinkLayer::Ethernet {
            return vec![entry((0, local, GidKind::InfiniBand))];
        }
        let table = [
            (0, local, GidKind::RoceV1),
            (1, local, GidKind::RoceV2),
            (2 + gid_shift, routable, GidKind::RoceV1),
            (3 + gid_shift, routable, GidKind::RoceV2),
        ];
        let exists = |gid: &GidInfo| spec.has_roce_v2 || gid.kind == GidKind::RoceV1;
        table.into_iter().map(entry).filter(exists).collect()
    }

    pub fn raise(&mut self, domain: usize, event: Event) {
        self.domains[domain].events.push_back(event);
        self.domains[domain].bell.set(true);
    }

    pub fn raise_on_nic(&mut self, nic: usize, event: Event) {
        for domain in 0..self.domains.len() {
            if self.domains[domain].nic == nic && self.domains[domain].is_open {
                self.raise(domain, event);
            }
        }
    }

    pub fn break_completions(&mut self, set: usize) {
        let Set { domain, cookie, .. } = self.sets[set];
        self.sets[set].is_broken = true;
        self.raise(domain, Event::CompletionsFatal(cookie));
    }

    /// Reports a send, which also vouches for the unreported ones before it.
    pub fn report_send(&mut self, pair: usize, id: u64, status: u32) {
        let sends = std::mem::take(&mut self.pairs[pair].unreported) + 1;
        let completion = Completion { id, status, ..Completion::default() };
        self.report(Reported { completion, pair, sends, receives: 0 });
    }

    pub fn report_receive(&mut self, pair: usize, completion: Completion) {
        self.report(Reported { completion, pair, sends: 0, receives: 1 });
    }

    fn report(&mut self, mut reported: Reported) {
        let completion = &mut reported.completion;
        if completion.status != Completion::SUCCESS {
            let junk = [0, Completion::RECEIVED, u32::MAX, self.random.u32(..)];
            let fields = [&mut completion.opcode, &mut completion.len, &mut completion.immediate];
            fields.into_iter().for_each(|field| *field = junk[self.random.usize(0..junk.len())]);
            completion.flags = self.random.u32(..);
            completion.vendor_error = 0x80 + completion.status;
        }
        let index = self.pairs[reported.pair].set;
        let set = &mut self.sets[index];
        if set.is_broken {
        } else if set.completions.len() == set.depth {
            self.violations.push(Violation::CompletionOverrun);
            self.break_completions(index);
        } else {
            set.completions.push_back(reported);
            if std::mem::take(&mut set.is_armed) {
                set.bell.set(true);
            }
        }
    }
}
