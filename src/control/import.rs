//! Mapping a region that a peer on this host exports. It runs on threads that may block.

#![allow(unsafe_code)]

use std::any::Any;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;

use super::handle::ControlHandle;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::{Device, IpcExport, PinnedHost, VmmExport, VmmImport};
use crate::memory::recall::PeerRecalls;
use crate::memory::segments::{MAX_SEGMENTS, Segments, View};
use crate::memory::window::Window;
use crate::memory::{Place, Rights};
use crate::sync::lock;
use crate::sys::cuda::Uuid;
use crate::sys::os::memory::Mapping;

type Kept = Arc<dyn Any + Send + Sync>;

/// An exporter's table of recalls, which is pinned once a GPU reads from that exporter.
pub(super) struct Exporter {
    pub recalls: Arc<PeerRecalls>,
    pub pinned: Mutex<Option<PinnedHost>>,
}

/// A peer's region in this process. Dropping it may block.
pub(super) struct Import {
    source: Source,
    exporter: Arc<Exporter>,
    /// Dropped once a GPU's mapping has really gone, which may be later than this is.
    afterwards: Kept,
    /// What keeps the windows valid.
    opened: Mutex<Vec<Box<dyn Any + Send>>>,
}

enum Source {
    Host(Arc<Mapping>, Mutex<Option<PinnedHost>>),
    /// Each GPU opens the handles for itself.
    Ipc(Vec<IpcExport>),
    Vmm(VmmImport, Vec<(u64, u64)>),
}

fn malformed() -> Error {
    Error::new(ErrorKind::BadDescriptor, "map a region", "its segments are not valid")
}

fn decode<T: DeserializeOwned>(attached: &[u8]) -> Result<T> {
    postcard::from_bytes(attached).map_err(|_| malformed())
}

/// A GPU that the engine already uses, if it has one: another would cost a CUDA context. It need
/// not see the exporter's, as CUDA gives peer access to GPUs that `CUDA_VISIBLE_DEVICES` hides.
fn nearest_gpu(control: &ControlHandle, uuid: Uuid) -> Result<Arc<Device>> {
    let mut devices = control.gpus().into_iter().map(Device::open).collect::<Result<Vec<_>>>()?;
    devices.sort_by_key(|device| device.uuid() != uuid);
    devices.into_iter().next().map_or_else(|| Device::by_uuid(uuid), Ok)
}

impl Import {
    fn new(source: Source, (exporter, afterwards): (Arc<Exporter>, Kept)) -> Self {
        Self { source, exporter, afterwards, opened: Mutex::default() }
    }

    pub fn of_memfd(fd: OwnedFd, len: u64, with: (Arc<Exporter>, Kept)) -> Result<(Self, Window)> {
        let mapping = Mapping::peer(fd, len as usize)?;
        mapping.populate()?;
        let window = host_window(&mapping);
        Ok((Self::new(Source::Host(Arc::new(mapping), Mutex::default()), with), window))
    }

    pub fn by_ipc(
        control: &ControlHandle,
        attached: &[u8],
        with: (Arc<Exporter>, Kept),
    ) -> Result<(Self, Window)> {
        // Counted first, so that no more are made than a region has.
        let (count, _) = postcard::take_from_bytes::<usize>(attached).map_err(|_| malformed())?;
        (1..=MAX_SEGMENTS).contains(&count).then_some(()).ok_or_else(malformed)?;
        let exports: Vec<IpcExport> = decode(attached)?;
        let device = nearest_gpu(control, exports[0].uuid)?;
        let import = Self::new(Source::Ipc(exports), with);
        import.window_on(control, &device).map(|window| (import, window))
    }

    /// `next_fd` gives the descriptor of each mapping in turn, and is told how many there are.
    pub fn by_vmm(
        control: &ControlHandle,
        attached: &[u8],
        mut next_fd: impl FnMut(usize) -> Result<OwnedFd>,
        with: (Arc<Exporter>, Kept),
    ) -> Result<(Self, Window)> {
        let export: VmmExport = decode(attached)?;
        let (device, count) = (nearest_gpu(control, export.uuid)?, export.mapping_lens.len());
        let (mapped, ranges) = device.import_vmm(&export, || next_fd(count), with.1.clone())?;
        let import = Self::new(Source::Vmm(mapped, ranges), with);
        import.window_on(control, &device).map(|window| (import, window))
    }

    /// Lets a GPU read it. The window is valid while this lives.
    pub fn window_on(&self, control: &ControlHandle, device: &Device) -> Result<Window> {
        if let pinned @ None = &mut *lock(&self.exporter.pinned) {
            *pinned = Some(device.pin_recalls(&self.exporter.recalls)?);
        }
        control.use_gpu(device)?;
        let ranges = match &self.source {
            Source::Host(mapping, pinned) => {
                if let pinned @ None = &mut *lock(pinned) {
                    // SAFETY: A mapping has whole pages.
                    *pinned = Some(unsafe { device.pin(mapping.range(), false, mapping.clone()) }?);
                }
                return Ok(host_window(mapping));
            }
            Source::Ipc(exports) => {
                let (imports, ranges) = device.import_all(exports, self.afterwards.clone())?;
                lock(&self.opened).push(Box::new(imports));
                ranges
            }
            Source::Vmm(mapped, ranges) => mapped.show_to(device).map(|()| ranges.clone())?,
        };
        let segments = Arc::new(Segments::new(&ranges).ok_or_else(malformed)?);
        lock(&self.opened).push(Box::new(segments.clone()));
        let start = match (&ranges[..], Place::Gpu(device.ordinal())) {
            (&[(address, _)], place) => View::at(address, place),
            (_, place) => View::of(&segments, place),
        };
        // SAFETY: The table goes with the mappings.
        Ok(unsafe { Window::new(start, segments.bytes(), Rights::READ) })
    }
}

fn host_window(mapping: &Mapping) -> Window {
    let (address, len) = mapping.range();
    Window { start: View::at(address, Place::Host), len: len as u64, rights: Rights::READ }
}
