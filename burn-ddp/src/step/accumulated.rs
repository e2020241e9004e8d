//! What a step keeps of its earlier micro-batches.

use std::collections::HashMap;

use burn::optim::GradientsParams;
use burn::prelude::*;

use crate::params::Entry;
use crate::tensor::{scaled, widen};

#[derive(Debug, Default)]
pub(crate) struct Accumulated {
    pub(super) weight: f64,
    /// As the taps caught them, before any clipping: one set for each `backward()` of a
    /// micro-batch.
    pub(super) caught: Vec<WeightedSums>,
    /// As the closure returned them: under `View::Own`, and for entries that bypassed the taps.
    pub(super) returned: WeightedSums,
}

impl Accumulated {
    /// Adds the `gradients` of a micro-batch's backward number `backward`, but for the `bypassed`.
    pub(super) fn add_caught(
        &mut self,
        backward: usize,
        gradients: &[Option<Tensor<1>>],
        bypassed: &[bool],
        weight: f64,
    ) {
        let len = self.caught.len().max(backward + 1);
        self.caught.resize_with(len, Default::default);
        for (entry, gradient) in gradients.iter().enumerate() {
            if let Some(gradient) = gradient.as_ref().filter(|_| !bypassed[entry]) {
                self.caught[backward].add(entry, gradient.clone(), weight);
            }
        }
    }

    /// Counts a micro-batch, and adds what its closure `returned` for these `entries`.
    pub(super) fn end_micro_batch<'a>(
        &mut self,
        entries: impl Iterator<Item = (usize, &'a Entry)>,
        returned: &mut GradientsParams,
        weight: f64,
    ) {
        self.weight += weight;
        for (index, entry) in entries {
            if let Some(gradient) = entry.tensor.remove_gradient(returned, entry.id) {
                (entry.tensor).insert_gradient(returned, entry.id, gradient.clone());
                self.returned.add(index, gradient, weight);
            }
        }
    }

    pub(super) fn has_gradients(&self) -> bool {
        !self.returned.is_empty() || self.caught.iter().any(|sums| !sums.is_empty())
    }
}

/// Σ weight × gradient by entry. It is held as a mean and a weight, so that a single gradient
/// needs no arithmetic. Any arithmetic is in f32 at least, and so may be what comes out.
#[derive(Clone, Debug, Default)]
pub(super) struct WeightedSums(HashMap<usize, (Tensor<1>, f64)>);

impl WeightedSums {
    pub(super) fn add(&mut self, entry: usize, gradient: Tensor<1>, weight: f64) {
        if weight > 0.0 {
            let merged = match self.0.remove(&entry) {
                Some((mean, earlier)) => {
                    let total = earlier + weight;
                    let mean = widen(mean) * (earlier / total) + widen(gradient) * (weight / total);
                    (mean, total)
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
        let (mean, weight) = self.0.remove(&entry)?;
        Some(match factor(weight) {
            1.0 => mean,
            factor => scaled(widen(mean), factor),
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
