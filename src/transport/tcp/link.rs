//! The data path of a link. Its worker owns it.

use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::receive::ReceiveBuffer;
use super::send::SendBuffer;
use super::watch::{LaneWatch, Stream};
use crate::error::{Error, Fault, Result};
use crate::memory::span::Span;
use crate::sys::os::clock;
use crate::sys::os::fork::CloseOnFork;
use crate::transport::health::Health;
use crate::transport::{Lane, Link};

/// By lane.
const SLOT_BYTES: [usize; 2] = [16 << 10, 256 << 10];

/// The shortest span that the kernel gathers as fast as a copy does.
const GATHERED_SPAN_BYTES: usize = 2048;

/// The bulk socket is read in every poll until it has been idle for this long.
const BULK_LINGER_NS: u64 = 200_000;

/// From then on it is read this often, so that polling it seldom delays a message.
const BULK_IDLE_PERIOD_NS: u64 = 10_000;

const MESSAGE: usize = Lane::Message as usize;
const BULK: usize = Lane::Bulk as usize;

/// It is aligned so that it shares no cache line with what another thread writes.
#[repr(align(128))]
pub(crate) struct TcpLink {
    sockets: Arc<[Stream; 2]>,
    receive_buffers: [ReceiveBuffer; 2],
    send_buffers: [SendBuffer; 2],
    health: Health,
    /// Whether bytes have left since the last poll.
    sent: bool,
    /// Whether the bulk lane has been used since its socket was last read.
    bulk_used: bool,
    bulk_used_ns: u64,
    bulk_read_ns: u64,
}

impl TcpLink {
    /// Takes the sockets of the message lane and the bulk lane, connected and authenticated.
    pub fn new(sockets: [CloseOnFork<TcpStream>; 2], watch: &mut LaneWatch) -> Result<Self> {
        let [message, bulk] = sockets.map(|socket| {
            Stream::new(socket, watch.timeout)
                .map_err(|error| Error::os("set up a link's socket", error))
        });
        let sockets = Arc::new([message?, bulk?]);
        let link = Self {
            sockets: sockets.clone(),
            receive_buffers: [
                ReceiveBuffer::new(SLOT_BYTES[MESSAGE])?,
                ReceiveBuffer::new(SLOT_BYTES[BULK])?,
            ],
            send_buffers: [
                SendBuffer::new(SLOT_BYTES[MESSAGE])?,
                SendBuffer::new(SLOT_BYTES[BULK])?,
            ],
            health: Health::default(),
            sent: false,
            bulk_used: false,
            bulk_used_ns: 0,
            bulk_read_ns: 0,
        };
        watch.add(sockets);
        Ok(link)
    }

    /// For a fault that is found in what a slot holds.
    pub(super) fn fail(&mut self, fault: Fault) {
        self.health.fail(fault);
    }

    /// Reads one socket once, and says whether bytes came.
    #[inline(always)]
    fn read(&mut self, lane: usize) -> bool {
        let read = self.receive_buffers[lane].read(self.sockets[lane].as_fd());
        let came = self.health.keep(read);
        if came {
            self.sockets[lane].set_read(self.receive_buffers[lane].total_bytes());
            self.bulk_used |= lane == BULK;
        }
        came
    }

    /// Takes the outcome of offering bytes to a lane's socket.
    #[inline(always)]
    fn record_sent(&mut self, lane: usize, sent: Result<bool, Fault>) {
        if self.health.keep(sent) {
            self.sockets[lane].set_written(self.send_buffers[lane].total_bytes());
            self.sent = true;
        }
    }

    #[inline]
    fn bulk_is_due(&mut self, message_came: bool) -> bool {
        let now_ns = clock::precise_ns();
        if std::mem::take(&mut self.bulk_used) {
            self.bulk_used_ns = now_ns;
        }
        // A message that has just come is answered first, unless messages never stop coming.
        let period_ns = BULK_IDLE_PERIOD_NS * if message_came { 4 } else { 1 };
        let due =
            now_ns - self.bulk_used_ns < BULK_LINGER_NS || now_ns - self.bulk_read_ns >= period_ns;
        if due {
            self.bulk_read_ns = now_ns;
        }
        due
    }
}

impl Link for TcpLink {
    fn poll(&mut self) -> Result<bool, Fault> {
        self.health.or_fault(())?;
        let mut came = self.read(MESSAGE);
        if self.bulk_is_due(came) {
            came |= self.read(BULK);
        }
        self.health.or_fault(came | std::mem::take(&mut self.sent))
    }

    fn slot_bytes(&self, lane: Lane) -> usize {
        SLOT_BYTES[lane as usize]
    }

    #[inline]
    fn vacant(&mut self, lane: Lane) -> Option<Span> {
        if !self.health.is_good() {
            return None;
        }
        self.send_buffers[lane as usize].vacant()
    }

    #[inline]
    fn publish(&mut self, lane: Lane, len: usize) {
        self.send_buffers[lane as usize].publish(len);
        self.bulk_used |= lane == Lane::Bulk;
    }

    fn gathers(&self, span_bytes: usize) -> bool {
        span_bytes >= GATHERED_SPAN_BYTES
    }

    unsafe fn publish_with(&mut self, lane: Lane, len: usize, body: &[Span]) {
        if self.health.is_good() {
            let socket = self.sockets[lane as usize].as_fd();
            // SAFETY: The caller vouches for the spans.
            let sent = unsafe { self.send_buffers[lane as usize].publish_with(socket, len, body) };
            self.record_sent(lane as usize, sent);
            self.bulk_used |= lane == Lane::Bulk;
        }
    }

    #[inline]
    fn arrived(&mut self, lane: Lane) -> Option<Span> {
        // One socket can end while the other still holds the peer's last slots.
        while !self.health.is_good() && self.read(lane as usize) {}
        let arrived = self.receive_buffers[lane as usize].arrived();
        self.health.keep(arrived)
    }

    #[inline]
    fn release(&mut self, lane: Lane) {
        self.receive_buffers[lane as usize].release();
        self.bulk_used |= lane == Lane::Bulk;
    }

    fn flush(&mut self) -> Result<(), Fault> {
        for lane in [MESSAGE, BULK] {
            self.health.or_fault(())?;
            let sent = self.send_buffers[lane].send(self.sockets[lane].as_fd());
            self.record_sent(lane, sent);
        }
        self.health.or_fault(())
    }

    /// Closing a socket that has unread input discards what the peer has not acknowledged.
    fn is_flushed(&mut self) -> bool {
        (0..2).all(|lane| self.send_buffers[lane].is_acknowledged(self.sockets[lane].as_fd()))
    }

    fn arm(&mut self) -> bool {
        // An edge comes only after a call that found its socket empty, or full.
        let mut news = self.flush().is_err();
        for lane in [MESSAGE, BULK] {
            news |= self.read(lane)
                | self.receive_buffers[lane].has_news()
                | self.send_buffers[lane].has_news();
        }
        !news && self.health.is_good()
    }

    fn disarm(&mut self) {
        // The edge may have been the bulk socket's.
        self.bulk_read_ns = 0;
    }

    fn wake_fds(&self) -> ArrayVec<(BorrowedFd<'_>, bool), 2> {
        self.sockets.iter().map(|socket| (socket.as_fd(), true)).collect()
    }

    fn shut(&mut self) {
        self.health.fail(Fault::LinkDown);
        self.receive_buffers.iter_mut().for_each(ReceiveBuffer::end);
        for Stream { socket, .. } in self.sockets.iter() {
            // It fails only if the connection is gone already.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    fn doorbells(&self) -> u64 {
        self.send_buffers.iter().map(SendBuffer::calls).sum()
    }
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests;
