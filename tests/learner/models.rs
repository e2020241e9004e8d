//! Models for particular tests.

use std::sync::{Arc, Mutex};

use burn::nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};

use crate::common::models::{CLASSES, Classifier, Examples, WIDTH, classify};
use crate::common::{device, seeded};

/// An MLP that notes the items of each batch it trains on.
#[derive(Module, Debug)]
pub struct Spy {
    pub inner: Classifier,
    #[module(skip)]
    pub batches: Arc<Mutex<Vec<Vec<usize>>>>,
    #[module(skip)]
    pub validated: Arc<Mutex<Vec<Vec<usize>>>>,
    dropout: Dropout,
    /// It doubles a gradient in the batch that has this item.
    doubles_at: Option<usize>,
}

impl Spy {
    pub fn new() -> Self {
        Self {
            inner: crate::mlp(),
            batches: Arc::default(),
            validated: Arc::default(),
            dropout: DropoutConfig::new(0.0).init(),
            doubles_at: None,
        }
    }

    pub fn with_dropout() -> Self {
        Self {
            dropout: DropoutConfig::new(0.3).init(),
            ..Self::new()
        }
    }

    pub fn doubling_at(item: usize) -> Self {
        Self {
            doubles_at: Some(item),
            ..Self::new()
        }
    }

    pub fn batches(&self) -> Vec<Vec<usize>> {
        self.batches.lock().unwrap().clone()
    }
}

impl TrainStep for Spy {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, mut examples: Examples) -> TrainOutput<ClassificationOutput> {
        self.batches.lock().unwrap().push(examples.items.clone());
        let doubles = self
            .doubles_at
            .is_some_and(|it| examples.items.contains(&it));
        examples.inputs = self.dropout.forward(examples.inputs);
        let mut output = TrainStep::step(&self.inner, examples);
        if doubles {
            let id = self.inner.head.weight.id;
            let gradient = output.grads.remove::<2>(id).unwrap();
            output.grads.register(id, gradient * 2.0);
        }
        output
    }
}

impl InferenceStep for Spy {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> ClassificationOutput {
        self.validated.lock().unwrap().push(examples.items.clone());
        self.inner.classify(examples)
    }
}

/// Has batch norm and dropout.
#[derive(Module, Debug)]
pub struct Noisy {
    first: Linear,
    pub norm: BatchNorm,
    dropout: Dropout,
    head: Linear,
    #[module(skip)]
    pub batches: Arc<Mutex<Vec<Vec<usize>>>>,
}

impl Noisy {
    pub fn new(seed: u64) -> Self {
        let device = device();
        let model = Self {
            first: LinearConfig::new(WIDTH, 32).init(&device),
            norm: BatchNormConfig::new(32).init(&device),
            dropout: DropoutConfig::new(0.3).init(),
            head: LinearConfig::new(32, CLASSES).init(&device),
            batches: Arc::default(),
        };
        seeded(model, seed)
    }
}

impl TrainStep for Noisy {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> TrainOutput<ClassificationOutput> {
        self.batches.lock().unwrap().push(examples.items.clone());
        let output = InferenceStep::step(self, examples);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Noisy {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> ClassificationOutput {
        let hidden = self
            .norm
            .forward(self.first.forward(examples.inputs))
            .tanh();
        classify(
            self.head.forward(self.dropout.forward(hidden)),
            examples.labels,
        )
    }
}
