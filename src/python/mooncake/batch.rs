//! A call's pieces: from raw addresses to one plan for each pair of regions. The call's thread owns
//! them, and needs no GIL.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::{PyErr, PyResult};

use super::client::{Import, Validity};
use super::registry::{InUse, Own, Registration, Registry};
use super::table::{Row, Table};
use crate::python::errors::InputError;
use crate::{Engine, ErrorKind, Fault, Plan, Region, Remote, Rights};

/// Stands for the claim of a piece that is empty, or in memory that is not registered.
const NO_CLAIM: u32 = u32::MAX;

/// A call's pieces, each within one local region. Unregistering those waits until it is dropped.
pub struct Batch {
    pub is_write: bool,
    /// Lists of equal length. `local` holds offsets, each in the region of its entry in `claim_of`.
    local: Vec<u64>,
    remote: Vec<u64>,
    lengths: Vec<u64>,
    claim_of: Vec<u32>,
    claims: Vec<InUse>,
    registry: Arc<Registry>,
    /// The registry's, when the claims were last looked at.
    closings: u64,
}

#[derive(Clone, Copy)]
pub struct Piece {
    pub claim: usize,
    pub offset: u64,
    pub remote: u64,
    pub len: u64,
}

/// The pieces between one of our regions and one of the peer's.
pub struct Part {
    pub claim: usize,
    pub remote: Row<Remote>,
    pub plan: Plan,
}

pub fn unregistered(whose: &str, address: u64, len: u64) -> PyErr {
    let text =
        format!("{len} bytes at {address:#x} are not all in memory that {whose} has registered");
    InputError::new_err(text)
}

fn read_only(whose: &str, address: u64) -> PyErr {
    InputError::new_err(format!("{whose} memory at {address:#x} is read-only"))
}

impl Batch {
    /// Claims the local memory, from lists of addresses and lengths that are equally long.
    ///
    /// # Safety
    ///
    /// Memory that is not registered stays valid until the batch is dropped.
    pub unsafe fn claim(
        (engine, registry): (&Engine, &Arc<Registry>),
        is_write: bool,
        [local, remote, lengths]: [Vec<u64>; 3],
    ) -> PyResult<Self> {
        let (claim_of, claims) = (Vec::with_capacity(lengths.len()), Vec::new());
        let (closings, registry) = (registry.closings(), registry.clone());
        let mut batch =
            Self { is_write, local, remote, lengths, claim_of, claims, registry, closings };
        let unregistered = batch.claim_registered()?;
        if !unregistered.is_empty() {
            // SAFETY: The caller vouches for the memory.
            unsafe { batch.register(engine, unregistered) }?;
        }
        Ok(batch)
    }

    /// Cuts pieces where two registrations touch. Returns the pieces that lie in none.
    fn claim_registered(&mut self) -> PyResult<Vec<usize>> {
        let (table, given) = (self.registry.read(), self.lengths.len());
        let (mut numbers, mut others, mut last) = (HashMap::new(), Vec::new(), None::<(&Own, u32)>);
        while let Some(&len) = self.lengths.get(self.claim_of.len()) {
            let at = self.claim_of.len();
            let (address, remote) = (self.local[at], self.remote[at]);
            let refusal = || unregistered("this engine", address, len);
            address.checked_add(len).ok_or_else(refusal)?;
            remote.checked_add(len).ok_or_else(|| unregistered("the peer", remote, len))?;
            if len > 0 && last.is_none_or(|(row, _)| !row.holds(address)) {
                last = match table.find(address) {
                    Some(row) if row.item.is_closing() => return Err(refusal()),
                    Some(row) if !self.is_write && row.item.region.is_read_only() => {
                        return Err(read_only("this engine's", address));
                    }
                    Some(row) => Some((
                        row,
                        *numbers.entry(row.address).or_insert_with(|| {
                            self.claims.push(InUse::new(&row.item));
                            self.claims.len() as u32 - 1
                        }),
                    )),
                    // A piece that runs over the edge of a registration is a mistake.
                    None if at >= given || table.overlapping(address, len).next().is_some() => {
                        return Err(refusal());
                    }
                    None => None,
                };
            }
            let Some((row, claim)) = last.filter(|_| len > 0) else {
                others.extend((len > 0).then_some(at));
                self.claim_of.push(NO_CLAIM);
                continue;
            };
            self.local[at] = address - row.address;
            self.claim_of.push(claim);
            let fits = row.end() - address;
            if fits < len {
                self.lengths[at] = fits;
                self.local.push(address + fits);
                self.remote.push(remote + fits);
                self.lengths.push(len - fits);
            }
        }
        Ok(others)
    }

    /// Gives these pieces a region that lasts for the call, and that no peer is granted.
    ///
    /// # Safety
    ///
    /// As for `claim`.
    unsafe fn register(&mut self, engine: &Engine, pieces: Vec<usize>) -> PyResult<()> {
        let mut groups = Vec::from_iter(pieces.chunks(Region::MAX_SEGMENTS));
        while let Some(group) = groups.pop() {
            let ranges = group.iter().map(|&at| (self.local[at] as *mut u8, self.lengths[at]));
            // SAFETY: The engine checks that they are mapped, and the caller vouches for the rest.
            let made = unsafe {
                if self.is_write {
                    let ranges = ranges.map(|(start, len)| (start.cast_const(), len));
                    engine.register_segments_read_only(&Vec::from_iter(ranges), ())
                } else {
                    engine.register_segments(&Vec::from_iter(ranges), ())
                }
            };
            match made {
                // They may lie on several devices.
                Err(error) if error.kind() == ErrorKind::InvalidInput && group.len() > 1 => {
                    groups.extend(group.chunks(group.len().div_ceil(2)));
                }
                made => {
                    self.claims.push(InUse::new(&Registration::new(made?)));
                    let mut offset = 0;
                    for &at in group {
                        (self.local[at], self.claim_of[at]) =
                            (offset, self.claims.len() as u32 - 1);
                        offset += self.lengths[at];
                    }
                }
            }
        }
        Ok(())
    }

    /// Those that have bytes.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        let lists = self.claim_of.iter().zip(&self.local).zip(&self.remote).zip(&self.lengths);
        lists
            .map(|(((&claim, &offset), &remote), &len)| Piece {
                claim: claim as usize,
                offset,
                remote,
                len,
            })
            .filter(|piece| piece.len > 0)
    }

    pub fn region(&self, claim: usize) -> &Region {
        &self.claims[claim].0.region
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.claims.iter().map(|claim| &claim.0.region)
    }

    /// Fails once some of the memory is being unregistered, which must not wait for this call's peer.
    pub fn check(&mut self) -> PyResult<()> {
        let is_news =
            std::mem::replace(&mut self.closings, self.registry.closings()) != self.closings;
        match is_news && self.claims.iter().any(|claim| claim.0.is_closing()) {
            true => Err(InputError::new_err("its memory was unregistered")),
            false => Ok(()),
        }
    }

    /// A device may still be using the memory, so unregistering it must never succeed.
    pub fn leak(&self) -> PyErr {
        self.claims.iter().for_each(InUse::leak);
        Fault::Leaked.into()
    }

    /// Keeps only the pieces that touch these of the peer's registrations.
    pub fn keep_within(&mut self, rows: &Table<()>) {
        for (&remote, len) in self.remote.iter().zip(&mut self.lengths) {
            if rows.overlapping(remote, *len).next().is_none() {
                *len = 0;
            }
        }
    }

    /// Checks every piece, so that a bad one starts nothing. The inner error is a remote piece that
    /// is not known.
    pub fn split(
        &self,
        theirs: &Table<Import>,
        validity: Validity,
    ) -> PyResult<PyResult<Vec<Part>>> {
        let (mut parts, mut places) = (Vec::new(), HashMap::new());
        // For each claim, the peer's registration and the part that its last piece had.
        let mut last = vec![None::<(&Row<Import>, usize)>; self.claims.len()];
        for Piece { claim, mut offset, mut remote, mut len } in self.pieces() {
            while len > 0 {
                let (far, place) = match last[claim].filter(|(far, _)| far.holds(remote)) {
                    Some(same) => same,
                    None => {
                        let far = theirs.find(remote).filter(|row| validity.admits(&row.item));
                        let Some(far) = far else {
                            return Ok(Err(unregistered("the peer", remote, len)));
                        };
                        if self.is_write && !far.item.remote.rights().contains(Rights::WRITE) {
                            return Err(read_only("the peer's", remote));
                        }
                        let place = *places.entry((claim, far.address)).or_insert_with(|| {
                            parts.push((claim, far, Vec::new()));
                            parts.len() - 1
                        });
                        *last[claim].insert((far, place))
                    }
                };
                let (there, fits) = (remote - far.address, len.min(far.end() - remote));
                let range =
                    if self.is_write { (offset, there, fits) } else { (there, offset, fits) };
                parts[place].2.push(range);
                (offset, remote, len) = (offset + fits, remote + fits, len - fits);
            }
        }
        let part = |(claim, &Row { address, len, ref item }, ranges): (_, &Row<Import>, Vec<_>)| {
            let remote = Row { address, len, item: item.remote.clone() };
            Ok(Part { claim, remote, plan: Plan::ranges(ranges)? })
        };
        parts.into_iter().map(part).collect::<PyResult<_>>().map(Ok)
    }
}
