//! Checkpoints that every rank writes a part of.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use burn::module::ParamGroup;
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn_ddp::{Batch, CheckpointConfig, Ddp, DdpConfig, Position, ProcessGroup, Shard, Trainer};
use tempfile::TempDir;

use super::{MODES, config, straight};
use crate::case::{RATE, batch};
use crate::common::{Values, assert_close, device, on_threads, unanimous, weights};
use crate::layers::{Layers, layers};

const LAYERS: usize = 3;
/// Adam magnifies rounding. Without its moments, the weights would be off by a tenth.
pub(super) const TOLERANCE: f64 = 2e-4;

/// The ranks' shares of a step's six items, which are the same at every world size.
pub(super) fn share(step: u64, rank: usize, ranks: usize) -> Batch<Vec<usize>> {
    batch(Vec::from_iter(
        (rank..6)
            .step_by(ranks)
            .map(|item| 10 * step as usize + item),
    ))
}

pub(super) fn one_process(steps: u64) -> Values {
    let (mut model, mut adam) = (layers(LAYERS, 0, &device()), AdamConfig::new().init());
    for step in 0..steps {
        let loss = straight(&model, &share(step, 0, 1).into_item().unwrap());
        model = adam.step(
            RATE,
            model.clone(),
            GradientsParams::from_grads(loss.backward(), &model),
        );
    }
    weights(&model)
}

pub(super) fn trainer(group: &ProcessGroup, seed: u64, shard: Shard) -> Trainer<Layers> {
    let model = layers(LAYERS, seed, &group.device().autodiff());
    Trainer::new(group, model, AdamConfig::new().init(), config(shard)).unwrap()
}

pub(super) fn step(trainer: &mut Trainer<Layers>, group: &ProcessGroup) -> burn_ddp::Result<()> {
    let batch = share(trainer.ddp().steps(), group.rank(), group.world_size());
    trainer
        .step(RATE, [batch], |it, items| straight(it, &items))
        .map(drop)
}

/// A job that saves in the background after each step.
#[derive(Clone)]
struct Job {
    /// By rank, or one for all.
    folders: Vec<PathBuf>,
    keep: usize,
    resumes: bool,
}

impl Job {
    fn in_folders(root: &TempDir, count: usize) -> Self {
        let folders = Vec::from_iter((0..count).map(|at| root.path().join(at.to_string())));
        let (keep, resumes) = (2, true);
        Self {
            folders,
            keep,
            resumes,
        }
    }

    /// Returns the step that it began at, and its weights after `steps`.
    fn run(&self, (ranks, shard): (usize, Shard), steps: u64) -> Result<(u64, Values), String> {
        let job = self.clone();
        unanimous(on_threads(ranks, move |group| {
            let folder = &job.folders[group.rank() % job.folders.len()];
            let config = CheckpointConfig::new(folder)
                .with_keep(job.keep)
                .with_resume(job.resumes);
            let (mut trainer, mut position) = (trainer(&group, 0, shard), Position::default());
            (trainer.resume(config, &mut [&mut position])).map_err(|it| it.to_string())?;
            let first = trainer.ddp().steps();
            assert_eq!(position.item, first as usize);
            for _ in first..steps {
                step(&mut trainer, &group).unwrap();
                position.item += 1;
                trainer.save_in_background(&mut [&mut position]).unwrap();
            }
            trainer.finish().unwrap();
            Ok((first, weights(&trainer.gather().unwrap())))
        }))
    }

    #[track_caller]
    fn goes_on(&self, group: (usize, Shard), (first, last): (u64, u64)) {
        let (began, weights) = self.run(group, last).unwrap();
        assert_eq!(began, first);
        assert_close(&weights, &one_process(last), TOLERANCE);
    }
}

/// The shards' files in `folder`, oldest checkpoint first.
fn shards(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder.join("shards")).into_iter().flatten();
    let mut files = Vec::from_iter(files.map(|it| it.unwrap().path()));
    files.sort_by_key(|it| serial(it));
    files
}

fn serial(file: &Path) -> u64 {
    let name = file.file_name().unwrap().to_str().unwrap();
    name.split('-').nth(1).unwrap().parse().unwrap()
}

/// [Fast-LLM#436, pytorch#138575]
#[test]
fn any_mode_and_world_size_goes_on_from_any_other() {
    for (first, second) in MODES
        .into_iter()
        .flat_map(|it| MODES.map(|other| (it, other)))
    {
        let root = TempDir::new().unwrap();
        let job = Job::in_folders(&root, 1);
        job.goes_on((3, first), (0, 2));
        job.goes_on((2, second), (2, 4));
        job.goes_on((3, first), (4, 6));
        let expected = if first == Shard::None {
            0
        } else {
            2 * 2 * LAYERS
        };
        assert_eq!(shards(&job.folders[0]).len(), expected);
    }
}

#[test]
fn a_resumed_run_has_the_bits_of_an_unbroken_one() {
    let roots = [(); 2].map(|()| TempDir::new().unwrap());
    let [whole, broken] = roots.each_ref().map(|root| Job::in_folders(root, 1));
    broken.run((3, Shard::Full), 2).unwrap();
    let [whole, broken] = [whole, broken].map(|it| it.run((3, Shard::Full), 5).unwrap());
    assert_eq!((broken.0, broken.1), (2, whole.1));
}

/// [transformers#48237]
#[test]
fn with_a_disk_each_ranks_write_and_prune_their_own_and_one_may_own_nothing() {
    let root = TempDir::new().unwrap();
    let mut job = Job::in_folders(&root, LAYERS + 1);
    job.goes_on((LAYERS + 1, Shard::Full), (0, 4));
    let counts = |job: &Job| Vec::from_iter(job.folders.iter().map(|it| shards(it).len()));
    assert_eq!(counts(&job), [4, 4, 4, 0]);
    job.folders.reverse();
    job.goes_on((LAYERS + 1, Shard::Optimizer), (4, 5));
    job.goes_on((LAYERS + 2, Shard::None), (5, 6));
}

#[test]
fn a_new_first_rank_prunes_no_shard_of_the_old_ones_checkpoints() {
    let root = TempDir::new().unwrap();
    let mut job = Job {
        keep: 3,
        ..Job::in_folders(&root, 2)
    };
    job.goes_on((2, Shard::Full), (0, 3));
    // As when a user copies files between hosts.
    fs::copy(job.folders[0].join("ddp-id"), job.folders[1].join("ddp-id")).unwrap();
    fs::remove_file(shards(&job.folders[1]).pop().unwrap()).unwrap();
    job.folders.reverse();
    job.goes_on((2, Shard::Full), (2, 2));
    job.goes_on((2, Shard::Full), (2, 3));
    // Without the new first rank's manifest, it is the old one's turn.
    fs::remove_file(job.folders[0].join("ddp-step-3.msgpack")).unwrap();
    job.goes_on((2, Shard::Full), (2, 4));
}

#[test]
fn shards_that_never_got_a_manifest_are_cleared_away() {
    let root = TempDir::new().unwrap();
    let job = Job::in_folders(&root, 2);
    job.goes_on((2, Shard::Full), (0, 2));
    fs::remove_file(job.folders[0].join("ddp-step-2.msgpack")).unwrap();
    job.goes_on((2, Shard::Full), (1, 2));
    assert_eq!(shards(&job.folders[1]).len(), 4);
}

/// [KempnerForge#104, cosmos-rl#550]
#[test]
fn a_shard_that_is_missing_cut_short_or_damaged_gives_the_checkpoint_before() {
    let harms: [fn(&Path, Vec<u8>); 3] = [
        |file, _| fs::remove_file(file).unwrap(),
        |file, bytes| fs::write(file, &bytes[..bytes.len() / 2]).unwrap(),
        |file, mut bytes| {
            *bytes.last_mut().unwrap() ^= 1;
            fs::write(file, bytes).unwrap();
        },
    ];
    for (harm, keep) in harms.into_iter().flat_map(|it| [(it, 2), (it, 1)]) {
        let root = TempDir::new().unwrap();
        let job = Job {
            keep,
            ..Job::in_folders(&root, 1)
        };
        job.goes_on((3, Shard::Full), (0, 3));
        let file = shards(&job.folders[0]).pop().unwrap();
        harm(&file, fs::read(&file).unwrap());
        match keep {
            2 => job.goes_on((2, Shard::Full), (2, 4)),
            _ => assert!(
                job.run((2, Shard::Full), 4)
                    .unwrap_err()
                    .contains("no whole checkpoint")
            ),
        }
    }
}

#[test]
fn nothing_is_pruned_for_a_checkpoint_that_one_rank_cannot_write() {
    for keep in [1, 2] {
        one_rank_cannot_write(keep);
    }
}

fn one_rank_cannot_write(keep: usize) {
    let root = TempDir::new().unwrap();
    let job = Job {
        keep,
        ..Job::in_folders(&root, 2)
    };
    let folders = job.folders.clone();
    on_threads(2, move |group| {
        let (folder, mut position) = (&folders[group.rank()], Position::default());
        let mut trainer = trainer(&group, 0, Shard::Full);
        trainer
            .resume(
                CheckpointConfig::new(folder).with_keep(keep),
                &mut [&mut position],
            )
            .unwrap();
        trainer.save(&mut [&mut position]).unwrap();
        step(&mut trainer, &group).unwrap();
        let (own, away) = (folder.join("shards"), folder.join("away"));
        if group.rank() == 1 {
            fs::rename(&own, &away)
                .and_then(|()| fs::write(&own, []))
                .unwrap();
        }
        let error = trainer.save(&mut [&mut position]).unwrap_err().to_string();
        assert!(error.starts_with("rank 1: cannot create"), "{error}");
        if group.rank() == 1 {
            fs::remove_file(&own)
                .and_then(|()| fs::rename(&away, &own))
                .unwrap();
        }
        if keep == 2 {
            step(&mut trainer, &group).unwrap();
            trainer.save(&mut [&mut position]).unwrap();
        }
        trainer.finish().unwrap();
    });
    if keep == 2 {
        fs::remove_file(job.folders[0].join("ddp-step-2.msgpack")).unwrap();
    }
    job.goes_on((2, Shard::Full), (0, 2));
}

#[test]
fn a_new_run_sets_the_old_shards_aside_whole() {
    let root = TempDir::new().unwrap();
    let mut job = Job::in_folders(&root, 2);
    job.goes_on((2, Shard::Full), (0, 3));
    Job {
        resumes: false,
        ..job.clone()
    }
    .goes_on((2, Shard::Full), (0, 1));
    assert_eq!(
        BTreeSet::from_iter(shards(&job.folders[0]).iter().map(|it| serial(it))).len(),
        1
    );
    job.folders.iter_mut().for_each(|it| it.push("earlier-1"));
    job.goes_on((2, Shard::Full), (3, 4));
}

#[test]
fn a_plain_loop_resumes_it_with_what_was_frozen() {
    let root = TempDir::new().unwrap();
    let checkpoints = CheckpointConfig::new(root.path());
    let again = checkpoints.clone();
    let is_trained =
        |model: &Layers| Vec::from_iter(model.iter().map(|it| it.weight.is_require_grad()));
    let expected = unanimous(on_threads(2, move |group| {
        let mut trainer = trainer(&group, 0, Shard::Full);
        trainer.resume(checkpoints.clone(), &mut []).unwrap();
        let freeze =
            |it: Layers| Ok::<_, String>(it.freeze_group(ParamGroup::from_path("1.weight")));
        trainer.modify(freeze).unwrap();
        step(&mut trainer, &group)
            .and_then(|()| trainer.save(&mut []))
            .unwrap();
        weights(&trainer.gather().unwrap())
    }));
    on_threads(1, move |group| {
        let model = layers(LAYERS, 4, &group.device().autodiff());
        let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
        ddp.resume(
            again.clone(),
            &mut model,
            &mut [&mut AdamConfig::new().init()],
        )
        .unwrap();
        drop(ddp);
        let mut trainer = trainer(&group, 4, Shard::Full);
        trainer.resume(again.clone(), &mut []).unwrap();
        for model in [model, trainer.gather().unwrap()] {
            assert_eq!(
                (weights(&model), is_trained(&model)),
                (expected.clone(), vec![true, false, true])
            );
        }
    });
}
