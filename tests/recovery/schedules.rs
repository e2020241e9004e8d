//! Seeded faults at every point of a step and of recovery, with ranks as threads.
//!
//! `RECOVERY_ROUNDS=50 cargo test --workspace --test recovery schedules` tries many more.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use burn_ddp::{GroupConfig, Placement, ProcessGroup};
use tempfile::TempDir;

use crate::common::{Job, on_threads_with, unanimous};
use crate::journal::Journal;
use crate::probe::Point::{self, *};
use crate::probe::{JOINER, Moment, Probe};
use crate::training::{Driver, EPOCHS, Training};

const RANKS: usize = 4;
const IN_TRAINING: [Point; 11] = [
    Start,
    Forward,
    Bucket,
    BucketSent,
    BucketSummed,
    Broadcast,
    BroadcastDone,
    Stepped,
    Save,
    Validation,
    EpochEnd,
];
/// Where a second rank fails, and whether the first comes back.
const IN_RECOVERY: [(Option<Point>, bool); 6] = [
    (None, false),
    (None, true),
    (Some(Regroup), false),
    (Some(Regrouped), false),
    (Some(Regrouped), true),
    (Some(Save), true),
];

for_each_driver!(no_fault_loses_a_step_or_applies_one_twice);

#[derive(Clone, Copy, Debug)]
struct Schedule {
    first: Option<Moment>,
    /// It strikes the first rank to get there in recovery.
    second: Option<Point>,
    rejoins: bool,
}

fn no_fault_loses_a_step_or_applies_one_twice(driver: Driver) {
    let rounds = std::env::var("RECOVERY_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    // In a process of its own, the Learner finds no terminal to draw on.
    let job = Job::new();
    for round in 0..rounds {
        job.run(1, |_| sweep(driver, round));
    }
}

/// Fails a rank at each point twice: the last time that it gets there, and at a random one.
fn sweep(driver: Driver, round: usize) {
    let undisturbed = Schedule {
        first: None,
        second: None,
        rejoins: false,
    };
    let mut moments = run(driver, undisturbed);
    moments.sort_by_key(|&(who, _, nth)| (nth, who));
    let mut seed = blake3::Hasher::new()
        .update(&round.to_le_bytes())
        .finalize_xof();
    let mut below = |bound: usize| {
        let mut bytes = [0; 2];
        seed.fill(&mut bytes);
        usize::from(u16::from_le_bytes(bytes)) % bound
    };
    let mut sequels = IN_RECOVERY.iter().cycle().skip(round);
    for point in IN_TRAINING {
        let at_point = Vec::from_iter(moments.iter().filter(|moment| moment.1 == point));
        let Some(last) = at_point.len().checked_sub(1) else {
            assert!(
                driver == Driver::Loop && point >= Save,
                "{point:?} never came"
            );
            continue;
        };
        for index in [below(last + 1), last.saturating_sub(below(RANKS))] {
            let &(second, rejoins) = sequels.next().unwrap();
            let schedule = Schedule {
                first: Some(*at_point[index]),
                second,
                rejoins,
            };
            eprintln!("round {round}: {schedule:?}");
            run(driver, schedule);
        }
    }
}

/// Checks one run, and returns the moments in it.
fn run(driver: Driver, schedule: Schedule) -> Vec<Moment> {
    let folder = TempDir::new().unwrap();
    let (moments, struck) = (
        Arc::new(Mutex::new(Vec::new())),
        Arc::new(AtomicBool::new(false)),
    );
    let seen = moments.clone();
    let script = move |probe: &Probe, moment @ (who, point, nth): Moment| {
        seen.lock().unwrap().push(moment);
        let is_second = who != JOINER && schedule.second == Some(point) && probe.count(Regroup) > 0;
        if schedule.first == Some(moment) || is_second && !struck.swap(true, SeqCst) {
            probe.break_down();
        } else if schedule.rejoins && who != JOINER && (point, nth) == (Regroup, 0) {
            probe.await_joiner();
        }
    };

    let configs = Arc::new(Mutex::new(Vec::new()));
    let configure = |config: GroupConfig| {
        let config = config.with_min_ranks(2);
        configs.lock().unwrap().push(config.clone());
        config
    };
    let (path, known) = (folder.path().to_owned(), configs.clone());
    let outcomes = on_threads_with(RANKS, configure, move |group| {
        let rank = group.rank();
        let play = |group| Training::new(driver).play(group, &path, script.clone());
        let outcome = play(group);
        if !schedule.rejoins || schedule.first.is_none_or(|(victim, ..)| victim != rank) {
            return outcome;
        }
        let config = known.lock().unwrap()[rank].clone();
        play(ProcessGroup::new(config.connect().unwrap(), Placement::from_env().unwrap()).unwrap())
    });

    let faults = usize::from(schedule.first.is_some()) + usize::from(schedule.second.is_some());
    let errors = Vec::from_iter(outcomes.iter().filter_map(|outcome| outcome.as_ref().err()));
    assert_eq!(
        errors.len(),
        faults - usize::from(schedule.rejoins),
        "{errors:?}"
    );
    assert!(
        errors.iter().all(|error| error.contains("device is gone")),
        "{errors:?}"
    );
    let trained = unanimous(outcomes.iter().flatten().collect());
    assert_eq!(trained.ranks, RANKS - errors.len());
    Journal::read(folder.path()).audit(trained, EPOCHS);
    if driver == Driver::Learner {
        assert!(
            folder
                .path()
                .join(format!("checkpoint/ddp-{EPOCHS}.msgpack"))
                .exists()
        );
    }
    std::mem::take(&mut moments.lock().unwrap())
}
