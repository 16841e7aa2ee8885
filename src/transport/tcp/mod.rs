//! A link over two TCP sockets, one for each lane. One worker steps it.
//!
//! On the wire a slot is a frame: its length as a little-endian `u64`, its bytes, and padding to
//! a multiple of 8. TCP's own window is the credit, since a socket is read only when the slots
//! before have been released.

mod frame;
mod link;
mod receive;
mod send;
mod stand_in;
mod watch;

#[cfg(all(any(test, feature = "testkit"), not(spinlane_loom)))]
pub(crate) mod testkit;

pub(crate) use link::TcpLink;
pub(crate) use stand_in::StandIn;
pub(crate) use watch::LaneWatch;
