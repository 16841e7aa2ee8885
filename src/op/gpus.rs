//! A worker's copiers, one for each GPU that has memory in the engine.

#![allow(unsafe_code)]

use crate::error::Fault;
use crate::gpu::copier::{Copier, Stage, Ticket};
use crate::memory::MAX_GPUS;
use crate::memory::batch::{Batch, Side};
use crate::memory::parts::{End, with_part};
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

/// A kernel that may still be running.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch {
    gpu: u32,
    ticket: Ticket,
}

/// A staging slot that a kernel fills with packed pieces.
#[derive(Debug)]
pub(crate) struct Gathered {
    stage: Stage,
    len: usize,
    /// Among many segments it takes several launches: how far those have come, and the last.
    at: Position,
    pub is_whole: bool,
    pub launch: Launch,
}

impl Gathered {
    /// The packed bytes, once it is whole and the launch has finished.
    pub fn span(&self) -> Span {
        self.stage.span.first(self.len)
    }
}

/// The launches made up to some moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launches([Ticket; MAX_GPUS]);

struct Gpu {
    copier: Box<dyn Copier>,
    launched: Ticket,
    finished: Ticket,
    fault: Option<Fault>,
    gathered: usize,
}

pub(crate) struct Gpus {
    gpus: [Option<Gpu>; MAX_GPUS],
    /// A bit per GPU with a launch that has not been seen to finish.
    busy: u64,
}

impl Gpus {
    pub fn new() -> Self {
        Self { gpus: Default::default(), busy: 0 }
    }

    pub fn add(&mut self, gpu: u32, copier: Box<dyn Copier>) {
        let new = Gpu { copier, launched: 0, finished: 0, fault: None, gathered: 0 };
        self.gpus[gpu as usize] = Some(new);
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.busy != 0
    }

    /// Notes which launches have finished, and says whether any has.
    pub fn poll(&mut self) -> bool {
        let mut advanced = false;
        for index in bits(self.busy) {
            let Some(gpu) = &mut self.gpus[index] else { continue };
            let before = gpu.finished;
            match gpu.copier.finished() {
                Ok(finished) => gpu.finished = finished,
                Err(fault) => gpu.fault = Some(fault),
            }
            advanced |= gpu.finished != before || gpu.fault.is_some();
            if gpu.finished >= gpu.launched || gpu.fault.is_some() {
                self.busy &= !(1 << index);
            }
        }
        advanced
    }

    /// How a launch ended, once it no longer touches memory. No launch at all has ended well.
    #[inline]
    pub fn outcome(&self, launch: Option<Launch>) -> Option<Result<(), Fault>> {
        let Some(launch) = launch else { return Some(Ok(())) };
        let gpu = self.gpus[launch.gpu as usize].as_ref()?;
        if gpu.finished >= launch.ticket { Some(Ok(())) } else { gpu.fault.map(Err) }
    }

    pub fn launches(&self) -> Launches {
        Launches(self.gpus.each_ref().map(|gpu| gpu.as_ref().map_or(0, |gpu| gpu.launched)))
    }

    /// Whether no launch that is among these touches memory any more.
    pub fn has_passed(&self, launches: &Launches) -> bool {
        bits(self.busy).all(|index| {
            self.gpus[index].as_ref().is_none_or(|gpu| gpu.finished >= launches.0[index])
        })
    }

    /// A copier with room for a launch. One that is still on its way to this worker has none.
    fn ready(&mut self, gpu: u32, index_bytes: usize) -> Attempt<&mut Gpu> {
        let Some(gpu) = self.gpus[gpu as usize].as_mut() else { return Ok(None) };
        if let Some(fault) = gpu.fault {
            return Err(fault);
        }
        Ok(gpu.copier.has_room(index_bytes).then_some(gpu))
    }

    fn launch(
        &mut self,
        gpu: u32,
        launch: impl FnOnce(&mut dyn Copier) -> Result<Ticket, Fault>,
    ) -> Result<Launch, Fault> {
        let state = self.gpus[gpu as usize].as_mut().expect("it was found ready");
        state.launched = launch(&mut *state.copier)?;
        self.busy |= 1 << gpu;
        Ok(Launch { gpu, ticket: state.launched })
    }

    /// Where the next launch keeps an index of this size: see [`Copier::next_table`].
    pub fn next_table(&mut self, gpu: u32, index_bytes: usize) -> Attempt<Span> {
        Ok(self.ready(gpu, index_bytes)?.map(|gpu| gpu.copier.next_table(index_bytes)))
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
                let stage = (state.gathered < MAX_GATHERED).then(|| state.copier.stage()).flatten();
                let Some(stage) = stage else { return Ok(None) };
                state.gathered += 1;
                let (len, at, launch) =
                    (batch.bytes() as usize, Position::default(), Launch { gpu, ticket: 0 });
                gathered.insert(Gathered { stage, len, at, is_whole: false, launch })
            }
        };
        let ends = [End::Placed(from), End::Packed(gathered.stage.span.ptr as u64)];
        // SAFETY: The slot is leased, and the caller vouches for the pieces.
        let launch = with_part(&mut gathered.at, batch, ends, |part, sides| unsafe {
            self.copy(gpu, part, sides)
        })?;
        gathered.launch = launch.unwrap_or(gathered.launch);
        gathered.is_whole = gathered.at.is_at_end(batch);
        Ok(launch)
    }

    /// Gives a slot back, even while its launch is running.
    pub fn release(&mut self, gathered: Gathered) {
        if let Some(gpu) = &mut self.gpus[gathered.launch.gpu as usize] {
            gpu.gathered -= 1;
            gpu.copier.unstage(gathered.stage);
        }
    }

    /// A slot for the CPU to fill, with room for the launch that empties it. The caller gives it to
    /// [`scatter`](Self::scatter) before anything else is launched.
    pub fn stage(&mut self, gpu: u32, index_bytes: usize) -> Attempt<Stage> {
        Ok(self.ready(gpu, index_bytes)?.and_then(|gpu| gpu.copier.stage()))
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
            gpu.copier.unstage(stage);
        }
        launched
    }

    /// Makes what NICs have written to a GPU visible to work launched there afterwards.
    pub fn flush_nic_writes(&mut self, gpu: u32) -> Attempt<()> {
        self.gpus[gpu as usize].as_mut().map(|gpu| gpu.copier.flush_nic_writes()).transpose()
    }

    /// As `flush_nic_writes`, on every GPU. One that fails runs nothing that could see them.
    pub fn flush_all_nic_writes(&mut self) {
        for gpu in self.gpus.iter_mut().flatten() {
            gpu.copier.flush_nic_writes().ok();
        }
    }
}
