//! What a server's step needs in order not to block. Any thread may call these.

use std::ffi::{c_char, c_int};
use std::os::fd::AsRawFd;
use std::time::Duration;

use super::arguments::{answer, text};
use super::failure::{PENDING, call, failure};
use super::handle::{get, make, spinlane_connecting, spinlane_engine, spinlane_peer};
use super::status::*;

/// Starts `spinlane_engine_connect` in the background, and returns at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_engine_start_connect(
    engine: *const spinlane_engine,
    address: *const c_char,
    timeout_ns: u64,
    connecting: Option<&mut *mut spinlane_connecting>,
) -> spinlane_status {
    make(connecting, || {
        // SAFETY: The caller vouches for its pointers.
        let address = unsafe { text(address, "the address") }?;
        Ok(get(engine)?.start_connect(address, Duration::from_nanos(timeout_ns))?)
    })
}

/// Gives what `spinlane_engine_connect` would have, as often as it is asked, with a new handle each
/// time. Returns `SPINLANE_PENDING` if the attempt goes on after this wait. A timeout of 0 only polls.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_connecting_wait(
    connecting: *const spinlane_connecting,
    timeout_ns: u64,
    peer: Option<&mut *mut spinlane_peer>,
) -> spinlane_status {
    make(peer, || Ok(get(connecting)?.wait(Duration::from_nanos(timeout_ns)).ok_or(PENDING)??))
}

/// As `spinlane_engine_peer`, but also for the last 4,096 peers that were lost.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_engine_known_peer(
    engine: *const spinlane_engine,
    id: u64,
    peer: Option<&mut *mut spinlane_peer>,
) -> spinlane_status {
    let unknown = || failure(SPINLANE_ERR_PEER_LOST, format_args!("no peer has the id {id}"));
    make(peer, || get(engine)?.known_peer(id.into()).ok_or_else(unknown))
}

/// Returns `SPINLANE_OK` if a message of this peer waits for a receive, and else `SPINLANE_PENDING`.
/// It may lag by a moment, so follow it with a receive that has `SPINLANE_NO_WAIT`.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_peer_has_message(peer: *const spinlane_peer) -> spinlane_status {
    call(|| get(peer)?.has_message().then_some(()).ok_or(PENDING))
}

/// The engine's file descriptor for `select`, `poll` and `epoll`. It becomes readable when an
/// operation of any port ends, a message arrives with no receive posted, there is an event or a peer
/// to accept, or a background connection or a revocation ends. It starts out readable.
///
/// Do not read or close it: it is the engine's, until that is closed. An inline engine has none.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_engine_notifier(
    engine: *const spinlane_engine,
    fd: Option<&mut c_int>,
) -> spinlane_status {
    answer(fd, || Ok(get(engine)?.notifier()?.as_raw_fd()))
}

/// Makes that descriptor unreadable until the next news. First clear it, then take all that is there.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_engine_clear_notifier(
    engine: *const spinlane_engine,
) -> spinlane_status {
    call(|| {
        get(engine)?.notifier()?.clear();
        Ok(())
    })
}
