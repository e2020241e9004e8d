//! A few numbers that tell whether two ranks hold the same values, but for rounding.

use burn::prelude::*;
use serde::{Deserialize, Serialize};

use super::read;
use crate::Result;
use crate::support::mix;

/// A GPU may add in any order, so equal work can differ in its last bits.
const TOLERANCE: f64 = 1e-4;

/// Sums of the values, each with random signs of its own.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Sketch {
    sums: [f64; 8],
    count: u64,
}

impl Sketch {
    /// It copies `tensor` to the host.
    pub(crate) fn add(&mut self, tensor: Tensor<1>) -> Result<()> {
        for value in read(tensor)?.iter::<f64>() {
            let signs = mix(&[self.count]);
            self.count += 1;
            for (bit, sum) in self.sums.iter_mut().enumerate() {
                *sum += if signs >> bit & 1 == 0 { value } else { -value };
            }
        }
        Ok(())
    }

    /// Zeros and NaN match nothing, since any data may give them.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        let pairs = || self.sums.iter().zip(other.sums);
        let size: f64 = pairs().map(|(own, _)| own.abs()).sum();
        let distance: f64 = pairs().map(|(own, other)| (own - other).abs()).sum();
        distance < TOLERANCE * size
    }
}
