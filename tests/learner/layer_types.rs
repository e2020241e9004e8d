//! Batch norm decides how a Burn loader is shared out. Ours is known by its type, not its name.

use burn::data::dataloader::DataLoaderBuilder;
use burn::module::ModuleDisplay;
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::prelude::*;
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};
use burn_ddp::ProcessGroup;

use crate::common::models::{ExampleBatcher, Examples, dataset, loader};
use crate::common::{Job, device};
use crate::loaders::by_class;
use crate::models::Spy;
use crate::{Model, across, in_folder, sgd, trained, training};

/// A user's own layer, which syncs nothing.
#[derive(Module, Debug)]
struct SyncBatchNorm {
    norm: BatchNorm,
}

#[derive(Module, Debug)]
struct WithNorms {
    spy: Spy,
    namesake: Option<SyncBatchNorm>,
    ours: Vec<burn_ddp::SyncBatchNorm>,
}

impl TrainStep for WithNorms {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> TrainOutput<ClassificationOutput> {
        TrainStep::step(&self.spy, examples)
    }
}

impl InferenceStep for WithNorms {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> ClassificationOutput {
        InferenceStep::step(&self.spy, examples)
    }
}

impl Model for WithNorms {}

fn with_norms(group: &ProcessGroup, has_namesake: bool) -> WithNorms {
    let norm = || BatchNormConfig::new(2).init(&device());
    WithNorms {
        spy: Spy::new(),
        ours: Vec::from([(); 2].map(|()| burn_ddp::SyncBatchNorm::new(group, norm()))),
        namesake: has_namesake.then(|| SyncBatchNorm { norm: norm() }),
    }
}

#[test]
fn only_our_own_sync_batch_norm_needs_no_mixed_batches() {
    let job = Job::new();
    let are_mixed = [false, true].map(|has_namesake| {
        let folder = job.folder().join(has_namesake.to_string());
        let endings = job.try_run(2, |group| {
            let train = DataLoaderBuilder::new(ExampleBatcher)
                .batch_size(32)
                .shuffle(1);
            let training = training(
                &folder,
                train.build(dataset(by_class(0..640))),
                loader(0..4, 2),
            );
            let learner = sgd(with_norms(&group, has_namesake));
            trained(across(&group, &folder, training).launch(learner));
        });
        endings[0].output.contains("`Sharding::Interleaved`")
    });
    assert_eq!(are_mixed, [false, true]);
}

#[test]
fn a_printed_sync_batch_norm_shows_its_group() {
    in_folder(1, |group, _| {
        let text = with_norms(group, false).ours[0].format(Default::default());
        assert!(text.contains(&format!("group: {group:?}")), "{text}");
    });
}
