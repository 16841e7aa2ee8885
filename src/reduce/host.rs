//! Reductions on the CPU.
//!
//! Each is a plain loop with no branch in its body, which the compiler vectorises: once for the
//! build's own target, and once for AVX2. Only the conversions of `f16` are written by hand.

use std::mem::MaybeUninit;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Element, Reduce};
use crate::sys::copy::{LINE_BYTES, copy_shared, prefetch, with_default_float_mode};
#[cfg(target_arch = "x86_64")]
use crate::sys::copy::{VECTOR_BYTES, load_shared_avx, store_shared_avx};

/// Each step of this many bytes first asks for those that lie `AHEAD_BYTES` further on.
const STEP_BYTES: usize = 512;
const AHEAD_BYTES: usize = 2048;

/// Combines each element of `source` into the same one of `destination`.
///
/// # Safety
///
/// `len` bytes are readable at `source` and writable at `destination`, at any alignment. They are
/// a whole number of elements. The two ranges are the same or do not overlap.
pub(crate) unsafe fn combine(
    how: (Reduce, Element),
    source: *const u8,
    destination: *mut u8,
    len: usize,
) {
    debug_assert!(len.is_multiple_of(how.1.size()));
    let operands = Operands { source, destination, len, has_avx: false };
    with_default_float_mode(|| {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            // SAFETY: The CPU has both features.
            return unsafe { avx2::combine(how, operands) };
        }
        portable(how, operands);
    });
}

/// The arguments of a [`combine`], whose caller vouches for them.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    source: *const u8,
    destination: *mut u8,
    len: usize,
    /// Set only where the code is built for it, so that it is a constant in every loop.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    has_avx: bool,
}

impl Operands {
    /// # Safety
    ///
    /// The slices outlive its use.
    #[cfg(test)]
    pub unsafe fn new(source: &[u8], destination: &mut [u8]) -> Self {
        assert_eq!(source.len(), destination.len());
        Self {
            source: source.as_ptr(),
            destination: destination.as_mut_ptr(),
            len: source.len(),
            has_avx: false,
        }
    }

    /// Applies `pair` to every whole `T`, which is plain data, and returns what is left.
    #[inline(always)]
    fn each<T>(self, pair: impl Fn(T, T) -> T + Copy) -> Self {
        let (source, destination) = (self.source.cast::<T>(), self.destination.cast::<T>());
        let count = self.len / size_of::<T>();
        let mut done = 0;
        while done < count {
            // The longer loops keep too few loads in flight to fill the memory bus by themselves.
            for line in 0..STEP_BYTES / LINE_BYTES {
                let ahead = done * size_of::<T>() + AHEAD_BYTES + line * LINE_BYTES;
                prefetch(self.source.wrapping_add(ahead));
                prefetch(self.destination.wrapping_add(ahead));
            }
            let end = count.min(done + STEP_BYTES / size_of::<T>());
            #[cfg(target_arch = "x86_64")]
            if self.has_avx && size_of::<T>() <= VECTOR_BYTES {
                let lanes = VECTOR_BYTES / size_of::<T>();
                while done + lanes <= end {
                    let (from, to) = (source.wrapping_add(done), destination.wrapping_add(done));
                    // SAFETY: The elements lie within `len`, and the CPU has the feature.
                    unsafe {
                        on_copies::<T, VECTOR_BYTES>(
                            (from, to, lanes),
                            #[inline(always)]
                            |from, to, _| load_shared_avx(from, to),
                            #[inline(always)]
                            |from, to, _| store_shared_avx(from, to),
                            pair,
                        );
                    }
                    done += lanes;
                }
            }
            if done < end {
                // SAFETY: The elements lie within `len`, and fit in a step.
                unsafe {
                    let copy = |from, to, len| copy_shared(from, to, len);
                    let rest = (source.add(done), destination.add(done), end - done);
                    on_copies::<T, STEP_BYTES>(rest, copy, copy, pair);
                }
            }
            done = end;
        }
        Self {
            source: source.wrapping_add(count).cast(),
            destination: destination.wrapping_add(count).cast(),
            len: self.len % size_of::<T>(),
            ..self
        }
    }
}

/// Applies `pair` to private copies of `count` elements, since others may be writing both sides.
///
/// # Safety
///
/// The elements fit in `BYTES`, and any bits are a valid `T`. `load` and `store` copy as many bytes
/// as they are asked to, from and to those elements.
#[inline(always)]
unsafe fn on_copies<T, const BYTES: usize>(
    (source, destination, count): (*const T, *mut T, usize),
    load: impl Fn(*const u8, *mut u8, usize),
    store: impl Fn(*const u8, *mut u8, usize),
    pair: impl Fn(T, T) -> T,
) {
    #[repr(align(32))]
    struct Private<const BYTES: usize>(MaybeUninit<[u8; BYTES]>);

    let (mut theirs, mut ours) =
        (Private::<BYTES>(MaybeUninit::uninit()), Private::<BYTES>(MaybeUninit::uninit()));
    let (from, to) = (theirs.0.as_mut_ptr().cast::<T>(), ours.0.as_mut_ptr().cast::<T>());
    load(source.cast(), from.cast(), count * size_of::<T>());
    load(destination.cast_const().cast(), to.cast(), count * size_of::<T>());
    for index in 0..count {
        // SAFETY: Both copies have just been filled, and are aligned for every `T` here.
        unsafe { to.add(index).write(pair(to.add(index).read(), from.add(index).read())) };
    }
    store(to.cast_const().cast(), destination.cast(), count * size_of::<T>());
}

#[inline(never)]
pub(super) fn portable(how: (Reduce, Element), operands: Operands) {
    any_target(how, Operands { has_avx: false, ..operands });
}

#[inline(always)]
fn any_target((reduce, element): (Reduce, Element), operands: Operands) {
    match element {
        Element::F32 => run::<f32>(reduce, operands),
        Element::F64 => run::<f64>(reduce, operands),
        Element::F16 => {
            let rest = run::<Halves<64>>(reduce, operands);
            run::<Halves<1>>(reduce, rest)
        }
        Element::Bf16 => {
            let rest = run::<Bf16Pair>(reduce, operands);
            rest.each(|a: u16, b| {
                Lanes::pair(reduce, Bf16Pair(a.into()), Bf16Pair(b.into())).0 as u16
            })
        }
        Element::I8 => run::<i8>(reduce, operands),
        Element::I32 => run::<i32>(reduce, operands),
        Element::I64 => run::<i64>(reduce, operands),
        Element::U8 => run::<u8>(reduce, operands),
        Element::U32 => run::<u32>(reduce, operands),
        Element::U64 => run::<u64>(reduce, operands),
    };
}

/// One element or several, as they lie in memory.
trait Lanes: Copy {
    fn pair(reduce: Reduce, a: Self, b: Self) -> Self;
}

/// Chooses the reduction outside the loop.
#[inline(always)]
fn run<T: Lanes>(reduce: Reduce, operands: Operands) -> Operands {
    match reduce {
        Reduce::Sum => operands.each(
            #[inline(always)]
            |a, b| T::pair(Reduce::Sum, a, b),
        ),
        Reduce::Product => operands.each(
            #[inline(always)]
            |a, b| T::pair(Reduce::Product, a, b),
        ),
        Reduce::Min => operands.each(
            #[inline(always)]
            |a, b| T::pair(Reduce::Min, a, b),
        ),
        Reduce::Max => operands.each(
            #[inline(always)]
            |a, b| T::pair(Reduce::Max, a, b),
        ),
    }
}

macro_rules! integer_lanes {
    ($($integer:ty),*) => {$(
        impl Lanes for $integer {
            #[inline(always)]
            fn pair(reduce: Reduce, a: Self, b: Self) -> Self {
                match reduce {
                    Reduce::Sum => a.wrapping_add(b),
                    Reduce::Product => a.wrapping_mul(b),
                    Reduce::Min => a.min(b),
                    Reduce::Max => a.max(b),
                }
            }
        }
    )*};
}

integer_lanes!(i8, i32, i64, u8, u32, u64);

macro_rules! float_lanes {
    ($($float:ty: $nan:literal),*) => {$(
        impl Lanes for $float {
            #[inline(always)]
            fn pair(reduce: Reduce, a: Self, b: Self) -> Self {
                // Comparing both ways round differs only for zeros of opposite sign, where
                // the two answers' sign bits then decide.
                let smaller = |a: Self, b: Self| if a < b { a } else { b }.to_bits();
                let larger = |a: Self, b: Self| if a > b { a } else { b }.to_bits();
                let (bits, is_nan) = match reduce {
                    Reduce::Sum => ((a + b).to_bits(), (a + b).is_nan()),
                    Reduce::Product => ((a * b).to_bits(), (a * b).is_nan()),
                    Reduce::Min => (smaller(a, b) | smaller(b, a), a.is_nan() | b.is_nan()),
                    Reduce::Max => (larger(a, b) & larger(b, a), a.is_nan() | b.is_nan()),
                };
                Self::from_bits(if is_nan { $nan } else { bits })
            }
        }
    )*};
}

// Rounding the canonical NaN of `f32` gives those of `f16` and `bf16`.
float_lanes!(f32: 0x7fc0_0000, f64: 0x7ff8_0000_0000_0000);

/// Two `bf16`, which a shift and a mask widen with no shuffle.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Bf16Pair(u32);

impl Lanes for Bf16Pair {
    #[inline(always)]
    fn pair(reduce: Reduce, Self(a): Self, Self(b): Self) -> Self {
        const HIGH: u32 = 0xffff_0000;
        Self(
            high_bf16(reduce, a & HIGH, b & HIGH) & HIGH
                | high_bf16(reduce, a << 16, b << 16) >> 16,
        )
    }
}

/// Combines two widened `bf16`. The rounded result is the high half of the answer.
#[inline(always)]
fn high_bf16(reduce: Reduce, a: u32, b: u32) -> u32 {
    let bits = f32::pair(reduce, f32::from_bits(a), f32::from_bits(b)).to_bits();
    match reduce {
        Reduce::Sum | Reduce::Product => bits + 0x7fff + (bits >> 16 & 1),
        Reduce::Min | Reduce::Max => bits,
    }
}

/// A run of `f16`, converted by whatever instructions the `half` crate finds.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Halves<const COUNT: usize>([f16; COUNT]);

impl<const COUNT: usize> Lanes for Halves<COUNT> {
    #[inline(always)]
    fn pair(reduce: Reduce, mut a: Self, b: Self) -> Self {
        let (mut wide_a, mut wide_b) = ([0.0; COUNT], [0.0; COUNT]);
        a.0.convert_to_f32_slice(&mut wide_a);
        b.0.convert_to_f32_slice(&mut wide_b);
        for (a, b) in wide_a.iter_mut().zip(wide_b) {
            *a = f32::pair(reduce, *a, b);
        }
        a.0.convert_from_f32_slice(&wide_a);
        a
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{Element, Lanes, Operands, Reduce, any_target, run};

    #[target_feature(enable = "avx2,f16c")]
    pub(super) fn combine((reduce, element): (Reduce, Element), mut operands: Operands) {
        operands.has_avx = true;
        if element == Element::F16 {
            operands = run::<EightHalves>(reduce, operands);
        }
        any_target((reduce, element), operands);
    }

    #[derive(Clone, Copy)]
    #[repr(transparent)]
    struct EightHalves(__m128i);

    impl Lanes for EightHalves {
        /// As for `f32`.
        #[inline(always)]
        fn pair(reduce: Reduce, a: Self, b: Self) -> Self {
            // SAFETY: Only `combine` above gets here, and it runs with AVX2 and F16C.
            unsafe {
                let (a, b) = (_mm256_cvtph_ps(a.0), _mm256_cvtph_ps(b.0));
                let value = match reduce {
                    Reduce::Sum => _mm256_add_ps(a, b),
                    Reduce::Product => _mm256_mul_ps(a, b),
                    Reduce::Min => _mm256_or_ps(_mm256_min_ps(a, b), _mm256_min_ps(b, a)),
                    Reduce::Max => _mm256_and_ps(_mm256_max_ps(a, b), _mm256_max_ps(b, a)),
                };
                let is_nan = match reduce {
                    Reduce::Sum | Reduce::Product => _mm256_cmp_ps::<_CMP_UNORD_Q>(value, value),
                    Reduce::Min | Reduce::Max => _mm256_cmp_ps::<_CMP_UNORD_Q>(a, b),
                };
                let nan = _mm256_castsi256_ps(_mm256_set1_epi32(0x7fc0_0000));
                Self(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_blendv_ps(
                    value, nan, is_nan,
                )))
            }
        }
    }
}
