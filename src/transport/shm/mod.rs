//! A link to a process on this host. One worker steps it.
//!
//! Each side writes only its own sealed segment, and maps the peer's read-only. Whatever is read
//! from the peer is read once, and checked.

mod link;
mod offer;
mod ring;
mod segment;
mod wake;
mod word;

pub(crate) use offer::Offer;
