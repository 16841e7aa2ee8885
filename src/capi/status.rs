//! The status codes. A code keeps its number for ever.

/// `SPINLANE_OK`, `SPINLANE_PENDING`, an error or a fault. After an error (`SPINLANE_ERR_*`) nothing
/// has started and nothing was collected. A fault (`SPINLANE_FAULT_*`) ends an operation that did
/// start. Later releases may add to both.
pub type spinlane_status = i32;

/// It succeeded.
pub const SPINLANE_OK: spinlane_status = 0;
/// Nothing has ended yet. That is no completion: an operation goes on using its memory.
pub const SPINLANE_PENDING: spinlane_status = 1;

/// A handle is null.
pub const SPINLANE_ERR_NULL_HANDLE: spinlane_status = -1;
/// A handle was closed, or is a buffer that moved into an operation.
pub const SPINLANE_ERR_CLOSED_HANDLE: spinlane_status = -2;
/// A handle is of another kind, or is no handle at all.
pub const SPINLANE_ERR_WRONG_HANDLE: spinlane_status = -3;
/// Another thread is in a call on this port, builder or buffer.
pub const SPINLANE_ERR_BUSY: spinlane_status = -4;
/// The result does not fit. Its length has been stored.
pub const SPINLANE_ERR_TOO_SMALL: spinlane_status = -5;
/// A bug in spinlane ended the call.
pub const SPINLANE_ERR_PANIC: spinlane_status = -6;

/// An argument is out of range or contradicts another.
pub const SPINLANE_ERR_INVALID_INPUT: spinlane_status = -20;
/// A setting, from the builder, a file or the environment, is not valid.
pub const SPINLANE_ERR_CONFIG: spinlane_status = -21;
/// The named NIC or GPU, or its driver, is not there.
pub const SPINLANE_ERR_NO_DEVICE: spinlane_status = -22;
/// A core is outside the set that this process may run on.
pub const SPINLANE_ERR_CORE_NOT_ALLOWED: spinlane_status = -23;
/// The locked-memory limit is too low.
pub const SPINLANE_ERR_LOCKED_MEMORY: spinlane_status = -24;
/// Host or GPU memory ran out.
pub const SPINLANE_ERR_OUT_OF_MEMORY: spinlane_status = -25;
/// A descriptor is malformed, or is for another engine or connection.
pub const SPINLANE_ERR_BAD_DESCRIPTOR: spinlane_status = -26;
/// This build, device or kind of memory cannot do it.
pub const SPINLANE_ERR_UNSUPPORTED: spinlane_status = -27;
/// A stated limit was reached.
pub const SPINLANE_ERR_LIMIT: spinlane_status = -28;
/// The peer cannot be reached, or shares no transport with this engine.
pub const SPINLANE_ERR_CONNECT: spinlane_status = -29;
/// The peer did not prove that it may connect, or refused our proof.
pub const SPINLANE_ERR_AUTH: spinlane_status = -30;
/// The peer has gone.
pub const SPINLANE_ERR_PEER_LOST: spinlane_status = -31;
/// The time ran out.
pub const SPINLANE_ERR_TIMED_OUT: spinlane_status = -32;
/// The engine has shut down.
pub const SPINLANE_ERR_CLOSED: spinlane_status = -33;
/// The CUDA driver reported an error.
pub const SPINLANE_ERR_GPU: spinlane_status = -34;
/// libibverbs reported an error.
pub const SPINLANE_ERR_VERBS: spinlane_status = -35;
/// The operating system reported an error.
pub const SPINLANE_ERR_OS: spinlane_status = -36;

/// Back-pressure: every slot of the port is taken. Collect a completion and submit again.
pub const SPINLANE_ERR_FULL: spinlane_status = -100;
/// Back-pressure: every slot of the pool is leased.
pub const SPINLANE_ERR_POOL_EMPTY: spinlane_status = -101;
/// The operation reaches past the end of the local memory.
pub const SPINLANE_ERR_LOCAL_RANGE: spinlane_status = -102;
/// The operation reaches past the end of the remote region.
pub const SPINLANE_ERR_REMOTE_RANGE: spinlane_status = -103;
/// The grant does not allow this operation.
pub const SPINLANE_ERR_MISSING_RIGHTS: spinlane_status = -104;
/// The destination was registered as read-only.
pub const SPINLANE_ERR_READ_ONLY: spinlane_status = -105;
/// The token's completion was already collected.
pub const SPINLANE_ERR_STALE_TOKEN: spinlane_status = -106;
/// The token comes from another port.
pub const SPINLANE_ERR_FOREIGN_TOKEN: spinlane_status = -107;
/// A region, buffer, peer or grant comes from another engine.
pub const SPINLANE_ERR_FOREIGN_HANDLE: spinlane_status = -108;
/// More bytes than a submission can carry by copy.
pub const SPINLANE_ERR_TOO_LONG: spinlane_status = -109;
/// The signal's number is not below the receiver's count of signals.
pub const SPINLANE_ERR_UNKNOWN_SIGNAL: spinlane_status = -110;
/// An offset or length is no multiple of the element's size.
pub const SPINLANE_ERR_MISALIGNED: spinlane_status = -111;
/// The operation needs host memory.
pub const SPINLANE_ERR_NEEDS_HOST_MEMORY: spinlane_status = -112;
/// A scatter cannot hand buffers back, so its writes come from regions.
pub const SPINLANE_ERR_NEEDS_REGION: spinlane_status = -113;
/// A receive that waits for an event or a trigger must name its peer or keep its place.
pub const SPINLANE_ERR_NEEDS_PEER: spinlane_status = -114;
/// The handle was inherited through `fork`.
pub const SPINLANE_ERR_FORKED: spinlane_status = -115;
/// The memory of a message lies in more than one segment of its region.
pub const SPINLANE_ERR_SPANS_SEGMENTS: spinlane_status = -116;

/// The caller cancelled it.
pub const SPINLANE_FAULT_CANCELLED: spinlane_status = -200;
/// Its own deadline passed, or it made no progress for the engine's default deadline.
pub const SPINLANE_FAULT_TIMED_OUT: spinlane_status = -201;
/// The grant was revoked, or never existed.
pub const SPINLANE_FAULT_REVOKED: spinlane_status = -202;
/// The target found the rights or the bounds of the grant exceeded.
pub const SPINLANE_FAULT_DENIED: spinlane_status = -203;
/// The next message does not fit, and stays queued. The detail is its length.
pub const SPINLANE_FAULT_TOO_SHORT: spinlane_status = -204;
/// The next message is no whole number of elements to reduce. It stays queued.
pub const SPINLANE_FAULT_MISALIGNED: spinlane_status = -205;
/// The sender gave the message up after part of it had arrived.
pub const SPINLANE_FAULT_ABANDONED: spinlane_status = -206;
/// Every path that could carry the operation was forbidden.
pub const SPINLANE_FAULT_PATH_FORBIDDEN: spinlane_status = -207;
/// Either side closed the connection, or the peer's process ended.
pub const SPINLANE_FAULT_PEER_CLOSED: spinlane_status = -208;
/// The peer sent no heartbeat for the peer timeout.
pub const SPINLANE_FAULT_PEER_SILENT: spinlane_status = -209;
/// The peer sent something that the protocol does not allow.
pub const SPINLANE_FAULT_PROTOCOL: spinlane_status = -210;
/// No link to the peer works. The engine rebuilds it when it can.
pub const SPINLANE_FAULT_LINK_DOWN: spinlane_status = -211;
/// A revocation went unconfirmed for the grace period, so the links were cut.
pub const SPINLANE_FAULT_SHUT_OUT: spinlane_status = -212;
/// The NIC failed a work request. The detail is `vendor_err << 32 | ibv_wc_status`.
pub const SPINLANE_FAULT_VERBS: spinlane_status = -213;
/// The CUDA driver failed a copy or a kernel. The detail is the `CUresult`.
pub const SPINLANE_FAULT_GPU: spinlane_status = -214;
/// A system call on the link failed. The detail is the error number.
pub const SPINLANE_FAULT_OS: spinlane_status = -215;
/// The peer failed on its side, in its GPU or its driver.
pub const SPINLANE_FAULT_REMOTE: spinlane_status = -216;
/// The engine shut down.
pub const SPINLANE_FAULT_SHUTDOWN: spinlane_status = -217;
/// The poller panicked.
pub const SPINLANE_FAULT_PANICKED: spinlane_status = -218;
/// A device could not be shown to have finished with the memory, which is never released.
pub const SPINLANE_FAULT_LEAKED: spinlane_status = -219;
