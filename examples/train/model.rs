//! An ordinary Burn model. Nothing in it knows about ranks.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{
    BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Linear, LinearConfig, PaddingConfig2d,
};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};

use crate::data::ImageBatch;

#[derive(Module, Debug)]
pub struct Cnn {
    blocks: Vec<Block>,
    hidden: Linear,
    dropout: Dropout,
    head: Linear,
}

/// Halves the width and the height.
#[derive(Module, Debug)]
struct Block {
    conv: Conv2d,
    norm: BatchNorm,
}

impl Cnn {
    pub fn new(device: &Device) -> Self {
        let block = |channels: [usize; 2]| Block {
            conv: Conv2dConfig::new(channels, [3, 3])
                .with_stride([2, 2])
                .with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1))
                .with_bias(false)
                .init(device),
            norm: BatchNormConfig::new(channels[1]).init(device),
        };
        Self {
            blocks: vec![block([1, 16]), block([16, 32])],
            hidden: LinearConfig::new(32 * 7 * 7, 128).init(device),
            dropout: DropoutConfig::new(0.2).init(),
            head: LinearConfig::new(128, 10).init(device),
        }
    }

    pub fn classify(&self, batch: ImageBatch) -> ClassificationOutput {
        let apply = |x, block: &Block| relu(block.norm.forward(block.conv.forward(x)));
        let features = self
            .blocks
            .iter()
            .fold(batch.images, apply)
            .flatten::<2>(1, 3);
        let logits = self
            .head
            .forward(self.dropout.forward(relu(self.hidden.forward(features))));
        let loss = CrossEntropyLossConfig::new().init(&logits.device());
        ClassificationOutput::new(
            loss.forward(logits.clone(), batch.labels.clone()),
            logits,
            batch.labels,
        )
    }
}

impl TrainStep for Cnn {
    type Input = ImageBatch;
    type Output = ClassificationOutput;

    fn step(&self, batch: ImageBatch) -> TrainOutput<ClassificationOutput> {
        let output = self.classify(batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Cnn {
    type Input = ImageBatch;
    type Output = ClassificationOutput;

    fn step(&self, batch: ImageBatch) -> ClassificationOutput {
        self.classify(batch)
    }
}
