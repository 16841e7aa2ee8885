//! Random operations, submitted through real ports.

use std::sync::Arc;
use std::time::Duration;

use super::World;
use super::model::{self, Counter, Granted, Kind, NOISE, Op, Outcome};
use super::scenario::{MS, one_in, pick};
use super::side::BUF_BYTES;
use crate::memory::batch::Piece;
use crate::memory::{Pages, Place, Plan, Region, Rights};
use crate::peer::Remote;
use crate::port::ops::{Atomic, Message, Read, Receive, Revoke, Scatter, Signal, Write};
use crate::port::{Port, Rejected, Token};
use crate::reduce::{Element, Reduce};
use crate::shared::Path;
use crate::testkit::arena::Lot;
use crate::transport::Direction;

/// What an operation is submitted with.
#[derive(Clone, Copy)]
struct Options {
    tag: u64,
    timeout: Option<Duration>,
    /// The value of the side's trigger that it waits for.
    gate: Option<u64>,
}

/// Gives an operation its [`Options`], and with a trigger its gate too.
macro_rules! with {
    ($operation:expr, $options:expr $(, $trigger:expr)?) => {{
        let mut operation = $operation.tag($options.tag);
        if let Some(timeout) = $options.timeout {
            operation = operation.timeout(timeout);
        }
        $(if let Some(value) = $options.gate {
            operation = operation.after_trigger($trigger, value);
        })?
        operation
    }};
}

/// A transfer that has its memory and is yet to be submitted.
struct Prepared {
    number: usize,
    plan: Option<Plan>,
    region: Region,
    offset: u64,
    signal: Option<u32>,
    trailer: Option<&'static [u8]>,
}

/// Gives a read or a write what was prepared for it.
macro_rules! prepared {
    ($operation:expr, $prepared:expr, $transfer:expr) => {{
        let mut operation = $operation.at($prepared.offset);
        if let Some(number) = $prepared.signal {
            operation = operation.then_signal(number);
        }
        if let Some(bytes) = $prepared.trailer {
            operation = operation.then_send(bytes);
        }
        if let Some(path) = $transfer.forbidden {
            operation = operation.forbid(path);
        }
        operation
    }};
}

/// A transfer's pieces, the plan for them, and the lengths of its source and its destination.
type Layout = (Vec<Piece>, Option<Plan>, [u64; 2]);

impl World {
    pub(super) fn port(&mut self, side: usize) -> &mut Port {
        self.sides[side].ports[0].as_mut().expect("the first port stays")
    }

    /// Does one random thing at a side. It leaves a slot of its port free, for a later receive.
    pub(super) fn act(&mut self, side: usize) {
        let has_room = self.port(side).room() > 4 && self.arena.used_bytes() < 3 << 20;
        match self.random.u8(if has_room { 0..32 } else { 23..32 }) {
            0..8 => self.request(side),
            8..14 => self.send(side),
            14..19 => {
                let longest = self.scenario.longest_message_bytes;
                let len = if one_in(&mut self.random, 4) { self.len(longest) } else { longest };
                self.receive(side, len);
            }
            19 => self.signal(side),
            20 => self.wait_for_signal(side),
            21 | 22 => self.update(side),
            23..27 => {
                let live = |&grant: &usize| {
                    self.model.grants[grant].side == side && !self.model.grants[grant].is_quiet
                };
                let grant =
                    (0..self.model.grants.len()).rev().filter(live).nth(self.random.usize(..2));
                if let Some(grant) = grant.filter(|_| self.port(side).room() > 1) {
                    self.revoke(grant);
                }
            }
            27..30 => {
                let count = self.model.ops.len();
                let tag = count.checked_sub(self.random.usize(1..=8));
                tag.filter(|&tag| self.model.ops[tag].side == side)
                    .inspect(|&tag| self.cancel(tag));
            }
            30 => self.sides[side].trigger.bump(),
            _ if one_in(&mut self.random, 4) => self.replace_second_port(side),
            _ => {}
        }
    }

    pub(super) fn cancel(&mut self, tag: usize) {
        let op = &mut self.model.ops[tag];
        if let (Outcome::Pending, Some(port)) =
            (op.outcome, &mut self.sides[op.side].ports[op.port])
        {
            port.cancel(op.token).unwrap();
            op.is_cancelled = true;
            self.trace(format_args!("cancel {tag}"));
        }
    }

    fn replace_second_port(&mut self, side: usize) {
        self.trace(format_args!("side {side} drops a port"));
        self.sides[side].ports[1] = Some(self.sides[side].stand.port(4));
        let is_its = |op: &&mut Op| (op.side, op.port, op.outcome) == (side, 1, Outcome::Pending);
        self.model.ops.iter_mut().filter(is_its).for_each(|op| op.outcome = Outcome::Orphaned);
    }

    fn sometimes(&mut self, count: u32) -> bool {
        !self.is_calm && one_in(&mut self.random, count)
    }

    fn options(&mut self, side: usize) -> Options {
        let longest_ns = pick(&mut self.random, &[MS / 10, 4 * MS]);
        Options {
            tag: self.model.ops.len() as u64,
            timeout: self.sometimes(6).then(|| Duration::from_nanos(self.random.u64(..longest_ns))),
            gate: self.sometimes(16).then(|| self.sides[side].trigger.value() + 1),
        }
    }

    fn record(
        &mut self,
        (side, port): (usize, usize),
        kind: Kind,
        options: Options,
        submitted: Result<Token, Rejected>,
    ) {
        self.trace(format_args!("side {side} submits {}: {kind:?}", options.tag));
        self.model.ops.push(Op {
            side,
            port,
            token: submitted.unwrap(),
            kind,
            is_cancelled: false,
            deadline_ns: options.timeout.map(|timeout| self.now_ns + timeout.as_nanos() as u64),
            outcome: Outcome::Pending,
        });
    }

    /// Short and long are about as likely as each other.
    fn len(&mut self, longest: u64) -> u64 {
        let longest = longest >> pick(&mut self.random, &[0, 0, 0, 1, 3, 6]);
        self.random.u64(..=longest)
    }

    fn region(&mut self, side: usize) -> Region {
        let regions = &self.sides[side].regions;
        let gpu = if self.is_calm { 0 } else { 2 * self.random.usize(..regions.len() / 2) };
        regions[gpu + usize::from(one_in(&mut self.random, 4))].clone()
    }

    fn region_for_transfer(&mut self, side: usize) -> Region {
        let region = self.region(side);
        let is_twin = |twin: &&Region| region.memory().exportable && twin.place() == region.place();
        self.sides[side].segmented.iter().find(is_twin).cloned().unwrap_or(region)
    }

    fn lot(&mut self, side: usize, region: &Region, len: u64, noise: Option<usize>) -> Lot {
        let skew = if one_in(&mut self.random, 4) { self.random.u64(..8) } else { 0 };
        let lot = self.arena.lot(side, region.place(), skew, len);
        if region.place() != Place::Host {
            let start = self.arena.address() + lot.start;
            self.fabric.declare_gpu(start..start + len);
        }
        noise.inspect(|&noise| self.arena.fill(lot, &NOISE[noise..][..len as usize]));
        lot
    }

    /// Adds a message of the next operation, as long as none before it and about `len`.
    fn message(&mut self, side: usize, mut len: u64, trails: Option<usize>) -> &'static [u8] {
        let messages = &mut self.model.messages[side];
        len -= if self.random.bool() { len % 4 } else { 0 };
        while messages.iter().any(|message| message.len == len) {
            len += 1;
        }
        let (op, noise) = (self.model.ops.len(), self.random.usize(..1 << 16));
        messages.push(model::Message { op, len, noise, trails, taken_by: None });
        messages[messages.len() - 1].bytes()
    }

    fn add_signal(&mut self, side: usize, trails: Option<usize>) -> u32 {
        let op = self.model.ops.len();
        self.model.signals[side].push(model::Signal { op, trails, is_seen: false });
        self.model.signals[side].len() as u32 - 1
    }

    pub(super) fn send(&mut self, side: usize) {
        let len = self.len(if self.is_calm { 100 } else { self.scenario.longest_message_bytes });
        let (bytes, options) = (self.message(side, len, None), self.options(side));
        let (region, number) = (self.region(side), self.model.messages[side].len() - 1);
        let (peer, trigger) =
            (self.sides[side].stand.peer.clone(), self.sides[side].trigger.clone());
        let mut lot = None;
        let message = match (self.random.u8(..3), self.sides[side].pool.take()) {
            (0, Ok(mut buf)) if bytes.len() as u64 <= BUF_BYTES => {
                buf.fill(bytes).unwrap();
                Message::new(&peer, buf)
            }
            (1, _) if bytes.len() <= Message::MAX_COPIED_BYTES => Message::bytes(&peer, bytes),
            _ => {
                let noise = self.model.messages[side][number].noise;
                let lot = lot.insert(self.lot(side, &region, bytes.len() as u64, Some(noise)));
                Message::new(&peer, region.slice(lot.range()))
            }
        };
        let submitted = self.port(side).submit(with!(message, options, &trigger));
        self.record((side, 0), Kind::Send(number, lot), options, submitted);
    }

    pub(super) fn receive(&mut self, side: usize, len: u64) {
        let (region, options) = (self.region(side), self.options(side));
        let (lot, peer) = (self.lot(side, &region, len, None), self.sides[side].stand.peer.clone());
        let element = if lot.start.is_multiple_of(4) { Element::U32 } else { Element::U8 };
        let element = self.sometimes(3).then_some(element);
        let mut receive = with!(Receive::new(region.slice(lot.range())), options);
        if let Some(element) = element {
            receive = receive.reduce(Reduce::Sum, element);
        }
        if self.random.bool() || self.port(side).has_backlog() {
            receive = receive.from(&peer);
        }
        let submitted = self.port(side).submit(receive);
        self.record((side, 0), Kind::Receive(lot, element), options, submitted);
    }

    fn signal(&mut self, side: usize) {
        let (number, options) = (self.add_signal(side, None), self.options(side));
        let (peer, trigger) =
            (self.sides[side].stand.peer.clone(), self.sides[side].trigger.clone());
        let submitted =
            self.port(side).submit(with!(Signal::raise(&peer, number), options, &trigger));
        self.record((side, 0), Kind::Signal(number), options, submitted);
    }

    /// For the peer's last signal, or for its next.
    fn wait_for_signal(&mut self, side: usize) {
        let number =
            (self.model.signals[1 - side].len() as u32).saturating_sub(self.random.u32(..2));
        let options = self.options(side);
        let submitted = self.port(side).submit(with!(Signal::wait(number, 1), options));
        self.record((side, 0), Kind::SignalWait(number), options, submitted);
    }

    pub(super) fn add_counter(&mut self, side: usize) {
        let lot = self.arena.lot(side, Place::Host, 0, 8);
        self.arena.fill(lot, &[0; 8]);
        let word = self.sides[side].regions[0].slice(lot.range());
        let grant = self.sides[side].stand.peer.grant(word, Rights::ATOMIC).unwrap();
        let remote = self.sides[1 - side].stand.peer.import(grant.descriptor()).unwrap();
        self.model.counters.push(Counter { lot, _grant: grant, remote, updates: 0 });
    }

    fn update(&mut self, side: usize) {
        let (options, found) = (self.options(side), self.counter(1 - side));
        let counter = &mut self.model.counters[1 - side];
        let (pair, remote) = (counter.updates, counter.remote.clone());
        let Some(amount) = 1u64.checked_shl(2 * pair) else { return };
        counter.updates += 1;
        let expected = one_in(&mut self.random, 3).then_some(found);
        let atomic = match expected {
            Some(expected) => Atomic::compare_swap(&remote, 0, expected, expected + amount),
            None => Atomic::fetch_add(&remote, 0, amount),
        };
        let trigger = self.sides[side].trigger.clone();
        let submitted = self.port(side).submit(with!(atomic, options, &trigger));
        self.record((side, 0), Kind::Atomic(pair, expected), options, submitted);
    }

    pub(super) fn revoke(&mut self, number: usize) {
        let side = self.model.grants[number].side;
        let (options, granted) = (self.options(side), &mut self.model.grants[number]);
        granted.is_revoking = true;
        let port = self.sides[side].ports[0].as_mut().unwrap();
        let submitted = port.submit(with!(Revoke::new(&granted.grant), options));
        self.record((side, 0), Kind::Revoke(number), options, submitted);
    }

    fn layout(&mut self) -> Layout {
        let bytes =
            self.len(if self.is_calm { 4000 } else { self.scenario.longest_transfer_bytes });
        let random = &mut self.random;
        let (mut pieces, mut plan) = (Vec::new(), None);
        match random.u8(..3) {
            0 => pieces.push(Piece { source: 0, destination: 0, len: bytes }),
            1 => {
                let layers = pick(random, &[1, 1, 2, 5, 30]);
                let len = (bytes / layers / pick(random, &[1, 3, 10, 100])).max(8);
                let count = bytes / layers / len + 1;
                let strides = [0, 1].map(|_| len + pick(random, &[0, 0, 8]));
                let mut pages = [0, 1].map(|_| (0..count as u32).collect::<Vec<_>>());
                if !one_in(random, 4) {
                    pages.iter_mut().for_each(|pages| random.shuffle(pages));
                }
                for layer in 0..layers {
                    let at = |end: usize, page| (layer * count + u64::from(page)) * strides[end];
                    let piece =
                        |(&from, &to)| Piece { source: at(0, from), destination: at(1, to), len };
                    pieces.extend(pages[0].iter().zip(&pages[1]).map(piece));
                }
                let grid = Pages::new(len).strides(strides[0], strides[1]);
                let grid = grid.layers(layers as u32, count * strides[0], count * strides[1]);
                plan = Some(grid.plan(&pages[0], &pages[1]).unwrap());
            }
            _ => {
                let (count, mut end) = (pick(random, &[2, 7, 100]), 0);
                for _ in 0..count {
                    let (len, destination) =
                        (random.u64(..=2 * bytes / count), end + random.u64(..3));
                    pieces.push(Piece { source: random.u64(..=bytes / 2), destination, len });
                    end = destination + len;
                }
                random.shuffle(&mut pieces);
                let ranges =
                    pieces.iter().map(|piece| (piece.source, piece.destination, piece.len));
                plan = Some(Plan::ranges(ranges).unwrap());
            }
        }
        let reach =
            |start: fn(&Piece) -> u64| pieces.iter().map(|p| start(p) + p.len).max().unwrap();
        let lens = [reach(|piece| piece.source), reach(|piece| piece.destination)];
        (pieces, plan, lens)
    }

    /// The peer makes a grant, and this side starts a few transfers under it.
    pub(super) fn request(&mut self, side: usize) {
        let (owner, count) = (1 - side, pick(&mut self.random, &[1, 1, 2, 3]));
        let is_scatter = count > 1 && self.sometimes(3);
        let far_region = self.region_for_transfer(owner);
        let mut ends = Vec::new();
        for _ in 0..count {
            let is_write = is_scatter || !one_in(&mut self.random, 3);
            let (layout, noise) = (self.layout(), self.random.usize(..1 << 16));
            let len = layout.2[usize::from(is_write)];
            let far = self.lot(owner, &far_region, len, (!is_write).then_some(noise));
            ends.push((layout, is_write, noise, far));
        }
        let range = ends[0].3.start..ends[count - 1].3.range().end;
        let (start, rights) = (range.start, Rights::READ | Rights::WRITE);
        let Ok(grant) = self.sides[owner].stand.peer.grant(far_region.slice(range), rights) else {
            return self.count("no grant");
        };
        let remote = self.sides[side].stand.peer.import(grant.descriptor()).unwrap();
        self.model.grants.push(Granted { side: owner, grant, is_revoking: false, is_quiet: false });
        let mut batch = Vec::new();
        for (at, ((pieces, plan, lens), is_write, noise, far)) in ends.into_iter().enumerate() {
            let (region, number) = (self.region_for_transfer(side), self.model.transfers.len());
            let near =
                self.lot(side, &region, lens[usize::from(!is_write)], is_write.then_some(noise));
            let signal = one_in(&mut self.random, 4).then(|| self.add_signal(side, Some(number)));
            let trailer = self.sometimes(4).then(|| {
                let len = self.len(900);
                self.message(side, len, Some(number))
            });
            let paths = [Path::Packed, Path::Packed, Path::Rdma, Path::GpuDirect, Path::Mapped];
            let forbidden = self.sometimes(8).then(|| pick(&mut self.random, &paths));
            self.model.transfers.push(model::Transfer {
                direction: if is_write { Direction::Write } else { Direction::Read },
                near,
                far,
                grant: self.model.grants.len() - 1,
                pieces,
                noise,
                forbidden,
                has_succeeded: false,
                had_landed: None,
            });
            batch.push(Prepared {
                number,
                plan,
                region,
                offset: far.start - start,
                signal,
                trailer,
            });
            if !is_scatter || at + 1 == count {
                // Only the port then keeps the plans and the descriptor alive.
                let descriptor = Arc::new((*remote.descriptor).clone());
                let remote = Remote { descriptor, ..remote.clone() };
                self.submit_transfers(side, &remote, &std::mem::take(&mut batch));
            }
        }
    }

    fn submit_transfers(&mut self, side: usize, remote: &Remote, batch: &[Prepared]) {
        let options = self.options(side);
        let has_room = self.sides[side].ports[1].as_ref().is_some_and(|p| p.room() > batch.len());
        let place = usize::from(has_room && self.sometimes(5));
        let super::Side { ports, trigger, .. } = &mut self.sides[side];
        let (port, transfers) = (ports[place].as_mut().unwrap(), &self.model.transfers);
        let mut writes = Vec::new();
        let mut submitted = None;
        for prepared in batch {
            let transfer = &transfers[prepared.number];
            let local = prepared.region.slice(transfer.near.range());
            if transfer.direction == Direction::Read {
                let read = match &prepared.plan {
                    Some(plan) => Read::plan(remote, local, plan),
                    None => Read::new(remote, local),
                };
                let read = with!(prepared!(read, prepared, transfer), options, trigger);
                submitted = Some(port.submit(read));
                continue;
            }
            let write = match &prepared.plan {
                Some(plan) => Write::plan(local, remote, plan),
                None => Write::new(local, remote),
            };
            writes.push(with!(prepared!(write, prepared, transfer), options, trigger));
        }
        let submitted = submitted.unwrap_or_else(|| match writes.len() {
            1 => port.submit(writes.remove(0)),
            _ => port.submit(Scatter::new(&writes).tag(options.tag)),
        });
        let kind = Kind::Transfers(batch[0].number..batch[0].number + batch.len());
        self.record((side, place), kind, options, submitted);
    }
}
