//! Peers, the grants made to them, and the grants imported from them.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use crate::config::{Drive, Transport};
use crate::error::{Error, ErrorKind, Fault, Rejection, Result};
use crate::memory::grants::Grantee;
use crate::memory::id::Id;
use crate::memory::{Place, Rights, Slice};
use crate::op::Import;
use crate::shared::PeerState;
use crate::sys::os::fork;
use crate::wire::descriptor::Descriptor;
use crate::worker::Workers;

/// Asks the control thread to close a connection, and waits until its grants have ended.
pub(crate) trait Closer: Send + Sync {
    fn close(&self, peer: &PeerState);
}

/// Names a [`Peer`] among all that its engine ever has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub(crate) Id);

impl From<PeerId> for u64 {
    fn from(id: PeerId) -> Self {
        id.0.0
    }
}

impl From<u64> for PeerId {
    fn from(number: u64) -> Self {
        Self(Id(number))
    }
}

/// An authenticated connection to another engine, or to this one. Clones share it.
///
/// It lasts until [`close`](Self::close), until the other side goes, or until the engine shuts
/// down, whether or not a handle is kept.
#[derive(Clone)]
pub struct Peer {
    pub(crate) state: Arc<PeerState>,
    workers: Arc<Workers>,
    closer: Arc<dyn Closer>,
}

impl Peer {
    pub(crate) fn new(
        state: Arc<PeerState>,
        workers: Arc<Workers>,
        closer: Arc<dyn Closer>,
    ) -> Self {
        Self { state, workers, closer }
    }

    /// The id that completions and events carry.
    pub fn id(&self) -> PeerId {
        PeerId(self.state.id)
    }

    /// The peer's address, for people to read.
    pub fn name(&self) -> &str {
        &self.state.name
    }

    /// How bytes reach this peer. It changes only from TCP to verbs, once that works.
    pub fn transport(&self) -> Transport {
        self.state.current_transport()
    }

    /// Why the peer was lost, once it is.
    pub fn fault(&self) -> Option<Fault> {
        self.state.lost.get().or(self.workers.stopped.get()).copied()
    }

    /// Whether a message of this peer waits for a receive. It takes no lock and needs no port.
    ///
    /// It may stay `true` for a moment after a receive has taken the last one, so follow it with a
    /// [receive that does not wait](crate::Receive). An inline engine learns of messages only as
    /// its port is polled.
    pub fn has_message(&self) -> bool {
        self.state.counters.has_message.get() != 0 && self.workers.stopped.get().is_none()
    }

    /// Closes the connection. Its operations fail, and on return its grants have ended.
    ///
    /// Messages that were already sent first get the `linger` time to leave.
    pub fn close(&self) {
        if self.workers.fork == fork::generation() {
            // What an inline port has sent through shared memory is with the peer already.
            let is_remote = !self.state.caps.shares_memory;
            if (is_remote || self.workers.settings.drive == Drive::Thread) && self.fault().is_none()
            {
                self.workers.linger(&self.state);
            }
            self.closer.close(&self.state);
        }
    }

    /// Gives this peer rights to a region, or to a [slice](crate::Region::slice) of one.
    ///
    /// It registers nothing and makes no system call, so make one for each request.
    ///
    /// # Errors
    ///
    /// If the slice is not inside its region, the region is read-only or on a GPU and the rights do
    /// not suit that, the edge of a segment cuts a word that is granted for atomics,
    /// the region is closed, the peer has gone, or it already has `max_grants` grants.
    pub fn grant<'a>(&self, memory: impl Into<Slice<'a>>, rights: Rights) -> Result<Grant> {
        let slice = memory.into();
        let memory = slice.memory;
        if memory.engine != self.state.engine {
            return Err(Rejection::ForeignHandle.into());
        }
        let (offset, len) = slice.bounds()?;
        let start = memory.reach(offset, len, rights.may_change())?;
        if rights.contains(Rights::ATOMIC) && start.place != Place::Host {
            return Err(Rejection::NeedsHostMemory.into());
        }
        if rights.contains(Rights::ATOMIC) && !start.is_aligned(len, 8) {
            return Err(Rejection::Misaligned.into());
        }
        if let Some(fault) = self.fault() {
            return Err(Error::new(ErrorKind::PeerLost, "make a grant", fault));
        }
        let (keys, exportable) = match self.state.caps.has_rdma() {
            true => memory.keys_from(offset, self.workers.nics.len()),
            false => (Vec::new(), memory.exportable),
        };
        let make = || self.state.ledger.grant(memory, offset, len, rights);
        let grant = make().or_else(|_| {
            crate::shared::catch_up(&self.workers, [&self.state]);
            make()
        })?;
        let descriptor = Descriptor {
            issuer: self.state.instances.0,
            connection: self.state.connection,
            grant,
            len,
            rights,
            on_gpu: start.place != Place::Host,
            exportable,
            site: memory.site,
            region: memory.id,
            offset,
            keys,
        };
        let grant = Grant { peer: self.clone(), descriptor };
        if !memory.grants.add(Arc::<PeerState>::downgrade(&self.state), grant.descriptor.grant) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "make a grant",
                "the region is closed",
            ));
        }
        Ok(grant)
    }

    /// Turns a descriptor that this peer made for us into something that operations can name.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::BadDescriptor`] if it was made by another engine, such as this peer before a
    /// restart, or for another connection, or if its revocation has already reached us.
    pub fn import(&self, descriptor: &Descriptor) -> Result<Remote> {
        let refuse = |cause: &str| {
            let action = format!("import a descriptor from {}", self.name());
            Err(Error::new(ErrorKind::BadDescriptor, action, cause).remedy("ask for a new one"))
        };
        let state = &self.state;
        if descriptor.issuer != state.instances.1 {
            return refuse("another engine made it, or this peer did before it restarted");
        }
        if descriptor.connection != state.connection {
            return refuse("it was made for another peer, or for an earlier connection");
        }
        if descriptor.grant.index() >= state.terms.max_grants as usize {
            return refuse("it names a grant that the peer cannot have made");
        }
        if state.has_revoked(descriptor.grant) {
            return refuse("the peer has revoked it");
        }
        Ok(Remote {
            engine: state.engine,
            peer: state.id,
            home: state.home,
            signals: state.terms.signals,
            descriptor: Arc::new(CachePadded::new(Import::new(state, descriptor.clone()))),
        })
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        (self.state.engine, self.state.id) == (other.state.engine, other.state.id)
    }
}

impl Eq for Peer {}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({} over {:?})", self.name(), self.transport())
    }
}

/// One peer's right to some memory.
///
/// Dropping it starts its revocation. To learn when no byte can land any more, call
/// [`revoke`](Self::revoke) or submit a [`Revoke`](crate::Revoke).
#[derive(Debug)]
#[must_use = "dropping a grant revokes it"]
pub struct Grant {
    pub(crate) peer: Peer,
    descriptor: Descriptor,
}

impl Grant {
    /// What the peer needs in order to use the grant.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// The number by which events name it: unique among the grants to its peer.
    pub fn id(&self) -> u64 {
        self.descriptor.grant.0
    }

    /// Revokes the grant, and waits until no byte of it can land. Its memory can then be reused.
    ///
    /// It needs no port, and works in every state: after an earlier revocation, with the peer lost,
    /// and during or after a shutdown. A timeout of zero starts the revocation and only polls. In
    /// an inline engine it does the engine's work meanwhile, as polling the port would.
    ///
    /// # Errors
    ///
    /// The memory is not safe to reuse after any of these.
    ///
    /// | Fault | Meaning |
    /// |---|---|
    /// | [`TimedOut`](Fault::TimedOut) | Only the wait has ended. Call it again. |
    /// | [`Leaked`](Fault::Leaked) | A device could not be shown to have stopped. |
    /// | [`Shutdown`](Fault::Shutdown) | This is a forked child, and the grant is its parent's. |
    pub fn revoke(&self, timeout: Duration) -> Result<(), Fault> {
        let Peer { state, workers, .. } = &self.peer;
        if workers.fork != fork::generation() {
            return Err(Fault::Shutdown);
        }
        state.revoke(self.descriptor.grant);
        state.wait_until_quiet(self.descriptor.grant, timeout)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let Peer { state, workers, .. } = &self.peer;
        if workers.fork == fork::generation() && state.ledger.revoke(self.descriptor.grant) {
            state.attend();
        }
    }
}

/// A peer's memory that we may read or write. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Remote {
    pub(crate) engine: u32,
    pub(crate) peer: Id,
    pub(crate) home: usize,
    pub(crate) signals: u32,
    /// Padded away from its reference counts: ports change those while workers read it.
    pub(crate) descriptor: Arc<CachePadded<Import>>,
}

impl Remote {
    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.descriptor.len
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the grant allows.
    pub fn rights(&self) -> Rights {
        self.descriptor.rights
    }

    /// The peer that owns the memory.
    pub fn peer(&self) -> PeerId {
        PeerId(self.peer)
    }

    /// Whether the grant allows this use of `reach` bytes from `offset`.
    #[inline]
    pub(crate) fn admit(&self, rights: Rights, offset: u64, reach: u64) -> Result<(), Rejection> {
        if !self.descriptor.rights.contains(rights) {
            return Err(Rejection::MissingRights);
        }
        let is_inside = offset.checked_add(reach).is_some_and(|end| end <= self.descriptor.len);
        is_inside.then_some(()).ok_or(Rejection::RemoteRange)
    }
}
