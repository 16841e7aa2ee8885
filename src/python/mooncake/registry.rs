//! What this engine has registered. Any thread may use it, and nothing in it waits for a peer.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use pyo3::PyResult;

use super::table::{Row, Table};
use crate::python::patience::Patience;
use crate::{Fault, Region};

/// The time between two looks at transfers that are being cancelled.
const NAP: Duration = Duration::from_micros(200);

pub struct Registration {
    pub region: Region,
    pub made: Instant,
    is_closing: AtomicBool,
    transfers: AtomicUsize,
}

pub type Own = Row<Arc<Registration>>;

impl Registration {
    pub fn new(region: Region) -> Arc<Self> {
        let (is_closing, transfers) = Default::default();
        Arc::new(Self { region, made: Instant::now(), is_closing, transfers })
    }

    pub fn is_closing(&self) -> bool {
        // Relaxed: the table's lock or the count of closings orders it.
        self.is_closing.load(Ordering::Relaxed)
    }
}

/// A transfer's claim on local memory, which unregistering waits for.
pub struct InUse(pub Arc<Registration>);

impl InUse {
    /// For one that is in the table, call it with the table locked, so that no closing comes between.
    pub fn new(registration: &Arc<Registration>) -> Self {
        // Relaxed: the table's lock orders it before a closing.
        registration.transfers.fetch_add(1, Ordering::Relaxed);
        Self(registration.clone())
    }

    /// Keeps the memory in use for ever.
    pub fn leak(&self) {
        // Relaxed: this claim's own drop comes after it, on the same counter.
        self.0.transfers.fetch_add(1, Ordering::Relaxed);
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        // Release: pairs with `Registry::finish_closing`, behind the transfer's completion.
        self.0.transfers.fetch_sub(1, Ordering::Release);
    }
}

/// A registration stays in the table until it is quiet. So its range cannot be registered again
/// before that, and an unregistering that ended early can be repeated.
#[derive(Default)]
pub struct Registry {
    table: RwLock<Table<Arc<Registration>>>,
    closings: AtomicU64,
}

impl Registry {
    pub fn read(&self) -> RwLockReadGuard<'_, Table<Arc<Registration>>> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Table<Arc<Registration>>> {
        self.table.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds all of the rows, or none if one overlaps.
    pub fn add(&self, mut rows: Vec<Own>) -> bool {
        rows.sort_unstable_by_key(|row| row.address);
        let mut table = self.write();
        let overlaps = rows.windows(2).any(|pair| pair[0].holds(pair[1].address))
            || rows.iter().any(|row| table.overlapping(row.address, row.len).next().is_some());
        if !overlaps {
            rows.into_iter().for_each(|row| table.insert(row));
        }
        !overlaps
    }

    /// The address of the one that was registered first.
    pub fn oldest(&self) -> Option<u64> {
        let table = self.read();
        let open = table.overlapping(0, u64::MAX).filter(|row| !row.item.is_closing());
        open.min_by_key(|row| row.item.made).map(|row| row.address)
    }

    /// Rises whenever a registration has begun to close.
    pub fn closings(&self) -> u64 {
        // Acquire: pairs with `start_closing`, and makes the registrations' own flags visible.
        self.closings.load(Ordering::Acquire)
    }

    /// Starts to revoke the registrations at these addresses, and to cancel their transfers.
    pub fn start_closing(&self, addresses: &[u64]) -> Vec<Own> {
        let table = self.write();
        let close = |&Row { address, len, ref item }: &Own| {
            // Relaxed: see `is_closing`.
            item.is_closing.store(true, Ordering::Relaxed);
            Row { address, len, item: item.clone() }
        };
        let rows = Vec::from_iter(addresses.iter().filter_map(|&at| table.get(at)).map(close));
        drop(table);
        // Release: see `closings`.
        self.closings.fetch_add(1, Ordering::Release);
        for row in &rows {
            // `finish_closing` learns the outcome.
            row.item.region.close(Duration::ZERO).ok();
        }
        rows
    }

    /// Returns once no peer and no transfer can touch these registrations, and forgets them.
    pub fn finish_closing(&self, rows: &[Own], patience: &mut Patience) -> PyResult<()> {
        for Row { item, .. } in rows {
            patience.until("the memory to be quiet", |slice| {
                match item.region.close(slice) {
                    Err(Fault::TimedOut) => None,
                    // Acquire: pairs with the drop of `InUse`.
                    Ok(()) if item.transfers.load(Ordering::Acquire) > 0 => {
                        std::thread::sleep(NAP.min(slice));
                        None
                    }
                    outcome => Some(outcome),
                }
            })??;
        }
        let mut table = self.write();
        for Row { address, item, .. } in rows {
            if table.get(*address).is_some_and(|row| Arc::ptr_eq(&row.item, item)) {
                table.remove(*address);
            }
        }
        Ok(())
    }
}
