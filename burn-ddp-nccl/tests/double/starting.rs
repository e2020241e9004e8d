//! Loading the library and making a communicator.

use burn_ddp_nccl::{Communicator, Error, Gpu, Library};
use nccl_double::{Fault, inject, set_version};

use crate::ranks::{IMPATIENT, PATIENT, assert_mentions, library, on_ranks};

#[test]
fn an_old_library_is_refused() {
    set_version(21304);
    let error = Library::load_from(nccl_double::path()).unwrap_err();
    assert_mentions(&error, &["2.13.4 is too old", "2.14.0 or later"]);
    set_version(21400);
    assert_eq!(library().version(), "2.14.0");
}

#[test]
fn another_library_is_refused() {
    assert_mentions(
        &Library::load_from("libc.so.6").unwrap_err(),
        &["libc.so.6", "not NCCL"],
    );
}

#[test]
fn a_missing_gpu_is_named() {
    assert_mentions(
        &Gpu::open(&library(), 5000).unwrap_err(),
        &["no GPU 5000", "sees 1024"],
    );
}

#[test]
fn two_ranks_on_one_gpu_are_named_and_the_group_lives_on() {
    on_ranks(3, PATIENT, |rank| {
        let first = rank.index - rank.group.rank();
        let gpu = Gpu::open(&library(), first + rank.group.rank() % 2).unwrap();
        let error = Communicator::new(&rank.group, &gpu).unwrap_err();
        assert!(matches!(error, Error::Unavailable(_)));
        assert_mentions(&error, &["ranks 0 and 2", &format!("GPU {first} of")]);
        rank.group.barrier().unwrap();
    });
}

#[test]
fn different_versions_are_named() {
    on_ranks(2, PATIENT, |rank| {
        set_version([22703, 23007][rank.group.rank()]);
        let gpu = Gpu::open(&library(), rank.index).unwrap();
        let error = Communicator::new(&rank.group, &gpu).unwrap_err();
        assert_mentions(&error, &["2.27.3", "rank 1", "2.30.7"]);
    });
}

#[test]
fn a_failure_to_start_frees_the_ranks_that_wait() {
    let reports = on_ranks(3, PATIENT, |rank| {
        inject(
            rank.index,
            if rank.group.rank() == 1 {
                Fault::InitFails
            } else {
                Fault::InitHangs
            },
        );
        let error = Communicator::with_trial(&rank.group, &rank.gpu).unwrap_err();
        assert_mentions(
            &error,
            &[
                "starting NCCL failed on rank 1",
                "error 2",
                "its last warning",
            ],
        );
        assert!(matches!(error, Error::Unavailable(_)));
        rank.group.barrier().unwrap();
    });
    assert!(reports.iter().all(|report| report.aborted == 1));
}

#[test]
fn a_start_that_hangs_times_out() {
    on_ranks(2, IMPATIENT, |rank| {
        inject(rank.index, Fault::InitHangs);
        let error = Communicator::new(&rank.group, &rank.gpu).unwrap_err();
        assert_mentions(&error, &["starting NCCL did not finish", "NCCL_DEBUG"]);
    });
}

#[test]
fn a_failure_in_the_first_collective_is_one_to_start() {
    on_ranks(2, PATIENT, |rank| {
        if rank.group.rank() == 1 {
            inject(rank.index, Fault::LaunchFails);
        }
        let error = Communicator::with_trial(&rank.group, &rank.gpu).unwrap_err();
        assert!(matches!(error, Error::Unavailable(_)));
        assert_mentions(&error, &["starting NCCL", "failed on rank 1"]);
        rank.group.barrier().unwrap();
    });
}
