//! Choosing devices and transports, at the start and when a process joins.

use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use burn::prelude::*;
use burn_ddp::{
    DeviceChoice, GroupConfig, HostGroup, Placement, ProcessGroup, ReduceOp, TransportChoice,
};

use crate::common::{DEADLINE, Job, numbers};

fn on_cpu(transport: TransportChoice) -> Placement {
    Placement::default()
        .with_device(DeviceChoice::Flex)
        .with_transport(transport)
}

fn patient(config: GroupConfig) -> GroupConfig {
    config
        .with_heartbeat_timeout(DEADLINE)
        .with_collective_timeout(DEADLINE)
        .with_rendezvous_timeout(DEADLINE)
}

fn count(group: &ProcessGroup) -> burn_ddp::Result<f64> {
    let one = Tensor::<1>::ones([1], &group.device());
    Ok(numbers(group.all_reduce(one, ReduceOp::Sum)?)[0])
}

/// Every rank must fail with `words`, when it starts or in its first call.
#[track_caller]
fn assert_refused(placements: [Placement; 2], words: &str) {
    let ranks = HostGroup::local_with(2, patient).unwrap().into_iter();
    let start =
        |(peers, placement)| thread::spawn(move || count(&ProcessGroup::new(peers, placement)?));
    for rank in Vec::from_iter(ranks.zip(placements).map(start)) {
        let error = rank.join().unwrap().unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn asking_for_nccl_never_falls_back() {
    assert_refused([on_cpu(TransportChoice::Nccl); 2], "not a CUDA GPU");
}

#[test]
fn ranks_that_ask_for_different_transports_are_told() {
    let choices = [TransportChoice::Host, TransportChoice::Auto];
    assert_refused(choices.map(on_cpu), "give every rank the same transport");
}

#[test]
#[cfg(not(feature = "rocm"))]
fn a_feature_that_is_off_is_named_on_every_rank() {
    let cpu = on_cpu(TransportChoice::Auto);
    assert_refused(
        [cpu, cpu.with_device(DeviceChoice::Rocm)],
        "rank 1 cannot train on rocm: build with burn-ddp's `rocm` feature",
    );
}

#[test]
fn a_bad_variable_is_named_with_its_value() {
    let job = Job::new()
        .with_env("BURN_DDP_DEVICE", " \"CPU\"\r")
        .with_env("BURN_DDP_TRANSPORT", "mpi");
    let output = job.try_run(1, drop).remove(0).output;
    assert!(
        output.contains("BURN_DDP_TRANSPORT: unknown transport") && output.contains("mpi"),
        "{output}"
    );
}

#[test]
fn a_joiner_that_does_not_fit_leaves_and_one_that_does_gets_in() {
    let known = OnceLock::new();
    let remember = |config| {
        known
            .get_or_init(|| patient(config).with_min_ranks(1))
            .clone()
    };
    let peers = HostGroup::local_with(1, remember).unwrap().remove(0);
    let config = known.into_inner().unwrap();
    let start = move |placement| ProcessGroup::new(config.clone().connect()?, placement);
    let fitting = on_cpu(TransportChoice::Auto);
    let founder = ProcessGroup::new(peers, fitting).unwrap();

    for (placement, refusal) in [
        (on_cpu(TransportChoice::Nccl), Some("the same transport")),
        #[cfg(not(feature = "rocm"))]
        (
            fitting.with_device(DeviceChoice::Rocm),
            Some("`rocm` feature"),
        ),
        (fitting, None),
    ] {
        let start = start.clone();
        let joiner = thread::spawn(move || count(&start(placement)?));
        let started = Instant::now();
        while !founder.host().has_waiting_joiners() {
            assert!(started.elapsed() < DEADLINE, "nobody came");
            thread::sleep(Duration::from_millis(2));
        }
        founder.regroup().unwrap();
        match (refusal, count(&founder), joiner.join().unwrap()) {
            (None, Ok(own), Ok(other)) => assert_eq!([own, other], [2.0; 2]),
            (Some(words), own, Err(other)) => {
                assert!(other.to_string().contains(words), "{other}");
                if let Err(error) = own {
                    let is_recoverable =
                        matches!(&error, burn_ddp::Error::Group(it) if it.is_peer_failure());
                    assert!(is_recoverable, "{error}");
                    founder.regroup().unwrap();
                }
                assert_eq!(count(&founder).unwrap(), 1.0);
            }
            other => panic!("{other:?}"),
        }
    }
}
