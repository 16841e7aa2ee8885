//! The driver: all policy, as a step function. It has no clock and no thread, and never blocks.
//!
//! One thread at a time owns a driver: a poller, the inline port, or a test. The driver owns
//! *cells*. A cell holds a peer's [session](session), which owns that peer's operations, order and
//! revocations, or a [rail](rail), which moves stripes over one link, or both.

mod cell;
mod commands;
mod context;
pub(crate) mod counters;
mod express;
mod gates;
mod gpus;
pub(crate) mod hub;
mod inline;
mod intake;
pub(crate) mod marks;
pub(crate) mod notifier;
mod ops;
pub(crate) mod party;
pub(crate) mod ports;
mod rail;
pub(crate) mod request;
mod rest;
mod session;
mod timers;
mod tree;
pub(crate) mod waiting;
mod watch;

use std::collections::VecDeque;
use std::sync::Arc;

use cell::Cell;
use context::Context;
use gpus::Marks;
use hub::{Command, Garbage, Hub, Mailbox};
use inline::Burst;
use timers::Sweep;
use watch::Calm;

use crate::error::Fault;
use crate::memory::id::Id;
use crate::sync::counted;
use crate::sync::flags::bits;

/// The most rails to one peer, counting those that are down and not yet drained.
pub(crate) const MAX_RAILS: usize = 32;

/// The driver that waits for signals.
pub(crate) const SIGNAL_DRIVER: usize = 0;

/// How often deadlines are looked at.
const TICK_NS: u64 = 1_000_000;

pub(crate) struct Driver {
    cx: Context,
    mailbox: Arc<Mailbox>,
    commands: counted::Receiver<Command>,
    /// A session's cell has its peer's index.
    cells: Vec<Option<Box<Cell>>>,
    /// The cells that every pass steps. The others are parked, and cost nothing.
    active: Vec<usize>,
    parked: usize,
    /// By index, the last peer that has gone, and why.
    departed: Vec<(Id, Fault)>,
    barriers: VecDeque<(Marks, Garbage)>,
    burst: Burst,
    calm: Calm,
    sweep: Sweep,
    tick_at: u64,
}

impl Driver {
    fn new(
        hub: Arc<Hub>,
        index: usize,
        commands: counted::Receiver<Command>,
        cells: usize,
    ) -> Self {
        let peers = hub.settings.max_peers;
        Self {
            mailbox: Arc::clone(&hub.mailboxes[index]),
            cx: Context::new(hub, index),
            commands,
            cells: (0..cells).map(|_| None).collect(),
            active: Vec::with_capacity(cells),
            parked: 0,
            departed: vec![(Id::NONE, Fault::PeerClosed); peers],
            barriers: VecDeque::with_capacity(peers),
            burst: Burst::NONE,
            calm: Calm::Unknown,
            sweep: Sweep::default(),
            tick_at: 0,
        }
    }

    /// One bounded pass. Returns how much it did.
    #[inline]
    pub fn step(&mut self, now_ns: u64) -> usize {
        self.cx.set_time(now_ns);
        self.calm = Calm::Unknown;
        self.end_burst();
        let mut work = self.take_commands() + self.take_requests();
        if self.cx.gpus.is_busy() {
            work += self.poll_gpus();
        }
        for &index in &self.active {
            let Some(cell) = &mut self.cells[index] else { continue };
            let done = cell.step(&mut self.cx);
            if done > 0 {
                cell.worked_at = self.cx.now;
                work += done;
            }
        }
        if self.cx.gates.want_a_look(&self.cx.hub) {
            work += self.open_gates(work == 0);
        }
        if self.cx.now >= self.tick_at {
            work += self.tick();
        }
        self.publish();
        work
    }

    pub fn mailbox(&self) -> &Arc<Mailbox> {
        &self.mailbox
    }

    /// Whether a read or a write is in progress, whose latency wants a precise clock.
    #[inline]
    pub fn is_timing(&self) -> bool {
        self.cx.transfers > 0
    }

    fn poll_gpus(&mut self) -> usize {
        if !self.cx.gpus.poll() {
            return 0;
        }
        self.cx.settle();
        self.pass_barriers();
        1
    }

    /// Wakes the ports that have completions, and the control thread if it has notices.
    #[inline]
    fn publish(&mut self) {
        if self.cx.ops.owes_wake {
            self.wake_ports();
        }
        if self.cx.has_notices() {
            self.sweep();
            self.cx.send_notices();
        }
    }
}
