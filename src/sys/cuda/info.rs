//! What the driver says about each GPU. Nothing here creates a context.

use std::ffi::{CStr, c_int};

use serde::Serialize;

use super::api::{self, Code};
use crate::error::Result;

/// Names a GPU in every process, whatever its ordinal there.
pub(crate) type Uuid = [u8; 16];

/// A GPU that this process can use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its CUDA ordinal in this process, which `CUDA_VISIBLE_DEVICES` affects.
    pub ordinal: u32,
    /// The product's name.
    pub name: String,
    /// Its PCI address as sysfs spells it: `0000:3b:00.0`.
    pub pci_address: String,
    /// Its UUID as `nvidia-smi` spells it: `GPU-` and 32 hexadecimal digits in five groups.
    pub uuid: String,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// Whether its memory can be exported to a NIC as a dma-buf.
    pub dma_buf: bool,
    /// Whether it supports GPUDirect RDMA.
    pub gpudirect: bool,
    /// Who sees a NIC's writes to it with no flush.
    pub(crate) write_ordering: WriteOrdering,
}

/// Who sees a NIC's completed writes to a GPU with no flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WriteOrdering {
    /// Nobody, so the engine flushes before it reports an arrival.
    None,
    /// The GPU that owns the memory, so the engine flushes if the process has others.
    Owner,
    /// Every GPU.
    AllDevices,
}

/// Every GPU, by ordinal. This initialises the driver.
pub(crate) fn devices() -> Result<Vec<GpuInfo>> {
    let list = || (0..count()?).map(describe).collect::<Result<_, Code>>();
    list().map_err(|code| code.error("list the GPUs"))
}

/// The ordinal of the GPU with this UUID, if this process sees it.
pub(crate) fn ordinal_of(wanted: Uuid) -> Result<Option<u32>, Code> {
    for ordinal in 0..count()? {
        if uuid(device(ordinal)?)? == wanted {
            return Ok(Some(ordinal));
        }
    }
    Ok(None)
}

pub(crate) fn describe(ordinal: u32) -> Result<GpuInfo, Code> {
    let device = device(ordinal)?;
    let (mut name, mut pci_address, mut memory_bytes) = ([0; 256], [0; 32], 0);
    // SAFETY: Each pointer is to a local that is longer than the length given.
    unsafe {
        api::cuDeviceGetName(name.as_mut_ptr(), 255, device)?;
        api::cuDeviceGetPCIBusId(pci_address.as_mut_ptr(), 31, device)?;
        api::cuDeviceTotalMem_v2(&mut memory_bytes, device)?;
    }
    let text = |bytes| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy();
    Ok(GpuInfo {
        ordinal,
        name: text(&name).into_owned(),
        pci_address: text(&pci_address).to_ascii_lowercase(),
        uuid: spell(uuid(device)?),
        memory_bytes: memory_bytes as u64,
        dma_buf: attribute(device, api::DMA_BUF)? != 0,
        gpudirect: attribute(device, api::GPU_DIRECT)? != 0,
        write_ordering: match attribute(device, api::WRITE_ORDERING)? {
            api::ORDERED_FOR_ALL.. => WriteOrdering::AllDevices,
            api::ORDERED_FOR_OWNER.. => WriteOrdering::Owner,
            _ => WriteOrdering::None,
        },
    })
}

pub(super) fn count() -> Result<u32, Code> {
    api::init()?;
    let mut count = 0;
    // SAFETY: The pointer is to a local.
    unsafe { api::cuDeviceGetCount(&mut count) }?;
    Ok(count as u32)
}

pub(super) fn device(ordinal: u32) -> Result<c_int, Code> {
    api::init()?;
    let mut device = 0;
    // SAFETY: The pointer is to a local.
    unsafe { api::cuDeviceGet(&mut device, ordinal.try_into().unwrap_or(c_int::MAX)) }?;
    Ok(device)
}

pub(super) fn attribute(device: c_int, attribute: u32) -> Result<u32, Code> {
    let mut value = 0;
    // SAFETY: The pointer is to a local.
    unsafe { api::cuDeviceGetAttribute(&mut value, attribute, device) }?;
    Ok(value as u32)
}

pub(super) fn uuid(device: c_int) -> Result<Uuid, Code> {
    let mut uuid = Uuid::default();
    // SAFETY: The pointer is to a local of the size of `CUuuid`.
    unsafe { api::cuDeviceGetUuid_v2(&mut uuid, device) }?;
    Ok(uuid)
}

fn spell(uuid: Uuid) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_uuid_is_spelled_as_nvidia_smi_does() {
        let uuid = std::array::from_fn(|index| index as u8 * 0x11);
        assert_eq!(super::spell(uuid), "GPU-00112233-4455-6677-8899-aabbccddeeff");
    }
}
