//! What workers tell the control thread. Plain data.

use std::any::Any;

use crate::error::Fault;
use crate::memory::id::Id;
use crate::topology::Site;

/// For links that are near to some memory at each end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Demand {
    /// That of the engine which makes the demand, and its peer's.
    pub sites: [Site; 2],
    /// For one on each of the nearest NICs, and not just one.
    pub is_wide: bool,
}

/// Something that a worker has finished with. Dropping it may block or free memory.
pub(crate) type Garbage = Box<dyn Any + Send>;

/// What a worker tells the control thread.
pub(crate) enum Notice {
    /// A verbs rail failed or was shut, and is now quiet at this end. Tell the peer, so that its
    /// control thread calls `Workers::rail_drained`. If it was the primary, a new one may be added.
    RailDown { peer: Id, rail: u32, cause: Fault },
    /// A shm or TCP link failed, or the peer broke the protocol. Call `Workers::lose_peer`.
    PeerFailed { peer: Id, cause: Fault },
    /// After `lose_peer`: every rail is quiet. Call `close` on the peer's ledger, then
    /// `Workers::attend`. Whatever was imported from the peer may be unmapped. Messages that had
    /// arrived can still be received.
    PeerQuiet { peer: Id },
    /// After `PeerQuiet`, once those messages are gone or `Workers::forget_peer` was called: the
    /// workers hold nothing of the peer, and its id may be given back.
    PeerGone { peer: Id },
    /// Export this region of ours to the peer, and record the answer in `PeerState::exported`. It may repeat.
    Export { peer: Id, region: Id },
    /// Ask the peer for the region behind its grant, and record the answer in `PeerState::imported`,
    /// or on verbs in `PeerState::keys`.
    /// It may repeat. If the grant is dead, call `Workers::refuse_import`, which leaves the region open
    /// to a later request.
    Import { peer: Id, region: Id, grant: Id },
    /// Let this GPU read a region that is imported, and record the answer in
    /// `PeerState::gpu_imports`. It may repeat.
    ImportOnGpu { peer: Id, region: Id, gpu: u32 },
    /// Call `Workers::add_staging`, unless the settings allow none.
    Stage { worker: usize, gpu: u32 },
    /// Have such links built, and call `Workers::answer_demand`.
    Demand { peer: Id, demand: Demand },
    /// Tell the peer that a write under its grant failed.
    WriteFailed { peer: Id, grant: Id, fault: Fault },
    /// A region waits for grants that have just become quiet. Call `collect` on the peer's ledger.
    Retired { peer: Id },
    /// Drop this.
    Garbage(Garbage),
}
