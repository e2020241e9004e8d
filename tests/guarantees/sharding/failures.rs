//! Ranks that die or join. The global batch stays the same, so the weights must be one process's.

use std::sync::{Arc, Mutex};
use std::thread;

use burn_ddp::{CheckpointConfig, Error, GroupConfig, Placement, Position, ProcessGroup, Shard};

use super::SHARDED;
use super::checkpoints::{TOLERANCE, one_process, step, trainer};
use crate::common::{Values, assert_close, eventually, on_threads_with, pass_barrier, weights};

const STEPS: u64 = 5;

/// Trains to the end, or until this rank is lost. `before_step` gets the step's number.
fn train(
    group: &ProcessGroup,
    shard: Shard,
    mut before_step: impl FnMut(u64),
) -> Result<Values, Error> {
    let (mut trainer, mut position) = (
        trainer(group, group.is_joining().into(), shard),
        Position::default(),
    );
    loop {
        let result = (|| {
            while trainer.ddp().steps() < STEPS {
                before_step(trainer.ddp().steps());
                step(&mut trainer, group)?;
                position.item += 1;
            }
            let model = trainer.gather()?;
            trainer.finish().map(|()| weights(&model))
        })();
        match result {
            Ok(weights) => {
                assert_eq!(position.item as u64, STEPS);
                return Ok(weights);
            }
            Err(error) => trainer.recover(error, &mut [&mut position])?,
        }
    }
}

/// Has this rank fail as soon as it has begun so many more collectives.
fn fail_after(group: &ProcessGroup, calls: u64) -> thread::JoinHandle<()> {
    let (peers, last) = (group.host().clone(), group.host().collectives() + calls);
    thread::spawn(move || {
        while peers.collectives() < last && peers.check().is_ok() {
            thread::yield_now();
        }
        peers.abort("the test ends it");
    })
}

fn recovering(config: GroupConfig) -> GroupConfig {
    config.with_min_ranks(1)
}

#[test]
fn a_rank_is_lost_at_each_call_of_a_step() {
    let expected = one_process(STEPS);
    for (shard, calls) in SHARDED
        .into_iter()
        .flat_map(|it| (0..24).map(move |calls| (it, calls)))
    {
        let victim = calls as usize % 3;
        let results = on_threads_with(3, recovering, move |group| {
            let (is_victim, mut killer) = (group.rank() == victim, None);
            let result = train(&group, shard, |step| {
                if is_victim && step == 2 {
                    killer.get_or_insert_with(|| fail_after(&group, calls));
                }
            });
            killer.into_iter().for_each(|it| it.join().unwrap());
            result
        });
        for (_, result) in results.into_iter().enumerate().filter(|it| it.0 != victim) {
            assert_close(&result.unwrap(), &expected, TOLERANCE);
        }
    }
}

#[test]
fn ranks_are_lost_one_after_another_down_to_one() {
    let mut results = on_threads_with(4, recovering, |group| {
        let last = group.rank() as u64 + 1;
        train(&group, Shard::Full, |step| {
            if step == last && last < 4 {
                // After the others have taken the step before, and shared the model out again.
                group.host().abort("the test ends it");
            }
        })
    });
    assert_close(
        &results.pop().unwrap().unwrap(),
        &one_process(STEPS),
        TOLERANCE,
    );
    assert!(results.iter().all(Result::is_err));
}

#[test]
fn losing_both_copies_is_an_error_that_says_so() {
    let results = on_threads_with(3, recovering, |group| {
        let mut trainer = trainer(&group, 0, Shard::Full);
        step(&mut trainer, &group).unwrap();
        pass_barrier(&group);
        let error = (group.rank() == 2).then(|| step(&mut trainer, &group).unwrap_err())?;
        Some(trainer.recover(error, &mut []).unwrap_err().to_string())
    });
    let error = results[2].as_ref().unwrap();
    assert!(
        error.contains("every copy of `0.weight`") && error.contains("checkpoint"),
        "{error}"
    );
}

#[test]
fn a_loss_inside_modify_is_never_recovered_from() {
    for shard in super::MODES {
        on_threads_with(3, recovering, move |group| {
            let mut trainer = trainer(&group, 0, shard);
            pass_barrier(&group);
            let error = trainer.modify(|it| {
                if group.rank() == 2 {
                    group.host().abort("the test ends it");
                }
                Ok::<_, String>(it)
            });
            assert!(trainer.recover(error.unwrap_err(), &mut []).is_err());
            assert!(step(&mut trainer, &group).is_err());
        });
    }
}

#[test]
fn a_checkpoint_that_a_lost_rank_never_vouched_for_stays() {
    let folder = tempfile::TempDir::new().unwrap();
    let checkpoints = CheckpointConfig::new(folder.path()).with_keep(3);
    let second = folder.path().join("ddp-step-1.msgpack");
    let manifest = second.clone();
    on_threads_with(3, recovering, move |group| {
        let mut trainer = trainer(&group, 0, Shard::Full);
        trainer.resume(checkpoints.clone(), &mut []).unwrap();
        trainer.save(&mut []).unwrap();
        step(&mut trainer, &group).unwrap();
        trainer.save_in_background(&mut []).unwrap();
        step(&mut trainer, &group).unwrap();
        eventually("the manifest", || manifest.exists());
        pass_barrier(&group);
        if group.rank() < 2 {
            let error = step(&mut trainer, &group).unwrap_err();
            trainer.recover(error, &mut []).unwrap();
            trainer
                .save(&mut [])
                .and_then(|()| trainer.finish())
                .unwrap();
        }
    });
    assert!(second.exists());
}

#[test]
fn shares_that_no_longer_fit_the_group_are_not_saved_or_gathered() {
    let folder = tempfile::TempDir::new().unwrap();
    let checkpoints = CheckpointConfig::new(folder.path());
    on_threads_with(3, recovering, move |group| {
        let mut trainer = trainer(&group, 0, Shard::Full);
        trainer.resume(checkpoints.clone(), &mut []).unwrap();
        pass_barrier(&group);
        if group.rank() == 0 {
            group.barrier().unwrap_err();
            group.regroup().unwrap();
            for error in [
                trainer.save(&mut []).unwrap_err(),
                trainer.gather().unwrap_err(),
            ] {
                assert!(error.to_string().contains("group has changed"), "{error}");
            }
        }
    });
}

#[test]
fn a_joiner_that_calls_what_the_job_did_long_ago_leaves_alone() {
    let folder = tempfile::TempDir::new().unwrap();
    let checkpoints = CheckpointConfig::new(folder.path());
    let set_up = move |group: &ProcessGroup| {
        let mut trainer = trainer(group, 0, Shard::Full);
        trainer.resume(checkpoints.clone(), &mut [])?;
        trainer.modify(Ok::<_, String>).map(|()| trainer)
    };
    let config = Arc::new(Mutex::new(None));
    let noted = config.clone();
    let note = |it| noted.lock().unwrap().insert(recovering(it)).clone();
    let results = on_threads_with(2, note, move |group| {
        let (mut trainer, set_up) = (set_up(&group).unwrap(), set_up.clone());
        let joiner = (group.rank() == 0).then(|| {
            let config: GroupConfig = config.lock().unwrap().take().unwrap();
            let joiner = thread::spawn(move || {
                set_up(&ProcessGroup::new(
                    config.connect()?,
                    Placement::from_env()?,
                )?)
                .map(drop)
            });
            eventually("the joiner", || group.host().has_waiting_joiners());
            joiner
        });
        while trainer.ddp().steps() < STEPS {
            (step(&mut trainer, &group).or_else(|it| trainer.recover(it, &mut []))).unwrap();
        }
        assert!(joiner.is_none_or(|it| it.join().unwrap().is_err()));
        weights(&trainer.gather().unwrap())
    });
    assert_close(&results[0], &one_process(STEPS), TOLERANCE);
}

#[test]
fn a_joiner_gets_a_share_and_can_go_on_alone() {
    for shard in SHARDED {
        let (config, joiner) = (Arc::new(Mutex::new(None)), Arc::new(Mutex::new(None)));
        let (noted, started) = (config.clone(), joiner.clone());
        let note = |it| noted.lock().unwrap().insert(recovering(it)).clone();
        on_threads_with(2, note, move |group| {
            let is_first = group.rank() == 0;
            let lost = train(&group, shard, |step| {
                if step == 1 && is_first && group.world_size() == 2 {
                    let config: GroupConfig = config.lock().unwrap().take().unwrap();
                    *started.lock().unwrap() = Some(thread::spawn(move || {
                        let group = ProcessGroup::new(config.connect()?, Placement::from_env()?)?;
                        train(&group, shard, |_| ())
                    }));
                    eventually("the joiner", || group.host().has_waiting_joiners());
                }
                if step == if is_first { 2 } else { 3 } {
                    group.host().abort("the test ends it");
                }
            });
            assert!(lost.is_err());
        });
        let joiner = joiner.lock().unwrap().take().unwrap();
        assert_close(
            &joiner.join().unwrap().unwrap(),
            &one_process(STEPS),
            TOLERANCE,
        );
    }
}
