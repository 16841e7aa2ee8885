//! A check before tables whose size the caller chooses, since the allocator aborts if it has no room.

use crate::error::{Error, Result};
use crate::sys::os::memory::Mapping;
use crate::sys::os::sparse;

/// Less than this is no larger than what the engine allocates without asking.
const UNCHECKED_BYTES: usize = 4 << 20;

/// Fails unless both the address space and the free memory hold this many more bytes.
pub(crate) fn check_room(bytes: usize, action: &str, remedy: &str) -> Result<()> {
    if bytes < UNCHECKED_BYTES {
        return Ok(());
    }
    let explain = |error: Error| Error::new(error.kind(), action, error).remedy(remedy);
    Mapping::anonymous(bytes).map(drop).map_err(explain)
}

/// For tables of which only the used part is backed: fails unless the address space holds them.
pub(crate) fn check_sparse_room(bytes: usize, action: &str, remedy: &str) -> Result<()> {
    if bytes < UNCHECKED_BYTES {
        return Ok(());
    }
    sparse::check_address_space(bytes).map_err(|errno| Error::os(action, errno).remedy(remedy))
}
