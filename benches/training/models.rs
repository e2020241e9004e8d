//! The models. Each takes rows of noise, and its loss is the mean square of its output.

use burn::module::Param;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Linear, LinearConfig, PaddingConfig2d};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::activation::relu;

pub trait Workload: Module {
    /// The numbers in one item of a batch.
    const INPUTS: usize;

    fn loss(&self, input: Tensor<2>) -> Tensor<1>;

    fn input(batch: usize, device: &Device) -> Tensor<2> {
        Tensor::random(
            [batch, Self::INPUTS],
            Distribution::Normal(0.0, 1.0),
            device,
        )
    }

    fn gradients(&self, input: &Tensor<2>) -> GradientsParams {
        GradientsParams::from_grads(self.loss(input.clone()).backward(), self)
    }
}

/// 12 × (Linear 1024→1024, ReLU).
#[derive(Module, Debug, Default)]
pub struct Mlp {
    layers: Vec<Linear>,
}

impl Mlp {
    pub fn new(device: &Device) -> Self {
        let layer = |_| LinearConfig::new(Self::INPUTS, Self::INPUTS).init(device);
        Self {
            layers: (0..12).map(layer).collect(),
        }
    }
}

impl Workload for Mlp {
    const INPUTS: usize = 1024;

    fn loss(&self, input: Tensor<2>) -> Tensor<1> {
        let output = (self.layers.iter()).fold(input, |x, layer| relu(layer.forward(x)));
        output.square().mean()
    }
}

/// Eight 3 × 3 convolutions on 32 × 32 images. Every other one halves the side.
#[derive(Module, Debug)]
pub struct Cnn {
    layers: Vec<Conv2d>,
}

impl Cnn {
    pub fn new(device: &Device) -> Self {
        let channels = [3, 32, 64, 64, 128, 128, 256, 256, 512];
        let layer = |index: usize| {
            Conv2dConfig::new([channels[index], channels[index + 1]], [3, 3])
                .with_stride([1 + index % 2; 2])
                .with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1))
                .init(device)
        };
        Self {
            layers: (0..channels.len() - 1).map(layer).collect(),
        }
    }
}

impl Workload for Cnn {
    const INPUTS: usize = 3 * 32 * 32;

    fn loss(&self, input: Tensor<2>) -> Tensor<1> {
        let images = input.reshape([-1, 3, 32, 32]);
        let output = (self.layers.iter()).fold(images, |x, layer| relu(layer.forward(x)));
        output.square().mean()
    }
}

/// Six encoder layers of width 256, on 64 tokens.
#[derive(Module, Debug)]
pub struct Transformer {
    encoder: TransformerEncoder,
    head: Linear,
}

impl Transformer {
    pub fn new(device: &Device) -> Self {
        let encoder = TransformerEncoderConfig::new(256, 1024, 4, 6).with_dropout(0.0);
        Self {
            encoder: encoder.init(device),
            head: LinearConfig::new(256, 256).init(device),
        }
    }
}

impl Workload for Transformer {
    const INPUTS: usize = 64 * 256;

    fn loss(&self, input: Tensor<2>) -> Tensor<1> {
        let tokens = TransformerEncoderInput::new(input.reshape([-1, 64, 256]));
        let output = self.head.forward(self.encoder.forward(tokens));
        output.square().mean()
    }
}

/// Any number of tensors with next to no arithmetic, so that what is left is overhead.
#[derive(Module, Debug)]
pub struct Heap {
    tensors: Vec<Param<Tensor<1>>>,
}

impl Heap {
    pub fn new(tensors: usize, length: usize, device: &Device) -> Self {
        let tensor = |_| Param::from_tensor(Tensor::ones([length], device));
        Self {
            tensors: (0..tensors).map(tensor).collect(),
        }
    }
}

impl Workload for Heap {
    const INPUTS: usize = 1;

    fn loss(&self, input: Tensor<2>) -> Tensor<1> {
        let means = self.tensors.iter().map(|tensor| tensor.val().mean());
        let output = Tensor::cat(means.collect(), 0) * input.mean();
        output.square().mean()
    }
}
