//! Ranks as threads of this process, on real sockets. They share the device's random stream.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Instant;

use burn_ddp::{GroupConfig, HostGroup, Placement, ProcessGroup};

use super::DEADLINE;

/// Runs `rank` on each of `ranks` threads, and returns their results by rank.
pub fn on_threads<T: Send + 'static>(
    ranks: usize,
    rank: impl Fn(ProcessGroup) -> T + Send + Sync + 'static,
) -> Vec<T> {
    on_threads_with(ranks, |config| config, rank)
}

pub fn on_threads_with<T: Send + 'static>(
    ranks: usize,
    configure: impl Fn(GroupConfig) -> GroupConfig,
    rank: impl Fn(ProcessGroup) -> T + Send + Sync + 'static,
) -> Vec<T> {
    let patient = |config: GroupConfig| configure(config.with_heartbeat_timeout(DEADLINE));
    let (run, (sender, receiver)) = (Arc::new(rank), mpsc::channel());
    let (formed, mut threads) = (Arc::new(Barrier::new(ranks)), Vec::new());
    for peers in HostGroup::local_with(ranks, patient).unwrap() {
        let (run, sender, rank) = (run.clone(), sender.clone(), peers.rank());
        let formed = formed.clone();
        threads.push(std::thread::spawn(move || {
            let run = || {
                let group = ProcessGroup::new(peers, Placement::from_env().unwrap()).unwrap();
                // A rank that fails at once must not cut that call short on a slower one.
                formed.wait();
                run(group)
            };
            sender
                .send((rank, catch_unwind(AssertUnwindSafe(run))))
                .ok();
        }));
    }
    let deadline = Instant::now() + DEADLINE;
    let next = |_| {
        let left = deadline.saturating_duration_since(Instant::now());
        let (rank, result) = receiver.recv_timeout(left).expect("a rank hangs");
        (rank, result.unwrap_or_else(|panic| resume_unwind(panic)))
    };
    let mut results: Vec<_> = (0..ranks).map(next).collect();
    // A thread that is still ending when the process exits races with the graphics drivers' clean-up.
    threads.into_iter().for_each(|it| it.join().unwrap());
    results.sort_by_key(|(rank, _)| *rank);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Makes sure that all ranks are past their earlier calls, before one fails on purpose. That
/// failure may cut the barrier itself short on a slower rank.
pub fn pass_barrier(group: &ProcessGroup) {
    let _ = group.barrier();
}
