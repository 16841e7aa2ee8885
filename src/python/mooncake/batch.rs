//! A call's pieces: from raw addresses to one plan for each pair of regions. The call's thread owns
//! them, and needs no GIL.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use pyo3::{PyErr, PyResult};

use super::client::{Import, Validity};
use super::lists::Lists;
use super::registry::{InUse, Registration, Registry};
use super::table::{Row, Table};
use crate::python::errors::InputError;
use crate::{Engine, ErrorKind, Fault, Plan, Region, Remote, Rights};

/// A call's pieces, each within one local region. Unregistering those waits until it is dropped.
pub struct Batch {
    pub is_write: bool,
    lists: Lists,
    /// Every piece that has bytes is in one.
    runs: Vec<Run>,
    claims: Vec<InUse>,
    registry: Arc<Registry>,
    /// The registry's, when the claims were last looked at.
    closings: u64,
}

/// Consecutive pieces in one local region, whose offsets there are their addresses less `base`.
#[derive(Clone)]
struct Run {
    claim: usize,
    base: u64,
    pieces: Range<usize>,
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
    /// Claims the local memory.
    ///
    /// # Safety
    ///
    /// Memory that is not registered stays valid until the batch is dropped.
    pub unsafe fn claim(
        (engine, registry): (&Engine, &Arc<Registry>),
        is_write: bool,
        lists: Lists,
    ) -> PyResult<Self> {
        let (closings, registry) = (registry.closings(), registry.clone());
        let (runs, claims) = Default::default();
        let mut batch = Self { is_write, lists, runs, claims, registry, closings };
        let unregistered = batch.claim_registered()?;
        if !unregistered.is_empty() {
            // SAFETY: The caller vouches for the memory.
            unsafe { batch.register(engine, unregistered) }?;
        }
        Ok(batch)
    }

    /// Cuts pieces where two registrations touch. Returns the pieces that lie in none.
    fn claim_registered(&mut self) -> PyResult<Vec<usize>> {
        let (table, lists) = (self.registry.read(), &mut self.lists);
        let (mut numbers, mut others, mut at, given) = (HashMap::new(), Vec::new(), 0, lists.len());
        while at < lists.len() {
            let (address, len) = (lists.local[at], lists.lengths[at]);
            let refusal = || unregistered("this engine", address, len);
            let Some(row) = table.find(address).filter(|_| len > 0) else {
                // A piece that runs over the edge of a registration is a mistake.
                if at >= given || table.overlapping(address, len).next().is_some() {
                    return Err(refusal());
                }
                others.extend((len > 0).then_some(at));
                at += 1;
                continue;
            };
            if row.item.is_closing() {
                return Err(refusal());
            }
            if !self.is_write && row.item.region.is_read_only() {
                return Err(read_only("this engine's", address));
            }
            let claim = *numbers.entry(row.address).or_insert_with(|| {
                self.claims.push(InUse::new(&row.item));
                self.claims.len() - 1
            });
            lists.cut(at, row.end() - address);
            let end = at + row.count_held(&lists.local[at..], &lists.lengths[at..]);
            self.runs.push(Run { claim, base: row.address, pieces: at..end });
            at = end;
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
            let ranges =
                group.iter().map(|&at| (self.lists.local[at] as *mut u8, self.lists.lengths[at]));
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
                    let (claim, mut offset) = (self.claims.len() - 1, 0);
                    for &at in group {
                        self.lists.local[at] = offset;
                        offset += self.lists.lengths[at];
                    }
                    let consecutive = group.chunk_by(|one, next| one + 1 == *next);
                    let run =
                        |it: &[usize]| Run { claim, base: 0, pieces: it[0]..it[0] + it.len() };
                    self.runs.extend(consecutive.map(run));
                }
            }
        }
        Ok(())
    }

    /// Those that have bytes.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        let Lists { local, remote, lengths } = &self.lists;
        self.runs.iter().flat_map(move |&Run { claim, base, ref pieces }| {
            let piece = move |at: usize| Piece {
                claim,
                offset: local[at] - base,
                remote: remote[at],
                len: lengths[at],
            };
            pieces.clone().filter(|&at| lengths[at] > 0).map(piece)
        })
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
        for (&remote, len) in self.lists.remote.iter().zip(&mut self.lists.lengths) {
            if rows.overlapping(remote, *len).next().is_none() {
                *len = 0;
            }
        }
    }

    /// Checks every piece, so that a bad one starts nothing. The inner error is a remote piece that
    /// is not known.
    pub fn split(
        &mut self,
        theirs: &Table<Import>,
        validity: Validity,
    ) -> PyResult<PyResult<Vec<Part>>> {
        let (mut parts, mut places, lists) = (Vec::new(), HashMap::new(), &mut self.lists);
        // For each claim, the peer's registration and the part that its last piece had.
        let (mut last, mut next) = (vec![None::<(&Row<Import>, usize)>; self.claims.len()], 0);
        while let Some(Run { claim, base, pieces: Range { start: mut at, end } }) =
            self.runs.get(next).cloned()
        {
            next += 1;
            while let Some(first) = (at..end).find(|&at| lists.lengths[at] > 0) {
                let (remote, len) = (lists.remote[first], lists.lengths[first]);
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
                            parts.push((claim, base, far, Vec::new()));
                            parts.len() - 1
                        });
                        *last[claim].insert((far, place))
                    }
                };
                let rest = lists.cut(first, far.end() - remote);
                self.runs.extend(rest.map(|at| Run { claim, base, pieces: at..at + 1 }));
                at = first + far.count_held(&lists.remote[first..end], &lists.lengths[first..end]);
                parts[place].3.push(first..at);
            }
        }
        let mut pages = Default::default();
        let part =
            |(claim, base, &Row { address, len, ref item }, runs): (_, _, &Row<Import>, Vec<_>)| {
                let mut sides = [(&*lists.local, base), (&*lists.remote, address)];
                sides.rotate_left(usize::from(!self.is_write));
                let plan = plan(sides, &lists.lengths, &runs, &mut pages)?;
                Ok(Part { claim, remote: Row { address, len, item: item.remote.clone() }, plan })
            };
        parts.into_iter().map(part).collect::<PyResult<_>>().map(Ok)
    }
}

/// The source and the destination each have a list of addresses, and the address of their offset 0.
/// `pages` is scratch memory.
fn plan(
    sides: [(&[u64], u64); 2],
    lengths: &[u64],
    runs: &[Range<usize>],
    pages: &mut [Vec<u32>; 2],
) -> crate::Result<Plan> {
    let offsets = |side: usize, run: &Range<usize>| {
        let (addresses, base) = sides[side];
        // An empty piece may have any address.
        addresses[run.clone()].iter().map(move |address| address.wrapping_sub(base))
    };
    let ranges = |run: &Range<usize>| {
        let all = offsets(0, run).zip(offsets(1, run)).zip(&lengths[run.clone()]);
        all.map(|((source, destination), &len)| (source, destination, len))
    };
    let [run] = runs else { return Plan::ranges(runs.iter().flat_map(ranges)) };
    // A cache's pages make a plan that is a third as long. These loops have no exit, and vectorise.
    let page_bytes = lengths[run.start];
    let shift = page_bytes.trailing_zeros();
    let differences = lengths[run.clone()].iter().fold(0, |bits, len| bits | (len ^ page_bytes));
    let bits = |side| offsets(side, run).fold(0, |bits, offset| bits | offset);
    let fits = |bits: u64| bits.trailing_zeros() >= shift && u32::try_from(bits >> shift).is_ok();
    if run.len() == 1
        || differences != 0
        || !page_bytes.is_power_of_two()
        || !fits(bits(0) | bits(1))
    {
        return Plan::ranges(ranges(run));
    }
    for (side, pages) in pages.iter_mut().enumerate() {
        pages.clear();
        pages.extend(offsets(side, run).map(|offset| (offset >> shift) as u32));
    }
    Plan::pages(page_bytes, &pages[0], &pages[1])
}
