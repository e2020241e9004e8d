//! How much each rank's batches count in a step.

/// The weights of one step, as all ranks agreed on them.
#[derive(Clone, Debug)]
pub(crate) struct Shares {
    /// By rank, the weight of all its micro-batches.
    pub(crate) totals: Vec<f64>,
    /// By rank, the weight of its last micro-batch, the one that this step runs.
    pub(crate) lasts: Vec<f64>,
    /// What the weighted mean is multiplied by.
    pub(crate) scale: f64,
}

impl Shares {
    /// What a gradient of this `weight` is multiplied by before the ranks add theirs up.
    pub(super) fn factor(&self, weight: f64) -> f64 {
        match weight > 0.0 {
            true => self.scale * weight / self.totals.iter().sum::<f64>(),
            false => 0.0,
        }
    }

    /// The [`factor`](Self::factor) of the last micro-batches of `ranks` together.
    pub(super) fn factor_of_lasts(&self, ranks: &[usize]) -> f64 {
        self.factor(ranks.iter().map(|&rank| self.lasts[rank]).sum())
    }

    /// The lowest rank that had data, whose buffers all ranks take.
    pub(crate) fn source(&self) -> usize {
        self.totals
            .iter()
            .position(|weight| *weight > 0.0)
            .unwrap_or(0)
    }
}
