//! Batch norm over the batches of all ranks.

use burn::module::{ModuleVisitor, Param};
use burn::nn::BatchNorm;
use burn::prelude::*;

use super::marker::GroupField;
use crate::step::ActiveMicroBatch;
use crate::tape::Casts;
use crate::tensor::widened;
use crate::{ProcessGroup, Result};

/// Batch norm whose statistics cover all ranks' batches, so that the group computes what one
/// process would on their union.
///
/// It communicates only in training mode inside a step, where every rank must run it. Anywhere
/// else it is plain batch norm, so one rank can evaluate alone.
#[derive(Module, Debug)]
pub struct SyncBatchNorm {
    /// The parameters and running statistics.
    pub norm: BatchNorm,
    group: GroupField,
}

impl SyncBatchNorm {
    /// Makes `norm` take its statistics across `group`.
    pub fn new(group: &ProcessGroup, norm: BatchNorm) -> Self {
        Self {
            norm,
            group: GroupField(group.clone()),
        }
    }

    /// Normalizes `input`, of shape `[batch, channels, ...]`. A failure to communicate is
    /// returned by the step.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let training = input.is_autodiff() && self.norm.training.is_enabled();
        let Some(active) = ActiveMicroBatch::find(&self.group.0).filter(|_| training) else {
            return self.plain(input);
        };
        self.normalize(&active, input.clone())
            .unwrap_or_else(|error| {
                active.fail(error);
                self.plain(input)
            })
    }

    /// Burn's layer needs the type of its statistics throughout, also under mixed precision.
    fn plain<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let (dtype, stored_as) = (input.dtype(), self.norm.running_mean.value().dtype());
        Casts::suspended(|| self.norm.forward(input.cast(stored_as))).cast(dtype)
    }

    fn normalize<const D: usize>(
        &self,
        active: &ActiveMicroBatch,
        input: Tensor<D>,
    ) -> Result<Tensor<D>> {
        let (shape, dtype) = (input.shape(), input.dtype());
        let (batch, channels) = (shape[0], shape[1]);
        let spatial: usize = shape[2..].iter().product();
        let wide = widened(dtype);
        let x = input.reshape([batch, channels, spatial]).cast(wide);

        let (count, mean, variance) = self.moments(x.clone())?;
        // When every rank only replays a batch, the statistics stay as they are.
        let rate: Tensor<1> = count.clamp_max(1.0).reshape([channels]) * self.norm.momentum;
        for (running, value) in [
            (&self.norm.running_mean, &mean),
            (&self.norm.running_var, &variance),
        ] {
            let old = running.value_sync();
            let (new, stored_as) = (value.clone().detach().reshape([channels]), old.dtype());
            let blend = old.cast(wide) * (rate.ones_like() - rate.clone()) + new * rate.clone();
            running.update(blend.cast(stored_as).detach());
            running.visit(&mut MarkSynced(active));
        }

        let per_channel = |param: Tensor<1>| param.reshape([1, channels, 1]).cast(wide);
        let x = (x - mean) / (variance + self.norm.epsilon).sqrt();
        let x = x * per_channel(self.norm.gamma.val()) + per_channel(self.norm.beta.val());
        Ok(x.cast(dtype).reshape(shape))
    }

    /// Count, mean and variance by channel. Ranks exchange their own moments, in one round: sums
    /// of squares would lose the variance of data that lies far from zero.
    fn moments(&self, x: Tensor<3>) -> Result<(Tensor<3>, Tensor<3>, Tensor<3>)> {
        let [batch, channels, spatial] = x.dims();
        let count = (batch * spatial) as f64;
        let average = |x: Tensor<3>| x.sum_dim(2).sum_dim(0) / count.max(1.0);
        let mean = average(x.clone());
        let variance = average((x - mean.clone()).square());
        let own = Tensor::cat(vec![mean.full_like(count), mean, variance], 2);

        let (rank, ranks) = (self.group.0.rank(), self.group.0.world_size());
        let table = Tensor::zeros([ranks, channels, 3], (&own.device(), own.dtype()));
        let table = table.slice_assign(rank..rank + 1, own);
        let table = self.group.0.all_reduce_with_grad(table)?;

        let [counts, means, variances] = [0, 1, 2].map(|column| table.clone().narrow(2, column, 1));
        let counts = counts.detach();
        let total = counts.clone().sum_dim(0);
        let fractions = counts / total.clone().clamp_min(1.0);
        let mean = (means.clone() * fractions.clone()).sum_dim(0);
        let variance = ((variances + (means - mean.clone()).square()) * fractions).sum_dim(0);
        Ok((total, mean, variance))
    }
}

/// A running statistic shows its id only to a visitor.
struct MarkSynced<'a>(&'a ActiveMicroBatch);

impl ModuleVisitor for MarkSynced<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.mark_synced(param.id);
    }
}
