//! How much each rank's batches count in a step.

use burn::tensor::DType;

/// The weights of one step's batches, as all ranks agreed on them.
#[derive(Clone, Debug)]
pub(crate) struct BatchWeights {
    /// By rank, the weight of all its micro-batches.
    pub(crate) totals: Vec<f64>,
    /// By rank, the weight of its last micro-batch.
    pub(crate) last_weights: Vec<f64>,
    /// What the weighted mean is multiplied by.
    pub(crate) scale: f64,
}

impl BatchWeights {
    /// What a gradient of this `weight` is multiplied by before the ranks add theirs up.
    pub(crate) fn factor(&self, weight: f64) -> f64 {
        match weight > 0.0 {
            true => self.scale * weight / self.totals.iter().sum::<f64>(),
            false => 0.0,
        }
    }

    pub(super) fn largest_factor(&self) -> f64 {
        self.factor(self.totals.iter().copied().fold(0.0, f64::max))
    }

    /// The [`factor`](Self::factor) of the last micro-batches of `ranks` together.
    pub(super) fn factor_of_last_batches(&self, ranks: &[usize]) -> f64 {
        self.factor(ranks.iter().map(|&rank| self.last_weights[rank]).sum())
    }

    /// Whether the transport's mean gives the bits that scaling and summing would, and so saves a
    /// pass over the gradients. Dividing by a power of two is exact before the sum or after it,
    /// but for subnormal numbers and those near the type's largest.
    pub(crate) fn is_exact_mean(&self, dtype: DType) -> bool {
        let ranks = self.totals.len();
        matches!(dtype, DType::F32 | DType::F64)
            && ranks.is_power_of_two()
            && self.totals.iter().all(|total| *total == self.totals[0])
            && self.factor(self.totals[0]) == 1.0 / ranks as f64
    }

    /// The lowest rank that had data, whose buffers all ranks take.
    pub(crate) fn source(&self) -> usize {
        self.totals
            .iter()
            .position(|weight| *weight > 0.0)
            .unwrap_or(0)
    }
}
