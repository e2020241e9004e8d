//! A full bucket, as a strategy or a hook gets it.

use std::ops::Range;
use std::sync::Arc;

use burn::prelude::*;
use burn::tensor::DType;

/// The gradients of some parameters of one element type, end to end.
#[derive(Clone, Debug)]
pub struct GradBucket {
    pub(crate) index: usize,
    pub(crate) count: usize,
    pub(crate) step: u64,
    pub(crate) backward: usize,
    /// That of its parameters.
    pub(crate) dtype: DType,
    pub(crate) params: Arc<[BucketParam]>,
    pub(crate) tensor: Tensor<1>,
    /// The largest that any rank's gradients are multiplied by.
    pub(crate) largest_factor: f64,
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
