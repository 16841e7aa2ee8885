//! The class `Peer`. Its methods make tokens, whose completions name a peer in turn, so they lie
//! above both, in `peer_methods`.

use std::sync::Arc;

use pyo3::prelude::*;

use super::runtime::Runtime;

/// An authenticated connection to another engine, or to this one.
///
/// It lasts until either side closes it, whether or not this object is kept.
#[pyclass(module = "spinlane", frozen)]
pub struct Peer {
    pub(super) runtime: Arc<Runtime>,
    pub(super) peer: crate::Peer,
}

impl Peer {
    pub(super) fn new(runtime: &Arc<Runtime>, peer: crate::Peer) -> Self {
        Self { runtime: runtime.clone(), peer }
    }
}
