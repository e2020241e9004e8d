//! The micro-batch whose closure is running, as layers and collectives inside it can reach it.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::{Arc, Mutex, Weak};

use burn::module::ParamId;
use burn::prelude::*;

use super::loss_scale::Scaling;
use super::micro_batch::{MicroBatch, State};
use super::{Stepper, View};
use crate::comm::PerGroup;
use crate::params::Inventory;
use crate::support::lock;
use crate::tape::{Listener, Taps};
use crate::{Error, ProcessGroup, Result};

/// For forward on any thread.
static ON_GROUP: PerGroup<Mutex<Weak<ActiveMicroBatch>>> = PerGroup::new();

thread_local! {
    /// Lets a collective on one group, such as a sub-group, find the micro-batch of another.
    static ON_THIS_THREAD: RefCell<Weak<ActiveMicroBatch>> = const { RefCell::new(Weak::new()) };
}

/// Only `taps` is locked while backward calls a hook, so a hook may use the rest.
pub(crate) struct ActiveMicroBatch {
    /// The weight of this rank's batch.
    pub(super) weight: f64,
    pub(super) taps: Arc<Taps<MicroBatch>>,
    group: ProcessGroup,
    /// Whether the step's closing follows, which checks the calls on `group`.
    is_last: bool,
    groups_to_check: Mutex<Vec<ProcessGroup>>,
    synced_buffers: Mutex<HashSet<ParamId>>,
}

impl ActiveMicroBatch {
    /// The micro-batch stays active until the result is dropped.
    pub(super) fn begin(
        stepper: &Stepper,
        inventory: &Arc<Inventory>,
        weight: f64,
        (state, view): (State, View),
    ) -> Arc<Self> {
        let (group, ladder) = (&stepper.group, &stepper.ladder);
        let is_last = matches!(state, State::Computing(_));
        let device = inventory.device.clone().unwrap_or_else(|| group.device());
        let leaves = inventory.leaves();
        let leaves = leaves.map(|(index, it)| (index, it.autodiff_id, it.tensor.dispatch()));
        let scaling = stepper.loss_scale().map(Scaling::new);
        let micro_batch = MicroBatch::new(group, inventory, weight, (state, view), scaling);
        let compute = (device, stepper.config.precision.dtype());
        let active = Arc::new(Self {
            weight,
            taps: Taps::new(
                compute,
                inventory.entries.len(),
                leaves,
                ladder,
                micro_batch,
            ),
            group: group.clone(),
            is_last,
            groups_to_check: Mutex::default(),
            synced_buffers: Mutex::default(),
        });
        *lock(&ON_GROUP.get_or(group, Mutex::default)) = Arc::downgrade(&active);
        ON_THIS_THREAD.set(Arc::downgrade(&active));
        active
    }

    /// The micro-batch that runs on `group`, or else on this thread.
    pub(crate) fn find(group: &ProcessGroup) -> Option<Arc<Self>> {
        let own = lock(&ON_GROUP.get_or(group, Mutex::default)).upgrade();
        own.or_else(Self::on_this_thread)
    }

    pub(super) fn on_this_thread() -> Option<Arc<Self>> {
        ON_THIS_THREAD.with_borrow(Weak::upgrade)
    }

    /// Runs `visit`, if the step has a loss scale.
    pub(super) fn with_scaling<T>(&self, visit: impl FnOnce(&mut Scaling) -> T) -> Option<T> {
        (self.taps).with_listener(|micro_batch, _| micro_batch.intake.scaling.as_mut().map(visit))
    }

    /// Takes the loss scale out of a `gradient` that other taps than the step's own have caught.
    pub(crate) fn unscale(&self, gradient: Tensor<1>) -> Result<Tensor<1>> {
        self.taps.with_listener(|micro_batch, _| {
            micro_batch.intake.ensure_scaled(self.group.rank())?;
            Ok(micro_batch.intake.unscale(gradient))
        })
    }

    /// Notes that backward gives the parameter `id` a marker, which no loss scale is in.
    pub(crate) fn note_marker(&self, id: ParamId) {
        self.with_scaling(|it| it.note_marker(id));
    }

    /// The step's taps, for a model that its closure has changed.
    pub(crate) fn taps(&self) -> &Arc<Taps<impl Listener + use<>>> {
        &self.taps
    }

    /// Notes the end of a backward, which may have met none of the step's own taps.
    pub(crate) fn note_backward(&self) {
        self.taps.with_listener(|it, _| it.has_run_backward = true);
    }

    pub(crate) fn has_run_backward(&self) -> bool {
        self.taps.with_listener(|it, _| it.has_run_backward)
    }

    /// Makes the step fail with `error`, unless it has failed already.
    pub(crate) fn fail(&self, error: Error) {
        self.taps
            .with_listener(|micro_batch, _| micro_batch.fail(error));
    }

    /// Notes a buffer that forward has updated from all ranks' batches. Unlike other buffers, it
    /// keeps its new value on a rank that only replays a batch.
    pub(crate) fn mark_synced(&self, buffer: ParamId) {
        lock(&self.synced_buffers).insert(buffer);
    }

    pub(super) fn is_synced(&self, buffer: ParamId) -> bool {
        lock(&self.synced_buffers).contains(&buffer)
    }

    /// Has the end of this micro-batch check the calls that are enqueued on `group`.
    pub(crate) fn check_at_end(&self, group: &ProcessGroup) {
        let mut groups = lock(&self.groups_to_check);
        let is_checked_anyway = self.is_last && group.is_same(&self.group);
        if !is_checked_anyway && !groups.iter().any(|other| other.is_same(group)) {
            groups.push(group.clone());
            self.group.queue().synchronize_with(group);
        }
    }

    pub(super) fn has_groups_to_check(&self) -> bool {
        !lock(&self.groups_to_check).is_empty()
    }

    pub(super) fn check_groups(&self) -> Result<()> {
        let groups = std::mem::take(&mut *lock(&self.groups_to_check));
        groups.iter().try_for_each(|group| group.queue().check())
    }
}
