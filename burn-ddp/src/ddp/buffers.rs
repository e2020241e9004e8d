//! Keeps buffers, such as batch norm's statistics, equal on all ranks.

use burn::prelude::*;

use super::Ddp;
use crate::Result;
use crate::replica::{self, Changes, Inventory, Received, Versions};

/// The buffers that the last step changed on any rank.
pub(super) struct LastChanges {
    /// All ranks know the same only within one generation, and of one layout.
    valid_for: (u64, u64),
    changes: Changes,
}

/// Buffers that are on their way, and that count once the step has checked its calls.
pub(super) struct EnqueuedBuffers(Changes, Received);

impl Ddp {
    /// The buffers that changed here since the last sync. None, unless they are `wanted`.
    pub(super) fn changed_buffers(&self, inventory: &Inventory, wanted: bool) -> Result<Changes> {
        Ok(match wanted && self.config.sync_buffers {
            true => Versions::of(inventory)?.since(&self.synced),
            false => Changes::none(inventory.entries.len()),
        })
    }

    pub(super) fn remember_changes(&mut self, inventory: &Inventory, changes: Changes) {
        self.last_changes = Some(LastChanges {
            valid_for: (self.group.host().generation(), inventory.layout),
            changes,
        });
    }

    /// Sends what the last step changed, before the ranks know what this one did. The message that
    /// ends the step then vouches for these calls too, so that a GPU need not be waited for.
    pub(super) fn enqueue_usual_buffers(
        &mut self,
        source: usize,
        inventory: &Inventory,
    ) -> Result<Option<EnqueuedBuffers>> {
        let now = (self.group.host().generation(), inventory.layout);
        let is_worthwhile = self.group.transport().device_queue().is_some();
        let last = (self.last_changes.take()).filter(|it| is_worthwhile && it.valid_for == now);
        last.map(|last| self.enqueue_buffers(source, inventory, last.changes))
            .transpose()
    }

    pub(super) fn enqueue_buffers(
        &self,
        source: usize,
        inventory: &Inventory,
        buffers: Changes,
    ) -> Result<EnqueuedBuffers> {
        let selected = |index| buffers.contains(index);
        let received = replica::enqueue_broadcast(&self.group, inventory, source, selected)?;
        Ok(EnqueuedBuffers(buffers, received))
    }

    /// Gives `model` the buffers of `source`. `changes` must be the same on all ranks.
    pub(super) fn sync_buffers<M: Module>(
        &mut self,
        source: usize,
        model: &mut M,
        inventory: &Inventory,
        changes: &Changes,
        enqueued: Option<EnqueuedBuffers>,
    ) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let changed = (0..inventory.entries.len()).filter(|&index| changes.contains(index));
        self.volatile.extend(changed.clone());
        match enqueued.filter(|it| changed.clone().all(|index| it.0.contains(index))) {
            Some(EnqueuedBuffers(_, received)) => {
                self.rewrote_model |= self.group.rank() != source;
                received.write(model, inventory);
            }
            None => self.copy_from(source, model, inventory, |index| changes.contains(index))?,
        }
        self.mark_synced(model)
    }
}
