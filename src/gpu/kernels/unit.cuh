// What the copy and reduction kernels share. Their work is cut into units: the aligned 16-byte
// windows of the destination. Only a piece's first and last unit can be partial.

#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 512;

struct alignas(16) Unit {
    u64 low, high;
};

// What the blocks of one launch share. Both are 0 before and after it.
struct Counts {
    u32 blocks_done;
    u32 reads;  // see `read_recall` in copy.cu
};

// How a launch reports its end. With no `word` it reports nothing.
struct Report {
    Counts *counts;  // device memory
    u64 *word;       // pinned host memory
    u64 ticket;
};

// The bytes of a piece that fall into one unit.
struct Window {
    u64 source;       // what belongs at `destination`, which may lie before the piece
    u64 destination;  // aligned
    u32 first, end;   // the piece's bytes within the unit; empty past the end of the piece
};

__device__ __forceinline__ Window window(u64 source, u64 destination, u64 len, u64 unit) {
    u32 head = destination & 15;
    u64 at = unit * 16;
    long long left = head + len - at;
    u32 end = left >= 16 ? 16 : left > 0 ? left : 0;
    return {source + at - head, destination + at - head, unit == 0 ? head : 0, end};
}

// L1 only pays where neighbours share a block. No cache keeps host memory from launch to launch.
template <bool THROUGH_L1 = false>
__device__ __forceinline__ Unit load_aligned(u64 address) {
    Unit unit;
    if (THROUGH_L1) {
        asm volatile("ld.global.ca.v2.u64 {%0, %1}, [%2];"
                     : "=l"(unit.low), "=l"(unit.high) : "l"(address) : "memory");
    } else {
        asm volatile("ld.global.cg.v2.u64 {%0, %1}, [%2];"
                     : "=l"(unit.low), "=l"(unit.high) : "l"(address) : "memory");
    }
    return unit;
}

// A launch that starts early cannot count on the caches having been emptied for it, so its loads
// are coherent with the whole system.
template <typename T>
__device__ __forceinline__ T load_fresh(const T *address) {
#if __CUDA_ARCH__ >= 900
    return __ldcv(address);
#else
    return __ldcg(address);
#endif
}

__device__ __forceinline__ Unit load_fresh(u64 address) {
#if __CUDA_ARCH__ >= 900
    Unit unit;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(unit.low), "=l"(unit.high) : "l"(address) : "memory");
    return unit;
#else
    return load_aligned(address);
#endif
}

__device__ __forceinline__ void store_aligned(u64 address, Unit unit) {
    asm volatile("st.global.v2.u64 [%0], {%1, %2};"
                 :: "l"(address), "l"(unit.low), "l"(unit.high) : "memory");
}

// Loads a window's source at any alignment. It touches only aligned 16-byte blocks that hold a byte
// of the piece, so it never crosses into a page that the piece does not use.
__device__ __forceinline__ Unit load(Window w) {
    u32 skew = w.source & 15;
    Unit a = {}, b = {};
    if (w.first < w.end) {
        if (skew + w.first < 16) a = load_aligned<true>(w.source - skew);
        if (skew + w.end > 16) b = load_aligned<true>(w.source - skew + 16);
    }
    u64 x = skew < 8 ? a.low : a.high, y = skew < 8 ? a.high : b.low, z = skew < 8 ? b.low : b.high;
    u32 bits = skew % 8 * 8;
    return {x >> bits | y << 1 << (63 - bits), y >> bits | z << 1 << (63 - bits)};
}

// Stores the window's bytes and no others.
__device__ __forceinline__ void store(Window w, Unit unit) {
    if (w.first == 0 && w.end == 16) return store_aligned(w.destination, unit);
#pragma unroll 1
    for (u32 at = w.first; at < w.end;) {
        u64 bytes = (at < 8 ? unit.low : unit.high) >> at % 8 * 8;
        if (at % 4 == 0 && at + 4 <= w.end) {
            *(u32 *)(w.destination + at) = bytes;
            at += 4;
        } else {
            *(u8 *)(w.destination + at) = bytes;
            at += 1;
        }
    }
}

__device__ __forceinline__ u64 now_ns() {
    u64 time;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(time));
    return time;
}

// Lets the stream's next launch start once every block of this one has, if that launch asks to.
__device__ __forceinline__ void admit_next(Report report) {
#if __CUDA_ARCH__ >= 900
    if (report.word) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The last block to get here publishes the ticket. The barrier and the first fence order a block's
// writes before its count; the second fence orders every counted block's before the ticket. A
// launch that started early waits for the one before it, so tickets appear in order.
__device__ __forceinline__ void finish(Report report) {
    if (!report.word) return;
    __syncthreads();
    if (threadIdx.x != 0) return;
    __threadfence();
    u32 others = gridDim.x * gridDim.y - 1;
    if (atomicInc(&report.counts->blocks_done, others) != others) return;
    report.counts->reads = 0;
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    __threadfence_system();
    *(volatile u64 *)report.word = report.ticket;
}
