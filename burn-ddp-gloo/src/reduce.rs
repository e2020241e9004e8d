//! Element-wise reduction of byte buffers.
//!
//! Every kernel is commutative to the bit, NaNs and signed zeros included, because two partners
//! reduce the same pair of buffers from opposite sides and must get the same result.

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use serde::{Deserialize, Serialize};

use crate::element::DataType;

/// How the ranks' values are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap around.
    Sum,
    /// The mean. It never overflows for `f16`, `bf16` or integers; for integers it is the exact
    /// mean, rounded toward zero.
    Mean,
    /// The least value, or NaN if any value is NaN.
    Min,
    /// The greatest value, or NaN if any value is NaN.
    Max,
    /// The product. Integers wrap around.
    Product,
}

impl ReduceOp {
    pub(crate) const ALL: &[Self] = &[Self::Sum, Self::Mean, Self::Min, Self::Max, Self::Product];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Min => "min",
            Self::Max => "max",
            Self::Product => "product",
        }
    }
}

/// How many ranks' values each operand of a reduction already covers. Only means need to know.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RankCounts {
    pub mine: usize,
    pub theirs: usize,
    pub total: usize,
}

type KernelFn = fn(&mut [u8], &[u8], RankCounts);

/// Folds one buffer into another of the same length. Neither needs to be aligned.
#[derive(Clone, Copy)]
pub(crate) struct ReduceKernel {
    pub width: usize,
    pub apply: KernelFn,
}

macro_rules! integer_kernel {
    ($type:ty, $op:expr) => {
        match $op {
            ReduceOp::Sum | ReduceOp::Mean => |a, b, _| combine(a, b, <$type>::wrapping_add),
            ReduceOp::Product => |a, b, _| combine(a, b, <$type>::wrapping_mul),
            ReduceOp::Min => |a, b, _| combine(a, b, <$type>::min),
            ReduceOp::Max => |a, b, _| combine(a, b, <$type>::max),
        }
    };
}

macro_rules! float_kernels {
    ($module:ident, $type:ident) => {
        mod $module {
            use super::{KernelFn, ReduceOp, combine};

            /// Makes all NaNs the same bits, since hardware keeps the payload of whichever comes
            /// first.
            #[inline(always)]
            pub fn canonical_nan(x: $type) -> $type {
                let nan = $type::NAN.to_bits();
                $type::from_bits(if x.is_nan() { nan } else { x.to_bits() })
            }

            #[inline(always)]
            fn min(a: $type, b: $type) -> $type {
                let (x, y) = (if a < b { a } else { b }, if b < a { b } else { a });
                // They differ only for zeros of both signs, and for NaNs, which survive the `or`.
                canonical_nan($type::from_bits(x.to_bits() | y.to_bits()))
            }

            pub fn kernel(op: ReduceOp) -> KernelFn {
                match op {
                    ReduceOp::Sum => |a, b, _| combine(a, b, |a: $type, b| canonical_nan(a + b)),
                    ReduceOp::Product => {
                        |a, b, _| combine(a, b, |a: $type, b| canonical_nan(a * b))
                    }
                    ReduceOp::Min => |a, b, _| combine(a, b, min),
                    ReduceOp::Max => |a, b, _| combine(a, b, |a: $type, b| -min(-a, -b)),
                    ReduceOp::Mean => |a, b, counts| {
                        let total = counts.total as $type;
                        if counts.mine + counts.theirs < counts.total {
                            combine(a, b, |a: $type, b| canonical_nan(a + b));
                        } else if counts.total.is_power_of_two() {
                            let scale = total.recip();
                            combine(a, b, move |a: $type, b| canonical_nan((a + b) * scale));
                        } else {
                            combine(a, b, move |a: $type, b| canonical_nan((a + b) / total));
                        }
                    },
                }
            }
        }
    };
}

float_kernels!(single, f32);
float_kernels!(double, f64);

macro_rules! half_kernel {
    ($type:ty, $op:expr) => {
        match $op {
            ReduceOp::Sum => |a, b, s| in_f32::<$type>(a, b, s, single::kernel(ReduceOp::Sum)),
            ReduceOp::Min => |a, b, s| in_f32::<$type>(a, b, s, single::kernel(ReduceOp::Min)),
            ReduceOp::Max => |a, b, s| in_f32::<$type>(a, b, s, single::kernel(ReduceOp::Max)),
            ReduceOp::Product => {
                |a, b, s| in_f32::<$type>(a, b, s, single::kernel(ReduceOp::Product))
            }
            ReduceOp::Mean => |a, b, s| in_f32::<$type>(a, b, s, running_mean),
        }
    };
}

impl ReduceKernel {
    /// Merges buffers in which each byte is set by one rank at most.
    pub const BITWISE_OR: Self = Self {
        width: 1,
        apply: |a, b, _| combine(a, b, |a: u8, b| a | b),
    };

    /// Adds what [`widen`] made.
    pub const WIDE_SUM: Self = Self {
        width: size_of::<i128>(),
        apply: |a, b, _| combine(a, b, i128::wrapping_add),
    };

    /// For the mean of integers, which needs exact sums, use [`widen`] and [`Self::WIDE_SUM`].
    pub fn new(data_type: DataType, op: ReduceOp) -> Self {
        let apply: KernelFn = match data_type {
            DataType::F32 => single::kernel(op),
            DataType::F64 => double::kernel(op),
            DataType::F16 => half_kernel!(f16, op),
            DataType::Bf16 => half_kernel!(bf16, op),
            DataType::I8 => integer_kernel!(i8, op),
            DataType::I16 => integer_kernel!(i16, op),
            DataType::I32 => integer_kernel!(i32, op),
            DataType::I64 => integer_kernel!(i64, op),
            DataType::U8 => integer_kernel!(u8, op),
            DataType::U16 => integer_kernel!(u16, op),
            DataType::U32 => integer_kernel!(u32, op),
            DataType::U64 => integer_kernel!(u64, op),
        };
        let width = data_type.width();
        Self { width, apply }
    }
}

/// Integers as 128 bits each, so that their sum is exact.
pub(crate) fn widen(data: &[u8], data_type: DataType) -> Vec<u8> {
    let mut wide = Vec::with_capacity(data.len() / data_type.width() * size_of::<i128>());
    for value in data.chunks_exact(data_type.width()) {
        let negative = data_type.is_signed_integer() && value[value.len() - 1] >= 0x80;
        let mut bytes = [if negative { 0xff } else { 0 }; size_of::<i128>()];
        bytes[..value.len()].copy_from_slice(value);
        wide.extend(bytes);
    }
    wide
}

/// Turns sums of widened integers into means of the original type.
pub(crate) fn narrow_mean(sums: &[u8], ranks: usize, into: &mut [u8], data_type: DataType) {
    let values = into.chunks_exact_mut(data_type.width());
    for (value, sum) in values.zip(sums.as_chunks().0) {
        let mean = i128::from_le_bytes(*sum) / ranks as i128;
        value.copy_from_slice(&mean.to_le_bytes()[..data_type.width()]);
    }
}

/// Keeps the mean so far rather than the sum, which would overflow 16 bits.
fn running_mean(into: &mut [u8], from: &[u8], counts: RankCounts) {
    let both = (counts.mine + counts.theirs) as f32;
    let (mine, theirs) = (counts.mine as f32 / both, counts.theirs as f32 / both);
    combine(into, from, move |a: f32, b| {
        single::canonical_nan(a * mine + b * theirs)
    });
}

/// Runs an `f32` kernel on 16-bit floats, a block at a time.
fn in_f32<T: Pod>(into: &mut [u8], from: &[u8], counts: RankCounts, kernel: KernelFn)
where
    [T]: HalfFloatSliceExt,
{
    const BLOCK: usize = 512;
    let (mut narrow, mut a, mut b) = ([T::zeroed(); BLOCK], [0f32; BLOCK], [0f32; BLOCK]);
    for (into, from) in into.chunks_mut(2 * BLOCK).zip(from.chunks(2 * BLOCK)) {
        let count = into.len() / 2;
        let (narrow, a, b) = (&mut narrow[..count], &mut a[..count], &mut b[..count]);
        cast_slice_mut(narrow).copy_from_slice(into);
        narrow.convert_to_f32_slice(a);
        cast_slice_mut(narrow).copy_from_slice(from);
        narrow.convert_to_f32_slice(b);
        kernel(cast_slice_mut(a), cast_slice(b), counts);
        narrow.convert_from_f32_slice(a);
        into.copy_from_slice(cast_slice(narrow));
    }
}

fn combine<T: Pod>(into: &mut [u8], from: &[u8], op: impl Fn(T, T) -> T) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, as just checked.
        return unsafe { combine_avx2(into, from, op) };
    }
    combine_each(into, from, op);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn combine_avx2<T: Pod>(into: &mut [u8], from: &[u8], op: impl Fn(T, T) -> T) {
    combine_each(into, from, op);
}

#[inline(always)]
fn combine_each<T: Pod>(into: &mut [u8], from: &[u8], op: impl Fn(T, T) -> T) {
    let width = size_of::<T>();
    for (a, b) in into.chunks_exact_mut(width).zip(from.chunks_exact(width)) {
        let result = op(pod_read_unaligned(a), pod_read_unaligned(b));
        a.copy_from_slice(bytes_of(&result));
    }
}
