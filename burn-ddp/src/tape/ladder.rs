//! Lifts taps to where their gradients are made.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use burn::prelude::*;

use super::record;
use crate::support::lock;

/// Tape depth between two levels. Backward reaches a tap right after the operation that used it as
/// long as a model averages at most this many chained operations for each use of a parameter.
///
/// A fixed stride keeps the order of backward, and so the bits of its sums, the same in every run.
/// Counting recorded nodes would not: Burn's counter is shared with other threads.
const STRIDE: usize = 16;

/// Levels below the first use, for operations that come before any parameter, such as augmentation.
const HEAD_START: usize = 64;

/// Uses beyond this many in one step share the top level, which costs overlap only.
const MAX_LEVELS: usize = 1 << 15;

/// A tap's level keeps this many leading bits of its use's number. Every backward in the process
/// looks at every rung, so in a large model neighbours share one, and run at most 1% late.
const LEVEL_BITS: u32 = 8;

/// Burn keeps the nodes between rungs until the next backward, at about a kilobyte each.
const LEVELS_PER_SWEEP: usize = 8;

/// Untracked tensors of known depth. A tap with one as its parent runs at that depth; without, it
/// would run last, and nothing would overlap. Clones share their rungs, which serve step after
/// step.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ladder(Arc<Mutex<Rungs>>);

#[derive(Debug, Default)]
struct Rungs {
    device: Option<Device>,
    by_level: BTreeMap<usize, Tensor<1>>,
}

impl Ladder {
    /// The level of use number `index` of a step, if it must lie above all earlier uses.
    pub(super) fn own_level(index: usize) -> usize {
        index.min(MAX_LEVELS - 1)
    }

    /// The level of use number `index` of a step, if it may be that of the uses just before it.
    pub(crate) fn shared_level(index: usize) -> usize {
        let level = Self::own_level(index);
        let dropped = (usize::BITS - level.leading_zeros()).saturating_sub(LEVEL_BITS);
        level >> dropped << dropped
    }

    pub(crate) fn rung(&self, level: usize, device: &Device) -> Tensor<1> {
        let (rungs, level) = (&mut *lock(&self.0), HEAD_START + level);
        let setting = Device::gradient_checkpointing_strategy;
        let fits = |built_on: &Device| built_on == device && setting(built_on) == setting(device);
        if !rungs.device.as_ref().is_some_and(fits) {
            (rungs.device, rungs.by_level) = (Some(device.clone()), BTreeMap::new());
        }
        let (first_missing, mut rung) = match rungs.by_level.range(..=level).next_back() {
            Some((&below, rung)) if below == level => return rung.clone(),
            Some((&below, rung)) => (below + 1, rung.clone()),
            None => (0, Tensor::zeros([1], device)),
        };
        let above = |rung: Tensor<1>, _| record(rung.clone(), (rung.clone(), rung), |_| ());
        for passed in first_missing..=level {
            rung = (0..STRIDE).fold(rung, above);
            if (passed + 1).is_multiple_of(LEVELS_PER_SWEEP) {
                Tensor::<1>::zeros([1], device).require_grad().backward();
            }
        }
        rungs.by_level.insert(level, rung.clone());
        rung
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_levels_are_few_and_never_fall_or_lag_by_over_a_percent() {
        let mut levels: Vec<_> = (0..MAX_LEVELS).map(Ladder::shared_level).collect();
        assert!(levels.is_sorted());
        for (index, level) in levels.iter().enumerate() {
            assert!(
                index - level <= index / 100,
                "use {index} has level {level}"
            );
        }
        levels.dedup();
        assert!(levels.len() < 1200);
    }
}
