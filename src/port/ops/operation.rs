//! What all operations have in common.

use crate::port::completion::{Rejected, Token};
use crate::port::submit::Submitter;

/// Something that a [`Port`](crate::Port) can be given. Only this crate implements it.
pub trait Operation: Submit {}

/// It cannot be named outside the crate, which seals [`Operation`].
pub trait Submit {
    fn submit(self, port: Submitter<'_>) -> Result<Token, Rejected>;
}

/// The methods that set [`Options`](crate::port::args::Options), for a type with a field of that name.
macro_rules! options {
    (gated) => {
        options!();

        /// Starts only once the GPU work before this event has finished. Nothing else waits for it
        /// but later sends from the same port to the same peer. It replaces an earlier gate.
        pub fn after(mut self, event: &'a $crate::gpu::Event) -> Self {
            self.options.after = Some($crate::port::args::After::Event(event));
            self
        }

        /// As [`after`](Self::after), but starts once the trigger has reached `value`.
        pub fn after_trigger(mut self, trigger: &'a $crate::gpu::Trigger, value: u64) -> Self {
            self.options.after = Some($crate::port::args::After::Trigger(trigger, value));
            self
        }
    };
    () => {
        /// Fails it with [`Fault::TimedOut`](crate::Fault::TimedOut) unless it has ended this long
        /// after its submission. Like a cancel, that completes only once its memory is quiet.
        pub fn timeout(mut self, timeout: std::time::Duration) -> Self {
            self.options.timeout = Some(timeout);
            self
        }

        /// Releases the latch when it ends, well or badly, and with that a stream that waits on it.
        pub fn release(mut self, latch: &'a $crate::gpu::Latch) -> Self {
            self.options.latch = Some(latch);
            self
        }

        /// A number of the caller's choice, which comes back in the completion.
        #[inline]
        pub fn tag(mut self, tag: u64) -> Self {
            self.options.tag = tag;
            self
        }
    };
}
pub(super) use options;
