//! How a cold thread waits for something that a driver brings about, with no port.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::hub::Hub;
use super::party::Party;
use crate::error::Fault;
use crate::memory::grants::Grantee;
use crate::memory::id::Id;
use crate::memory::ledger::Ledger;

/// A driver that is awake answers within this long, so until then a waiter only offers its core.
const YIELD: Duration = Duration::from_micros(200);

const LONGEST_NAP: Duration = Duration::from_millis(1);

/// How long a call at a limit waits for the revocations of grants that were dropped before it. A
/// test must not depend on how soon a poller gets a core.
const CATCH_UP: Duration = Duration::from_secs(if cfg!(test) { 5 } else { 1 });

/// An inline engine's driver, which moves only while some thread steps it.
pub(crate) trait InlineDriver: Send + Sync {
    /// Steps it for a moment on the caller's thread, unless its port is doing so.
    fn step_for_caller(&self);
}

impl Hub {
    /// Waits until `is_done` holds, and says whether it did in time.
    ///
    /// It polls, so that a driver has nobody to wake. A nap adds an eighth to the wait at most.
    pub fn wait_until(&self, timeout: Duration, mut is_done: impl FnMut() -> bool) -> bool {
        let start = Instant::now();
        let inline = self.inline.get().and_then(Weak::upgrade);
        while !is_done() {
            if let Some(inline) = &inline {
                inline.step_for_caller();
                if is_done() {
                    break;
                }
            }
            match start.elapsed() {
                waited if waited >= timeout => return false,
                waited if waited < YIELD => thread::yield_now(),
                waited => thread::sleep((waited / 8).min(LONGEST_NAP).min(timeout - waited)),
            }
        }
        true
    }

    /// Limits count only what the caller holds, so a call that meets one does this and tries again.
    pub fn catch_up<'a>(&self, peers: impl IntoIterator<Item = &'a Arc<Party>>) {
        let start = Instant::now();
        for ledger in peers.into_iter().map(|party| &party.ledger) {
            ledger.catch_up(|grant| {
                let left = CATCH_UP.saturating_sub(start.elapsed());
                self.wait_until(left, || ledger.is_quiet(grant) != Ok(false))
            });
        }
    }
}

/// A hub outlives its drivers, and they close every ledger as they go.
impl Grantee for Party {
    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn revoke(&self, grant: Id) {
        if self.ledger.revoke_urgently(grant)
            && let Some(hub) = self.hub.upgrade()
        {
            hub.attend(self);
        }
    }

    fn wait_until_quiet(&self, grant: Id, timeout: Duration) -> Result<(), Fault> {
        if let Some(hub) = self.hub.upgrade() {
            // An engine that has leaked keeps even the sessions that no driver came to see.
            let has_leaked = || hub.stopped.get() == Some(&Fault::Leaked);
            hub.wait_until(timeout, || self.ledger.is_quiet(grant) != Ok(false) || has_leaked());
            if has_leaked() {
                return Err(Fault::Leaked);
            }
        }
        self.ledger.is_quiet(grant)?.then_some(()).ok_or(Fault::TimedOut)
    }
}
