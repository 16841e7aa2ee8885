//! What an engine tells its application about its peers. Plain data.

use crate::control::{ControlHandle, PeerChange};
use crate::error::Fault;
use crate::memory::id::Id;
use crate::peer::PeerId;

/// Something that happened to a peer, from [`Engine::next_event`](crate::Engine::next_event).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerEvent {
    /// A peer has connected, from either side. [`Engine::peer`](crate::Engine::peer) finds it.
    #[non_exhaustive]
    Up {
        /// The new peer.
        peer: PeerId,
    },
    /// A peer is lost for good. Its operations fail and its grants end.
    #[non_exhaustive]
    Down {
        /// The lost peer.
        peer: PeerId,
        /// The first cause.
        cause: Fault,
    },
    /// A verbs link has passed its probe and is in use.
    #[non_exhaustive]
    LinkUp {
        /// The peer that it leads to.
        peer: PeerId,
        /// The NIC at this end.
        nic: String,
    },
    /// A verbs link has failed. The engine rebuilds it when it can.
    #[non_exhaustive]
    LinkDown {
        /// The peer that it led to.
        peer: PeerId,
        /// The NIC at this end.
        nic: String,
        /// The first cause.
        cause: Fault,
    },
    /// A peer's write into our memory has failed. Bytes of it may land until the grant is revoked.
    #[non_exhaustive]
    WriteFailed {
        /// The writer.
        peer: PeerId,
        /// The [id](crate::Grant::id) of the grant that it wrote under.
        grant: u64,
        /// Why it failed.
        cause: Fault,
    },
}

impl PeerEvent {
    pub(super) fn new(control: &ControlHandle, peer: Id, news: PeerChange) -> Self {
        let (peer, name) = (PeerId(peer), |nic: usize| control.nics[nic].choice.name.clone());
        match news {
            PeerChange::Up => Self::Up { peer },
            PeerChange::Down(cause) => Self::Down { peer, cause },
            PeerChange::LinkUp(nic) => Self::LinkUp { peer, nic: name(nic) },
            PeerChange::LinkDown(nic, cause) => Self::LinkDown { peer, nic: name(nic), cause },
            PeerChange::WriteFailed(grant, cause) => {
                Self::WriteFailed { peer, grant: grant.0, cause }
            }
        }
    }

    /// The peer that it happened to.
    pub fn peer(&self) -> PeerId {
        match *self {
            Self::Up { peer }
            | Self::Down { peer, .. }
            | Self::LinkUp { peer, .. }
            | Self::LinkDown { peer, .. }
            | Self::WriteFailed { peer, .. } => peer,
        }
    }
}
