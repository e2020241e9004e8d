//! Finds *twins*: ranks that train on the same batch, which their equal gradients show.

use super::Step;
use crate::Result;
use crate::comm::gather;
use crate::tensor::Sketch;

/// Ranks compare in this many steps at the start of a run. It costs a copy to the host.
pub(crate) const TWIN_STEPS: u64 = 3;

/// Two ranks, the lower first.
pub(crate) type Twins = (usize, usize);

pub(super) fn are_sought(step: &Step) -> bool {
    step.number < TWIN_STEPS && step.group.world_size() > 1
}

/// `own` is of this rank's first bucket. Every rank makes this call.
pub(super) fn find(step: &Step, own: Sketch) -> Result<Option<Twins>> {
    if !are_sought(step) {
        return Ok(None);
    }
    let all = gather(step.group.host(), "first gradients", &own)?;
    let mut pairs = (1..all.len()).flat_map(|second| (0..second).map(move |first| (first, second)));
    Ok(pairs.find(|&(first, second)| all[first].matches(&all[second])))
}
