//! The frames that one socket has brought. The link's worker owns them.

use std::os::fd::BorrowedFd;

use super::frame::{HEADER_BYTES, WINDOW_BYTES, frame_bytes};
use crate::error::{Fault, Result};
use crate::memory::span::Span;
use crate::sys::os::memory::Mapping;
use crate::sys::os::socket;

/// The start of a frame is moved to the front while it is no longer than this.
const MOVED_BYTES: usize = 4096;

/// A read fills the window, and goes past it only to finish a frame and get the next header.
/// So every frame fits where it starts, and a long one is never moved.
pub(super) struct ReceiveBuffer {
    buffer: Mapping,
    slot_bytes: usize,
    /// The unreleased bytes. `start` is where a frame starts.
    start: usize,
    end: usize,
    /// Whether `arrived` has returned the first frame.
    lent: bool,
    /// Whether the socket is never to be read again.
    ended: bool,
    total_bytes: u64,
}

impl ReceiveBuffer {
    pub fn new(slot_bytes: usize) -> Result<Self> {
        let buffer = Mapping::anonymous(WINDOW_BYTES + frame_bytes(slot_bytes) + HEADER_BYTES)?;
        Ok(Self { buffer, slot_bytes, start: 0, end: 0, lent: false, ended: false, total_bytes: 0 })
    }

    /// Reads the socket once, unless a whole frame is waiting, and says whether bytes came.
    #[inline]
    pub fn read(&mut self, socket: BorrowedFd<'_>) -> Result<bool, Fault> {
        let (wanted, held) =
            (self.first_len()?.map_or(HEADER_BYTES, frame_bytes), self.end - self.start);
        if held >= wanted || self.ended {
            return Ok(false);
        }
        let buffer = self.buffer.span();
        // SAFETY: The mapping is private, and no slot is lent while no frame is whole.
        let buffer = unsafe { std::slice::from_raw_parts_mut(buffer.ptr, buffer.len) };
        if self.start > 0 && held <= MOVED_BYTES {
            buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, held);
        }
        let limit = WINDOW_BYTES.max(self.start + wanted + HEADER_BYTES);
        let fault = match socket::receive(socket, &mut buffer[self.end..limit]) {
            Ok(None) => return Ok(false),
            Ok(Some(0)) => Fault::PeerClosed,
            Ok(Some(count)) => {
                self.end += count;
                self.total_bytes += count as u64;
                return self.first_len().map(|_| true);
            }
            Err(error) => socket::fault(error),
        };
        self.end();
        Err(fault)
    }

    #[inline]
    pub fn arrived(&mut self) -> Result<Option<Span>, Fault> {
        let len = self.whole_len()?;
        self.lent = len.is_some();
        Ok(len.map(|len| self.buffer.span().skip(self.start + HEADER_BYTES).first(len)))
    }

    #[inline]
    pub fn release(&mut self) {
        if let Ok(Some(len)) = self.whole_len() {
            self.start += frame_bytes(len);
            self.lent = false;
        }
    }

    /// Whether a slot or a fault waits that `arrived` has not returned.
    pub fn has_news(&self) -> bool {
        !self.lent && self.whole_len() != Ok(None)
    }

    /// How much has been read from the socket.
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    pub fn end(&mut self) {
        self.ended = true;
    }

    /// The length of the first slot, if all of it is here.
    #[inline]
    fn whole_len(&self) -> Result<Option<usize>, Fault> {
        Ok(self.first_len()?.filter(|&len| frame_bytes(len) <= self.end - self.start))
    }

    /// The length of the first slot, if its header is here.
    #[inline]
    fn first_len(&self) -> Result<Option<usize>, Fault> {
        if self.end - self.start < HEADER_BYTES {
            return Ok(None);
        }
        // SAFETY: The header lies before `end`, and frames are aligned.
        let len =
            u64::from_le(unsafe { self.buffer.span().ptr.add(self.start).cast::<u64>().read() });
        if (1..=self.slot_bytes as u64).contains(&len) {
            Ok(Some(len as usize))
        } else {
            Err(Fault::Protocol)
        }
    }
}
