//! Finds *twins*: ranks that train on the same batch, which their equal gradients show.

use super::Step;
use crate::Result;
use crate::comm::gather_plain;
use crate::tensor::Sketch;

/// Two ranks, the lower first.
pub(crate) type Twins = (usize, usize);

/// Only in the first step of a run, since it costs a copy to the host.
pub(super) fn are_sought(step: &Step) -> bool {
    step.number == 0 && step.group.world_size() > 1
}

/// `own` is of this rank's first bucket. Every rank makes this call.
pub(super) fn find(step: &Step, own: Sketch) -> Result<Option<Twins>> {
    if !are_sought(step) {
        return Ok(None);
    }
    let all = gather_plain::<_, u8>(&step.group.host().labelled("first gradients"), own, &[])?.0;
    let mut pairs = (1..all.len()).flat_map(|second| (0..second).map(move |first| (first, second)));
    Ok(pairs.find(|&(first, second)| all[first].matches(&all[second])))
}
