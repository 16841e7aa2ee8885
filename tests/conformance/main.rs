//! The guarantees, checked between two processes on every transport, and within one.
//!
//! Most cases are symmetric: both sides send, write and read at once, each with its own patterns.
//! So one case covers both directions and both kinds of memory, and also suits the self peer.

#[macro_use]
mod suite;
#[path = "../support/mod.rs"]
mod support;

mod abort;
mod bad_input;
mod cancel;
mod gates;
#[cfg(feature = "testkit")]
mod gpu_plans;
mod lifetimes;
mod messages;
mod pollers;
mod ports;
mod segments;
mod signals;
#[cfg(feature = "testkit")]
mod streams_on_gpu;
mod transfers;
