//! Streams, events and kernels.

use std::ffi::{CStr, c_void};

use super::api::{self, Code, Handle};
use super::current::Current;

/// A live `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawStream(pub(super) Handle);

impl RawStream {
    /// # Safety
    ///
    /// The stream is live whenever the value is used.
    pub unsafe fn new(handle: *mut c_void) -> Self {
        Self(handle as Handle)
    }
}

/// A live `CUevent`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RawEvent(pub(super) Handle);

impl RawEvent {
    /// # Safety
    ///
    /// The event is live whenever the value is used.
    pub unsafe fn new(handle: *mut c_void) -> Self {
        Self(handle as Handle)
    }
}

/// A loaded kernel. Its module is never unloaded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(Handle);

fn is_done(answer: Result<(), Code>) -> Result<bool, Code> {
    match answer {
        Err(Code(api::NOT_READY)) => Ok(false),
        answer => answer.map(|()| true),
    }
}

impl Current {
    /// Compiles `ptx` and loads these kernels now. Left to their first launch, loading would wait
    /// for every stream, and one of them may be waiting for that launch.
    pub fn load<const N: usize>(&self, ptx: &str, names: [&CStr; N]) -> Result<[Kernel; N], Code> {
        let image = [ptx.as_bytes(), &[0]].concat();
        let (mut module, mut kernels) = (0, [Kernel(0); N]);
        // SAFETY: The image and the names end with a zero, and the other pointers are to locals.
        unsafe {
            api::cuModuleLoadData(&mut module, image.as_ptr().cast())?;
            for (kernel, name) in kernels.iter_mut().zip(names) {
                api::cuModuleGetFunction(&mut kernel.0, module, name.as_ptr())?;
            }
        }
        Ok(kernels)
    }

    /// A stream of the top priority that never waits for the default stream.
    pub fn create_urgent_stream(&self) -> Result<RawStream, Code> {
        let mut greatest = 0;
        // SAFETY: The pointers are to locals.
        unsafe { api::cuCtxGetStreamPriorityRange(&mut 0, &mut greatest) }?;
        self.create_stream(greatest)
    }

    /// A stream that never waits for the default stream.
    pub fn create_stream(&self, priority: i32) -> Result<RawStream, Code> {
        let mut stream = 0;
        // SAFETY: The pointer is to a local.
        unsafe { api::cuStreamCreateWithPriority(&mut stream, api::NON_BLOCKING, priority) }?;
        Ok(RawStream(stream))
    }

    pub fn is_idle(&self, stream: RawStream) -> Result<bool, Code> {
        // SAFETY: The stream is live.
        is_done(unsafe { api::cuStreamQuery(stream.0) })
    }

    pub fn synchronize(&self, stream: RawStream) -> Result<(), Code> {
        // SAFETY: The stream is live.
        unsafe { api::cuStreamSynchronize(stream.0) }
    }

    pub fn is_capturing(&self, stream: RawStream) -> Result<bool, Code> {
        let mut status = 0;
        // SAFETY: The stream is live, and the pointer is to a local.
        unsafe { api::cuStreamIsCapturing(stream.0, &mut status) }?;
        Ok(status != 0)
    }

    /// A new event that follows the work that is in `stream` now.
    pub fn record(&self, stream: RawStream) -> Result<RawEvent, Code> {
        let mut event = 0;
        // SAFETY: The stream is live, and nobody else knows the event yet.
        unsafe {
            api::cuEventCreate(&mut event, api::NO_TIMING)?;
            api::cuEventRecord(event, stream.0).inspect_err(|_| self.destroy(RawEvent(event)))?;
        }
        Ok(RawEvent(event))
    }

    /// Makes the event follow the work that is in `stream` now.
    pub fn record_again(&self, event: RawEvent, stream: RawStream) -> Result<(), Code> {
        // SAFETY: Both are live.
        unsafe { api::cuEventRecord(event.0, stream.0) }
    }

    /// Makes later work in `stream` wait for what the event follows now.
    pub fn wait_in(&self, stream: RawStream, event: RawEvent) -> Result<(), Code> {
        // SAFETY: Both are live.
        unsafe { api::cuStreamWaitEvent(stream.0, event.0, 0) }
    }

    pub fn has_happened(&self, event: RawEvent) -> Result<bool, Code> {
        // SAFETY: The event is live.
        is_done(unsafe { api::cuEventQuery(event.0) })
    }

    /// Does not wait for the event.
    ///
    /// # Safety
    ///
    /// The event is not used again.
    pub unsafe fn destroy(&self, event: RawEvent) {
        // SAFETY: The caller gives the event up. A failure only leaks it.
        let _ = unsafe { api::cuEventDestroy_v2(event.0) };
    }

    /// # Safety
    ///
    /// `argument` is laid out as the kernel's one parameter, and whatever the kernel then reads or
    /// writes stays valid until it has finished.
    pub unsafe fn launch<T>(
        &self,
        stream: RawStream,
        kernel: Kernel,
        (blocks, threads): (u32, u32),
        argument: &T,
    ) -> Result<(), Code> {
        // SAFETY: The caller's promise is passed on.
        unsafe { self.launch_early_if(false, stream, kernel, ([blocks, 1], threads), argument) }
    }

    /// With `is_early`, the kernel starts as soon as the one before it in the stream admits it.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch). An early kernel waits for that one before it ends.
    pub unsafe fn launch_early_if<T>(
        &self,
        is_early: bool,
        stream: RawStream,
        kernel: Kernel,
        ([columns, rows], threads): ([u32; 2], u32),
        argument: &T,
    ) -> Result<(), Code> {
        let early =
            api::LaunchAttribute { id: api::MAY_START_EARLY, value: [1, 0, 0, 0, 0, 0, 0, 0] };
        let config = api::LaunchConfig {
            blocks: [columns, rows, 1],
            threads: [threads, 1, 1],
            shared_bytes: 0,
            stream: stream.0,
            attributes: &early,
            attribute_count: is_early.into(),
        };
        let arguments = [std::ptr::from_ref(argument).cast()];
        // SAFETY: The caller vouches for the argument, which the driver copies before it returns.
        unsafe { api::cuLaunchKernelEx(&config, kernel.0, arguments.as_ptr(), std::ptr::null()) }
    }

    /// Runs `work` in the stream's order on a thread of the driver. It is leaked if the stream fails.
    ///
    /// # Safety
    ///
    /// The stream is not being captured, and `work` neither calls the driver nor panics.
    pub unsafe fn call_back<F: FnOnce() + Send + 'static>(
        &self,
        stream: RawStream,
        work: F,
    ) -> Result<(), Code> {
        unsafe extern "C" fn run<F: FnOnce()>(work: *mut c_void) {
            // SAFETY: This is the box below, and outside a graph the driver calls at most once.
            unsafe { Box::from_raw(work.cast::<F>())() }
        }
        // SAFETY: The stream is live, and `run::<F>` matches the box.
        unsafe { api::cuLaunchHostFunc(stream.0, run::<F>, Box::into_raw(Box::new(work)).cast()) }
    }
}
