//! Where a rank stands between and within steps, and what a step keeps until it ends.

use std::sync::Arc;

use burn::prelude::*;

use super::accumulated::Accumulated;
use super::{HookState, Planner};
use crate::Error;
use crate::params::Inventory;

pub(crate) enum Phase {
    /// The loss of a rank cut the start short, with this error. Recovery finishes the start.
    Starting(Error),
    BetweenSteps,
    InStep(Box<OpenStep>),
}

/// A step that has begun. Nothing in it counts before the step ends.
pub(crate) struct OpenStep {
    /// The model as the step found it, to go back to if the step fails.
    pub(super) before: Arc<Inventory>,
    /// The number of those that have ended.
    pub(super) micro_batches: u64,
    /// Their weights together.
    pub(super) weight: f64,
    /// Under a loss scale, a number that is finite unless one of them has overflowed.
    pub(super) probe: Option<Tensor<1>>,
    /// What is waiting for the next exchange.
    pub(super) accumulated: Accumulated,
    /// What the last exchange has left.
    pub(super) exchanged: Option<Exchanged>,
}

pub(super) struct Exchanged {
    pub(super) planner: Planner,
    pub(super) hook_state: HookState,
    pub(super) timeline_writer: Option<usize>,
}

impl Phase {
    /// Takes what the step under way has accumulated, or begins one at `inventory`.
    pub(super) fn enter(&mut self, inventory: &Arc<Inventory>) -> Accumulated {
        if let Self::InStep(step) = self {
            return std::mem::take(&mut step.accumulated);
        }
        *self = Self::InStep(Box::new(OpenStep {
            before: inventory.clone(),
            micro_batches: 0,
            weight: 0.0,
            probe: None,
            accumulated: Accumulated::default(),
            exchanged: None,
        }));
        Accumulated::default()
    }

    pub(super) fn step(&self) -> Option<&OpenStep> {
        match self {
            Self::InStep(step) => Some(step),
            _ => None,
        }
    }
}
