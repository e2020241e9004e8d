//! Whatever goes wrong in a call, every rank gets an error and can go on after regrouping.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use burn_ddp_gloo::{GroupConfig, ReduceOp};
use burn_ddp_nccl::Error;
use nccl_double::{Fault, claim_gpus, inject, report};

use crate::ranks::{
    IMPATIENT, PATIENT, Rank, TRIALS, assert_mentions, final_report, on_ranks, wait_until,
};

/// Rank 1 of 3 has the fault. Every rank's error must hold `parts`.
fn survives(fault: Fault, timeout: Duration, parts: &'static [&str]) {
    let reports = on_ranks(3, timeout, move |rank| {
        let communicator = rank.connect();
        assert_eq!(rank.count(&communicator), Ok(3));
        rank.group.barrier().unwrap();
        if rank.group.rank() == 1 {
            inject(rank.index, fault);
        }
        assert_mentions(&rank.count(&communicator).unwrap_err(), parts);
        assert_mentions(&rank.count(&communicator).unwrap_err(), parts);

        inject(rank.index, Fault::None);
        drop(communicator);
        rank.group.regroup().unwrap();
        assert_eq!(rank.count(&rank.connect()), Ok(3));
    });
    assert!(
        reports
            .iter()
            .all(|it| (it.aborted, it.destroyed) == (1, 1)),
        "{reports:?}"
    );
}

const FAILED: &[&str] = &[
    "all_reduce(Sum) of 1 F32 (bucket 3 of 7) failed on rank 1",
    "NCCL error",
];
const TIMED_OUT: &[&str] = &["bucket 3 of 7", "did not finish"];

#[test]
fn a_refused_launch_is_survived() {
    survives(Fault::LaunchFails, PATIENT, FAILED);
}

#[test]
fn an_asynchronous_error_is_survived_and_its_garbage_discarded() {
    survives(Fault::KernelFails, PATIENT, FAILED);
}

#[test]
fn a_launch_that_stays_in_progress_is_survived() {
    survives(Fault::LaunchHangs, IMPATIENT, TIMED_OUT);
}

#[test]
fn a_launch_that_blocks_is_survived() {
    survives(Fault::LaunchBlocks, IMPATIENT, TIMED_OUT);
}

#[test]
fn a_kernel_that_hangs_is_survived() {
    survives(Fault::KernelHangs, IMPATIENT, TIMED_OUT);
}

#[test]
fn garbage_from_a_peer_that_gave_up_is_never_a_result() {
    survives(Fault::KernelMisleads, IMPATIENT, &["bucket 3 of 7"]);
}

#[test]
fn no_memory_is_freed_before_a_hung_kernel_is_aborted() {
    on_ranks(1, PATIENT, |rank| {
        let communicator = rank.connect();
        inject(rank.index, Fault::KernelHangs);
        let (_release, released) = mpsc::channel::<()>();
        let unwritten = rank
            .ones(1)
            .after(move || released.recv().map_err(|it| it.to_string()));
        let works =
            [rank.ones(1), unwritten].map(|it| communicator.all_reduce("", it, ReduceOp::Sum));
        wait_until(|| report(rank.index).launched == TRIALS + 1);
        rank.group.abort("a drill");
        assert!(works.into_iter().all(|work| work.wait().is_err()));
    });
}

#[test]
fn a_device_that_never_writes_the_data_does_not_hold_up_the_group() {
    on_ranks(1, IMPATIENT, |rank| {
        let (_release, released) = mpsc::channel::<()>();
        let unwritten = rank
            .ones(1)
            .after(move || released.recv().map_err(|it| it.to_string()));
        assert!(rank.gpu.download::<f32>(&unwritten).is_err());
        let outcome = rank
            .connect()
            .all_reduce("", unwritten, ReduceOp::Sum)
            .wait();
        assert_mentions(&outcome.unwrap_err(), &["the device is still busy"]);
        rank.group.regroup().unwrap();
    });
}

#[test]
fn a_buffer_on_another_gpu_is_refused() {
    on_ranks(1, PATIENT, |rank| {
        let other = Rank::new(rank.group.clone(), claim_gpus(1));
        let error = other.count(&rank.connect()).unwrap_err();
        assert_mentions(&error, &[&format!("is on GPU {}", other.index)]);
    });
}

#[test]
fn an_abort_that_blocks_delays_no_error_and_frees_no_memory() {
    on_ranks(1, IMPATIENT, |rank| {
        let communicator = rank.connect();
        inject(rank.index, Fault::AbortBlocks);
        assert!(matches!(rank.count(&communicator), Err(Error::Timeout(_))));
        let during = report(rank.index);
        assert_eq!((during.aborted, during.allocations), (0, 1));
        inject(rank.index, Fault::None);
    });
}

#[test]
fn different_calls_never_reach_nccl() {
    for difference in ["length", "type", "reduction", "collective", "label", "host"] {
        let reports = on_ranks(3, PATIENT, move |rank| {
            let nccl = rank.connect();
            rank.group.barrier().ok();
            let sum = |label, buffer| nccl.all_reduce(label, buffer, ReduceOp::Sum).wait();
            let outcome = match if rank.group.rank() == 2 {
                difference
            } else {
                "none"
            } {
                "length" => sum("a", rank.ones(0)),
                "type" => sum("a", rank.gpu.upload(&[1.0f64; 3]).unwrap()),
                "reduction" => nccl.all_reduce("a", rank.ones(3), ReduceOp::Max).wait(),
                "collective" => nccl.all_gather("a", rank.ones(3)).wait(),
                "label" => sum("b", rank.ones(3)),
                "host" => rank
                    .group
                    .barrier()
                    .map(|()| rank.ones(0))
                    .map_err(Error::from),
                _ => sum("a", rank.ones(3)),
            };
            assert_mentions(
                &outcome.unwrap_err(),
                &["different calls", "all_reduce(Sum) of 3 F32"],
            );
        });
        assert!(
            reports.iter().all(|report| report.launched == TRIALS),
            "{difference}"
        );
    }
}

#[test]
fn data_that_cannot_be_computed_fails_every_rank() {
    on_ranks(2, PATIENT, |rank| {
        let communicator = rank.connect();
        rank.group.barrier().ok();
        let is_lost = rank.group.rank() == 1;
        let buffer = rank.ones(1).after(move || {
            if is_lost {
                Err("out of memory".into())
            } else {
                Ok(())
            }
        });
        let error = communicator
            .all_reduce("a", buffer, ReduceOp::Sum)
            .wait()
            .unwrap_err();
        assert_mentions(&error, &["rank 1", "out of memory"]);
    });
}

#[test]
fn a_communicator_of_an_earlier_generation_fails_alone() {
    on_ranks(2, PATIENT, |rank| {
        let old = rank.connect();
        rank.group.barrier().ok();
        rank.group.regroup().unwrap();
        assert_eq!(rank.count(&old), Err(Error::Outdated));
        assert_eq!(rank.count(&rank.connect()), Ok(2));
    });
}

struct KilledOnDrop(Child);

impl Drop for KilledOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The test starts itself again as rank 1, and kills that while a kernel waits for it.
#[test]
fn a_killed_peer_is_named_and_aborts_the_kernel() {
    const PORT: &str = "NCCL_DOUBLE_PEER_OF_PORT";
    let join = |rank, port| {
        let config = GroupConfig::new(rank, 2, "127.0.0.1", port).with_secret("a killed peer");
        let config = config
            .with_collective_timeout(PATIENT)
            .with_rendezvous_timeout(PATIENT);
        let group = config.with_min_ranks(1).connect().unwrap();
        Rank::new(group, claim_gpus(2) + rank)
    };
    if let Ok(port) = std::env::var(PORT) {
        // Its GPU's index is the highest, so that it differs from the parent's.
        claim_gpus(1000);
        let rank = join(1, port.parse().unwrap());
        let communicator = rank.connect();
        inject(rank.index, Fault::KernelHangs);
        panic!("never killed: {:?}", rank.count(&communicator));
    }

    let port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let peer = Command::new(std::env::current_exe().unwrap())
        .args([
            "--exact",
            "failures::a_killed_peer_is_named_and_aborts_the_kernel",
        ])
        .env(PORT, port.to_string())
        .stdout(Stdio::null())
        .spawn();
    let peer = KilledOnDrop(peer.unwrap());
    let rank = join(0, port);
    let communicator = rank.connect();
    let work = communicator.all_reduce("bucket 3 of 7", rank.ones(1), ReduceOp::Sum);
    wait_until(|| report(rank.index).launched == TRIALS + 1);
    drop(peer);
    match work.wait() {
        Err(Error::Group(error)) if error.is_peer_failure() => {
            assert_eq!(error.failed_rank(), Some(1))
        }
        other => panic!("{other:?}"),
    }

    drop(communicator);
    rank.group.regroup().unwrap();
    assert_eq!(rank.count(&rank.connect()), Ok(1));
    let index = rank.index;
    drop(rank);
    assert_eq!(final_report(index).aborted, 1);
}
