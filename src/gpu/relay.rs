//! Staging for a long local copy between a GPU and pinned host memory: kernels copy between the
//! pieces and a buffer on the GPU, and a copy engine between that and the host. Each GPU has one
//! buffer, which a call holds only while it puts its work into streams.

use std::sync::Once;

use super::copier::{MAX_ENGINE_PIECES, MAX_INDEX_BYTES};
use super::device::{Allocation, Device};
use super::dma::filling_bytes;
use super::sequence::Sequence;
use crate::error::Result;
use crate::memory::batch::{Batch, Piece, Side};
use crate::memory::plan::{Budget, Shape};
use crate::sync::lock;
use crate::sys::cuda::{Code, RawEvent, RawStream};

/// The copy engine works on some parts of the buffer while a kernel waits for its turn on another.
const PARTS: usize = 4;

/// A kernel alone does a shorter copy before the model misses the GPU.
const LEAST_BYTES: u64 = 4 << 20;

/// A smaller buffer would take more launches than it saves.
const LEAST_BUFFER_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub(super) struct Relay {
    buffer: Allocation,
    part_bytes: u64,
    stream: RawStream,
    /// For each part: what follows its last use by a kernel, and by the copy engine.
    events: [[RawEvent; 2]; PARTS],
    /// The stream of the last call. Another would have to wait for all that is before it there.
    user: RawStream,
}

fn failed(code: Code) -> crate::error::Error {
    code.error("stage a copy on the GPU")
}

impl Relay {
    fn new(device: &Device, most_bytes: u64) -> Result<Self> {
        let (buffer, len) = device.allocate_spare(most_bytes)?;
        let cuda = device.context.enter().map_err(failed)?;
        let stream = cuda.create_urgent_stream().map_err(failed)?;
        let event = || cuda.record(stream).map_err(failed);
        let pair = |()| -> Result<_> { Ok([event()?, event()?]) };
        let [a, b, c, d] = [(); PARTS].map(pair);
        let part_bytes = len / PARTS as u64 / 256 * 256;
        Ok(Self { buffer, part_bytes, stream, events: [a?, b?, c?, d?], user: stream })
    }
}

/// The runs of neighbours on the host, as pieces from there to a packed buffer.
fn host_runs<'a>(
    batches: impl Iterator<Item = Batch<'a>>,
    to_host: bool,
) -> impl Iterator<Item = Piece> {
    let on_host = move |piece: &Piece| if to_host { piece.destination } else { piece.source };
    let (mut pieces, mut packed) = (batches.flat_map(Batch::pieces).peekable(), 0);
    std::iter::from_fn(move || {
        let first = pieces.next()?;
        let mut run = Piece { source: on_host(&first), destination: packed, len: first.len };
        while let Some(next) = pieces.next_if(|next| on_host(next) == run.source + run.len) {
            run.len += next.len;
        }
        packed += run.len;
        Some(run)
    })
}

impl Sequence {
    /// Copies a plan through staging of up to `most_bytes`, unless that would not help or cannot
    /// be had now. It says which.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy). The host's side is pinned.
    pub unsafe fn relay(
        &mut self,
        shape: &Shape,
        ([source, destination], to_host): ([u64; 2], bool),
        most_bytes: u64,
    ) -> Result<bool> {
        let whole = Budget { bytes: u64::MAX, index_bytes: MAX_INDEX_BYTES, shared: false };
        // The driver makes a call wait once a stream is long, and the caller's may be held.
        let most_runs = (shape.reach.bytes / filling_bytes()) as usize;
        let most_runs = if self.is_blocking { most_runs } else { most_runs.min(MAX_ENGINE_PIECES) };
        if shape.reach.bytes < LEAST_BYTES
            || most_bytes < LEAST_BUFFER_BYTES
            || host_runs(shape.batches(whole), to_host).nth(most_runs).is_some()
        {
            return Ok(false);
        }
        let device = self.device.clone();
        let mut relay = lock(&device.relay);
        if relay.is_none() {
            static WARNED: Once = Once::new();
            let warn = |error: &_| {
                WARNED
                    .call_once(|| tracing::warn!(%error, "long local copies delay other kernels"));
            };
            *relay = Relay::new(&device, most_bytes).inspect_err(warn).ok();
        }
        let is_free = |relay: &&mut Relay| {
            let has_happened = |&event: &RawEvent| self.cuda.has_happened(event) == Ok(true);
            relay.user == self.stream.raw || relay.events.as_flattened().iter().all(has_happened)
        };
        let Some(relay) = relay.as_mut().filter(is_free) else { return Ok(false) };
        relay.user = self.stream.raw;
        // The copy engine starts after what is in the stream, and the stream goes on after it.
        let order = |this: &Self, [first, then]: [RawStream; 2], event| {
            this.cuda.record_again(event, first).and(this.cuda.wait_in(then, event)).map_err(failed)
        };
        order(self, [relay.user, relay.stream], relay.events[0][0])?;
        let mut batches = shape.batches(Budget { bytes: relay.part_bytes, ..whole }).peekable();
        let parts = std::iter::from_fn(|| {
            let mut room = relay.part_bytes;
            let mut fits = |batch: &Batch<'_>| {
                room.checked_sub(batch.bytes()).map(|left| room = left).is_some()
            };
            let part: Vec<_> = std::iter::from_fn(|| batches.next_if(&mut fits)).collect();
            (!part.is_empty()).then_some(part)
        });
        let outcome = parts.zip((0..PARTS).cycle()).try_for_each(|(part, number)| {
            // SAFETY: The caller vouches for the pieces.
            unsafe { self.relay_part((relay, number), &part, [source, destination], to_host) }
        });
        outcome.and(order(self, [relay.stream, relay.user], relay.events[0][1])).map(|()| true)
    }

    /// # Safety
    ///
    /// As for [`relay`](Self::relay). The batches fit in a part.
    unsafe fn relay_part(
        &mut self,
        (relay, number): (&Relay, usize),
        batches: &[Batch<'_>],
        [source, destination]: [u64; 2],
        to_host: bool,
    ) -> Result<()> {
        let buffer = relay.buffer.address() + number as u64 * relay.part_bytes;
        let [after_kernel, after_engine] = relay.events[number];
        let kernel = |this: &mut Self| {
            let sides = match to_host {
                true => [Side::Placed(source), Side::Packed(buffer)],
                false => [Side::Packed(buffer), Side::Placed(destination)],
            };
            this.cuda.wait_in(relay.user, after_engine).map_err(failed)?;
            // SAFETY: The buffer is never freed, and the caller vouches for the other side.
            unsafe { this.copy_as_one(batches, sides) }?;
            this.cuda.record_again(after_kernel, relay.user).map_err(failed)
        };
        let engine = |this: &Self| {
            let runs: Vec<_> = host_runs(batches.iter().copied(), to_host).collect();
            this.cuda.wait_in(relay.stream, after_kernel)?;
            for runs in runs.chunks(MAX_ENGINE_PIECES) {
                let list = |field: &dyn Fn(&Piece) -> u64| Vec::from_iter(runs.iter().map(field));
                let host = list(&|run| run.source + if to_host { destination } else { source });
                let (packed, lens) = (list(&|run| buffer + run.destination), list(&|run| run.len));
                let [from, to] = if to_host { [&packed, &host] } else { [&host, &packed] };
                // SAFETY: As above. The sequence's stream waits for this one before it ends.
                unsafe { this.cuda.copy_all(relay.stream, [from, to, &lens]) }?;
            }
            this.cuda.record_again(after_engine, relay.stream)
        };
        match to_host {
            true => kernel(self).and_then(|()| engine(self).map_err(failed)),
            false => engine(self).map_err(failed).and_then(|()| kernel(self)),
        }
    }

    /// Copies batches that lie packed one after another on one side, with few launches.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    unsafe fn copy_as_one(&mut self, batches: &[Batch<'_>], sides: [Side; 2]) -> Result<()> {
        if let [batch] = batches {
            // SAFETY: The caller's promise is passed on.
            return unsafe { self.copy(*batch, sides) };
        }
        let mut packed = 0;
        let addressed = |Piece { source, destination, len }| {
            let (source, destination) =
                (sides[0].address(source, packed), sides[1].address(destination, packed));
            packed += len;
            Piece { source, destination, len }
        };
        let pieces: Vec<_> =
            batches.iter().flat_map(|batch| batch.pieces()).map(addressed).collect();
        // SAFETY: These are the caller's pieces.
        pieces.chunks(MAX_INDEX_BYTES / size_of::<Piece>()).try_for_each(|pieces| unsafe {
            self.copy(Batch::Ranges(pieces), [Side::Placed(0); 2])
        })
    }
}
