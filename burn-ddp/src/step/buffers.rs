//! Keeps buffers, such as batch norm's statistics, equal on all ranks.

use std::collections::BTreeSet;

use crate::params::{self, AnyModel, Changes, Inventory, Values, Versions};
use crate::{ProcessGroup, Result};

pub(crate) struct BufferSync {
    group: ProcessGroup,
    is_enabled: bool,
    /// The buffers as they were when last synced.
    synced: Versions,
    /// The buffers that have ever changed. The others are frozen weights, which are never sent.
    ever_changed: BTreeSet<usize>,
    /// What the last step changed on any rank, with the generation and the layout that it had.
    /// Only while those stay do all ranks remember the same.
    last_changes: Option<((u64, u64), Changes)>,
}

/// Buffers that are on their way, and that count once the step has checked its calls.
pub(super) struct EnqueuedBuffers(Changes, Values);

impl BufferSync {
    pub(super) fn new(group: &ProcessGroup, is_enabled: bool) -> Self {
        Self {
            group: group.clone(),
            is_enabled,
            synced: Versions::default(),
            ever_changed: BTreeSet::new(),
            last_changes: None,
        }
    }

    /// Notes that the buffers of `model` are now equal on all ranks.
    pub(crate) fn mark_synced(&mut self, model: &dyn AnyModel) -> Result<()> {
        self.synced = Versions::of(&model.inventory()?)?;
        Ok(())
    }

    /// Has the next step send all that ever changed, since a failure may have cut a sync short.
    pub(crate) fn mark_unsynced(&mut self) {
        self.synced.forget(&self.ever_changed);
    }

    /// Has the next step send the buffers that differ between ranks. Every rank makes this call.
    pub(crate) fn find_unsynced(&mut self, inventory: &Inventory) -> Result<()> {
        if self.is_enabled {
            let unequal = params::differences(&self.group, inventory, |entry| !entry.trainable)?;
            self.ever_changed.extend(unequal.into_keys());
            self.mark_unsynced();
        }
        Ok(())
    }

    /// The buffers that changed on this rank since the last sync.
    pub(crate) fn changes(&self, inventory: &Inventory) -> Result<Changes> {
        Ok(match self.is_enabled {
            true => Versions::of(inventory)?.since(&self.synced),
            false => Changes::none(inventory.entries.len()),
        })
    }

    /// Keeps a step's `changes` for [`enqueue_last_changes`](Self::enqueue_last_changes).
    pub(super) fn remember(&mut self, inventory: &Inventory, changes: Changes) {
        let now = (self.group.host().generation(), inventory.layout);
        self.last_changes = Some((now, changes));
    }

    /// Sends what the last step changed, before the ranks know what this one did. The message that
    /// ends the step then checks these calls too, so that the host need not wait for a GPU.
    pub(super) fn enqueue_last_changes(
        &mut self,
        source: usize,
        inventory: &Inventory,
    ) -> Result<Option<EnqueuedBuffers>> {
        let now = (self.group.host().generation(), inventory.layout);
        let is_worthwhile = self.group.queue().is_on_device();
        let last = (self.last_changes.take()).filter(|(then, _)| is_worthwhile && *then == now);
        let enqueued = last.map(|(_, changes)| self.enqueue(source, inventory, changes));
        enqueued.transpose()
    }

    pub(super) fn enqueue(
        &self,
        source: usize,
        inventory: &Inventory,
        buffers: Changes,
    ) -> Result<EnqueuedBuffers> {
        let selected = |index| buffers.contains(index);
        let values = params::enqueue_broadcast(&self.group, inventory, source, selected)?;
        Ok(EnqueuedBuffers(buffers, values))
    }

    /// Gives `model` the buffers of `source`. `changes` must be the same on all ranks.
    pub(super) fn sync(
        &mut self,
        source: usize,
        model: &mut dyn AnyModel,
        inventory: &Inventory,
        changes: &Changes,
        enqueued: Option<EnqueuedBuffers>,
    ) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let is_changed = |index| changes.contains(index);
        let changed = (0..inventory.entries.len()).filter(|&index| is_changed(index));
        self.ever_changed.extend(changed.clone());
        match enqueued.filter(|it| changed.clone().all(|index| it.0.contains(index))) {
            Some(EnqueuedBuffers(_, values)) => model.write(inventory, values),
            None => params::broadcast(&self.group, model, inventory, source, is_changed)?,
        }
        self.mark_synced(model)
    }
}
