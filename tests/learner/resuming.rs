//! Checkpoints. These tests use processes, because dropout draws from the process's random stream.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, SgdConfig};
use burn::prelude::*;
use burn::store::ModuleRecord;
use burn::train::{Learner, SupervisedTraining};
use burn_ddp::{Compression, DdpConfig, Distributed, ProcessGroup, SampledLoader};
use tempfile::TempDir;

use crate::common::models::{Classifier, ExampleBatcher, Kind, dataset, loader};
use crate::common::{Job, assert_close, device, unanimous, weights};
use crate::models::Noisy;
use crate::{TOLERANCE, across, in_folder, mlp, sgd, trained, training};

const STEPS_IN_AN_EPOCH: usize = 5;

/// Everything in it has state: batch norm, dropout, Adam and the schedule.
fn noisy(
    group: &ProcessGroup,
    folder: &Path,
    seed: u64,
) -> (SupervisedTraining<Noisy>, Learner<Noisy>) {
    let items = 4 * STEPS_IN_AN_EPOCH * group.world_size() - 1;
    let train = SampledLoader::new(dataset(0..items), ExampleBatcher, 4, 3).build(group);
    let schedule = ExponentialLrSchedulerConfig::new(0.02, 0.9).init().unwrap();
    let learner = Learner::new(Noisy::new(seed), AdamConfig::new().init(), schedule);
    group.device().seed(seed);
    (
        training(folder, train, loader(500..505, 2)).num_epochs(3),
        learner,
    )
}

fn resumes_an_epoch_bit_for_bit(ranks: usize, compression: Compression) {
    let job = Job::new();
    let run = |resume: Option<usize>| {
        unanimous(job.run(ranks, |group| {
            // No shared file system: rank 0 wrote the files, and now only the last rank has them.
            let has_files = group.rank() == resume.map_or(0, |_| ranks - 1);
            let folder = job.folder().join(if has_files {
                "files".into()
            } else {
                format!("{resume:?} {}", group.rank())
            });
            // Another seed, so that nothing but the checkpoint can make the runs agree.
            let (mut training, learner) = noisy(&group, &folder, resume.is_some().into());
            if let Some(epoch) = resume {
                training = training.checkpoint(epoch);
            }
            let config = DdpConfig::new()
                .with_compression(compression)
                .with_bucket_bytes(300);
            weights(&trained(
                training
                    .distributed(&group, &folder, config)
                    .launch(learner),
            ))
        }))
    };
    assert_eq!(run(None), run(Some(2)));
}

#[test]
fn two_ranks_resume_an_epoch_bit_for_bit_with_a_hooks_state() {
    resumes_an_epoch_bit_for_bit(
        2,
        Compression::PowerSgd {
            rank: 2,
            warmup_steps: 2,
        },
    );
}

#[test]
fn three_ranks_resume_an_epoch_bit_for_bit() {
    resumes_an_epoch_bit_for_bit(3, Compression::None);
}

#[test]
fn the_latest_checkpoint_may_be_in_mid_epoch() {
    let job = Job::new();
    let run = |name: &str, seed: u64, last_step: usize| {
        unanimous(job.run(3, |group| {
            let folder = job.folder().join(name);
            let (training, learner) = noisy(&group, &folder, seed);
            let (interrupter, steps) = (
                training.interrupter(),
                std::sync::Arc::new(AtomicUsize::new(0)),
            );
            let counter = steps.clone();
            let training = across(&group, &folder, training)
                .resume_latest()
                .checkpoint_every(3);
            // An error, unlike an interruption, takes no last checkpoint.
            let result = training
                .with_batch_weight(move |batch| {
                    if counter.fetch_add(1, Ordering::Relaxed) == last_step {
                        interrupter.fail(burn::data::dataset::DatasetError::new(
                            std::io::Error::other("crash"),
                        ));
                    }
                    batch.items.len() as f64
                })
                .launch(learner);
            (weights(&result.model), steps.load(Ordering::Relaxed))
        }))
    };
    let whole = run("whole", 0, usize::MAX);
    let broken = run("broken", 0, 8);
    let resumed = run("broken", 1, usize::MAX);
    assert_ne!(broken.0, whole.0);
    assert_eq!(resumed, (whole.0, 3 * STEPS_IN_AN_EPOCH - 6));
}

/// With a global batch of 6, so that every world size takes the same steps.
fn with_momentum(
    ranks: usize,
    folder: &Path,
    epochs: usize,
    resume: Option<usize>,
) -> crate::common::Values {
    let folder = folder.to_owned();
    unanimous(crate::common::on_threads(ranks, move |group| {
        let train = SampledLoader::new(dataset(0..17), ExampleBatcher, 6 / ranks, 3).build(&group);
        let mut training = training(&folder, train, loader(0..4, 2)).num_epochs(epochs);
        if let Some(epoch) = resume {
            training = training.checkpoint(epoch);
        }
        let model = Classifier::new(Kind::Mlp, resume.is_some().into(), &device());
        weights(&trained(
            across(&group, &folder, training).launch(momentum_learner(model)),
        ))
    }))
}

fn momentum_learner(model: Classifier) -> Learner<Classifier> {
    let optim = SgdConfig::new()
        .with_momentum(Some(MomentumConfig::new()))
        .init();
    Learner::new(
        model,
        optim,
        ExponentialLrSchedulerConfig::new(0.2, 0.8).init().unwrap(),
    )
}

#[test]
fn a_checkpoint_resumes_at_any_world_size() {
    let [whole, parts] = [(); 2].map(|()| TempDir::new().unwrap());
    let expected = with_momentum(1, whole.path(), 3, None);
    with_momentum(2, parts.path(), 1, None);
    with_momentum(3, parts.path(), 2, Some(1));
    assert_close(
        &with_momentum(1, parts.path(), 3, Some(2)),
        &expected,
        TOLERANCE,
    );
}

#[test]
fn plain_burn_and_a_group_resume_each_others_checkpoints() {
    // One batch for each epoch, so that every run takes the same steps.
    let plain = |folder: &Path, epochs, resume: Option<usize>| {
        let mut training = training(folder, loader(0..6, 6), loader(0..4, 2))
            .with_default_checkpointers()
            .num_epochs(epochs);
        if let Some(epoch) = resume {
            training = training.checkpoint(epoch);
        }
        weights(&trained(training.launch(momentum_learner(mlp()))))
    };
    let [whole, parts] = [(); 2].map(|()| TempDir::new().unwrap());
    plain(parts.path(), 1, None);
    let folder = parts.path().to_owned();
    let second = unanimous(crate::common::on_threads(2, move |group| {
        let training = training(&folder, loader(0..6, 3), loader(0..4, 2))
            .num_epochs(2)
            .checkpoint(1);
        weights(&trained(
            across(&group, &folder, training).launch(momentum_learner(mlp())),
        ))
    }));
    let record = ModuleRecord::load(parts.path().join("checkpoint/model-2.bpk")).unwrap();
    assert_eq!(weights(&mlp().load_record(record)), second);
    assert_close(
        &plain(parts.path(), 3, Some(2)),
        &plain(whole.path(), 3, None),
        TOLERANCE,
    );
}

#[test]
fn a_missing_checkpoint_is_an_error_that_names_the_file() {
    let (errors, _) = in_folder(2, |group, folder| {
        let training = training(folder, loader(0..4, 2), loader(0..4, 2))
            .num_epochs(9)
            .checkpoint(7);
        across(group, folder, training)
            .launch(sgd(mlp()))
            .error
            .unwrap()
            .to_string()
    });
    assert!(
        errors.iter().all(|error| error.contains("model-7.bpk")),
        "{errors:?}"
    );
}

#[test]
fn the_best_epoch_is_kept_after_resuming_from_plain_burn() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().to_owned();
    let climbing = |folder: &Path| {
        training(folder, loader(0..4, 2), loader(0..4, 2)).with_default_checkpointers()
    };
    // A negative rate makes each epoch worse than the last.
    let learner = || Learner::new(mlp(), SgdConfig::new().init(), -0.01);
    trained(climbing(&path).launch(learner()));
    fs::remove_dir_all(path.join("valid")).unwrap();
    crate::common::on_threads(2, move |group| {
        trained(
            across(&group, &path, climbing(&path).checkpoint(1).num_epochs(5)).launch(learner()),
        );
    });
    let kept = [2, 3, 4, 5].map(|epoch| {
        folder
            .path()
            .join(format!("checkpoint/model-{epoch}.bpk"))
            .exists()
    });
    assert_eq!(kept, [true, false, true, true]);
}
