//! What the operating system's error numbers mean to a caller.

use std::{fmt, io};

use crate::error::{Error, ErrorKind};

impl Error {
    /// An error of the operating system.
    pub(crate) fn os(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let kind = match cause.kind() {
            io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ if is_out_of_descriptors(&cause) => {
                return Self::new(ErrorKind::Os, action, cause).remedy("raise ulimit -n");
            }
            _ => ErrorKind::Os,
        };
        Self::new(kind, action, cause)
    }
}

/// Whether a call failed because the process, or the machine, has no file descriptor free.
pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}
