//! Operations as a worker holds them, from a port's request to its completion, and the
//! [`Context`] in which connections and rails work on them.

mod context;
pub(crate) mod gpus;
mod import;
pub(crate) mod ports;
mod progress;
mod request;
mod slab;
mod table;
pub(crate) mod tree;

pub(crate) use context::Context;
pub(crate) use import::{Import, Rkeys};
pub(crate) use progress::{Method, Progress};
pub(crate) use request::{Alias, Done, Extent, Gate, Held, Intake, Request, Route, Transfer, Work};
pub(crate) use slab::{Op, OpId, State, Wait};
pub(crate) use table::{Ops, Queue};
