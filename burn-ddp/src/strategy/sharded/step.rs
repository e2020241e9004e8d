//! An optimizer step of a sharded model.
//!
//! Each micro-batch is a pass, which sends the sharded gradients to their owners. To the stepper
//! they are all earlier micro-batches, and an empty last one then sums the small gradients.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::GradientsParams;
use burn::prelude::*;
use bytemuck::{Pod, Zeroable};

use super::catcher::{Purpose, edited};
use super::transfers::Sums;
use super::{Shards, audit, pass};
use crate::comm::gather_plain;
use crate::params::{Model, Skeleton};
use crate::step::{ActiveMicroBatch, Findings, MicroBatchKind, ShardedGradients, Stepper, View};
use crate::tensor::scaled;
use crate::{Batch, Error, ReduceOp, Result};

pub(crate) struct StepSettings {
    pub(crate) rate: ModuleLearningRate,
    /// What the weighted mean of the gradients is multiplied by.
    pub(crate) scale: f64,
    /// Whether the closure gets at the gradients, and so might edit them.
    pub(crate) shows_gradients: bool,
}

/// What a rank says before the first pass, or all of them together.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Plan {
    micro_batches: u64,
    total_weight: f64,
    largest_weight: f64,
    got_signal: u32,
    sees_joiner: u32,
}

/// Takes a step, and updates this rank's share. Returns the gradients of what every rank holds,
/// which the caller applies next. Every rank makes this call.
pub(crate) fn step<M: Module, T>(
    (stepper, shards): (&mut Stepper, &mut Shards),
    model: &mut Model<Skeleton<M>>,
    (batches, settings): (Vec<Batch<T>>, StepSettings),
    body: impl FnMut(&M, T) -> GradientsParams,
) -> Result<(GradientsParams, Findings)> {
    stepper.ensure_started()?;
    let result = gradients((stepper, shards), model, (batches, &settings), body);
    let result = stepper.group.report(result);
    let (mut whole, mut sharded, findings) = result.inspect_err(|_| stepper.roll_back(model))?;
    if let Err(error) = stepper.end_step(model, &mut whole, Some(&mut sharded)) {
        shards.undecided = sharded.are_final.then_some((sharded, settings.rate));
        return Err(error);
    }
    shards.update(sharded, &settings.rate);
    Ok((whole, findings))
}

fn gradients<M: Module, T>(
    (stepper, shards): (&mut Stepper, &mut Shards),
    model: &mut Model<Skeleton<M>>,
    (mut batches, settings): (Vec<Batch<T>>, &StepSettings),
    mut body: impl FnMut(&M, T) -> GradientsParams,
) -> Result<(GradientsParams, ShardedGradients, Findings)> {
    let (group, marks) = (stepper.group.clone(), settings.shows_gradients);
    let plan = Plan::agree(stepper, &batches)?;
    super::check_types(shards)?;
    shards.connect()?;
    let last: Batch<()> = batches.last().map_or_else(Batch::empty, Batch::emptied);
    batches.resize_with(plan.micro_batches as usize, Batch::empty);

    let (mut sums, mut used) = (Sums::new(), vec![0_u8; shards.params.len()]);
    for batch in batches {
        // Relative to the largest, so that equal batches are sent with no arithmetic.
        let factor = batch.weight() / plan.largest_weight.max(f64::MIN_POSITIVE);
        let (purpose, module) = (
            Purpose::Train { factor, marks },
            model.module.module.clone(),
        );
        let in_a_pass = |_: &Skeleton<M>, item: Option<T>| {
            let Some(active) = ActiveMicroBatch::find(&group) else {
                return GradientsParams::new();
            };
            let outcome = pass::run(shards, &module, (purpose, &mut sums), |pass, module| {
                let run = |item| active.taps().run(module, |module| body(module, item));
                let mut returned = item.map_or_else(GradientsParams::new, run);
                pass.take_returned(&mut returned);
                returned
            });
            let outcome = group.report(outcome).map_err(|error| active.fail(error));
            let (returned, has_sent) = outcome.unwrap_or_default();
            (used.iter_mut().zip(has_sent)).for_each(|(used, sent)| *used |= u8::from(sent));
            returned
        };
        let kind = (
            MicroBatchKind::Earlier,
            if marks { View::Sharded } else { View::Loop },
        );
        let (_, findings) = stepper.micro_batch(kind, model, batch.never_empty(), in_a_pass)?;
        if findings.replaced {
            return Err(edited(&group, "a small parameter"));
        }
    }
    let peers = group.host().labelled("sharded parameters used");
    (stepper.meter).waiting(|| peers.all_reduce(&mut used, ReduceOp::Max))?;
    let (scale, openings) = (settings.scale, None);
    let kind = (MicroBatchKind::Last { scale, openings }, View::Loop);
    let (whole, findings) =
        stepper.micro_batch(kind, model, last, |_, ()| GradientsParams::new())?;
    if stepper.is_check_due() {
        audit::check_copies(stepper, shards)?;
    }

    let mut sharded = ShardedGradients::default();
    // What no rank used gets no gradient, so that weight decay leaves it alone.
    for (index, sum) in sums.into_iter().filter(|(index, _)| used[*index] == 1) {
        let mean = scaled(sum, scale * plan.largest_weight / plan.total_weight);
        match shards.ownership.owners(index)[0] == group.rank() {
            true => sharded.own.insert(index, mean),
            false => sharded.copies.insert(index, mean),
        };
    }
    Ok((whole, sharded, findings))
}

impl Plan {
    /// The step's opening would find a signal or a joiner too, but only after all the work.
    fn agree<T>(stepper: &Stepper, batches: &[Batch<T>]) -> Result<Self> {
        let (peers, weights) = (stepper.group.host(), batches.iter().map(Batch::weight));
        let own = Self {
            micro_batches: batches.len() as u64,
            total_weight: weights.clone().sum(),
            largest_weight: weights.fold(0.0, f64::max),
            got_signal: stepper.got_signal().into(),
            sees_joiner: peers.has_waiting_joiners().into(),
        };
        let peers = peers.labelled(format!("batches of step {}", stepper.progress.steps));
        let (all, _) = (stepper.meter).waiting(|| gather_plain::<_, u8>(&peers, own, &[]))?;
        if let Some(rank) = all.iter().position(|it| it.got_signal == 1) {
            stepper.answer_signals();
            return Err(Error::Stopped { rank });
        }
        if all.iter().any(|it| it.sees_joiner == 1) {
            return Err(Error::Joining);
        }
        Ok(all.iter().fold(Self::zeroed(), |sum, rank| Self {
            micro_batches: sum.micro_batches.max(rank.micro_batches),
            total_weight: sum.total_weight + rank.total_weight,
            largest_weight: sum.largest_weight.max(rank.largest_weight),
            ..sum
        }))
    }
}
