//! The driver's entry points and constants.
//!
//! cudarc finds and loads the library. Its own wrappers panic on a missing symbol and return a
//! Rust enum, which a newer driver's error codes do not fit. So the entry points are called through
//! plain integers here, and their names and constants are checked against cudarc's at compile time.

#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use crate::sys::os::fork;

/// One of the driver's opaque pointers.
pub(super) type Handle = usize;

/// A `CUresult` other than success, or a reason why the driver was not called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Code(pub(super) u32);

impl Code {
    pub(super) const NOT_BUILT: Self = Self(u32::MAX);
    pub(super) const NO_DRIVER: Self = Self(u32::MAX - 1);
    pub(super) const OLD_DRIVER: Self = Self(u32::MAX - 2);
    pub(crate) const FORKED: Self = Self(u32::MAX - 3);

    pub(super) fn check(result: u32) -> Result<(), Self> {
        if result == 0 { Ok(()) } else { Err(Self(result)) }
    }
}

/// A `CUipcMemHandle`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct IpcHandle([u64; 8]);

/// `CUlaunchConfig`.
#[repr(C)]
pub(super) struct LaunchConfig {
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// `CUlaunchAttribute`.
#[repr(C)]
pub(super) struct LaunchAttribute {
    pub id: u32,
    pub value: [u64; 8],
}

#[cfg(feature = "cuda")]
const _: () = {
    use cudarc::driver::sys::{CUlaunchAttribute, CUlaunchConfig};
    assert!(size_of::<LaunchConfig>() == size_of::<CUlaunchConfig>());
    assert!(size_of::<LaunchAttribute>() == size_of::<CUlaunchAttribute>());
};

/// The fork generation in which [`init`] succeeded.
static OWNER: OnceLock<u32> = OnceLock::new();

/// Whether this process was forked from one in which [`init`] had succeeded.
#[inline]
pub(crate) fn is_forked() -> bool {
    OWNER.get().is_some_and(|&owner| owner != fork::generation())
}

/// Loads and initialises the driver.
pub(super) fn init() -> Result<(), Code> {
    if is_forked() {
        return Err(Code::FORKED);
    }
    if OWNER.get().is_none() {
        let mut version = 0;
        // SAFETY: The pointer is to a local.
        unsafe { cuDriverGetVersion(&mut version) }?;
        if version < 12_000 {
            return Err(Code::OLD_DRIVER);
        }
        // SAFETY: Any thread may call it, any number of times.
        unsafe { cuInit(0) }?;
        fork::watch();
        OWNER.get_or_init(fork::generation);
    }
    Ok(())
}

/// Whether anything in this process has loaded the driver. It opens no file.
pub(super) fn is_loaded() -> bool {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: The loader passes a valid entry, whose name is null or a C string.
        let path = unsafe { (*info).dlpi_name.as_ref().map(|name| CStr::from_ptr(name)) };
        let file = path.and_then(|path| path.to_bytes().rsplit(|&byte| byte == b'/').next());
        file.is_some_and(|file| file.starts_with(b"libcuda.so")).into()
    }
    // SAFETY: `visit` reads only what the loader hands it.
    OWNER.get().is_some()
        || unsafe { libc::dl_iterate_phdr(Some(visit), std::ptr::null_mut()) != 0 }
}

#[cfg(feature = "cuda")]
fn symbol<F: Copy>(name: &str) -> Result<F, Code> {
    use cudarc::driver::sys::{culib, is_culib_present};
    static PRESENT: OnceLock<bool> = OnceLock::new();
    // SAFETY: Loading the driver runs only its own initialisers.
    if !*PRESENT.get_or_init(|| unsafe { is_culib_present() }) {
        return Err(Code::NO_DRIVER);
    }
    // SAFETY: The library is there and stays loaded. `F` is the signature that cuda.h gives.
    unsafe { culib().get::<F>(name.as_bytes()) }.map(|entry| *entry).map_err(|_| Code::OLD_DRIVER)
}

#[cfg(not(feature = "cuda"))]
fn symbol<F: Copy>(_name: &str) -> Result<F, Code> {
    Err(Code::NOT_BUILT)
}

macro_rules! entry_points {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        /// # Safety
        ///
        /// As cuda.h says.
        pub(super) unsafe fn $name($($argument: $type),*) -> Result<(), super::Code> {
            use super::{Code, api};
            #[cfg(feature = "cuda")]
            let _ = cudarc::driver::sys::$name;
            type Entry = unsafe extern "C" fn($($type),*) -> u32;
            static ENTRY: std::sync::OnceLock<Result<Entry, Code>> = std::sync::OnceLock::new();
            let entry = api::resolve(&ENTRY, concat!(stringify!($name), "\0"))?;
            // SAFETY: The caller keeps to the entry point's contract.
            Code::check(unsafe { entry($($argument),*) })
        }
    )*};
}
pub(super) use entry_points;

#[inline]
pub(super) fn resolve<F: Copy>(entry: &OnceLock<Result<F, Code>>, name: &str) -> Result<F, Code> {
    if is_forked() { Err(Code::FORKED) } else { *entry.get_or_init(|| symbol(name)) }
}

entry_points! {
    cuInit(flags: u32);
    cuDriverGetVersion(version: *mut c_int);
    cuGetErrorString(code: u32, text: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut u8, len: c_int, device: c_int);
    cuDeviceGetPCIBusId(address: *mut u8, len: c_int, device: c_int);
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: c_int);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: u32, device: c_int);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: *mut Handle);
    cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    cuThreadExchangeStreamCaptureMode(mode: *mut u32);
    cuStreamCreateWithPriority(stream: *mut Handle, flags: u32, priority: c_int);
    cuStreamQuery(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamIsCapturing(stream: Handle, status: *mut u32);
    cuEventCreate(event: *mut Handle, flags: u32);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32);
    cuEventDestroy_v2(event: Handle);
    cuModuleLoadData(module: *mut Handle, image: *const c_char);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuLaunchKernelEx(
        config: *const LaunchConfig, function: Handle,
        arguments: *const *const c_void, extra: *const c_void
    );
    cuLaunchHostFunc(stream: Handle, call: unsafe extern "C" fn(*mut c_void), data: *mut c_void);
    cuMemAlloc_v2(address: *mut u64, len: usize);
    cuMemFree_v2(address: u64);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemHostAlloc(address: *mut u64, len: usize, flags: u32);
    cuMemHostRegister_v2(address: u64, len: usize, flags: u32);
    cuMemHostUnregister(address: u64);
    cuMemHostGetDevicePointer_v2(mapped: *mut u64, address: u64, flags: u32);
    cuMemsetD8Async(address: u64, value: u8, len: usize, stream: Handle);
    cuMemcpyAsync(destination: u64, source: u64, len: usize, stream: Handle);
    cuMemGetAddressRange_v2(base: *mut u64, len: *mut usize, address: u64);
    cuMemGetHandleForAddressRange(fd: *mut c_int, address: u64, len: usize, kind: u32, flags: u64);
    cuPointerGetAttributes(count: u32, which: *const u32, values: *const *mut u64, address: u64);
    cuPointerSetAttribute(value: *const u32, attribute: u32, address: u64);
    cuIpcGetMemHandle(handle: *mut IpcHandle, address: u64);
    cuIpcOpenMemHandle_v2(address: *mut u64, handle: IpcHandle, flags: u32);
    cuIpcCloseMemHandle(address: u64);
    cuFlushGPUDirectRDMAWrites(target: u32, scope: u32);
}

/// `cuMemcpyBatchAsync` as CUDA 12.8 has it, which later drivers keep: the destinations, sources,
/// lengths and their count, the attributes, the first copy of each and their count, where to say
/// which copy failed, and the stream. The attributes are the order of access, two hints of two words, and flags.
pub(super) type CopyBatch = unsafe extern "C" fn(
    *const u64,
    *const u64,
    *const u64,
    usize,
    *const [u32; 6],
    *const usize,
    usize,
    *mut usize,
    Handle,
) -> u32;

/// It is newer than the version of cudarc's bindings, and than some drivers that we run on.
pub(super) fn copy_batch() -> Option<CopyBatch> {
    static ENTRY: OnceLock<Result<CopyBatch, Code>> = OnceLock::new();
    resolve(&ENTRY, "cuMemcpyBatchAsync\0").ok()
}

macro_rules! constants {
    ($($name:ident = $value:literal, $($theirs:ident)::+;)*) => {$(
        pub(super) const $name: u32 = $value;
        #[cfg(feature = "cuda")]
        const _: () = assert!($name as u64 == cudarc::driver::sys::$($theirs)::+ as u64);
    )*};
}

/// cudarc has this one as a flag, not in an enum.
pub(super) const POSIX_FD: u32 = 1;

constants! {
    INVALID_VALUE = 1, CUresult::CUDA_ERROR_INVALID_VALUE;
    OUT_OF_MEMORY = 2, CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    NOT_INITIALIZED = 3, CUresult::CUDA_ERROR_NOT_INITIALIZED;
    STUB_LIBRARY = 34, CUresult::CUDA_ERROR_STUB_LIBRARY;
    NO_DEVICE = 100, CUresult::CUDA_ERROR_NO_DEVICE;
    INVALID_DEVICE = 101, CUresult::CUDA_ERROR_INVALID_DEVICE;
    NOT_READY = 600, CUresult::CUDA_ERROR_NOT_READY;
    NOT_SUPPORTED = 801, CUresult::CUDA_ERROR_NOT_SUPPORTED;

    MULTIPROCESSORS = 16, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    CAPABILITY_MAJOR = 75, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    GPU_DIRECT = 116, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED;
    FLUSH_OPTIONS = 117,
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS;
    WRITE_ORDERING = 118, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING;
    DMA_BUF = 124, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;

    ORDERED_FOR_OWNER = 100,
        CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
    ORDERED_FOR_ALL = 200,
        CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES;
    FLUSH_FROM_HOST = 1,
        CUflushGPUDirectRDMAWritesOptions::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
    FLUSH_CURRENT_CONTEXT = 0,
        CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
    FLUSH_TO_ALL = 200,
        CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES;

    MEMORY_TYPE = 2, CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    SYNC_MEMOPS = 6, CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
    BUFFER_ID = 7, CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID;
    IS_MANAGED = 8, CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED;
    ORDINAL = 9, CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
    HAS_IPC = 10, CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
    RANGE_START = 11, CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR;
    RANGE_SIZE = 12, CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE;
    MEMORY_POOL = 17, CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE;
    HOST_MEMORY = 1, CUmemorytype::CU_MEMORYTYPE_HOST;
    DEVICE_MEMORY = 2, CUmemorytype::CU_MEMORYTYPE_DEVICE;

    CAPTURE_RELAXED = 2, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    MAY_START_EARLY = 6,
        CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    NON_BLOCKING = 1, CUstream_flags::CU_STREAM_NON_BLOCKING;
    NO_TIMING = 2, CUevent_flags::CU_EVENT_DISABLE_TIMING;
    ALLOC_PORTABLE = 1, CU_MEMHOSTALLOC_PORTABLE;
    ALLOC_MAPPED = 2, CU_MEMHOSTALLOC_DEVICEMAP;
    REGISTER_PORTABLE = 1, CU_MEMHOSTREGISTER_PORTABLE;
    REGISTER_MAPPED = 2, CU_MEMHOSTREGISTER_DEVICEMAP;
    REGISTER_READ_ONLY = 8, CU_MEMHOSTREGISTER_READ_ONLY;
    LAZY_PEER_ACCESS = 1, CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
    ON_DEVICE = 1, CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    READ = 1, CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ;
    DMA_BUF_FD = 1, CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
}
