//! Helpers on Burn's tensors and devices, which know nothing of ranks.

#[cfg(feature = "cubecl")]
pub(crate) mod cube;
mod packing;
mod sketch;
mod tripwire;

use burn::backend::DispatchTensor;
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::kind::Basic;

pub(crate) use packing::{CHUNK_BYTES, Packing, group_by_size, pack, unpack};
pub(crate) use sketch::Sketch;
pub(crate) use tripwire::Tripwire;

use crate::{Error, Result};

/// The `tracing` target of copies between a device and the host, which programs filter by.
pub(crate) const COPIES: &str = "burn_ddp::transport::host";

pub(crate) fn flatten<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    let len = tensor.shape().num_elements();
    tensor.reshape(Shape::new([len]))
}

/// Gives a flat tensor without autodiff `shape`, and the autodiff setting of `device`.
pub(crate) fn unflatten<const D: usize>(
    flat: Tensor<1>,
    shape: Shape,
    device: &Device,
) -> Tensor<D> {
    with_autodiff_of(flat.reshape(shape), device)
}

/// Gives a tensor without autodiff the autodiff setting of `device`.
pub(crate) fn with_autodiff_of<const D: usize>(tensor: Tensor<D>, device: &Device) -> Tensor<D> {
    match device.gradient_checkpointing_strategy() {
        Some(strategy) => tensor
            .autodiff()
            .with_gradient_checkpointing_strategy(strategy),
        None => tensor,
    }
}

/// Multiplies by `factor`, and saves the kernel if that is 1.
pub(crate) fn scaled(tensor: Tensor<1>, factor: f64) -> Tensor<1> {
    match factor == 1.0 {
        true => tensor,
        false => tensor * factor,
    }
}

/// Converts to `dtype`, and saves the kernel if that is the tensor's own.
pub(crate) fn cast(tensor: Tensor<1>, dtype: DType) -> Tensor<1> {
    match tensor.dtype() == dtype {
        true => tensor,
        false => tensor.cast(dtype),
    }
}

/// Converts to f32 what is narrower.
pub(crate) fn widen(tensor: Tensor<1>) -> Tensor<1> {
    let dtype = widened(tensor.dtype());
    cast(tensor, dtype)
}

/// Whether two float tensors without autodiff are clones of one. It reads no values.
pub(crate) fn are_clones(first: &DispatchTensor, second: &DispatchTensor) -> bool {
    match (&first.kind, &second.kind) {
        #[cfg(feature = "flex")]
        (
            burn::backend::DispatchTensorKind::Flex(burn::backend::BackendTensor::Float(first)),
            burn::backend::DispatchTensorKind::Flex(burn::backend::BackendTensor::Float(second)),
        ) => {
            std::sync::Arc::ptr_eq(&first.data_arc(), &second.data_arc())
                && first.layout() == second.layout()
        }
        #[cfg(feature = "cubecl")]
        _ => cube::identity(first).is_some_and(|it| Some(it) == cube::identity(second)),
        #[cfg(not(feature = "cubecl"))]
        _ => false,
    }
}

/// The sum of those that are there.
pub(crate) fn sum(first: Option<Tensor<1>>, second: Option<Tensor<1>>) -> Option<Tensor<1>> {
    first.into_iter().chain(second).reduce(Tensor::add)
}

/// The type in which to compute with values of `dtype`: f32 at least.
pub(crate) fn widened(dtype: DType) -> DType {
    match dtype {
        DType::F64 => dtype,
        _ => DType::F32,
    }
}

/// Copies a tensor to the host.
pub(crate) fn read<const D: usize, K: Basic>(tensor: Tensor<D, K>) -> Result<TensorData> {
    tracing::trace!(target: COPIES, elements = tensor.shape().num_elements(), "copy to the host");
    fetch(tensor)
}

/// Like [`read`], for what is only looked at and does not travel.
fn fetch<const D: usize, K: Basic>(tensor: Tensor<D, K>) -> Result<TensorData> {
    let failed =
        |why: String| Error::Device(format!("cannot copy a tensor from its device: {why}"));
    let data = tensor.try_into_data();
    let data = data.map_err(|error| failed(error.to_string()))?;
    // A GPU's bytes are fetched when first used, and any other use panics if that fails.
    let fetched = data.bytes().read(Default::default()).map(drop);
    fetched.map_err(|error| failed(format!("{error:?}")))?;
    Ok(data)
}

/// Whether kernels on `device` run behind the host, and each costs a launch.
pub(crate) fn launches_kernels(device: &Device) -> bool {
    match device.clone().inner().as_dispatch() {
        #[cfg(feature = "cubecl")]
        burn::backend::DispatchDevice::Cube(_) => true,
        _ => false,
    }
}

/// Whether `device` refuses an operation on two element types. CubeCL's own kernels read both as
/// one, so there only Burn's fusion layer does.
pub(crate) fn checks_dtypes(device: &Device) -> bool {
    #[cfg(feature = "cubecl")]
    let is_fused = cube::IS_FUSED;
    #[cfg(not(feature = "cubecl"))]
    let is_fused = false;
    is_fused || !launches_kernels(device)
}

/// Describes how `device` rounds. Ranks with equal descriptions compute equal optimizer steps.
pub(crate) fn arithmetic(device: &Device) -> String {
    #[cfg(target_arch = "x86_64")]
    let vectors = [
        is_x86_feature_detected!("fma"),
        is_x86_feature_detected!("avx2"),
        is_x86_feature_detected!("avx512f"),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let vectors = ();
    let kind = format!("{:?}", device.clone().inner()).replace(char::is_numeric, "");
    #[cfg(feature = "cubecl")]
    let kind = match device.identity() {
        Some(model) => format!("{kind} {} {}", model.name, model.fingerprint),
        None => kind,
    };
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    format!("{kind} on {os} {arch} {vectors:?}")
}
