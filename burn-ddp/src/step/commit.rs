//! The moment at which a step counts.

use burn::optim::GradientsParams;
use burn::prelude::*;

use super::{LossScale, Phase, ShardedGradients, Stepper, inspection};
use crate::params::Model;
use crate::{Error, Result, StepStatistics};

/// Every rank makes this call. After an error, a roll-back undoes the whole step.
pub(super) fn commit<M: Module>(
    stepper: &mut Stepper,
    model: &mut Model<M>,
    gradients: &mut GradientsParams,
    mut sharded: Option<&mut ShardedGradients>,
) -> Result<()> {
    let (step, scale) = (stepper.progress.steps, stepper.loss_scale());
    let verdict = inspection::inspect(stepper, gradients, sharded.as_deref_mut())?;
    let next = |it: LossScale| (it.next(verdict.has_overflowed)).ok_or(Error::Overflow { step });
    let next_scale = scale.map(next).transpose()?;
    let (exchanged, weight) = match &mut stepper.phase {
        Phase::InStep(step) => (step.exchanged.take(), step.weight),
        _ => (None, 0.0),
    };
    let writer = exchanged.as_ref().and_then(|it| it.timeline_writer);
    let statistics = stepper.meter.end_step(&stepper.group, step, writer)?;
    if let Some(sharded) = sharded {
        sharded.are_final = true;
        // If any rank gets past this, all have what they need to take the step too.
        let peers = stepper.group.host();
        if peers.min_ranks().is_some() {
            peers.labelled(format!("commit of step {step}")).barrier()?;
        }
    }

    stepper.statistics = Some(StepStatistics {
        grad_norm: verdict.norm,
        loss_scale: scale.map(|it| it.value),
        skipped: verdict.has_overflowed,
        ..statistics
    });
    // An overflow may have reached batch norm's statistics and a hook's remainders too.
    if verdict.has_overflowed {
        stepper.restore_buffers(model);
    } else if let Some(exchanged) = exchanged {
        stepper.progress.planner = exchanged.planner;
        stepper.progress.hook_state = exchanged.hook_state;
    }
    stepper.pace.end_step();
    (stepper.phase, stepper.last_weight) = (Phase::BetweenSteps, weight);
    (stepper.progress.steps, stepper.progress.loss_scale) = (step + 1, next_scale);
    stepper.reseed_between_steps();
    Ok(())
}
