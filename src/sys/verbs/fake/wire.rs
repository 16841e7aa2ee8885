//! What the fake NICs do as time passes. The fabric's mutex owns it.
//!
//! A request is first *delivered* to the peer, and later *finished* at its sender. Each happens in
//! posting order, at a time that the seed chooses.

use super::Violation;
use super::state::{FIRST_PAIR_NUMBER, Pair, Phase, Set, State, Work};
use crate::sys::verbs::LinkLayer;
use crate::sys::verbs::provider::Event;
use crate::sys::verbs::work::{Access, Completion, Opcode, Segment, SendFlags};

const LOCAL_LENGTH_ERROR: u32 = 1;
const LOCAL_PROTECTION_ERROR: u32 = 4;
const REMOTE_INVALID_REQUEST: u32 = 9;
const REMOTE_ACCESS_ERROR: u32 = 10;
const REMOTE_OPERATION_ERROR: u32 = 11;
const RETRIES_EXCEEDED: u32 = 12;
const NOT_READY_RETRIES_EXCEEDED: u32 = 13;

/// A request's outcome so far: a failure is its completion's status.
type Status<T = ()> = Result<T, u32>;

fn is_working(pair: &Pair) -> bool {
    matches!(pair.phase, Phase::Ready | Phase::Stopping(_))
}

impl State {
    /// Mostly within 3 us, and now and then within 30.
    pub fn later(&mut self) -> u64 {
        let longest_ns = if self.random.u8(..) < 8 { 30_000 } else { 3_000 };
        let is_prompt = self.is_instant || self.lines.is_some();
        self.now_ns + if is_prompt { 0 } else { self.random.u64(..longest_ns) }
    }

    pub fn advance(&mut self, time_ns: u64) -> bool {
        self.now_ns += time_ns;
        if self.lines.is_some() {
            self.take_arrivals();
            return self.pairs.iter().any(|pair| !pair.sends.is_empty());
        }
        let count = self.live_pairs.len();
        let first = self.random.usize(..count.max(1));
        for place in (first..count).chain(0..first) {
            self.work(self.live_pairs[place]);
        }
        self.live_pairs.iter().any(|&pair| self.is_busy(pair))
    }

    fn is_busy(&self, index: usize) -> bool {
        let pair = &self.pairs[index];
        let is_stopping = matches!(pair.phase, Phase::Stopping(_));
        (is_stopping || !pair.sends.is_empty() || !pair.unplaced.is_empty())
            && !self.domains[pair.domain].is_dead
    }

    fn work(&mut self, index: usize) {
        if !self.is_busy(index) {
            return;
        }
        for _ in 0..self.random.u32(0..7).pow(2) {
            match self.random.u8(0..3) {
                0 => self.deliver(index),
                1 => self.finish(index),
                _ => self.place_one(index),
            };
        }
        match self.pairs[index].phase {
            Phase::Stopping(until_ns) if until_ns > self.now_ns => {}
            Phase::Stopping(_) | Phase::Flushed => self.flush(index, None),
            _ => self.time_out(index),
        }
    }

    /// Does all that a pair can do now.
    pub fn settle(&mut self, index: usize) {
        while self.deliver(index) || self.finish(index) {}
        if self.pairs[index].phase == Phase::Flushed {
            self.flush(index, None);
        }
    }

    /// The pair at the other end, if packets pass between the two and it knows this one.
    pub fn reach(&self, index: usize) -> Option<usize> {
        let aim = |from: usize| {
            let (path, nic) = (self.pairs[from].path?, &self.nics[self.pairs[from].nic]);
            let to = path.peer_number.checked_sub(FIRST_PAIR_NUMBER)? as usize;
            let target = self.pairs.get(to)?.nic;
            let has_gid = path.global.map(|to| Self::addresses(target).contains(&to.peer_gid));
            let is_addressed = match nic.spec.link_layer {
                LinkLayer::InfiniBand => {
                    path.peer_lid == self.lid(target) && has_gid != Some(false)
                }
                LinkLayer::Ethernet | LinkLayer::Efa => has_gid == Some(true),
            };
            let passes = !nic.is_lossy && !self.domains[self.pairs[from].domain].is_dead;
            (is_addressed && passes && nic.spec.network == self.nics[target].spec.network)
                .then_some(to)
        };
        let peer = aim(index)?;
        let keys = [index, peer].map(|pair| self.pairs[pair].partition_key);
        let shares_partition = (keys[0] ^ keys[1]) & 0x7fff == 0 && (keys[0] | keys[1]) > 0x7fff;
        (aim(peer)? == index && shares_partition).then_some(peer)
    }

    /// Whether the packets that hold a request's bytes are short enough to get through.
    fn fits(&self, index: usize, peer: usize, work: &Work) -> bool {
        let from = &self.pairs[if work.opcode == Opcode::Read { peer } else { index }];
        let packet_bytes = from.path.map_or(0, |path| path.mtu_bytes.min(work.segment.len));
        packet_bytes <= self.nics[from.nic].longest_packet_bytes
    }

    /// Fails the oldest request once the peer has been silent through all retries.
    fn time_out(&mut self, index: usize) {
        let pair = &self.pairs[index];
        let (Some(oldest), Some(path)) = (pair.sends.front(), pair.path) else { return };
        let needs_peer =
            pair.delivered == 0 || (oldest.opcode == Opcode::Read && oldest.doom.is_none());
        let serves = |peer| is_working(&self.pairs[peer]) && self.fits(index, peer, oldest);
        if self.reach(index).is_some_and(|peer| !needs_peer || serves(peer)) {
            self.pairs[index].stalled_since_ns = None;
            return;
        }
        let since_ns = *self.pairs[index].stalled_since_ns.get_or_insert(self.now_ns);
        let patience_ns = (4096u64 << path.ack_timeout) * (u64::from(path.retry_count) + 1);
        if self.now_ns - since_ns >= patience_ns {
            self.flush(index, Some(RETRIES_EXCEEDED));
        }
    }

    /// Takes the next request to the peer, if it may go now.
    pub fn deliver(&mut self, index: usize) -> bool {
        let pair = &self.pairs[index];
        let (Some(work), Some(path)) = (pair.sends.get(pair.delivered), pair.path) else {
            return false;
        };
        let (place, nic) = (pair.delivered, pair.nic);
        let (is_read, is_write) = (work.opcode == Opcode::Read, work.opcode == Opcode::Write);
        let must_wait = !is_working(pair)
            || work.due_ns > self.now_ns
            || (place > 0 && pair.sends[place - 1].doom.is_some())
            || (work.flags.contains(SendFlags::FENCE) && pair.reads_out > 0)
            || (is_read && pair.reads_out >= path.reads_out);
        let peer = self.reach(index).filter(|&peer| !must_wait && is_working(&self.pairs[peer]));
        let Some(peer) = peer.filter(|&peer| self.fits(index, peer, work)) else { return false };
        self.pairs[index].reads_out += u8::from(is_read);
        let planted = self.nics[nic].write_failure.take_if(|_| is_write);
        let doom = planted.or_else(|| self.execute(index, peer).err());
        let due_ns = self.later();
        let pair = &mut self.pairs[index];
        pair.delivered += 1;
        (pair.sends[place].doom, pair.sends[place].due_ns) = (doom, due_ns);
        if let Some(REMOTE_INVALID_REQUEST..=REMOTE_OPERATION_ERROR) = doom {
            self.fail_responder(peer);
        }
        true
    }

    fn wrong<T>(&mut self, violation: Violation, status: u32) -> Status<T> {
        self.violations.push(violation);
        Err(status)
    }

    fn local(&mut self, index: usize, segment: Segment, access: Access) -> Status<u64> {
        match self.resolve(index, segment, access) {
            Some(address) => Ok(address),
            None => self.wrong(Violation::BadLocalKey, LOCAL_PROTECTION_ERROR),
        }
    }

    /// The local key and real address of the remote side of the request at `place`.
    fn remote(&mut self, index: usize, place: usize, peer: usize) -> Status<(u32, u64)> {
        let work = &self.pairs[index].sends[place];
        let (key, len) = (work.remote_key ^ 1, work.segment.len);
        let range = Segment { address: work.remote_address, len, key };
        let is_read = work.opcode == Opcode::Read;
        let access = if is_read { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
        if !self.pairs[peer].shape.access.contains(access) {
            Err(REMOTE_INVALID_REQUEST)
        } else if len == 0 {
            Ok((key, 0))
        } else if !self.regions.contains_key(&key) {
            self.wrong(Violation::DeadRemoteKey, REMOTE_ACCESS_ERROR)
        } else {
            Ok((key, self.resolve(peer, range, access).ok_or(REMOTE_ACCESS_ERROR)?))
        }
    }

    /// The payload of the write or send at `place`.
    fn payload(&mut self, index: usize, place: usize) -> Status<Vec<u8>> {
        let work = &self.pairs[index].sends[place];
        let segment = work.segment;
        if work.flags.contains(SendFlags::INLINE) || segment.len == 0 {
            return Ok(work.bytes.clone());
        }
        let address = self.local(index, segment, Access::empty())?;
        Ok(self.fetch(address, segment.len))
    }

    fn execute(&mut self, index: usize, peer: usize) -> Status {
        let (pair, place) = (&self.pairs[index], self.pairs[index].delivered);
        let (Some(ours), Some(theirs)) = (pair.path, self.pairs[peer].path) else { return Ok(()) };
        let (opcode, len) = (pair.sends[place].opcode, pair.sends[place].segment.len);
        let longest = |pair: usize| self.nics[self.pairs[pair].nic].spec.max_message_bytes;
        if len > longest(index).min(longest(peer)) {
            return self.wrong(Violation::TooLong, LOCAL_LENGTH_ERROR);
        }
        if ours.first_packet != theirs.peer_first_packet || ours.mtu_bytes != theirs.mtu_bytes {
            return self.wrong(Violation::PathMismatch, REMOTE_INVALID_REQUEST);
        }
        match opcode {
            Opcode::Read if pair.reads_out > theirs.reads_in => {
                return self.wrong(Violation::ReadDepthExceeded, REMOTE_INVALID_REQUEST);
            }
            Opcode::Read => {
                self.remote(index, place, peer)?;
                self.place_all(peer);
            }
            Opcode::Write => {
                let bytes = self.payload(index, place)?;
                let (key, address) = self.remote(index, place, peer)?;
                if len > 0 {
                    self.defer(peer, key, address, bytes);
                }
            }
            Opcode::SendWithImmediate => {
                let bytes = self.payload(index, place)?;
                self.receive(peer, &bytes, self.pairs[index].sends[place].immediate)?;
                self.pairs[index].sends[place].bytes = bytes;
            }
        }
        Ok(())
    }

    fn receive(&mut self, index: usize, bytes: &[u8], immediate: u32) -> Status {
        let Some(&(id, room)) = self.pairs[index].receives.front() else {
            return self.wrong(Violation::ReceiverNotReady, NOT_READY_RETRIES_EXCEEDED);
        };
        let len = bytes.len() as u32;
        if len > room.len {
            return self.wrong(Violation::TooLong, REMOTE_INVALID_REQUEST);
        }
        if len > 0 {
            let address = self.local(index, room, Access::LOCAL_WRITE);
            self.store(address.or(Err(REMOTE_OPERATION_ERROR))?, bytes);
        }
        self.place_all(index);
        self.pairs[index].receives.pop_front();
        let (opcode, flags) = (Completion::RECEIVED, Completion::WITH_IMMEDIATE);
        let completion = Completion { id, opcode, flags, len, immediate, ..Completion::default() };
        self.report_receive(index, completion);
        Ok(())
    }

    /// Completes the oldest request, if its answer can come now.
    pub fn finish(&mut self, index: usize) -> bool {
        let pair = &self.pairs[index];
        let Some(work) = pair.sends.front().filter(|_| pair.delivered > 0) else { return false };
        let (id, flags, doom) = (work.id, work.flags, work.doom);
        let is_read = work.opcode == Opcode::Read;
        let is_answered = |&peer: &usize| {
            work.due_ns <= self.now_ns
                && (!is_read || doom.is_some() || is_working(&self.pairs[peer]))
        };
        let Some(peer) = self.reach(index).filter(is_answered) else { return false };
        match doom.map_or_else(|| self.conclude(index, peer), Err) {
            Ok(()) => {
                let pair = &mut self.pairs[index];
                pair.sends.pop_front();
                pair.delivered -= 1;
                pair.reads_out -= u8::from(is_read);
                pair.stalled_since_ns = None;
                self.succeed(index, id, flags);
            }
            Err(status) => self.flush(index, Some(status)),
        }
        true
    }

    /// The last accesses of the oldest request.
    fn conclude(&mut self, index: usize, peer: usize) -> Status {
        let work = &self.pairs[index].sends[0];
        let (opcode, segment) = (work.opcode, work.segment);
        if opcode == Opcode::Read {
            let (_, source) = self.remote(index, 0, peer)?;
            let destination = self.local(index, segment, Access::LOCAL_WRITE)?;
            let bytes = self.fetch(source, segment.len);
            self.store(destination, &bytes);
            return Ok(());
        }
        let again = self.payload(index, 0)?;
        if opcode == Opcode::SendWithImmediate && again != self.pairs[index].sends[0].bytes {
            self.violations.push(Violation::SourceChanged);
        }
        if !self.places_late {
            self.place_all(peer);
        }
        Ok(())
    }

    pub fn succeed(&mut self, index: usize, id: u64, flags: SendFlags) {
        match flags.contains(SendFlags::SIGNALLED) {
            true => self.report_send(index, id, Completion::SUCCESS),
            false => self.pairs[index].unreported += 1,
        }
    }

    /// Fails a pair for what came from outside: only an event tells why.
    pub fn fail_responder(&mut self, index: usize) {
        self.flush(index, None);
        let Set { domain, cookie, .. } = self.sets[self.pairs[index].set];
        self.raise(domain, Event::PairFatal(cookie));
    }

    /// Puts a pair in the error state, and fails all its requests: the oldest send with `cause`.
    pub fn flush(&mut self, index: usize, mut cause: Option<u32>) {
        self.place_all(index);
        let pair = &mut self.pairs[index];
        (pair.phase, pair.delivered, pair.reads_out) = (Phase::Flushed, 0, 0);
        // The two queues are flushed in any order relative to each other.
        loop {
            let pair = &mut self.pairs[index];
            if (pair.sends.is_empty() || self.random.bool())
                && let Some((id, _)) = pair.receives.pop_front()
            {
                let status = Completion::FLUSHED;
                self.report_receive(index, Completion { id, status, ..Completion::default() });
            } else if let Some(work) = pair.sends.pop_front() {
                self.report_send(index, work.id, cause.take().unwrap_or(Completion::FLUSHED));
            } else {
                return;
            }
        }
    }
}
