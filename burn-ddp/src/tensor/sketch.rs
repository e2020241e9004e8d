//! A few numbers that tell whether two ranks hold the same values, but for rounding.

use burn::prelude::*;
use bytemuck::{Pod, Zeroable};

use super::fetch;
use crate::Result;
use crate::support::mix;

/// A GPU may add in any order, so equal work can differ in its last bits.
const TOLERANCE: f32 = 1e-4;

/// Sums of the values, each with random signs of its own.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Sketch([f32; 4]);

impl Sketch {
    /// It copies the `tensors` to the host.
    pub(crate) fn of(tensors: impl IntoIterator<Item = Tensor<1>>) -> Result<Self> {
        let (mut sums, mut count) = ([0.0; 4], 0);
        for tensor in tensors {
            for value in fetch(tensor)?.iter::<f64>() {
                let signs = mix(&[count]);
                count += 1;
                for (bit, sum) in sums.iter_mut().enumerate() {
                    *sum += if signs >> bit & 1 == 0 { value } else { -value };
                }
            }
        }
        Ok(Self(sums.map(|sum| sum as f32)))
    }

    /// Zeros and NaN match nothing, since any data may give them.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        let pairs = || self.0.iter().zip(other.0);
        let size: f32 = pairs().map(|(own, _)| own.abs()).sum();
        let distance: f32 = pairs().map(|(own, other)| (own - other).abs()).sum();
        distance < TOLERANCE * size
    }
}
