//! Burn's `Evaluator` across ranks, against the same in one process.

use std::collections::BTreeMap;
use std::path::Path;

use burn::prelude::*;
use burn::train::EvaluatorBuilder;
use burn::train::metric::{AccuracyMetric, LossMetric};
use burn_ddp::DistributedEvaluation;
use tempfile::TempDir;

use crate::common::models::{Classifier, ExampleBatcher, Kind, loader};
use crate::common::{Silent, device};
use crate::scripted::Scripted;
use crate::stopping::broken_at;
use crate::user_metrics::{WithOwnOutput, WorstLoss};
use crate::{Loader, in_folder, mlp};

/// The lines of each metric log under `folder`, sorted.
fn logs(folder: &Path) -> BTreeMap<String, Vec<String>> {
    let mut found = BTreeMap::new();
    for path in folder.read_dir().unwrap().map(|it| it.unwrap().path()) {
        let name = path.file_name().unwrap().to_string_lossy();
        if path.is_dir() {
            found.extend(
                logs(&path)
                    .into_iter()
                    .map(|(it, lines)| (format!("{name}/{it}"), lines)),
            );
        } else {
            let text = std::fs::read_to_string(&path).unwrap();
            let mut lines = Vec::from_iter(text.lines().map(String::from));
            lines.sort();
            found.insert(name.into(), lines);
        }
    }
    found
}

macro_rules! builder {
    ($folder:expr, $($metric:expr),*) => {
        EvaluatorBuilder::new($folder).metrics(($($metric,)*)).renderer(Box::new(Silent))
    };
}

fn sets() -> [(&'static str, Loader); 3] {
    let stream = Vec::from_iter((50..57).map(|it| vec![it, it + 10]));
    [
        ("ragged", loader(0..23, 4)),
        ("tiny", loader(30..31, 4)),
        ("stream", Scripted::stream(ExampleBatcher, stream, 0)),
    ]
}

#[test]
fn each_batch_is_evaluated_once_and_written_once() {
    let plain = TempDir::new().unwrap();
    let builder = builder!(plain.path(), AccuracyMetric::new(), LossMetric::new());
    drop(builder.build(mlp().valid()).eval_all(sets()));
    let expected = logs(plain.path());
    assert_eq!(expected.len(), 6, "{expected:?}");

    for ranks in [1, 3] {
        let (batches, folder) = in_folder(ranks, |group, folder| {
            let (spy, metrics) = (
                crate::models::Spy::new(),
                (AccuracyMetric::new(), LossMetric::new()),
            );
            let builder = builder!(folder, metrics.0, metrics.1);
            let result = builder
                .distributed(group)
                .build(spy.valid())
                .eval_all(sets());
            assert!(result.error.is_none() && result.interrupted.is_none());
            spy.validated.lock().unwrap().len()
        });
        assert_eq!(logs(folder.path()), expected);
        assert!(batches.iter().all(|own| *own >= 4) && batches.iter().sum::<usize>() == 14);
    }
}

#[test]
fn an_output_of_the_users_own_is_exact_whether_or_not_it_travels() {
    let model = || WithOwnOutput { inner: mlp() }.valid();
    let plain = TempDir::new().unwrap();
    drop(
        builder!(plain.path(), WorstLoss::default())
            .build(model())
            .eval("all", loader(0..12, 2)),
    );
    for (travels, is_sharded) in [(false, false), (true, false), (true, true)] {
        let (_, folder) = in_folder(2, move |group, folder| {
            let mut builder = builder!(folder, WorstLoss::default()).distributed(group);
            if travels {
                builder = builder.with_portable_outputs();
            }
            let items = if is_sharded {
                [0..4, 4..12][group.rank()].clone()
            } else {
                0..12
            };
            assert!(
                builder
                    .build(model())
                    .eval("all", loader(items, 2))
                    .error
                    .is_none()
            );
        });
        assert_eq!(logs(folder.path()), logs(plain.path()));
    }
}

#[test]
fn an_error_on_one_rank_reaches_all() {
    for (item, seeds, text) in [
        (9, [0, 0], "a torn file"),
        (21, [0, 0], "a torn file"),
        (99, [0, 1], "another model"),
    ] {
        in_folder(2, move |group, folder| {
            let model = Classifier::new(Kind::Mlp, seeds[group.rank()], &device()).valid();
            let sets = [("broken", broken_at(item)), ("next", loader(0..4, 2))];
            let result = builder!(folder, LossMetric::new())
                .distributed(group)
                .build(model)
                .eval_all(sets);
            let error = result.error.unwrap().to_string();
            assert!(error.contains(text), "{error}");
        });
    }
}
