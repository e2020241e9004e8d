//! Runs ranks as threads, each with a pretend GPU that no other test has.

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use burn_ddp_gloo::{Group, ReduceOp};
use burn_ddp_nccl::{Buffer, Communicator, Gpu, Library, Result};
use nccl_double::{Report, report};

/// A time-out that no test is meant to reach.
pub const PATIENT: Duration = Duration::from_secs(100);
/// A time-out that a test is meant to reach.
pub const IMPATIENT: Duration = Duration::from_secs(4);

/// The collectives with which a new communicator is tried out.
pub const TRIALS: usize = 2;

pub struct Rank {
    pub group: Group,
    pub gpu: Gpu,
    pub index: usize,
}

impl Rank {
    pub fn new(group: Group, index: usize) -> Self {
        Self {
            group,
            gpu: Gpu::open(&library(), index).unwrap(),
            index,
        }
    }

    pub fn connect(&self) -> Communicator {
        Communicator::with_trial(&self.group, &self.gpu).unwrap()
    }

    pub fn ones(&self, len: usize) -> Buffer {
        self.gpu.upload(&vec![1.0f32; len]).unwrap()
    }

    /// Counts the ranks with an all-reduce.
    pub fn count(&self, communicator: &Communicator) -> Result<usize> {
        let buffer = communicator
            .all_reduce("bucket 3 of 7", self.ones(1), ReduceOp::Sum)
            .wait()?;
        Ok(self.gpu.download::<f32>(&buffer)?[0] as usize)
    }
}

pub fn library() -> Library {
    Library::load_from(nccl_double::path()).unwrap()
}

pub fn wait_until(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(
            started.elapsed() < PATIENT / 2,
            "the condition never came true"
        );
        thread::sleep(Duration::from_millis(1));
    }
}

/// Runs `test` on each rank, then checks that none broke a rule or left anything allocated.
pub fn on_ranks(
    world_size: usize,
    timeout: Duration,
    test: impl Fn(&Rank) + Send + Copy + 'static,
) -> Vec<Report> {
    let groups = Group::local_with(world_size, |config| config.with_collective_timeout(timeout));
    let first = nccl_double::claim_gpus(world_size);
    let together = Arc::new(Barrier::new(world_size));
    let threads: Vec<_> = (groups.unwrap().into_iter().zip(first..))
        .map(|(group, index)| {
            let together = together.clone();
            thread::spawn(move || {
                let rank = Rank::new(group, index);
                together.wait();
                test(&rank);
                // Nobody leaves the group before the last rank is done.
                rank.group
            })
        })
        .collect();
    wait_until(|| threads.iter().all(|thread| thread.is_finished()));
    let _groups: Vec<Group> = threads
        .into_iter()
        .map(|thread| thread.join().unwrap())
        .collect();
    (first..first + world_size).map(final_report).collect()
}

pub fn final_report(gpu: usize) -> Report {
    wait_until(|| report(gpu).handles == 0);
    let report = report(gpu);
    assert!(
        report.violations.is_empty() && !report.met_different_calls && report.allocations == 0,
        "{report:?}"
    );
    report
}

#[track_caller]
pub fn assert_mentions(error: &impl ToString, parts: &[&str]) {
    let text = error.to_string();
    assert!(
        parts.iter().all(|part| text.contains(part)),
        "{text:?} lacks one of {parts:?}"
    );
}
