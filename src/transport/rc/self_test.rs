//! Before a NIC posts directly for anyone, it moves real bytes over a link to itself. A cold thread
//! runs it.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use super::VerbsNic;
use super::loopback::{Loopback, compare, pattern, store, until};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::batch::{Batch, Grid};
use crate::memory::span::Span;
use crate::sync::lock;
use crate::sys::os::event::Epoll;
use crate::sys::os::memory::Mapping;
use crate::sys::verbs::PortState;
use crate::transport::{Direction, Keyed, Lane, Link, Source};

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
    let memory = Mapping::anonymous(3 * PAGES * PAGE_BYTES)?;
    let source = Source::Host { address: memory.span().ptr as u64, len: memory.span().len as u64 };
    // SAFETY: The memory is reached only by pointer, and is dropped after its registration.
    let registration = unsafe { nic.register(source, true, true) }?;
    let mut links = Loopback::new(nic)?;
    messages(&mut links)?;
    pages(&mut links, memory.span(), [registration.local(), registration.remote()])?;
    wake_up(&mut links)?;
    links.stop()
}

/// Every other one takes the way of a lone message.
fn messages(links: &mut Loopback) -> Result<()> {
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
        links.until(ACTION, |ends| Ok(step(ends)?.inspect(|&all| arrived = all).is_some()))?;
    }
    Ok(())
}

/// Writes the first third of the memory to the second in reverse order, and reads that back
/// into the last.
fn pages(links: &mut Loopback, memory: Span, keys: [Keyed; 2]) -> Result<()> {
    let (len, third) = (PAGE_BYTES as u64, PAGES * PAGE_BYTES);
    let bytes = pattern(third);
    store(memory, &bytes);
    let pairs = Vec::from_iter((0..PAGES as u32).map(|page| [page, PAGES as u32 - 1 - page]));
    let steps = [(Direction::Write, "write pages"), (Direction::Read, "read pages")];
    for (step, (direction, action)) in (0..).zip(steps) {
        let (source, destination) = (step * third as u64, (step + 1) * third as u64);
        let grid = Grid { source, destination, source_stride: len, destination_stride: len, len };
        // SAFETY: The pages lie in the registration, which outlives the links.
        unsafe { links.transfer(action, direction, Batch::Pages(grid, &pairs), keys, true) }?;
    }
    compare("write and read pages", memory.skip(2 * third), &bytes)
}

/// Twice, since each request to arm a CQ has a number.
fn wake_up(links: &mut Loopback) -> Result<()> {
    const ACTION: &str = "wake a poller";
    let epoll = Epoll::new()?;
    links.0[1].wake_fds().iter().try_for_each(|&(fd, _)| epoll.add(fd, 0, false))?;
    for _ in 0..2 {
        links.until(ACTION, |[near, far]| Ok(near.vacant(Lane::Message).is_some() && far.arm()))?;
        links.0[0].send_now(0, &[]);
        until(ACTION, || {
            let mut is_woken = false;
            epoll.wait(Some(Duration::ZERO), |_| is_woken = true);
            Ok(is_woken)
        })?;
        links.0[1].disarm();
        links.until(ACTION, |[_, far]| Ok(far.arrived(Lane::Message).is_some()))?;
        links.0[1].release(Lane::Message);
    }
    Ok(())
}
