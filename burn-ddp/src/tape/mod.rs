//! Our own nodes on Burn's autodiff tape, which catch each gradient as backward makes it.
//!
//! Everything that depends on how the tape works is in this folder, so that an upgrade of Burn
//! is local. The facts relied on: nodes run by depth, deepest first; a node is one deeper than its
//! deepest parent, tracked or not; and a recorded operation holds a reference to each parent.

mod casts;
mod ladder;
mod leaf;
mod ops;
mod remade;
mod tapped;
mod taps;
mod uses;

use burn::backend::autodiff::grads::Gradients;
use burn::backend::{Dispatch, DispatchDevice};
use burn::prelude::*;

pub(crate) use casts::{Casts, embedding_tables};
pub(crate) use ladder::Ladder;
use ops::{Backprop, Callback, Decorator};
pub(crate) use remade::{anchored, record_remade};
pub(crate) use taps::{Backward, Listener, Recording, Taps};
pub(crate) use uses::NEVER_USED;

use crate::{Error, Result};

/// Records a node that has the value of `value`, but `parents` in place of its history.
/// Backward calls `on_backward` when it gets there.
fn record<const D: usize>(
    value: Tensor<D>,
    parents: (Tensor<1>, Tensor<1>),
    on_backward: impl Fn(&mut dyn Backprop) + Send + Sync + 'static,
) -> Tensor<D> {
    Tensor::from_dispatch(Dispatch::record(
        value.into_dispatch(),
        parents.0.into_dispatch(),
        parents.1.into_dispatch(),
        Callback::new(on_backward),
    ))
}

/// Makes `output` a function of `input`. `backward` turns the flat gradient of the first into that
/// of the second.
pub(crate) fn record_function<const D: usize>(
    input: Tensor<1>,
    output: Tensor<D>,
    backward: impl Fn(Tensor<1>) -> Tensor<1> + Send + Sync + 'static,
) -> Tensor<D> {
    record(output, (input.clone(), input), move |node| {
        let gradient = node.take_gradient();
        node.pass_on(backward(gradient));
    })
}

/// A number that a tensor with autodiff shares with its clones, and with nothing else. Tensors are
/// immutable, so a new value has a new one.
pub(crate) fn autodiff_id<const D: usize>(tensor: &Tensor<D>) -> Option<u64> {
    (tensor.is_autodiff() && tensor.dtype().is_float())
        .then(|| Dispatch::node_id(tensor.clone().into_dispatch()))
        .flatten()
}

/// Fails unless the decorator was compiled for the back end of `device`.
pub(crate) fn ensure_supported(device: &Device) -> Result<()> {
    match device.clone().inner().as_dispatch() {
        #[cfg(feature = "flex")]
        DispatchDevice::Flex(_) => Ok(()),
        #[cfg(feature = "cubecl")]
        DispatchDevice::Cube(_) => Ok(()),
        _ => Err(Error::Device(format!(
            "burn-ddp was built without support for {device:?}: turn on its feature for that back \
             end (flex, cpu, wgpu, vulkan, metal, cuda or rocm)"
        ))),
    }
}
