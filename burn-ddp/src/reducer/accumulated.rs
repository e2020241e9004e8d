//! Gradients of the earlier micro-batches of a step.

use std::collections::HashMap;

use burn::prelude::*;

use super::scaled;

#[derive(Debug, Default)]
pub(crate) struct Accumulated {
    pub(crate) micro_batches: u64,
    pub(crate) weight: f64,
    /// As the taps caught them, before any clipping: one set for each `backward()` of a micro-batch.
    pub(super) caught: Vec<WeightedSums>,
    /// As the closure returned them, for parameters whose gradients went around the taps.
    pub(super) bypassed: WeightedSums,
}

/// Σ weight × gradient by entry. It is held as a mean and a weight, because with weights in the
/// thousands the sum itself would overflow f16.
#[derive(Clone, Debug, Default)]
pub(super) struct WeightedSums(HashMap<usize, (Tensor<1>, f64)>);

impl WeightedSums {
    pub(super) fn add(&mut self, entry: usize, gradient: Tensor<1>, weight: f64) {
        if weight > 0.0 {
            let merged = match self.0.remove(&entry) {
                Some((mean, earlier)) => {
                    let total = earlier + weight;
                    (
                        mean * (earlier / total) + gradient * (weight / total),
                        total,
                    )
                }
                None => (gradient, weight),
            };
            self.0.insert(entry, merged);
        }
    }

    pub(super) fn absorb(&mut self, other: Self) {
        for (entry, (mean, weight)) in other.0 {
            self.add(entry, mean, weight);
        }
    }

    /// Removes the sum of `entry`, with its weight turned into a factor by `factor`.
    pub(super) fn take(&mut self, entry: usize, factor: impl Fn(f64) -> f64) -> Option<Tensor<1>> {
        self.0
            .remove(&entry)
            .map(|(mean, weight)| scaled(mean, factor(weight)))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
