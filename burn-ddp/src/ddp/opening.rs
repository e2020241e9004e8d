//! The one small message that ranks exchange before a step, and what follows from it.

use burn::prelude::*;
use bytemuck::{Pod, Zeroable};

use super::Ddp;
use crate::group::launches_kernels;
use crate::reducer::Shares;
use crate::replica::{self, Changes, Inventory};
use crate::support::lock;
use crate::{Error, Result};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Opening {
    layout: u64,
    /// A hash of the sampler that dealt the batch, or 0.
    sampler: u64,
    total_weight: f64,
    last_weight: f64,
    got_signal: u8,
    sees_joiner: u8,
    changed_a_buffer: u8,
    wants_timeline: u8,
    on_gpu: u8,
    accumulates: u8,
    padding: [u8; 2],
}

/// Every rank's opening.
pub(crate) struct Openings(Vec<Opening>);

#[cfg(feature = "train")]
impl Openings {
    /// Sets the weight of each rank's one micro-batch.
    pub(crate) fn weighed(mut self, weight: impl Fn(usize) -> f64) -> Self {
        for (rank, opening) in self.0.iter_mut().enumerate() {
            (opening.total_weight, opening.last_weight) = (weight(rank), weight(rank));
        }
        self
    }
}

/// What the ranks have agreed on for a step.
pub(super) struct Opened {
    /// That of the model as the step finds it.
    pub(super) inventory: Inventory,
    pub(super) shares: Shares,
    pub(super) timeline_writer: Option<usize>,
}

impl Ddp {
    fn opening(&self, inventory: &Inventory, changes: &Changes) -> Opening {
        Opening {
            layout: inventory.layout,
            got_signal: self.got_signal().into(),
            sees_joiner: self.group.host().has_waiting_joiners().into(),
            changed_a_buffer: (!changes.is_empty()).into(),
            wants_timeline: self.group.timeline().is_wanted().into(),
            on_gpu: launches_kernels(&self.device).into(),
            accumulates: self.undo.is_some().into(),
            ..Opening::zeroed()
        }
    }

    /// Gathers every rank's `numbers`, by rank. The openings of the next step travel with them,
    /// which saves that step a round trip if `model` and the group stay as they are.
    #[cfg(feature = "train")]
    pub(crate) fn open_ahead<M: Module>(
        &self,
        label: String,
        model: &M,
        numbers: &[f64],
    ) -> Result<(Vec<Vec<f64>>, Option<Openings>)> {
        if self.is_alone() {
            return Ok((vec![numbers.to_vec()], None));
        }
        let inventory = Inventory::of(model)?;
        let own = self.opening(&inventory, &self.changed_buffers(&inventory, true)?);
        let message = [bytemuck::bytes_of(&own), bytemuck::cast_slice(numbers)].concat();
        let all = self.group.host().labelled(label).all_gather(&message)?;
        let (numbers, openings) = (all.chunks(message.len()))
            .map(|message| {
                let (opening, numbers) = message.split_at(size_of::<Opening>());
                let opening: Opening = bytemuck::pod_read_unaligned(opening);
                (read_all(numbers), opening)
            })
            .unzip();
        Ok((numbers, Some(Openings(openings))))
    }

    /// Agrees on the weights of a step, unless the openings were `heard` ahead, and brings the
    /// replicas in line for it.
    pub(super) fn open_step<M: Module>(
        &mut self,
        model: &mut M,
        mut inventory: Inventory,
        (weight, sampler): (f64, u64),
        scale: f64,
        heard: Option<Openings>,
    ) -> Result<Opened> {
        let mut changes = self.changed_buffers(&inventory, true)?;
        // The seed tells two wrapped models apart.
        let peers = self.group.host().labelled(format!(
            "start of step {} of model {:04x}",
            self.steps, self.seed as u16
        ));
        let all: Vec<Opening> = match heard {
            Some(Openings(all)) => all,
            None => {
                let own = Opening {
                    sampler,
                    total_weight: lock(&self.reducer).accumulated.weight + weight,
                    last_weight: weight,
                    ..self.opening(&inventory, &changes)
                };
                read_all(&peers.all_gather(bytemuck::bytes_of(&own))?)
            }
        };

        if let Some(rank) = all.iter().position(|rank| rank.got_signal == 1) {
            return Err(Error::Stopped { rank });
        }
        if all.iter().any(|rank| rank.sees_joiner == 1) {
            return Err(Error::Joining);
        }
        if all.iter().any(|rank| rank.layout != inventory.layout) {
            replica::compare(&self.group, &inventory)?;
        }
        ensure_one_sampler(&all)?;
        let shares = Shares {
            totals: all.iter().map(|rank| rank.total_weight).collect(),
            lasts: all.iter().map(|rank| rank.last_weight).collect(),
            scale,
            on_gpu: all.iter().any(|rank| rank.on_gpu == 1),
        };
        if all.iter().any(|rank| rank.changed_a_buffer == 1) {
            // After earlier micro-batches, there is a state to go back to if the step fails.
            let accumulates = all.iter().all(|rank| rank.accumulates == 1);
            let all = peers.all_gather(changes.as_bytes())?;
            all.chunks(changes.as_bytes().len())
                .for_each(|other| changes.merge(other));
            let enqueued = (accumulates && !self.is_check_due())
                .then(|| self.enqueue_buffers(shares.source(), &inventory, changes.clone()));
            self.sync_buffers(
                shares.source(),
                model,
                &inventory,
                &changes,
                enqueued.transpose()?,
            )?;
            inventory = Inventory::of(model)?;
        }
        if self.is_check_due() {
            inventory = self.check_values(model, inventory)?;
        }
        Ok(Opened {
            inventory,
            shares,
            timeline_writer: all.iter().position(|rank| rank.wants_timeline == 1),
        })
    }

    fn is_check_due(&self) -> bool {
        let every = self.config.check_every;
        every > 0
            && self.steps.is_multiple_of(every)
            && (self.steps > 0 || !self.config.broadcast_at_start)
    }
}

fn read_all<T: Pod>(bytes: &[u8]) -> Vec<T> {
    let values = bytes.chunks(size_of::<T>());
    values.map(bytemuck::pod_read_unaligned).collect()
}

/// Samplers that differ would repeat some items and drop others.
fn ensure_one_sampler(all: &[Opening]) -> Result<()> {
    let mut dealt = (0..all.len()).filter(|&rank| all[rank].sampler != 0);
    let first = dealt.next().unwrap_or(0);
    match dealt.find(|&rank| all[rank].sampler != all[first].sampler) {
        None => Ok(()),
        Some(other) => Err(Error::Mismatch(format!(
            "the samplers of rank {first} and rank {other} differ: give all ranks the same length, \
             batch size and seed; the sampler shards by itself"
        ))),
    }
}
