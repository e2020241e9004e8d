//! Mixed precision and clipping in the Learner.

use std::path::Path;

use burn::optim::{GradientsAccumulator, SgdConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};
use burn_ddp::{
    CurrentBatch, DdpConfig, Distributed, Precision, ProcessGroup, SampledLoader, Sampler, autocast,
};

use crate::common::models::{
    Classifier, ExampleBatcher, Examples, Kind, dataset, examples, loader,
};
use crate::common::{Values, assert_close, device, gradients, on_threads, unanimous, weights};
use crate::{Model, in_folder, logged, sgd, trained, training};

const ITEMS: usize = 24;
const MAX_NORM: f64 = 0.2;

#[derive(Module, Debug)]
struct Mixed {
    classifier: Classifier,
    #[module(skip)]
    dtype: DType,
    /// Any batch that has it overflows.
    bad_item: usize,
}

impl TrainStep for Mixed {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> TrainOutput<ClassificationOutput> {
        let is_bad = examples.items.contains(&self.bad_item);
        let item = InferenceStep::step(self, examples);
        let expected = CurrentBatch::get().map_or(DType::F32, |_| self.dtype);
        assert_eq!(item.loss.dtype(), expected);
        let loss = item.loss.clone().cast(DType::F32) * if is_bad { 1e9 } else { 0.25 };
        let grads = burn_ddp::backward(&loss, self);
        TrainOutput { grads, item }
    }
}

impl InferenceStep for Mixed {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> ClassificationOutput {
        let inputs = autocast(examples.inputs);
        self.classifier.classify(Examples { inputs, ..examples })
    }
}

impl Model for Mixed {}

#[derive(Clone, Copy)]
struct Setup {
    kind: Kind,
    precision: (Precision, DType),
    bad_item: usize,
}

impl Setup {
    fn model(self) -> Mixed {
        Mixed {
            classifier: Classifier::new(self.kind, 0, &device()),
            dtype: self.precision.1,
            bad_item: self.bad_item,
        }
    }

    /// Each step has two micro-batches of 6 items.
    fn train(self, group: &ProcessGroup, folder: &Path, epochs: usize) -> Values {
        let batch_size = 6 / group.world_size();
        let train = SampledLoader::new(dataset(0..ITEMS), ExampleBatcher, batch_size, 1);
        let config = DdpConfig::new().with_precision(self.precision.0);
        let training = training(folder, train.build(group), loader(50..55, 2))
            .grads_accumulation(2)
            .num_epochs(epochs)
            .distributed(group, folder, config.with_max_grad_norm(MAX_NORM))
            .resume_latest();
        weights(&trained(training.launch(sgd(self.model()))))
    }

    /// Plain Burn in f32, which leaves out the steps that have the bad item.
    fn plain(self, epochs: usize) -> Values {
        let alone = on_threads(1, |group| group).remove(0);
        let (mut model, mut optim) = (self.model(), SgdConfig::new().init());
        let batches = (0..epochs).flat_map(|it| Sampler::shuffled(ITEMS, 6, 1).epoch(&alone, it));
        let batches = Vec::from_iter(batches.map(|it| it.into_item().unwrap()));
        for step in batches
            .chunks(2)
            .filter(|it| !it.concat().contains(&self.bad_item))
        {
            let mut sum = GradientsAccumulator::new();
            for items in step {
                sum.accumulate(
                    &model,
                    TrainStep::step(&model, examples(items, &device())).grads,
                );
            }
            let sum = sum.grads();
            let squares: f64 = gradients(&model, &sum)
                .values()
                .flatten()
                .map(|it| it * it)
                .sum();
            model = optim.step(0.1 * (MAX_NORM / squares.sqrt()).min(1.0), model, sum);
        }
        weights(&model)
    }

    /// It compares how far the weights have moved, since they themselves hardly differ.
    fn check(self, actual: &Values, epochs: usize, tolerance: f64) {
        let start = weights(&self.model()).into_values().flatten();
        let start = Vec::from_iter(start);
        let moves = |end: &Values| {
            let moves = end
                .values()
                .flatten()
                .zip(&start)
                .map(|(end, start)| end - start);
            Values::from([("all".into(), moves.collect())])
        };
        assert_close(&moves(actual), &moves(&self.plain(epochs)), tolerance);
    }
}

#[test]
fn each_precision_follows_plain_burn_with_accumulation_and_clipping() {
    for (precision, tolerance) in [
        ((Precision::F32, DType::F32), 1e-4),
        ((Precision::Bf16, DType::BF16), 5e-2),
        ((Precision::F16, DType::F16), 1e-2),
    ] {
        for (kind, ranks) in [(Kind::Mlp, 1), (Kind::Cnn, 2), (Kind::Transformer, 3)] {
            let bad_item = usize::MAX;
            let setup = Setup {
                kind,
                precision,
                bad_item,
            };
            let (all, folder) = in_folder(ranks, move |group, path| setup.train(group, path, 2));
            setup.check(&unanimous(all), 2, tolerance);
            assert!(
                logged(folder.path(), "Loss")
                    .iter()
                    .all(|it| (0.1..3.0).contains(it))
            );
        }
    }
}

#[test]
fn overflowed_steps_are_skipped_and_a_resumed_run_has_the_same_bits() {
    let setup = Setup {
        kind: Kind::Mlp,
        precision: (Precision::F16, DType::F16),
        bad_item: 5,
    };
    let whole = unanimous(in_folder(2, move |group, path| setup.train(group, path, 4)).0);
    setup.check(&whole, 4, 1e-2);
    let (resumed, _folder) = in_folder(2, move |group, path| {
        setup.train(group, path, 2);
        setup.train(group, path, 4)
    });
    assert_eq!(unanimous(resumed), whole);
}
