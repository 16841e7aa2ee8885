//! Closing a handle, and what that ends for each kind. Any thread may do it.

use std::ffi::c_void;
use std::time::Duration;

use super::failure::call;
use super::handle::{
    Kind, close, close_any, get, spinlane_connecting, spinlane_engine, spinlane_port,
    spinlane_region,
};
use super::status::*;
use super::table::tag_of;

/// Closes a handle of any kind. Handles may be closed in any order, and while other threads or
/// operations in flight use them: what they name lasts until those have finished.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_close(handle: *const c_void) -> spinlane_status {
    call(|| {
        // Before the handle goes: a drop would wait for the threads that are in its calls, and a
        // second closer must not be told that it is closed while its memory is still in use.
        let mut waited = Ok(());
        match tag_of(handle.addr() as u64) {
            spinlane_engine::TAG => get(handle.cast::<spinlane_engine>())?.shutdown(),
            spinlane_region::TAG => {
                waited = get(handle.cast::<spinlane_region>())?.close(Duration::MAX);
            }
            spinlane_connecting::TAG => get(handle.cast::<spinlane_connecting>())?.cancel(),
            spinlane_port::TAG => return close(handle.cast::<spinlane_port>()),
            _ => {}
        }
        close_any(handle)?;
        Ok(waited?)
    })
}
