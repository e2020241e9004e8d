//! Metrics cover the whole data set.

use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::train::metric::{
    AccuracyMetric, AucPrMetric, AurocMetric, CharErrorRate, ClassReduction, FBetaScoreMetric,
    IterationSpeedMetric, LearningRateMetric, Metric, PerplexityMetric, PrecisionMetric,
    RecallMetric, TopKAccuracyMetric, WordErrorRate,
};
use burn::train::{
    InferenceStep, Learner, LearnerSummary, SequenceOutput, SupervisedTraining, TrainOutput,
    TrainStep,
};
use burn_ddp::{DdpConfig, Distributed};
use tempfile::TempDir;

use crate::common::models::{Classifier, Examples, examples, loader};
use crate::common::{Job, Silent, device, noise, numbers};
use crate::jobs::logs;
use crate::models::Spy;
use crate::{across, in_folder, logged, mlp, sgd, trained, training};

/// Training leaves the model as it is.
fn idle() -> Learner<Classifier> {
    Learner::new(mlp(), SgdConfig::new().init(), 0.0)
}

fn loss_and_accuracy(items: std::ops::Range<usize>) -> (f64, f64) {
    let output = mlp().classify(examples(&Vec::from_iter(items), &device()));
    let right = output
        .output
        .argmax(1)
        .squeeze_dim::<1>(1)
        .equal(output.targets);
    (
        numbers(output.loss)[0],
        100.0 * numbers(right.float().mean())[0],
    )
}

#[track_caller]
fn assert_near(actual: f64, expected: f64) {
    assert!(
        (actual - expected).abs() < 1e-4,
        "{actual} is not {expected}"
    );
}

/// Compares the whole-set value of each of plain Burn's logs, of which there must be `count`.
#[track_caller]
fn assert_same_values(ours: &std::path::Path, plain: &std::path::Path, count: usize) {
    let (expected, found) = (logs(plain), logs(ours));
    assert_eq!(expected.len(), count);
    for (path, values) in expected {
        assert_near(*found[&path].last().unwrap(), *values.last().unwrap());
    }
}

#[test]
fn each_validation_item_counts_once() {
    for (items, ranks, split) in [(5, 2, true), (1, 3, true), (23, 3, true), (5, 2, false)] {
        let (_, folder) = in_folder(ranks, move |group, folder| {
            let training = across(
                group,
                folder,
                training(folder, loader(50..57, 2), loader(0..items, 2)),
            );
            trained(training.with_split_validation(split).launch(idle()));
        });
        let (loss, accuracy) = loss_and_accuracy(0..items);
        assert_near(logged(folder.path(), "Loss")[0], loss);
        assert_near(logged(folder.path(), "Accuracy")[0], accuracy);
    }
}

#[test]
fn training_metrics_cover_all_ranks() {
    let (_, folder) = in_folder(3, |group, folder| {
        trained(
            across(
                group,
                folder,
                training(folder, loader(50..57, 2), loader(0..2, 2)),
            )
            .launch(idle()),
        );
    });
    let summary = LearnerSummary::new(folder.path(), &["Loss"]).unwrap();
    assert_near(
        summary.metrics.train[0].entries[0].value,
        loss_and_accuracy(50..57).0,
    );
}

#[test]
fn validation_that_is_already_sharded_is_merged() {
    let (_, folder) = in_folder(2, |group, folder| {
        let valid = loader([0..2, 2..9][group.rank()].clone(), 2);
        trained(across(group, folder, training(folder, loader(0..4, 2), valid)).launch(idle()));
    });
    assert_near(logged(folder.path(), "Loss")[0], loss_and_accuracy(0..9).0);
}

#[test]
fn auroc_equals_plain_burns_whether_or_not_splitting_was_asked_for() {
    let auroc = || AurocMetric::multiclass(ClassReduction::Macro);
    let with_auroc = move |folder: &std::path::Path| -> SupervisedTraining<Classifier> {
        training(folder, loader(0..6, 2), loader(0..40, 4))
            .metric_valid_numeric(auroc())
            .num_epochs(2)
    };
    let plain = TempDir::new().unwrap();
    trained(with_auroc(plain.path()).launch(idle()));
    let expected = logged(plain.path(), &auroc().name());
    assert_eq!(expected.len(), 2);

    for (ranks, split) in [(2, true), (3, true), (2, false)] {
        let (_, folder) = in_folder(ranks, move |group, folder| {
            trained(
                across(group, folder, with_auroc(folder))
                    .with_split_validation(split)
                    .launch(idle()),
            );
        });
        assert_eq!(logged(folder.path(), &auroc().name()), expected);
    }
}

#[test]
fn precision_and_recall_on_sorted_data_equal_plain_burns_in_both_splits() {
    let job = |folder: &std::path::Path| -> SupervisedTraining<Classifier> {
        let mut items = Vec::from_iter(0..64);
        items.sort_by_key(|&item| noise(item as u64, 1)[0] > 0.0);
        let by_class = ClassReduction::Macro;
        training(folder, loader(items.clone(), 8), loader(items, 8)).metrics((
            PrecisionMetric::multiclass(1, by_class),
            RecallMetric::multiclass(1, by_class),
            FBetaScoreMetric::multiclass(2.0, 1, by_class),
            AucPrMetric::multiclass(by_class),
            TopKAccuracyMetric::new(1),
        ))
    };
    let plain = TempDir::new().unwrap();
    trained(job(plain.path()).launch(idle()));
    let (_, folder) = in_folder(2, move |group, folder| {
        drop(trained(across(group, folder, job(folder)).launch(idle())))
    });
    assert_same_values(folder.path(), plain.path(), 14);
}

#[test]
fn rates_and_burns_averages_leave_validation_split_and_give_no_warning() {
    let job = Job::new();
    let endings = job.try_run(2, |group| {
        let training = training(job.folder(), loader(0..8, 2), loader(0..12, 2))
            .num_epochs(2)
            .metrics((
                IterationSpeedMetric::new(),
                PerplexityMetric::new(),
                TopKAccuracyMetric::new(2),
                LearningRateMetric::new(),
            ));
        let model = trained(across(&group, job.folder(), training).launch(sgd(Spy::new())));
        model.validated.lock().unwrap().len()
    });
    for ending in endings {
        assert!(
            ending.result == Some(6) && !ending.output.contains("WARN"),
            "{}",
            ending.output
        );
    }
}

/// Its inputs are the logits of sequences.
#[derive(Module, Debug)]
struct Fixed {
    inner: Classifier,
}

impl TrainStep for Fixed {
    type Input = Examples;
    type Output = SequenceOutput;

    fn step(&self, examples: Examples) -> TrainOutput<SequenceOutput> {
        let item = InferenceStep::step(self, examples.clone());
        let grads = TrainStep::step(&self.inner, examples).grads;
        TrainOutput { grads, item }
    }
}

impl InferenceStep for Fixed {
    type Input = Examples;
    type Output = SequenceOutput;

    fn step(&self, examples: Examples) -> SequenceOutput {
        let logits = examples.inputs.reshape([-1, 4, 4]);
        let targets = logits.clone().abs().argmax(2).squeeze_dim(2);
        SequenceOutput::new(logits.clone().mean(), logits, None, targets)
    }
}

#[test]
fn error_rates_with_padding_equal_plain_burns() {
    let job = |folder: &std::path::Path| -> SupervisedTraining<Fixed> {
        SupervisedTraining::new(folder, loader(0..23, 3), loader(30..47, 3))
            .metrics((
                WordErrorRate::new().with_pad_token(0),
                CharErrorRate::new().with_pad_token(0),
                PerplexityMetric::new().with_pad_token(0),
                AccuracyMetric::new().with_pad_token(0),
            ))
            .with_application_logger(None)
            .renderer(Box::new(Silent))
    };
    let learner = || Learner::new(Fixed { inner: mlp() }, SgdConfig::new().init(), 0.0);
    let plain = TempDir::new().unwrap();
    trained(job(plain.path()).launch(learner()));
    let (_, folder) = in_folder(3, move |group, folder| {
        trained(
            job(folder)
                .distributed(group, folder, DdpConfig::new())
                .launch(learner()),
        );
    });
    assert_same_values(folder.path(), plain.path(), 8);
}

#[test]
fn each_validation_item_counts_once_when_the_ranks_batch_sizes_differ() {
    for sizes in [[4, 2], [2, 8]] {
        let (seen, _) = in_folder(2, move |group, folder| {
            let training = training(folder, loader(0..4, 2), loader(0..10, sizes[group.rank()]));
            let model = trained(across(group, folder, training).launch(sgd(Spy::new())));
            model.validated.lock().unwrap().concat()
        });
        assert_eq!(seen.concat(), Vec::from_iter(0..10));
    }
}
