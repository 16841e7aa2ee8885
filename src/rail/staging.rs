//! How a rail stages GPU memory, and reads what its peer has staged or exported.
//!
//! On one host a staged payload stays where the GPU put it. The slot says where that is, in a
//! buffer that the peer has imported, and the lease lasts until the peer has said that it is done.

use std::collections::VecDeque;

use arrayvec::ArrayVec;

use super::slots::{self, Payload, Underway};
use crate::error::Fault;
use crate::gpu::stager::Exported;
use crate::memory::batch::{Batch, Piece, Side};
use crate::memory::copy::copy_batch;
use crate::memory::id::Id;
use crate::memory::parts::{End, addresses};
use crate::memory::segments::{Position, View};
use crate::memory::window::Window;
use crate::memory::{Place, Rights};
use crate::op::Context;
use crate::op::gpus::{Attempt, Gathered, Gpus, Launch};
use crate::shared::Notice;
use crate::shared::PeerState;
use crate::shared::defects::{Defect, reached};
use crate::transport::{Lane, Link};
use crate::wire::bulk::{Head, Job, Kind, MAX_UNANSWERED, Staging};

/// How many stripes a GPU packs ahead of the link without staging.
const GATHER_AHEAD: usize = 4;

/// How many stripes a rail gathers in one pass at most.
pub(super) const GATHERS_PER_PASS: usize = 64;

/// A rail that staged this lately waits for room, and does not take the slow way.
const ROOM_NS: u64 = 3_000_000;

/// How often a rail repeats a request to the control thread.
const ASK_NS: u64 = 2_000_000;

pub(super) struct Stages {
    /// The rail's id.
    link: u32,
    /// The leases of answers that the peer may still be reading, oldest first.
    exported: VecDeque<Gathered>,
    /// How many of the peer's we have finished with, and not told it of.
    pub owed_frees: u32,
    waits_until: u64,
    asks_at: u64,
}

/// A stripe or an answer that a GPU is to pack.
pub(super) struct Gather<'a> {
    pub batch: Batch<'a>,
    pub from: View<'a>,
    pub staging: Staging,
    /// Ours that it is read under, unless it is our own operation.
    pub grant: Id,
    /// How many are before it on their way to the link.
    pub ahead: usize,
}

impl Gather<'_> {
    /// Whether those behind a stripe that is this far back are worth a look.
    pub fn goes_on_after(ahead: usize, staging: Staging) -> bool {
        ahead + 1 < GATHER_AHEAD || staging != Staging::None
    }
}

impl Stages {
    pub fn new(link: u32) -> Self {
        let exported = VecDeque::with_capacity(MAX_UNANSWERED);
        Self { link, exported, owed_frees: 0, waits_until: 0, asks_at: 0 }
    }

    pub fn ask(&mut self, cx: &mut Context, notice: Notice) {
        if cx.now >= self.asks_at {
            self.asks_at = cx.now + ASK_NS;
            cx.notify(notice);
        }
    }

    /// Whether one more answer can be exported.
    pub fn can_export(&self) -> bool {
        self.exported.len() < MAX_UNANSWERED
    }

    /// After an answer has been published.
    pub fn end_answer(&mut self, gpus: &mut Gpus, gathered: Gathered, is_exported: bool) {
        if is_exported { self.exported.push_back(gathered) } else { gpus.release(gathered) }
    }

    /// Ends the oldest leases, and says whether there were so many.
    pub fn free(&mut self, gpus: &mut Gpus, count: usize) -> bool {
        let were_exported = count <= self.exported.len();
        self.exported
            .drain(..count.min(self.exported.len()))
            .for_each(|gathered| gpus.release(gathered));
        were_exported
    }

    /// As [`Gpus::gather`], through staging where that is wished for and can be had.
    ///
    /// # Safety
    ///
    /// As for `Gpus::gather`.
    pub unsafe fn gather(
        &mut self,
        (peer, cx): (&PeerState, &mut Context),
        (gpu, gather): (u32, Gather<'_>),
        gathered: &mut Option<Gathered>,
    ) -> Attempt<Launch> {
        let Gather { batch, from, staging, grant, ahead } = gather;
        if staging != Staging::None
            && gathered.is_none()
            && let Some(regions) = cx.gpus.staging_regions(gpu)
        {
            let buffer = self.exported_buffer((peer, cx), regions, staging);
            // SAFETY: The caller vouches for the pieces.
            *gathered =
                unsafe { cx.gpus.gather_staged(gpu, (peer.id, grant), (batch, from), buffer) };
            if let Some(staged) = gathered {
                reached("staged gather");
                self.waits_until = cx.now + ROOM_NS;
                return Ok(Some(staged.launch));
            }
            if cx.now < self.waits_until {
                return Ok(None);
            }
        }
        if ahead >= GATHER_AHEAD {
            return Ok(None);
        }
        // SAFETY: The caller's promise is passed on.
        unsafe { cx.gpus.gather(gpu, batch, from, gathered) }
    }

    /// The best of our two buffers that the peer can read and would, and whether it is the GPU's.
    fn exported_buffer(
        &mut self,
        (peer, cx): (&PeerState, &mut Context),
        [host, device]: [Option<Id>; 2],
        wish: Staging,
    ) -> Option<(Id, bool)> {
        peer.recalls.as_ref()?;
        for (region, kind) in [(device, Staging::Device), (host, Staging::Host)] {
            let Some(region) = region.filter(|_| wish >= kind) else { continue };
            let Some(answer) = peer.exported.get(region) else {
                self.ask(cx, Notice::Export { peer: peer.id, region });
                return None;
            };
            if answer.rights.contains(Rights::READ) {
                return Some((region, kind == Staging::Device));
            }
        }
        None
    }

    /// A peer's region as the processor of `place` reads it, which may take a while to arrange. It
    /// fails with [`Fault::PathForbidden`] if that cannot.
    pub fn imported(
        &mut self,
        (peer, cx): (&PeerState, &mut Context),
        region: Id,
        place: Place,
    ) -> Attempt<Window> {
        let readable = |window: &Window| window.rights.contains(Rights::READ);
        let first = peer.imported.get(region).filter(readable).ok_or(Fault::PathForbidden)?;
        let window = match place {
            _ if first.start.place == place => return Ok(Some(first)),
            Place::Host => None,
            Place::Gpu(gpu) => {
                let Some(window) = peer.gpu_imports.get(gpu, region) else {
                    self.ask(cx, Notice::ImportOnGpu { peer: peer.id, region, gpu });
                    return Ok(None);
                };
                Some(window).filter(readable)
            }
        };
        window.map(Some).ok_or(Fault::PathForbidden)
    }

    /// As [`slots::land`], for a payload in the peer's staging where `job` says.
    ///
    /// # Safety
    ///
    /// As for `slots::land`, but for the payload. The rail waits for its launches before it ends.
    pub unsafe fn land_exported(
        &mut self,
        (peer, cx, underway): (&PeerState, &mut Context, &mut Underway),
        (job, grant): (&Job, Id),
        batch: Batch<'_>,
        to: View<'_>,
    ) -> Attempt<()> {
        let Some(window) = self.imported((peer, cx), job.region, to.place)? else {
            return Ok(None);
        };
        let from = window.admit(Rights::READ, job.region_offset, batch.bytes());
        let end = End::Packed(from.and_then(View::address).ok_or(Fault::PathForbidden)?);
        let recall = peer.peer_recalls.get().ok_or(Fault::PathForbidden)?.of_link(self.link);
        let recall = Some(recall).filter(|_| !Defect::NoRecall.is_on());
        reached("exported payload");
        if let Place::Gpu(gpu) = to.place {
            let from = Exported { end, recall, is_on_host: window.start.place == Place::Host };
            // SAFETY: The window and the table stay mapped until a barrier, which waits for
            // launches. The caller vouches for the destination.
            return unsafe {
                underway.pull(&mut cx.gpus, (gpu, (peer.id, grant)), batch, (from, to))
            };
        }
        let (mut at, from) =
            (Position::default(), recall.map_or(Side::Placed(0), |it| Side::Exported(0, it)));
        while !at.is_at_end(batch) {
            let pieces = addresses(&mut at, batch, [end, End::Placed(to)]);
            let pieces: ArrayVec<Piece, 128> = pieces.take(128).collect();
            // SAFETY: As above.
            unsafe { copy_batch(Batch::Ranges(&pieces), from, Side::Placed(0), true) };
        }
        Ok(Some(()))
    }

    /// Tells the peer which of its staged answers we have finished with.
    pub fn send_frees(&mut self, link: &mut dyn Link) -> usize {
        let owed = self.owed_frees;
        let Some(slot) = (owed > 0).then(|| link.vacant(Lane::Bulk)).flatten() else {
            return 0;
        };
        let head = Head::new(Kind::Freed, std::mem::take(&mut self.owed_frees));
        // SAFETY: It has no payload.
        usize::from(unsafe { slots::publish(link, slot, head, None, Payload::None, false) })
    }
}
