//! The first failure of a software link. The link's worker owns it.

use crate::error::Fault;

#[derive(Default)]
pub(crate) struct Health(Option<Fault>);

impl Health {
    #[cold]
    pub fn fail(&mut self, fault: Fault) {
        self.0.get_or_insert(fault);
    }

    /// Keeps a failure, in place of which there is an empty value.
    #[inline(always)]
    pub fn keep<T: Default>(&mut self, result: Result<T, Fault>) -> T {
        result.unwrap_or_else(|fault| {
            self.fail(fault);
            T::default()
        })
    }

    #[inline(always)]
    pub fn is_good(&self) -> bool {
        self.0.is_none()
    }

    /// `value`, or the failure.
    ///
    /// The cold call keeps this a branch. Without it the compiler builds both answers on the
    /// stack and loads one whole, and a load that is wider than the store before it waits for
    /// all earlier stores, as a fence does.
    #[inline(always)]
    pub fn or_fault<T>(&self, value: T) -> Result<T, Fault> {
        if self.is_good() { Ok(value) } else { self.failure(value) }
    }

    #[cold]
    #[inline(never)]
    fn failure<T>(&self, value: T) -> Result<T, Fault> {
        self.0.map_or(Ok(value), Err)
    }
}
