//! Stops all ranks at the same point when one has a reason to.

use burn::train::metric::store::EventStoreClient;
use burn::train::train::WorkerFailure;
use burn::train::{EarlyStoppingStrategy, Interrupter, LearnerModel, TrainingError};

use super::trainer::Trainer;
use crate::comm::gather;
use crate::params::Inventory;
use crate::step::{Opening, Openings};
use crate::telemetry::Meter;
use crate::{Ddp, Position, ProcessGroup, Result};

/// What the ranks tell each other before each step, and at the end of a split.
pub(super) struct RollCall {
    /// By rank.
    pub(super) counts: Vec<Vec<f64>>,
    /// Those of the next step, which saves it a round trip.
    pub(super) openings: Option<Openings>,
}

impl RollCall {
    /// Gathers every rank's `counts`, or gives `None` on all if any `must_stop`.
    pub(super) fn take<M: LearnerModel>(
        trainer: &Trainer<M>,
        position: Position,
        mut counts: Vec<f64>,
        must_stop: bool,
    ) -> Result<Option<Self>> {
        counts.push(f64::from(must_stop));
        let group = &trainer.ddp.stepper.group;
        let gathered = Meter::of(group).waiting(|| Self::gather(trainer, position, counts));
        let mut all = group.report(gathered)?;
        let goes_on = (all.counts.iter_mut()).all(|counts| counts.pop() == Some(0.0));
        Ok(goes_on.then_some(all))
    }

    fn gather<M: LearnerModel>(
        trainer: &Trainer<M>,
        position: Position,
        counts: Vec<f64>,
    ) -> Result<Self> {
        let stepper = &trainer.ddp.stepper;
        if stepper.is_alone() {
            let (counts, openings) = (vec![counts], None);
            return Ok(Self { counts, openings });
        }
        let inventory = Inventory::of(&trainer.learner.model())?;
        let opening = stepper.opening(&inventory, &stepper.buffers.changes(&inventory)?);
        let message = [bytemuck::bytes_of(&opening), bytemuck::cast_slice(&counts)].concat();
        let label = format!(
            "roll call at item {} of epoch {}",
            position.item,
            position.epoch + 1
        );
        let all = stepper.group.host().labelled(label).all_gather(&message)?;
        let read = |message: &[u8]| -> (Opening, Vec<f64>) {
            let (opening, counts) = message.split_at(size_of::<Opening>());
            (
                bytemuck::pod_read_unaligned(opening),
                bytemuck::pod_collect_to_vec(counts),
            )
        };
        let (openings, counts) = all.chunks(message.len()).map(read).unzip();
        let openings = Some(Openings(openings));
        Ok(Self { counts, openings })
    }
}

/// Whether this rank has a reason to stop. A signal becomes an interruption.
pub(super) fn must_stop(ddp: &Ddp, interrupter: &Interrupter) -> bool {
    if ddp.stepper.got_signal() && !interrupter.should_stop() {
        interrupter.stop(Some("a signal asked it to stop"));
    }
    interrupter.should_stop()
}

/// Gives every rank the reason, and returns whether it is an error. That outranks an interruption.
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
    if !interrupter.should_stop() {
        interrupter.stop(first(interruptions).map(|(_, message)| message).as_deref());
    }
    Ok(false)
}

/// Makes the `LearningResult` carry `message`, as a failure of the worker `rank`.
pub(super) fn fail(interrupter: &Interrupter, rank: usize, message: String) {
    interrupter.fail(TrainingError::Workers(vec![WorkerFailure {
        device_id: rank,
        message,
    }]));
}

/// The user's early stopping strategy.
pub(super) struct EarlyStopping<'a> {
    strategy: Option<&'a mut dyn EarlyStoppingStrategy>,
    /// The last epoch that it has seen, and what it said.
    last_verdict: (usize, bool),
    /// Whether the ranks have agreed to stop early.
    pub(super) has_stopped: bool,
}

impl<'a> EarlyStopping<'a> {
    pub(super) fn new(strategy: Option<&'a mut dyn EarlyStoppingStrategy>) -> Self {
        Self {
            strategy,
            last_verdict: (0, false),
            has_stopped: false,
        }
    }

    /// The strategy is shown each epoch once, and also those before a resume or a join.
    pub(super) fn verdict(&mut self, epoch: usize, store: &EventStoreClient) -> bool {
        if let Some(strategy) = &mut self.strategy {
            for epoch in self.last_verdict.0 + 1..=epoch {
                self.last_verdict = (epoch, strategy.should_stop(epoch, store));
            }
        }
        self.last_verdict.1
    }
}
