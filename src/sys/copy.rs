//! The CPU's own instructions for bulk copies and arithmetic. Any thread may use them.

/// The unit in which caches move memory.
pub(crate) const LINE_BYTES: usize = 64;

/// Starts to load the line at `address`, which need not be mapped.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: A prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: A prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Starts to take the line at `address` from other cores, for a store that will follow.
#[inline(always)]
pub(crate) fn prefetch_to_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: A prefetch never faults, and a CPU without this one skips it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: A prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Copies bytes that other threads, processes or devices may be reading and writing meanwhile.
///
/// Every access of the CPU to a region's memory is made here, or in assembly beside this. Safe code
/// can race for that memory, and with plain loads and stores a race is undefined. The compiler may
/// assume of assembly only what its instructions do, and these act as relaxed atomic loads and
/// stores of single bytes: each byte copied is one that the source held at some time.
///
/// # Safety
///
/// `len` bytes are readable at `from` and writable at `to`, and no Rust reference to either is in
/// use on another thread.
#[inline(always)]
pub(crate) unsafe fn copy_shared(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: The caller vouches for the bytes, and the call follows the C convention.
    unsafe {
        std::arch::asm!(
            "call {memmove}",
            memmove = in(reg) libc::memmove as *const (),
            in("rdi") to,
            in("rsi") from,
            in("rdx") len,
            clobber_abi("C"),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: The caller vouches for the bytes, and the call follows the C convention.
    unsafe {
        std::arch::asm!(
            "blr {memmove}",
            memmove = in(reg) libc::memmove as *const (),
            in("x0") to,
            in("x1") from,
            in("x2") len,
            clobber_abi("C"),
        );
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    for at in 0..len {
        use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
        // SAFETY: The caller vouches for the bytes. Relaxed: a copy orders nothing.
        unsafe {
            let byte = AtomicU8::from_ptr(from.add(at).cast_mut()).load(Relaxed);
            AtomicU8::from_ptr(to.add(at)).store(byte, Relaxed);
        }
    }
}

/// As [`copy_shared`], for 8 bytes at any alignment and with no call.
///
/// # Safety
///
/// As for [`copy_shared`].
#[inline(always)]
pub(crate) unsafe fn copy_shared_word(from: *const u8, to: *mut u8) {
    // SAFETY: The caller vouches for the bytes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "mov {word}, [{from}]",
            "mov [{to}], {word}",
            from = in(reg) from,
            to = in(reg) to,
            word = out(reg) _,
            options(nostack, preserves_flags),
        );
        #[cfg(not(target_arch = "x86_64"))]
        copy_shared(from, to, 8);
    }
}

/// The bytes of one AVX register.
pub(crate) const VECTOR_BYTES: usize = 32;

/// As [`copy_shared`], through a register, for a loop that works on a private copy.
///
/// # Safety
///
/// As for [`copy_shared`], for [`VECTOR_BYTES`]. Nothing else reaches `to`.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
#[inline]
pub(crate) unsafe fn load_shared_avx(from: *const u8, to: *mut u8) {
    let vector: std::arch::x86_64::__m256i;
    // SAFETY: The caller vouches for the bytes.
    unsafe {
        std::arch::asm!(
            "vmovdqu {vector}, [{from}]",
            from = in(reg) from,
            vector = out(ymm_reg) vector,
            options(nostack, readonly, preserves_flags),
        );
        std::arch::x86_64::_mm256_storeu_si256(to.cast(), vector);
    }
}

/// The reverse of [`load_shared_avx`].
///
/// # Safety
///
/// As for [`copy_shared`], for [`VECTOR_BYTES`]. Nothing else writes `from`.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
#[inline]
pub(crate) unsafe fn store_shared_avx(from: *const u8, to: *mut u8) {
    // SAFETY: The caller vouches for the bytes.
    unsafe {
        std::arch::asm!(
            "vmovdqu [{to}], {vector}",
            to = in(reg) to,
            vector = in(ymm_reg) std::arch::x86_64::_mm256_loadu_si256(from.cast()),
            options(nostack, preserves_flags),
        );
    }
}

/// As [`copy_shared`]. With `may_store`, it loads a few bytes at a time, and stores those only if
/// that holds afterwards.
///
/// # Safety
///
/// As for [`copy_shared`].
#[inline(always)]
pub(crate) unsafe fn copy_if(
    from: *const u8,
    to: *mut u8,
    len: usize,
    may_store: Option<impl Fn() -> bool>,
) {
    const STEP_BYTES: usize = 1024;

    // SAFETY: The caller vouches for both ranges, and no step leaves them or the buffer.
    unsafe {
        let Some(may_store) = may_store else { return copy_shared(from, to, len) };
        #[cfg(target_arch = "x86_64")]
        if len >= 2 * LINE_BYTES && is_x86_feature_detected!("avx") {
            return copy_if_avx(from, to, len, may_store);
        }
        let mut loaded = std::mem::MaybeUninit::<[u8; STEP_BYTES]>::uninit();
        for at in (0..len).step_by(STEP_BYTES) {
            let len = STEP_BYTES.min(len - at);
            copy_shared(from.add(at), loaded.as_mut_ptr().cast(), len);
            if may_store() {
                copy_shared(loaded.as_ptr().cast(), to.add(at), len);
            }
        }
    }
}

/// Two lines at a time, in registers. The last step may overlap the one before it.
///
/// # Safety
///
/// As for [`copy_shared`], for two lines or more.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_if_avx(from: *const u8, to: *mut u8, len: usize, may_store: impl Fn() -> bool) {
    let mut loaded = [[0; VECTOR_BYTES]; 2 * LINE_BYTES / VECTOR_BYTES];
    for at in (0..len).step_by(2 * LINE_BYTES).map(|at| at.min(len - 2 * LINE_BYTES)) {
        // SAFETY: The caller vouches for both ranges, and two lines from `at` lie inside them.
        unsafe {
            for (number, vector) in loaded.iter_mut().enumerate() {
                load_shared_avx(from.add(at + number * VECTOR_BYTES), vector.as_mut_ptr());
            }
            if !may_store() {
                return;
            }
            for (number, vector) in loaded.iter().enumerate() {
                store_shared_avx(vector.as_ptr(), to.add(at + number * VECTOR_BYTES));
            }
        }
    }
}

/// Copies `lines` lines for each pair of source and destination, past the caches, so that the
/// destination is not read first. The pairs take turns, and so wait for memory together.
/// `may_store` is that of [`copy_if`].
///
/// # Safety
///
/// The lines are readable at each source, and writable and aligned at each destination. This
/// thread calls [`end_streaming`] before it lets anything else at the destinations.
#[inline(always)]
pub(crate) unsafe fn stream_lines<const N: usize>(
    pairs: [(*const u8, *mut u8); N],
    lines: usize,
    may_store: Option<impl Fn() -> bool + Copy>,
) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: The CPU has the feature, and the caller vouches for the rest.
        return unsafe { stream_lines_avx(pairs, lines, may_store) };
    }
    // Arm cores notice a run of whole lines by themselves.
    for (source, destination) in pairs {
        // SAFETY: The caller vouches for the bounds.
        unsafe { copy_if(source, destination, lines * LINE_BYTES, may_store) };
    }
}

/// # Safety
///
/// As for [`stream_lines`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_lines_avx<const N: usize>(
    pairs: [(*const u8, *mut u8); N],
    lines: usize,
    may_store: Option<impl Fn() -> bool + Copy>,
) {
    use std::arch::x86_64::{__m256i, _mm256_stream_si256};

    for offset in (0..lines).map(|line| line * LINE_BYTES) {
        // SAFETY: The caller vouches for the bounds, the alignment and the fence.
        unsafe {
            // All loads come first: one that follows a store to the same place in another page
            // is taken to depend on it.
            let load = |(source, _): (*const u8, _)| {
                let (low, high): (__m256i, __m256i);
                // See `copy_shared`. The streaming stores are assembly too.
                std::arch::asm!(
                    "vmovdqu {low}, [{from}]",
                    "vmovdqu {high}, [{from} + 32]",
                    from = in(reg) source.add(offset),
                    low = out(ymm_reg) low,
                    high = out(ymm_reg) high,
                    options(nostack, readonly, preserves_flags),
                );
                [low, high]
            };
            let loaded = pairs.map(load);
            if may_store.is_some_and(|may_store| !may_store()) {
                return;
            }
            for ((_, destination), [low, high]) in pairs.into_iter().zip(loaded) {
                _mm256_stream_si256(destination.add(offset).cast(), low);
                _mm256_stream_si256(destination.add(offset + LINE_BYTES / 2).cast(), high);
            }
        }
    }
}

/// Copies `lines` lines of pairs past the caches, and returns the highest number in each place of a
/// pair. Every byte is read once, so that is true of the copy even if another process writes the
/// source. Returns `None`, and does nothing, on a CPU without the instructions.
///
/// # Safety
///
/// The lines are readable at the source, and writable and aligned at the destination.
#[inline]
pub(crate) unsafe fn stream_pairs(
    source: *const u8,
    destination: *mut u8,
    lines: usize,
) -> Option<[u32; 2]> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: The CPU has the feature, and the caller vouches for the rest.
        return Some(unsafe { stream_pairs_avx2(source, destination, lines) });
    }
    let _ = (source, destination, lines);
    None
}

/// # Safety
///
/// As for [`stream_pairs`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream_pairs_avx2(source: *const u8, destination: *mut u8, lines: usize) -> [u32; 2] {
    use std::arch::x86_64::{
        __m256i, _MM_HINT_T1, _mm_prefetch, _mm256_max_epu32, _mm256_setzero_si256,
        _mm256_stream_si256,
    };

    /// The source is in another core's cache, and the CPU's own prefetching stops at each page.
    const AHEAD_BYTES: usize = 4096;

    let (len, mut highest) = (lines * LINE_BYTES, _mm256_setzero_si256());
    for offset in (0..len).step_by(LINE_BYTES) {
        if offset + AHEAD_BYTES < len {
            _mm_prefetch::<_MM_HINT_T1>(source.wrapping_add(offset + AHEAD_BYTES).cast());
        }
        let (low, high): (__m256i, __m256i);
        // SAFETY: The caller vouches for the bounds and the alignment, and the fence is below.
        unsafe {
            // The compiler could repeat a plain load, and a volatile one would have to be aligned.
            std::arch::asm!(
                "vmovdqu {low}, [{from}]",
                "vmovdqu {high}, [{from} + 32]",
                from = in(reg) source.add(offset),
                low = out(ymm_reg) low,
                high = out(ymm_reg) high,
                options(nostack, readonly, preserves_flags),
            );
            _mm256_stream_si256(destination.add(offset).cast(), low);
            _mm256_stream_si256(destination.add(offset + LINE_BYTES / 2).cast(), high);
        }
        highest = _mm256_max_epu32(highest, _mm256_max_epu32(low, high));
    }
    end_streaming();
    // SAFETY: Both types are 32 bytes of plain integers.
    let pairs = unsafe { std::mem::transmute::<__m256i, [[u32; 2]; 4]>(highest) };
    [0, 1].map(|place| pairs.iter().fold(0, |most, pair| most.max(pair[place])))
}

/// Orders the streamed lines before this thread's later stores.
#[inline(always)]
pub(crate) fn end_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: Every x86-64 CPU has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Runs `work` with the widest vectors that this CPU has for 32-bit integers. They reach only the
/// code that is inlined into it.
#[inline]
pub(crate) fn with_wide_vectors<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: The CPU has the feature.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// Runs `work` with subnormals kept and rounding to nearest, whatever the host has set: PyTorch
/// and libraries built with fast math change both for a whole thread.
#[inline]
pub(crate) fn with_default_float_mode(work: impl FnOnce()) {
    let host = float_mode::get();
    let differs = host & float_mode::CONTROL != float_mode::DEFAULT;
    if differs {
        float_mode::set(float_mode::DEFAULT);
    }
    work();
    if differs {
        float_mode::set(host);
    }
}

/// The register MXCSR.
#[cfg(target_arch = "x86_64")]
pub(crate) mod float_mode {
    use std::arch::asm;

    pub const CONTROL: u32 = 0xffc0;
    pub const DEFAULT: u32 = 0x1f80;

    #[inline(always)]
    pub fn get() -> u32 {
        let mut mode = 0;
        // SAFETY: It writes the four bytes of `mode`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode
    }

    #[inline(always)]
    pub fn set(mode: u32) {
        // SAFETY: The mode is the one that Rust assumes, or the one that this thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

/// The register FPCR.
#[cfg(target_arch = "aarch64")]
mod float_mode {
    use std::arch::asm;

    pub const CONTROL: u64 = u64::MAX;
    pub const DEFAULT: u64 = 0;

    #[inline(always)]
    pub fn get() -> u64 {
        let mode;
        // SAFETY: It only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    #[inline(always)]
    pub fn set(mode: u64) {
        // SAFETY: The mode is the one that Rust assumes, or the one that this thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}

/// Elsewhere the mode is left as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod float_mode {
    pub const CONTROL: u32 = 0;
    pub const DEFAULT: u32 = 0;

    pub fn get() -> u32 {
        DEFAULT
    }

    pub fn set(_mode: u32) {}
}
