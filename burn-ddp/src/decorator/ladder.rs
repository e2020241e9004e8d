//! Lifts taps to where their gradients are made.

use burn::prelude::*;

use super::record;

/// Tape depth between two rungs. Backward reaches a tap right after the operation that used it as
/// long as a model averages at most this many chained operations for each use of a parameter.
///
/// A fixed stride keeps the order of backward, and so the bits of its sums, the same in every run.
/// Counting recorded nodes would not: Burn's counter is shared with other threads.
const STRIDE: usize = 16;

/// Uses beyond this many in one step share the top rung, which costs overlap only.
const MAX_RUNGS: usize = 1 << 15;

/// Burn keeps the nodes between rungs until the next backward, at about a kilobyte each.
const RUNGS_PER_SWEEP: usize = 256;

/// Untracked tensors of known depth. A tap with one as its parent runs at that depth; without, it
/// would run last, and nothing would overlap.
#[derive(Debug, Default)]
pub(crate) struct Ladder {
    rungs: Vec<Tensor<1>>,
}

impl Ladder {
    /// The level and the rung for use number `index` of a step.
    pub(crate) fn rung(&mut self, index: usize, device: &Device) -> (usize, Tensor<1>) {
        let level = index.min(MAX_RUNGS - 1);
        while self.rungs.len() <= level {
            let top = self.rungs.last().cloned();
            let top = top.unwrap_or_else(|| Tensor::zeros([1], device));
            let above = |rung: Tensor<1>, _| record(rung.clone(), (rung.clone(), rung), |_| ());
            self.rungs.push((0..STRIDE).fold(top, above));
            if self.rungs.len().is_multiple_of(RUNGS_PER_SWEEP) {
                Tensor::<1>::zeros([1], device).require_grad().backward();
            }
        }
        (level, self.rungs[level].clone())
    }
}
