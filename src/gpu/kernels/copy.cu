// Gather and scatter. The structs mirror those of ../launch.rs.
//
// The units of all pieces are numbered in one sequence, which is cut into tasks. So a long piece is
// spread over many blocks, and a warp takes many short ones. A block fetches the pieces of its task
// straight from pinned host memory, one for each thread, and no upload precedes the launch.

#include "unit.cuh"

// Loads that each thread has in flight. With 4, looking for recalls costs 14% on an H100, not 3%.
constexpr u32 DEPTH = 8;

struct Layout {
    u64 address;
    u64 stride;
    u64 is_packed;
};

// A source that another process lends. It has taken it back once the word has reached `from`.
struct Recall {
    const volatile u64 *word;  // pinned host memory; null if the source is our own
    u64 from;
};

struct Pages {
    Report report;
    Recall recall;
    Layout source, destination;
    const uint2 *pairs;  // null if they are in `few_pairs`
    u64 len;
    u64 page_units;
    u64 reciprocal;  // (2^64 - 1) / page_units
    u64 units;
    u64 task_units;  // touches at most THREADS pages
    uint2 few_pairs[64];
    u64 layers[64][2];  // for each row of blocks, what is added to the two sides' addresses
};

struct alignas(16) Range {
    u64 source, destination, len, first_unit;
};

struct alignas(16) Task {
    u64 first_unit;
    u32 units;
    u16 first_range, ranges;  // at most THREADS ranges
};

struct Ranges {
    Report report;
    Recall recall;
    const Range *ranges;
    const Task *tasks;
    u64 task_count;
};

constexpr u32 RECALLED = ~0u;

// Whether a read of the word that began after this call finds the source recalled.
//
// Reads of one host word take a microsecond each and do not overlap. So one block reads for all
// that wait. `reads` counts twice for each read, and is odd during one.
__device__ __forceinline__ bool read_recall(Recall recall, volatile u32 *reads) {
    u32 seen = *reads;
    if (seen == RECALLED) return true;
    for (u32 wanted = (seen + 3) & ~1; seen < wanted;) {
        if (seen % 2 == 0 && atomicCAS((u32 *)reads, seen, seen + 1) == seen) {
            *reads = seen = *recall.word >= recall.from ? RECALLED : seen + 2;
        } else {
            seen = *reads;
        }
    }
    return seen == RECALLED;
}

// Whether the source was recalled before the block's loads ended. `loaded` depends on each load of
// its thread, and the address of `reads` on every thread's `loaded`, so nothing passes the loads.
__device__ __forceinline__ bool is_recalled(Recall recall, Report report, u64 loaded) {
    // No ticket is so high that this leaves anything, which the compiler cannot know.
    u64 zero = __syncthreads_or(loaded == 0) & report.ticket >> 63;
    return __syncthreads_or(threadIdx.x == 0 && read_recall(recall, &report.counts[zero].reads));
}

template <bool ALIGNED, typename Find>
__device__ __forceinline__ void move(u32 units, Recall recall, Report report, Find find) {
    constexpr u32 depth = ALIGNED ? DEPTH : DEPTH / 2;
    for (u32 round = 0; round < units; round += THREADS * depth) {
        u32 first = round + threadIdx.x;
        Window windows[depth];
        Unit data[depth] = {};
#pragma unroll
        for (u32 i = 0; i < depth; i++) {
            if (first + i * THREADS >= units) break;
            windows[i] = find(first + i * THREADS);
            data[i] = ALIGNED ? load_fresh(windows[i].source) : load(windows[i]);
        }
        if (recall.word) {
            u64 loaded = 0;
#pragma unroll
            for (u32 i = 0; i < depth; i++) loaded ^= data[i].low ^ data[i].high;
            if (is_recalled(recall, report, loaded)) return;
        }
#pragma unroll
        for (u32 i = 0; i < depth; i++) {
            if (first + i * THREADS >= units) break;
            if (ALIGNED) store_aligned(windows[i].destination, data[i]);
            else store(windows[i], data[i]);
        }
    }
}

__device__ __forceinline__ u64 page_of(const Pages &pages, u64 unit) {
    u64 page = __umul64hi(unit, pages.reciprocal);
    return page + (unit - page * pages.page_units >= pages.page_units);
}

__device__ __forceinline__ u64 place(Layout layout, u64 position, u32 number) {
    return layout.address + (layout.is_packed ? position : number) * layout.stride;
}

template <bool ALIGNED>
__device__ __forceinline__ void copy_pages(const Pages &pages) {
    __shared__ ulonglong2 addresses[THREADS];
    admit_next(pages.report);
    u64 step = gridDim.x * pages.task_units;
    for (u64 start = blockIdx.x * pages.task_units; start < pages.units; start += step) {
        u32 units = min(pages.task_units, pages.units - start);
        u64 first_page = page_of(pages, start), mine = first_page + threadIdx.x;
        if (mine <= page_of(pages, start + units - 1)) {
            uint2 pair = pages.pairs ? load_fresh(pages.pairs + mine) : pages.few_pairs[mine];
            const u64 *layer = pages.layers[blockIdx.y];
            addresses[threadIdx.x] = {layer[0] + place(pages.source, mine, pair.x),
                                      layer[1] + place(pages.destination, mine, pair.y)};
        }
        __syncthreads();
        move<ALIGNED>(units, pages.recall, pages.report, [&](u32 offset) {
            u64 page = page_of(pages, start + offset);
            u64 unit = start + offset - page * pages.page_units;
            ulonglong2 at = addresses[(u32)(page - first_page)];
            return ALIGNED ? Window{at.x + unit * 16, at.y + unit * 16, 0, 16}
                           : window(at.x, at.y, pages.len, unit);
        });
        __syncthreads();
    }
    finish(pages.report);
}

template <bool ALIGNED>
__device__ __forceinline__ void copy_ranges(const Ranges &list) {
    __shared__ Range ranges[THREADS];
    admit_next(list.report);
    for (u64 number = blockIdx.x; number < list.task_count; number += gridDim.x) {
        // One thread fetches it, since every load of host memory crosses the bus.
        __shared__ Task shared_task;
        const uint4 *listed = (const uint4 *)(list.tasks + number);
        if (threadIdx.x == 0) *(uint4 *)&shared_task = load_fresh(listed);
        __syncthreads();
        Task task = shared_task;
        const uint4 *halves = (const uint4 *)(list.ranges + task.first_range);
#pragma unroll 1
        for (u32 i = threadIdx.x; i < 2 * task.ranges; i += THREADS) {
            ((uint4 *)ranges)[i] = load_fresh(halves + i);
        }
        __syncthreads();
        move<ALIGNED>(task.units, list.recall, list.report, [&](u32 offset) {
            u64 unit = task.first_unit + offset;
            u32 low = 0;
            for (u32 left = task.ranges; left > 1; left -= left / 2) {
                if (ranges[low + left / 2].first_unit <= unit) low += left / 2;
            }
            Range range = ranges[low];
            unit -= range.first_unit;
            return ALIGNED ? Window{range.source + unit * 16, range.destination + unit * 16, 0, 16}
                           : window(range.source, range.destination, range.len, unit);
        });
        __syncthreads();
    }
    finish(list.report);
}

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 2) void

// The aligned kernels take only addresses and lengths that are multiples of 16. The others load
// through L1, and so must not start early.
KERNEL copy_aligned_pages(const __grid_constant__ Pages pages) { copy_pages<true>(pages); }
KERNEL copy_any_pages(const __grid_constant__ Pages pages) { copy_pages<false>(pages); }
KERNEL copy_aligned_ranges(Ranges list) { copy_ranges<true>(list); }
KERNEL copy_any_ranges(Ranges list) { copy_ranges<false>(list); }
