//! A link from a NIC to itself, over which a cold thread checks the NIC with real bytes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Endpoint, VerbsLink, VerbsNic};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::batch::Batch;
use crate::memory::span::Span;
use crate::sys::copy::copy_shared;
use crate::transport::{Direction, Keyed, Lane, Link, OneSided};

/// For each step. A NIC takes microseconds, but the machine may be busy.
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_micros(20);

/// The first end sends, writes and reads.
pub(super) struct Loopback(pub [VerbsLink; 2]);

impl Loopback {
    pub fn new(nic: &Arc<VerbsNic>) -> Result<Self> {
        let (near, far) = (Endpoint::new(nic)?, Endpoint::new(nic)?);
        let addresses = [near.address(), far.address()];
        Ok(Self([near.connect(&addresses[1])?, far.connect(&addresses[0])?]))
    }

    pub fn until(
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

    /// Returns once the bytes have landed.
    ///
    /// # Safety
    ///
    /// As for [`OneSided::post`], for as long as this lives.
    pub unsafe fn transfer(
        &mut self,
        action: &str,
        direction: Direction,
        mut rest: Batch<'_>,
        [local, remote]: [Keyed; 2],
        local_is_host: bool,
    ) -> Result<()> {
        self.until(action, |[near, _]| {
            // SAFETY: The caller's promise.
            rest = rest.skip(unsafe { near.post(direction, rest, local, remote, local_is_host) });
            Ok(rest.count() == 0)
        })?;
        self.0[0].name_posted(0);
        self.until(action, |[near, _]| Ok(near.next_completed().is_some()))?;
        self.fence(action)
    }

    fn fence(&mut self, action: &str) -> Result<()> {
        self.until(action, |[near, _]| Ok(near.vacant(Lane::Bulk).is_some()))?;
        self.0[0].publish_fence(8);
        self.until(action, |[_, far]| Ok(far.arrived(Lane::Bulk).is_some()))?;
        self.0[1].release(Lane::Bulk);
        Ok(())
    }

    pub fn stop(mut self) -> Result<()> {
        self.0.iter_mut().for_each(Link::shut);
        until("stop a link", || Ok(self.0.iter_mut().all(Link::is_quiet)))
    }
}

pub(super) fn until(action: &str, mut step: impl FnMut() -> Result<bool>) -> Result<()> {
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
pub(super) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + 1) as u8).collect()
}

pub(super) fn store(to: Span, bytes: &[u8]) {
    // SAFETY: The span is a vacant slot or the test's own memory, and `first` checks its length.
    unsafe { copy_shared(bytes.as_ptr(), to.first(bytes.len()).ptr, bytes.len()) }
}

pub(super) fn compare(action: &str, span: Span, expected: &[u8]) -> Result<()> {
    let mut found = vec![0; span.len];
    // SAFETY: The span is an arrived slot or the test's own memory.
    unsafe { copy_shared(span.ptr, found.as_mut_ptr(), span.len) };
    let wrong = || Error::new(ErrorKind::Verbs, action, "wrong bytes arrived");
    (found == expected).then_some(()).ok_or_else(wrong)
}
