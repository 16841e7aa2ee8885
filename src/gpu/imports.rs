//! What a peer's worker must know of the exports that involve a GPU. The control thread writes it.

use std::sync::OnceLock;

use super::vmm::ExportedMappings;
use crate::memory::MAX_GPUS;
use crate::memory::id::Id;
use crate::memory::window::{Window, Windows};
use crate::sync::words::Words;

#[derive(Debug)]
pub(crate) struct GpuImports {
    /// Of our regions in memory from `cuMemMap`.
    pub mappings: ExportedMappings,
    /// By index of the peer's regions: the number of the last export that was imported.
    pub numbers: Words,
    /// Its regions as each GPU reaches them, where the first import is for the CPU or another GPU.
    by_gpu: [OnceLock<Windows>; MAX_GPUS],
}

impl GpuImports {
    /// For so many regions of ours and of the peer's.
    pub fn new(ours: usize, theirs: usize) -> Self {
        let (mappings, numbers) = (ExportedMappings::new(ours), Words::new(theirs));
        Self { mappings, numbers, by_gpu: Default::default() }
    }

    /// [`Window::REFUSED`] says that this GPU cannot reach it.
    pub fn get(&self, gpu: u32, region: Id) -> Option<Window> {
        self.by_gpu[gpu as usize].get()?.get(region)
    }

    pub fn open(&self, gpu: u32, region: Id, window: Window) {
        let windows = self.by_gpu[gpu as usize].get_or_init(|| Windows::new(self.numbers.len()));
        windows.open(region, window);
    }

    pub fn close(&self, region: Id) {
        self.by_gpu.iter().filter_map(OnceLock::get).for_each(|windows| _ = windows.close(region));
    }
}
