//! Takes the memory that a worker stages through, when it first asks. It runs on a job's thread.

use std::sync::Arc;

use super::handle::ControlHandle;
use super::registry::Exportable;
use crate::config::Transport;
use crate::error::Result;
use crate::gpu::Device;
use crate::gpu::stager::Staging;

pub(super) fn stage(control: &Arc<ControlHandle>, worker: usize, gpu: u32) {
    if control.workers.settings.gpu.staging_bytes == 0 {
        return;
    }
    let control = control.clone();
    control.mappers.clone().add(move || {
        let staging = allocate(&control, gpu).inspect_err(|error| {
            tracing::warn!(
                %error,
                "long transfers of GPU memory go 256 KiB at a time for now, which is many times \
                 slower beside other kernels; leave four times gpu.staging_bytes free"
            );
        });
        control.workers.add_staging(worker, gpu, staging.ok().map(Box::new));
    });
}

fn allocate(control: &ControlHandle, gpu: u32) -> Result<Staging> {
    let (device, settings) = (Device::open(gpu)?, &control.workers.settings);
    let (mut staging, memory) = device.staging(settings.gpu.staging_bytes as u64)?;
    if staging.len < settings.gpu.staging_bytes as u64 {
        let bytes = staging.len;
        tracing::warn!(gpu, bytes, "the GPU is nearly full, so staging is smaller and slower");
    }
    if settings.transports.contains(&Transport::Shm) {
        let export = device.export_ipc(staging.device, staging.len).ok();
        let exportables = [
            Some(Exportable::Memfd(Arc::new(memory.memfd), staging.len)),
            export.map(|export| Exportable::Ipc(Arc::new([export]), memory.allocation)),
        ];
        staging.regions = exportables.map(|exportable| control.registry.add(Some(exportable?)));
    }
    Ok(staging)
}
