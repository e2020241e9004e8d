//! Communication hooks: what is sent for each bucket.

use std::collections::HashMap;

use burn::prelude::*;
use burn::tensor::DType;

use super::power_sgd::PowerSgd;
use crate::tensor::{cast, scaled};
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

/// Sends gradients as bf16, which has the range of f32.
struct Bf16;

impl CommHook for Bf16 {
    fn reduce(&mut self, bucket: GradBucket, _: &mut HookState) -> Reduction {
        Reduction::Sum(cast(bucket.into_tensor(), DType::BF16))
    }
}

/// Sends gradients as f16. They are divided only after the sum, so that small ones do not vanish.
/// A bucket whose sum overflows is sent again as it was.
#[derive(Default)]
struct Fp16 {
    /// By index, each bucket that is under way, and what its sum has yet to be multiplied by.
    sent: HashMap<usize, (Tensor<1>, f64)>,
}

impl CommHook for Fp16 {
    fn reduce(&mut self, bucket: GradBucket, _: &mut HookState) -> Reduction {
        self.sent.remove(&bucket.index);
        if bucket.dtype == DType::BF16 || bucket.largest_factor == 0.0 {
            return Reduction::Sum(bucket.tensor);
        }
        let undivided = scaled(bucket.tensor.clone(), bucket.largest_factor.recip());
        (self.sent).insert(bucket.index, (bucket.tensor, bucket.largest_factor));
        Reduction::Sum(undivided.cast(DType::F16))
    }

    fn resume(&mut self, index: usize, result: Tensor<1>, _: &mut HookState) -> Reduction {
        let Some((own, factor)) = self.sent.remove(&index) else {
            return Reduction::Done(result);
        };
        let result = scaled(result.cast(own.dtype()), factor);
        // All ranks hold the same sum, so they decide alike. A device that fails, fails the step.
        let total = result.clone().sum().try_into_scalar::<f64>();
        match total.is_ok_and(|total| !total.is_finite()) {
            true => Reduction::Sum(own),
            false => Reduction::Done(result),
        }
    }
}

pub(crate) fn built_in_hook(compression: Compression) -> Option<Box<dyn CommHook>> {
    Some(match compression {
        Compression::None => return None,
        Compression::Fp16 => Box::new(Fp16::default()),
        Compression::Bf16 => Box::new(Bf16),
        Compression::PowerSgd { rank, warmup_steps } => Box::new(PowerSgd::new(rank, warmup_steps)),
    })
}
