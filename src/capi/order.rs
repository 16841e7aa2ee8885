//! Stream order: events, triggers and latches. Any thread may call these.

use std::ffi::c_void;
use std::time::Duration;

use super::arguments::answer;
use super::failure::call;
use super::handle::{get, make, spinlane_event, spinlane_latch, spinlane_trigger};
use super::status::*;
use crate::gpu::{Event, Latch, Stream, Trigger};

/// Makes the point after all the work that is in the stream now. Here and below, `stream` is a
/// `CUstream` or `cudaStream_t` of that GPU's primary context, or null for its default stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_event_record(
    gpu: u32,
    stream: *mut c_void,
    event: Option<&mut *mut spinlane_event>,
) -> spinlane_status {
    // SAFETY: The caller vouches for its stream.
    make(event, || Ok(Event::record(unsafe { Stream::from_raw(gpu, stream) })?))
}

/// Names a `CUevent` or `cudaEvent_t` that the caller has recorded. The caller keeps it live, and
/// out of any graph capture, until every operation that waits for it has completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_event_wrap(
    gpu: u32,
    cuda_event: *mut c_void,
    event: Option<&mut *mut spinlane_event>,
) -> spinlane_status {
    // SAFETY: The caller vouches for its event.
    make(event, || Ok(unsafe { Event::from_raw(gpu, cuda_event) }?))
}

/// Makes a counter at 0. It needs no GPU.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_trigger_new(
    trigger: Option<&mut *mut spinlane_trigger>,
) -> spinlane_status {
    make(trigger, || Ok(Trigger::new()))
}

/// How often it has been raised, by the host and by the GPU together.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_trigger_value(
    trigger: *const spinlane_trigger,
    value: Option<&mut u64>,
) -> spinlane_status {
    answer(value, || Ok(get(trigger)?.value()))
}

/// Adds 1 now.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_trigger_bump(trigger: *const spinlane_trigger) -> spinlane_status {
    call(|| get(trigger).map(|trigger| trigger.bump()))
}

/// Adds 1 once the work that is in the stream now has finished. A graph can capture it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_trigger_bump_on(
    trigger: *const spinlane_trigger,
    gpu: u32,
    stream: *mut c_void,
) -> spinlane_status {
    // SAFETY: The caller vouches for its stream.
    call(|| Ok(get(trigger)?.bump_on(unsafe { Stream::from_raw(gpu, stream) })?))
}

/// The device address of a `uint64_t` through which a kernel raises the counter: with
/// `__threadfence_system()` after its data, and then `atomicAdd`. It is good until the close.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_trigger_address(
    trigger: *const spinlane_trigger,
    gpu: u32,
    address: Option<&mut u64>,
) -> spinlane_status {
    answer(address, || Ok(get(trigger)?.address(gpu)?))
}

/// Makes a latch. Each operation that names it releases it once, and the nth hold ends at the nth
/// release. A hold gives up after `timeout_ns`, for which 0 stands for a minute. It needs no GPU.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_latch_new(
    timeout_ns: u64,
    latch: Option<&mut *mut spinlane_latch>,
) -> spinlane_status {
    make(latch, || match timeout_ns {
        0 => Ok(Latch::new()),
        _ => Ok(Latch::with_timeout(Duration::from_nanos(timeout_ns))),
    })
}

/// Makes the work that enters the stream after this call wait for one more release. It does not
/// block, and a graph can capture it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_latch_hold(
    latch: *const spinlane_latch,
    gpu: u32,
    stream: *mut c_void,
) -> spinlane_status {
    // SAFETY: The caller vouches for its stream.
    call(|| Ok(get(latch)?.hold(unsafe { Stream::from_raw(gpu, stream) })?))
}

/// How many operations that name it have ended.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_latch_releases(
    latch: *const spinlane_latch,
    releases: Option<&mut u64>,
) -> spinlane_status {
    answer(releases, || Ok(get(latch)?.releases()))
}

/// Returns the first fault of an operation or a hold since the latch was made or cleared.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_latch_status(latch: *const spinlane_latch) -> spinlane_status {
    call(|| Ok(get(latch)?.status()?))
}

/// Forgets a fault. Call it when no operation that names the latch is in flight.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_latch_clear(latch: *const spinlane_latch) -> spinlane_status {
    call(|| get(latch).map(|latch| latch.clear()))
}

/// The device address of a `uint32_t` that is 0 unless there is a fault. It is good until the close.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_latch_status_address(
    latch: *const spinlane_latch,
    gpu: u32,
    address: Option<&mut u64>,
) -> spinlane_status {
    answer(address, || Ok(get(latch)?.status_address(gpu)?))
}
