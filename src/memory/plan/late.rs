//! Plans whose page numbers come only after their submission.

use std::sync::Arc;

use super::{Cursor, List, Pages, Pairs, Plan, Reach, Shape, invalid, too_far};
use crate::error::Result;
use crate::memory::batch::{Batch, Grid};
use crate::sys::verbs::mlx5::wqe::RdmaWqe;

/// All of such a plan but its page numbers.
pub(crate) struct Frame {
    pages: Pages,
    pub max_count: u32,
    /// The last page of the source and of the destination that lies inside it, in every layer.
    pub highest: [u32; 2],
    /// It reaches as far as those pages, and lists none.
    pub widest: Plan,
}

impl Frame {
    /// For a source and a destination of these lengths.
    pub fn new(pages: Pages, max_count: u32, lens: [u64; 2]) -> Result<Self> {
        if max_count == 0 || pages.layers == 0 || pages.grid.len == 0 {
            return Err(invalid("it has room for no page, or its pages have no layer or length"));
        }
        let first = pages.reach(1, [0, 0]).ok_or_else(too_far)?;
        let last = |name, len: u64, reach: u64, stride: u64| -> Result<u32> {
            let spare = len.checked_sub(reach).ok_or_else(|| {
                invalid(format!("its {name} has {len} bytes, and page 0 reaches {reach}"))
            })?;
            Ok(spare.checked_div(stride).and_then(|last| last.try_into().ok()).unwrap_or(u32::MAX))
        };
        let highest = [
            last("source", lens[0], first.source, pages.grid.source_stride)?,
            last("destination", lens[1], first.destination, pages.grid.destination_stride)?,
        ];
        let reach = pages.reach(max_count as usize, highest);
        let reach = reach.filter(Reach::is_sane).ok_or_else(too_far)?;
        let list = List::Pages(pages, Pairs::Late(&[], &[]), highest);
        let widest = Plan(Arc::new(Shape { list, runs: 0, reach, shortest_bytes: pages.grid.len }));
        Ok(Self { pages, max_count, highest, widest })
    }

    pub fn grid(&self) -> Grid {
        self.pages.grid
    }

    /// How many there are, and how far apart on each side.
    pub fn layers(&self) -> (u64, [u64; 2]) {
        (self.pages.layers.into(), self.pages.layer_strides)
    }

    /// The plan of these pairs, none of which is above `highest`. It allocates nothing. There is a
    /// WQE for each pair in each layer, layer by layer, or none at all.
    pub fn fill(&self, pairs: &'static [[u32; 2]], wqes: &'static [RdmaWqe]) -> Shape {
        let (runs, shortest_bytes) = (pairs.len() as u64, self.pages.grid.len);
        let bytes = runs * u64::from(self.pages.layers) * shortest_bytes;
        let list = List::Pages(self.pages, Pairs::Late(pairs, wqes), self.highest);
        Shape { list, runs, reach: Reach { bytes, ..self.widest.0.reach }, shortest_bytes }
    }
}

/// The WQEs of the batch that was cut at `start`, if the plan has any and the batch is of whole pages.
#[inline]
pub(crate) fn wqes(shape: &Shape, start: Cursor, batch: Batch<'_>) -> &'static [RdmaWqe] {
    match (&shape.list, batch) {
        (List::Pages(pages, Pairs::Late(pairs, wqes), _), Batch::Pages(grid, cut))
            if grid.len == pages.grid.len =>
        {
            let first = start.layer as usize * pairs.len() + start.listed as usize;
            wqes.get(first..first + cut.len()).unwrap_or_default()
        }
        _ => &[],
    }
}
