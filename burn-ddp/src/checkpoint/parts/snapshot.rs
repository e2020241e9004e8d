//! The stepper's own state, as parts.

use serde::{Deserialize, Serialize};

use super::{Parts, Record, Sink};
use crate::Result;
use crate::data::RecentOrders;
use crate::step::{LaunchOrder, LossScale, Planner, Stepper};

pub(in crate::checkpoint) const PROGRESS: &str = "progress";
/// The hook state that is equal on all ranks. It is left out when there is none.
pub(in crate::checkpoint) const HOOKS: &str = "hooks";

/// Checkpoints store this, so its fields are a format.
#[derive(Serialize, Deserialize)]
pub(in crate::checkpoint) struct Snapshot {
    pub(in crate::checkpoint) steps: u64,
    seed: u64,
    order: Option<LaunchOrder>,
    #[serde(default)]
    data_orders: RecentOrders,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    loss_scale: Option<LossScale>,
}

pub(super) fn save(stepper: &Stepper, sink: &mut Sink) -> Result<()> {
    let progress = &stepper.progress;
    let snapshot = Snapshot {
        steps: progress.steps,
        seed: progress.seed,
        order: progress.planner.order(),
        data_orders: progress.data_orders.clone(),
        loss_scale: progress.loss_scale,
    };
    sink(PROGRESS, Record::of_value(&snapshot)?)?;
    match progress.hook_state.shared.is_empty() {
        true => Ok(()),
        false => sink(HOOKS, Record::of_tensors(&progress.hook_state.shared)?),
    }
}

/// The snapshot and the hook state. Plain Burn's checkpoints have neither.
pub(super) fn take(parts: &mut Parts) -> Result<Option<(Snapshot, Record)>> {
    let hooks = parts.take_if_present(HOOKS).unwrap_or_default();
    let snapshot = parts.take_if_present(PROGRESS).map(Record::into_value);
    Ok(snapshot.transpose()?.map(|snapshot| (snapshot, hooks)))
}

impl Snapshot {
    pub(super) fn load_into(self, stepper: &mut Stepper, hooks: Record) {
        let progress = &mut stepper.progress;
        if self.steps != progress.steps {
            // This rank's own hook state is from before a step that has now been applied.
            progress.hook_state.local.clear();
        }
        (progress.steps, progress.seed) = (self.steps, self.seed);
        progress.planner = Planner::with_order(self.order);
        progress.data_orders = self.data_orders;
        progress.loss_scale = self.loss_scale;
        progress.hook_state.shared = hooks.into_tensors(&stepper.device);
        stepper.reseed_between_steps();
    }
}
