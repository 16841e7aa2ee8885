//! Revocations for which the port has no slot, or no worker. An abort must not fail for that, so
//! each gets a slot beyond the port's depth, and the port's own thread polls it.

use std::sync::Arc;

use super::args::Options;
use super::completion::Token;
use super::slots::Slots;
use crate::error::{Fault, Rejection};
use crate::memory::id::Id;
use crate::shared::PeerState;
use crate::sys::os::clock;

struct Revocation {
    slot: u16,
    grant: Id,
    /// 0 for none.
    deadline_ns: u64,
}

#[derive(Default)]
pub(super) struct Revocations(Vec<Revocation>);

impl Revocations {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives a token to a revocation that has started.
    #[cold]
    pub fn follow(
        &mut self,
        slots: &mut Slots,
        (peer, grant): (&Arc<PeerState>, Id),
        options: Options<'_>,
    ) -> Result<Token, Rejection> {
        let (token, slot) = slots.claim_extra(options.tag).ok_or(Rejection::Full)?;
        slot.hold_revoker(peer);
        let (deadline_ns, ..) = slot.hold_options(options);
        self.0.push(Revocation { slot: token.slot(), grant, deadline_ns });
        Ok(token)
    }

    pub fn cancel_all(&mut self, slots: &mut Slots) {
        self.0.drain(..).for_each(|it| slots.end_here(it.slot, Err(Fault::Cancelled)));
    }

    #[cold]
    pub fn poll(&mut self, slots: &mut Slots) {
        let now_ns = clock::deadline_ns(0);
        self.0.retain(|&Revocation { slot, grant, deadline_ns }| {
            let is_cancelled = slots.at(slot).extras.is_cancelled;
            let state = slots.at(slot).extras.revoker.as_ref();
            let result = match state.map_or(Ok(true), |state| state.ledger.is_quiet(grant)) {
                Ok(false) if is_cancelled => Err(Fault::Cancelled),
                Ok(false) if (1..=now_ns).contains(&deadline_ns) => Err(Fault::TimedOut),
                Ok(false) => return true,
                outcome => outcome.map(drop),
            };
            slots.end_here(slot, result);
            false
        });
    }
}
