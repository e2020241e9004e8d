//! Statistics, their metrics and the timeline. No test depends on how fast the machine is.

mod common;

use std::time::Duration;
use std::{fs, thread};

use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::train::{Learner, SupervisedTraining};
use burn_ddp::{Ddp, DdpConfig, Distributed, ProcessGroup, StepStatistics};
use serde_json::Value;

use common::models::{Classifier, Kind, loader};
use common::{Job, device, on_threads};

const STEPS: u64 = 3;

fn model() -> Classifier {
    Classifier::new(Kind::Mlp, 0, &device())
}

fn gradient_bytes() -> u64 {
    4 * model().num_params() as u64
}

/// Trains with a bucket for each of the model's four tensors, and calls `before` ahead of each step.
fn train(group: &ProcessGroup, before: impl Fn(&Ddp)) -> Vec<StepStatistics> {
    let config = DdpConfig::new().with_bucket_bytes(1);
    let (mut ddp, mut model) = Ddp::new(group, model(), config).unwrap();
    assert_eq!(ddp.statistics(), None);
    let step = |_| {
        before(&ddp);
        ddp.step(&mut model, |model| model.backward(&[group.rank()]))
            .unwrap();
        ddp.statistics().unwrap()
    };
    (0..STEPS).map(step).collect()
}

#[test]
fn each_step_reports_its_own_times_and_bytes() {
    for steps in on_threads(2, |group| train(&group, |_| ())) {
        for (number, step) in (0..).zip(steps) {
            assert_eq!(step.step, number);
            assert!(!step.backward.is_zero() && !step.exposed.is_zero());
            assert!(step.exposed <= step.communication, "{step:?}");
            // Between two ranks, each sends its gradients once, and a few small messages.
            let control = step.bytes_sent.checked_sub(gradient_bytes()).unwrap();
            assert!(control < gradient_bytes() / 4, "{step:?}");
        }
    }
}

#[test]
fn a_group_of_one_communicates_nothing() {
    let last = on_threads(1, |group| train(&group, |_| ()))[0][2];
    assert_eq!((last.step, last.bytes_sent, last.slowest_rank), (2, 0, 0));
    assert_eq!(last.communication, Duration::ZERO);
}

#[test]
fn all_ranks_name_the_one_that_loads_its_data_slowly() {
    let named = on_threads(3, |group| {
        let (mut ddp, mut model) = Ddp::new(&group, model(), DdpConfig::new()).unwrap();
        // On a loaded machine others can be slow too, so the delay grows until it stands out.
        let mut names_in_turn = |slow: usize, delay: Duration| {
            (0..3).all(|step| {
                if group.rank() == slow {
                    thread::sleep(delay);
                }
                ddp.step(&mut model, |model| model.backward(&[0])).unwrap();
                step == 0 || ddp.statistics().unwrap().slowest_rank == slow
            })
        };
        let mut delays = (0..7).map(|doublings| Duration::from_millis(50 << doublings));
        delays.find(|&delay| (0..3).all(|slow| names_in_turn(slow, delay)))
    });
    assert!(named[0].is_some());
    assert_eq!(named, [named[0]; 3]);
}

#[test]
fn the_learner_logs_them_for_every_batch() {
    let job = Job::new();
    let endings = job.try_run(2, |group| {
        let result = SupervisedTraining::new(job.folder(), loader(0..12, 2), loader(0..2, 2))
            .distributed(&group, job.folder(), DdpConfig::new())
            .with_statistics()
            .launch(Learner::new(model(), SgdConfig::new().init(), 0.1));
        assert!(result.error.is_none(), "{:?}", result.error);
    });
    for ending in endings {
        let is_quiet = ending.result.is_some() && !ending.output.contains("not an average");
        assert!(is_quiet, "{}", ending.output);
        assert!(!ending.output.is_empty(), "the output was not captured");
    }
    let logged = |name: &str| -> Vec<f64> {
        let path = job.folder().join(format!("train/epoch-1/{name}.log"));
        let value = |line: &str| line.split(',').next().unwrap().parse().unwrap();
        let log = fs::read_to_string(path).unwrap();
        let batches = log.lines().filter(|line| !line.ends_with("final"));
        let values: Vec<f64> = batches.map(value).collect();
        assert_eq!(values.len(), 3, "{name}: {log}");
        values
    };
    for name in [
        "Backward_Time",
        "Communication_Time",
        "Exposed_Communication",
    ] {
        assert!(logged(name).iter().all(|millis| *millis > 0.0));
    }
    let gradients = gradient_bytes() as f64 / 1e6;
    let sent = logged("Data_Sent");
    assert!(
        sent.iter()
            .all(|mb| (1.0..1.25).contains(&(mb / gradients)))
    );
    assert!(logged("Slowest_Rank").iter().all(|rank| *rank < 2.0));
}

#[test]
fn the_timeline_holds_every_rank_and_is_valid_after_each_step() {
    let job = Job::new();
    let path = job.folder().join("timeline.json");
    let job = job.with_env("BURN_DDP_TIMELINE", path.to_str().unwrap());
    let read = || serde_json::from_slice::<Vec<Value>>(&fs::read(&path).unwrap()).unwrap();
    if job.is_test() {
        fs::write(&path, "an earlier run's".repeat(10_000)).unwrap();
    }
    job.run(3, |group| {
        train(&group, |ddp| {
            if group.rank() == 0 && ddp.steps() > 0 {
                assert_eq!(read().last().unwrap()["args"]["step"], ddp.steps() - 1);
            }
        })
    });

    let events = read();
    for (rank, step) in (0..3).flat_map(|rank| (0..STEPS).map(move |step| (rank, step))) {
        let is_title = |event: &&Value| event["args"]["name"] == format!("rank {rank}");
        let process = &events.iter().find(is_title).unwrap()["pid"];
        let span = |name: &str| {
            let is_it = |event: &&Value| {
                event["pid"] == *process && event["name"] == name && event["args"]["step"] == step
            };
            let event = events.iter().find(is_it).expect(name);
            let start = event["ts"].as_u64().unwrap();
            (start, start + event["dur"].as_u64().unwrap(), event)
        };
        let (whole, backward) = (span("step"), span("backward"));
        assert!(whole.0 <= backward.0 && backward.1 <= whole.1);
        assert!(span("waiting").1 <= backward.0);
        let buckets = [1, 2, 3, 4].map(|number| span(&format!("bucket {number}")));
        assert!((backward.0..=backward.1).contains(&buckets[0].0));
        assert!(buckets.windows(2).all(|pair| pair[0].1 <= pair[1].0));
        assert!(buckets[3].1 <= whole.1);
        assert_ne!(buckets[0].2["tid"], backward.2["tid"]);
        let bytes = buckets.map(|bucket| bucket.2["args"]["bytes"].as_u64().unwrap());
        assert_eq!(bytes.iter().sum::<u64>(), gradient_bytes());
    }
}

#[test]
fn subgroups_and_later_generations_write_timelines_of_their_own() {
    let job = Job::new();
    let path = job.folder().join("timeline.json");
    let job = job.with_env("BURN_DDP_TIMELINE", path.to_str().unwrap());
    job.run(3, |group| {
        if let Some(pair) = group.subgroup(&[0, 2]).unwrap() {
            train(&pair, |_| ());
        }
        group.transport().regroup().unwrap();
        train(&group, |_| ());
    });

    let ranks_in = |name: &str| {
        let events: Vec<Value> =
            serde_json::from_slice(&fs::read(job.folder().join(name)).unwrap()).unwrap();
        let steps = events.iter().filter(|event| event["name"] == "step");
        steps.count() / STEPS as usize
    };
    assert_eq!(["timeline.1.json", "timeline.2.json"].map(ranks_in), [2, 3]);
    assert!(!path.exists());
}

#[test]
fn a_timeline_that_cannot_be_written_costs_one_warning() {
    let job = Job::new();
    let path = job.folder().join("missing").join("timeline.json");
    let job = job.with_env("BURN_DDP_TIMELINE", path.to_str().unwrap());
    for ending in job.try_run(2, |group| train(&group, |_| ()).len()) {
        assert_eq!(ending.result, Some(STEPS as usize), "{}", ending.output);
        let warnings = ending.output.matches("cannot write the timeline").count();
        assert_eq!(warnings, 1, "{}", ending.output);
    }
}
