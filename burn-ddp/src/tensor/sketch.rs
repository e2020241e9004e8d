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
        let data: Vec<_> = tensors.into_iter().map(fetch).collect::<Result<_>>()?;
        let values = data.iter().flat_map(TensorData::iter::<f64>);
        Ok(Self::of_terms((0..).zip(values)))
    }

    /// Each value has a key, which decides its signs.
    pub(crate) fn of_terms(terms: impl Iterator<Item = (u64, f64)>) -> Self {
        let mut sums = [0.0; 4];
        for (key, value) in terms {
            let signs = mix(&[key]);
            for (bit, sum) in sums.iter_mut().enumerate() {
                *sum += if signs >> bit & 1 == 0 { value } else { -value };
            }
        }
        Self(sums.map(|sum| sum as f32))
    }

    #[cfg(feature = "train")]
    pub(crate) fn mean(all: &[Self]) -> Self {
        let sum = |at: usize| all.iter().map(|it| it.0[at]).sum::<f32>();
        Self(std::array::from_fn(|at| sum(at) / all.len() as f32))
    }

    /// Squared.
    #[cfg(feature = "train")]
    pub(crate) fn distance(&self, other: &Self) -> f32 {
        self.0
            .iter()
            .zip(other.0)
            .map(|(a, b)| (a - b).powi(2))
            .sum()
    }

    /// Zeros and NaN match nothing, since any data may give them.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        let pairs = || self.0.iter().zip(other.0);
        let size: f32 = pairs().map(|(own, _)| own.abs()).sum();
        let distance: f32 = pairs().map(|(own, other)| (own - other).abs()).sum();
        distance < TOLERANCE * size
    }
}
