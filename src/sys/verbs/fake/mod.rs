//! A fabric of fake NICs, as awkward as the specification allows, for tests and benches.
//!
//! Nothing happens in it except inside a call: it has no thread and no clock, and every choice
//! comes from its seed. One mutex guards all of its state.
//!
//! It covers what Soft-RoCE hides:
//!
//! - A send queue's places are freed only when a completion is polled.
//! - An overrun completion queue is dead, and a failed completion is mostly junk.
//! - A write is acknowledged before it lands, and with relaxed ordering its parts land in any
//!   order. Only a later receive or read of the same pair, or its flush, forces them down.
//! - A read takes its data when it completes, so a send without a fence overtakes it.
//! - A stopped pair goes on working until it is flushed, and may flush ahead of the cause.
//! - A source is read again up to its completion, as for a retransmission.
//! - GID indexes move when a port comes back.

pub(crate) mod cost;
mod device;
pub(crate) mod lines;
mod memory;
mod queues;
mod srd;
mod srd_state;
mod srd_wire;
mod state;
mod timed;
mod wire;

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use self::device::FakeDevice;
use self::lines::{Lines, Timing};
use self::state::{Nic, State};
use super::provider::{Device, Event};
use super::{LinkLayer, NicInfo, NicLimits};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::os::event::EventFd;

/// What a fake NIC can do. The default is a large RoCE NIC.
#[derive(Clone, Debug)]
pub(crate) struct FakeSpec {
    pub vendor_id: u32,
    pub link_layer: LinkLayer,
    /// NICs reach each other only within one network.
    pub network: u8,
    pub limits: NicLimits,
    pub mtu_bytes: u32,
    pub max_message_bytes: u32,
    pub inline_bytes: u32,
    pub partition_keys: Vec<u16>,
    pub has_roce_v2: bool,
    pub has_relaxed_ordering: bool,
    pub has_peer_memory: bool,
    pub has_dma_buf: bool,
    /// Whether a send that is posted to a stopped pair is flushed. irdma's is not.
    pub flushes_late_sends: bool,
    /// Counts host registrations, and queues at the sizes that mlx5 gives them.
    pub locked_limit_bytes: Option<u64>,
    /// Its port reports this rate, but only a timed fabric keeps to any of it.
    pub timing: Timing,
}

impl Default for FakeSpec {
    fn default() -> Self {
        let NicInfo { vendor_id, limits, .. } = NicInfo::example("");
        Self {
            vendor_id,
            link_layer: LinkLayer::Ethernet,
            network: 0,
            limits,
            mtu_bytes: 4096,
            max_message_bytes: 1 << 30,
            inline_bytes: 512,
            partition_keys: vec![0xffff],
            has_roce_v2: true,
            has_relaxed_ordering: true,
            has_peer_memory: true,
            has_dma_buf: true,
            flushes_late_sends: true,
            locked_limit_bytes: None,
            timing: Timing::default(),
        }
    }
}

impl FakeSpec {
    /// An EFA of 100 Gb/s. Its MTU is its longest send, and `max_message_bytes` its longest read,
    /// which may be 0.
    pub fn efa() -> Self {
        let roce = Self::default();
        Self {
            vendor_id: NicInfo::AMAZON_VENDOR_ID,
            link_layer: LinkLayer::Efa,
            limits: NicLimits { max_queue_pairs: 256, max_queue_depth: 4096, ..roce.limits },
            mtu_bytes: 8928,
            timing: Timing { line_gbps: 100.0, messages_per_second: 2e6, round_trip_ns: 30_000 },
            ..roce
        }
    }
}

/// One access of a NIC to memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Dma {
    /// Real addresses, even for a dma-buf.
    pub range: Range<u64>,
    pub is_write: bool,
}

/// Something that a correct user of verbs never causes. Real NICs may let it pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Violation {
    /// A send found no receive.
    ReceiverNotReady,
    /// A send was longer than its receive, or a request longer than the port allows.
    TooLong,
    /// A request used a local key that was deregistered, or that does not cover it.
    BadLocalKey,
    /// A peer used a key that was deregistered or never existed. It got a remote access error.
    DeadRemoteKey,
    InlineFromGpu,
    ReadDepthExceeded,
    QueueOverflow,
    CompletionOverrun,
    /// A send's source changed before it had completed.
    SourceChanged,
    /// A request that no provider accepts, or one posted to a pair that is not connected.
    MalformedRequest,
    /// The two ends of a pair disagree about its path.
    PathMismatch,
}

/// What has not been given back yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Live {
    pub devices: usize,
    pub registrations: usize,
    pub queue_pairs: usize,
    pub address_handles: usize,
}

/// A handle to the fabric. A NIC's name must be one that was plugged in, or the call panics.
#[derive(Clone)]
pub(crate) struct FakeFabric(Arc<Mutex<State>>);

impl FakeFabric {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State::new(seed))))
    }

    /// A fabric that needs no steps. A send arrives as it is posted. A read or write completes as
    /// it is posted, and checks and copies nothing.
    pub fn instant() -> Self {
        let fabric = Self::new(0);
        fabric.state().is_instant = true;
        fabric
    }

    /// A fabric in which all takes the time that each NIC's [`Timing`] gives it, and nothing is
    /// awkward. Posts and polls [cost] their thread virtual time.
    pub fn timed() -> Self {
        let fabric = Self::new(0);
        fabric.state().lines = Some(Lines::new());
        fabric.place_before_acknowledging();
        fabric
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a NIC with one active port.
    pub fn plug(&self, name: &str, spec: FakeSpec) {
        let mut state = self.state();
        state.lines.iter_mut().for_each(|lines| lines.add_port(spec.timing));
        state.nics.push(Nic::new(name, spec));
    }

    /// Opens a NIC, with a new protection domain each time.
    pub fn device(&self, name: &str) -> Result<Arc<dyn Device>> {
        let nic = self.state().nics.iter().position(|nic| nic.name == name).ok_or_else(|| {
            Error::new(ErrorKind::NoDevice, format_args!("open {name}"), "it is not plugged in")
        })?;
        Ok(Arc::new(FakeDevice::new(self.clone(), nic)))
    }

    /// Moves time on by a microsecond, as [`advance`](Self::advance) does.
    pub fn step(&self) -> bool {
        self.advance(Duration::from_micros(1))
    }

    /// Moves time on, lets each queue pair do a random, bounded amount of work, and says whether
    /// any work is left. A dead path fails only once its retries have taken their time.
    pub fn advance(&self, time: Duration) -> bool {
        let mut state = self.state();
        state.advance(time.as_nanos() as u64) | state.advance_srd()
    }

    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.state().now_ns)
    }

    /// Makes every write land before it is acknowledged, so that a test may look at the target as
    /// soon as the sender has its completion.
    pub fn place_before_acknowledging(&self) {
        self.state().places_late = false;
    }

    /// Calls `hook` before every access to memory, except inline copies. It must not call back.
    pub fn on_dma(&self, hook: impl FnMut(Dma) + Send + 'static) {
        self.state().hook = Some(Box::new(hook));
    }

    /// Takes a port down, with its event.
    pub fn cut(&self, name: &str) {
        let mut state = self.state();
        let nic = state.nic_named(name);
        (state.nics[nic].is_up, state.nics[nic].is_lossy) = (false, true);
        state.raise_on_nic(nic, Event::PortDown(1));
    }

    /// Drops all of a port's packets, with no event.
    pub fn lose_packets(&self, name: &str) {
        let mut state = self.state();
        let nic = state.nic_named(name);
        state.nics[nic].is_lossy = true;
    }

    /// Drops the port's outgoing packets that hold more than this, as a switch with a low MTU does.
    pub fn lose_packets_over(&self, name: &str, bytes: u32) {
        let mut state = self.state();
        let nic = state.nic_named(name);
        state.nics[nic].longest_packet_bytes = bytes;
    }

    /// Calls `hook` before a pair is stopped or reset, with nothing locked, so that it may block.
    pub fn before_stopping(&self, hook: impl Fn() + Send + Sync + 'static) {
        self.state().stop_hook = Some(Arc::new(hook));
    }

    /// Ends [`cut`](Self::cut) and every loss of packets.
    pub fn heal(&self, name: &str) {
        let mut state = self.state();
        let nic = state.nic_named(name);
        (state.nics[nic].is_lossy, state.nics[nic].longest_packet_bytes) = (false, u32::MAX);
        if !std::mem::replace(&mut state.nics[nic].is_up, true) {
            state.nics[nic].gid_shift ^= 4;
            state.raise_on_nic(nic, Event::PortUp(1));
            state.raise_on_nic(nic, Event::AddressChanged(1));
        }
    }

    /// Makes one of the NIC's posts fail half way, after it has taken so many more requests.
    pub fn refuse_post_after(&self, name: &str, requests: u32) {
        let mut state = self.state();
        let nic = state.nic_named(name);
        state.nics[nic].posts_left = Some(requests);
    }

    /// Makes the NIC's next write fail with this status, before any of it has left.
    pub fn fail_next_write(&self, name: &str, status: u32) {
        let mut state = self.state();
        let nic = state.nic_named(name);
        state.nics[nic].write_failure = Some(status);
    }

    /// Fails one of the NIC's queue pairs, chosen at random, with its event.
    pub fn break_pair(&self, name: &str) {
        let mut state = self.state();
        if let Some(set) = state.random_set(name) {
            // The peer may have had fewer, and then the last are not in use.
            let mut pairs = state.sets[set].pairs.clone();
            let unused = pairs.clone().skip(1).find(|&pair| state.pairs[pair].path.is_none());
            pairs.end = unused.unwrap_or(pairs.end);
            let pair = state.random.usize(pairs);
            state.fail_responder(pair);
        }
        state.break_srd(name);
    }

    /// Kills one of the NIC's completion queues, chosen at random, with its event.
    pub fn break_completions(&self, name: &str) {
        let mut state = self.state();
        if let Some(set) = state.random_set(name) {
            state.break_completions(set);
        }
        state.break_srd(name);
    }

    /// Kills a NIC: it falls silent, refuses every command and raises its event.
    pub fn kill(&self, name: &str) {
        let mut state = self.state();
        let nic = state.nic_named(name);
        state.nics[nic].is_dead = true;
        state.domains.iter_mut().for_each(|domain| domain.is_dead |= domain.nic == nic);
        state.raise_on_nic(nic, Event::DeviceFatal);
    }

    /// Lets a NIC that was killed work for those who open it from now on.
    pub fn revive(&self, name: &str) {
        let mut state = self.state();
        let nic = state.nic_named(name);
        state.nics[nic].is_dead = false;
    }

    /// Makes NICs treat this host memory as a GPU's: only nvidia-peermem or a dma-buf reaches it.
    pub fn declare_gpu(&self, range: Range<u64>) {
        self.state().gpu.push(range);
    }

    /// A descriptor that stands for a dma-buf of this memory.
    pub fn export_dma_buf(&self, range: Range<u64>) -> Result<EventFd> {
        let fd = EventFd::new()?;
        self.state().dma_bufs.insert(fd.as_fd().as_raw_fd(), range);
        Ok(fd)
    }

    /// How often each awkward thing has happened on SRD.
    pub fn srd_tally(&self) -> BTreeMap<&'static str, u64> {
        self.state().srd.tally.clone()
    }

    /// Takes the violations so far, oldest first.
    pub fn take_violations(&self) -> Vec<Violation> {
        std::mem::take(&mut self.state().violations)
    }

    /// Once everything was dropped, anything but the default is a leak.
    pub fn live(&self) -> Live {
        let state = self.state();
        Live {
            devices: state.domains.iter().filter(|domain| domain.is_open).count(),
            registrations: state.regions.len(),
            queue_pairs: state.live_pairs.len() + state.srd.qps.len(),
            address_handles: state.srd.handles.len(),
        }
    }
}
