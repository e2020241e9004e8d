//! Catches gradients as backward makes them, and averages them in buckets while it goes on.

mod accumulated;
mod exchange;
mod plan;
mod repair;
mod shares;
mod step;
mod taps;
mod turn;
mod usage;

use burn::prelude::*;

use accumulated::Accumulated;
pub(crate) use plan::{LaunchOrder, group_by_size};
pub(crate) use shares::Shares;
pub(crate) use step::Step;

use crate::decorator::Ladder;
use crate::{CommHook, HookState};

/// What outlives a step.
#[derive(Default)]
pub(crate) struct Reducer {
    pub(crate) bucket_bytes: Option<usize>,
    pub(crate) order: Option<LaunchOrder>,
    /// Takes over once the step under way has succeeded.
    next_order: Option<LaunchOrder>,
    /// What `order` was, if the step under way has replaced it.
    order_before_step: Option<Option<LaunchOrder>>,
    pub(crate) hook: Option<Box<dyn CommHook>>,
    pub(crate) hook_state: HookState,
    pub(crate) accumulated: Accumulated,
    plan: Option<std::sync::Arc<plan::Plan>>,
    /// For the autodiff setting and the device that it was built on.
    ladder: Option<(Device, Ladder)>,
}

impl Reducer {
    pub(crate) fn new(bucket_bytes: Option<usize>, hook: Option<Box<dyn CommHook>>) -> Self {
        Self {
            bucket_bytes,
            hook,
            ..Self::default()
        }
    }

    fn ladder(&mut self, device: &Device) -> &mut Ladder {
        let setting = Device::gradient_checkpointing_strategy;
        self.ladder
            .take_if(|(built_on, _)| built_on != device || setting(built_on) != setting(device));
        &mut self
            .ladder
            .get_or_insert_with(|| (device.clone(), Ladder::default()))
            .1
    }
}

fn scaled(tensor: Tensor<1>, factor: f64) -> Tensor<1> {
    if factor == 1.0 {
        tensor
    } else {
        tensor * factor
    }
}

fn sum(first: Option<Tensor<1>>, second: Option<Tensor<1>>) -> Option<Tensor<1>> {
    first
        .into_iter()
        .chain(second)
        .reduce(|first, second| first + second)
}
