//! The calls that a link makes on its fake queues. They check and enqueue; the wire does the work.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, MutexGuard};

use super::device::{FakeDevice, refuse};
use super::state::{Bell, FIRST_PAIR_NUMBER, Pair, Phase, Set, State, Work};
use super::{FakeFabric, Violation, cost};
use crate::sys::os::clock;
use crate::sys::verbs::LinkLayer;
use crate::sys::verbs::provider::{PairShape, Path, Queues, Refused, Shape, Stopper};
use crate::sys::verbs::work::{Completion, Opcode, ReceiveRequest, SendFlags, SendRequest};

pub(super) struct FakeQueues {
    set: usize,
    first_pair: usize,
    bell: Arc<Bell>,
    device: Arc<FakeDevice>,
}

/// What mlx5 locks for queues of this shape. Their doorbell records share a page.
fn locked_bytes(shape: &Shape) -> u64 {
    let ring = |entries: u32, entry_bytes: u32| {
        (u64::from(entries) * u64::from(entry_bytes)).next_power_of_two()
    };
    let pair = |pair: &PairShape| {
        let request_bytes = (192 + 4 + pair.inline_bytes).next_multiple_of(64);
        (ring(pair.send_depth, request_bytes) + ring(pair.receive_depth, 16)).next_multiple_of(4096)
    };
    shape.pairs.iter().map(pair).sum::<u64>()
        + ring(shape.completion_depth() + 1, 64).max(4096)
        + 4096
}

impl FakeQueues {
    pub fn new(device: Arc<FakeDevice>, shape: &Shape) -> io::Result<Self> {
        let mut state = device.fabric.state();
        state.take_command(device.domain)?;
        let (nic, domain) = (&mut state.nics[device.nic], device.domain);
        let depths = 1..=nic.spec.limits.max_queue_depth;
        let fits = |pair: &PairShape| {
            depths.contains(&pair.send_depth) && depths.contains(&pair.receive_depth)
        };
        let Some(&partition_key) = nic.spec.partition_keys.get(usize::from(shape.partition_index))
        else {
            return refuse(libc::EINVAL);
        };
        if !shape.pairs.iter().all(fits)
            || shape.completion_depth() > nic.spec.limits.max_completion_depth
        {
            return refuse(libc::EINVAL);
        }
        let (locked_bytes, inline_bytes) = (locked_bytes(shape), nic.spec.inline_bytes);
        if !nic.lock(locked_bytes) {
            return refuse(libc::ENOMEM);
        }
        let (set, bell) = (state.sets.len(), Arc::<Bell>::default());
        let first_pair = state.pairs.len();
        let pairs = first_pair..first_pair + shape.pairs.len();
        state.live_pairs.extend(pairs.clone());
        state.sets.push(Set {
            pairs,
            domain,
            cookie: shape.cookie,
            completions: VecDeque::new(),
            depth: shape.completion_depth() as usize,
            is_broken: false,
            is_armed: false,
            bell: bell.clone(),
            locked_bytes,
        });
        state.pairs.extend(shape.pairs.iter().map(|&wanted| Pair {
            set,
            nic: device.nic,
            domain,
            shape: PairShape { inline_bytes: wanted.inline_bytes.min(inline_bytes), ..wanted },
            partition_key,
            phase: Phase::Unconnected,
            path: None,
            sends: VecDeque::new(),
            delivered: 0,
            reads_out: 0,
            launched: 0,
            reads_launched: 0,
            unreported: 0,
            used_sends: 0,
            used_receives: 0,
            receives: VecDeque::new(),
            unplaced: Vec::new(),
            stalled_since_ns: None,
        }));
        drop(state);
        Ok(Self { set, first_pair, bell, device })
    }

    /// The state, and the pair's index in it.
    fn locate(&self, pair: usize) -> (MutexGuard<'_, State>, usize) {
        (self.device.fabric.state(), self.first_pair + pair)
    }
}

struct FakeStopper {
    fabric: FakeFabric,
    first_pair: usize,
}

impl FakeStopper {
    fn command(&self, pair: usize, act: impl FnOnce(&mut State, usize)) -> io::Result<()> {
        let hook = self.fabric.state().stop_hook.clone();
        hook.inspect(|hook| hook());
        let (state, pair) = (&mut *self.fabric.state(), self.first_pair + pair);
        state.take_command(state.pairs[pair].domain)?;
        if state.pairs[pair].phase != Phase::Gone {
            act(state, pair);
        }
        Ok(())
    }
}

impl Stopper for FakeStopper {
    fn stop(&self, pair: usize) -> io::Result<()> {
        self.command(pair, |state, pair| match state.pairs[pair].phase {
            Phase::Ready if !state.is_instant && state.lines.is_none() => {
                state.pairs[pair].phase = Phase::Stopping(state.later());
            }
            Phase::Stopping(_) => {}
            _ => state.flush(pair, None),
        })
    }

    fn reset(&self, pair: usize) -> io::Result<()> {
        self.command(pair, State::abandon)
    }
}

impl State {
    /// A NIC that has died refuses every command of those who had it open, even once it is back.
    pub fn take_command(&self, domain: usize) -> io::Result<()> {
        if self.domains[domain].is_dead { refuse(libc::EIO) } else { Ok(()) }
    }

    fn violate(&mut self, violation: Violation, errno: i32) -> Result<(), Refused> {
        self.violations.push(violation);
        Err(Refused { errno })
    }

    /// Counts a request towards a refusal that the test has asked for.
    fn admit(&mut self, pair: usize) -> Result<(), Refused> {
        let left = &mut self.nics[self.pairs[pair].nic].posts_left;
        let is_refused = *left == Some(0);
        *left = left.and_then(|left| left.checked_sub(1));
        if is_refused { Err(Refused { errno: libc::ENOMEM }) } else { Ok(()) }
    }

    /// # Safety
    ///
    /// As for [`Queues::post_send`].
    unsafe fn take_send(&mut self, index: usize, request: &SendRequest) -> Result<(), Refused> {
        self.admit(index)?;
        let &SendRequest { id, opcode, flags, immediate, remote_address, remote_key, .. } = request;
        // SAFETY: The caller vouches for the segment, if there is one.
        let segment = (request.segment_count > 0).then(|| unsafe { *request.segments });
        let (pair, is_inline) = (&mut self.pairs[index], flags.contains(SendFlags::INLINE));
        let len = segment.map_or(0, |segment| segment.len);
        if matches!(pair.phase, Phase::Unconnected | Phase::Gone)
            || request.segment_count != i32::from(len > 0)
            || (is_inline && (opcode == Opcode::Read || len > pair.shape.inline_bytes))
        {
            return self.violate(Violation::MalformedRequest, libc::EINVAL);
        }
        if pair.used_sends == pair.shape.send_depth {
            return self.violate(Violation::QueueOverflow, libc::ENOMEM);
        }
        pair.used_sends += 1;
        let is_ready = pair.phase == Phase::Ready;
        if !is_ready && !self.nics[pair.nic].spec.flushes_late_sends {
            return Ok(());
        }
        if self.is_instant
            && is_ready
            && opcode != Opcode::SendWithImmediate
            && pair.sends.is_empty()
        {
            self.succeed(index, id, flags);
            return Ok(());
        }
        let (segment, mut bytes) = (segment.unwrap_or_default(), Vec::new());
        if is_inline && len > 0 {
            if self.is_gpu(segment.address, len.into()) {
                return self.violate(Violation::InlineFromGpu, libc::EFAULT);
            }
            // SAFETY: The caller vouches for the memory, and inline data is addressed by pointer.
            bytes.extend(unsafe {
                std::slice::from_raw_parts(segment.address as *const u8, len as _)
            });
        }
        // What is posted to a stopped pair never starts.
        let due_ns = if is_ready { self.later() } else { u64::MAX };
        self.pairs[index].sends.push_back(Work {
            id,
            opcode,
            flags,
            immediate,
            segment,
            remote_address,
            remote_key,
            bytes,
            due_ns,
            doom: None,
        });
        if self.is_instant {
            self.settle(index);
        }
        Ok(())
    }

    /// Ends a pair's work with no completions. What has arrived still lands first.
    fn abandon(&mut self, index: usize) {
        self.place_all(index);
        let pair = &mut self.pairs[index];
        (pair.phase, pair.delivered) = (Phase::Gone, 0);
        (pair.sends, pair.receives) = Default::default();
        self.sets[pair.set].completions.retain(|reported| reported.pair != index);
    }
}

impl Queues for FakeQueues {
    fn number(&self, pair: usize) -> u32 {
        FIRST_PAIR_NUMBER + (self.first_pair + pair) as u32
    }

    fn inline_bytes(&self, pair: usize) -> u32 {
        let (state, pair) = self.locate(pair);
        state.pairs[pair].shape.inline_bytes
    }

    fn connect(&mut self, pair: usize, path: &Path) -> io::Result<()> {
        let (mut state, pair) = self.locate(pair);
        state.take_command(self.device.domain)?;
        let (spec, gids) = (&state.nics[self.device.nic].spec, state.gids(self.device.nic));
        let is_addressed = match path.global {
            Some(route) => gids.iter().any(|gid| gid.index == route.gid_index),
            None => spec.link_layer == LinkLayer::InfiniBand,
        };
        if !is_addressed
            || state.pairs[pair].phase != Phase::Unconnected
            || path.mtu_bytes > spec.mtu_bytes
            || u32::from(path.reads_out) > spec.limits.max_reads_out
            || u32::from(path.reads_in) > spec.limits.max_reads_in
        {
            return refuse(libc::EINVAL);
        }
        (state.pairs[pair].phase, state.pairs[pair].path) = (Phase::Ready, Some(*path));
        Ok(())
    }

    fn stopper(&self) -> Arc<dyn Stopper> {
        Arc::new(FakeStopper { fabric: self.device.fabric.clone(), first_pair: self.first_pair })
    }

    unsafe fn post_send(
        &mut self,
        pair: usize,
        mut chain: *mut SendRequest,
    ) -> Result<(), Refused> {
        let (mut state, pair) = self.locate(pair);
        let before = state.pairs[pair].sends.len();
        // SAFETY: The caller vouches for the chain.
        while let Some(request) = unsafe { chain.as_ref() } {
            // SAFETY: As above.
            unsafe { state.take_send(pair, request) }?;
            chain = request.next;
        }
        if state.lines.is_some() {
            cost::posted(state.pairs[pair].sends.len() - before);
            let rung_ns = clock::precise_ns();
            state.pairs[pair].sends.range_mut(before..).for_each(|work| work.due_ns = rung_ns);
            state.launch(pair, rung_ns);
        }
        Ok(())
    }

    /// A receive rings no doorbell, so one that is posted to a flushed pair stays until a `stop`.
    unsafe fn post_receive(
        &mut self,
        pair: usize,
        mut chain: *mut ReceiveRequest,
    ) -> Result<(), Refused> {
        let (mut state, index) = self.locate(pair);
        // SAFETY: The caller vouches for the chain.
        while let Some(request) = unsafe { chain.as_ref() } {
            state.admit(index)?;
            let pair = &mut state.pairs[index];
            if pair.used_receives == pair.shape.receive_depth {
                return state.violate(Violation::QueueOverflow, libc::ENOMEM);
            }
            // SAFETY: As above.
            let segment = (request.segment_count > 0).then(|| unsafe { *request.segments });
            pair.used_receives += 1;
            pair.receives.push_back((request.id, segment.unwrap_or_default()));
            chain = request.next;
        }
        Ok(())
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Option<usize> {
        let state = &mut *self.device.fabric.state();
        let set = &mut state.sets[self.set];
        if set.is_broken {
            return None;
        }
        let count = completions.len().min(set.completions.len());
        for (slot, reported) in completions.iter_mut().zip(set.completions.drain(..count)) {
            state.pairs[reported.pair].used_sends -= reported.sends;
            state.pairs[reported.pair].used_receives -= reported.receives;
            *slot = reported.completion;
        }
        if state.lines.is_some() {
            cost::polled(count);
        }
        Some(count)
    }

    fn arm(&mut self) -> Result<(), Refused> {
        self.device.fabric.state().sets[self.set].is_armed = true;
        Ok(())
    }

    fn clear(&mut self) {
        self.device.fabric.state().sets[self.set].bell.set(false);
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.bell.fd(&self.device.fabric.state())
    }
}

impl Drop for FakeQueues {
    fn drop(&mut self) {
        let state = &mut *self.device.fabric.state();
        let pairs = state.sets[self.set].pairs.clone();
        pairs.clone().for_each(|pair| state.abandon(pair));
        state.live_pairs.retain(|pair| !pairs.contains(pair));
        state.sets[self.set].bell = Arc::default();
        state.nics[self.device.nic].locked_bytes -= state.sets[self.set].locked_bytes;
    }
}
