//! How a failure reaches C: as a code, and as a message that the calling thread owns.

use std::cell::Cell;
use std::ffi::c_char;
use std::fmt;
use std::io::Write as _;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::status::*;
use crate::{Error, ErrorKind as Kind, Fault, Rejection};

/// A longer message is cut short.
const MESSAGE_BYTES: usize = 1024;

thread_local! {
    /// Of a fixed size, so that back-pressure allocates nothing and a thread's end frees nothing.
    static MESSAGE: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) };
}

/// A status other than success, whose message has been stored.
#[derive(Debug)]
pub(super) struct Failure(pub spinlane_status);

pub(super) type Outcome<T = ()> = Result<T, Failure>;

/// Not an error, so it leaves the last message alone.
pub(super) const PENDING: Failure = Failure(SPINLANE_PENDING);

#[cold]
pub(super) fn failure(status: spinlane_status, message: impl fmt::Display) -> Failure {
    let mut text = [0; MESSAGE_BYTES];
    // It fails only when the room is full.
    write!(&mut text[..MESSAGE_BYTES - 1], "{message}").ok();
    MESSAGE.set(text);
    Failure(status)
}

#[cold]
pub(super) fn invalid(message: impl fmt::Display) -> Failure {
    failure(SPINLANE_ERR_INVALID_INPUT, message)
}

/// Runs the body of an exported function. No panic passes it.
#[inline(always)]
pub(super) fn call(body: impl FnOnce() -> Outcome) -> spinlane_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => SPINLANE_OK,
        Ok(Err(Failure(status))) => status,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            failure(SPINLANE_ERR_PANIC, format_args!("spinlane panicked: {text}")).0
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        failure(status_of(error.kind()), error)
    }
}

impl From<Rejection> for Failure {
    fn from(rejection: Rejection) -> Self {
        failure(status_of(Kind::Rejected(rejection)), rejection)
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        failure(status_of(Kind::Fault(fault)), fault)
    }
}

/// Why this thread's last failure came about, and what to do about it. It covers errors, and faults
/// that the thread has collected. The text is good until the thread's next call.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_last_error() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast_const().cast())
}

/// The name of a status, such as "SPINLANE_ERR_FULL". It is never null, and is good for ever.
#[unsafe(no_mangle)]
pub extern "C" fn spinlane_status_name(status: spinlane_status) -> *const c_char {
    name_of(status).as_ptr().cast()
}

/// The match has no catch-all, so a new kind of failure does not compile until it has a code.
macro_rules! codes {
    ($($status:ident $(<= $kind:pat)?,)+) => {
        fn status_of(kind: Kind) -> spinlane_status {
            match kind {
                $($($kind => $status,)?)+
            }
        }

        /// With a NUL at its end.
        fn name_of(status: spinlane_status) -> &'static str {
            match status {
                $($status => concat!(stringify!($status), "\0"),)+
                _ => "unknown status\0",
            }
        }
    };
}

codes! {
    SPINLANE_OK,
    SPINLANE_PENDING,
    SPINLANE_ERR_NULL_HANDLE,
    SPINLANE_ERR_CLOSED_HANDLE,
    SPINLANE_ERR_WRONG_HANDLE,
    SPINLANE_ERR_BUSY,
    SPINLANE_ERR_TOO_SMALL,
    SPINLANE_ERR_PANIC,
    SPINLANE_ERR_INVALID_INPUT <= Kind::InvalidInput,
    SPINLANE_ERR_CONFIG <= Kind::Config,
    SPINLANE_ERR_NO_DEVICE <= Kind::NoDevice,
    SPINLANE_ERR_CORE_NOT_ALLOWED <= Kind::CoreNotAllowed,
    SPINLANE_ERR_LOCKED_MEMORY <= Kind::LockedMemory,
    SPINLANE_ERR_OUT_OF_MEMORY <= Kind::OutOfMemory,
    SPINLANE_ERR_BAD_DESCRIPTOR <= Kind::BadDescriptor,
    SPINLANE_ERR_UNSUPPORTED <= Kind::Unsupported,
    SPINLANE_ERR_LIMIT <= Kind::Limit,
    SPINLANE_ERR_CONNECT <= Kind::Connect,
    SPINLANE_ERR_AUTH <= Kind::Auth,
    SPINLANE_ERR_PEER_LOST <= Kind::PeerLost,
    SPINLANE_ERR_TIMED_OUT <= Kind::TimedOut,
    SPINLANE_ERR_CLOSED <= Kind::Closed | Kind::Rejected(Rejection::Closed),
    SPINLANE_ERR_GPU <= Kind::Gpu,
    SPINLANE_ERR_VERBS <= Kind::Verbs,
    SPINLANE_ERR_OS <= Kind::Os,
    SPINLANE_ERR_FULL <= Kind::Rejected(Rejection::Full),
    SPINLANE_ERR_POOL_EMPTY <= Kind::Rejected(Rejection::PoolEmpty),
    SPINLANE_ERR_LOCAL_RANGE <= Kind::Rejected(Rejection::LocalRange),
    SPINLANE_ERR_REMOTE_RANGE <= Kind::Rejected(Rejection::RemoteRange),
    SPINLANE_ERR_MISSING_RIGHTS <= Kind::Rejected(Rejection::MissingRights),
    SPINLANE_ERR_READ_ONLY <= Kind::Rejected(Rejection::ReadOnly),
    SPINLANE_ERR_STALE_TOKEN <= Kind::Rejected(Rejection::StaleToken),
    SPINLANE_ERR_FOREIGN_TOKEN <= Kind::Rejected(Rejection::ForeignToken),
    SPINLANE_ERR_FOREIGN_HANDLE <= Kind::Rejected(Rejection::ForeignHandle),
    SPINLANE_ERR_TOO_LONG <= Kind::Rejected(Rejection::TooLong),
    SPINLANE_ERR_UNKNOWN_SIGNAL <= Kind::Rejected(Rejection::UnknownSignal),
    SPINLANE_ERR_MISALIGNED <= Kind::Rejected(Rejection::Misaligned),
    SPINLANE_ERR_NEEDS_HOST_MEMORY <= Kind::Rejected(Rejection::NeedsHostMemory),
    SPINLANE_ERR_NEEDS_REGION <= Kind::Rejected(Rejection::NeedsRegion),
    SPINLANE_ERR_NEEDS_PEER <= Kind::Rejected(Rejection::NeedsPeer),
    SPINLANE_ERR_SPANS_SEGMENTS <= Kind::Rejected(Rejection::SpansSegments),
    SPINLANE_ERR_FORKED <= Kind::Rejected(Rejection::Forked),
    SPINLANE_FAULT_CANCELLED <= Kind::Fault(Fault::Cancelled),
    SPINLANE_FAULT_TIMED_OUT <= Kind::Fault(Fault::TimedOut),
    SPINLANE_FAULT_REVOKED <= Kind::Fault(Fault::Revoked),
    SPINLANE_FAULT_DENIED <= Kind::Fault(Fault::Denied),
    SPINLANE_FAULT_TOO_SHORT <= Kind::Fault(Fault::TooShort { .. }),
    SPINLANE_FAULT_MISALIGNED <= Kind::Fault(Fault::Misaligned),
    SPINLANE_FAULT_ABANDONED <= Kind::Fault(Fault::Abandoned),
    SPINLANE_FAULT_PATH_FORBIDDEN <= Kind::Fault(Fault::PathForbidden),
    SPINLANE_FAULT_PEER_CLOSED <= Kind::Fault(Fault::PeerClosed),
    SPINLANE_FAULT_PEER_SILENT <= Kind::Fault(Fault::PeerSilent),
    SPINLANE_FAULT_PROTOCOL <= Kind::Fault(Fault::Protocol),
    SPINLANE_FAULT_LINK_DOWN <= Kind::Fault(Fault::LinkDown),
    SPINLANE_FAULT_SHUT_OUT <= Kind::Fault(Fault::ShutOut),
    SPINLANE_FAULT_VERBS <= Kind::Fault(Fault::Verbs { .. }),
    // C has no `GpuPlan`, so it never meets the last two.
    SPINLANE_FAULT_GPU <= Kind::Fault(Fault::Gpu { .. } | Fault::OutOfRange | Fault::Overrun),
    SPINLANE_FAULT_OS <= Kind::Fault(Fault::Os { .. }),
    SPINLANE_FAULT_REMOTE <= Kind::Fault(Fault::Remote),
    SPINLANE_FAULT_SHUTDOWN <= Kind::Fault(Fault::Shutdown),
    SPINLANE_FAULT_PANICKED <= Kind::Fault(Fault::Panicked),
    SPINLANE_FAULT_LEAKED <= Kind::Fault(Fault::Leaked),
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message() -> String {
        let text = MESSAGE.get();
        std::ffi::CStr::from_bytes_until_nul(&text).unwrap().to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(call(|| panic!("at {}", message().len())), SPINLANE_ERR_PANIC);
        assert_eq!(message(), "spinlane panicked: at 0");
    }

    #[test]
    fn a_long_message_is_cut_short() {
        invalid("x".repeat(2 * MESSAGE_BYTES));
        assert_eq!(message(), "x".repeat(MESSAGE_BYTES - 1));
    }
}
