//! Processes that die, and come back.

use burn_ddp::Launch;

use crate::common::{Job, Processes};
use crate::journal::{Journal, assert_fails_with, survivors};
use crate::probe::Point::*;
use crate::probe::{JOINER, Moment, Probe, await_mark};
use crate::training::{Driver, EPOCHS, ITEMS, Training};

for_each_driver!(
    without_recovery_the_others_name_the_dead_rank,
    below_the_minimum_the_others_stop,
    a_step_that_fails_everywhere_is_taken_again,
    a_step_that_ended_on_one_survivor_is_adopted,
    the_last_step_is_adopted_before_anyone_leaves,
    a_second_rank_dies_while_the_others_regroup,
    a_panic_counts_as_a_death,
    a_rank_dies_while_the_job_starts,
    rank_0_dies_and_rejoins,
    the_rank_that_hands_its_state_over_dies,
    a_joiner_arrives_for_the_end,
    a_joiner_cannot_go_on_without_state,
);

pub fn recovering(min_ranks: usize) -> Job {
    Job::new().with_env("BURN_DDP_MIN_RANKS", &min_ranks.to_string())
}

/// Trains from start to end under `script`, which takes the ranks in `lost` away for good.
fn survive(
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

fn rank_1_dies_in_step_2(probe: &Probe, moment: Moment) {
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
    let play = |group| Training::new(driver).play(group, job.folder(), rank_1_dies_in_step_2);
    let endings = job.try_run(3, play);
    for rank in [0, 2] {
        assert_fails_with(
            &endings[rank],
            &["below the minimum of 3", "rank 1 (", "died"],
        );
    }
}

fn a_step_that_fails_everywhere_is_taken_again(driver: Driver) {
    let journal = survive(driver, (4, &[1]), rank_1_dies_in_step_2, |_, _| ());
    assert_eq!(journal.sizes(), [4, 4, 3, 3, 3, 3, 3, 3, 3]);
}

/// Ranks 0 and 2 finish `step`. Rank 0 dies, and the step's last call fails on rank 1.
fn split_decision(step: usize, probe: &Probe, moment: Moment) {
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

/// The group is of two in steps 2 and 3, and has a joiner waiting after that.
fn rank_0_dies_and_is_awaited(probe: &Probe, moment: Moment) {
    match moment {
        (0, Forward, 2) => probe.die(),
        (1, Stepped, 3) => {
            probe.mark("restart");
            probe.await_joiner();
        }
        _ => {}
    }
}

fn restart_rank_0(processes: &mut Processes, job: &Job) {
    await_mark(job.folder(), "restart");
    processes.restart(0);
}

fn rank_0_dies_and_rejoins(driver: Driver) {
    let journal = survive(driver, (3, &[]), rank_0_dies_and_is_awaited, restart_rank_0);
    assert_eq!(journal.sizes()[..5], [3, 3, 2, 2, 3]);
    assert_eq!(journal.steps()[4][2].who, JOINER);
}

fn the_rank_that_hands_its_state_over_dies(driver: Driver) {
    let script = |probe: &Probe, moment| match moment {
        (1, Save, _) if probe.peers.world_size() == 3 => probe.die(),
        _ => rank_0_dies_and_is_awaited(probe, moment),
    };
    let journal = survive(driver, (3, &[1]), script, restart_rank_0);
    assert_eq!(
        Vec::from_iter(journal.steps()[4].iter().map(|a| a.who)),
        [2, JOINER]
    );
}

fn a_joiner_arrives_for_the_end(driver: Driver) {
    let script = |probe: &Probe, moment| match moment {
        (1 | 2, Regroup, 0) => {
            probe.mark("restart");
            probe.await_joiner();
        }
        _ => split_decision(9, probe, moment),
    };
    let journal = survive(driver, (3, &[]), script, restart_rank_0);
    assert!(journal.0.iter().all(|attempt| attempt.who != JOINER));
}

fn a_joiner_cannot_go_on_without_state(driver: Driver) {
    let job = recovering(1);
    let script = |probe: &Probe, moment| match moment {
        (1, Save, _) if probe.peers.world_size() == 2 => probe.die(),
        _ => rank_0_dies_and_is_awaited(probe, moment),
    };
    let play = |group| Training::new(driver).play(group, job.folder(), script);
    let endings = job.direct(2, play, |processes| restart_rank_0(processes, &job));
    assert_fails_with(&endings[0], &["held the training state is gone"]);
}

#[test]
fn the_launcher_restarts_only_the_rank_that_died() {
    let job = Job::new();
    let script = |probe: &Probe, moment| match moment {
        (1, Stepped, 2) if probe.peers.world_size() == 2 => probe.await_joiner(),
        (0, Forward, 2) => probe.die(),
        _ => {}
    };
    let play = |group| Training::new(Driver::Loop).play(group, job.folder(), script);
    let configure = |launch: Launch| launch.with_min_ranks(2).with_max_restarts(1);
    let trained = survivors(&job.launch(3, configure, play), &[]);
    let journal = Journal::read(job.folder());
    journal.audit(&trained, EPOCHS);
    let last = journal.steps().pop().unwrap();
    assert_eq!(Vec::from_iter(last.iter().map(|a| a.who)), [1, 2, JOINER]);
}

#[test]
fn a_joiner_that_comes_too_late_holds_nobody_up() {
    let job = recovering(1);
    let script = |probe: &Probe, moment| match moment {
        (1, Forward, 0) => probe.die(),
        (0, Stepped, nth) if nth + 1 == EPOCHS * ITEMS / 2 => {
            probe.mark("restart");
            probe.await_joiner();
        }
        _ => {}
    };
    let play = |group| Training::new(Driver::Learner).play(group, job.folder(), script);
    let endings = job.direct(2, play, |processes| {
        await_mark(job.folder(), "restart");
        processes.restart(1);
        processes.wait(0);
        processes.kill(1);
    });
    Journal::read(job.folder()).audit(&survivors(&endings, &[1]), EPOCHS);
}
