//! Small models to build cases from.

use burn::module::{Param, ParamId};
use burn::nn::{Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::kind::Basic;
use burn_ddp::{Ddp, DdpConfig, ProcessGroup};

use crate::common::{rows, seeded};

pub const WIDTH: usize = 4;
/// The bytes of one layer's weight and bias.
pub const LAYER_BYTES: usize = 4 * (WIDTH * WIDTH + WIDTH);

pub type Layers = Vec<Linear>;

pub fn layers(count: usize, seed: u64, device: &Device) -> Layers {
    let layer = |_| LinearConfig::new(WIDTH, WIDTH).init(device);
    seeded((0..count).map(layer).collect(), seed)
}

/// Wraps `count` layers, with about a bucket for each.
pub fn wrapped(group: &ProcessGroup, count: usize) -> (Ddp, Layers) {
    let model = layers(count, group.rank() as u64, &group.device().autodiff());
    let config = DdpConfig::new().with_bucket_bytes(LAYER_BYTES);
    Ddp::new(group, model, config).unwrap()
}

pub fn inputs<M: Module>(model: &M, items: &[usize]) -> Tensor<2> {
    rows(items, WIDTH, &model.devices()[0])
}

/// Sends `x` through the layers that `route` lists.
pub fn through(model: &Layers, route: impl IntoIterator<Item = usize>, x: Tensor<2>) -> Tensor<2> {
    let layer = |x, index: usize| model[index].forward(x).tanh();
    route.into_iter().fold(x, layer)
}

/// A mean over the rows.
pub fn loss(output: Tensor<2>) -> Tensor<1> {
    (output - 0.5).square().mean()
}

pub fn backward<M: Module>(model: &M, output: Tensor<2>) -> GradientsParams {
    GradientsParams::from_grads(loss(output).backward(), model)
}

/// The gradients of all layers in turn.
pub fn straight(model: &Layers, items: &[usize]) -> GradientsParams {
    backward(model, through(model, 0..model.len(), inputs(model, items)))
}

/// The gradients when each item takes a `route` of its own.
pub fn routed(
    model: &Layers,
    items: &[usize],
    route: impl Fn(usize) -> Vec<usize>,
) -> GradientsParams {
    let output = |&item: &usize| through(model, route(item), inputs(model, &[item]));
    backward(model, Tensor::cat(items.iter().map(output).collect(), 0))
}

/// A model whose gradient the test chooses: see [`with_gradient`].
pub type Knob = Param<Tensor<2>>;

pub fn with_gradient(knob: &Knob, gradient: Tensor<2>) -> GradientsParams {
    GradientsParams::from_grads((knob.val() * gradient).sum().backward(), knob)
}

/// A parameter that is not trained.
pub fn buffer<const D: usize, K: Basic>(tensor: Tensor<D, K>) -> Param<Tensor<D, K>>
where
    Tensor<D, K>: burn::module::ParameterValue,
{
    Param::initialized(ParamId::new(), tensor)
}
