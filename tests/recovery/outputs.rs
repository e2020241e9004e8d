//! The Learner's dashboard, logs and checkpoints, when the rank that has them dies.

use std::fs;

use crate::deaths::recovering;
use crate::journal::{Journal, survivors};
use crate::probe::Point::*;
use crate::probe::{Moment, Probe};
use crate::training::{Driver, EPOCHS, Training};

/// Loses rank 0 at `death` in the first run. A second run must find nothing left to train.
fn the_next_rank_takes_over(death: Moment) {
    let (job, training) = (recovering(2), Training::new(Driver::Learner));
    let script = move |probe: &Probe, moment| {
        if moment == death {
            probe.die();
        }
    };
    let endings = job.try_run(3, |group| training.play(group, job.folder(), script));
    let forbidden = |_: &Probe, (_, point, _)| assert_ne!(point, Forward);
    let resumed = job.try_run(2, |group| training.play(group, job.folder(), forbidden));

    let trained = survivors(&endings, &[0]);
    Journal::read(job.folder()).audit(&trained, EPOCHS);
    assert_eq!(survivors(&resumed, &[]), trained);
    let read = |path: &str| fs::read_to_string(job.folder().join(path)).unwrap();
    assert!(read("experiment.log").contains("regrouped, because rank 0 ("));
    let shows_dashboard = |rank: usize| endings[rank].output.contains("training ended");
    assert_eq!([0, 1, 2].map(shows_dashboard), [false, true, false]);
    for epoch in 1..=EPOCHS {
        assert!(
            job.folder()
                .join(format!("checkpoint/ddp-{epoch}.msgpack"))
                .exists()
        );
    }
    assert!(!read("train/epoch-2/Loss.log").is_empty());
    assert!(!read("valid/epoch-2/Loss.log").is_empty());
}

#[test]
fn rank_0_dies_in_an_epoch() {
    the_next_rank_takes_over((0, Forward, 1));
}

#[test]
fn rank_0_dies_in_validation() {
    the_next_rank_takes_over((0, Validation, 0));
}

#[test]
fn rank_0_dies_before_it_has_saved_an_epoch() {
    the_next_rank_takes_over((0, Save, 0));
}

#[test]
fn early_stopping_and_its_checkpoint_outlast_rank_0() {
    let job = recovering(2);
    let training = Training {
        stop_early_at: 1,
        ..Training::new(Driver::Learner)
    };
    let script = |probe: &Probe, moment| {
        if moment == (0, Save, 0) {
            probe.die();
        }
    };
    let endings = job.try_run(3, |group| training.play(group, job.folder(), script));
    Journal::read(job.folder()).audit(&survivors(&endings, &[0]), 1);
    assert!(job.folder().join("checkpoint/ddp-1.msgpack").exists());
}

#[test]
fn a_rank_dies_before_the_others_have_resumed() {
    let (job, whole) = (recovering(2), Training::new(Driver::Learner));
    let first = Training { epochs: 1, ..whole };
    job.run(2, |group| {
        first.play(group, job.folder(), |_, _| ()).unwrap()
    });
    let script = |probe: &Probe, moment| {
        if moment == (0, Start, 0) {
            probe.die();
        }
    };
    let second = Training { run: 1, ..whole };
    let endings = job.try_run(3, |group| second.play(group, job.folder(), script));
    let journal = Journal::read(job.folder());
    journal.audit(&survivors(&endings, &[0]), EPOCHS);
    assert!(journal.0.iter().all(|a| (a.era.0 == 0) == (a.step < 7)));
}

#[cfg(unix)]
#[test]
fn a_kill_in_mid_write_leaves_the_last_checkpoint() {
    use crate::common::{Job, Processes, eventually};
    use crate::probe::await_mark;
    use crate::training::ITEMS;

    const KILLS: usize = 3;
    let job = Job::new();
    let training = |run| Training {
        run,
        epochs: 100_000,
        checkpoint_every: 1,
        stop_early_at: if run == KILLS { 1 } else { usize::MAX },
        ..Training::new(Driver::Learner)
    };
    let is_writing = || {
        let mut files = fs::read_dir(job.folder().join("checkpoint")).unwrap();
        files.any(|file| {
            file.unwrap()
                .file_name()
                .to_string_lossy()
                .starts_with("partial")
        })
    };
    for run in 0..KILLS {
        let script = move |probe: &Probe, moment| {
            if moment == (0, Forward, 2) {
                probe.mark(&format!("run {run} has saved"));
            }
        };
        let director = |processes: &mut Processes| {
            await_mark(job.folder(), &format!("run {run} has saved"));
            eventually("a write", || {
                processes.signal(0, "CONT");
                processes.signal(0, "STOP");
                is_writing()
            });
            processes.kill(0);
        };
        job.direct(
            1,
            |group| training(run).play(group, job.folder(), script),
            director,
        );
    }
    let endings = job.try_run(2, |group| {
        training(KILLS).play(group, job.folder(), |_, _| ())
    });

    let journal = Journal::read(job.folder());
    for pair in journal.0.windows(2) {
        assert!(
            pair[0].step <= pair[1].step + 1,
            "a checkpoint was lost: {pair:?}"
        );
    }
    let items = journal
        .steps()
        .into_iter()
        .flatten()
        .map(|a| a.items().len());
    journal.audit(&survivors(&endings, &[]), items.sum::<usize>() / ITEMS);
    assert!(!is_writing());
}
