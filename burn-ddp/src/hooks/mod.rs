//! Communication hooks: what is sent for each bucket.

mod power_sgd;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use burn::prelude::*;
use burn::tensor::DType;

use crate::Compression;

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

/// The gradients of some parameters of one element type, end to end.
#[derive(Clone, Debug)]
pub struct GradBucket {
    pub(crate) index: usize,
    pub(crate) count: usize,
    pub(crate) step: u64,
    pub(crate) backward: usize,
    pub(crate) params: Arc<[BucketParam]>,
    pub(crate) tensor: Tensor<1>,
}

/// A parameter in a [`GradBucket`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BucketParam {
    /// Its path in the module, such as `layers.0.weight`.
    pub path: String,
    /// Its shape.
    pub shape: Shape,
    /// Where its gradient lies in the bucket's tensor.
    pub range: Range<usize>,
}

impl GradBucket {
    /// This bucket's number, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The number of buckets.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Whether no bucket follows in this backward.
    pub fn is_last(&self) -> bool {
        self.index + 1 == self.count
    }

    /// The number of steps taken before this one.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The parameters, in the order of their gradients. One that got none here has zeros.
    pub fn params(&self) -> &[BucketParam] {
        &self.params
    }

    /// The gradient of `param`, flat; reshape it to `param.shape` as needed.
    pub fn view(&self, param: &BucketParam) -> Tensor<1> {
        self.tensor.clone().slice([param.range.clone()])
    }

    /// All the gradients.
    pub fn tensor(&self) -> &Tensor<1> {
        &self.tensor
    }

    /// All the gradients, which can then be reduced in place.
    pub fn into_tensor(self) -> Tensor<1> {
        self.tensor
    }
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

impl Compression {
    pub(crate) fn hook(self) -> Option<Box<dyn CommHook>> {
        match self {
            Self::None => None,
            Self::Fp16 => Some(Box::new(Narrow(DType::F16))),
            Self::Bf16 => Some(Box::new(Narrow(DType::BF16))),
            Self::PowerSgd { rank, warmup_steps } => {
                Some(Box::new(power_sgd::PowerSgd::new(rank, warmup_steps)))
            }
        }
    }
}
