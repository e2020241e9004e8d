//! Metrics cover the whole data set.

use burn::optim::SgdConfig;
use burn::train::metric::{AurocMetric, ClassReduction, Metric};
use burn::train::{Learner, LearnerSummary, SupervisedTraining};
use tempfile::TempDir;

use crate::common::models::{Classifier, examples, loader};
use crate::common::{device, numbers};
use crate::{across, in_folder, logged, mlp, trained, training};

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
