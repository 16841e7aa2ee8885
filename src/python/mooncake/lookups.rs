//! Asking a peer for the registrations that hold a call's pieces, and for no others: on verbs, the
//! peer cannot unregister what it has granted without waiting for us. The call's thread owns it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use pyo3::PyResult;

use super::batch::{Batch, unregistered};
use super::client::{Client, Pending, Validity};
use super::rpc::{MAX_ADDRESSES, Range, Request};
use crate::Rejection;
use crate::python::ports::ThreadPort;

const RANGES_PER_REQUEST: usize = MAX_ADDRESSES / 2;
const REQUESTS_PER_ROUND: usize = 16;

/// For all calls to one peer. Far below the backlog at which the peer closes the connection.
const MAX_OUTSTANDING: usize = 256;

pub struct Lookups {
    client: Arc<Client>,
    validity: Validity,
    /// What was not known at the start, and has not been asked about.
    unasked: VecDeque<Range>,
    /// This round's.
    asked: Vec<Range>,
    pending: Vec<Pending>,
    /// What ended a wait, for the next advance to report.
    outcome: PyResult<()>,
}

impl Lookups {
    pub fn new(client: Arc<Client>, batch: &Batch, validity: Validity) -> Self {
        let (unasked, asked, pending) = Default::default();
        let mut lookups = Self { client, validity, unasked, asked, pending, outcome: Ok(()) };
        let ranges =
            batch.pieces().map(|piece| (piece.remote, piece.remote.saturating_add(piece.len)));
        let mut unknown = Vec::from_iter(ranges.filter(|&range| !lookups.is_known(range)));
        unknown.sort_unstable();
        // Many pages lie in few registrations, all of which an even sample finds in one round.
        let step = unknown.len().div_ceil(RANGES_PER_REQUEST * REQUESTS_PER_ROUND);
        if step > 1 {
            lookups.unasked.extend(unknown.iter().step_by(step));
        }
        lookups.unasked.extend(unknown);
        lookups
    }

    fn is_known(&self, (mut at, end): Range) -> bool {
        let imports = self.client.imports();
        while at < end {
            match imports.find(at).filter(|row| self.validity.admits(&row.item)) {
                Some(row) => at = row.end(),
                None => return false,
            }
        }
        true
    }

    /// Says whether every piece is known now. It never blocks.
    pub fn advance(&mut self, port: &ThreadPort) -> PyResult<bool> {
        while self.outcome.is_ok() && self.wait(Duration::ZERO) == Some(true) {}
        std::mem::replace(&mut self.outcome, Ok(()))?;
        if !self.pending.is_empty() {
            return Ok(false);
        }
        if let Some((start, end)) = self.asked.iter().find(|&&range| !self.is_known(range)) {
            return Err(unregistered("the peer", *start, end - start));
        }
        self.asked.clear();
        while self.pending.len() < REQUESTS_PER_ROUND && self.client.outstanding() < MAX_OUTSTANDING
        {
            let mut ranges = Vec::new();
            while ranges.len() < RANGES_PER_REQUEST
                && let Some(range) = self.unasked.pop_front()
            {
                ranges.extend(Some(range).filter(|&range| !self.is_known(range)));
            }
            if ranges.is_empty() {
                break;
            }
            ranges.sort_unstable();
            match self.client.send(Request::Lookup(ranges.clone()), port) {
                Ok(pending) => self.pending.push(pending),
                Err(rejected) if rejected.reason == Rejection::Full => {
                    self.unasked.extend(ranges);
                    break;
                }
                Err(rejected) => return Err(rejected.into()),
            }
            self.asked.extend(ranges);
        }
        Ok(self.pending.is_empty() && self.unasked.is_empty())
    }

    /// Says whether one more answer came in time, unless none is awaited.
    pub fn wait(&mut self, timeout: Duration) -> Option<bool> {
        let Some(answer) = self.pending.last()?.wait(timeout) else { return Some(false) };
        self.pending.pop();
        if let Err(error) = answer {
            self.outcome = Err(error);
        }
        Some(true)
    }
}
