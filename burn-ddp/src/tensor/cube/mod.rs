//! The tensors of CubeCL's back ends, below Burn's fusion layer.
//!
//! Each thread has a stream of its own, and CubeCL makes one stream wait for another only up to a
//! tensor's allocation, not for later writes in place. So all work on a tensor is put on the stream
//! of the thread that computed it.

mod layer;
mod packing;

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::backend::{BackendTensor, Cube, DispatchTensor, DispatchTensorKind};
use burn::prelude::*;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;

use crate::support::panic_text;
use crate::{Error, Result};
use layer::Layer;
pub(crate) use packing::{can_pack, pack, unpack};

/// Whether Burn was built with its fusion layer.
pub(crate) const IS_FUSED: bool = <Cube as Layer>::IS_FUSED;

/// Launches the kernels that compute `tensor`, without waiting for them, and gives its memory.
pub(crate) fn resolve(tensor: Tensor<1>) -> Result<CubeTensor> {
    let primitive = tensor
        .try_into_primitive::<Cube>()
        .map_err(|error| Error::Device(format!("cannot reach a tensor's memory: {error:?}")))?;
    // Fusion panics if an operation that leads to the tensor has failed.
    let resolved = catch_unwind(AssertUnwindSafe(|| Cube::resolve(primitive)));
    resolved
        .map(into_contiguous)
        .map_err(|panic| Error::Device(format!("cannot compute a tensor: {}", panic_text(&*panic))))
}

/// Like [`resolve`], in memory that no other tensor shares, and that this thread's stream owns.
#[cfg(any(feature = "cuda", all(test, feature = "cpu")))]
pub(crate) fn exclusive(tensor: Tensor<1>) -> Result<CubeTensor> {
    let tensor = resolve(tensor)?;
    let is_own = tensor.can_mut() && tensor.handle.stream == burn::backend::StreamId::current();
    Ok(if is_own {
        tensor
    } else {
        packing::copy(tensor)
    })
}

/// The inverse of [`resolve`], on any thread.
pub(crate) fn register(tensor: CubeTensor) -> Tensor<1> {
    Tensor::from_primitive::<Cube>(Cube::register(tensor))
}

/// A number that a tensor shares with its clones alone, for as long as one of them is held.
/// `None` on other back ends.
pub(crate) fn identity(tensor: &DispatchTensor) -> Option<u64> {
    match &tensor.kind {
        DispatchTensorKind::Cube(
            BackendTensor::Float(tensor) | BackendTensor::Int(tensor) | BackendTensor::Bool(tensor),
        ) => Some(Cube::identity(tensor)),
        _ => None,
    }
}
