//! The functions that `plugin.cpp` calls, on any thread. A panic in one ends the process.
//!
//! They share one contract: a back end comes from `create` and has not been destroyed, and every
//! list is valid for the length of the call.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;

use super::backend::Backend;
use super::failure::{Outcome, Status};
use super::initiator::RequestId;
use super::transfer::{Key, Piece};
use crate::{Builder, Engine};

/// A borrowed list, from which only the C++ half and this file make values.
#[repr(C)]
pub struct List<T> {
    first: *const T,
    len: usize,
}

type Bytes = List<u8>;

impl<T> List<T> {
    fn of(items: &[T]) -> Self {
        Self { first: items.as_ptr(), len: items.len() }
    }

    fn get(&self) -> &[T] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: See the file's contract. No list is kept beyond its call.
        unsafe { std::slice::from_raw_parts(self.first, self.len) }
    }
}

type Deliver = extern "C" fn(context: *mut c_void, agent: Bytes, notification: Bytes);

/// `plugin.cpp` declares the same fields in the same order.
#[repr(C)]
pub struct Calls {
    version: extern "C" fn() -> *const u8,
    create: extern "C" fn(Bytes, List<[Bytes; 2]>) -> *const Backend,
    destroy: unsafe extern "C" fn(*const Backend),
    connection_info: extern "C" fn(&Backend) -> Bytes,
    register: unsafe extern "C" fn(&Backend, u64, u64, &mut Key) -> Status,
    deregister: extern "C" fn(&Backend, Key) -> Status,
    load_agent: extern "C" fn(&Backend, Bytes, Bytes) -> Status,
    connect: extern "C" fn(&Backend, Bytes) -> Status,
    remove_agent: extern "C" fn(&Backend, Bytes) -> Status,
    load_memory: extern "C" fn(&Backend, Bytes, Key, u64) -> Status,
    unload_memory: extern "C" fn(&Backend, Key) -> Status,
    prepare: extern "C" fn(&Backend, Bytes, bool, &[List<Piece>; 2], &mut RequestId) -> Status,
    post: extern "C" fn(&Backend, RequestId, Option<&Bytes>) -> Status,
    check: extern "C" fn(&Backend, RequestId) -> Status,
    release: extern "C" fn(&Backend, RequestId) -> Status,
    notify: extern "C" fn(&Backend, Bytes, Bytes) -> Status,
    take_notifications: extern "C" fn(&Backend, *mut c_void, Deliver) -> Status,
}

pub static CALLS: Calls = Calls {
    version,
    create,
    destroy,
    connection_info,
    register,
    deregister,
    load_agent,
    connect,
    remove_agent,
    load_memory,
    unload_memory,
    prepare,
    post,
    check,
    release,
    notify,
    take_notifications,
};

/// NIXL passes on only the status, so the cause goes to the log.
fn poll(backend: &Backend, what: &str, work: impl FnOnce() -> Outcome<Status>) -> Status {
    if backend.is_inherited() {
        return Status::Backend;
    }
    work().unwrap_or_else(|failure| {
        tracing::error!("{what} failed: {}", failure.cause);
        failure.status
    })
}

fn call(backend: &Backend, what: &str, work: impl FnOnce() -> Outcome) -> Status {
    poll(backend, what, || work().map(|()| Status::Success))
}

/// For work that cannot fail. A forked child has nothing to do, as no transfer touches its memory.
fn always(backend: &Backend, work: impl FnOnce()) -> Status {
    if !backend.is_inherited() {
        work();
    }
    Status::Success
}

extern "C" fn version() -> *const u8 {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr()
}

extern "C" fn create(agent: Bytes, parameters: List<[Bytes; 2]>) -> *const Backend {
    let text = |bytes: &Bytes| String::from_utf8_lossy(bytes.get()).into_owned();
    let mut parameters = Vec::from_iter(parameters.get().iter().map(|it| it.each_ref().map(text)));
    // NIXL's have no order, and `nic` comes before its entry's keys.
    parameters.sort();
    let set = |builder: Builder, [key, value]: &[String; 2]| builder.set(key, value);
    let builder = parameters.iter().try_fold(Engine::builder(), set).map_err(Into::into);
    match builder.and_then(|builder| Backend::start(agent.get(), builder)) {
        Ok(backend) => Arc::into_raw(backend),
        Err(failure) => {
            tracing::error!("starting the NIXL back end failed: {}", failure.cause);
            std::ptr::null()
        }
    }
}

/// # Safety
///
/// The pointer is from `create`, and is not used again.
unsafe extern "C" fn destroy(backend: *const Backend) {
    // SAFETY: The caller vouches for it.
    let backend = unsafe { Arc::from_raw(backend) };
    backend.close();
    if backend.is_inherited() {
        std::mem::forget(backend);
    }
}

extern "C" fn connection_info(backend: &Backend) -> Bytes {
    Bytes::of(&backend.connection_info)
}

/// # Safety
///
/// As for [`Backend::register`], which is NIXL's rule too.
unsafe extern "C" fn register(backend: &Backend, address: u64, len: u64, key: &mut Key) -> Status {
    // SAFETY: The caller vouches for the memory.
    let register = || unsafe { backend.register(address, len) }.map(|made| *key = made);
    call(backend, "registering memory", register)
}

extern "C" fn deregister(backend: &Backend, key: Key) -> Status {
    call(backend, "deregistering memory", || backend.deregister(key))
}

extern "C" fn load_agent(backend: &Backend, agent: Bytes, info: Bytes) -> Status {
    call(backend, "adding a remote agent", || backend.load_agent(agent.get(), info.get()))
}

extern "C" fn connect(backend: &Backend, agent: Bytes) -> Status {
    call(backend, "connecting to an agent", || backend.connect(agent.get()))
}

extern "C" fn remove_agent(backend: &Backend, agent: Bytes) -> Status {
    always(backend, || backend.remove_agent(agent.get()))
}

extern "C" fn load_memory(backend: &Backend, agent: Bytes, key: Key, address: u64) -> Status {
    always(backend, || backend.agent().load(agent.get(), key, address))
}

extern "C" fn unload_memory(backend: &Backend, key: Key) -> Status {
    always(backend, || backend.agent().unload(key))
}

extern "C" fn prepare(
    backend: &Backend,
    agent: Bytes,
    is_write: bool,
    [local, remote]: &[List<Piece>; 2],
    id: &mut RequestId,
) -> Status {
    call(backend, "making a request", || {
        if local.len != remote.len {
            return Err(Status::InvalidParameter.because("its lists differ in length"));
        }
        backend.prepare(agent.get(), is_write, [local.get(), remote.get()]).map(|made| *id = made)
    })
}

extern "C" fn post(backend: &Backend, id: RequestId, notification: Option<&Bytes>) -> Status {
    poll(backend, "a transfer", || backend.agent().post(id, notification.map(Bytes::get)))
}

extern "C" fn check(backend: &Backend, id: RequestId) -> Status {
    poll(backend, "a transfer", || backend.agent().check(id))
}

extern "C" fn release(backend: &Backend, id: RequestId) -> Status {
    always(backend, || backend.release(id))
}

extern "C" fn notify(backend: &Backend, agent: Bytes, notification: Bytes) -> Status {
    call(backend, "a notification", || backend.agent().notify(agent.get(), notification.get()))
}

extern "C" fn take_notifications(
    backend: &Backend,
    context: *mut c_void,
    deliver: Deliver,
) -> Status {
    always(backend, || {
        let notifications = backend.agent().take_notifications();
        for (agent, notification) in &notifications {
            deliver(context, Bytes::of(agent), Bytes::of(notification));
        }
    })
}
