//! A worker's copiers, one for each GPU that has memory in the engine.

#![allow(unsafe_code)]

use crate::error::Fault;
use crate::gpu::copier::{Copier, Launcher, STAGE_BYTES, Stage, Ticket};
use crate::gpu::pipeline::Owner;
use crate::gpu::space::Lease;
use crate::gpu::stager::{Exported, Staged, Stager, Staging, Way};
use crate::memory::MAX_GPUS;
use crate::memory::batch::{Batch, Grid, Side};
use crate::memory::id::Id;
use crate::memory::parts::{End, with_part};
use crate::memory::recall::Recall;
use crate::memory::segments::{Position, View};
use crate::memory::span::Span;
use crate::reduce::{Element, Reduce};
use crate::shared::bits;

/// Gathered slots wait for a link, so they may take only some of a copier's staging slots. The rest
/// are for what arrives, which never waits for anything but the GPU.
const MAX_GATHERED: usize = 8;

/// A gathered slot that has waited this long for its peer goes back, for other peers to use.
pub(crate) const STALL_NS: u64 = 20_000_000;

/// `Ok(None)` means that there is no room now.
pub(crate) type Attempt<T> = Result<Option<T>, Fault>;

/// A kernel of ours that takes longer than this has waited behind someone else's. The GPU then
/// counts as contended for a while.
const WAITED_NS: u64 = 400_000;
const CONTENDED_NS: u64 = 200_000_000;

/// How long after a refusal staging is asked for again.
const REFUSED_NS: u64 = 30_000_000_000;

/// A kernel, or a staged part, that may still be running.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch {
    gpu: u32,
    way: Option<Way>,
    ticket: Ticket,
}

impl Launch {
    /// Whether it ends well, having moved nothing, if its grant is revoked in time.
    pub fn is_staged(&self) -> bool {
        self.way.is_some()
    }
}

#[derive(Debug)]
enum Store {
    Slot(Stage),
    Staging(Lease),
}

/// A slot or a part of staging that the GPU fills with packed pieces.
#[derive(Debug)]
pub(crate) struct Gathered {
    store: Store,
    bytes: Span,
    /// If the peer is to read it where it is: the region that it has imported, and the offset.
    pub exported: Option<(Id, u64)>,
    /// Among many segments it takes several launches: how far those have come, and the last.
    at: Position,
    pub is_whole: bool,
    pub launch: Launch,
}

impl Gathered {
    /// The packed bytes, once it is whole and the launch has finished, unless it is exported.
    pub fn span(&self) -> Span {
        self.bytes
    }
}

/// The kernels, and the staged parts each way, made up to some moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launches([[Ticket; 3]; MAX_GPUS]);

pub(crate) struct Gpu {
    launcher: Launcher,
    stager: Stager,
    gathered: usize,
    /// When to ask for staging, if it is needed.
    asks_at: u64,
    /// Since when the oldest running kernel has been the oldest.
    running_since: Option<u64>,
    contended_until: u64,
}

impl Gpu {
    pub fn new(copier: Box<dyn Copier>) -> Box<Self> {
        Box::new(Self {
            launcher: Launcher::new(copier),
            stager: Stager::new(),
            gathered: 0,
            asks_at: 0,
            running_since: None,
            contended_until: 0,
        })
    }

    fn poll(&mut self, now: u64) -> bool {
        let has_finished = !self.launcher.is_idle() && self.launcher.poll();
        let since = self.running_since.take_if(|_| has_finished);
        if since.is_some_and(|since| now > since + WAITED_NS) {
            self.contended_until = now + CONTENDED_NS;
        }
        let has_ended = self.stager.advance(&mut self.launcher, now);
        if !self.launcher.is_idle() {
            self.running_since.get_or_insert(now);
        }
        has_finished | has_ended
    }

    #[inline]
    fn outcome(&self, way: Option<Way>, ticket: Ticket) -> Option<Result<(), Fault>> {
        way.map_or_else(|| self.launcher.outcome(ticket), |way| self.stager.outcome(way, ticket))
    }
}

pub(crate) struct Gpus {
    gpus: [Option<Box<Gpu>>; MAX_GPUS],
    /// A bit per GPU with a launch that has not been seen to finish.
    busy: u64,
    /// A bit per GPU for which the control thread is to be asked for staging.
    wanting: u64,
    /// When GPU memory last moved, here or at a peer.
    pub used_at: u64,
}

impl Gpus {
    pub fn new() -> Self {
        Self { gpus: Default::default(), busy: 0, wanting: 0, used_at: 0 }
    }

    pub fn add(&mut self, gpu: u32, new: Box<Gpu>) {
        self.gpus[gpu as usize] = Some(new);
    }

    /// The answer to a request for staging.
    pub fn add_staging(&mut self, gpu: u32, staging: Option<Box<Staging>>, now: u64) {
        match staging {
            Some(staging) => self.at(gpu).stager.install(staging),
            None => self.at(gpu).asks_at = now + REFUSED_NS,
        }
    }

    fn at(&mut self, gpu: u32) -> &mut Gpu {
        self.gpus[gpu as usize].as_mut().expect("it was found ready")
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.busy != 0
    }

    /// Takes staged parts further, notes which launches have finished, and says whether any has.
    pub fn poll(&mut self, now: u64) -> bool {
        let mut advanced = false;
        for index in bits(self.busy) {
            let Some(gpu) = &mut self.gpus[index] else { continue };
            advanced |= gpu.poll(now);
            if gpu.launcher.is_idle() && gpu.stager.is_idle() {
                self.busy &= !(1 << index);
            }
        }
        self.used_at = now;
        advanced
    }

    /// The GPUs on which staging has been missed since the last call.
    pub fn take_wanting(&mut self) -> impl Iterator<Item = usize> + use<> {
        bits(std::mem::take(&mut self.wanting))
    }

    /// How a launch ended, once it no longer touches memory. No launch at all has ended well.
    #[inline]
    pub fn outcome(&self, launch: Option<Launch>) -> Option<Result<(), Fault>> {
        let Some(Launch { gpu, way, ticket }) = launch else { return Some(Ok(())) };
        self.gpus[gpu as usize].as_ref()?.outcome(way, ticket)
    }

    pub fn launches(&self) -> Launches {
        let last =
            |gpu: &Gpu| [gpu.launcher.last(), gpu.stager.last(Way::In), gpu.stager.last(Way::Out)];
        Launches(self.gpus.each_ref().map(|gpu| gpu.as_deref().map_or([0; 3], last)))
    }

    /// Drops the staged parts of these owners that have no kernel yet. Once these launches have passed
    /// no part of theirs touches their memory, whatever a copy engine still has to do.
    pub fn shut_out(&mut self, is_gone: impl Fn(Owner) -> bool) -> Launches {
        self.gpus.iter_mut().flatten().for_each(|gpu| gpu.stager.drop_where(&is_gone));
        Launches(self.launches().0.map(|[kernel, ..]| [kernel, 0, 0]))
    }

    /// Whether no launch that is among these touches memory any more.
    pub fn has_passed(&self, launches: &Launches) -> bool {
        bits(self.busy).all(|index| {
            let mut launches =
                [None, Some(Way::In), Some(Way::Out)].into_iter().zip(launches.0[index]);
            let gpu = self.gpus[index].as_ref();
            gpu.is_none_or(|gpu| launches.all(|(way, ticket)| gpu.outcome(way, ticket).is_some()))
        })
    }

    /// A copier with room for a launch. One that is still on its way to this worker has none.
    fn ready(&mut self, gpu: u32, index_bytes: usize) -> Attempt<&mut Gpu> {
        let Some(gpu) = self.gpus[gpu as usize].as_deref_mut() else { return Ok(None) };
        Ok(gpu.launcher.has_room(index_bytes)?.then_some(gpu))
    }

    fn launch(
        &mut self,
        gpu: u32,
        launch: impl FnOnce(&mut dyn Copier) -> Result<Ticket, Fault>,
    ) -> Result<Launch, Fault> {
        let ticket = self.at(gpu).launcher.launch(launch)?;
        Ok(self.launched(gpu, None, ticket))
    }

    fn launched(&mut self, gpu: u32, way: Option<Way>, ticket: Ticket) -> Launch {
        self.busy |= 1 << gpu;
        Launch { gpu, way, ticket }
    }

    /// If the GPU has staging: the regions as which peers import its host buffer and its own. If
    /// not, that is asked for.
    pub fn staging_regions(&mut self, gpu: u32) -> Option<[Option<Id>; 2]> {
        let state = self.gpus[gpu as usize].as_mut()?;
        if state.stager.staging().is_none() && self.used_at >= state.asks_at {
            state.asks_at = u64::MAX;
            (self.wanting, self.busy) = (self.wanting | 1 << gpu, self.busy | 1 << gpu);
        }
        state.stager.staging().map(|staging| staging.regions)
    }

    /// Packs pieces into staging, if it has room: for this process, or for a peer that has imported
    /// one of its buffers as this region, which may be the GPU's. The caller gives the result to
    /// [`release`](Self::release).
    ///
    /// # Safety
    ///
    /// The pieces stay valid until the launch has an outcome, or their owner has been shut out.
    pub unsafe fn gather_staged(
        &mut self,
        gpu: u32,
        owner: Owner,
        (batch, from): (Batch<'_>, View<'_>),
        buffer: Option<(Id, bool)>,
    ) -> Option<Gathered> {
        let stager = &mut self.gpus[gpu as usize].as_mut()?.stager;
        let to_host = buffer.is_none_or(|(_, is_on_gpu)| !is_on_gpu);
        // SAFETY: The caller's promise is passed on.
        let (lease, ticket) = unsafe { stager.gather(owner, (batch, from), to_host) }?;
        Some(Gathered {
            bytes: Span::at(stager.staging()?.host + lease.offset, batch.bytes() as usize),
            exported: buffer.map(|(region, _)| (region, lease.offset)),
            store: Store::Staging(lease),
            at: Position::end(batch),
            is_whole: true,
            launch: self.launched(gpu, Some(Way::Out), ticket),
        })
    }

    /// See [`Stager::scatter`].
    ///
    /// # Safety
    ///
    /// The payload is readable and as long as the batch. The rest is as for `gather_staged`.
    pub unsafe fn scatter_staged(
        &mut self,
        (gpu, owner): (u32, Owner),
        part: (&mut Position, Batch<'_>),
        sides: (Span, View<'_>),
    ) -> Staged<Launch> {
        let staged = self.staging_regions(gpu).map(|_| {
            // SAFETY: The caller's promise is passed on.
            unsafe { self.at(gpu).stager.scatter(owner, part, sides) }
        });
        match staged {
            Some(Staged::Taken(ticket)) => Staged::Taken(self.launched(gpu, Some(Way::In), ticket)),
            Some(Staged::Later) => Staged::Later,
            Some(Staged::No) | None => Staged::No,
        }
    }

    /// See [`Stager::pull`].
    ///
    /// # Safety
    ///
    /// As for `gather_staged`, but the source and its table stay valid until the outcome.
    pub unsafe fn pull(
        &mut self,
        (gpu, owner): (u32, Owner),
        part: (&mut Position, Batch<'_>),
        sides: (Exported<'_>, View<'_>),
    ) -> Option<Launch> {
        if sides.0.is_on_host && part.1.bytes() >= STAGE_BYTES as u64 / 2 {
            self.staging_regions(gpu);
        }
        let state = self.gpus[gpu as usize].as_mut()?;
        let is_contended = self.used_at < state.contended_until;
        // SAFETY: The caller's promise is passed on.
        let ticket = unsafe { state.stager.pull(owner, part, sides, is_contended) }?;
        Some(self.launched(gpu, Some(Way::In), ticket))
    }

    /// See [`Copier::copy_layers`].
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    pub unsafe fn copy_layers(
        &mut self,
        gpu: u32,
        pages: (Grid, &[[u32; 2]]),
        layers: &[[u64; 2]],
        recall: Option<Recall>,
    ) -> Attempt<Launch> {
        if self.ready(gpu, size_of_val(pages.1))?.is_none() {
            return Ok(None);
        }
        // SAFETY: There is room, and the caller vouches for the pieces.
        self.launch(gpu, |copier| unsafe { copier.copy_layers(pages, layers, recall) }).map(Some)
    }

    /// Where the next launch keeps an index of this size: see [`Copier::next_table`].
    pub fn next_table(&mut self, gpu: u32, index_bytes: usize) -> Attempt<Span> {
        Ok(self.ready(gpu, index_bytes)?.map(|gpu| gpu.launcher.copier.next_table(index_bytes)))
    }

    /// Copies between two addresses that this GPU reaches, perhaps beside earlier launches.
    ///
    /// # Safety
    ///
    /// The pieces stay valid on both sides until the launch has an outcome.
    pub unsafe fn copy(
        &mut self,
        gpu: u32,
        batch: Batch<'_>,
        [from, to]: [Side; 2],
    ) -> Attempt<Launch> {
        if self.ready(gpu, batch.index().len())?.is_none() {
            return Ok(None);
        }
        // SAFETY: There is room, and the caller vouches for the pieces.
        self.launch(gpu, |copier| unsafe { copier.copy_unordered(batch, from, to) }).map(Some)
    }

    /// Packs pieces into a staging slot, or the next part of them into the one that is there. The
    /// caller gives that to [`release`](Self::release), also after a failure. It may run beside
    /// earlier launches.
    ///
    /// # Safety
    ///
    /// The source pieces stay valid until the launch has an outcome, and fit in a staging slot. A
    /// slot that is there is not whole, and is for these pieces.
    pub unsafe fn gather(
        &mut self,
        gpu: u32,
        batch: Batch<'_>,
        from: View<'_>,
        gathered: &mut Option<Gathered>,
    ) -> Attempt<Launch> {
        let gathered = match gathered {
            Some(begun) => begun,
            None => {
                let Some(state) = self.ready(gpu, batch.index().len())? else { return Ok(None) };
                let stage = (state.gathered < MAX_GATHERED)
                    .then(|| state.launcher.copier.stage())
                    .flatten();
                let Some(stage) = stage else { return Ok(None) };
                state.gathered += 1;
                gathered.insert(Gathered {
                    bytes: stage.span.first(batch.bytes() as usize),
                    store: Store::Slot(stage),
                    exported: None,
                    at: Position::default(),
                    is_whole: false,
                    launch: Launch { gpu, way: None, ticket: 0 },
                })
            }
        };
        let ends = [End::Placed(from), End::Packed(gathered.bytes.ptr as u64)];
        // SAFETY: The slot is leased, and the caller vouches for the pieces.
        let launch = with_part(&mut gathered.at, batch, ends, |part, sides| unsafe {
            self.copy(gpu, part, sides)
        })?;
        gathered.launch = launch.unwrap_or(gathered.launch);
        gathered.is_whole = gathered.at.is_at_end(batch);
        Ok(launch)
    }

    /// Gives its memory back, even while its launch is running.
    pub fn release(&mut self, gathered: Gathered) {
        let gpu = self.at(gathered.launch.gpu);
        match gathered.store {
            Store::Staging(lease) => gpu.stager.release(lease, gathered.launch.ticket),
            Store::Slot(stage) => {
                gpu.gathered -= 1;
                gpu.launcher.copier.unstage(stage);
            }
        }
    }

    /// A slot for the CPU to fill, with room for the launch that empties it. The caller gives it to
    /// [`scatter`](Self::scatter) before anything else is launched.
    pub fn stage(&mut self, gpu: u32, index_bytes: usize) -> Attempt<Stage> {
        Ok(self.ready(gpu, index_bytes)?.and_then(|gpu| gpu.launcher.copier.stage()))
    }

    /// Unpacks a filled slot into place, or combines it with what is there, and gives it back.
    ///
    /// # Safety
    ///
    /// The destination pieces stay valid until the launch has an outcome. To be combined, the batch
    /// is one aligned piece of whole elements.
    pub unsafe fn scatter(
        &mut self,
        (gpu, stage): (u32, Stage),
        batch: Batch<'_>,
        to: u64,
        reduce: Option<(Reduce, Element)>,
    ) -> Result<Launch, Fault> {
        let from = stage.span.ptr as u64;
        // SAFETY: `stage` found room, the slot is leased, and the caller vouches for the pieces.
        let launched = self.launch(gpu, |copier| unsafe {
            match reduce {
                None => copier.copy(batch, Side::Packed(from), Side::Placed(to)),
                Some(how) => {
                    copier.reduce(how, from, to + batch.piece(0).destination, batch.bytes())
                }
            }
        });
        if let Some(gpu) = &mut self.gpus[gpu as usize] {
            gpu.launcher.copier.unstage(stage);
        }
        launched
    }

    /// Makes what NICs have written to a GPU visible to work launched there afterwards.
    pub fn flush_nic_writes(&mut self, gpu: u32) -> Attempt<()> {
        self.gpus[gpu as usize]
            .as_mut()
            .map(|gpu| gpu.launcher.copier.flush_nic_writes())
            .transpose()
    }

    /// As `flush_nic_writes`, on every GPU. One that fails runs nothing that could see them.
    pub fn flush_all_nic_writes(&mut self) {
        for gpu in self.gpus.iter_mut().flatten() {
            gpu.launcher.copier.flush_nic_writes().ok();
        }
    }
}
