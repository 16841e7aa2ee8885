//! The paths of reads and writes. Plain data.

use std::fmt;

/// How the bytes of a read or a write travelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// The NIC moved them between host memories, with no copy by a CPU.
    Rdma,
    /// The NIC moved them straight from or to GPU memory.
    GpuDirect,
    /// One CPU copy, from the other process's engine memory, mapped read-only.
    Mapped,
    /// One kernel per batch, from the other process's GPU memory.
    CudaIpc,
    /// One copy within this process.
    Local,
    /// Gathered into ring slots, moved slot by slot, and scattered at the other end.
    Packed,
}

impl Path {
    /// Every path.
    pub const ALL: &[Self] =
        &[Self::Rdma, Self::GpuDirect, Self::Mapped, Self::CudaIpc, Self::Local, Self::Packed];

    /// The name in JSON and in metrics, such as `cuda-ipc`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rdma => "rdma",
            Self::GpuDirect => "gpudirect",
            Self::Mapped => "mapped",
            Self::CudaIpc => "cuda-ipc",
            Self::Local => "local",
            Self::Packed => "packed",
        }
    }

    pub(crate) fn bit(self) -> u8 {
        1 << self as u8
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
