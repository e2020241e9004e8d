//! Small classifiers of [`rows`] of noise, with no dropout and no batch norm.

use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::InMemDataset;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};

use super::{noise, rows, seeded};

pub const WIDTH: usize = 16;
pub const CLASSES: usize = 2;

#[derive(Clone, Debug)]
pub struct Examples {
    pub items: Vec<usize>,
    pub inputs: Tensor<2>,
    pub labels: Tensor<1, Int>,
}

/// An item's class is the sign of its first input.
pub fn examples(items: &[usize], device: &Device) -> Examples {
    let labels: Vec<i32> = items
        .iter()
        .map(|&item| (noise(item as u64, 1)[0] > 0.0).into())
        .collect();
    Examples {
        items: items.to_vec(),
        inputs: rows(items, WIDTH, device),
        labels: Tensor::from_data(TensorData::new(labels, [items.len()]), device),
    }
}

pub struct ExampleBatcher;

impl Batcher<usize, Examples> for ExampleBatcher {
    fn batch(&self, items: Vec<usize>, device: &Device) -> Examples {
        examples(&items, device)
    }
}

pub fn dataset(items: impl IntoIterator<Item = usize>) -> InMemDataset<usize> {
    InMemDataset::new(items.into_iter().collect())
}

/// Burn's own loader, with no shuffling.
pub fn loader(
    items: impl IntoIterator<Item = usize>,
    batch_size: usize,
) -> Arc<dyn DataLoader<Examples>> {
    DataLoaderBuilder::new(ExampleBatcher)
        .batch_size(batch_size)
        .build(dataset(items))
}

pub fn classify(logits: Tensor<2>, labels: Tensor<1, Int>) -> ClassificationOutput {
    let loss = CrossEntropyLossConfig::new().init(&logits.device());
    ClassificationOutput::new(loss.forward(logits.clone(), labels.clone()), logits, labels)
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Mlp,
    Cnn,
    Transformer,
}

#[derive(Module, Debug)]
pub struct Classifier {
    linear: Option<Linear>,
    convs: Vec<Conv2d>,
    encoder: Option<TransformerEncoder>,
    pub head: Linear,
}

impl Classifier {
    pub fn new(kind: Kind, seed: u64, device: &Device) -> Self {
        let head = LinearConfig::new(WIDTH, CLASSES).init(device);
        let mut model = Self {
            linear: None,
            convs: Vec::new(),
            encoder: None,
            head,
        };
        match kind {
            Kind::Mlp => model.linear = Some(LinearConfig::new(WIDTH, WIDTH).init(device)),
            Kind::Cnn => {
                model.convs = [[1, 3], [3, 4]]
                    .map(|channels| Conv2dConfig::new(channels, [2, 2]).init(device))
                    .into()
            }
            Kind::Transformer => {
                model.encoder = Some(
                    TransformerEncoderConfig::new(4, 8, 2, 1)
                        .with_dropout(0.0)
                        .init(device),
                )
            }
        }
        seeded(model, seed)
    }

    pub fn classify(&self, examples: Examples) -> ClassificationOutput {
        let (x, count) = (examples.inputs, examples.items.len());
        let features = match (&self.linear, &self.encoder) {
            (Some(linear), _) => linear.forward(x).tanh(),
            (_, Some(encoder)) => encoder
                .forward(TransformerEncoderInput::new(x.reshape([count, 4, 4])))
                .flatten(1, 2),
            _ => self
                .convs
                .iter()
                .fold(x.reshape([count, 1, 4, 4]), |x, conv| {
                    conv.forward(x).tanh()
                })
                .flatten(1, 3),
        };
        classify(self.head.forward(features), examples.labels)
    }

    /// The gradients of the mean loss on `items`.
    pub fn backward(&self, items: &[usize]) -> GradientsParams {
        // A `base()` that lived through backward would send every test down the slow path.
        let device = self.head.weight.base().device();
        TrainStep::step(self, examples(items, &device)).grads
    }
}

impl TrainStep for Classifier {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> TrainOutput<ClassificationOutput> {
        let output = self.classify(examples);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Classifier {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> ClassificationOutput {
        self.classify(examples)
    }
}
