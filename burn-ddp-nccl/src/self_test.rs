//! Finds out whether a new communicator works, while the ranks can still do without it.

use std::thread;
use std::time::{Duration, Instant};

use crate::{Collective, Communicator, Error, Gpu, Result, Work};

/// How often the ranks tell each other how starting goes.
const ROUND: Duration = Duration::from_millis(20);
const LONGEST_REASON: usize = 1024;

const BUSY: u8 = 0;
const READY: u8 = 1;
const FAILED: u8 = 2;

/// Waits until NCCL has started on all ranks, and has run the collectives of the `trial`.
pub(crate) fn run(communicator: &Communicator, gpu: &Gpu, trial: &[Collective]) -> Result<()> {
    let health = &communicator.health;
    let enqueue = |collective| -> Result<Work> {
        Ok(communicator.enqueue("starting NCCL", collective, gpu.upload(&[1.0f32])?))
    };
    let calls = trial.iter().copied().map(enqueue).collect();
    let calls: Vec<Work> = match calls {
        Ok(calls) => calls,
        Err(error) => {
            health.fail(error);
            Vec::new()
        }
    };
    let is_done = || health.is_initialized() && calls.iter().all(Work::is_done);

    let group = health.group.labelled("starting NCCL");
    // The worker enforces the time-out. This one is for when NCCL blocks it.
    let (since, limit) = (Instant::now(), health.timeout().saturating_mul(2));
    let failed_rank = loop {
        let round = Instant::now();
        while !is_done() && round.elapsed() < ROUND {
            thread::sleep(ROUND / 20);
        }
        if since.elapsed() > limit {
            health.fail(health.timeout_error("starting NCCL", limit));
        }
        let own = match (is_done(), health.check()) {
            (_, Err(_)) => FAILED,
            (true, Ok(())) => READY,
            (false, Ok(())) => BUSY,
        };
        let all = group.all_gather(&[own])?;
        if let Some(rank) = all.iter().position(|&status| status == FAILED) {
            break rank;
        }
        if !all.contains(&BUSY) {
            health.mark_started();
            return Ok(());
        }
    };

    // This also ends the attempt on the ranks that still wait for the one that failed.
    let own = health.fail(Error::Unavailable("another rank cannot start NCCL".into()));
    let mut reason = own.to_string().into_bytes();
    reason.resize(LONGEST_REASON, 0);
    group.broadcast(&mut reason, failed_rank)?;
    let reason = String::from_utf8_lossy(&reason);
    let reason = reason.trim_end_matches('\0');
    Err(Error::Unavailable(format!("{reason}{}", advice(reason))))
}

fn advice(reason: &str) -> &'static str {
    if reason.contains("invalid device ordinal") {
        ". NCCL must see all of a host's GPUs: under Slurm, ask for them with --gpus-per-node, \
         not --gpus-per-task"
    } else if reason.contains("/dev/shm") {
        ". Give /dev/shm more room: in Docker, with --shm-size=1g"
    } else {
        ""
    }
}

#[cfg(test)]
mod tests {
    use super::advice;

    #[test]
    fn known_causes_come_with_advice() {
        assert!(advice("Cuda failure 101 'invalid device ordinal'").contains("--gpus-per-node"));
        assert!(
            advice("failed to extend /dev/shm/nccl-a1 to 9637892 bytes").contains("--shm-size")
        );
        assert_eq!(advice("unhandled system error"), "");
    }
}
