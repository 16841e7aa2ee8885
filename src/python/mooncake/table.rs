//! Registered ranges, looked up by raw address. Plain data.

use std::collections::BTreeMap;

/// Ranges that do not overlap, each with what reaches it.
pub struct Table<T>(BTreeMap<u64, Row<T>>);

pub struct Row<T> {
    pub address: u64,
    pub len: u64,
    pub item: T,
}

impl<T> Row<T> {
    pub fn holds(&self, address: u64) -> bool {
        (self.address..self.end()).contains(&address)
    }

    /// How many pieces it holds before the first that it does not. It holds every empty one.
    pub fn count_held(&self, addresses: &[u64], lengths: &[u64]) -> usize {
        let (start, end) = (self.address, self.end());
        let is_held = |&(&address, &len): &(&u64, &u64)| {
            (start..end).contains(&address) && len <= end - address || len == 0
        };
        addresses.iter().zip(lengths).take_while(is_held).count()
    }

    /// A peer may state a range that passes the end of the address space.
    pub fn end(&self) -> u64 {
        self.address.saturating_add(self.len)
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Table<T> {
    /// The row that starts at `address`.
    pub fn get(&self, address: u64) -> Option<&Row<T>> {
        self.0.get(&address)
    }

    /// The row that holds an address.
    pub fn find(&self, address: u64) -> Option<&Row<T>> {
        let (_, row) = self.0.range(..=address).next_back()?;
        row.holds(address).then_some(row)
    }

    /// The rows that overlap a range, in order.
    pub fn overlapping(&self, address: u64, len: u64) -> impl Iterator<Item = &Row<T>> {
        let first = self.find(address).filter(|_| len > 0).map_or(address, |row| row.address);
        self.0.range(first..address.saturating_add(len)).map(|(_, row)| row)
    }

    /// Adds a row, in place of those that it overlaps.
    pub fn insert(&mut self, row: Row<T>) {
        let replaced = self.overlapping(row.address, row.len).map(|row| row.address);
        for address in Vec::from_iter(replaced) {
            self.remove(address);
        }
        self.0.insert(row.address, row);
    }

    /// Takes out the row that starts at `address`.
    pub fn remove(&mut self, address: u64) {
        self.0.remove(&address);
    }
}
