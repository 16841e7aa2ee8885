// Turns page numbers in GPU memory into a plan in pinned memory: pairs of checked numbers, and an
// mlx5 WQE for each page. It runs as one block of any size, and keeps its state in memory and none
// in its parameter, so that every replay of a graph makes the next build.
//
// The structs mirror those of ../builds.rs. Tests also compile this file for the CPU.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

// The source or the destination.
struct Side {
    const u32 *pages;
    u64 highest;  // the last page that lies inside it
    u64 address;  // of page 0 in layer 0, as a NIC has it
    u64 stride, layer_stride;
};

struct Build {
    volatile u64 *builds;  // how many have ended
    u8 *places;            // the nth build goes to place n % depth
    u64 place_bytes, depth;
    const u32 *count;
    u64 max_count;
    u64 wqes_at;  // within a place
    u64 layers;   // 0 for no WQEs
    u64 page_bytes, opcode;
    Side source, destination;
};

// The start of a place. Its pairs follow.
struct alignas(64) Head {
    u64 transfers_ended;  // the host's word, in a line of its own
    u64 unused[7];
    u64 builds;  // as it is once the build that lies here has ended
    u64 count;
};

struct alignas(8) Pair {
    u32 source, destination;
};

struct alignas(16) Segment {
    u64 first, second;
};

constexpr u64 REFUSED = ~0ull;
constexpr u64 READ = 0x10;
constexpr u32 SEGMENTS = 3;

static __device__ __forceinline__ u64 big_endian(u64 word) {
    u64 high = __byte_perm((u32)word, 0, 0x0123), low = __byte_perm((u32)(word >> 32), 0, 0x0123);
    return high << 32 | low;
}

// Each number is checked where it is loaded, so no other is ever used.
static __device__ __forceinline__ u32 load_page(const Side &side, u32 at, bool &is_outside) {
    u32 page = side.pages[at];
    is_outside |= page > side.highest;
    return page;
}

static __device__ __forceinline__ u64 address(const Side &side, u32 at, u32 layer, bool &is_outside) {
    return side.address + layer * side.layer_stride + load_page(side, at, is_outside) * side.stride;
}

// As `RdmaWqe::new` of sys/verbs/mlx5/wqe.rs: the control, the remote and the data segment, with zeros
// for the index, the QP and the keys, which belong to the link that will take it.
static __device__ __forceinline__ Segment segment(const Build &build, u32 part, u32 at, u32 layer,
                                                  bool &is_outside) {
    if (part == 0) return {big_endian(build.opcode << 32 | SEGMENTS), 0};
    u64 source = address(build.source, at, layer, is_outside);
    u64 destination = address(build.destination, at, layer, is_outside);
    bool is_read = build.opcode == READ;
    if (part == 1) return {big_endian(is_read ? source : destination), 0};
    return {big_endian(build.page_bytes << 32), big_endian(is_read ? destination : source)};
}

extern "C" __global__ void __launch_bounds__(1024) build_plan(Build build) {
    __shared__ u64 number;
    __shared__ u32 count;
    __shared__ bool is_free;
    if (threadIdx.x == 0) {
        number = *build.builds;
        count = *build.count;
        volatile Head *head = (Head *)(build.places + number % build.depth * build.place_bytes);
        is_free = head->transfers_ended >= number / build.depth;
        // The host has finished with the place before anything is stored there.
        __threadfence_system();
    }
    __syncthreads();

    u8 *place = build.places + number % build.depth * build.place_bytes;
    bool is_outside = count > build.max_count;
    if (is_free && !is_outside) {
        Pair *pairs = (Pair *)(place + sizeof(Head));
        for (u32 at = threadIdx.x; at < count; at += blockDim.x) {
            pairs[at] = {load_page(build.source, at, is_outside),
                         load_page(build.destination, at, is_outside)};
        }
        // Neighbouring threads store neighbouring segments, so that whole lines cross the bus.
        Segment *segments = (Segment *)(place + build.wqes_at);
        u32 end = count * (u32)build.layers * SEGMENTS;
        for (u32 at = threadIdx.x; at < end; at += blockDim.x) {
            u32 wqe = at / SEGMENTS;
            segments[at] = segment(build, at % SEGMENTS, wqe % count, wqe / count, is_outside);
        }
    }
    // Every thread's stores reach the host before the count that announces them.
    __threadfence_system();
    is_outside = __syncthreads_or(is_outside);
    if (threadIdx.x != 0) return;
    if (is_free) {
        volatile Head *head = (Head *)place;
        head->count = is_outside ? REFUSED : count;
        head->builds = number + 1;
    }
    __threadfence_system();
    *build.builds = number + 1;
}
