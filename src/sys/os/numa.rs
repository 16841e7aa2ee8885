//! Which NUMA node holds a page.

use std::ffi::{c_int, c_ulong};
use std::ptr::null_mut;

/// `MPOL_F_NODE | MPOL_F_ADDR`, which the libc crate lacks.
const NODE_OF_ADDRESS: c_ulong = 3;

/// `None` if nothing is mapped there, or the kernel does not say, as in a container whose seccomp
/// profile forbids the call.
pub(crate) fn node_of(address: u64) -> Option<usize> {
    let (mut node, no_mask): (c_int, *mut c_ulong) = (-1, null_mut());
    // SAFETY: The kernel writes only `node`, and checks the address itself.
    unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut node,
            no_mask,
            0_u64,
            address,
            NODE_OF_ADDRESS,
        )
    };
    usize::try_from(node).ok()
}
