//! What a seed chooses before anything runs. Plain data.

use std::time::Duration;

use fastrand::Rng;

use crate::config::{GpuSettings, Idle, Settings, Transport, VerbsSettings};
use crate::sys::verbs::fake::FakeSpec;
use crate::testkit::stand;

pub(super) const MS: u64 = 1_000_000;

#[derive(Debug)]
pub(super) struct Scenario {
    pub transport: Transport,
    /// Of each side. NIC `i` is joined to the peer's NIC `i`.
    pub nics: usize,
    /// Or of shared memory.
    pub links_per_nic: usize,
    /// Whether the NICs are EFAs, which keep no order and are never asked to write.
    pub is_srd: bool,
    pub pollers: [usize; 2],
    pub idle: Idle,
    /// With a GPU, how many polls a launch takes.
    pub gpu_polls: Option<u32>,
    /// The side whose first copier fails, and at which launch.
    pub gpu_failure: Option<(usize, u64)>,
    /// With a GPU, the size of a worker's staging and the shortest transfer that is staged.
    pub staging: Option<[u64; 2]>,
    /// Whether links fail and pollers stand still.
    pub has_faults: bool,
    /// Whether the default deadline can pass. If not, it cannot hide a hang either.
    pub has_short_deadline: bool,
    /// Whether the connection or an engine may end in mid-run.
    pub may_end_early: bool,
    pub actions: usize,
    pub longest_transfer_bytes: u64,
    pub longest_message_bytes: u64,
    pub longest_control_delay_ns: u64,
}

pub(super) fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

pub(super) fn one_in(random: &mut Rng, count: u32) -> bool {
    random.u32(..count) == 0
}

impl Scenario {
    pub fn new(random: &mut Rng) -> Self {
        let is_shm = one_in(random, 6);
        let nics = if is_shm { 0 } else { pick(random, &[1, 1, 2, 2, 2, 3]) };
        let gpu_polls = random.bool().then(|| pick(random, &[1, 2, 3, 5, 8, 16]));
        let is_large = one_in(random, if is_shm { 4 } else { 40 });
        let apart = &mut random.clone().fork();
        let staging = [pick(apart, &[16 << 10, 1 << 20, 8 << 20]), pick(apart, &[1, 1, 2000])];
        Self {
            staging: (is_shm || apart.bool()).then_some(staging),
            transport: if is_shm { Transport::Shm } else { Transport::Verbs },
            nics,
            is_srd: !is_shm && one_in(apart, 5),
            links_per_nic: pick(random, if is_shm { &[1, 1, 2, 3] } else { &[1, 1, 1, 2] }),
            pollers: [0, 1].map(|_| random.usize(1..=nics.max(2))),
            idle: pick(random, &[Idle::Spin, Idle::Yield, Idle::Sleep]),
            gpu_polls,
            gpu_failure: (gpu_polls.is_some() && one_in(random, 16))
                .then(|| (random.usize(..2), random.u64(1..12))),
            has_faults: !one_in(random, 5),
            has_short_deadline: one_in(random, 4),
            may_end_early: one_in(random, 5),
            actions: random.usize(8..if is_large { 24 } else { 64 }),
            longest_transfer_bytes: if is_large { 400_000 } else { pick(random, &[4000, 24_000]) },
            longest_message_bytes: if is_large { 300_000 } else { pick(random, &[1500, 9000]) },
            longest_control_delay_ns: pick(random, &[5_000, 200_000, 3 * MS]),
        }
    }

    /// The two sides need not agree on any of these.
    pub fn settings(&self, random: &mut Rng) -> Settings {
        let is_large = self.longest_transfer_bytes > 100_000;
        let verbs = VerbsSettings {
            send_depth: pick(random, &[8, 16, 64]),
            receive_depth: pick(random, &[1, 2, 4, 8]),
            read_depth: pick(random, &[1, 4]),
            read_qps: Some(pick(random, &[1, 2, 3, 3, 8])),
            bulk_slot_bytes: if is_large { 32 << 10 } else { pick(random, &[2048, 4096]) },
            bulk_slots: pick(random, &[1, 2, 4]),
            ack_timeout: random.u8(4..=8),
            relaxed_ordering: random.bool(),
            pack_below_bytes: pick(random, &[0, 128, 1024]),
            ..VerbsSettings::default()
        };
        let deadline_ms = if self.has_short_deadline { random.u64(10..40) } else { 1 << 30 };
        Settings {
            deadline: Duration::from_millis(deadline_ms),
            grace: Duration::from_millis(pick(random, &[1, 3, 10])),
            inbox_bytes: pick(random, &[4096, 4096, 10_000, 1 << 16]),
            spin: Duration::from_micros(pick(random, &[0, 0, 5, 200])),
            // The last are for staging.
            max_regions: 16,
            gpu: GpuSettings {
                stage_from_bytes: self.staging.map_or(usize::MAX, |[_, from]| from as usize),
                spin: Duration::from_micros(20),
                ..GpuSettings::default()
            },
            verbs,
            ..stand::settings()
        }
    }

    /// A short limit on messages cuts even a small transfer into many stripes.
    pub fn nic(&self, random: &mut Rng) -> FakeSpec {
        let is_large = self.longest_transfer_bytes > 100_000;
        let roce = FakeSpec {
            max_message_bytes: if is_large {
                1 << 30
            } else {
                pick(random, &[2048, 4096, 1 << 30])
            },
            inline_bytes: pick(random, &[0, 512]),
            ..FakeSpec::default()
        };
        if !self.is_srd {
            return roce;
        }
        // Some cannot read, and in some the shared queues are too short for all links.
        let mut efa = FakeSpec::efa();
        efa.max_message_bytes = if one_in(random, 12) { 0 } else { roce.max_message_bytes };
        efa.mtu_bytes = pick(random, &[2112, 4200, 8928]);
        efa.limits.max_queue_depth = pick(random, &[4, 16, 4096]);
        efa
    }
}
