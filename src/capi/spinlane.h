// spinlane: moves KV caches, weights and small messages between host and GPU memory.
// MIT OR Apache-2.0. Made by `make header` from src/capi; docs/c.md is the guide.
//
// - A handle is checked on every call: null, closed, of the wrong kind or inherited through fork,
//   it gives an error. A function that makes one stores null if it fails. spinlane_close ends any.
// - Every other pointer is null, or good for the length that goes with it, and aligned.
// - A struct with a `size` can grow. Zero it and set `size` to its sizeof, for results too.
// - Text and bytes come back in `capacity` bytes of the caller's, and `len` may be null. It gets
//   their length, without the NUL that ends a text, also after SPINLANE_ERR_TOO_SMALL.

#ifndef SPINLANE_H
#define SPINLANE_H

#include <stddef.h>
#include <stdint.h>

// A timeout that never runs out.
#define SPINLANE_FOREVER UINT64_MAX

// Whether a status is a fault, which ends an operation.
#define SPINLANE_IS_FAULT(status) ((status) <= SPINLANE_FAULT_CANCELLED)

// A panic on one of the engine's threads.
#define SPINLANE_LOG_ERROR 1

// Something that an operator should put right.
#define SPINLANE_LOG_WARN 2

// Peers that come and go, and links that come up.
#define SPINLANE_LOG_INFO 3

// Steps that failed before another worked.
#define SPINLANE_LOG_DEBUG 4

// The place of host memory. That of GPU memory is its CUDA ordinal.
#define SPINLANE_HOST -1

// As a length: from the offset to the end of the region.
#define SPINLANE_REST 18446744073709551615ull

// Neither this engine nor a peer may write the memory.
#define SPINLANE_REGISTER_READ_ONLY 1

// Shared memory, between processes of one host.
#define SPINLANE_TRANSPORT_SHM 1

// RDMA through libibverbs.
#define SPINLANE_TRANSPORT_VERBS 2

// TCP sockets.
#define SPINLANE_TRANSPORT_TCP 3

// An engine's connection to itself.
#define SPINLANE_TRANSPORT_LOCAL 4

// The right to read.
#define SPINLANE_RIGHT_READ 1

// The right to write.
#define SPINLANE_RIGHT_WRITE 2

// The right to add to, and to compare and swap, aligned 64-bit words of host memory.
#define SPINLANE_RIGHT_ATOMIC 4

// A peer has connected, from either side.
#define SPINLANE_PEER_UP 1

// A peer is lost for good. Its operations fail and its grants end.
#define SPINLANE_PEER_DOWN 2

// A verbs link has passed its probe and is in use.
#define SPINLANE_PEER_LINK_UP 3

// A verbs link has failed. The engine rebuilds it when it can.
#define SPINLANE_PEER_LINK_DOWN 4

// A peer's write into our memory has failed. Bytes of it may land until the grant is revoked.
#define SPINLANE_PEER_WRITE_FAILED 5

// Sends `peer` a message: from local memory, or a copy of `bytes`.
#define SPINLANE_OP_SEND 1

// Receives the next message into local memory: from `peer`, or from any if that is null.
#define SPINLANE_OP_RECEIVE 2

// Writes local memory, or the pieces of `plan`, to `remote`.
#define SPINLANE_OP_WRITE 3

// Fills local memory, or the pieces of `plan`, from `remote`.
#define SPINLANE_OP_READ 4

// Adds 1 to `signal` of `peer`.
#define SPINLANE_OP_SIGNAL 5

// Waits until this engine's `signal` has reached `value`.
#define SPINLANE_OP_WAIT_SIGNAL 6

// Revokes `grant`. Once this has succeeded, no byte of the grant lands. A full port takes it too.
#define SPINLANE_OP_REVOKE 7

// Adds `value` to the 64-bit word of `remote` at `remote_offset`.
#define SPINLANE_OP_FETCH_ADD 8

// Sets that word to `value` if it holds `expected`.
#define SPINLANE_OP_COMPARE_SWAP 9

// Once all bytes of a read or a write are visible, adds 1 to the peer's `signal`.
#define SPINLANE_THEN_SIGNAL 1

// Once they are, sends the peer `bytes` as a message.
#define SPINLANE_THEN_SEND 2

// Changes nothing: every write succeeds only once the peer's CPU and GPU can see the bytes.
#define SPINLANE_VISIBLE 4

// A receive takes a message that has begun to arrive, or fails with `SPINLANE_FAULT_TIMED_OUT` at once.
#define SPINLANE_NO_WAIT 8

// While a receive is behind its gate, the port's later ones wait if they could take the same message.
// A gated receive from any peer needs it.
#define SPINLANE_KEEP_PLACE 16

// The NIC moves the bytes between host memories.
#define SPINLANE_PATH_RDMA 1

// The NIC moves them straight from or to GPU memory.
#define SPINLANE_PATH_GPUDIRECT 2

// One CPU copy from the other process's engine memory.
#define SPINLANE_PATH_MAPPED 4

// A kernel copies them from the other process's GPU memory.
#define SPINLANE_PATH_CUDA_IPC 8

// One copy within this process.
#define SPINLANE_PATH_LOCAL 16

// They are gathered into slots, moved, and scattered.
#define SPINLANE_PATH_PACKED 32

// How a receive combines the message with what the memory holds.
#define SPINLANE_REDUCE_SUM 1

#define SPINLANE_REDUCE_PRODUCT 2

#define SPINLANE_REDUCE_MIN 3

#define SPINLANE_REDUCE_MAX 4

// The type of the elements that it combines.
#define SPINLANE_ELEMENT_F32 1

#define SPINLANE_ELEMENT_F64 2

#define SPINLANE_ELEMENT_F16 3

#define SPINLANE_ELEMENT_BF16 4

#define SPINLANE_ELEMENT_I8 5

#define SPINLANE_ELEMENT_I32 6

#define SPINLANE_ELEMENT_I64 7

#define SPINLANE_ELEMENT_U8 8

#define SPINLANE_ELEMENT_U32 9

#define SPINLANE_ELEMENT_U64 10

// The lease of one slot of a pool, which closing it returns. One thread at a time may use it.
typedef struct spinlane_buffer spinlane_buffer;

// The settings of an engine that has not started. One thread at a time may use it.
typedef struct spinlane_builder spinlane_builder;

// A connection that is being made in the background. Closing it stops further tries.
typedef struct spinlane_connecting spinlane_connecting;

// Owns the NICs, pollers and registrations of one process. Closing it shuts it down, and on return
// neither it nor a peer touches any of its memory.
typedef struct spinlane_engine spinlane_engine;

// A point in a CUDA stream that an operation can wait for.
typedef struct spinlane_event spinlane_event;

// One peer's right to some memory. Closing it only starts its revocation; see
// `spinlane_grant_revoke`.
typedef struct spinlane_grant spinlane_grant;

// Makes a CUDA stream wait for operations.
typedef struct spinlane_latch spinlane_latch;

// A connection to another engine, or to this one. Closing the handle leaves it connected.
typedef struct spinlane_peer spinlane_peer;

// Many pieces to copy, as one operation.
typedef struct spinlane_plan spinlane_plan;

// Buffers of one size, in memory that was registered once.
typedef struct spinlane_pool spinlane_pool;

// For submitting and polling, by one thread at a time. Closing it cancels its operations.
typedef struct spinlane_port spinlane_port;

// Registered memory that peers can be granted. Closing it revokes its grants, and waits until no
// byte of them can land.
typedef struct spinlane_region spinlane_region;

// A peer's memory that we may read or write.
typedef struct spinlane_remote spinlane_remote;

// A counter that the host or a kernel raises, and that an operation can wait for.
typedef struct spinlane_trigger spinlane_trigger;

// `SPINLANE_OK`, `SPINLANE_PENDING`, an error or a fault. After an error (`SPINLANE_ERR_*`) nothing
// has started and nothing was collected. A fault (`SPINLANE_FAULT_*`) ends an operation that did
// start. Later releases may add to both.
typedef int32_t spinlane_status;

// Given one event as it happens, as text that is good until it returns and that ends with `time=`
// and the seconds since 1970. Any thread may call it, and several at once.
// It must not throw, or call spinlane.
typedef void (*spinlane_logger)(void *context, uint32_t level, const char *text);

// Told that the engine has finished with the caller's memory. It must not throw or wait for the
// engine, on whose thread it may run.
typedef void (*spinlane_release)(void *context);

// One of the ranges that a region is made of.
typedef struct spinlane_segment {
    // A host pointer, or a CUDA device pointer.
    const void *data;
    // It may be 0.
    uint64_t len;
} spinlane_segment;

// Where a region or a buffer lies.
typedef struct spinlane_memory_info {
    // Set it to `sizeof(spinlane_memory_info)`.
    uint32_t size;
    // `SPINLANE_HOST`, or a CUDA ordinal.
    int32_t place;
    // The first byte: a host pointer, or a CUDA device pointer.
    void *data;
    // A region's length, or a buffer's capacity.
    uint64_t len;
} spinlane_memory_info;

// Something that happened to a peer.
typedef struct spinlane_peer_event {
    // Set it to `sizeof(spinlane_peer_event)`.
    uint32_t size;
    // A `SPINLANE_PEER_*`. Skip those that you do not know.
    uint32_t kind;
    // The peer's id.
    uint64_t peer;
    // Of a failed write, the id of its grant.
    uint64_t grant;
    // The fault behind it, or `SPINLANE_OK`.
    spinlane_status cause;
    // Of a link, the NIC at this end.
    char nic[68];
} spinlane_peer_event;

// What is known of a peer.
typedef struct spinlane_peer_info {
    // Set it to `sizeof(spinlane_peer_info)`.
    uint32_t size;
    // A `SPINLANE_TRANSPORT_*`. It changes only from TCP to verbs, once that works.
    uint32_t transport;
    // The id that completions and events carry. It is never 0.
    uint64_t id;
    // `SPINLANE_OK`, or the fault by which the peer was lost.
    spinlane_status fault;
    // The peer's address for people to read, cut short if need be.
    char name[268];
} spinlane_peer_info;

// What a peer has granted.
typedef struct spinlane_remote_info {
    // Set it to `sizeof(spinlane_remote_info)`.
    uint32_t size;
    // Some of `SPINLANE_RIGHT_*`.
    uint32_t rights;
    // The length in bytes.
    uint64_t len;
    // The id of the peer that owns the memory.
    uint64_t peer;
} spinlane_remote_info;

// How a paged cache is laid out.
typedef struct spinlane_pages {
    // Set it to `sizeof(spinlane_pages)`.
    uint32_t size;
    // How many layers repeat the pages. 0 stands for 1.
    uint32_t layers;
    // The length of a page.
    uint64_t page_bytes;
    // From one page's start to the next one's in the source. 0 stands for `page_bytes`.
    uint64_t source_stride_bytes;
    // The same in the destination.
    uint64_t destination_stride_bytes;
    // From one layer's start to the next one's in the source.
    uint64_t source_layer_bytes;
    // The same in the destination. With several layers it cannot be 0.
    uint64_t destination_layer_bytes;
} spinlane_pages;

// One piece of a plan. It never grows, so an N x 3 array of `uint64_t` is an array of these.
typedef struct spinlane_range {
    // The offset in the source.
    uint64_t source;
    // The offset in the destination.
    uint64_t destination;
    // The length in bytes.
    uint64_t len;
} spinlane_range;

// One operation. Start from all zeros, and set `size`, `kind` and the fields that the kind names.
// A field that the kind does not use must stay 0. Nothing here is read after the submission.
typedef struct spinlane_op {
    // Set it to `sizeof(spinlane_op)`.
    uint32_t size;
    // A `SPINLANE_OP_*`.
    uint32_t kind;
    // The other end of a send, a receive or a signal.
    const struct spinlane_peer *peer;
    // The local memory: `len` bytes of this region, from `offset`.
    const struct spinlane_region *region;
    // Or the first `len` bytes of this buffer. A receive offers all of it, and takes no `len`. If
    // the operation starts, this handle is closed, and the completion has a new one.
    struct spinlane_buffer *buffer;
    uint64_t offset;
    // It may be `SPINLANE_REST`. With a plan, 0 stands for that too.
    uint64_t len;
    // The peer's memory, from `remote_offset`.
    const struct spinlane_remote *remote;
    uint64_t remote_offset;
    // The pieces of a read or a write. Its offsets count from `offset` and `remote_offset`.
    const struct spinlane_plan *plan;
    // What a revocation revokes.
    const struct spinlane_grant *grant;
    // Of a read or a write: `SPINLANE_THEN_*` and `SPINLANE_VISIBLE`.
    // Of a receive: `SPINLANE_NO_WAIT` and `SPINLANE_KEEP_PLACE`.
    uint32_t flags;
    // The number of a signal.
    uint32_t signal;
    // A message of at most 1024 bytes, which the submission copies.
    const void *bytes;
    size_t bytes_len;
    // What a wait for a signal waits for, or the operand of an atomic update.
    uint64_t value;
    // What a compare-and-swap expects.
    uint64_t expected;
    // Of a receive: a `SPINLANE_REDUCE_*` and a `SPINLANE_ELEMENT_*`, or 0 for both.
    uint32_t reduce;
    uint32_t element;
    // The `SPINLANE_PATH_*` that a read or a write must not take.
    uint64_t forbidden_paths;
    // It starts only after this event. A revocation or a wait for a signal takes no such gate.
    const struct spinlane_event *after_event;
    // Or only once this trigger has reached `trigger_value`.
    const struct spinlane_trigger *after_trigger;
    uint64_t trigger_value;
    // It releases this latch when it ends, well or badly.
    const struct spinlane_latch *latch;
    // It fails with `SPINLANE_FAULT_TIMED_OUT` unless it ends within this time. 0 sets no limit.
    uint64_t timeout_ns;
    // A number of the caller's choice, which comes back in the completion.
    uint64_t tag;
} spinlane_op;

// The ticket for one operation of one port. It owns nothing, and is never 0.
typedef uint64_t spinlane_token;

// The end of an operation. Good or bad, the engine, the NIC and the GPU have finished with its
// local memory, unless the status is `SPINLANE_FAULT_LEAKED`.
typedef struct spinlane_completion {
    // Set it to `sizeof(spinlane_completion)`.
    uint32_t size;
    // `SPINLANE_OK` or a fault, as the call returns it.
    spinlane_status status;
    // The operation's token.
    spinlane_token token;
    // The operation's tag.
    uint64_t tag;
    // After a success, the bytes moved, or what an atomic update found. After a fault, its detail.
    uint64_t value;
    // The id of the peer at the other end, or 0.
    uint64_t peer;
    // The `SPINLANE_PATH_*` that a read or a write took, or 0.
    uint64_t path;
    // A new handle of the operation's buffer, or null.
    struct spinlane_buffer *buffer;
    // From when the engine took it up until it ended, time behind a gate included. It is 0 for plain
    // messages and receives of an inline engine, and for an operation that no poller saw.
    uint64_t duration_ns;
} spinlane_completion;

// A copy or a reduction between two regions of this process, on the host or on a GPU.
typedef struct spinlane_local_copy {
    // Set it to `sizeof(spinlane_local_copy)`.
    uint32_t size;
    // None is defined, so it must be 0.
    uint32_t flags;
    const struct spinlane_region *source;
    uint64_t source_offset;
    const struct spinlane_region *destination;
    uint64_t destination_offset;
    // The length of both sides. It may be `SPINLANE_REST`. With a plan, 0 stands for that too.
    uint64_t len;
    // The pieces to copy, or null for all of the length.
    const struct spinlane_plan *plan;
    // With no plan: a `SPINLANE_REDUCE_*` and a `SPINLANE_ELEMENT_*`, or 0 for both to copy.
    uint32_t reduce;
    uint32_t element;
} spinlane_local_copy;

// It succeeded.
#define SPINLANE_OK 0

// Nothing has ended yet. That is no completion: an operation goes on using its memory.
#define SPINLANE_PENDING 1

// A handle is null.
#define SPINLANE_ERR_NULL_HANDLE -1

// A handle was closed, or is a buffer that moved into an operation.
#define SPINLANE_ERR_CLOSED_HANDLE -2

// A handle is of another kind, or is no handle at all.
#define SPINLANE_ERR_WRONG_HANDLE -3

// Another thread is in a call on this port, builder or buffer.
#define SPINLANE_ERR_BUSY -4

// The result does not fit. Its length has been stored.
#define SPINLANE_ERR_TOO_SMALL -5

// A bug in spinlane ended the call.
#define SPINLANE_ERR_PANIC -6

// An argument is out of range or contradicts another.
#define SPINLANE_ERR_INVALID_INPUT -20

// A setting, from the builder, a file or the environment, is not valid.
#define SPINLANE_ERR_CONFIG -21

// The named NIC or GPU, or its driver, is not there.
#define SPINLANE_ERR_NO_DEVICE -22

// A core is outside the set that this process may run on.
#define SPINLANE_ERR_CORE_NOT_ALLOWED -23

// The locked-memory limit is too low.
#define SPINLANE_ERR_LOCKED_MEMORY -24

// Host or GPU memory ran out.
#define SPINLANE_ERR_OUT_OF_MEMORY -25

// A descriptor is malformed, or is for another engine or connection.
#define SPINLANE_ERR_BAD_DESCRIPTOR -26

// This build, device or kind of memory cannot do it.
#define SPINLANE_ERR_UNSUPPORTED -27

// A stated limit was reached.
#define SPINLANE_ERR_LIMIT -28

// The peer cannot be reached, or shares no transport with this engine.
#define SPINLANE_ERR_CONNECT -29

// The peer did not prove that it may connect, or refused our proof.
#define SPINLANE_ERR_AUTH -30

// The peer has gone.
#define SPINLANE_ERR_PEER_LOST -31

// The time ran out.
#define SPINLANE_ERR_TIMED_OUT -32

// The engine has shut down.
#define SPINLANE_ERR_CLOSED -33

// The CUDA driver reported an error.
#define SPINLANE_ERR_GPU -34

// libibverbs reported an error.
#define SPINLANE_ERR_VERBS -35

// The operating system reported an error.
#define SPINLANE_ERR_OS -36

// Back-pressure: every slot of the port is taken. Collect a completion and submit again.
#define SPINLANE_ERR_FULL -100

// Back-pressure: every slot of the pool is leased.
#define SPINLANE_ERR_POOL_EMPTY -101

// The operation reaches past the end of the local memory.
#define SPINLANE_ERR_LOCAL_RANGE -102

// The operation reaches past the end of the remote region.
#define SPINLANE_ERR_REMOTE_RANGE -103

// The grant does not allow this operation.
#define SPINLANE_ERR_MISSING_RIGHTS -104

// The destination was registered as read-only.
#define SPINLANE_ERR_READ_ONLY -105

// The token's completion was already collected.
#define SPINLANE_ERR_STALE_TOKEN -106

// The token comes from another port.
#define SPINLANE_ERR_FOREIGN_TOKEN -107

// A region, buffer, peer or grant comes from another engine.
#define SPINLANE_ERR_FOREIGN_HANDLE -108

// More bytes than a submission can carry by copy.
#define SPINLANE_ERR_TOO_LONG -109

// The signal's number is not below the receiver's count of signals.
#define SPINLANE_ERR_UNKNOWN_SIGNAL -110

// An offset or length is no multiple of the element's size.
#define SPINLANE_ERR_MISALIGNED -111

// The operation needs host memory.
#define SPINLANE_ERR_NEEDS_HOST_MEMORY -112

// A scatter cannot hand buffers back, so its writes come from regions.
#define SPINLANE_ERR_NEEDS_REGION -113

// A receive that waits for an event or a trigger must name its peer or keep its place.
#define SPINLANE_ERR_NEEDS_PEER -114

// The handle was inherited through `fork`.
#define SPINLANE_ERR_FORKED -115

// The memory of a message lies in more than one segment of its region.
#define SPINLANE_ERR_SPANS_SEGMENTS -116

// The caller cancelled it.
#define SPINLANE_FAULT_CANCELLED -200

// Its own deadline passed, or it made no progress for the engine's default deadline.
#define SPINLANE_FAULT_TIMED_OUT -201

// The grant was revoked, or never existed.
#define SPINLANE_FAULT_REVOKED -202

// The target found the rights or the bounds of the grant exceeded.
#define SPINLANE_FAULT_DENIED -203

// The next message does not fit, and stays queued. The detail is its length.
#define SPINLANE_FAULT_TOO_SHORT -204

// The next message is no whole number of elements to reduce. It stays queued.
#define SPINLANE_FAULT_MISALIGNED -205

// The sender gave the message up after part of it had arrived.
#define SPINLANE_FAULT_ABANDONED -206

// Every path that could carry the operation was forbidden.
#define SPINLANE_FAULT_PATH_FORBIDDEN -207

// Either side closed the connection, or the peer's process ended.
#define SPINLANE_FAULT_PEER_CLOSED -208

// The peer sent no heartbeat for the peer timeout.
#define SPINLANE_FAULT_PEER_SILENT -209

// The peer sent something that the protocol does not allow.
#define SPINLANE_FAULT_PROTOCOL -210

// No link to the peer works. The engine rebuilds it when it can.
#define SPINLANE_FAULT_LINK_DOWN -211

// A revocation went unconfirmed for the grace period, so the links were cut.
#define SPINLANE_FAULT_SHUT_OUT -212

// The NIC failed a work request. The detail is `vendor_err << 32 | ibv_wc_status`.
#define SPINLANE_FAULT_VERBS -213

// The CUDA driver failed a copy or a kernel. The detail is the `CUresult`.
#define SPINLANE_FAULT_GPU -214

// A system call on the link failed. The detail is the error number.
#define SPINLANE_FAULT_OS -215

// The peer failed on its side, in its GPU or its driver.
#define SPINLANE_FAULT_REMOTE -216

// The engine shut down.
#define SPINLANE_FAULT_SHUTDOWN -217

// The poller panicked.
#define SPINLANE_FAULT_PANICKED -218

// A device could not be shown to have finished with the memory, which is never released.
#define SPINLANE_FAULT_LEAKED -219

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's last failure came about, and what to do about it. It covers errors, and faults
// that the thread has collected. The text is good until the thread's next call.
const char *spinlane_last_error(void);

// The name of a status, such as "SPINLANE_ERR_FULL". It is never null, and is good for ever.
const char *spinlane_status_name(spinlane_status status);

// From now on gives `logger` the events of all engines, up to this `SPINLANE_LOG_*`. A process can
// do so once. Without it the library logs nothing.
spinlane_status spinlane_set_logger(uint32_t max_level, spinlane_logger logger, void *context);

// Closes a handle of any kind. Handles may be closed in any order, and while other threads or
// operations in flight use them: what they name lasts until those have finished.
spinlane_status spinlane_close(const void *handle);

// The library's version, such as "0.2.0".
const char *spinlane_version(void);

// Makes a builder. Its values beat `SPINLANE_*` variables, which beat the configuration file.
spinlane_status spinlane_builder_new(struct spinlane_builder **builder);

// Sets any key of docs/configuration.md, such as "listen" or "verbs.gid_index". The key "nic" adds
// an entry, to which "nic.core", "nic.idle" and "nic.group" then apply. A failure changes nothing.
spinlane_status spinlane_builder_set(struct spinlane_builder *builder,
                                     const char *key,
                                     const char *value);

// Sets the secret that peers must share, from bytes that need not be text.
spinlane_status spinlane_builder_secret(struct spinlane_builder *builder,
                                        const void *secret,
                                        size_t len);

// Reads this TOML file when the engine starts, in place of one that `SPINLANE_CONFIG` names.
spinlane_status spinlane_builder_config_file(struct spinlane_builder *builder, const char *path);

// Reads no `SPINLANE_*` variable.
spinlane_status spinlane_builder_ignore_environment(struct spinlane_builder *builder);

// Opens the NICs, starts the threads, and listens if asked to. The builder stays the caller's, and
// may be null for the default settings.
spinlane_status spinlane_engine_start(const struct spinlane_builder *builder,
                                      struct spinlane_engine **engine);

// The "host:port" to give to peers. The text is empty if it does not listen.
spinlane_status spinlane_engine_address(const struct spinlane_engine *engine,
                                        char *text,
                                        size_t capacity,
                                        size_t *len);

// How often peers have raised this signal. The bytes that it counts are visible to the caller.
spinlane_status spinlane_engine_signal(const struct spinlane_engine *engine,
                                       uint32_t number,
                                       uint64_t *value);

// A snapshot of the metrics, in Prometheus's text format. The next one may be longer.
spinlane_status spinlane_engine_metrics(const struct spinlane_engine *engine,
                                        char *text,
                                        size_t capacity,
                                        size_t *len);

// Allocates a region of zeroed memory. Peers on this host copy straight out of such memory.
spinlane_status spinlane_region_allocate(const struct spinlane_engine *engine,
                                         uint64_t len,
                                         int32_t place,
                                         struct spinlane_region **region);

// Makes a region of the caller's host or GPU memory. `flags` is 0 or `SPINLANE_REGISTER_*`.
//
// The memory must stay valid until `release(context)`, which is called exactly once: when the
// region, its grants and its operations have all gone, or at once if this call fails. `release`
// may be null for memory that outlives the engine.
spinlane_status spinlane_region_register(const struct spinlane_engine *engine,
                                         const void *data,
                                         uint64_t len,
                                         uint32_t flags,
                                         spinlane_release release,
                                         void *context,
                                         struct spinlane_region **region);

// As `spinlane_region_register`, for `count` segments that are all host memory or all on one GPU.
//
// The region's offsets are those of the segments laid end to end. The list is copied.
spinlane_status spinlane_region_register_segments(const struct spinlane_engine *engine,
                                                  const struct spinlane_segment *segments,
                                                  size_t count,
                                                  uint32_t flags,
                                                  spinlane_release release,
                                                  void *context,
                                                  struct spinlane_region **region);

// Makes a new handle of `region` with `count` more segments at its end. Only these are registered.
//
// The old handle keeps its length, and its grants and operations go on until all handles are closed.
// `release` is as for `spinlane_region_register`.
spinlane_status spinlane_region_grow(const struct spinlane_engine *engine,
                                     const struct spinlane_region *region,
                                     const struct spinlane_segment *segments,
                                     size_t count,
                                     spinlane_release release,
                                     void *context,
                                     struct spinlane_region **longer);

// Describes a region.
spinlane_status spinlane_region_describe(const struct spinlane_region *region,
                                         struct spinlane_memory_info *info);

// Why the engine's NICs cannot reach the region directly. The text is empty if they can, or if
// there are none.
spinlane_status spinlane_region_nic_refusal(const struct spinlane_region *region,
                                            char *text,
                                            size_t capacity,
                                            size_t *len);

// Copies bytes of a region out to host memory, and returns once they are there.
spinlane_status spinlane_region_read(const struct spinlane_region *region,
                                     uint64_t offset,
                                     void *into,
                                     size_t len);

// Copies bytes of host memory into a region, and returns once they are there.
spinlane_status spinlane_region_write(const struct spinlane_region *region,
                                      uint64_t offset,
                                      const void *from,
                                      size_t len);

// Allocates a pool of zeroed buffers.
spinlane_status spinlane_pool_allocate(const struct spinlane_engine *engine,
                                       size_t slots,
                                       size_t slot_bytes,
                                       int32_t place,
                                       struct spinlane_pool **pool);

// Cuts the caller's host or GPU memory into as many buffers as fit. `release` is as for
// `spinlane_region_register`.
spinlane_status spinlane_pool_register(const struct spinlane_engine *engine,
                                       void *data,
                                       uint64_t len,
                                       size_t slot_bytes,
                                       spinlane_release release,
                                       void *context,
                                       struct spinlane_pool **pool);

// Leases a buffer, or returns `SPINLANE_ERR_POOL_EMPTY`.
spinlane_status spinlane_pool_take(const struct spinlane_pool *pool,
                                   struct spinlane_buffer **buffer);

// Describes a buffer. Its bytes are the caller's until it is submitted or closed.
spinlane_status spinlane_buffer_describe(const struct spinlane_buffer *buffer,
                                         struct spinlane_memory_info *info);

// Connects to the engine that listens at "host:port", and keeps trying while nobody does.
spinlane_status spinlane_engine_connect(const struct spinlane_engine *engine,
                                        const char *address,
                                        uint64_t timeout_ns,
                                        struct spinlane_peer **peer);

// The next peer that has connected to this engine, or `SPINLANE_ERR_TIMED_OUT`.
spinlane_status spinlane_engine_accept(const struct spinlane_engine *engine,
                                       uint64_t timeout_ns,
                                       struct spinlane_peer **peer);

// The engine's connection to itself.
spinlane_status spinlane_engine_myself(const struct spinlane_engine *engine,
                                       struct spinlane_peer **peer);

// A new handle of the peer that a completion or an event names, or `SPINLANE_ERR_PEER_LOST`.
spinlane_status spinlane_engine_peer(const struct spinlane_engine *engine,
                                     uint64_t id,
                                     struct spinlane_peer **peer);

// Takes the oldest event, or returns `SPINLANE_PENDING` if none comes in time.
spinlane_status spinlane_engine_next_event(const struct spinlane_engine *engine,
                                           uint64_t timeout_ns,
                                           struct spinlane_peer_event *event);

// Describes a peer.
spinlane_status spinlane_peer_describe(const struct spinlane_peer *peer,
                                       struct spinlane_peer_info *info);

// Ends the connection. Its operations fail, and on return its grants have ended. The handle stays
// open.
spinlane_status spinlane_peer_disconnect(const struct spinlane_peer *peer);

// Gives the peer some of `SPINLANE_RIGHT_*` to a range of a region. `len` may be `SPINLANE_REST`.
// It registers nothing and makes no system call, so make one for each request.
spinlane_status spinlane_peer_grant(const struct spinlane_peer *peer,
                                    const struct spinlane_region *region,
                                    uint64_t offset,
                                    uint64_t len,
                                    uint32_t rights,
                                    struct spinlane_grant **grant);

// Revokes the grant, and returns `SPINLANE_OK` once no byte of it can land. It needs no port, and
// works in every state of the peer and the engine. `SPINLANE_PENDING` means that the time ran out:
// the revocation goes on, so call again before reusing the memory. The handle stays open.
spinlane_status spinlane_grant_revoke(const struct spinlane_grant *grant, uint64_t timeout_ns);

// As `spinlane_grant_revoke`, for every grant that was ever made of the region, those whose handles
// were closed too. New grants of it are refused from now on. The handle stays open.
spinlane_status spinlane_region_revoke(const struct spinlane_region *region, uint64_t timeout_ns);

// The number by which events name the grant.
spinlane_status spinlane_grant_id(const struct spinlane_grant *grant, uint64_t *id);

// The grant's descriptor, which the peer imports. It takes 68 bytes, and 12 more for each NIC.
spinlane_status spinlane_grant_descriptor(const struct spinlane_grant *grant,
                                          void *bytes,
                                          size_t capacity,
                                          size_t *len);

// The grant's descriptor as text, which needs no escaping in JSON or a URL.
spinlane_status spinlane_grant_descriptor_text(const struct spinlane_grant *grant,
                                               char *text,
                                               size_t capacity,
                                               size_t *len);

// Turns a descriptor that this peer made for us into something that operations can name.
spinlane_status spinlane_peer_import(const struct spinlane_peer *peer,
                                     const void *bytes,
                                     size_t len,
                                     struct spinlane_remote **remote);

// As `spinlane_peer_import`, for the text form.
spinlane_status spinlane_peer_import_text(const struct spinlane_peer *peer,
                                          const char *descriptor,
                                          struct spinlane_remote **remote);

// Describes a peer's memory.
spinlane_status spinlane_remote_describe(const struct spinlane_remote *remote,
                                         struct spinlane_remote_info *info);

// Starts `spinlane_engine_connect` in the background, and returns at once.
spinlane_status spinlane_engine_start_connect(const struct spinlane_engine *engine,
                                              const char *address,
                                              uint64_t timeout_ns,
                                              struct spinlane_connecting **connecting);

// Gives what `spinlane_engine_connect` would have, as often as it is asked, with a new handle each
// time. Returns `SPINLANE_PENDING` if the attempt goes on after this wait. A timeout of 0 only polls.
spinlane_status spinlane_connecting_wait(const struct spinlane_connecting *connecting,
                                         uint64_t timeout_ns,
                                         struct spinlane_peer **peer);

// As `spinlane_engine_peer`, but also for the last 4,096 peers that were lost.
spinlane_status spinlane_engine_known_peer(const struct spinlane_engine *engine,
                                           uint64_t id,
                                           struct spinlane_peer **peer);

// Returns `SPINLANE_OK` if a message of this peer waits for a receive, and else `SPINLANE_PENDING`.
// It may lag by a moment, so follow it with a receive that has `SPINLANE_NO_WAIT`.
spinlane_status spinlane_peer_has_message(const struct spinlane_peer *peer);

// The engine's file descriptor for `select`, `poll` and `epoll`. It becomes readable when an
// operation of any port ends, a message arrives with no receive posted, there is an event or a peer
// to accept, or a background connection or a revocation ends. It starts out readable.
//
// Do not read or close it: it is the engine's, until that is closed. An inline engine has none.
spinlane_status spinlane_engine_notifier(const struct spinlane_engine *engine, int *fd);

// Makes that descriptor unreadable until the next news. First clear it, then take all that is there.
spinlane_status spinlane_engine_clear_notifier(const struct spinlane_engine *engine);

// Makes the plan that copies page `source[i]` to page `destination[i]`, in every layer.
spinlane_status spinlane_plan_pages(const struct spinlane_pages *layout,
                                    const uint32_t *source,
                                    const uint32_t *destination,
                                    size_t count,
                                    struct spinlane_plan **plan);

// Makes the plan that copies each range.
spinlane_status spinlane_plan_ranges(const struct spinlane_range *ranges,
                                     size_t count,
                                     struct spinlane_plan **plan);

// Makes the part of a plan that lies in layers `first` to `end - 1`. It shares the page numbers.
spinlane_status spinlane_plan_layers(const struct spinlane_plan *plan,
                                     uint32_t first,
                                     uint32_t end,
                                     struct spinlane_plan **part);

// How many bytes the plan moves.
spinlane_status spinlane_plan_bytes(const struct spinlane_plan *plan, uint64_t *bytes);

// Makes the point after all the work that is in the stream now. Here and below, `stream` is a
// `CUstream` or `cudaStream_t` of that GPU's primary context, or null for its default stream.
spinlane_status spinlane_event_record(uint32_t gpu, void *stream, struct spinlane_event **event);

// Names a `CUevent` or `cudaEvent_t` that the caller has recorded. The caller keeps it live, and
// out of any graph capture, until every operation that waits for it has completed.
spinlane_status spinlane_event_wrap(uint32_t gpu, void *cuda_event, struct spinlane_event **event);

// Makes a counter at 0. It needs no GPU.
spinlane_status spinlane_trigger_new(struct spinlane_trigger **trigger);

// How often it has been raised, by the host and by the GPU together.
spinlane_status spinlane_trigger_value(const struct spinlane_trigger *trigger, uint64_t *value);

// Adds 1 now.
spinlane_status spinlane_trigger_bump(const struct spinlane_trigger *trigger);

// Adds 1 once the work that is in the stream now has finished. A graph can capture it.
spinlane_status spinlane_trigger_bump_on(const struct spinlane_trigger *trigger,
                                         uint32_t gpu,
                                         void *stream);

// The device address of a `uint64_t` through which a kernel raises the counter: with
// `__threadfence_system()` after its data, and then `atomicAdd`. It is good until the close.
spinlane_status spinlane_trigger_address(const struct spinlane_trigger *trigger,
                                         uint32_t gpu,
                                         uint64_t *address);

// Makes a latch. Each operation that names it releases it once, and the nth hold ends at the nth
// release. A hold gives up after `timeout_ns`, for which 0 stands for a minute. It needs no GPU.
spinlane_status spinlane_latch_new(uint64_t timeout_ns, struct spinlane_latch **latch);

// Makes the work that enters the stream after this call wait for one more release. It does not
// block, and a graph can capture it.
spinlane_status spinlane_latch_hold(const struct spinlane_latch *latch, uint32_t gpu, void *stream);

// How many operations that name it have ended.
spinlane_status spinlane_latch_releases(const struct spinlane_latch *latch, uint64_t *releases);

// Returns the first fault of an operation or a hold since the latch was made or cleared.
spinlane_status spinlane_latch_status(const struct spinlane_latch *latch);

// Forgets a fault. Call it when no operation that names the latch is in flight.
spinlane_status spinlane_latch_clear(const struct spinlane_latch *latch);

// The device address of a `uint32_t` that is 0 unless there is a fault. It is good until the close.
spinlane_status spinlane_latch_status_address(const struct spinlane_latch *latch,
                                              uint32_t gpu,
                                              uint64_t *address);

// Makes a port with room for `depth` operations at a time.
spinlane_status spinlane_port_open(const struct spinlane_engine *engine,
                                   size_t depth,
                                   struct spinlane_port **port);

// How many more operations the port can take now.
spinlane_status spinlane_port_room(struct spinlane_port *port, size_t *room);

// Starts an operation, which then completes exactly once. After an error nothing has started.
spinlane_status spinlane_submit(struct spinlane_port *port,
                                const struct spinlane_op *op,
                                spinlane_token *token);

// Starts an array of writes from regions, to any peers: all or none, with one token. They take
// `count + 1` slots of the port. The completion has the first fault, or the total of their bytes.
spinlane_status spinlane_scatter(struct spinlane_port *port,
                                 const struct spinlane_op *writes,
                                 size_t count,
                                 uint64_t tag,
                                 spinlane_token *token);

// Collects an operation's completion, and returns its status: `SPINLANE_OK` or a fault. Returns
// `SPINLANE_PENDING` if it has not ended. Here and below, `completion` may be null; a buffer then
// goes back to its pool.
spinlane_status spinlane_poll(struct spinlane_port *port,
                              spinlane_token token,
                              struct spinlane_completion *completion);

// As `spinlane_poll`, but waits for at most this long.
spinlane_status spinlane_wait(struct spinlane_port *port,
                              spinlane_token token,
                              uint64_t timeout_ns,
                              struct spinlane_completion *completion);

// As `spinlane_wait`, for whichever operation of the port ends next. A timeout of 0 only polls.
spinlane_status spinlane_next(struct spinlane_port *port,
                              uint64_t timeout_ns,
                              struct spinlane_completion *completion);

// As `spinlane_wait`, for the first of these operations that has ended.
spinlane_status spinlane_wait_any(struct spinlane_port *port,
                                  const spinlane_token *tokens,
                                  size_t count,
                                  uint64_t timeout_ns,
                                  struct spinlane_completion *completion);

// Returns `SPINLANE_OK` once all of these operations have ended, well or badly, or else
// `SPINLANE_PENDING`. It collects nothing: `spinlane_poll` then does so at once.
spinlane_status spinlane_wait_all(struct spinlane_port *port,
                                  const spinlane_token *tokens,
                                  size_t count,
                                  uint64_t timeout_ns);

// Asks for an operation to end early. It still completes, once its memory is quiet: as
// `SPINLANE_FAULT_CANCELLED`, or with its real outcome if the cancel came too late.
spinlane_status spinlane_cancel(struct spinlane_port *port, spinlane_token token);

// Does it, and returns once the CPU and later GPU work see the result.
spinlane_status spinlane_local_copy_run(const struct spinlane_local_copy *local);

// Puts it into the stream, and keeps both regions' memory alive until it is done.
spinlane_status spinlane_local_copy_run_on(const struct spinlane_local_copy *local,
                                           uint32_t gpu,
                                           void *stream);

#ifdef __cplusplus
} // extern "C"
#endif // __cplusplus

#endif /* SPINLANE_H */
