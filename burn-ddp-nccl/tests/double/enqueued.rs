//! Calls that the caller checks, and the order of a GPU's communicators.

use burn_ddp_gloo::{Group, ReduceOp};
use burn_ddp_nccl::{Collective, Communicator, Error, Work};
use nccl_double::{Fault, claim_gpus, inject, report};

use crate::ranks::{IMPATIENT, PATIENT, Rank, TRIALS, assert_mentions, on_ranks, wait_until};

fn count(rank: &Rank, communicator: &Communicator) -> Work {
    communicator.enqueue("count", Collective::AllReduce(ReduceOp::Sum), rank.ones(1))
}

#[test]
fn they_cost_no_round_trip_between_hosts() {
    on_ranks(3, PATIENT, |rank| {
        let communicator = rank.connect();
        let before = rank.group.collectives();
        let works: Vec<Work> = (0..5).map(|_| count(rank, &communicator)).collect();
        communicator.synchronize().unwrap();
        assert!(works.iter().all(Work::is_done));
        assert_eq!(rank.group.collectives(), before);
        for work in works {
            assert_eq!(
                rank.gpu.download::<f32>(&work.wait().unwrap()),
                Ok(vec![3.0])
            );
        }
    });
}

#[test]
fn a_committed_call_outlives_the_group() {
    let reports = on_ranks(2, PATIENT, |rank| {
        let communicator = rank.connect();
        inject(rank.index, Fault::KernelHangs);
        let work = count(rank, &communicator);
        communicator.commit().unwrap();
        let _ = rank.group.barrier();
        rank.group.abort("a drill");
        inject(rank.index, Fault::None);
        assert_eq!(
            rank.gpu.download::<f32>(&work.wait().unwrap()),
            Ok(vec![2.0])
        );
    });
    assert!(reports.iter().all(|report| !report.has_failed));
}

#[test]
fn a_committed_call_that_hangs_ends_its_context_and_not_on_garbage() {
    let group = Group::local_with(1, |config| config.with_collective_timeout(IMPATIENT));
    let rank = Rank::new(group.unwrap().remove(0), claim_gpus(1));
    let (communicator, bystander) = (rank.connect(), rank.ones(1));
    inject(rank.index, Fault::KernelHangs);
    let _work = count(&rank, &communicator);
    communicator.commit().unwrap();

    let error = communicator.synchronize().unwrap_err();
    assert_mentions(&error, &["did not finish", "is lost", "checkpoint"]);
    assert!(report(rank.index).has_failed);
    assert!(rank.gpu.download::<f32>(&bystander).is_err());
    assert!(communicator.commit().is_err());

    rank.group.regroup().unwrap();
    let error = Communicator::with_trial(&rank.group, &rank.gpu).unwrap_err();
    assert!(
        matches!(&error, Error::Device(it) if it.contains("is lost")),
        "{error}"
    );
}

#[test]
fn a_call_that_is_not_committed_is_aborted_and_the_gpu_lives_on() {
    let reports = on_ranks(1, IMPATIENT, |rank| {
        let communicator = rank.connect();
        inject(rank.index, Fault::KernelHangs);
        let _work = count(rank, &communicator);
        assert_mentions(
            &communicator.synchronize().unwrap_err(),
            &["did not finish"],
        );
    });
    assert_eq!((reports[0].aborted, reports[0].has_failed), (1, false));
}

#[test]
fn the_communicators_of_a_gpu_launch_in_the_order_of_their_calls() {
    on_ranks(2, PATIENT, |rank| {
        let subgroup = rank.group.subgroup(&[1, 0]).unwrap().unwrap();
        let (whole, part) = (
            rank.connect(),
            Communicator::with_trial(&subgroup, &rank.gpu).unwrap(),
        );
        // On one rank, the first call's thread is slow to launch it.
        if rank.group.rank() == 0 {
            inject(rank.index, Fault::LaunchHangs);
        }
        let works = [count(rank, &whole), count(rank, &part)];
        if rank.group.rank() == 0 {
            wait_until(|| report(rank.index).launched > 2 * TRIALS);
            std::thread::sleep(std::time::Duration::from_millis(100));
            assert_eq!(report(rank.index).launched, 2 * TRIALS + 1);
            inject(rank.index, Fault::None);
        }
        for work in works {
            assert_eq!(
                rank.gpu.download::<f32>(&work.wait().unwrap()),
                Ok(vec![2.0])
            );
        }
    });
}

#[test]
fn a_kernel_is_aborted_though_the_driver_blocks_the_worker() {
    on_ranks(1, PATIENT, |rank| {
        let communicator = rank.connect();
        inject(rank.index, Fault::DriverBlocks);
        let work = count(rank, &communicator);
        wait_until(|| report(rank.index).launched > TRIALS);
        std::thread::sleep(std::time::Duration::from_millis(100));
        rank.group.abort("a drill");
        wait_until(|| report(rank.index).aborted == 1);
        assert_mentions(&work.wait().unwrap_err(), &["a drill"]);
    });
}

#[test]
fn a_launch_that_never_returns_does_not_hold_up_the_next_communicator() {
    on_ranks(1, PATIENT, |rank| {
        let old = rank.connect();
        inject(rank.index, Fault::LaunchBlocks);
        let _work = count(rank, &old);
        std::thread::sleep(std::time::Duration::from_millis(100));
        rank.group.regroup().unwrap();
        inject(rank.index, Fault::OldLaunchBlocks);
        assert_eq!(rank.count(&rank.connect()), Ok(1));
        inject(rank.index, Fault::None);
    });
}
