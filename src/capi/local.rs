//! Copies and reductions that need no peer. They run on the calling thread or in its stream.

use std::ffi::c_void;

use super::arguments::{Growing, read};
use super::failure::{Outcome, call, invalid};
use super::handle::{get, optional, spinlane_plan, spinlane_region};
use super::memory::{slice, with_plan};
use super::op::reduction;
use super::status::*;
use crate::LocalCopy;
use crate::gpu::Stream;

/// A copy or a reduction between two regions of this process, on the host or on a GPU.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spinlane_local_copy {
    /// Set it to `sizeof(spinlane_local_copy)`.
    pub size: u32,
    /// None is defined, so it must be 0.
    pub flags: u32,
    pub source: *const spinlane_region,
    pub source_offset: u64,
    pub destination: *const spinlane_region,
    pub destination_offset: u64,
    /// The length of both sides. It may be `SPINLANE_REST`. With a plan, 0 stands for that too.
    pub len: u64,
    /// The pieces to copy, or null for all of the length.
    pub plan: *const spinlane_plan,
    /// With no plan: a `SPINLANE_REDUCE_*` and a `SPINLANE_ELEMENT_*`, or 0 for both to copy.
    pub reduce: u32,
    pub element: u32,
}

// SAFETY: It begins with its size, and has only integers and pointers, with no padding.
unsafe impl Growing for spinlane_local_copy {
    const NAME: &str = "spinlane_local_copy";
    const FIRST_BYTES: usize = 64;
}

fn run(asked: spinlane_local_copy, stream: Option<Stream>) -> Outcome {
    if asked.flags != 0 {
        return Err(invalid("the spinlane_local_copy sets `flags`, of which there are none"));
    }
    let (source, destination) = (get(asked.source)?, get(asked.destination)?);
    let plan = optional(asked.plan)?;
    let len = with_plan(asked.len, plan.is_some());
    let from = slice(&source, asked.source_offset, len);
    let to = slice(&destination, asked.destination_offset, len);
    let local = match (&plan, reduction(asked.reduce, asked.element)?) {
        (None, None) => LocalCopy::new(from, to),
        (Some(plan), None) => LocalCopy::plan(from, to, plan),
        (None, Some((reduce, element))) => LocalCopy::reduce(from, to, reduce, element),
        (Some(_), Some(_)) => return Err(invalid("a reduction takes no plan")),
    };
    Ok(stream.map_or_else(|| local.run(), |stream| local.run_on(stream))?)
}

/// Does it, and returns once the CPU and later GPU work see the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_local_copy_run(
    local: *const spinlane_local_copy,
) -> spinlane_status {
    // SAFETY: The caller vouches for its pointers.
    call(|| run(unsafe { read(local) }?, None))
}

/// Puts it into the stream, and keeps both regions' memory alive until it is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_local_copy_run_on(
    local: *const spinlane_local_copy,
    gpu: u32,
    stream: *mut c_void,
) -> spinlane_status {
    // SAFETY: The caller vouches for its pointers and its stream.
    call(|| unsafe { run(read(local)?, Some(Stream::from_raw(gpu, stream))) })
}
