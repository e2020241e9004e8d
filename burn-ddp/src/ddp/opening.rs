//! The one small message that ranks exchange before a step, and what follows from it.

use burn::prelude::*;
use bytemuck::{Pod, Zeroable};

use super::Ddp;
use crate::reducer::Shares;
use crate::replica::{self, Changes, Inventory, Versions};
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
    padding: [u8; 4],
}

/// What the ranks have agreed on for a step.
pub(super) struct Opened {
    /// That of the model as the step finds it.
    pub(super) inventory: Inventory,
    pub(super) shares: Shares,
    pub(super) timeline_writer: Option<usize>,
}

impl Ddp {
    /// Agrees on the weights of a step, and brings the replicas in line for it.
    pub(super) fn open_step<M: Module>(
        &mut self,
        model: &mut M,
        mut inventory: Inventory,
        weight: f64,
        sampler: u64,
        scale: f64,
    ) -> Result<Opened> {
        let mut changes = self.changed_buffers(&inventory, true)?;
        let own = Opening {
            layout: inventory.layout,
            sampler,
            total_weight: lock(&self.reducer).accumulated.weight + weight,
            last_weight: weight,
            got_signal: self.got_signal().into(),
            sees_joiner: self.group.host().has_waiting_joiners().into(),
            changed_a_buffer: (!changes.is_empty()).into(),
            wants_timeline: self.group.timeline().is_wanted().into(),
            padding: [0; 4],
        };
        // The seed tells two wrapped models apart.
        let peers = self.group.host().labelled(format!(
            "start of step {} of model {:04x}",
            self.steps, self.seed as u16
        ));
        let all = peers.all_gather(bytemuck::bytes_of(&own))?;
        let all: Vec<Opening> = all
            .chunks(size_of::<Opening>())
            .map(bytemuck::pod_read_unaligned)
            .collect();

        if let Some(rank) = all.iter().position(|rank| rank.got_signal == 1) {
            return Err(Error::Stopped { rank });
        }
        if all.iter().any(|rank| rank.sees_joiner == 1) {
            return Err(Error::Joining);
        }
        if all.iter().any(|rank| rank.layout != own.layout) {
            replica::compare(&self.group, &inventory)?;
        }
        ensure_one_sampler(&all)?;
        let shares = Shares {
            totals: all.iter().map(|rank| rank.total_weight).collect(),
            lasts: all.iter().map(|rank| rank.last_weight).collect(),
            scale,
        };
        if all.iter().any(|rank| rank.changed_a_buffer == 1) {
            let all = peers.all_gather(changes.as_bytes())?;
            all.chunks(changes.as_bytes().len())
                .for_each(|other| changes.merge(other));
            self.sync_buffers(shares.source(), model, &inventory, &changes)?;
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

    /// The buffers that changed here since the last sync. None, unless they are `wanted`.
    pub(super) fn changed_buffers(&self, inventory: &Inventory, wanted: bool) -> Result<Changes> {
        Ok(match wanted && self.config.sync_buffers {
            true => Versions::of(inventory)?.since(&self.synced),
            false => Changes::none(inventory.entries.len()),
        })
    }

    /// `changes` must be the same on all ranks.
    pub(super) fn sync_buffers<M: Module>(
        &mut self,
        source: usize,
        model: &mut M,
        inventory: &Inventory,
        changes: &Changes,
    ) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        self.volatile
            .extend((0..inventory.entries.len()).filter(|&index| changes.contains(index)));
        self.copy_from(source, model, inventory, |index| changes.contains(index))?;
        self.mark_synced(model)
    }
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
