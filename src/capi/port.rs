//! Ports, tokens and completions. The thread that is in a port's call owns all of its state.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use super::arguments::{Growing, Room, answer, array, read, size_of_theirs};
use super::failure::{Failure, Outcome, PENDING, call, invalid};
use super::handle::{
    Kind, PORT_TAG, get, make, open, spinlane_buffer, spinlane_engine, spinlane_port,
};
use super::op::{path_bit, spinlane_op};
use super::status::*;
use super::submit::{Parts, Scratch};
use super::table::Table;
use crate::{Completion, Fault, Port, Rejection, Token};

/// The ticket for one operation of one port. It owns nothing, and is never 0.
pub type spinlane_token = u64;

/// The end of an operation. Good or bad, the engine, the NIC and the GPU have finished with its
/// local memory, unless the status is `SPINLANE_FAULT_LEAKED`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spinlane_completion {
    /// Set it to `sizeof(spinlane_completion)`.
    pub size: u32,
    /// `SPINLANE_OK` or a fault, as the call returns it.
    pub status: spinlane_status,
    /// The operation's token.
    pub token: spinlane_token,
    /// The operation's tag.
    pub tag: u64,
    /// After a success, the bytes moved, or what an atomic update found. After a fault, its detail.
    pub value: u64,
    /// The id of the peer at the other end, or 0.
    pub peer: u64,
    /// The `SPINLANE_PATH_*` that a read or a write took, or 0.
    pub path: u64,
    /// A new handle of the operation's buffer, or null.
    pub buffer: *mut spinlane_buffer,
    /// From when the engine took it up until it ended, time behind a gate included. It is 0 for plain
    /// messages and receives of an inline engine, and for an operation that no poller saw.
    pub duration_ns: u64,
}

// SAFETY: It begins with its size, and has only integers and a pointer, with no padding.
unsafe impl Growing for spinlane_completion {
    const NAME: &str = "spinlane_completion";
    const FIRST_BYTES: usize = 56;
}

/// A port, and the records that give its tokens numbers. An operation's tag is its record's index.
pub(super) struct OpenPort {
    port: Port,
    depth: usize,
    /// More than `depth` once the port has taken revocations beyond it.
    records: Vec<Record>,
    free: Vec<u16>,
    /// The list of a wait for several. It is kept for its allocation.
    listed: Vec<Token>,
    scratch: Scratch,
}

impl Kind<true> for spinlane_port {
    type Value = OpenPort;
    const TAG: u8 = PORT_TAG;

    #[inline]
    fn table() -> &'static Table<OpenPort, true> {
        static TABLE: LazyLock<Table<OpenPort, true>> = LazyLock::new(|| Table::new(PORT_TAG));
        &TABLE
    }
}

struct Record {
    /// The port's number (16 bits), a count of the record's uses (32) and its index (16).
    number: spinlane_token,
    token: Option<Token>,
    tag: u64,
}

const USES: u64 = 0xffff_ffff << 16;

impl OpenPort {
    fn new(port: Port) -> Self {
        static PORTS: AtomicU16 = AtomicU16::new(0);
        // Relaxed: it only has to differ from the numbers of other ports.
        let number = u64::from(PORTS.fetch_add(1, Ordering::Relaxed) % u16::MAX + 1) << 48;
        let indices = (0..port.room()).map(|index| index as u16);
        let record = |index| Record { number: number | u64::from(index), token: None, tag: 0 };
        Self {
            depth: port.room(),
            records: indices.clone().map(record).collect(),
            listed: Vec::with_capacity(port.room()),
            free: indices.rev().collect(),
            scratch: Scratch::default(),
            port,
        }
    }

    /// `submit` gets the tag to use.
    #[inline]
    fn start(
        &mut self,
        tag: u64,
        submit: impl FnOnce(&mut Port, &mut Scratch, u64) -> Outcome<Token>,
    ) -> Outcome<spinlane_token> {
        // With no record free no slot is either, and the port takes only a revocation.
        let index = self.free.last().copied().unwrap_or(self.records.len() as u16);
        let token = submit(&mut self.port, &mut self.scratch, index.into())?;
        if self.free.pop().is_none() {
            let number = self.records[0].number >> 48 << 48 | u64::from(index);
            self.records.push(Record { number, token: None, tag: 0 });
        }
        let record = &mut self.records[usize::from(index)];
        let number = record.number & !USES | record.number.wrapping_add(1 << 16) & USES;
        *record = Record { number, token: Some(token), tag };
        Ok(number)
    }

    #[inline]
    fn token(&self, number: spinlane_token) -> Result<Token, Rejection> {
        let record = self.records.get(usize::from(number as u16));
        match record.filter(|record| record.number >> 48 == number >> 48) {
            Some(record) => {
                record.token.filter(|_| record.number == number).ok_or(Rejection::StaleToken)
            }
            None => Err(Rejection::ForeignToken),
        }
    }

    fn list(&mut self, numbers: &[spinlane_token]) -> Outcome {
        self.listed.clear();
        for &number in numbers {
            self.listed.push(self.token(number)?);
        }
        Ok(())
    }

    #[inline]
    fn finish(&mut self, ended: Completion, room: Option<Room<spinlane_completion>>) -> Outcome {
        let record = &mut self.records[ended.tag as usize];
        record.token = None;
        self.free.push(ended.tag as u16);
        let value = match ended.result {
            Err(Fault::TooShort { needed }) => needed,
            Err(Fault::Verbs { status, vendor }) => u64::from(vendor) << 32 | u64::from(status),
            Err(Fault::Gpu { code }) => code.into(),
            Err(Fault::Os { errno }) => errno as u64,
            _ => ended.value,
        };
        // With no room for it, or no handle left, the buffer goes back to its pool.
        let buffer = ended.buf.filter(|_| room.is_some()).and_then(|buf| open(Some(buf)).ok());
        let outcome = ended.result.map_err(Failure::from);
        if let Some(room) = room {
            room.fill(spinlane_completion {
                size: 0,
                status: outcome.as_ref().map_or_else(|failure| failure.0, |()| SPINLANE_OK),
                token: record.number,
                tag: record.tag,
                value,
                peer: ended.peer.map_or(0, u64::from),
                path: ended.path.map_or(0, path_bit).into(),
                buffer: buffer.unwrap_or_default(),
                duration_ns: ended.duration.as_nanos() as u64,
            });
        }
        outcome
    }
}

/// The body of a function that collects a completion.
///
/// # Safety
///
/// As for [`Room::new`].
#[inline]
unsafe fn collect(
    port: *mut spinlane_port,
    completion: *mut spinlane_completion,
    find: impl FnOnce(&mut OpenPort) -> Outcome<Option<Completion>>,
) -> spinlane_status {
    call(|| {
        let mut open = get(port)?;
        // SAFETY: The caller vouches for it.
        let room = (!completion.is_null()).then(|| unsafe { Room::new(completion) }).transpose()?;
        let ended = find(&mut open)?.ok_or(PENDING)?;
        open.finish(ended, room)
    })
}

/// Makes a port with room for `depth` operations at a time.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_port_open(
    engine: *const spinlane_engine,
    depth: usize,
    port: Option<&mut *mut spinlane_port>,
) -> spinlane_status {
    make(port, || Ok(OpenPort::new(get(engine)?.port(depth)?)))
}

/// How many more operations the port can take now.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_port_room(
    port: *mut spinlane_port,
    room: Option<&mut usize>,
) -> spinlane_status {
    answer(room, || Ok(get(port)?.port.room()))
}

/// Starts an operation, which then completes exactly once. After an error nothing has started.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_submit(
    port: *mut spinlane_port,
    op: *const spinlane_op,
    token: Option<&mut spinlane_token>,
) -> spinlane_status {
    answer(token, || {
        let mut open = get(port)?;
        // SAFETY: The caller vouches for its pointers.
        unsafe {
            let op = read(op)?;
            open.start(op.tag, |port, _, tag| Parts::new(op, tag)?.submit(port))
        }
    })
}

/// Starts an array of writes from regions, to any peers: all or none, with one token. They take
/// `count + 1` slots of the port. The completion has the first fault, or the total of their bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_scatter(
    port: *mut spinlane_port,
    writes: *const spinlane_op,
    count: usize,
    tag: u64,
    token: Option<&mut spinlane_token>,
) -> spinlane_status {
    answer(token, || {
        let mut open = get(port)?;
        if count >= open.depth {
            return Err(invalid(format!("a scatter of {count} writes needs a deeper port")));
        }
        // SAFETY: The caller vouches for its pointers. Its own structs' size is the array's stride.
        unsafe {
            let stride = if count == 0 { 0 } else { size_of_theirs(writes)? };
            let all = (0..count).map(|at| match writes.byte_add(at * stride) {
                write if size_of_theirs(write)? == stride => Parts::new(read(write)?, 0),
                _ => Err(invalid("the writes of a scatter differ in size")),
            });
            open.start(tag, |port, scratch, tag| scratch.scatter(port, all, tag))
        }
    })
}

/// Collects an operation's completion, and returns its status: `SPINLANE_OK` or a fault. Returns
/// `SPINLANE_PENDING` if it has not ended. Here and below, `completion` may be null; a buffer then
/// goes back to its pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_poll(
    port: *mut spinlane_port,
    token: spinlane_token,
    completion: *mut spinlane_completion,
) -> spinlane_status {
    // SAFETY: The caller vouches for its pointers.
    unsafe { collect(port, completion, |open| Ok(open.port.poll(open.token(token)?)?)) }
}

/// As `spinlane_poll`, but waits for at most this long.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_wait(
    port: *mut spinlane_port,
    token: spinlane_token,
    timeout_ns: u64,
    completion: *mut spinlane_completion,
) -> spinlane_status {
    let timeout = Duration::from_nanos(timeout_ns);
    // SAFETY: The caller vouches for its pointers.
    unsafe { collect(port, completion, |open| Ok(open.port.wait(open.token(token)?, timeout)?)) }
}

/// As `spinlane_wait`, for whichever operation of the port ends next. A timeout of 0 only polls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_next(
    port: *mut spinlane_port,
    timeout_ns: u64,
    completion: *mut spinlane_completion,
) -> spinlane_status {
    let next = |open: &mut OpenPort| match timeout_ns {
        0 => Ok(open.port.drain().next()),
        _ => Ok(open.port.next(Duration::from_nanos(timeout_ns))),
    };
    // SAFETY: The caller vouches for its pointers.
    unsafe { collect(port, completion, next) }
}

/// As `spinlane_wait`, for the first of these operations that has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_wait_any(
    port: *mut spinlane_port,
    tokens: *const spinlane_token,
    count: usize,
    timeout_ns: u64,
    completion: *mut spinlane_completion,
) -> spinlane_status {
    // SAFETY: The caller vouches for its pointers.
    unsafe {
        collect(port, completion, |open| {
            open.list(array(tokens, count, "the list of tokens")?)?;
            Ok(open.port.wait_any(&open.listed, Duration::from_nanos(timeout_ns))?)
        })
    }
}

/// Returns `SPINLANE_OK` once all of these operations have ended, well or badly, or else
/// `SPINLANE_PENDING`. It collects nothing: `spinlane_poll` then does so at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_wait_all(
    port: *mut spinlane_port,
    tokens: *const spinlane_token,
    count: usize,
    timeout_ns: u64,
) -> spinlane_status {
    call(|| {
        let open = &mut *get(port)?;
        // SAFETY: The caller vouches for its pointers.
        open.list(unsafe { array(tokens, count, "the list of tokens") }?)?;
        let have_ended = open.port.wait_all(&open.listed, Duration::from_nanos(timeout_ns))?;
        have_ended.then_some(()).ok_or(PENDING)
    })
}

/// Asks for an operation to end early. It still completes, once its memory is quiet: as
/// `SPINLANE_FAULT_CANCELLED`, or with its real outcome if the cancel came too late.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_cancel(
    port: *mut spinlane_port,
    token: spinlane_token,
) -> spinlane_status {
    call(|| {
        let open = &mut *get(port)?;
        Ok(open.port.cancel(open.token(token)?)?)
    })
}
