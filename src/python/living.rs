//! A list that keeps nothing alive, and forgets what has gone as it grows. Its owner locks it.

use std::sync::{Arc, Weak};

pub struct Living<T: ?Sized>(Vec<Weak<T>>);

impl<T: ?Sized> Living<T> {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn add(&mut self, item: &Arc<T>) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|item| item.strong_count() > 0);
            // So that a nearly full list is not swept at every call.
            self.0.reserve(self.0.len());
        }
        self.0.push(Arc::downgrade(item));
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.iter().filter_map(Weak::upgrade).collect()
    }
}
