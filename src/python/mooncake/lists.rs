//! A call's lists of addresses and lengths. The call's thread owns them.

use std::sync::Mutex;

use pyo3::prelude::*;

use crate::python::errors::InputError;
use crate::python::integers;

/// The memory of long lists, for the next call: faulting it in again takes longer than a GPU needs
/// for their pages. It is only ever tried, so a fork that finds it locked costs only speed.
static SPARE: Mutex<Vec<Vec<u64>>> = Mutex::new(Vec::new());
const MAX_SPARE: usize = 6;
const SPARE_LENGTHS: std::ops::RangeInclusive<usize> = 1 << 13..=1 << 20;

/// They are equally long.
pub struct Lists {
    pub local: Vec<u64>,
    pub remote: Vec<u64>,
    pub lengths: Vec<u64>,
}

impl Lists {
    pub fn read([local, remote, lengths]: [Bound<'_, PyAny>; 3]) -> PyResult<Self> {
        let is_long = lengths.len().is_ok_and(|len| SPARE_LENGTHS.contains(&len));
        let spare = || is_long.then(|| SPARE.try_lock().ok()?.pop()).flatten().unwrap_or_default();
        let lists = Self {
            local: integers::flat_in(spare(), &local, "the list of local addresses")?,
            remote: integers::flat_in(spare(), &remote, "the list of remote addresses")?,
            lengths: integers::flat_in(spare(), &lengths, "the list of lengths")?,
        };
        check_lengths([&lists.local, &lists.remote, &lists.lengths].map(Vec::len)).map(|()| lists)
    }

    /// One piece, whose remote address is 0.
    pub fn of_one(local: u64, len: u64) -> Self {
        Self { local: vec![local], remote: vec![0], lengths: vec![len] }
    }

    pub fn len(&self) -> usize {
        self.lengths.len()
    }

    /// If a piece is longer than `fits`, makes a new last piece of its rest, and returns its index.
    pub fn cut(&mut self, at: usize, fits: u64) -> Option<usize> {
        let rest = self.lengths[at].checked_sub(fits).filter(|&rest| rest > 0)?;
        self.lengths[at] = fits;
        self.lengths.push(rest);
        // Nothing is registered at the last address.
        self.local.push(self.local[at].saturating_add(fits));
        self.remote.push(self.remote[at].saturating_add(fits));
        Some(self.len() - 1)
    }
}

impl Drop for Lists {
    fn drop(&mut self) {
        for list in [&mut self.local, &mut self.remote, &mut self.lengths] {
            if SPARE_LENGTHS.contains(&list.capacity())
                && let Ok(mut spare) = SPARE.try_lock()
                && spare.len() < MAX_SPARE
            {
                list.clear();
                spare.push(std::mem::take(list));
            }
        }
    }
}

pub fn check_lengths<const N: usize>(lengths: [usize; N]) -> PyResult<()> {
    match lengths.iter().all(|&len| len == lengths[0]) {
        true => Ok(()),
        false => Err(InputError::new_err(format!("the lists differ in length: {lengths:?}"))),
    }
}
