//! A receive that is taking its message: into host memory, through a GPU's staging, or by a reduction.
//!
//! Its port keeps its memory alive until it completes. Every `unsafe` block here rests on that, and
//! on the message being no longer than the receive.

use crate::error::Fault;
use crate::gpu::copier::{STAGE_BYTES, Stage};
use crate::memory::Place;
use crate::memory::batch::{Batch, PAIR_BYTES, Piece};
use crate::memory::span::{Span, copy_payload};
use crate::op::gpus::Attempt;
use crate::op::{Context, Intake, OpId};
use crate::reduce::combine;
use crate::wire::frame::MAX_FRAME_BYTES;

pub(super) struct Landing {
    pub id: OpId,
    pub intake: Intake,
    pub len: u64,
    pub landed: u64,
    /// For a GPU, the staging slot that has the last so many of the landed bytes. It is launched
    /// before the worker does anything else.
    staged: Option<(Stage, usize)>,
}

impl Landing {
    pub fn new(cx: &mut Context, id: OpId, len: u64) -> Self {
        cx.ops[id].stamp = cx.now;
        Self { id, intake: *cx.ops[id].intake(), len, landed: 0, staged: None }
    }

    /// Lands the next bytes, which lie in a slot or an inbox, unless its GPU has no room now.
    pub fn land(&mut self, cx: &mut Context, payload: Span) -> Attempt<()> {
        let to = self.intake.into.start.skip(self.landed);
        match (to.place, self.intake.reduce) {
            _ if payload.len == 0 => {}
            // SAFETY: See the top of this module.
            (Place::Host, None) => unsafe { copy_payload(payload, to.address as *mut u8) },
            // SAFETY: As above. Chunks are whole words and the message is whole elements.
            (Place::Host, Some(how)) => unsafe {
                combine(how, payload.ptr, to.address as *mut u8, payload.len);
            },
            (Place::Gpu(gpu), _) => {
                if self.staged.is_none() {
                    self.staged = cx.gpus.stage(gpu, PAIR_BYTES)?.map(|stage| (stage, 0));
                }
                let Some((stage, filled)) = &mut self.staged else { return Ok(None) };
                // SAFETY: The staging slot is leased, and is launched before it is this full.
                unsafe { copy_payload(payload, stage.span.skip(*filled).first(payload.len).ptr) };
                *filled += payload.len;
            }
        }
        self.landed += payload.len as u64;
        cx.ops[self.id].stamp = cx.now;
        let filled = self.staged.as_ref().map_or(0, |&(_, filled)| filled);
        if self.landed == self.len || filled + MAX_FRAME_BYTES > STAGE_BYTES {
            self.launch(cx)?;
        }
        Ok(Some(()))
    }

    /// Has the GPU take what is staged.
    pub fn launch(&mut self, cx: &mut Context) -> Result<(), Fault> {
        let Intake { into, reduce, .. } = self.intake;
        let (Some((stage, filled)), Place::Gpu(gpu)) = (self.staged.take(), into.start.place)
        else {
            return Ok(());
        };
        let len = filled as u64;
        let batch = Batch::single(Piece { source: 0, destination: self.landed - len, len });
        // SAFETY: See the top of this module. The port checked the alignment for a reduction.
        let launch = unsafe { cx.gpus.scatter((gpu, stage), batch, into.start.address, reduce) }?;
        cx.ops[self.id].launch = Some(launch);
        Ok(())
    }
}
