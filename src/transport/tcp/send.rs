//! The frames that one socket has yet to take. The link's worker owns them.

use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;

use super::frame::{HEADER_BYTES, WINDOW_BYTES, frame_bytes};
use crate::error::{Fault, Result};
use crate::memory::span::Span;
use crate::sys::copy::{copy_shared, prefetch};
use crate::sys::os::memory::Mapping;
use crate::sys::os::socket;
use crate::transport::MAX_SPANS;

/// A shorter body is copied, so that it shares a system call with its neighbours.
const GATHERED_BODY_BYTES: usize = 16 << 10;

/// Frames lie back to back from the front, and each starts within the window. Once all have
/// left, the next starts at the front again.
pub(super) struct SendBuffer {
    buffer: Mapping,
    slot_bytes: usize,
    /// The unsent bytes. `end` is where the vacant slot's frame starts.
    start: usize,
    end: usize,
    /// Whether `vacant` has returned the slot at `end`, which must then stay there.
    lent: bool,
    /// Whether the last `vacant` found no room.
    starved: bool,
    /// Whether the peer's kernel is known to have all that was sent.
    acknowledged: bool,
    calls: u64,
    total_bytes: u64,
}

impl SendBuffer {
    pub fn new(slot_bytes: usize) -> Result<Self> {
        Ok(Self {
            buffer: Mapping::anonymous(WINDOW_BYTES + frame_bytes(slot_bytes))?,
            slot_bytes,
            start: 0,
            end: 0,
            lent: false,
            starved: false,
            acknowledged: true,
            calls: 0,
            total_bytes: 0,
        })
    }

    #[inline]
    pub fn vacant(&mut self) -> Option<Span> {
        self.lent = self.end <= WINDOW_BYTES;
        self.starved = !self.lent;
        self.lent.then(|| self.buffer.span().skip(self.end + HEADER_BYTES).first(self.slot_bytes))
    }

    #[inline]
    pub fn publish(&mut self, len: usize) {
        assert!((1..=self.slot_bytes).contains(&len));
        let frame = self.buffer.span().skip(self.end).first(frame_bytes(len));
        // SAFETY: The header and the last word lie in the frame, which is aligned. The padding
        // is cleared, since it could hold bytes that were never meant to be sent.
        unsafe {
            frame.ptr.cast::<u64>().write((len as u64).to_le());
            if !len.is_multiple_of(8) {
                *frame.ptr.add(frame.len - 8).cast::<u64>() &=
                    (u64::MAX >> (64 - len % 8 * 8)).to_le();
            }
        }
        self.end += frame.len;
        self.lent = false;
    }

    /// Publishes the vacant slot with `body` appended, and says whether bytes left. The body
    /// goes straight to the socket, and only what that does not take is copied.
    ///
    /// # Safety
    ///
    /// The spans are readable.
    pub unsafe fn publish_with(
        &mut self,
        socket: BorrowedFd<'_>,
        len: usize,
        body: &[Span],
    ) -> Result<bool, Fault> {
        let body_bytes: usize = body.iter().map(|span| span.len).sum();
        // The frame is laid out whole, with a gap for the body.
        let mut at = self.end + HEADER_BYTES + len;
        self.publish(len + body_bytes);
        let (buffer, before) = (self.buffer.span(), self.start);
        if body_bytes >= GATHERED_BODY_BYTES && body.len() <= MAX_SPANS {
            // The kernel would wait for each span's page walk in turn.
            body.iter().for_each(|span| prefetch(span.ptr));
            let head = buffer.first(at).skip(self.start);
            let padding = buffer.first(self.end).skip(at + body_bytes);
            let parts: ArrayVec<_, { MAX_SPANS + 2 }> =
                [head].iter().chain(body).chain(&[padding]).copied().collect();
            // SAFETY: The spans are readable, and laid out as the kernel takes them.
            self.took(unsafe { socket::send_parts(socket, &parts) })?;
        }
        for span in body {
            let unsent = span.skip(self.start.saturating_sub(at).min(span.len));
            at += span.len;
            // SAFETY: The span is readable, and `publish` found room for the gap.
            unsafe { copy_shared(unsent.ptr, buffer.ptr.add(at - unsent.len), unsent.len) };
        }
        let left = self.start > before;
        self.rewind();
        Ok(left)
    }

    /// Offers the unsent bytes to the socket once, and says whether it took any.
    #[inline]
    pub fn send(&mut self, socket: BorrowedFd<'_>) -> Result<bool, Fault> {
        if self.start == self.end {
            return Ok(false);
        }
        let unsent = self.buffer.span().first(self.end).skip(self.start);
        // SAFETY: The mapping is private, and the vacant slot lies behind these bytes.
        let count = self.took(socket::send(socket, unsafe {
            std::slice::from_raw_parts(unsent.ptr, unsent.len)
        }))?;
        self.rewind();
        Ok(count > 0)
    }

    /// Whether room has come since `vacant` found none. It says so once.
    pub fn has_news(&mut self) -> bool {
        self.end <= WINDOW_BYTES && std::mem::take(&mut self.starved)
    }

    pub fn is_acknowledged(&mut self, socket: BorrowedFd<'_>) -> bool {
        if self.start < self.end {
            return false;
        }
        // A kernel that cannot tell has at least taken the bytes.
        self.acknowledged =
            self.acknowledged || socket::unacknowledged_bytes(socket).unwrap_or(0) == 0;
        self.acknowledged
    }

    /// How much the socket has taken.
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// How many system calls have offered bytes to the socket.
    pub fn calls(&self) -> u64 {
        self.calls
    }

    #[inline]
    fn took(&mut self, sent: std::io::Result<usize>) -> Result<usize, Fault> {
        let count = sent.map_err(socket::fault)?;
        self.start += count;
        self.calls += 1;
        self.total_bytes += count as u64;
        self.acknowledged = false;
        Ok(count)
    }

    #[inline]
    fn rewind(&mut self) {
        if self.start == self.end && !self.lent {
            (self.start, self.end) = (0, 0);
        }
    }
}
