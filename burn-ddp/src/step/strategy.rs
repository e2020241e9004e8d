//! The seam between a step and the ways in which ranks can share a model.

use std::collections::BTreeMap;

use burn::prelude::*;

use super::{Bucketing, GradBucket, Gradients, Step, Stepper};
use crate::params::{AnyModel, Inventory};
use crate::{Collective, Result};

/// Decides which values of the parameters a rank holds, where a bucket goes, and so which rank
/// applies an update: an optimizer updates the parameters that it gets gradients for.
///
/// Every rank makes each call. What must outlast a step belongs in the [`HookState`], which is
/// rolled back, saved and handed over for the strategy.
pub(crate) trait Strategy: Send + Sync {
    /// Gives `model`, whose inventory is `now`, the values that it starts with.
    fn distribute(
        &self,
        stepper: &Stepper,
        model: &mut dyn AnyModel,
        now: &Inventory,
    ) -> Result<()>;

    /// Fails unless the ranks' models agree.
    fn check(&self, stepper: &Stepper, model: &mut dyn AnyModel, now: Inventory) -> Result<()>;

    /// Whether one rank alone gets plain Burn's gradients, and so needs no taps.
    fn is_plain_on_one_rank(&self) -> bool;

    /// How to cut the gradients of `step` into buckets.
    fn bucketing(&self, step: &Step) -> Bucketing;

    /// Called during backward as each bucket fills, in index order. It holds this rank's mean
    /// gradients, which have yet to be multiplied by the rank's factor in [`Step::weights`].
    fn route(&self, step: &Step, bucket: GradBucket, state: &mut HookState) -> Route;

    /// Called after backward with the `result` of what was last sent for bucket number `index`.
    fn resume(&self, index: usize, result: Tensor<1>, state: &mut HookState) -> Route;

    /// Called after backward number `backward` for each parameter that no rank used, and whose part
    /// of the result is therefore dropped. `before` is the state as that backward found it.
    fn drop_unused(&self, backward: usize, path: &str, before: &HookState, state: &mut HookState);

    /// The slow path, for gradients that missed their buckets: sums the ranks' `terms`, which are
    /// f32 at least.
    fn sum_again(&self, step: &Step, terms: Gradients) -> Result<Gradients>;
}

/// What happens next to a bucket.
pub(crate) enum Route {
    /// Run this collective, then resume the strategy.
    Send(Collective, Tensor<1>),
    /// These are the gradients for this rank's optimizer.
    Done(Tensor<1>),
}

/// Tensors that a hook keeps between steps. They are saved with checkpoints, rolled back when a
/// step fails, and handed over when the group regroups; a hook's own fields are not.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct HookState {
    /// What is equal on all ranks. A rank that joins gets a copy.
    pub shared: BTreeMap<String, Tensor<1>>,
    /// What is this rank's own. A rank that joins starts with none.
    pub local: BTreeMap<String, Tensor<1>>,
}
