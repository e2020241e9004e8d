//! The communicator's own logic, on several ranks, against a double that is loaded as NCCL is.

#![cfg(target_os = "linux")]

#[path = "../../examples/check_gpus/conformance.rs"]
mod conformance;
mod enqueued;
mod failures;
mod ranks;
mod starting;

use burn_ddp_gloo::ReduceOp;
use nccl_double::{Fault, inject, report};

use ranks::{PATIENT, on_ranks, wait_until};

#[test]
fn the_conformance_suite_passes_on_1_to_4_ranks() {
    for world_size in 1..=4 {
        on_ranks(world_size, PATIENT, |rank| {
            conformance::run(&rank.group, &rank.gpu).unwrap()
        });
    }
}

#[test]
fn calls_return_at_once_queue_on_the_stream_and_copy_nothing() {
    let reports = on_ranks(3, PATIENT, |rank| {
        let communicator = rank.connect();
        let before = report(rank.index);
        inject(rank.index, Fault::KernelHangs);
        let buffers: Vec<_> = (0..4).map(|_| rank.ones(6)).collect();
        let works: Vec<_> = (buffers.into_iter())
            .map(|buffer| communicator.all_reduce("bucket", buffer, ReduceOp::Sum))
            .collect();
        wait_until(|| report(rank.index).launched == before.launched + 4);
        assert!(!works.iter().any(|work| work.is_done()));

        inject(rank.index, Fault::None);
        wait_until(|| works.iter().all(|work| work.is_done()));
        assert_eq!(
            report(rank.index).copies,
            before.copies + 4,
            "only the uploads"
        );
        for work in works {
            assert_eq!(
                rank.gpu.download::<f32>(&work.wait().unwrap()).unwrap(),
                [3.0; 6]
            );
        }
        assert_eq!(communicator.bytes_sent(), 4 * 32);
    });
    assert!(
        reports
            .iter()
            .all(|report| (report.destroyed, report.aborted) == (1, 0))
    );
}

#[test]
fn a_call_keeps_its_buffer_when_its_handle_and_communicator_are_dropped() {
    on_ranks(2, PATIENT, |rank| {
        let communicator = rank.connect();
        let work = communicator.all_reduce("dropped", rank.ones(4), ReduceOp::Sum);
        if rank.group.rank() == 0 {
            drop((work, communicator));
        } else {
            assert_eq!(
                rank.gpu.download::<f32>(&work.wait().unwrap()).unwrap(),
                [2.0; 4]
            );
        }
    });
}
