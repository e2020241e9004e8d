//! The start of a step: the ranks exchange one small message, and bring their models in line.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::exchange::Reducer;
use super::{BatchWeights, Step, Stepper};
use crate::comm::gather_plain;
use crate::params::{AnyModel, Changes, Inventory, take_buffer_shapes};
use crate::tensor::{Sketch, launches_kernels};
use crate::{Batch, Error, Result};

/// What one rank says. It travels as it lies in memory, so its booleans are bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Opening {
    layout: u64,
    /// A hash of the sampler that made the batch, or 0.
    sampler: u64,
    pub(crate) total_weight: f64,
    pub(crate) last_weight: f64,
    got_signal: u8,
    sees_joiner: u8,
    changed_a_buffer: u8,
    wants_timeline: u8,
    on_gpu: u8,
    accumulates: u8,
    wants_report: u8,
    is_empty: u8,
}

impl Opening {
    /// All but what depends on the batch. `changes` are those of this rank's buffers.
    pub(crate) fn of(stepper: &Stepper, inventory: &Inventory, changes: &Changes) -> Self {
        Self {
            layout: inventory.layout,
            got_signal: stepper.got_signal().into(),
            sees_joiner: stepper.group.host().has_waiting_joiners().into(),
            changed_a_buffer: (!changes.is_empty()).into(),
            wants_timeline: stepper.meter.wants_timeline().into(),
            wants_report: stepper.pace.is_time().into(),
            on_gpu: launches_kernels(&stepper.device).into(),
            accumulates: stepper.phase.step().is_some().into(),
            ..Self::zeroed()
        }
    }
}

/// Opens the step whose last micro-batch is `batch`. `scale` and `openings` are its
/// [`MicroBatchKind`](super::MicroBatchKind)'s. Every rank makes this call.
pub(super) fn open<T>(
    stepper: &mut Stepper,
    model: &mut dyn AnyModel,
    mut inventory: Inventory,
    batch: &Batch<T>,
    (scale, openings): (f64, Option<Vec<Opening>>),
) -> Result<Reducer> {
    let (group, number) = (stepper.group.clone(), stepper.progress.steps);
    let mut changes = stepper.buffers.changes(&inventory)?;
    // The seed tells two wrapped models apart.
    let name = stepper.progress.seed as u16;
    let peers = (group.host()).labelled(format!("start of step {number} of model {name:04x}"));
    let own = || Opening {
        sampler: batch.sampler_hash(group.world_size()).unwrap_or(0),
        total_weight: stepper.phase.step().map_or(0.0, |it| it.accumulated.weight) + batch.weight(),
        last_weight: batch.weight(),
        is_empty: batch.is_empty().into(),
        ..Opening::of(stepper, &inventory, &changes)
    };
    let all = match openings {
        Some(all) => all,
        None => gather_plain::<_, u8>(&peers, own(), &[])?.0,
    };
    let first_with = |flag: fn(&Opening) -> u8| all.iter().position(|rank| flag(rank) == 1);
    stepper.pace.agree(all[0].wants_report == 1);

    if let Some(rank) = first_with(|rank| rank.got_signal) {
        stepper.answer_signals();
        return Err(Error::Stopped { rank });
    }
    if first_with(|rank| rank.sees_joiner).is_some() {
        return Err(Error::Joining);
    }
    if let Err(error) = ensure_one_sampler(&all) {
        let own = all[group.rank()].sampler;
        (stepper.joiners).turn_away_if_differing(&group, "its sampler", own)?;
        return Err(error);
    }
    let weights = BatchWeights {
        totals: all.iter().map(|rank| rank.total_weight).collect(),
        last_weights: all.iter().map(|rank| rank.last_weight).collect(),
        scale,
    };
    if all.iter().any(|rank| rank.layout != inventory.layout) {
        take_buffer_shapes(&group, model, &inventory, weights.source(), &changes)?;
        inventory = model.inventory()?;
        stepper.compare_layouts(&inventory)?;
    }
    let is_check_due = stepper.is_check_due();
    if first_with(|rank| rank.changed_a_buffer).is_some() {
        changes.merge(&gather_plain(&peers, (), changes.as_bytes())?.1);
        // An enqueued call may give garbage until the step has checked it. That is safe if nothing
        // compares the values, and an earlier micro-batch has left a model to go back to.
        let may_enqueue = !is_check_due && all.iter().all(|rank| rank.accumulates == 1);
        let (buffers, source) = (&mut stepper.buffers, weights.source());
        let enqueued = may_enqueue.then(|| buffers.enqueue(source, &inventory, changes.clone()));
        buffers.sync(source, model, &inventory, &changes, enqueued.transpose()?)?;
        inventory = model.inventory()?;
    }
    if is_check_due {
        stepper.strategy.check(stepper, model, inventory)?;
        inventory = model.inventory()?;
    }
    let inventory = Arc::new(inventory);
    let (planner, hook_state) = match stepper.phase.step().and_then(|it| it.exchanged.as_ref()) {
        Some(earlier) => (&earlier.planner, &earlier.hook_state),
        None => (&stepper.progress.planner, &stepper.progress.hook_state),
    };
    Ok(Reducer {
        planner: planner.clone(),
        hook_state: hook_state.clone(),
        accumulated: stepper.phase.enter(&inventory),
        sketch: Sketch::default(),
        ran: Vec::new(),
        step: Step {
            number,
            group,
            inventory,
            weights,
            is_empty: all.iter().all(|rank| rank.is_empty == 1),
            on_gpu: first_with(|rank| rank.on_gpu).is_some(),
            timeline_writer: first_with(|rank| rank.wants_timeline),
            strategy: stepper.strategy.clone(),
            meter: stepper.meter.clone(),
        },
    })
}

/// Samplers that differ would repeat some items and drop others.
fn ensure_one_sampler(all: &[Opening]) -> Result<()> {
    let mut sampled = (0..all.len()).filter(|&rank| all[rank].sampler != 0);
    let first = sampled.next().unwrap_or(0);
    match sampled.find(|&rank| all[rank].sampler != all[first].sampler) {
        None => Ok(()),
        Some(other) => Err(Error::Mismatch(format!(
            "the samplers of rank {first} and rank {other} differ: give all ranks the same length, \
             batch size and seed; the sampler shards by itself"
        ))),
    }
}
