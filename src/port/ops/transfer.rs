//! Reading and writing a peer's memory.

use super::sealed::Submit;
use super::{LocalMemory, Message, Operation, Options, Source, options};
use crate::error::Rejection;
use crate::memory::region::EngineId;
use crate::memory::{Plan, Rights};
use crate::op::{Gate, Held, Route, Transfer, Work};
use crate::peer::Remote;
use crate::port::{Port, Rejected, Token};
use crate::shared::Path;
use crate::transport::Direction;

/// All of a read or a write but its local memory.
#[derive(Clone, Copy, Debug)]
struct Spec<'a> {
    direction: Direction,
    remote: &'a Remote,
    offset: u64,
    plan: Option<&'a Plan>,
    signal: Option<u32>,
    trailer: Option<&'a [u8]>,
    forbidden: u8,
}

impl<'a> Spec<'a> {
    #[inline]
    fn new(direction: Direction, remote: &'a Remote, plan: Option<&'a Plan>) -> Self {
        Self { direction, remote, offset: 0, plan, signal: None, trailer: None, forbidden: 0 }
    }

    /// The transfer, good for as long as `local` and what this borrows are held.
    #[inline(always)]
    fn check(&self, engine: EngineId, local: &LocalMemory<'_>) -> Result<Transfer, Rejection> {
        let Self { direction, remote, offset, plan, signal, trailer, forbidden } = *self;
        if remote.engine != engine {
            return Err(Rejection::ForeignHandle);
        }
        let (memory, local_offset, len) = local.check(engine, direction == Direction::Read)?;
        let reach = plan.map(|plan| plan.0.reach);
        let (source, destination) =
            reach.map_or((len, len), |reach| (reach.source, reach.destination));
        let (near, far, rights) = match direction {
            Direction::Write => (source, destination, Rights::WRITE),
            Direction::Read => (destination, source, Rights::READ),
        };
        if near > len {
            return Err(Rejection::LocalRange);
        }
        remote.admit(rights, offset, far)?;
        if signal.is_some_and(|number| number >= remote.signals) {
            return Err(Rejection::UnknownSignal);
        }
        if trailer.is_some_and(|bytes| bytes.len() > Message::MAX_COPIED_BYTES) {
            return Err(Rejection::TooLong);
        }
        // SAFETY: Each lies behind an `Arc`, which `start` puts in the slot before a worker sees it.
        let (local, descriptor, shape) = unsafe {
            (
                Held::new(memory),
                Held::new(&**remote.descriptor),
                plan.map(|plan| Held::new(&*plan.0)),
            )
        };
        let route =
            Route { direction, local, local_offset, remote: descriptor, remote_offset: offset };
        let bytes = reach.map_or(len, |reach| reach.bytes);
        Ok(Transfer { route, shape, bytes, signal, trailer: None, forbidden })
    }

    /// Starts what `check` made of this and `local`, in a slot that has been claimed.
    #[inline(always)]
    fn start(
        &self,
        (port, slot): (&mut Port, u16),
        local: LocalMemory<'_>,
        mut transfer: Transfer,
        options: &Options<'_>,
    ) -> Token {
        if let Some(bytes) = self.trailer {
            transfer.trailer = Some((port.copy_in(slot, bytes).start.address, bytes.len() as u16));
        }
        port.slot(slot).hold(local);
        port.slot(slot).hold_transfer(&self.remote.descriptor, self.plan);
        let target = (self.remote.home, self.remote.peer);
        // SAFETY: The slot holds the memory, the descriptor, the plan and the trailing message.
        unsafe { port.dispatch(slot, target, Work::Transfer(transfer), Gate::Open, options) }
    }

    #[inline(always)]
    fn submit(
        &self,
        port: &mut Port,
        local: LocalMemory<'_>,
        options: &Options<'_>,
    ) -> Result<Token, Rejected> {
        let engine = port.engine();
        match port.check(engine, 1).and_then(|()| self.check(engine, &local)) {
            Ok(transfer) => {
                let slot = port.claim(options.tag);
                Ok(self.start((port, slot), local, transfer, options))
            }
            Err(reason) => Err(local.reject(reason)),
        }
    }
}

impl Remote {
    #[inline]
    pub(super) fn admit(&self, rights: Rights, offset: u64, reach: u64) -> Result<(), Rejection> {
        if !self.descriptor.rights.contains(rights) {
            return Err(Rejection::MissingRights);
        }
        let is_inside = offset.checked_add(reach).is_some_and(|end| end <= self.descriptor.len);
        is_inside.then_some(()).ok_or(Rejection::RemoteRange)
    }
}

/// The methods that reads and writes share.
macro_rules! transfer_options {
    () => {
        /// Where in the remote memory it starts, or where a plan's offsets count from there.
        #[inline]
        pub fn at(mut self, remote_offset: u64) -> Self {
            self.spec.offset = remote_offset;
            self
        }

        /// Then adds 1 to this signal of the peer, once all the bytes are visible at their
        /// destination. If the grant has been revoked by then, the peer drops the signal.
        pub fn then_signal(mut self, number: u32) -> Self {
            self.spec.signal = Some(number);
            self
        }

        /// Then sends this message, of at most [`Message::MAX_COPIED_BYTES`], once all the bytes are
        /// visible at their destination. It is not ordered with other messages.
        pub fn then_send(mut self, message: &'a [u8]) -> Self {
            self.spec.trailer = Some(message);
            self
        }

        /// Rules a path out. With none left it fails with
        /// [`Fault::PathForbidden`](crate::Fault::PathForbidden), and moves nothing.
        pub fn forbid(mut self, path: Path) -> Self {
            self.spec.forbidden |= path.bit();
            self
        }

        options!(gated);
    };
}

/// Writes local memory to a peer. Success means that the bytes have taken effect: the peer's CPU,
/// the GPU work that it launches and every later operation see them.
///
/// After a failure the destination is unspecified, and bytes may still land in it until the peer
/// [revokes](crate::Revoke) the grant.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct Write<'a> {
    local: LocalMemory<'a>,
    spec: Spec<'a>,
    options: Options<'a>,
}

impl<'a> Write<'a> {
    /// Writes all of `from` to the start of `to`.
    #[inline]
    pub fn new(from: impl Into<LocalMemory<'a>>, to: &'a Remote) -> Self {
        Self {
            local: from.into(),
            spec: Spec::new(Direction::Write, to, None),
            options: Options::default(),
        }
    }

    /// Writes the pieces of a plan, whose source is `from` and whose destination is `to`.
    #[inline]
    pub fn plan(from: impl Into<LocalMemory<'a>>, to: &'a Remote, plan: &'a Plan) -> Self {
        let spec = Spec::new(Direction::Write, to, Some(plan));
        Self { local: from.into(), spec, options: Options::default() }
    }

    /// Changes nothing: every write succeeds only once its bytes are visible.
    pub fn visible(self) -> Self {
        self
    }

    transfer_options!();
}

impl Operation for Write<'_> {}

impl Submit for Write<'_> {
    #[inline]
    fn submit(self, port: &mut Port) -> Result<Token, Rejected> {
        self.spec.submit(port, self.local, &self.options)
    }
}

/// Reads a peer's memory. Success means that the bytes are visible here, to the CPU and to GPU work
/// launched afterwards.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct Read<'a> {
    local: LocalMemory<'a>,
    spec: Spec<'a>,
    options: Options<'a>,
}

impl<'a> Read<'a> {
    /// Fills all of `into` from the start of `from`.
    #[inline]
    pub fn new(from: &'a Remote, into: impl Into<LocalMemory<'a>>) -> Self {
        Self {
            local: into.into(),
            spec: Spec::new(Direction::Read, from, None),
            options: Options::default(),
        }
    }

    /// Reads the pieces of a plan, whose source is `from` and whose destination is `into`.
    #[inline]
    pub fn plan(from: &'a Remote, into: impl Into<LocalMemory<'a>>, plan: &'a Plan) -> Self {
        let spec = Spec::new(Direction::Read, from, Some(plan));
        Self { local: into.into(), spec, options: Options::default() }
    }

    transfer_options!();
}

impl Operation for Read<'_> {}

impl Submit for Read<'_> {
    #[inline]
    fn submit(self, port: &mut Port) -> Result<Token, Rejected> {
        self.spec.submit(port, self.local, &self.options)
    }
}

/// Many writes from regions, to any peers, as one submission with one token.
///
/// Either all are accepted or none is. It takes a slot of the port for each write and one more, so
/// a port that is not that deep is always [`Full`](Rejection::Full) for it. It
/// completes when all have ended, with the first fault and that write's peer, or with the total
/// of their bytes. One that fails does not stop the others.
#[derive(Clone, Copy, Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct Scatter<'a> {
    writes: &'a [Write<'a>],
    tag: u64,
}

impl<'a> Scatter<'a> {
    /// Each write keeps its own gate, timeout, signal and trailing message.
    pub fn new(writes: &'a [Write<'a>]) -> Self {
        Self { writes, tag: 0 }
    }

    /// A number of the caller's choice, which comes back in the completion.
    pub fn tag(mut self, tag: u64) -> Self {
        self.tag = tag;
        self
    }
}

impl Operation for Scatter<'_> {}

impl Submit for Scatter<'_> {
    fn submit(self, port: &mut Port) -> Result<Token, Rejected> {
        let engine = port.engine();
        port.check(engine, self.writes.len() + 1)?;
        let checked = |write: &Write<'_>| write.spec.check(engine, &write.local);
        for write in self.writes {
            if matches!(write.local.0, Source::Buf(_)) {
                return Err(Rejection::NeedsRegion.into());
            }
            checked(write)?;
        }
        let token = port.begin_group(self.tag, self.writes.len());
        for write in self.writes {
            if let (Source::Slice(slice), Ok(transfer)) = (&write.local.0, checked(write)) {
                let slot = port.claim_in_group(token);
                write.spec.start((port, slot), (*slice).into(), transfer, &write.options);
            }
        }
        Ok(token)
    }
}
