//! Telling host memory from GPU memory by its address. Any thread may call it.

use crate::error::{Error, ErrorKind, Result, Size};
use crate::memory::Place;
use crate::sys::cuda::{Code, Context, Pointer, PointerKind};

/// Where these bytes live. Managed memory counts as its GPU's, and pinned memory as the host's.
///
/// An address that CUDA does not know is the host's, whether or not anything is mapped there.
pub(crate) fn locate(address: u64, len: u64) -> Result<Place> {
    Ok(on_gpu(address, len)?.map_or(Place::Host, |pointer| Place::Gpu(pointer.ordinal)))
}

/// Whether an allocation on a GPU starts here. The one before it may end here, and is shared apart.
pub(crate) fn starts_allocation(address: u64) -> bool {
    !matches!(Pointer::describe(address), Ok(Some(pointer)) if pointer.start != address)
}

/// Describes the first of these bytes if it is on a GPU, and then checks that all are.
pub(super) fn on_gpu(address: u64, len: u64) -> Result<Option<Pointer>> {
    let action = || format!("use {} at {address:#x}", Size(len));
    let invalid = |cause: &str| Error::new(ErrorKind::InvalidInput, action(), cause);
    let failed = |code: Code| code.error(action());
    let end = address.checked_add(len).ok_or_else(|| invalid("the range overflows"))?;
    let first = match Pointer::describe(address).map_err(failed)? {
        None | Some(Pointer { kind: PointerKind::Pinned, .. }) => return Ok(None),
        Some(first) => first,
    };
    let reached = match first.kind {
        PointerKind::Mapped => mapped_until(first.ordinal, address, end).map_err(failed)?,
        _ => first.end,
    };
    if reached < end {
        let there = Size(reached.saturating_sub(address));
        return Err(invalid(&format!(
            "its allocation on GPU {} ends after {there}",
            first.ordinal
        )));
    }
    Ok(Some(first))
}

/// Follows this GPU's mappings from `address` to the first gap, or until `end` is passed.
fn mapped_until(ordinal: u32, mut address: u64, end: u64) -> Result<u64, Code> {
    let cuda = Context::get(ordinal)?.enter()?;
    let continues = |next: Pointer| next.kind == PointerKind::Mapped && next.ordinal == ordinal;
    while address < end && Pointer::describe(address)?.is_some_and(continues) {
        match cuda.extent(address) {
            Ok(mapping) if mapping.contains(&address) => address = mapping.end,
            _ => break,
        }
    }
    Ok(address)
}
