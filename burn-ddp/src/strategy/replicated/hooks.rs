//! Communication hooks: what is sent for each bucket.

use burn::prelude::*;
use burn::tensor::DType;

use super::power_sgd::PowerSgd;
use crate::{Compression, GradBucket, HookState};

/// Decides what is sent for each bucket of gradients.
///
/// A hook never waits: it returns what to send, and is resumed with the result once backward is
/// over. So communication overlaps backward, and happens in the same order on every rank.
pub trait CommHook: Send + 'static {
    /// Called during backward as each bucket fills, in index order.
    ///
    /// The gradients are already scaled by this rank's share of the step, so their *sum* over the
    /// ranks is the average. The same kind of [`Reduction`], with the same length, must be
    /// returned on every rank.
    fn reduce(&mut self, bucket: GradBucket, state: &mut HookState) -> Reduction;

    /// Called with the `result` of the last [`Reduction`] of bucket number `index`. By default,
    /// that is the bucket's gradient.
    fn resume(&mut self, index: usize, result: Tensor<1>, state: &mut HookState) -> Reduction {
        let _ = (index, state);
        Reduction::Done(result)
    }
}

/// What a [`CommHook`] wants next. A tracked tensor is detached.
#[derive(Debug)]
#[non_exhaustive]
pub enum Reduction {
    /// Add up this tensor over all ranks, then resume the hook.
    Sum(Tensor<1>),
    /// Join all ranks' tensors in rank order, then resume the hook.
    Gather(Tensor<1>),
    /// This is the bucket's gradient, equal on all ranks. It is cast to the bucket's element type.
    Done(Tensor<1>),
}

/// Sends gradients as a narrower type. They are scaled beforehand, so the sum cannot overflow
/// where the average does not.
struct Narrow(DType);

impl CommHook for Narrow {
    fn reduce(&mut self, bucket: GradBucket, _: &mut HookState) -> Reduction {
        let tensor = bucket.into_tensor();
        match tensor.dtype().size() > self.0.size() {
            true => Reduction::Sum(tensor.cast(self.0)),
            false => Reduction::Sum(tensor),
        }
    }
}

pub(crate) fn built_in_hook(compression: Compression) -> Option<Box<dyn CommHook>> {
    Some(match compression {
        Compression::None => return None,
        Compression::Fp16 => Box::new(Narrow(DType::F16)),
        Compression::Bf16 => Box::new(Narrow(DType::BF16)),
        Compression::PowerSgd { rank, warmup_steps } => Box::new(PowerSgd::new(rank, warmup_steps)),
    })
}
