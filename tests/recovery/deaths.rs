//! Ranks that die.

use burn_ddp::{Ddp, digest};

use crate::common::models::{Classifier, Kind};
use crate::common::{Job, Processes, on_threads_with};
use crate::journal::{Journal, assert_fails_with, survivors};
use crate::probe::Point::*;
use crate::probe::{Moment, Probe, await_mark};
use crate::training::{Driver, EPOCHS, Training, config, optimizer};

for_each_driver!(
    without_recovery_the_others_name_the_dead_rank,
    below_the_minimum_the_others_stop,
    a_step_that_fails_everywhere_is_taken_again,
    a_step_that_ended_on_one_survivor_is_adopted,
    the_last_step_is_adopted_before_anyone_leaves,
    a_second_rank_dies_while_the_others_regroup,
    a_panic_counts_as_a_death,
    a_rank_dies_while_the_job_starts,
);

pub fn recovering(min_ranks: usize) -> Job {
    Job::new().with_env("BURN_DDP_MIN_RANKS", &min_ranks.to_string())
}

/// Trains from start to end under `script`, which takes the ranks in `lost` away for good.
pub fn survive(
    driver: Driver,
    (ranks, lost): (usize, &[usize]),
    script: fn(&Probe, Moment),
    director: impl FnOnce(&mut Processes, &Job),
) -> Journal {
    let job = recovering(1);
    let play = |group| Training::new(driver).play(group, job.folder(), script);
    let endings = job.direct(ranks, play, |processes| director(processes, &job));
    let (trained, journal) = (survivors(&endings, lost), Journal::read(job.folder()));
    assert_eq!(
        (trained.ranks, trained.interrupted),
        (ranks - lost.len(), false)
    );
    journal.audit(&trained, EPOCHS);
    journal
}

fn rank_1_dies_in_its_third_forward(probe: &Probe, moment: Moment) {
    if moment == (1, Forward, 2) {
        probe.die();
    }
}

fn without_recovery_the_others_name_the_dead_rank(driver: Driver) {
    let job = Job::new();
    let script = |probe: &Probe, moment| {
        if moment == (1, BucketSent, 4) {
            probe.mark("in backward");
            probe.await_mark("never");
        }
    };
    let play = |group| Training::new(driver).play(group, job.folder(), script);
    let endings = job.direct(3, play, |processes| {
        await_mark(job.folder(), "in backward");
        processes.kill(1);
    });
    assert!(endings[1].result.is_none());
    for rank in [0, 2] {
        assert_fails_with(&endings[rank], &["rank 1 (", "died"]);
    }
}

fn below_the_minimum_the_others_stop(driver: Driver) {
    let job = recovering(3);
    let play =
        |group| Training::new(driver).play(group, job.folder(), rank_1_dies_in_its_third_forward);
    let endings = job.try_run(3, play);
    for rank in [0, 2] {
        assert_fails_with(
            &endings[rank],
            &["below the minimum of 3", "rank 1 (", "died"],
        );
    }
}

fn a_step_that_fails_everywhere_is_taken_again(driver: Driver) {
    let journal = survive(
        driver,
        (4, &[1]),
        rank_1_dies_in_its_third_forward,
        |_, _| (),
    );
    assert_eq!(journal.sizes(), [4, 4, 3, 3, 3, 3, 3, 3, 3]);
}

/// Ranks 0 and 2 finish `step`. Rank 0 dies, and the step's last call fails on rank 1.
pub fn split_decision(step: usize, probe: &Probe, moment: Moment) {
    match moment {
        _ if probe.peers.generation() > 0 => {}
        (1, BroadcastDone, _) if probe.count(Forward) == step + 1 => probe.await_failure(),
        (2, Stepped, nth) if nth == step => probe.mark("stepped"),
        (0, Stepped, nth) if nth == step => {
            probe.await_mark("stepped");
            probe.die();
        }
        (1, Regroup, _) => assert_eq!(probe.count(Stepped), step),
        _ => {}
    }
}

fn a_step_that_ended_on_one_survivor_is_adopted(driver: Driver) {
    let script = |probe: &Probe, moment| split_decision(1, probe, moment);
    let journal = survive(driver, (3, &[0]), script, |_, _| ());
    assert_eq!(journal.sizes()[..3], [3, 3, 2]);
}

fn the_last_step_is_adopted_before_anyone_leaves(driver: Driver) {
    let script = |probe: &Probe, moment| split_decision(9, probe, moment);
    let journal = survive(driver, (3, &[0]), script, |_, _| ());
    assert_eq!(journal.sizes(), [3; 10]);
}

fn a_second_rank_dies_while_the_others_regroup(driver: Driver) {
    let script = |probe: &Probe, moment| {
        if let (0, Forward, 1) | (1, Regroup, 0) | (2, Regrouped, 0) = moment {
            probe.die();
        }
    };
    let journal = survive(driver, (4, &[0, 1, 2]), script, |_, _| ());
    assert_eq!(journal.sizes()[..2], [4, 1]);
}

fn a_panic_counts_as_a_death(driver: Driver) {
    let script = |_: &Probe, moment| assert!(moment != (1, Forward, 2), "out of memory");
    let journal = survive(driver, (3, &[1]), script, |_, _| ());
    assert_eq!(journal.sizes()[..3], [3, 3, 2]);
}

fn a_rank_dies_while_the_job_starts(driver: Driver) {
    let script = |probe: &Probe, moment| {
        if moment == (0, Broadcast, 0) {
            probe.die();
        }
    };
    let journal = survive(driver, (3, &[0]), script, |_, _| ());
    assert_eq!(journal.sizes()[0], 2);
}

#[test]
fn micro_batches_of_a_failed_step_leave_no_trace() {
    let job = recovering(2);
    let training = Training {
        micro_batches: 2,
        ..Training::new(Driver::Learner)
    };
    let play = |group| training.play(group, job.folder(), rank_1_dies_in_its_third_forward);
    let trained = survivors(&job.try_run(3, play), &[1]);
    let journal = Journal::read(job.folder());
    journal.audit(&trained, EPOCHS);
    assert_eq!(journal.sizes()[..2], [3, 2]);
}

#[test]
fn with_burns_own_loader_no_item_is_lost_or_repeated() {
    let job = recovering(2);
    let training = Training {
        has_sampler: false,
        ..Training::new(Driver::Learner)
    };
    let play = |group| training.play(group, job.folder(), rank_1_dies_in_its_third_forward);
    let trained = survivors(&job.try_run(3, play), &[1]);
    let journal = Journal::read(job.folder());
    journal.audit(&trained, EPOCHS);
    assert_eq!(journal.sizes()[..3], [3, 3, 2]);
}

#[test]
fn a_step_that_only_some_optimizers_took_does_not_part_the_replicas() {
    let digests = on_threads_with(
        3,
        |config| config.with_min_ranks(2),
        |group| {
            let model = Classifier::new(Kind::Mlp, 0, &group.device().autodiff());
            let ((mut ddp, mut model), mut optim) =
                (Ddp::new(&group, model, config()).unwrap(), optimizer());
            let rank = group.rank();
            let grads = ddp
                .step(&mut model, |model| model.backward(&[rank]))
                .unwrap();
            // As if a call of the loop's own had come between, and failed on rank 1 alone.
            match rank {
                0 => model = optim.step(0.1, model, grads),
                1 => {}
                _ => return None,
            }
            let error = ddp.finish().unwrap_err();
            ddp.recover(error, &mut model, &mut [&mut optim]).unwrap();
            Some(digest(&model).unwrap())
        },
    );
    assert_eq!(digests[0].as_ref().unwrap(), digests[1].as_ref().unwrap());
}

#[test]
fn a_death_is_survived_when_nobody_reads_standard_error() {
    let job = recovering(1).with_closed_stderr();
    let play = |group| {
        Training::new(Driver::Loop).play(group, job.folder(), rank_1_dies_in_its_third_forward)
    };
    let endings = job.try_run(3, play);
    Journal::read(job.folder()).audit(&survivors(&endings, &[1]), EPOCHS);
    assert!(!endings[0].output.contains("regrouping"));
}
