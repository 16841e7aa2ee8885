//! Orders the CPU's accesses as a NIC sees them. Rust's fences order them only for other cores.
//!
//! Each is the instruction of the macro that it names, in rdma-core's `util/udma_barrier.h`. Each also
//! keeps the compiler from moving an access across it. No emulation shows that one is missing, so
//! tests/barriers looks for them in the machine code.

use super::wqe::BLOCK_BYTES;

/// Whether these barriers exist for this CPU. If not, no ring is ever made.
pub(super) const ARE_KNOWN: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident, $x86_64:literal, $aarch64:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub(super) fn $name() {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: A barrier changes no register and no memory.
            unsafe {
                std::arch::asm!($x86_64, options(nostack, preserves_flags));
            }
            #[cfg(target_arch = "aarch64")]
            // SAFETY: A barrier changes no register and no memory.
            unsafe {
                std::arch::asm!($aarch64, options(nostack, preserves_flags));
            }
        }
    };
}

barrier! {
    /// `udma_to_device_barrier`: a NIC that reads a doorbell record finds the WQEs that it counts.
    /// x86-64 keeps stores to ordinary memory in order by itself.
    before_record, "# compiler only", "dmb oshst"
}

barrier! {
    /// `mmio_wc_start` and `mmio_flush_writes`. A register is write-combining memory, whose stores
    /// keep no order. Before one, this lets the record land first. After it, this sends it on its way.
    around_register, "sfence", "dsb st"
}

barrier! {
    /// `udma_from_device_barrier`: nothing of a CQE, or of the bytes that it reports, is loaded
    /// before its owner bit.
    after_owner_bit, "lfence", "dmb oshld"
}

barrier! {
    /// CQEs have been loaded before the record hands their places back. libmlx5 has no barrier here.
    /// x86-64 never lets a store pass a load, and on AArch64 this is the one that forbids it.
    before_hand_back, "# compiler only", "dmb oshld"
}

/// Copies blocks to a register in ascending order, as `mmio_memcpy_x64` of rdma-core's `util/mmio.h`
/// does. The CPU combines the stores of a block into one write on the bus.
///
/// # Safety
///
/// Both are aligned to a block. `len` is one or more blocks, which `from` has and `to` takes.
#[inline(always)]
pub(super) unsafe fn copy_to_register(from: *const u8, to: *mut u8, len: usize) {
    let mut at = 0;
    while {
        // SAFETY: The caller's promise.
        unsafe { copy_block(from.add(at), to.add(at)) };
        at += BLOCK_BYTES;
        at < len
    } {}
}

#[inline(always)]
unsafe fn copy_block(from: *const u8, to: *mut u8) {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: As for `copy_to_register`. It is one store, as in rdma-core.
    unsafe {
        std::arch::asm!(
            "ld4 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{from}]",
            "st4 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{to}]",
            from = in(reg) from,
            to = in(reg) to,
            out("v0") _, out("v1") _, out("v2") _, out("v3") _,
            options(nostack, preserves_flags),
        );
    }
    #[cfg(not(target_arch = "aarch64"))]
    for word in 0..BLOCK_BYTES / 8 {
        // SAFETY: As for `copy_to_register`. Volatile keeps the stores whole and in order.
        unsafe { to.cast::<u64>().add(word).write_volatile(from.cast::<u64>().add(word).read()) };
    }
}
