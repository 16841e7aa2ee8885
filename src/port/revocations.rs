//! Revocations for which the port has no slot, or no worker. An abort must not fail for that, so
//! each gets a slot beyond the port's depth, and the port's own thread polls it.

use std::sync::Arc;

use super::{Port, Token};
use crate::error::{Fault, Rejection};
use crate::memory::id::Id;
use crate::port::ops::Options;
use crate::shared::PeerState;
use crate::sys::os::clock;

pub(super) struct Revocation {
    pub slot: u16,
    grant: Id,
    /// 0 for none.
    deadline_ns: u64,
}

impl Port {
    /// Gives a token to a revocation that has started.
    #[cold]
    pub(crate) fn follow_revocation(
        &mut self,
        (state, grant): (&Arc<PeerState>, Id),
        options: Options<'_>,
    ) -> Result<Token, Rejection> {
        let (token, slot) = self.slots.claim_extra(options.tag).ok_or(Rejection::Full)?;
        slot.hold_revoker(Arc::clone(state));
        let (deadline_ns, ..) = slot.apply(options);
        self.revocations.push(Revocation { slot: token.slot(), grant, deadline_ns });
        self.owes_pass = self.is_inline();
        Ok(token)
    }

    #[cold]
    pub(super) fn poll_revocations(&mut self) {
        let now_ns = clock::deadline_ns(0);
        self.revocations.retain(|&Revocation { slot, grant, deadline_ns }| {
            let is_cancelled = self.slots.at(slot).extras.is_cancelled;
            let state = self.slots.at(slot).extras.revoker.as_ref();
            let result = match state.map_or(Ok(true), |state| state.ledger.is_quiet(grant)) {
                Ok(false) if is_cancelled => Err(Fault::Cancelled),
                Ok(false) if (1..=now_ns).contains(&deadline_ns) => Err(Fault::TimedOut),
                Ok(false) => return true,
                outcome => outcome.map(drop),
            };
            self.slots.end_here(slot, result);
            false
        });
    }
}
