//! The framing of slots, for fuzzing.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use super::frame::{HEADER_BYTES, frame_bytes};
use super::receive::ReceiveBuffer;

const SLOT_BYTES: usize = 16 << 10;

/// Feeds a receive buffer a stream in these parts. It must yield the slots that a plain reading does.
pub(crate) fn read_slots<'a>(parts: impl Iterator<Item = &'a [u8]>) {
    let (mut near, far) = UnixStream::pair().unwrap();
    let mut buffer = ReceiveBuffer::new(SLOT_BYTES).unwrap();
    let (mut stream, mut at) = (Vec::new(), 0);
    for part in parts {
        near.write_all(part).unwrap();
        stream.extend(part);
        let mut read = Ok(true);
        while read == Ok(true) {
            read = buffer.read(far.as_fd());
            while let Ok(Some(slot)) = buffer.arrived() {
                // SAFETY: An arrived slot is readable until it is released.
                let bytes = unsafe { std::slice::from_raw_parts(slot.ptr, slot.len) };
                assert_eq!(stream[at..][..HEADER_BYTES], (slot.len as u64).to_le_bytes());
                assert!(bytes == &stream[at + HEADER_BYTES..][..slot.len]);
                at += frame_bytes(slot.len);
                buffer.release();
            }
        }
        match stream[at..].first_chunk().map(|&header| u64::from_le_bytes(header) as usize) {
            Some(len @ 1..=SLOT_BYTES) => assert!(at + frame_bytes(len) > stream.len()),
            Some(_) => return assert!(buffer.arrived().is_err()),
            None => {}
        }
    }
}
