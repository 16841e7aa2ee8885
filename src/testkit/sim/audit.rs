//! The guarantees, checked at each completion and at the end. A broken one panics.
//!
//! Memory is poisoned at the first moment at which its owner is promised that it may reuse it.

use super::World;
use super::model::{Kind, NOISE, Op, Outcome};
use crate::error::Fault;
use crate::port::Completion;
use crate::reduce::Element;
use crate::shared::counters::{FAULT_NAMES, fault_index};
use crate::testkit::arena::{GUARD, Lot, is_all};
use crate::transport::Direction;

impl World {
    /// Takes in what a side's caller can see now.
    pub(super) fn observe(&mut self, side: usize) {
        for number in 0..self.model.signals[1 - side].len() {
            let count = self.sides[side].stand.workers.signals.get(number);
            assert!(count <= 1, "signal {number} was raised twice");
            let signal = &mut self.model.signals[1 - side][number];
            if count == 1 && !std::mem::replace(&mut signal.is_seen, true) {
                signal.trails.inspect(|&transfer| self.announce(transfer, "its signal"));
            }
        }
        let ports = self.sides[side].ports.iter_mut().flatten();
        let completions: Vec<_> = ports.flat_map(|port| port.drain()).collect();
        completions.into_iter().for_each(|done| self.complete(done));
    }

    fn complete(&mut self, done: Completion) {
        let tag = done.tag as usize;
        self.trace(format_args!("{tag} ends: {:?} {} {:?}", done.result, done.value, done.path));
        let op = &mut self.model.ops[tag];
        assert_eq!((op.outcome, op.token), (Outcome::Pending, done.token), "{tag} ended twice");
        op.outcome = done.result.map_or_else(Outcome::Failed, |()| Outcome::Succeeded(done.value));
        let (side, kind) = (op.side, op.kind.clone());
        if let Err(fault) = done.result {
            let op = &self.model.ops[tag];
            assert!(self.explains(op, fault), "{tag} failed for no reason: {op:?}");
            self.count(FAULT_NAMES[fault_index(fault)]);
        }
        match (kind, done.result) {
            (Kind::Send(number, lot), result) => {
                assert!(result.is_err() || done.value == self.model.messages[side][number].len);
                lot.into_iter().for_each(|lot| self.arena.close(lot));
            }
            (Kind::Receive(lot, element), Ok(())) => self.received(tag, lot, element, done.value),
            (Kind::Receive(lot, _), Err(fault)) => self.not_received(side, lot, fault),
            (Kind::Transfers(numbers), _) => {
                let pieces = self.model.transfers[numbers.clone()].iter().flat_map(|t| &t.pieces);
                let bytes: u64 = pieces.map(|piece| piece.len).sum();
                assert!(done.result.is_err() || done.value == bytes);
                numbers.for_each(|number| self.transferred(number, &done));
            }
            (Kind::SignalWait(number), Ok(())) => {
                assert!(self.model.signals[1 - side][number as usize].is_seen);
            }
            (Kind::Atomic(pair, _), Ok(())) => {
                assert_eq!(done.value >> (2 * pair) & 3, 0, "{tag} found its own addition");
            }
            (Kind::Revoke(grant), Ok(())) => self.end_grant(grant),
            _ => {}
        }
    }

    /// Whether something happened that may rightly end the operation so.
    fn explains(&self, op: &Op, fault: Fault) -> bool {
        let transfers = match &op.kind {
            Kind::Transfers(numbers) => &self.model.transfers[numbers.clone()],
            _ => &[],
        };
        let may_stall = self.scenario.has_short_deadline;
        match fault {
            Fault::Cancelled => op.is_cancelled,
            Fault::TimedOut => {
                op.deadline_ns.is_some_and(|at_ns| at_ns <= self.now_ns) || may_stall
            }
            Fault::Revoked => transfers
                .iter()
                .any(|transfer| self.model.grants[transfer.grant].is_revoking || self.is_ending),
            Fault::PathForbidden => transfers.iter().any(|transfer| transfer.forbidden.is_some()),
            Fault::TooShort { needed } => {
                matches!(op.kind, Kind::Receive(lot, _) if lot.len < needed)
            }
            Fault::Misaligned => matches!(op.kind, Kind::Receive(_, Some(Element::U32))),
            Fault::Abandoned => matches!(op.kind, Kind::Receive(..)),
            Fault::Gpu { .. } | Fault::Remote => self.scenario.gpu_failure.is_some(),
            Fault::LinkDown | Fault::ShutOut | Fault::Verbs { .. } | Fault::Os { .. } => {
                self.sides[op.side].had_outage || may_stall || self.is_ending
            }
            Fault::PeerClosed | Fault::PeerSilent | Fault::Shutdown => self.is_ending,
            _ => false,
        }
    }

    fn received(&mut self, tag: usize, lot: Lot, element: Option<Element>, len: u64) {
        let messages = &mut self.model.messages[1 - self.model.ops[tag].side];
        let message = messages.iter_mut().find(|message| message.len == len);
        let message = message.unwrap_or_else(|| panic!("{tag} got a message that nobody sent"));
        assert_eq!(message.taken_by.replace(tag), None, "{tag} got a message a second time");
        let mut expected = message.bytes().to_vec();
        match element {
            None => {}
            Some(Element::U8) => expected.iter_mut().for_each(|x| *x = x.wrapping_add(GUARD)),
            Some(_) => expected.as_chunks_mut().0.iter_mut().for_each(|x| {
                let before = u32::from_ne_bytes([GUARD; 4]);
                *x = u32::from_ne_bytes(*x).wrapping_add(before).to_ne_bytes();
            }),
        }
        expected.resize(lot.len as usize, GUARD);
        assert!(self.arena.look(lot, |bytes| bytes == expected), "{tag} got the wrong bytes");
        self.arena.close(lot);
        message.trails.inspect(|&transfer| self.announce(transfer, "its trailing message"));
        self.model.needed_bytes[self.model.ops[tag].side] = 0;
        self.count(if element.is_some() { "reduction" } else { "message" });
    }

    fn not_received(&mut self, side: usize, lot: Lot, fault: Fault) {
        if let Fault::TooShort { needed } = fault {
            self.model.needed_bytes[side] = needed;
        }
        let may_have_begun = match fault {
            Fault::TooShort { .. } | Fault::Misaligned | Fault::Cancelled => false,
            Fault::TimedOut => self.scenario.has_short_deadline,
            _ => true,
        };
        assert!(may_have_begun || self.arena.look(lot, |bytes| is_all(bytes, GUARD)));
        self.model.spoilt_receives[side] +=
            usize::from(may_have_begun && fault != Fault::Abandoned);
        self.arena.close(lot);
    }

    fn transferred(&mut self, number: usize, done: &Completion) {
        let transfer = &mut self.model.transfers[number];
        transfer.has_succeeded = done.result.is_ok();
        let (near, is_read) = (transfer.near, transfer.direction == Direction::Read);
        if transfer.has_succeeded {
            let is_empty = transfer.pieces.iter().all(|piece| piece.len == 0);
            assert!(is_empty || done.path.is_none() || done.path != transfer.forbidden);
            self.announce(number, "its success");
            done.path.inspect(|path| self.count(path.name()));
        }
        if is_read {
            self.close_destination(number);
        }
        self.arena.close(near);
    }

    /// Someone has been told that a transfer is whole, so its target reuses the memory.
    fn announce(&mut self, number: usize, by: &str) {
        assert!(self.close_destination(number), "transfer {number} had not landed before {by}");
        self.arena.close(self.model.transfers[number].far);
    }

    /// Says whether all of a transfer's bytes had landed when its destination closed.
    fn close_destination(&mut self, number: usize) -> bool {
        let transfer = &mut self.model.transfers[number];
        let lot = transfer.destination();
        let had_landed = transfer.had_landed.unwrap_or_else(|| {
            let mut expected = vec![GUARD; lot.len as usize];
            for piece in &transfer.pieces {
                let (from, len) = (transfer.noise + piece.source as usize, piece.len as usize);
                expected[piece.destination as usize..][..len]
                    .copy_from_slice(&NOISE[from..][..len]);
            }
            let is_fair = |(&got, &wanted): (&u8, &u8)| got == wanted || got == GUARD;
            self.arena.look(lot, |bytes| {
                let is_whole = bytes == expected;
                let is_fair =
                    is_whole || is_all(bytes, GUARD) || bytes.iter().zip(&expected).all(is_fair);
                assert!(is_fair, "transfer {number} put a wrong byte in its destination");
                is_whole
            })
        });
        transfer.had_landed = Some(had_landed);
        assert!(
            had_landed || !transfer.has_succeeded,
            "transfer {number} succeeded and had not landed"
        );
        self.arena.close(lot);
        had_landed
    }

    /// No byte of this grant may land any more.
    pub(super) fn end_grant(&mut self, grant: usize) {
        self.model.grants[grant].is_quiet = true;
        for number in 0..self.model.transfers.len() {
            let transfer = &self.model.transfers[number];
            let far = transfer.far;
            if transfer.grant == grant {
                if transfer.direction == Direction::Write {
                    self.close_destination(number);
                }
                self.arena.close(far);
            }
        }
    }

    pub(super) fn counter(&self, side: usize) -> u64 {
        let read = |bytes: &[u8]| u64::from_ne_bytes(bytes.try_into().unwrap());
        self.arena.look(self.model.counters[side].lot, read)
    }

    /// Once a side's last message has been received, all that it sent before must be there.
    pub(super) fn check_nothing_is_lost(&self, side: usize) {
        let model = &self.model;
        let is_lost = |message: &&super::model::Message| {
            model.ops[message.op].has_succeeded() && message.taken_by.is_none()
        };
        let lost = model.messages[side].iter().filter(is_lost).count();
        assert!(lost <= model.spoilt_receives[1 - side], "side {side} lost {lost} messages");
        for (number, signal) in model.signals[side].iter().enumerate() {
            let grant =
                signal.trails.map(|transfer| &model.grants[model.transfers[transfer].grant]);
            let is_owed = model.ops[signal.op].has_succeeded()
                && grant.is_none_or(|grant| !grant.is_revoking);
            assert!(signal.is_seen || !is_owed, "side {side} lost signal {number}");
        }
    }

    /// At the end, however it came.
    pub(super) fn check_history(&self, side: usize) {
        let (ops, messages) = (&self.model.ops, &self.model.messages[side]);
        let sends = messages.iter().filter(|message| message.trails.is_none());
        assert!(sends.clone().filter_map(|message| message.taken_by).is_sorted(), "out of order");
        for message in sends.filter(|message| message.taken_by.is_some()) {
            assert!(ops[message.op].has_succeeded(), "{} failed and was received", message.op);
        }
        for (tag, op) in ops.iter().enumerate().filter(|(_, op)| op.side == side) {
            match (&op.kind, op.outcome) {
                (&Kind::Atomic(pair, expected), outcome) => {
                    let times = self.counter(1 - side) >> (2 * pair) & 3;
                    let is_right = match outcome {
                        Outcome::Succeeded(found) => {
                            times == u64::from(expected.is_none_or(|expected| expected == found))
                        }
                        _ => times <= 1,
                    };
                    assert!(is_right, "{tag} was applied {times} times");
                }
                (&Kind::Signal(number), Outcome::Failed(_)) => {
                    assert!(!self.model.signals[side][number as usize].is_seen);
                }
                _ => {}
            }
        }
    }
}
