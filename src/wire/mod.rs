//! Pure codecs for everything that crosses to a peer. All input is untrusted.

pub(crate) mod bulk;
pub(crate) mod control;
pub(crate) mod descriptor;
pub(crate) mod frame;
pub(crate) mod handshake;
#[cfg(all(test, not(spinlane_loom)))]
mod tests;

/// The peer sent something that the protocol does not allow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Broken;
