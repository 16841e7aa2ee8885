//! The real rings as a crate of their own, with a function for each place that has a barrier.

#![allow(warnings)]

extern crate self as bitflags;
extern crate self as libc;

pub const ENOMEM: i32 = 12;

/// Enough of its namesake for `work.rs`.
#[macro_export]
macro_rules! bitflags {
    ($($(#[$a:meta])* $v:vis struct $t:ident: u32 { $($(#[$b:meta])* const $c:ident = $n:expr;)* })*) => {$(
        $(#[$a])* $v struct $t(u32);
        impl $t {
            $(pub const $c: Self = Self($n);)*
            pub const fn empty() -> Self { Self(0) }
            pub fn contains(self, other: Self) -> bool { self.0 & other.0 == other.0 }
        }
    )*};
}

#[path = "../../src/sys"]
mod sys {
    pub mod copy {
        pub use std::ptr::copy as copy_shared;
        pub unsafe fn copy_shared_word(from: *const u8, to: *mut u8) {
            unsafe { std::ptr::copy(from, to, 8) }
        }
    }

    pub mod verbs {
        pub mod work;

        pub mod mlx5 {
            mod barrier;
            mod completions;
            mod doorbell;
            mod receive;
            mod send;
            mod wqe;

            use super::work::{Completion, ReceiveRequest};

            #[unsafe(no_mangle)]
            unsafe fn plain_doorbell(doorbell: &mut doorbell::Doorbell, end: u16, wqe: *const u8) {
                unsafe { doorbell.ring(end, wqe, 0) }
            }

            #[unsafe(no_mangle)]
            unsafe fn blueflame(words: *mut u32, register: *mut u8, turn: doorbell::Turn, wqe: *const u8) {
                let mut doorbell = unsafe { doorbell::Doorbell::new(words, register, 256, turn) };
                unsafe { doorbell.ring(1, wqe, 1) };
                std::mem::forget(doorbell);
            }

            #[unsafe(no_mangle)]
            unsafe fn others(
                cq: &mut completions::CompletionRing,
                pairs: &mut [completions::QueuePair],
                chain: *const ReceiveRequest,
                to: &mut [Completion],
                events: u32,
            ) -> (bool, Option<usize>) {
                cq.arm(events);
                unsafe { (pairs[0].receive.post(chain), cq.poll(pairs, to)) }
            }
        }
    }
}
