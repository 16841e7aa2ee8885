//! Turning raw addresses into one read or write for each pair of regions, and running them all.
//! The calling thread does it, without the GIL.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use pyo3::{PyErr, PyResult};

use super::imports::{Import, Imports, Validity};
use super::registry::{InUse, Own, Registry};
use super::table::{Row, Table};
use crate::python::engine::DEFAULT_DEPTH;
use crate::python::errors::{InputError, LimitError};
use crate::python::patience::Patience;
use crate::python::ports::{Flight, ThreadPort};
use crate::{Fault, Path, Plan, Read, Remote, Write};

/// How many registrations a call's first lookup asks for.
const FIRST_LOOKUP: usize = 16;

/// A call's pieces, as lists of equal length.
pub struct Batch {
    pub is_write: bool,
    pub local: Vec<u64>,
    pub remote: Vec<u64>,
    pub lengths: Vec<u64>,
}

/// The pieces between one of our regions and one of the peer's.
struct Part {
    local: InUse,
    remote: Row<Remote>,
    ranges: Vec<(u64, u64, u64)>,
}

/// One call, while it runs.
pub struct Call<'a> {
    pub registry: &'a Registry,
    pub imports: &'a Imports,
    pub port: &'a Arc<ThreadPort>,
    pub patience: &'a mut Patience,
    /// The paths that it has taken.
    pub paths: Vec<Path>,
}

fn unregistered(whose: &str, address: u64, len: u64) -> PyErr {
    let text =
        format!("{len} bytes at {address:#x} are not in one region that {whose} has registered");
    InputError::new_err(text)
}

impl Batch {
    /// The local address, the remote one and the length of each piece that has bytes.
    fn pieces(&self) -> impl Iterator<Item = (u64, u64, u64)> {
        let pieces = self.local.iter().zip(&self.remote).zip(&self.lengths);
        pieces.map(|((&local, &remote), &len)| (local, remote, len)).filter(|piece| piece.2 > 0)
    }

    /// Its pieces in these of the peer's registrations.
    fn within(&self, rows: &Table<()>) -> Self {
        let pieces = self.pieces().filter(|&(_, remote, len)| rows.find(remote, len).is_some());
        let (local, remote, lengths) = pieces.collect();
        Self { is_write: self.is_write, local, remote, lengths }
    }
}

impl Call<'_> {
    /// Moves a batch for a call that began at `began`.
    pub fn transfer(&mut self, batch: &Batch, began: Instant) -> PyResult<()> {
        let Some(revoked) = self.attempt(batch, Validity { began, stale_before: None })? else {
            return Ok(());
        };
        // The peer may have registered the memory anew before the call, and its note be on the way.
        let validity = Validity { began, stale_before: Some(Instant::now()) };
        self.attempt(&batch.within(&revoked), validity)?
            .map_or(Ok(()), |_| Err(Fault::Revoked.into()))
    }

    /// Returns the peer's registrations that turned out to have ended, if any did.
    fn attempt(&mut self, batch: &Batch, validity: Validity) -> PyResult<Option<Table<()>>> {
        let closings = self.registry.closings();
        let parts = match self.split(batch, validity)? {
            Ok(parts) => parts,
            Err(_) => {
                self.look_up(batch, validity)?;
                self.split(batch, validity)??
            }
        };
        self.run(batch.is_write, &parts, closings)
    }

    /// Checks every piece, so that a bad one starts nothing. The inner error is a remote piece that
    /// is not known.
    fn split(&self, batch: &Batch, validity: Validity) -> PyResult<PyResult<Vec<Part>>> {
        let (own, theirs) = (self.registry.read(), self.imports.read());
        let (mut parts, mut places) = (Vec::<Part>::new(), HashMap::new());
        let mut last: Option<(&Own, &Row<Import>, usize)> = None;
        for (local, remote, len) in batch.pieces() {
            let same =
                last.filter(|(near, far, _)| near.holds(local, len) && far.holds(remote, len));
            let (near, far, place) = if let Some(same) = same {
                same
            } else {
                let near = own.find(local, len).filter(|row| !row.item.is_closing());
                let near = near.ok_or_else(|| unregistered("this engine", local, len))?;
                let far = theirs.find(remote, len).filter(|row| validity.admits(&row.item));
                let Some(far) = far else { return Ok(Err(unregistered("the peer", remote, len))) };
                let place = *places.entry((near.address, far.address)).or_insert_with(|| {
                    let (address, len, item) = (far.address, far.len, far.item.remote.clone());
                    let remote = Row { address, len, item };
                    parts.push(Part { local: InUse::new(near), remote, ranges: Vec::new() });
                    parts.len() - 1
                });
                *last.insert((near, far, place))
            };
            let (near, far) = (local - near.address, remote - far.address);
            parts[place].ranges.push(if batch.is_write {
                (near, far, len)
            } else {
                (far, near, len)
            });
        }
        Ok(Ok(parts))
    }

    /// Asks the peer about the remote pieces that are not known.
    fn look_up(&mut self, batch: &Batch, validity: Validity) -> PyResult<()> {
        let imports = self.imports;
        let is_unknown = |&(address, len): &(u64, u64)| {
            !imports.read().find(address, len).is_some_and(|row| validity.admits(&row.item))
        };
        let remote = batch.pieces().map(|(_, address, len)| (address, len));
        let mut unknown = Vec::from_iter(remote.filter(is_unknown));
        unknown.sort_unstable();
        let last = unknown.last().map_or(0, |piece| piece.0);
        // Twice as many each time, so that what lies between few pieces is not all granted.
        let mut count = FIRST_LOOKUP;
        for piece @ (address, len) in unknown.into_iter().filter(is_unknown) {
            let range = (address, (last - address).saturating_add(1));
            let refusal = imports.look_up(range, count, self.port, self.patience)?;
            if is_unknown(&piece) {
                refusal.map_err(|cause| LimitError::new_err(format!("the peer says: {cause}")))?;
                return Err(unregistered("the peer", address, len));
            }
            self.patience.hear_signals()?;
            count = count.saturating_mul(2);
        }
        Ok(())
    }

    /// Runs the parts, as many at a time as the port has room for. Whatever happens, it returns
    /// only once none of them uses its local memory any more.
    fn run(
        &mut self,
        is_write: bool,
        parts: &[Part],
        mut closings: u64,
    ) -> PyResult<Option<Table<()>>> {
        let mut flights = VecDeque::<(Arc<Flight>, &Part)>::new();
        let (mut waiting, mut revoked) = (parts.iter(), None::<Table<()>>);
        // Unregistering must not wait for this call's peer, so it ends the call.
        let mut has_lost_memory = || {
            std::mem::replace(&mut closings, self.registry.closings()) != closings
                && parts.iter().any(|part| part.local.0.is_closing())
        };
        let mut run = || loop {
            for part in waiting.by_ref().take(DEFAULT_DEPTH - flights.len()) {
                let (region, remote) = (&part.local.0.region, &part.remote.item);
                let plan = Plan::ranges(part.ranges.iter().copied())?;
                let flight = self.port.submit(None, |port| match is_write {
                    true => port.submit(Write::plan(region, remote, &plan)),
                    false => port.submit(Read::plan(remote, region, &plan)),
                })?;
                flights.push_back((flight, part));
            }
            let Some((oldest, part)) = flights.front() else { return Ok(()) };
            let start = Instant::now();
            let outcome = self.patience.until("the transfer", |slice| match has_lost_memory() {
                true => Some(None),
                false => oldest.rest(start, slice).map(Some),
            })?;
            match outcome.ok_or_else(|| InputError::new_err("its memory was unregistered"))? {
                Ok(done) => self.paths.extend(done.path.filter(|path| !self.paths.contains(path))),
                Err(Fault::Revoked) => {
                    let Row { address, len, .. } = part.remote;
                    revoked.get_or_insert_default().insert(Row { address, len, item: () });
                }
                Err(fault) => return Err(fault.into()),
            }
            flights.pop_front();
            self.patience.hear_signals()?;
        };
        let outcome: PyResult<()> = run();
        flights.iter().for_each(|(flight, _)| flight.ask_to_cancel());
        let outcomes = flights.iter().map(|(flight, _)| flight.abandon());
        if outcomes.filter(|outcome| outcome.err() == Some(Fault::Leaked)).count() > 0 {
            // A device may still be using the memory, so unregistering it must never succeed.
            parts.iter().for_each(|part| part.local.leak());
            return Err(Fault::Leaked.into());
        }
        outcome.map(|()| revoked)
    }
}
