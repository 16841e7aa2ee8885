//! The kinds of handle. To C each is a pointer, but it holds an id and is never followed.

use std::ffi::c_void;
use std::sync::LazyLock;

use super::failure::{Failure, Outcome, call, failure, invalid};
use super::status::*;
use super::table::{Guard, Miss, Table, tag_of};
use crate::gpu::{Event, Latch, Trigger};
use crate::{
    Buf, Builder, Connecting, Engine, Grant, Peer, Plan, Pool, Region, Rejection, Remote,
    fork_generation,
};

/// The settings of an engine that has not started. One thread at a time may use it.
pub struct spinlane_builder;
/// Owns the NICs, pollers and registrations of one process. Closing it shuts it down, and on return
/// neither it nor a peer touches any of its memory.
pub struct spinlane_engine;
/// A connection to another engine, or to this one. Closing the handle leaves it connected.
pub struct spinlane_peer;
/// Registered memory that peers can be granted. Closing it revokes its grants, and waits until no
/// byte of them can land.
pub struct spinlane_region;
/// Buffers of one size, in memory that was registered once.
pub struct spinlane_pool;
/// The lease of one slot of a pool, which closing it returns. One thread at a time may use it.
pub struct spinlane_buffer;
/// One peer's right to some memory. Closing it only starts its revocation; see
/// `spinlane_grant_revoke`.
pub struct spinlane_grant;
/// A peer's memory that we may read or write.
pub struct spinlane_remote;
/// Many pieces to copy, as one operation.
pub struct spinlane_plan;
/// For submitting and polling, by one thread at a time. Closing it cancels its operations.
pub struct spinlane_port;
/// A point in a CUDA stream that an operation can wait for.
pub struct spinlane_event;
/// A counter that the host or a kernel raises, and that an operation can wait for.
pub struct spinlane_trigger;
/// Makes a CUDA stream wait for operations.
pub struct spinlane_latch;
/// A connection that is being made in the background. Closing it stops further tries.
pub struct spinlane_connecting;

/// What a handle names. `ALONE` is as for [`Table`].
pub(super) trait Kind<const ALONE: bool> {
    type Value: 'static;
    const TAG: u8;

    fn table() -> &'static Table<Self::Value, ALONE>;
}

pub(super) type Shared<T> = Guard<'static, T, false>;

macro_rules! kinds {
    ($($tag:literal $name:literal $kind:ident: $value:ty, alone = $alone:literal;)+) => {
        $(impl Kind<$alone> for $kind {
            type Value = $value;
            const TAG: u8 = $tag;

            #[inline]
            fn table() -> &'static Table<$value, $alone> {
                static TABLE: LazyLock<Table<$value, $alone>> = LazyLock::new(|| Table::new($tag));
                &TABLE
            }
        })+

        fn name_of(tag: u8) -> Option<&'static str> {
            match tag {
                $($tag => Some($name),)+
                PORT_TAG => Some("port"),
                _ => None,
            }
        }

        /// Closes a handle of any of these kinds.
        pub(super) fn close_any(handle: *const c_void) -> Outcome {
            match tag_of(handle.addr() as u64) {
                $($tag => close(handle.cast::<$kind>()),)+
                _ => Err(misfit(handle.addr() as u64, "handle")),
            }
        }
    };
}

/// A port holds handles of the other kinds, so its table lies with it.
pub(super) const PORT_TAG: u8 = 0xca;

// No address of a process has one of these as its top byte.
kinds! {
    0xc1 "builder" spinlane_builder: Builder, alone = true;
    0xc2 "engine" spinlane_engine: Engine, alone = false;
    0xc3 "peer" spinlane_peer: Peer, alone = false;
    0xc4 "region" spinlane_region: Region, alone = false;
    0xc5 "pool" spinlane_pool: Pool, alone = false;
    0xc6 "buffer" spinlane_buffer: Option<Buf>, alone = true;
    0xc7 "grant" spinlane_grant: Grant, alone = false;
    0xc8 "remote" spinlane_remote: Remote, alone = false;
    0xc9 "plan" spinlane_plan: Plan, alone = false;
    0xcb "event" spinlane_event: Event, alone = false;
    0xcc "trigger" spinlane_trigger: Trigger, alone = false;
    0xcd "latch" spinlane_latch: Latch, alone = false;
    0xce "connecting" spinlane_connecting: Connecting, alone = false;
}

#[cold]
pub(super) fn misfit(id: u64, wanted: &str) -> Failure {
    let wrong = |what| {
        failure(SPINLANE_ERR_WRONG_HANDLE, format_args!("the {wanted} that was given is {what}"))
    };
    match name_of(tag_of(id)) {
        _ if id == 0 => failure(SPINLANE_ERR_NULL_HANDLE, format_args!("the {wanted} is null")),
        Some(kind) => wrong(format!("a handle of another kind: {kind}")),
        None => wrong("no handle of spinlane's".to_owned()),
    }
}

#[cold]
fn missed(miss: Miss, tag: u8) -> Failure {
    let name = name_of(tag).unwrap_or("handle");
    let (status, cause) = match miss {
        Miss::Inherited => return Rejection::Forked.into(),
        Miss::Busy => (SPINLANE_ERR_BUSY, "is in use by another thread; give each thread its own"),
        Miss::Closed if tag == spinlane_buffer::TAG => {
            (SPINLANE_ERR_CLOSED_HANDLE, "was closed or submitted; its completion has a new handle")
        }
        Miss::Closed => (SPINLANE_ERR_CLOSED_HANDLE, "was closed"),
    };
    failure(status, format_args!("the {name} {cause}"))
}

#[inline]
pub(super) fn get<K: Kind<ALONE>, const ALONE: bool>(
    handle: *const K,
) -> Outcome<Guard<'static, K::Value, ALONE>> {
    let id = handle.addr() as u64;
    if tag_of(id) != K::TAG {
        return Err(misfit(id, name_of(K::TAG).unwrap_or("handle")));
    }
    K::table().get(id, fork_generation()).map_err(|miss| missed(miss, K::TAG))
}

/// As [`get`], for a handle that may be null.
#[inline]
pub(super) fn optional<K: Kind<ALONE>, const ALONE: bool>(
    handle: *const K,
) -> Outcome<Option<Guard<'static, K::Value, ALONE>>> {
    (!handle.is_null()).then(|| get(handle)).transpose()
}

/// For a handle that is known to be of its kind.
pub(super) fn close<K: Kind<ALONE>, const ALONE: bool>(handle: *const K) -> Outcome {
    K::table().close(handle.addr() as u64, fork_generation()).map_err(|miss| missed(miss, K::TAG))
}

pub(super) fn open<K: Kind<ALONE>, const ALONE: bool>(value: K::Value) -> Outcome<*mut K> {
    let full =
        || failure(SPINLANE_ERR_LIMIT, "16 million handles of this kind are open; close some");
    let id = K::table().open(value, fork_generation()).ok_or_else(full)?;
    Ok(std::ptr::without_provenance_mut(id as usize))
}

/// The body of a function that makes a handle. After a failure the handle is null.
pub(super) fn make<K: Kind<ALONE>, const ALONE: bool>(
    handle: Option<&mut *mut K>,
    value: impl FnOnce() -> Outcome<K::Value>,
) -> spinlane_status {
    call(|| {
        let handle = handle.ok_or_else(|| invalid("the place for the new handle is null"))?;
        *handle = std::ptr::null_mut();
        *handle = open(value()?)?;
        Ok(())
    })
}
