//! Mixed precision: what a model's own code calls, and what the setting needs of model and device.

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;

use super::ActiveMicroBatch;
use crate::tape::Casts;
use crate::tensor::{checks_dtypes, widened};
use crate::{Error, Precision, Result};

/// Casts `tensor` to the 16-bit type in which the step on this thread computes. Burn does not mix
/// element types, so under mixed [`Precision`] a model's float inputs need this, and so does the
/// output of an `Embedding`, which stays in f32.
///
/// Anywhere else it returns `tensor`, so the same forward serves f32, validation and plain Burn.
pub fn autocast<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    let active = ActiveMicroBatch::on_this_thread();
    match active.as_ref().and_then(|it| it.taps.casts()) {
        Some(casts) => casts.apply(tensor),
        None => tensor,
    }
}

/// Runs `layer` in f32 under mixed [`Precision`], and [autocasts](autocast) its output. It is for
/// layers that hold f32 tensors besides their parameters, as Burn's `BatchNorm` does.
///
/// Anywhere else it only calls `layer`.
pub fn in_f32<const D: usize, const E: usize>(
    input: Tensor<D>,
    layer: impl FnOnce(Tensor<D>) -> Tensor<E>,
) -> Tensor<E> {
    if ActiveMicroBatch::on_this_thread().is_none_or(|it| it.taps.casts().is_none()) {
        return layer(input);
    }
    let wide = widened(input.dtype());
    autocast(Casts::suspended(|| layer(input.cast(wide))))
}

/// The gradients of `loss` for the parameters of `module`. It is
/// `GradientsParams::from_grads(loss.backward(), module)`, but for one thing: under
/// [`Precision::F16`] it applies the loss scale, and takes that out of the gradients again.
pub fn backward<const D: usize, M: Module>(loss: &Tensor<D>, module: &M) -> GradientsParams {
    let active = ActiveMicroBatch::on_this_thread();
    let scaled = active.and_then(|active| Some((active.with_scaling(|it| it.begin())?, active)));
    let Some((scale, active)) = scaled else {
        return GradientsParams::from_grads(loss.backward(), module);
    };
    let loss = loss.clone().cast(widened(loss.dtype())) * scale;
    let mut gradients = GradientsParams::from_grads(loss.backward(), module);
    active.with_scaling(|it| it.end(module, &mut gradients));
    gradients
}

/// Fails unless `device` can safely compute in `precision`.
pub(super) fn check_device(precision: Precision, device: &Device, rank: usize) -> Result<()> {
    let problem = match precision.dtype() {
        Some(dtype) if !device.supports_dtype(dtype) => "it lacks that type: choose another",
        Some(_) if !checks_dtypes(device) => {
            "without Burn's feature `fusion`, an operation on mixed types there gives garbage and \
             no error: turn that feature on"
        }
        _ => return Ok(()),
    };
    Err(Error::Device(format!(
        "rank {rank} cannot train in {precision} on {:?}, because {problem}",
        device.clone().inner()
    )))
}

/// Fails if mixed `precision` would update weights that are themselves in 16 bits.
pub(crate) fn check_weights<'a>(
    precision: Precision,
    trained: impl Iterator<Item = (&'a str, DType)>,
    rank: usize,
) -> Result<()> {
    let mut trained = trained.filter(|_| precision != Precision::F32);
    match trained.find(|(_, dtype)| matches!(dtype, DType::F16 | DType::BF16)) {
        None => Ok(()),
        Some((path, dtype)) => Err(Error::Usage(format!(
            "rank {rank}: `{path}` is {}, in which small updates vanish: keep trained weights in \
             f32, and the step casts them to {precision}",
            dtype.name()
        ))),
    }
}

/// Says what to do, if `panic` is Burn's complaint about an operation on mixed types.
pub(super) fn explain(precision: Precision, panic: &str, rank: usize) -> Option<Error> {
    // The first is flex's wording, and the second the fusion layer's, which names no type.
    let is_mismatch = panic.contains("dtype mismatch") && panic.contains("F16")
        || panic.ends_with("DTypeMismatch");
    (is_mismatch && precision != Precision::F32).then(|| {
        Error::Usage(format!(
            "rank {rank}: an operation mixed {precision} with another type ({panic}). Pass the \
             model's float inputs and the output of each `Embedding` through `burn_ddp::autocast`, \
             cast the model's output to f32 before the loss, and run layers with f32 tensors of \
             their own, such as `BatchNorm`, in `burn_ddp::in_f32`"
        ))
    })
}
