//! Counters that drivers write and any thread reads, with no lock.

use std::sync::atomic::{AtomicU64, Ordering};

use super::path::Path;
use crate::error::Fault;

/// A count. All accesses are Relaxed: a snapshot orders nothing, and may be a moment old.
#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// For a counter that only this thread writes.
    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    /// For a counter that only this thread writes. It is a plain addition.
    #[inline]
    pub fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    /// For a counter that several threads write.
    pub fn add_shared(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }
}

/// Bucket `i` counts latencies of at most 2^i microseconds that the one before it does not. The
/// last has no limit.
pub(crate) const LATENCY_BUCKETS: usize = 26;

/// Written by the peer's home worker.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct PeerCounters {
    pub messages_sent: Counter,
    pub messages_received: Counter,
    pub message_bytes_sent: Counter,
    pub message_bytes_received: Counter,
    pub writes: Counter,
    pub reads: Counter,
    pub atomics: Counter,
    pub signals_sent: Counter,
    pub revocations: Counter,
    /// Revocations that had to cut links.
    pub shut_outs: Counter,
    /// Bytes of reads and writes that succeeded, by `Path as usize`.
    pub bytes_by_path: [Counter; Path::ALL.len()],
    /// How often sends began to wait for the receiver.
    pub back_pressure: Counter,
    /// By [`fault_index`].
    pub faults: [Counter; FAULT_NAMES.len()],
    /// Of reads and writes that succeeded.
    pub latency: [Counter; LATENCY_BUCKETS],
    pub latency_sum_ns: Counter,
    /// Of all its links. Written by each rail's worker, on its tick.
    pub doorbells: Counter,
    /// Rails that can carry traffic now.
    pub rails_up: Counter,
    /// 1 while a message waits for a receive.
    pub has_message: Counter,
}

impl PeerCounters {
    pub fn record_latency(&self, ns: u64) {
        let bucket = ns.div_ceil(1000).next_power_of_two().trailing_zeros() as usize;
        self.latency[bucket.min(LATENCY_BUCKETS - 1)].add(1);
        self.latency_sum_ns.add(ns);
    }
}

/// Written by the workers of the NIC's rails.
#[derive(Debug, Default)]
pub(crate) struct NicCounters {
    /// Of reads and writes that started here and succeeded on this NIC.
    pub bytes: Counter,
    pub batches: Counter,
    pub gpu_wqes: Counter,
    pub doorbells: Counter,
    pub link_failures: Counter,
}

/// Written by whoever steps the worker.
#[derive(Debug, Default)]
pub(crate) struct WorkerCounters {
    /// Passes that did work, and the time in them. An inline engine times only those that it makes
    /// while it has a read or a write in progress.
    pub busy_passes: Counter,
    pub busy_ns: Counter,
    pub longest_pass_ns: Counter,
    pub sleeps: Counter,
    /// How many of its peers have a message that waits for a receive.
    pub peers_with_messages: Counter,
}

macro_rules! fault_names {
    ($($pattern:pat => $name:literal,)*) => {
        pub(crate) const FAULT_NAMES: [&str; [$($name),*].len()] = [$($name),*];

        /// The place of a fault's name in [`FAULT_NAMES`].
        pub(crate) fn fault_index(fault: Fault) -> usize {
            let name = match fault { $($pattern => $name,)* };
            FAULT_NAMES.iter().position(|&other| other == name).unwrap_or_default()
        }
    };
}

fault_names! {
    Fault::Cancelled => "cancelled",
    Fault::TimedOut => "timed_out",
    Fault::Revoked => "revoked",
    Fault::Denied => "denied",
    Fault::TooShort { .. } => "too_short",
    Fault::Misaligned => "misaligned",
    Fault::Abandoned => "abandoned",
    Fault::PathForbidden => "path_forbidden",
    Fault::PeerClosed => "peer_closed",
    Fault::PeerSilent => "peer_silent",
    Fault::Protocol => "protocol",
    Fault::LinkDown => "link_down",
    Fault::ShutOut => "shut_out",
    Fault::Verbs { .. } => "verbs",
    Fault::Gpu { .. } => "gpu",
    Fault::Os { .. } => "os",
    Fault::Remote => "remote",
    Fault::Shutdown => "shutdown",
    Fault::Panicked => "panicked",
    Fault::Leaked => "leaked",
    Fault::OutOfRange => "out_of_range",
    Fault::Overrun => "overrun",
}
