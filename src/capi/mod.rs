//! The C interface, over the public Rust API. It starts no thread of its own.
//!
//! Handles are ids in lock-free tables, which any thread may use. The comments of what is exported
//! become `spinlane.h`, by `make header`. Its opening states what C callers vouch for, on which the
//! `unsafe` blocks here rest. Names, numbers and layouts are the ABI: they are only ever added to.

#![allow(unsafe_code, non_camel_case_types)]

mod arguments;
mod close;
mod engine;
mod failure;
mod handle;
mod local;
mod log;
mod memory;
mod op;
mod order;
mod peer;
mod plan;
mod port;
mod status;
mod step;
mod submit;
mod table;
