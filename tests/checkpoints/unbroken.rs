//! A Learner that stops after any step and resumes shows what an unbroken one does.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::common::{Job, unanimous};
use crate::program::{Driver, Program, Trained};
use crate::{checkpoints_in, names_in};

/// The text of each metric log, by its path.
fn logs(folder: &Path) -> BTreeMap<String, String> {
    let mut logs = BTreeMap::new();
    for split in ["train", "valid"] {
        for epoch in names_in(&folder.join(split)) {
            for file in names_in(&folder.join(split).join(&epoch)) {
                let path = format!("{split}/{epoch}/{file}");
                logs.insert(path.clone(), fs::read_to_string(folder.join(path)).unwrap());
            }
        }
    }
    logs
}

/// Runs `program` whole, and then one step at a time, each from a checkpoint and with other first
/// weights. Returns the names of the checkpoints that are left.
fn assert_equals_unbroken(program: Program) -> Vec<String> {
    let job = Job::new();
    let (whole, broken) = (job.folder().join("whole"), job.folder().join("broken"));
    let ranks = job.run(2, |group| {
        let expected = program.play(&group, &whole).unwrap();
        let mut actual = Trained {
            weights: Vec::new(),
            batches: Vec::new(),
        };
        for seed in 0..=expected.batches.len() as u64 {
            let part = Program {
                seed,
                stop_after: 1,
                ..program
            };
            let part = part.play(&group, &broken).unwrap();
            actual.weights = part.weights;
            actual.batches.extend(part.batches);
        }
        (expected, actual)
    });
    for (rank, (expected, actual)) in ranks.into_iter().enumerate() {
        assert_eq!(actual.weights, expected.weights);
        // A replayed batch may be any.
        let counted = |it: Trained| {
            Vec::from_iter(
                it.batches
                    .into_iter()
                    .enumerate()
                    .filter(|it| rank == 0 || it.0 % 3 < 2),
            )
        };
        assert_eq!(counted(actual), counted(expected));
    }
    assert!(logs(&whole)["train/epoch-2/Loss.log"].lines().count() == 4);
    assert_eq!(logs(&broken), logs(&whole));
    unanimous(
        [whole, broken]
            .map(|it| checkpoints_in(&it.join("checkpoint")))
            .into(),
    )
}

fn random() -> Program {
    Program {
        is_random: true,
        epochs: 5,
        ..Program::new(Driver::Learner)
    }
}

#[test]
fn with_our_sampler() {
    assert!(assert_equals_unbroken(random()).len() <= 3);
}

#[test]
fn with_burns_own_shuffled_loader() {
    assert_equals_unbroken(Program {
        has_sampler: false,
        ..random()
    });
}

#[test]
fn burns_own_loader_gets_a_warning_in_mid_epoch_only_if_it_was_left_as_it_is() {
    let job = Job::new();
    let program = Program {
        has_sampler: false,
        stop_after: 1,
        ..Program::new(Driver::Learner)
    };
    let outputs = [("a", 2), ("a", 3), ("b", 1), ("b", 3)].map(|(folder, ranks)| {
        let play = |group| program.play(&group, &job.folder().join(folder)).unwrap();
        job.try_run(ranks, play).remove(0).output
    });
    assert_eq!(
        outputs.map(|it| it.contains("misses some and repeats others")),
        [false, false, false, true]
    );
}

#[test]
fn with_early_stopping_and_an_early_best_epoch() {
    let program = Program {
        rate: 1.0,
        epochs: 30,
        patience: 4,
        ..random()
    };
    let mut kept = Vec::from_iter(
        assert_equals_unbroken(program)
            .iter()
            .map(|it| it.parse::<usize>().unwrap()),
    );
    kept.sort();
    assert_eq!(kept, [kept[0], kept[0] + 3, kept[0] + 4]);
}

#[test]
fn a_run_that_stopped_early_has_nothing_left_to_do() {
    let folder = TempDir::new().unwrap();
    let program = Program {
        rate: 1.0,
        epochs: 30,
        patience: 1,
        ..Program::new(Driver::Learner)
    };
    let (first, second) = (
        program.run(folder.path()).unwrap(),
        program.run(folder.path()).unwrap(),
    );
    assert!((6..90).contains(&first.batches.len()));
    assert_eq!((second.weights, second.batches.len()), (first.weights, 0));
}

#[test]
fn crashes_leave_only_what_the_strategy_keeps() {
    let [whole, broken] = [(); 2].map(|()| TempDir::new().unwrap());
    let program = Program {
        epochs: 8,
        ..Program::new(Driver::Learner)
    };
    let expected = program.run(whole.path()).unwrap();
    let crashing = Program {
        crash_after: 4,
        ..program
    };
    let actual = (0..20)
        .find_map(|_| crashing.run(broken.path()).ok())
        .unwrap();
    assert_eq!(actual.weights, expected.weights);
    assert_eq!(logs(broken.path()), logs(whole.path()));
    let kept = [whole, broken].map(|it| checkpoints_in(&it.path().join("checkpoint")));
    assert!(unanimous(kept.into()).len() <= 3);
}

#[test]
fn an_epochs_metrics_cover_the_ranks_from_before_a_resume() {
    let [whole, broken] = [(); 2].map(|()| TempDir::new().unwrap());
    let program = Program {
        items: 12,
        epochs: 1,
        has_power_sgd: false,
        ..Program::new(Driver::Learner)
    };
    program.run(whole.path()).unwrap();
    Program {
        stop_after: 2,
        ..program
    }
    .run(broken.path())
    .unwrap();
    let path = broken.path().to_owned();
    crate::common::on_threads(1, move |group| {
        Program {
            batch_size: 4,
            ..program
        }
        .play(&group, &path)
        .unwrap()
    });
    let [expected, actual] = [whole, broken].map(|folder| {
        let summary = burn::train::LearnerSummary::new(folder.path(), &["Loss"]).unwrap();
        summary.metrics.train[0].entries[0].value
    });
    assert!((actual - expected).abs() < 1e-6, "{actual} and {expected}");
}
