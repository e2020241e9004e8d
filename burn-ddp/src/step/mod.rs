//! An optimizer step: its micro-batches, and what the ranks tell each other around them.
//!
//! All strategies share this. The [`Stepper`] takes each micro-batch through three stages:
//!
//! 1. Before the last micro-batch of a step, the ranks agree on its weights, in [`opening`].
//! 2. The user's closure runs, and backward drives a [`MicroBatch`](micro_batch::MicroBatch).
//! 3. After the last micro-batch, the ranks agree that the step is over, in [`closing`].
//!
//! The Learner may make several micro-batches of one step "the last", and add up their results.
//! The step's gradients then pass an [`inspection`], and the step is [committed](commit).

mod accumulated;
mod active;
mod announcements;
mod bucket;
mod buffers;
mod closing;
mod collectives;
mod commit;
mod current;
mod edits;
mod exchange;
mod inspection;
mod intake;
mod joiners;
mod loss_scale;
mod micro_batch;
mod opening;
mod phase;
mod plan;
mod precision;
mod signals;
mod stepper;
mod strategy;
mod twins;
mod usage;
mod weights;

use std::sync::Arc;

use burn::prelude::*;

pub(crate) use active::ActiveMicroBatch;
pub use bucket::{BucketParam, GradBucket};
pub use current::CurrentBatch;
pub(crate) use edits::View;
pub(crate) use inspection::ShardedGradients;
pub(crate) use joiners::{Joiners, turned_away};
pub(crate) use loss_scale::LossScale;
pub(crate) use opening::Opening;
pub(crate) use phase::Phase;
pub(crate) use plan::{Bucketing, LaunchOrder, Planner};
pub(crate) use precision::check_weights;
pub use precision::{autocast, backward, in_f32};
pub(crate) use stepper::{Findings, MicroBatchKind, Stepper};
pub use strategy::HookState;
pub(crate) use strategy::{Route, Strategy};
pub(crate) use twins::Twins;
use weights::BatchWeights;

use crate::ProcessGroup;
use crate::params::Inventory;
use crate::telemetry::Meter;

/// Flat gradients by entry. `None` stands for no gradient, which an optimizer tells from zeros.
pub(crate) type Gradients = Vec<Option<Tensor<1>>>;

/// What stays the same throughout a step, once the ranks have opened it.
pub(crate) struct Step {
    /// The number of steps before this one.
    pub(crate) number: u64,
    pub(crate) group: ProcessGroup,
    pub(crate) inventory: Arc<Inventory>,
    pub(crate) weights: BatchWeights,
    /// Whether any rank computes on a GPU.
    pub(crate) on_gpu: bool,
    /// Whether no rank has a batch in the last micro-batch, so that none runs a backward.
    is_empty: bool,
    timeline_writer: Option<usize>,
    strategy: Arc<dyn Strategy>,
    meter: Arc<Meter>,
}
