//! Burn's Learner across ranks, against Burn's Learner in one process.

#[path = "../common/mod.rs"]
mod common;

mod data;
mod edits;
mod evaluator;
mod jobs;
mod layer_types;
mod loaders;
mod metrics;
mod models;
mod outputs;
mod precision;
mod progress;
mod random_jobs;
mod resuming;
mod scripted;
mod sharded;
mod stopping;
mod stored;
mod user_metrics;

use std::path::Path;
use std::sync::Arc;

use burn::data::dataloader::DataLoader;
use burn::optim::SgdConfig;
use burn::train::metric::{AccuracyMetric, LossMetric};
use burn::train::{
    ClassificationOutput, InferenceStep, Learner, LearnerModel, LearnerSummary, LearningResult,
    SupervisedTraining, TrainStep,
};
use burn_ddp::{DdpConfig, Distributed, DistributedTraining, ProcessGroup};
use tempfile::TempDir;

use common::models::{Classifier, Examples, Kind};
use common::{device, on_threads};

const TOLERANCE: f64 = 2e-5;

type Loader = Arc<dyn DataLoader<Examples>>;

trait Model:
    LearnerModel
    + TrainStep<Input = Examples, Output = ClassificationOutput>
    + InferenceStep<Input = Examples, Output = ClassificationOutput>
{
}
impl Model for Classifier {}
impl Model for models::Spy {}
impl Model for models::Noisy {}

fn mlp() -> Classifier {
    Classifier::new(Kind::Mlp, 0, &device())
}

fn sgd<M: Model>(model: M) -> Learner<M> {
    Learner::new(model, SgdConfig::new().init(), 0.1)
}

/// No application logger: it is global, and would write into one test's folder for all.
fn training<M: Model>(folder: &Path, train: Loader, valid: Loader) -> SupervisedTraining<M> {
    SupervisedTraining::new(folder, train, valid)
        .metrics((AccuracyMetric::new(), LossMetric::new()))
        .with_application_logger(None)
        .renderer(Box::new(common::Silent))
}

fn across<M: Model>(
    group: &ProcessGroup,
    folder: &Path,
    training: SupervisedTraining<M>,
) -> DistributedTraining<M> {
    training.distributed(group, folder, DdpConfig::new())
}

#[track_caller]
fn trained<M>(result: LearningResult<M>) -> M {
    assert!(result.error.is_none(), "{:?}", result.error);
    result.model
}

/// Runs ranks as threads that share a folder.
fn in_folder<T: Send + 'static>(
    ranks: usize,
    rank: impl Fn(&ProcessGroup, &Path) -> T + Send + Sync + 'static,
) -> (Vec<T>, TempDir) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().to_owned();
    (on_threads(ranks, move |group| rank(&group, &path)), folder)
}

/// Each epoch's validation value of `metric`, as Burn reads it from the logs in `folder`.
fn logged(folder: &Path, metric: &str) -> Vec<f64> {
    let summary = LearnerSummary::new(folder, &[metric]).unwrap();
    summary.metrics.valid[0]
        .entries
        .iter()
        .map(|entry| entry.value)
        .collect()
}
