//! Before a NIC posts directly for anyone, it moves real bytes over a link to itself. A cold thread
//! runs it.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Endpoint, VerbsLink, VerbsNic};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::batch::{Batch, Grid};
use crate::memory::span::Span;
use crate::sync::lock;
use crate::sys::copy::copy_shared;
use crate::sys::os::event::Epoll;
use crate::sys::os::memory::Mapping;
use crate::sys::verbs::PortState;
use crate::transport::{Direction, Keyed, Lane, Link, OneSided, Source};

/// For each step. A NIC takes microseconds, but the machine may be busy.
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_micros(20);

/// Inside a CQE, inline in one block and in several, and by address.
const MESSAGE_BYTES: [usize; 5] = [16, 32, 40, 200, 2048];
/// Enough for the send queue, the receive queue and the CQ of a default link to wrap.
const MESSAGES: usize = 1100;

const PAGE_BYTES: usize = 512;
const PAGES: usize = 32;

/// Does nothing unless `verbs.direct` is on, or once the NIC has passed. A port that is not active
/// makes no link, so it is tested by a later call.
pub(crate) fn self_test(nic: &Arc<VerbsNic>) -> Result<()> {
    if !nic.settings.direct {
        return Ok(());
    }
    let failed = |kind, cause: &dyn Display| {
        Error::new(kind, format_args!("post directly on {}", nic.name()), cause)
            .remedy("set verbs.direct = false, or choose other NICs")
    };
    let mut has_passed = lock(&nic.has_passed_self_test);
    if *has_passed {
        return Ok(());
    }
    nic.device.check_direct().map_err(|cause| failed(ErrorKind::Unsupported, &cause))?;
    if nic.device.port(nic.port).is_ok_and(|port| port.state != PortState::Active) {
        return Ok(());
    }
    run(nic)
        .map_err(|error| failed(error.kind(), &format_args!("its self-test failed ({error})")))?;
    *has_passed = true;
    Ok(())
}

fn run(nic: &Arc<VerbsNic>) -> Result<()> {
    let (near, far) = (Endpoint::new(nic)?, Endpoint::new(nic)?);
    let addresses = [near.address(), far.address()];
    let memory = Mapping::anonymous(3 * PAGES * PAGE_BYTES)?;
    let source = Source::Host { address: memory.span().ptr as u64, len: memory.span().len as u64 };
    // SAFETY: The memory is reached only by pointer, and is dropped after its registration.
    let registration = unsafe { nic.register(source, true, true) }?;
    let mut links = Loopback([near.connect(&addresses[1])?, far.connect(&addresses[0])?]);
    links.messages()?;
    links.pages(memory.span(), [registration.local(), registration.remote()])?;
    links.wake_up()?;
    links.0.iter_mut().for_each(Link::shut);
    until("stop a link", || Ok(links.0.iter_mut().all(Link::is_quiet)))
}

/// The first end sends, writes and reads.
struct Loopback([VerbsLink; 2]);

impl Loopback {
    fn until(
        &mut self,
        action: &str,
        mut step: impl FnMut(&mut [VerbsLink; 2]) -> Result<bool>,
    ) -> Result<()> {
        until(action, || {
            for link in &mut self.0 {
                let outcome = link.flush().and(link.poll());
                outcome.map_err(|fault| Error::new(ErrorKind::Verbs, action, fault))?;
            }
            step(&mut self.0)
        })
    }

    /// Every other one takes the way of a lone message.
    fn messages(&mut self) -> Result<()> {
        const ACTION: &str = "send messages";
        let all = pattern(MESSAGES + MESSAGE_BYTES[4]);
        let message = |number: usize| &all[number..][..MESSAGE_BYTES[number % MESSAGE_BYTES.len()]];
        let (mut sent, mut taken) = (0, 0);
        let mut step = |[near, far]: &mut [super::VerbsLink; 2]| -> Result<_> {
            let taken_before = taken;
            while let Some(slot) = near.vacant(Lane::Message).filter(|_| sent < MESSAGES) {
                let bytes = message(sent);
                match bytes.split_first_chunk().filter(|_| sent % 2 == 0 && bytes.len() < 1024) {
                    Some((&head, rest)) => _ = near.send_now(u64::from_ne_bytes(head), rest),
                    None => {
                        store(slot, bytes);
                        near.publish(Lane::Message, bytes.len());
                    }
                }
                sent += 1;
            }
            while let Some(slot) = far.arrived(Lane::Message).filter(|_| taken < MESSAGES) {
                compare(ACTION, slot, message(taken))?;
                far.release(Lane::Message);
                taken += 1;
            }
            Ok((taken > taken_before).then_some(taken))
        };
        // Each message that arrives renews the patience.
        let mut arrived = 0;
        while arrived < MESSAGES {
            self.until(ACTION, |links| Ok(step(links)?.inspect(|&all| arrived = all).is_some()))?;
        }
        Ok(())
    }

    /// Writes the first third of the memory to the second in reverse order, and reads that back
    /// into the last.
    fn pages(&mut self, memory: Span, [local, remote]: [Keyed; 2]) -> Result<()> {
        let (len, third) = (PAGE_BYTES as u64, PAGES * PAGE_BYTES);
        let bytes = pattern(third);
        store(memory, &bytes);
        let pairs = Vec::from_iter((0..PAGES as u32).map(|page| [page, PAGES as u32 - 1 - page]));
        let steps = [(Direction::Write, "write pages"), (Direction::Read, "read pages")];
        for (step, (direction, action)) in (0..).zip(steps) {
            let (source, destination) = (step * third as u64, (step + 1) * third as u64);
            let grid =
                Grid { source, destination, source_stride: len, destination_stride: len, len };
            let mut rest = Batch::Pages(grid, &pairs);
            self.until(action, |[near, _]| {
                // SAFETY: The pages lie in the registration, which outlives the links.
                rest = rest.skip(unsafe { near.post(direction, rest, local, remote, true) });
                Ok(rest.count() == 0)
            })?;
            self.0[0].name_posted(step);
            self.until(action, |[near, _]| Ok(near.next_completed().is_some()))?;
            self.fence(action)?;
        }
        compare("write and read pages", memory.skip(2 * third), &bytes)
    }

    fn fence(&mut self, action: &str) -> Result<()> {
        self.until(action, |[near, _]| Ok(near.vacant(Lane::Bulk).is_some()))?;
        self.0[0].publish_fence(8);
        self.until(action, |[_, far]| Ok(far.arrived(Lane::Bulk).is_some()))?;
        self.0[1].release(Lane::Bulk);
        Ok(())
    }

    /// Twice, since each request to arm a CQ has a number.
    fn wake_up(&mut self) -> Result<()> {
        const ACTION: &str = "wake a poller";
        let epoll = Epoll::new()?;
        self.0[1].wake_fds().iter().try_for_each(|&(fd, _)| epoll.add(fd, 0, false))?;
        for _ in 0..2 {
            self.until(
                ACTION,
                |[near, far]| Ok(near.vacant(Lane::Message).is_some() && far.arm()),
            )?;
            self.0[0].send_now(0, &[]);
            until(ACTION, || {
                let mut is_woken = false;
                epoll.wait(Some(Duration::ZERO), |_| is_woken = true);
                Ok(is_woken)
            })?;
            self.0[1].disarm();
            self.until(ACTION, |[_, far]| Ok(far.arrived(Lane::Message).is_some()))?;
            self.0[1].release(Lane::Message);
        }
        Ok(())
    }
}

fn until(action: &str, mut step: impl FnMut() -> Result<bool>) -> Result<()> {
    // Pauses are counted in place of time, so that a process that was frozen still gets its answer.
    let mut waited = Duration::ZERO;
    while !step()? {
        if waited > PATIENCE {
            return Err(Error::new(ErrorKind::TimedOut, action, "the NIC does not answer"));
        }
        let start = Instant::now();
        std::thread::sleep(PAUSE);
        waited += start.elapsed().min(PATIENCE / 100);
    }
    Ok(())
}

/// Its period is a prime, so that no two pages are the same.
fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + 1) as u8).collect()
}

fn store(to: Span, bytes: &[u8]) {
    // SAFETY: The span is a vacant slot or the test's own memory, and `first` checks its length.
    unsafe { copy_shared(bytes.as_ptr(), to.first(bytes.len()).ptr, bytes.len()) }
}

fn compare(action: &str, span: Span, expected: &[u8]) -> Result<()> {
    let mut found = vec![0; span.len];
    // SAFETY: The span is an arrived slot or the test's own memory.
    unsafe { copy_shared(span.ptr, found.as_mut_ptr(), span.len) };
    let wrong = || Error::new(ErrorKind::Verbs, action, "wrong bytes arrived");
    (found == expected).then_some(()).ok_or_else(wrong)
}
