//! Scalar types as the kernels see them. Everything here is free of branches, so that loops over it vectorise.

use bytemuck::{Pod, Zeroable};

/// A type that arithmetic is done in.
pub trait Number: Element<Wide = Self> {
    /// The identity of addition. For floats that is -0.0, as 0.0 + -0.0 loses the sign.
    const NOTHING: Self;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn divided(self, divisor: u32) -> Self;
    fn scaled(self, factor: f64) -> Self;
    fn finite(self) -> bool;
    fn to_f32(self) -> f32;
    fn from_f32(value: f32) -> Self;
}

/// A type that values are stored in.
pub trait Element: Pod {
    type Wide: Number;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;

    #[inline(always)]
    fn widen_all<const N: usize>(block: [Self; N]) -> [Self::Wide; N] {
        let mut wide = [Self::Wide::NOTHING; N];
        for lane in 0..N {
            wide[lane] = block[lane].widen();
        }
        wide
    }

    #[inline(always)]
    fn narrow_all<const N: usize>(wide: [Self::Wide; N]) -> [Self; N] {
        let mut block = [Self::zeroed(); N];
        for lane in 0..N {
            block[lane] = Self::narrow(wide[lane]);
        }
        block
    }
}

/// Reads and widens the `N` elements from position `at`. The bytes need no alignment.
#[inline(always)]
pub fn load<E: Element, const N: usize>(bytes: &[u8], at: usize) -> [E::Wide; N] {
    E::widen_all(bytemuck::pod_read_unaligned(&bytes[at * size_of::<E>()..][..N * size_of::<E>()]))
}

/// Writes `block` from position `at`.
#[inline(always)]
pub fn store<E: Element, const N: usize>(bytes: &mut [u8], at: usize, block: &[E; N]) {
    bytes[at * size_of::<E>()..][..N * size_of::<E>()].copy_from_slice(bytemuck::bytes_of(block));
}

macro_rules! its_own_wide {
    ($($number:ty)*) => {$(
        impl Element for $number {
            type Wide = Self;
            #[inline(always)] fn widen(self) -> Self { self }
            #[inline(always)] fn narrow(wide: Self) -> Self { wide }
        }
    )*};
}
its_own_wide!(f32 f64 i8 i16 i32 i64 i128 u8 u16 u32 u64);

macro_rules! floats {
    ($($float:ty)*) => {$(
        impl Number for $float {
            const NOTHING: Self = -0.0;
            #[inline(always)] fn plus(self, other: Self) -> Self { self + other }
            #[inline(always)] fn times(self, other: Self) -> Self { self * other }
            // A NaN wins, as in torch.minimum and torch.maximum.
            #[inline(always)] fn least(self, other: Self) -> Self { if other < self || other.is_nan() { other } else { self } }
            #[inline(always)] fn greatest(self, other: Self) -> Self { if other > self || other.is_nan() { other } else { self } }
            #[inline(always)] fn divided(self, divisor: u32) -> Self { self / divisor as Self }
            #[inline(always)] fn scaled(self, factor: f64) -> Self { self * factor as Self }
            #[inline(always)] fn finite(self) -> bool { self.is_finite() }
            #[inline(always)] fn to_f32(self) -> f32 { self as f32 }
            #[inline(always)] fn from_f32(value: f32) -> Self { value as Self }
        }
    )*};
}
floats!(f32 f64);

macro_rules! integers {
    ($($integer:ty)*) => {$(
        impl Number for $integer {
            const NOTHING: Self = 0;
            #[inline(always)] fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)] fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)] fn least(self, other: Self) -> Self { self.min(other) }
            #[inline(always)] fn greatest(self, other: Self) -> Self { self.max(other) }
            #[inline(always)] fn divided(self, divisor: u32) -> Self { (self as i128 / i128::from(divisor)) as Self }
            #[inline(always)] fn scaled(self, factor: f64) -> Self { (self as f64 * factor) as Self }
            #[inline(always)] fn finite(self) -> bool { true }
            #[inline(always)] fn to_f32(self) -> f32 { self as f32 }
            #[inline(always)] fn from_f32(value: f32) -> Self { value as Self }
        }
    )*};
}
integers!(i8 i16 i32 i64 i128 u8 u16 u32 u64);

/// An integer summed in 128 bits, so that a mean is right even where the sum would wrap.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Exact<T>(T);

impl<T: Pod + Into<i128> + TryFrom<i128>> Element for Exact<T> {
    type Wide = i128;

    #[inline(always)]
    fn widen(self) -> i128 {
        self.0.into()
    }

    #[inline(always)]
    fn narrow(mean: i128) -> Self {
        Self(T::try_from(mean).unwrap_or(T::zeroed()))
    }
}

/// bfloat16: the upper half of an f32.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Brain(u16);

impl Element for Brain {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let bits = wide.to_bits();
        let to_nearest_even = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
        let quiet_nan = bits | 0x0040_0000;
        Self(((if wide.is_nan() { quiet_nan } else { to_nearest_even }) >> 16) as u16)
    }
}

/// float16 by integer and f32 arithmetic. The `half` crate's portable conversions branch, and do not vectorise.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Half(pub u16);

/// The difference of the two exponent biases, in an f32's exponent field.
const REBIAS: u32 = (127 - 15) << 23;
/// The 13 bits by which an f32's fraction is longer.
const EXTRA_BITS: u32 = 13;
/// In [0.5, 1) an f32's last place is 2^-24, which is float16's smallest step.
const SUBNORMAL_ANCHOR: f32 = 0.5;

impl Element for Half {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        let (sign, magnitude) = (u32::from(self.0 & 0x8000) << 16, u32::from(self.0 & 0x7fff));
        let subnormal = (f32::from_bits(SUBNORMAL_ANCHOR.to_bits() | magnitude) - SUBNORMAL_ANCHOR).to_bits();
        let shifted = (magnitude << EXTRA_BITS) + if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS };
        f32::from_bits(sign | if magnitude < 0x0400 { subnormal } else { shifted })
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let (sign, magnitude) = ((wide.to_bits() >> 16) & 0x8000, wide.to_bits() & 0x7fff_ffff);
        let subnormal = (wide.abs() + SUBNORMAL_ANCHOR).to_bits().wrapping_sub(SUBNORMAL_ANCHOR.to_bits());
        let to_nearest_even = magnitude + 0x0fff + ((magnitude >> EXTRA_BITS) & 1);
        let normal_or_infinite = (to_nearest_even.wrapping_sub(REBIAS) >> EXTRA_BITS).min(0x7c00);
        let number = if magnitude < REBIAS + (1 << 23) { subnormal } else { normal_or_infinite };
        Self((sign | if wide.is_nan() { 0x7e00 } else { number }) as u16)
    }
}
