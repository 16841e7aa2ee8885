//! Peers, their events, and the grants to and from them. Any thread may call these.

use std::ffi::{c_char, c_void};
use std::time::Duration;

use super::arguments::{Growing, answer, array, describe, give_bytes, give_text, text};
use super::failure::{Failure, PENDING, call, failure, invalid};
use super::handle::{
    get, make, spinlane_engine, spinlane_grant, spinlane_peer, spinlane_region, spinlane_remote,
};
use super::memory::slice;
use super::status::*;
use crate::{Descriptor, Fault, PeerEvent, Rights, Transport};

/// Shared memory, between processes of one host.
pub const SPINLANE_TRANSPORT_SHM: u32 = 1;
/// RDMA through libibverbs.
pub const SPINLANE_TRANSPORT_VERBS: u32 = 2;
/// TCP sockets.
pub const SPINLANE_TRANSPORT_TCP: u32 = 3;
/// An engine's connection to itself.
pub const SPINLANE_TRANSPORT_LOCAL: u32 = 4;

/// The right to read.
pub const SPINLANE_RIGHT_READ: u32 = 1;
/// The right to write.
pub const SPINLANE_RIGHT_WRITE: u32 = 2;
/// The right to add to, and to compare and swap, aligned 64-bit words of host memory.
pub const SPINLANE_RIGHT_ATOMIC: u32 = 4;

const RIGHTS: [(u32, Rights); 3] = [
    (SPINLANE_RIGHT_READ, Rights::READ),
    (SPINLANE_RIGHT_WRITE, Rights::WRITE),
    (SPINLANE_RIGHT_ATOMIC, Rights::ATOMIC),
];

/// A peer has connected, from either side.
pub const SPINLANE_PEER_UP: u32 = 1;
/// A peer is lost for good. Its operations fail and its grants end.
pub const SPINLANE_PEER_DOWN: u32 = 2;
/// A verbs link has passed its probe and is in use.
pub const SPINLANE_PEER_LINK_UP: u32 = 3;
/// A verbs link has failed. The engine rebuilds it when it can.
pub const SPINLANE_PEER_LINK_DOWN: u32 = 4;
/// A peer's write into our memory has failed. Bytes of it may land until the grant is revoked.
pub const SPINLANE_PEER_WRITE_FAILED: u32 = 5;

/// What is known of a peer.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spinlane_peer_info {
    /// Set it to `sizeof(spinlane_peer_info)`.
    pub size: u32,
    /// A `SPINLANE_TRANSPORT_*`. It changes only from TCP to verbs, once that works.
    pub transport: u32,
    /// The id that completions and events carry. It is never 0.
    pub id: u64,
    /// `SPINLANE_OK`, or the fault by which the peer was lost.
    pub fault: spinlane_status,
    /// The peer's address for people to read, cut short if need be.
    pub name: [c_char; 268],
}

// SAFETY: It begins with its size, and has only integers, with no padding between them.
unsafe impl Growing for spinlane_peer_info {
    const NAME: &str = "spinlane_peer_info";
    const FIRST_BYTES: usize = 288;
}

/// Something that happened to a peer.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spinlane_peer_event {
    /// Set it to `sizeof(spinlane_peer_event)`.
    pub size: u32,
    /// A `SPINLANE_PEER_*`. Skip those that you do not know.
    pub kind: u32,
    /// The peer's id.
    pub peer: u64,
    /// Of a failed write, the id of its grant.
    pub grant: u64,
    /// The fault behind it, or `SPINLANE_OK`.
    pub cause: spinlane_status,
    /// Of a link, the NIC at this end.
    pub nic: [c_char; 68],
}

// SAFETY: It begins with its size, and has only integers, with no padding between them.
unsafe impl Growing for spinlane_peer_event {
    const NAME: &str = "spinlane_peer_event";
    const FIRST_BYTES: usize = 96;
}

/// What a peer has granted.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spinlane_remote_info {
    /// Set it to `sizeof(spinlane_remote_info)`.
    pub size: u32,
    /// Some of `SPINLANE_RIGHT_*`.
    pub rights: u32,
    /// The length in bytes.
    pub len: u64,
    /// The id of the peer that owns the memory.
    pub peer: u64,
}

// SAFETY: It begins with its size, and has only integers, with no padding between them.
unsafe impl Growing for spinlane_remote_info {
    const NAME: &str = "spinlane_remote_info";
    const FIRST_BYTES: usize = 24;
}

fn fixed<const N: usize>(text: &str) -> [c_char; N] {
    let mut bytes = text.bytes().take(N - 1);
    std::array::from_fn(|_| bytes.next().unwrap_or(0) as c_char)
}

fn status(fault: Option<Fault>) -> spinlane_status {
    fault.map_or(SPINLANE_OK, |fault| Failure::from(fault).0)
}

/// Connects to the engine that listens at "host:port", and keeps trying while nobody does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_engine_connect(
    engine: *const spinlane_engine,
    address: *const c_char,
    timeout_ns: u64,
    peer: Option<&mut *mut spinlane_peer>,
) -> spinlane_status {
    make(peer, || {
        // SAFETY: The caller vouches for its pointers.
        let address = unsafe { text(address, "the address") }?;
        Ok(get(engine)?.connect(address, Duration::from_nanos(timeout_ns))?)
    })
}

/// The next peer that has connected to this engine, or `SPINLANE_ERR_TIMED_OUT`.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_engine_accept(
    engine: *const spinlane_engine,
    timeout_ns: u64,
    peer: Option<&mut *mut spinlane_peer>,
) -> spinlane_status {
    make(peer, || Ok(get(engine)?.accept(Duration::from_nanos(timeout_ns))?))
}

/// The engine's connection to itself.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_engine_myself(
    engine: *const spinlane_engine,
    peer: Option<&mut *mut spinlane_peer>,
) -> spinlane_status {
    make(peer, || Ok(get(engine)?.myself()?))
}

/// A new handle of the peer that a completion or an event names, or `SPINLANE_ERR_PEER_LOST`.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_engine_peer(
    engine: *const spinlane_engine,
    id: u64,
    peer: Option<&mut *mut spinlane_peer>,
) -> spinlane_status {
    make(peer, || {
        let found = get(engine)?.peers().into_iter().find(|peer| u64::from(peer.id()) == id);
        found.ok_or_else(|| failure(SPINLANE_ERR_PEER_LOST, format!("no peer has the id {id}")))
    })
}

/// Takes the oldest event, or returns `SPINLANE_PENDING` if none comes in time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_engine_next_event(
    engine: *const spinlane_engine,
    timeout_ns: u64,
    event: *mut spinlane_peer_event,
) -> spinlane_status {
    let next = || {
        let event = get(engine)?.next_event(Duration::from_nanos(timeout_ns)).ok_or(PENDING)?;
        let (kind, grant, cause, nic) = match &event {
            PeerEvent::Up { .. } => (SPINLANE_PEER_UP, 0, None, ""),
            PeerEvent::Down { cause, .. } => (SPINLANE_PEER_DOWN, 0, Some(*cause), ""),
            PeerEvent::LinkUp { nic, .. } => (SPINLANE_PEER_LINK_UP, 0, None, &**nic),
            PeerEvent::LinkDown { nic, cause, .. } => {
                (SPINLANE_PEER_LINK_DOWN, 0, Some(*cause), &**nic)
            }
            PeerEvent::WriteFailed { grant, cause, .. } => {
                (SPINLANE_PEER_WRITE_FAILED, *grant, Some(*cause), "")
            }
        };
        let (peer, cause) = (event.peer().into(), status(cause));
        Ok(spinlane_peer_event { size: 0, kind, peer, grant, cause, nic: fixed(nic) })
    };
    // SAFETY: The caller vouches for its pointers.
    unsafe { describe(event, next) }
}

/// Describes a peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_peer_describe(
    peer: *const spinlane_peer,
    info: *mut spinlane_peer_info,
) -> spinlane_status {
    let gather = || {
        let peer = get(peer)?;
        let transport = match peer.transport() {
            Transport::Shm => SPINLANE_TRANSPORT_SHM,
            Transport::Verbs => SPINLANE_TRANSPORT_VERBS,
            Transport::Tcp => SPINLANE_TRANSPORT_TCP,
            Transport::Local => SPINLANE_TRANSPORT_LOCAL,
        };
        let (id, fault) = (peer.id().into(), status(peer.fault()));
        Ok(spinlane_peer_info { size: 0, transport, id, fault, name: fixed(peer.name()) })
    };
    // SAFETY: The caller vouches for its pointers.
    unsafe { describe(info, gather) }
}

/// Ends the connection. Its operations fail, and on return its grants have ended. The handle stays
/// open.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_peer_disconnect(peer: *const spinlane_peer) -> spinlane_status {
    call(|| get(peer).map(|peer| peer.close()))
}

/// Gives the peer some of `SPINLANE_RIGHT_*` to a range of a region. `len` may be `SPINLANE_REST`.
/// It registers nothing and makes no system call, so make one for each request.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_peer_grant(
    peer: *const spinlane_peer,
    region: *const spinlane_region,
    offset: u64,
    len: u64,
    rights: u32,
    grant: Option<&mut *mut spinlane_grant>,
) -> spinlane_status {
    make(grant, || {
        let (peer, region) = (get(peer)?, get(region)?);
        if RIGHTS.iter().fold(rights, |unknown, (bit, _)| unknown & !bit) != 0 {
            return Err(invalid(format_args!("{rights:#x} is no set of SPINLANE_RIGHT_*")));
        }
        let given = RIGHTS.iter().filter(|(bit, _)| rights & bit != 0).map(|(_, right)| *right);
        Ok(peer
            .grant(slice(&region, offset, len), given.fold(Rights::NONE, |all, one| all | one))?)
    })
}

/// Revokes the grant, and returns `SPINLANE_OK` once no byte of it can land. It needs no port, and
/// works in every state of the peer and the engine. `SPINLANE_PENDING` means that the time ran out:
/// the revocation goes on, so call again before reusing the memory. The handle stays open.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_grant_revoke(
    grant: *const spinlane_grant,
    timeout_ns: u64,
) -> spinlane_status {
    call(|| quiet(get(grant)?.revoke(Duration::from_nanos(timeout_ns))))
}

/// As `spinlane_grant_revoke`, for every grant that was ever made of the region, those whose handles
/// were closed too. New grants of it are refused from now on. The handle stays open.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_region_revoke(
    region: *const spinlane_region,
    timeout_ns: u64,
) -> spinlane_status {
    call(|| quiet(get(region)?.close(Duration::from_nanos(timeout_ns))))
}

fn quiet(waited: Result<(), Fault>) -> Result<(), Failure> {
    waited.map_err(|fault| if fault == Fault::TimedOut { PENDING } else { fault.into() })
}

/// The number by which events name the grant.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_grant_id(
    grant: *const spinlane_grant,
    id: Option<&mut u64>,
) -> spinlane_status {
    answer(id, || Ok(get(grant)?.id()))
}

/// The grant's descriptor, which the peer imports. It takes 68 bytes, and 12 more for each NIC.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_grant_descriptor(
    grant: *const spinlane_grant,
    bytes: *mut c_void,
    capacity: usize,
    len: Option<&mut usize>,
) -> spinlane_status {
    // SAFETY: The caller vouches for its pointers.
    unsafe { give_bytes((bytes, capacity, len), &[], || Ok(get(grant)?.descriptor().to_bytes())) }
}

/// The grant's descriptor as text, which needs no escaping in JSON or a URL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_grant_descriptor_text(
    grant: *const spinlane_grant,
    text: *mut c_char,
    capacity: usize,
    len: Option<&mut usize>,
) -> spinlane_status {
    // SAFETY: The caller vouches for its pointers.
    unsafe { give_text((text, capacity, len), || Ok(get(grant)?.descriptor().to_string())) }
}

/// Turns a descriptor that this peer made for us into something that operations can name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_peer_import(
    peer: *const spinlane_peer,
    bytes: *const c_void,
    len: usize,
    remote: Option<&mut *mut spinlane_remote>,
) -> spinlane_status {
    make(remote, || {
        // SAFETY: The caller vouches for its pointers.
        let bytes = unsafe { array(bytes.cast::<u8>(), len, "the descriptor") }?;
        Ok(get(peer)?.import(&Descriptor::from_bytes(bytes)?)?)
    })
}

/// As `spinlane_peer_import`, for the text form.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_peer_import_text(
    peer: *const spinlane_peer,
    descriptor: *const c_char,
    remote: Option<&mut *mut spinlane_remote>,
) -> spinlane_status {
    make(remote, || {
        // SAFETY: The caller vouches for its pointers.
        let descriptor = unsafe { text(descriptor, "the descriptor") }?;
        Ok(get(peer)?.import(&descriptor.parse()?)?)
    })
}

/// Describes a peer's memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_remote_describe(
    remote: *const spinlane_remote,
    info: *mut spinlane_remote_info,
) -> spinlane_status {
    let gather = || {
        let remote = get(remote)?;
        let held = RIGHTS.iter().filter(|(_, right)| remote.rights().contains(*right));
        let rights = held.map(|(bit, _)| bit).sum();
        Ok(spinlane_remote_info { size: 0, rights, len: remote.len(), peer: remote.peer().into() })
    };
    // SAFETY: The caller vouches for its pointers.
    unsafe { describe(info, gather) }
}
