//! Memory that operations name: pools, regions, grants and plans.

pub(crate) mod batch;
pub(crate) mod copy;
pub(crate) mod grants;
pub(crate) mod id;
pub(crate) mod keys;
pub(crate) mod ledger;
pub(crate) mod parts;
pub(crate) mod plan;
pub(crate) mod pool;
pub(crate) mod recall;
pub(crate) mod region;
mod rights;
pub(crate) mod room;
pub(crate) mod segments;
pub(crate) mod span;
mod spare;
pub(crate) mod window;

pub use plan::{Pages, Plan};
pub use pool::{Buf, Pool};
pub use region::{Region, Slice};
pub use rights::Rights;

/// GPU ordinals are below this.
pub(crate) const MAX_GPUS: usize = 16;

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// Host memory.
    Host,
    /// The memory of the GPU with this CUDA ordinal.
    Gpu(u32),
}

/// Says which NICs are near to some memory. `topology::Sites` gives the numbers.
pub(crate) type Site = u8;

/// An address and the kind of memory behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spot {
    pub address: u64,
    pub place: Place,
}

impl Spot {
    pub fn skip(self, bytes: u64) -> Self {
        Self { address: self.address + bytes, place: self.place }
    }
}
