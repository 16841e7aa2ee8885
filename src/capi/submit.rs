//! Turns a `spinlane_op` into the operation that it describes. It runs on the port's thread.

use std::time::Duration;

use super::arguments::array;
use super::failure::{Failure, Outcome, invalid};
use super::handle::{Shared, close, get, misfit, optional};
use super::memory::{SPINLANE_REST, leased, slice, with_plan};
use super::op::*;
use crate::gpu::{Event, Latch, Trigger};
use crate::{
    Atomic, Buf, Message, Plan, Port, Read, Receive, Region, Rejected, Rejection, Remote, Revoke,
    Scatter, Signal, Slice, Token, Write,
};

/// An operation that has been checked, and those of its handles that a write can have.
pub(super) struct Parts {
    op: spinlane_op,
    region: Option<Shared<Region>>,
    remote: Option<Shared<Remote>>,
    plan: Option<Shared<Plan>>,
    event: Option<Shared<Event>>,
    trigger: Option<Shared<Trigger>>,
    latch: Option<Shared<Latch>>,
}

// SAFETY: Its pointers are ids, but for `bytes`, which is read only within the submitting call.
unsafe impl Send for Parts {}

/// Applies options, for which the operations have methods of one name and no trait.
macro_rules! with {
    (options $parts:ident, $operation:expr) => {{
        let mut operation = $operation.tag($parts.op.tag);
        if $parts.op.timeout_ns != 0 {
            operation = operation.timeout(Duration::from_nanos($parts.op.timeout_ns));
        }
        if let Some(latch) = &$parts.latch {
            operation = operation.release(latch);
        }
        operation
    }};
    (gate $parts:ident, $operation:expr) => {{
        let operation = with!(options $parts, $operation);
        match (&$parts.event, &$parts.trigger) {
            (Some(event), _) => operation.after(event),
            (_, Some(trigger)) => operation.after_trigger(trigger, $parts.op.trigger_value),
            (None, None) => operation,
        }
    }};
    (transfer $parts:ident, $bytes:ident, $operation:expr) => {{
        let mut operation = with!(gate $parts, $operation).at($parts.op.remote_offset);
        if $parts.op.has(SPINLANE_THEN_SIGNAL) {
            operation = operation.then_signal($parts.op.signal);
        }
        if $parts.op.has(SPINLANE_THEN_SEND) {
            operation = operation.then_send($bytes);
        }
        $parts.op.forbidden().fold(operation, |operation, path| operation.forbid(path))
    }};
    (write $parts:ident, $bytes:ident, $remote:ident, $local:expr) => {{
        let write = match &$parts.plan {
            Some(plan) => Write::plan($local, $remote, plan),
            None => Write::new($local, $remote),
        };
        with!(transfer $parts, $bytes, write)
    }};
}

impl From<Rejected> for Failure {
    fn from(rejected: Rejected) -> Self {
        rejected.reason.into()
    }
}

impl Parts {
    /// The operation gets this tag in place of the caller's.
    ///
    /// # Safety
    ///
    /// The operation's `bytes` are null, or good for as long as this lives.
    #[inline]
    pub unsafe fn new(op: spinlane_op, tag: u64) -> Outcome<Self> {
        op.check()?;
        Ok(Self {
            op: spinlane_op { tag, ..op },
            region: optional(op.region)?,
            remote: optional(op.remote)?,
            plan: optional(op.plan)?,
            event: optional(op.after_event)?,
            trigger: optional(op.after_trigger)?,
            latch: optional(op.latch)?,
        })
    }

    #[inline]
    fn bytes(&self) -> Outcome<&[u8]> {
        // SAFETY: `new` was promised them.
        unsafe { array(self.op.bytes.cast(), self.op.bytes_len, "the message") }
    }

    #[inline]
    fn len(&self) -> u64 {
        with_plan(self.op.len, self.plan.is_some())
    }

    #[inline]
    fn slice(&self) -> Outcome<Slice<'_>> {
        Ok(slice(required(&self.region, "region")?, self.op.offset, self.len()))
    }

    #[inline]
    pub fn submit(&self, port: &mut Port) -> Outcome<Token> {
        // Submits an operation on the region's slice or on the buffer, whichever was given.
        macro_rules! from_local {
            ($local:ident => $operation:expr) => {
                if self.op.buffer.is_null() {
                    let $local = self.slice()?;
                    port.submit($operation)?
                } else {
                    self.lend_buffer(|$local| port.submit($operation))?
                }
            };
        }
        let (op, bytes) = (&self.op, self.bytes()?);
        Ok(match op.kind {
            SPINLANE_OP_SEND if op.region.is_null() && op.buffer.is_null() => {
                let peer = get(op.peer)?;
                port.submit(with!(gate self, Message::bytes(&peer, bytes)))?
            }
            SPINLANE_OP_SEND => {
                let peer = get(op.peer)?;
                from_local!(local => with!(gate self, Message::new(&peer, local)))
            }
            SPINLANE_OP_RECEIVE => {
                let (peer, reduction) = (optional(op.peer)?, reduction(op.reduce, op.element)?);
                from_local!(local => {
                    let mut receive = with!(gate self, Receive::new(local));
                    if let Some((reduce, element)) = reduction {
                        receive = receive.reduce(reduce, element);
                    }
                    if op.has(SPINLANE_NO_WAIT) {
                        receive = receive.timeout(Duration::ZERO);
                    }
                    if op.has(SPINLANE_KEEP_PLACE) {
                        receive = receive.keep_place();
                    }
                    if let Some(peer) = &peer { receive.from(peer) } else { receive }
                })
            }
            SPINLANE_OP_WRITE => {
                let remote = required(&self.remote, "remote")?;
                from_local!(local => with!(write self, bytes, remote, local))
            }
            SPINLANE_OP_READ => {
                let remote = required(&self.remote, "remote")?;
                from_local!(local => with!(transfer self, bytes, match &self.plan {
                    Some(plan) => Read::plan(remote, local, plan),
                    None => Read::new(remote, local),
                }))
            }
            SPINLANE_OP_SIGNAL => {
                let peer = get(op.peer)?;
                port.submit(with!(gate self, Signal::raise(&peer, op.signal)))?
            }
            SPINLANE_OP_WAIT_SIGNAL => {
                port.submit(with!(options self, Signal::wait(op.signal, op.value)))?
            }
            SPINLANE_OP_REVOKE => {
                let grant = get(op.grant)?;
                port.submit(with!(options self, Revoke::new(&grant)))?
            }
            _ => {
                let (remote, offset) = (required(&self.remote, "remote")?, op.remote_offset);
                port.submit(with!(gate self, match op.kind {
                    SPINLANE_OP_FETCH_ADD => Atomic::fetch_add(remote, offset, op.value),
                    _ => Atomic::compare_swap(remote, offset, op.expected, op.value),
                }))?
            }
        })
    }

    /// A rejected buffer stays with its handle. The handle of one that is accepted is closed.
    fn lend_buffer(&self, submit: impl FnOnce(Buf) -> Result<Token, Rejected>) -> Outcome<Token> {
        let mut buffer = get(self.op.buffer)?;
        let buf = leased(&mut buffer);
        buf.set_len(if self.len() == SPINLANE_REST {
            buf.capacity()
        } else {
            self.len() as usize
        })?;
        match submit(buffer.take().expect("it was just used")) {
            Ok(token) => {
                // It fails only if another thread has just closed it.
                close(self.op.buffer).ok();
                Ok(token)
            }
            Err(rejected) => {
                *buffer = rejected.buf;
                Err(rejected.reason.into())
            }
        }
    }

    fn scattered(&self) -> Outcome<Write<'_>> {
        if self.op.kind != SPINLANE_OP_WRITE {
            return Err(invalid("every operation of a scatter must be a SPINLANE_OP_WRITE"));
        }
        if !self.op.buffer.is_null() {
            return Err(Rejection::NeedsRegion.into());
        }
        let (remote, bytes, local) =
            (required(&self.remote, "remote")?, self.bytes()?, self.slice()?);
        Ok(with!(write self, bytes, remote, local))
    }
}

#[inline]
fn required<'a, T: Sync>(handle: &'a Option<Shared<T>>, name: &str) -> Outcome<&'a T> {
    handle.as_deref().ok_or_else(|| misfit(0, name))
}

/// The lists that a scatter needs. They are kept empty, so that only a longer one allocates.
#[derive(Default)]
pub(super) struct Scratch {
    parts: Vec<Parts>,
    writes: Vec<Write<'static>>,
}

impl Scratch {
    pub fn scatter(
        &mut self,
        port: &mut Port,
        mut all: impl Iterator<Item = Outcome<Parts>>,
        tag: u64,
    ) -> Outcome<Token> {
        let mut writes = std::mem::take(&mut self.writes);
        let token = all
            .try_for_each(|parts| parts.map(|parts| self.parts.push(parts)))
            .and_then(|()| {
                let mut each = self.parts.iter().map(Parts::scattered);
                each.try_for_each(|write| write.map(|write| writes.push(write)))
            })
            .and_then(|()| Ok(port.submit(Scatter::new(&writes).tag(tag))?));
        // Collecting in place keeps the allocation, and ends the borrow.
        self.writes = writes.into_iter().map_while(|_| None).collect();
        self.parts.clear();
        token
    }
}
