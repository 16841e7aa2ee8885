//! An authenticated socket that carries control messages. The control thread owns it.
//!
//! Sending only queues, so a peer that has stopped reading blocks nobody.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::message::Message;
use super::socket::{Socket, is_hang_up};
use crate::error::Fault;
use crate::memory::keys::MAX_NICS;
use crate::memory::segments::MAX_SEGMENTS;
use crate::sys::os::socket;
use crate::wire::control::{MAX_BODY_BYTES, Seal};
use crate::wire::handshake::Keys;

/// A peer that lets more than this pile up counts as silent.
const MAX_BACKLOG_BYTES: usize = 4 << 20;

/// An attachment travels in parts of this length.
const PART_BYTES: usize = MAX_BODY_BYTES / 2;

/// The longest table of keys. A GPU's list of exports is shorter.
const MAX_ATTACHMENT_BYTES: usize =
    MAX_SEGMENTS * (size_of::<[u64; 2]>() + MAX_NICS * size_of::<u32>());

const READ_BYTES: usize = 4096;

/// A read that finishes one message may bring the descriptors of the next.
const MAX_FD_LISTS: usize = 2;

/// Why [`Channel::take_fds`] gave none.
pub(super) const NO_ROOM_FOR_FDS: &str = "too many open files to take the peer's descriptor";

pub(super) struct Channel {
    pub socket: Arc<Socket>,
    outward: Seal,
    inward: Seal,
    input: Vec<u8>,
    /// A list for each message that was sent with descriptors. It arrives no later than that does.
    input_fds: Vec<Vec<OwnedFd>>,
    output: VecDeque<(Vec<u8>, Vec<Arc<OwnedFd>>)>,
    backlog_bytes: usize,
    /// How much of that is attachments. Each is sent once, so they cannot pile up.
    attached_bytes: usize,
    /// What has arrived for the next message, and what came with the last.
    attachments: [Vec<u8>; 2],
    /// The first failure to send. It is reported after what the peer said before it went.
    fault: Option<Fault>,
}

impl Channel {
    pub fn new(socket: Socket, keys: &Keys) -> Self {
        Self {
            socket: Arc::new(socket),
            outward: Seal::new(&keys.send),
            inward: Seal::new(&keys.receive),
            input: Vec::new(),
            input_fds: Vec::new(),
            output: VecDeque::new(),
            backlog_bytes: 0,
            attached_bytes: 0,
            attachments: Default::default(),
            fault: None,
        }
    }

    pub fn send(&mut self, message: &Message) {
        self.send_with(message, Vec::new());
    }

    pub fn send_with(&mut self, message: &Message, fds: Vec<Arc<OwnedFd>>) {
        if self.fault.is_none() {
            let frame = self.outward.close(message);
            self.backlog_bytes += frame.len();
            self.output.push_back((frame, fds));
            self.fault = self.flush().err();
        }
    }

    /// Sends bytes of any length, which go with the next message.
    pub fn attach(&mut self, bytes: &[u8]) {
        for part in bytes.chunks(PART_BYTES) {
            self.attached_bytes += part.len();
            self.send(&Message::Attachment(part.to_vec()));
        }
    }

    /// What was attached to the last message.
    pub fn take_attachment(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.attachments[1])
    }

    /// Whether the socket is full.
    pub fn is_backed_up(&self) -> bool {
        !self.output.is_empty()
    }

    /// Sends what now has room, and returns the next message that has arrived whole.
    pub fn receive(&mut self) -> Result<Option<Message>, Fault> {
        self.fault = self.fault.or_else(|| self.flush().err());
        loop {
            if let Some((message, len)) = self.inward.open(&self.input)? {
                self.input.drain(..len);
                let [next, last] = &mut self.attachments;
                let Message::Attachment(part) = &message else {
                    *last = std::mem::take(next);
                    return Ok(Some(message));
                };
                if next.len() + part.len() > MAX_ATTACHMENT_BYTES {
                    return Err(Fault::Protocol);
                }
                next.extend(part);
                // As a sign of life, and so that other sockets get their turn.
                return Ok(Some(message));
            }
            let mut bytes = [0; READ_BYTES];
            match self.socket.receive(&mut bytes, &mut self.input_fds).map_err(fault)? {
                0 => return self.fault.map_or(Ok(None), Err),
                _ if self.input_fds.len() > MAX_FD_LISTS => return Err(Fault::Protocol),
                count => self.input.extend(&bytes[..count]),
            }
        }
    }

    /// The descriptors that came with the last message, or `None` if this process had no room
    /// for them.
    pub fn take_fds<const N: usize>(&mut self) -> Result<Option<[OwnedFd; N]>, Fault> {
        Ok(self.take_fd_list(N)?.and_then(|fds| fds.try_into().ok()))
    }

    /// As [`take_fds`](Self::take_fds), for a number that the message gave.
    pub fn take_fd_list(&mut self, count: usize) -> Result<Option<Vec<OwnedFd>>, Fault> {
        match self.input_fds.first().map(Vec::len) {
            Some(came) if came <= count => {
                Ok(Some(self.input_fds.remove(0)).filter(|_| came == count))
            }
            _ => Err(Fault::Protocol),
        }
    }

    fn flush(&mut self) -> Result<(), Fault> {
        while let Some((frame, fds)) = self.output.front_mut() {
            let count = self.socket.send(frame, fds).map_err(fault)?;
            if count == 0 {
                break;
            }
            fds.clear();
            frame.drain(..count);
            self.backlog_bytes -= count;
            if frame.is_empty() {
                self.output.pop_front();
            }
        }
        self.attached_bytes = self.attached_bytes.min(self.backlog_bytes);
        if self.backlog_bytes - self.attached_bytes > MAX_BACKLOG_BYTES {
            Err(Fault::PeerSilent)
        } else {
            Ok(())
        }
    }
}

fn fault(error: io::Error) -> Fault {
    if is_hang_up(&error) { Fault::PeerClosed } else { socket::fault(error) }
}
