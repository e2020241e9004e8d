//! The one small message that ranks exchange before a step, and what follows from it.

use bytemuck::{Pod, Zeroable};

use super::BatchWeights;
use crate::params::{Inventory, compare_layouts};
use crate::{Error, HostGroup, ProcessGroup, Result};

/// What one rank says. It travels as it lies in memory, so its booleans are bytes.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Opening {
    pub(super) layout: u64,
    /// A hash of the sampler that made the batch, or 0.
    pub(super) sampler: u64,
    pub(super) total_weight: f64,
    pub(super) last_weight: f64,
    pub(super) got_signal: u8,
    pub(super) sees_joiner: u8,
    pub(super) changed_a_buffer: u8,
    pub(super) wants_timeline: u8,
    pub(super) on_gpu: u8,
    pub(super) accumulates: u8,
    pub(super) padding: [u8; 2],
}

impl Opening {
    /// Adds the step's last batch, which follows others of `earlier_weight` in all.
    pub(crate) fn with_batch(self, sampler: Option<u64>, earlier_weight: f64, weight: f64) -> Self {
        Self {
            sampler: sampler.unwrap_or(0),
            total_weight: earlier_weight + weight,
            last_weight: weight,
            ..self
        }
    }
}

/// Every rank's opening, by rank.
pub(crate) struct Openings(pub(crate) Vec<Opening>);

impl Openings {
    pub(super) fn gather(peers: &HostGroup, own: Opening) -> Result<Self> {
        let all = peers.all_gather(bytemuck::bytes_of(&own))?;
        Ok(Self(bytemuck::pod_collect_to_vec(&all)))
    }

    pub(super) fn any(&self, flag: fn(&Opening) -> u8) -> bool {
        self.first(flag).is_some()
    }

    pub(super) fn all(&self, flag: fn(&Opening) -> u8) -> bool {
        self.0.iter().all(|rank| flag(rank) == 1)
    }

    fn first(&self, flag: fn(&Opening) -> u8) -> Option<usize> {
        self.0.iter().position(|rank| flag(rank) == 1)
    }

    pub(super) fn timeline_writer(&self) -> Option<usize> {
        self.first(|rank| rank.wants_timeline)
    }

    pub(super) fn weights(&self, scale: f64) -> BatchWeights {
        BatchWeights {
            totals: self.0.iter().map(|rank| rank.total_weight).collect(),
            lasts: self.0.iter().map(|rank| rank.last_weight).collect(),
            scale,
        }
    }

    /// Every rank makes this call, and all get the same error.
    pub(super) fn ensure_step_can_begin(
        &self,
        group: &ProcessGroup,
        inventory: &Inventory,
    ) -> Result<()> {
        if let Some(rank) = self.first(|rank| rank.got_signal) {
            return Err(Error::Stopped { rank });
        }
        if self.any(|rank| rank.sees_joiner) {
            return Err(Error::Joining);
        }
        if self.0.iter().any(|rank| rank.layout != inventory.layout) {
            compare_layouts(group, inventory)?;
        }
        self.ensure_one_sampler()
    }

    /// Samplers that differ would repeat some items and drop others.
    fn ensure_one_sampler(&self) -> Result<()> {
        let all = &self.0;
        let mut sampled = (0..all.len()).filter(|&rank| all[rank].sampler != 0);
        let first = sampled.next().unwrap_or(0);
        match sampled.find(|&rank| all[rank].sampler != all[first].sampler) {
            None => Ok(()),
            Some(other) => Err(Error::Mismatch(format!(
                "the samplers of rank {first} and rank {other} differ: give all ranks the same \
                 length, batch size and seed; the sampler shards by itself"
            ))),
        }
    }
}
