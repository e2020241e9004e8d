//! What a `TrainStep` does to its gradients counts as it does in plain Burn.

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};
use burn_ddp::Sharding;

use crate::common::models::{Classifier, Examples, loader};
use crate::common::{Job, Spy, assert_close, unanimous, weights};
use crate::jobs::{Edit, Seed, Setup, Source};
use crate::random_jobs::check;
use crate::{TOLERANCE, across, in_folder, mlp, sgd, trained, training};

const SOURCES: [Source; 3] = [
    Source::Burn {
        workers: 0,
        seed: Seed::None,
    },
    Source::Sampled { workers: 0 },
    Source::OwnShards,
];

fn accumulating(source: Source, edit: Edit) -> Setup {
    Setup {
        source,
        edit,
        accumulation: 3,
        ..Setup::default()
    }
}

#[test]
fn each_edit_equals_plain_burn_with_accumulation() {
    for (source, ranks) in SOURCES.into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
        let edits = [
            Edit::None,
            Edit::Clamp,
            Edit::ClipOver(1.2),
            Edit::SkipOver(1.2),
            Edit::DropAt(7),
        ];
        let weights = edits.map(|edit| check(accumulating(source, edit), ranks, None));
        assert!(
            weights[1..].iter().all(|it| *it != weights[0]),
            "an edit never struck"
        );
    }
}

#[test]
fn a_step_that_edits_nothing_exchanges_once_and_one_that_edits_in_each_micro_batch() {
    // Two epochs of two steps. Burn's loader has its first micro-batch tried apart.
    for (source, edit, exchanges) in [
        (SOURCES[1], Edit::None, 4),
        (SOURCES[0], Edit::None, 5),
        (SOURCES[0], Edit::Clamp, 12),
    ] {
        in_folder(2, move |group, folder| {
            let (group, spy) = Spy::on(group.clone());
            accumulating(source, edit).play(&group, folder, 0, usize::MAX);
            assert_eq!(spy.launched(), exchanges, "{source:?}, {edit:?}");
        });
    }
}

#[test]
fn a_late_edit_on_batches_that_cannot_be_had_again_is_owned_up_to() {
    let job = Job::new();
    let endings = job.try_run(2, |group| {
        let late = crate::models::Spy::doubling_at(10);
        let loaders = [100 * group.rank()..100 * group.rank() + 12, 0..4];
        let [train, valid] = loaders.map(|items| loader(items, 2));
        let training = training(job.folder(), train, valid).grads_accumulation(3);
        let training = across(&group, job.folder(), training);
        trained(
            training
                .with_sharding(Sharding::AlreadySharded)
                .launch(sgd(late)),
        );
    });
    let output = &endings[0].output;
    assert_eq!(
        output.matches("Step 2 has edited or dropped").count(),
        1,
        "{output}"
    );
}

/// Gives no gradients for a batch with item 5, whose inputs are NaN.
#[derive(Module, Debug)]
struct Careful {
    inner: Classifier,
    runs_backward: bool,
}

impl crate::Model for Careful {}

impl TrainStep for Careful {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, mut examples: Examples) -> TrainOutput<ClassificationOutput> {
        let is_bad = examples.items.contains(&5);
        examples.inputs = examples.inputs * if is_bad { f32::NAN } else { 1.0 };
        let item = self.inner.classify(examples);
        let grads = (!is_bad || self.runs_backward).then(|| item.loss.backward());
        let grads = grads
            .filter(|_| !is_bad)
            .map(|it| GradientsParams::from_grads(it, self));
        TrainOutput {
            grads: grads.unwrap_or_default(),
            item,
        }
    }
}

impl InferenceStep for Careful {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> ClassificationOutput {
        self.inner.classify(examples)
    }
}

#[test]
fn a_nan_skip_equals_plain_burn_at_no_cost_and_one_before_backward_gets_a_warning() {
    let job = Job::new();
    let learner = |runs_backward| {
        sgd(Careful {
            inner: mlp(),
            runs_backward,
        })
    };
    // Item 5 is in the second step: in its last micro-batch of three, and its second of four.
    for (accumulation, runs_backward) in [(1, true), (3, true), (4, true), (1, false)] {
        let folder = job.folder().join(format!("{accumulation} {runs_backward}"));
        let training =
            |train| training(&folder, train, loader(0..4, 2)).grads_accumulation(accumulation);
        let endings = job.try_run(2, |group| {
            let own = loader(100 * group.rank()..100 * group.rank() + 12, 1);
            let training =
                across(&group, &folder, training(own)).with_sharding(Sharding::AlreadySharded);
            weights(&trained(training.launch(learner(runs_backward))))
        });
        let output = &endings[0].output;
        assert_eq!(
            output.matches("WARN").count(),
            usize::from(!runs_backward),
            "{output}"
        );
        assert_eq!(output.contains("call `backward()` first"), !runs_backward);
        if runs_backward && job.is_test() {
            let union = loader((0..12).flat_map(|it| [it, 100 + it]), 2);
            let plain = weights(&trained(training(union).launch(learner(true))));
            assert_close(
                &unanimous(endings.into_iter().map(|it| it.result).collect()).unwrap(),
                &plain,
                TOLERANCE,
            );
        }
    }
}
