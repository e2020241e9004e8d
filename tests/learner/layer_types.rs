//! Batch norm decides how a Burn loader is shared out. Ours is known by its type, not its name.

use burn::module::ModuleDisplay;
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::prelude::*;
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};
use burn_ddp::ProcessGroup;

use crate::common::device;
use crate::common::models::{Examples, loader};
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
fn only_our_own_sync_batch_norm_lets_ranks_take_slices() {
    for (has_namesake, on_rank_0) in [(false, [[0, 1], [2, 3]]), (true, [[0, 1], [4, 5]])] {
        let (batches, _) = in_folder(2, move |group, folder| {
            let training = training(folder, loader(0..8, 2), loader(0..4, 2));
            let learner = sgd(with_norms(group, has_namesake));
            trained(across(group, folder, training).launch(learner))
                .spy
                .batches()
        });
        assert_eq!(batches[0], on_rank_0);
    }
}

#[test]
fn a_printed_sync_batch_norm_shows_its_group() {
    in_folder(1, |group, _| {
        let text = with_norms(group, false).ours[0].format(Default::default());
        assert!(text.contains(&format!("group: {group:?}")), "{text}");
    });
}
