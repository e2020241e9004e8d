//! Gives all ranks one reason for stopping.

use burn::train::train::WorkerFailure;
use burn::train::{Interrupter, TrainingError};

use super::metrics::Recorder;
use crate::comm::gather;
use crate::step::Stepper;
use crate::{Error, ProcessGroup, Result};

pub(super) const SIGNAL: &str = "a signal asked it to stop";

/// Whether this rank has a reason to stop. A signal becomes an interruption, and a log that cannot
/// be written an error.
pub(super) fn is_interrupted(
    interrupter: &Interrupter,
    stepper: &Stepper,
    recorder: &Recorder,
) -> bool {
    if let Some(failure) = recorder.failure() {
        fail(interrupter, stepper.group.rank(), failure);
    }
    if stepper.got_signal() && !interrupter.should_stop() {
        interrupter.stop(Some(SIGNAL));
    }
    interrupter.should_stop()
}

/// Gives every rank the reason, if any has one, and returns whether it is an error. That outranks an interruption.
pub(super) fn share_reason_to_stop(
    group: &ProcessGroup,
    interrupter: &Interrupter,
) -> Result<bool> {
    let error = interrupter.error().map(|error| error.to_string());
    let interruption = interrupter.interruption();
    let interruption = interruption.map(|it| it.reason.unwrap_or_else(|| "interrupted".into()));
    let all = gather(group.host(), "reason to stop", &(error, interruption))?;
    let (errors, interruptions): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    let first = |reasons: Vec<Option<String>>| {
        let mut reasons = reasons.into_iter().enumerate();
        reasons.find_map(|(rank, reason)| Some((rank, format!("rank {rank}: {}", reason?))))
    };
    if let Some((rank, message)) = first(errors) {
        if interrupter.error().is_none() {
            fail(interrupter, rank, message);
        }
        return Ok(true);
    }
    if let Some((_, message)) = first(interruptions).filter(|_| !interrupter.should_stop()) {
        interrupter.stop(Some(&message));
    }
    Ok(false)
}

/// `error` as Burn reports it: as a failure of the rank that is to blame, or else of this one.
pub(super) fn failure(group: &ProcessGroup, error: &Error) -> TrainingError {
    let culprit = match error {
        Error::Group(error) => error.failed_rank(),
        _ => None,
    };
    of_worker(culprit.unwrap_or(group.rank()), error.to_string())
}

/// Makes the `LearningResult` carry `message`, as a failure of the worker `rank`.
fn fail(interrupter: &Interrupter, rank: usize, message: String) {
    interrupter.fail(of_worker(rank, message));
}

fn of_worker(device_id: usize, message: String) -> TrainingError {
    TrainingError::Workers(vec![WorkerFailure { device_id, message }])
}
