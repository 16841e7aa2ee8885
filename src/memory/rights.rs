//! The rights of a grant. Plain data.

use std::fmt;
use std::ops::{BitOr, BitOrAssign};

bitflags::bitflags! {
    #[derive(Clone, Copy, PartialEq, Eq, Hash)]
    struct Bits: u8 {
        const READ = 1;
        const WRITE = 2;
        const ATOMIC = 4;
    }
}

/// What a grant lets its peer do. Join them with `|`: `Rights::READ | Rights::WRITE`.
// A wrapper, so that neither the bits nor all that bitflags generates is promised.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rights(Bits);

impl Rights {
    /// Nothing.
    pub const NONE: Self = Self(Bits::empty());
    /// Read the memory.
    pub const READ: Self = Self(Bits::READ);
    /// Write the memory.
    pub const WRITE: Self = Self(Bits::WRITE);
    /// Add to, and compare and swap, its aligned 64-bit words. Host memory only.
    pub const ATOMIC: Self = Self(Bits::ATOMIC);

    /// Whether these include all of `other`.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0.contains(other.0)
    }

    /// The same as `|`, for a constant.
    #[inline]
    #[must_use]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0.union(other.0))
    }

    #[cfg(all(any(test, feature = "testkit"), not(spinlane_loom)))]
    pub(crate) fn all() -> Self {
        Self(Bits::all())
    }

    /// Whether a peer that has them can change the memory.
    pub(crate) fn may_change(self) -> bool {
        self.0.intersects(Bits::WRITE | Bits::ATOMIC)
    }

    pub(crate) fn bits(self) -> u8 {
        self.0.bits()
    }

    pub(crate) fn from_bits(bits: u8) -> Option<Self> {
        Bits::from_bits(bits).map(Self)
    }

    #[inline]
    pub(crate) fn from_bits_truncate(bits: u8) -> Self {
        Self(Bits::from_bits_truncate(bits))
    }
}

impl BitOr for Rights {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        self.union(other)
    }
}

impl BitOrAssign for Rights {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl fmt::Debug for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::NONE {
            return f.write_str("NONE");
        }
        bitflags::parser::to_writer(&self.0, f)
    }
}
