//! Runs one micro-batch, whole or not at all.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Instant;

use burn::optim::GradientsParams;
use burn::prelude::*;

use super::Ddp;
use super::opening::Openings;
use crate::reducer::Step;
use crate::replica::{Inventory, restore_buffers};
use crate::statistics::Activity;
use crate::support::{lock, panic_text, warn};
use crate::{Batch, Error, Result};

/// Where a micro-batch stands in its step.
pub(crate) enum MicroBatch {
    Earlier,
    /// The step's weighted mean is multiplied by `scale`.
    Last {
        scale: f64,
        heard: Option<Openings>,
    },
}

impl Ddp {
    /// Runs `body`, which does forward and backward on the model that it is given, and returns
    /// the gradients averaged over all ranks. They are already averaged when `backward()` returns
    /// inside it. Every rank makes this call.
    ///
    /// All ranks count equally. For batches that differ in size, use [`step_on`](Self::step_on).
    ///
    /// After an error or a panic, the model is as it was before the step. The one exception is NCCL
    /// in a group that does not [recover](Self::recover): there a step returns before the GPU has
    /// run it, and if it then cannot, reading any tensor on that GPU is an error.
    pub fn step<M: Module>(
        &mut self,
        model: &mut M,
        body: impl FnOnce(&M) -> GradientsParams,
    ) -> Result<GradientsParams> {
        self.step_on(model, Batch::new((), 1.0), |model, ()| body(model))
    }

    /// Like [`step`](Self::step), with each rank's gradient counted by the weight of its `batch`.
    /// If `body` takes the mean loss over its batch, the result is that of one process on the
    /// union of all ranks' batches.
    pub fn step_on<M: Module, T>(
        &mut self,
        model: &mut M,
        batch: Batch<T>,
        body: impl FnOnce(&M, T) -> GradientsParams,
    ) -> Result<GradientsParams> {
        let (scale, heard) = (1.0, None);
        self.micro_batch(MicroBatch::Last { scale, heard }, model, batch, body)
    }

    /// Adds a micro-batch to the coming step, with no communication. Inside `body`, gradients are
    /// this micro-batch's own. The next [`step`](Self::step) or [`step_on`](Self::step_on) returns
    /// the weighted mean of all micro-batches of all ranks.
    pub fn accumulate<M: Module, T>(
        &mut self,
        model: &mut M,
        batch: Batch<T>,
        body: impl FnOnce(&M, T) -> GradientsParams,
    ) -> Result<()> {
        self.micro_batch(MicroBatch::Earlier, model, batch, body)
            .map(drop)
    }

    pub(crate) fn micro_batch<M: Module, T>(
        &mut self,
        place: MicroBatch,
        model: &mut M,
        batch: Batch<T>,
        body: impl FnOnce(&M, T) -> GradientsParams,
    ) -> Result<GradientsParams> {
        self.ensure_aligned()?;
        let weight = batch.weight();
        let dealer = batch
            .dealer
            .filter(|(ranks, _)| *ranks == self.group.world_size());
        let sampler = dealer.map_or(0, |(_, sampler)| sampler);
        let body = |model: &M| {
            batch
                .into_item()
                .map_or_else(GradientsParams::new, |item| body(model, item))
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.run(place, model, weight, sampler, body)
        }));
        match outcome {
            Ok(result) => self
                .group
                .report(result)
                .inspect_err(|_| self.roll_back(model)),
            Err(panic) => {
                let text = panic_text(&*panic);
                self.group
                    .host()
                    .abort(&format!("it panicked in step {}: {text}", self.steps));
                self.roll_back(model);
                resume_unwind(panic)
            }
        }
    }

    fn run<M: Module>(
        &mut self,
        place: MicroBatch,
        model: &mut M,
        weight: f64,
        sampler: u64,
        body: impl FnOnce(&M) -> GradientsParams,
    ) -> Result<GradientsParams> {
        self.validate(weight)?;
        let earlier = lock(&self.reducer).accumulated.micro_batches;
        self.reseed(earlier);
        let group = self.group.clone();
        let meter = group.meter();
        let started = meter.begin(group.bytes_sent());
        if matches!(place, MicroBatch::Last { scale: 1.0, .. })
            && earlier == 0
            && weight > 0.0
            && self.is_alone()
        {
            let gradients = body(model);
            return self.count_step(None).map(|()| gradients);
        }

        let mut inventory = Inventory::of(model)?;
        let (mut shares, mut timeline_writer) = (None, None);
        if let MicroBatch::Last { scale, heard } = place {
            let opened = meter
                .waiting(|| self.open_step(model, inventory, (weight, sampler), scale, heard))?;
            (inventory, shares) = (opened.inventory, Some(opened.shares));
            timeline_writer = opened.timeline_writer;
        }
        let inventory = Arc::new(inventory);
        self.undo
            .get_or_insert_with(|| (inventory.clone(), lock(&self.reducer).hook_state.clone()));
        let source = shares.as_ref().map(|shares| shares.source());

        let shares = shares.map(|shares| (shares, self.steps));
        let step = Step::begin(&self.group, &self.reducer, &inventory, weight, shares);
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&step.attach(model))));
        let mut gradients = outcome.unwrap_or_else(|panic| {
            // The other ranks are sending these, and lose their GPUs if that cannot finish.
            if let Some(source) = source.filter(|_| step.ran_everywhere()) {
                let _ = self.enqueue_usual_buffers(source, &inventory);
            }
            resume_unwind(panic)
        });
        step.note_late(&gradients);
        if weight == 0.0 {
            self.rewrote_model = true;
            restore_buffers(model, &inventory, |entry| !entry.spans_ranks);
        }
        let has_buffers = inventory.entries.iter().any(|entry| !entry.trainable);
        let after = (source.is_some() && has_buffers)
            .then(|| Inventory::of(model))
            .transpose()?;
        let mut changes =
            self.changed_buffers(after.as_ref().unwrap_or(&inventory), after.is_some())?;
        let sent_ahead = match (source, &after) {
            (Some(source), Some(after)) if step.ran_everywhere() => {
                meter.waiting(|| self.enqueue_usual_buffers(source, after))?
            }
            _ => None,
        };
        if let Some(path) = step.end(&mut gradients, &mut changes)? {
            self.warn_of_bypass(&path);
        }

        if let (Some(source), Some(after)) = (source, after) {
            meter.waiting(|| self.sync_buffers(source, model, &after, &changes, sent_ahead))?;
            self.remember_changes(&after, changes);
        }
        meter.note(Activity::MicroBatch, started..Instant::now());
        if source.is_some() {
            self.count_step(timeline_writer)?;
        }
        Ok(gradients)
    }

    fn count_step(&mut self, timeline_writer: Option<usize>) -> Result<()> {
        self.statistics = Some(self.group.measure_step(self.steps, timeline_writer)?);
        lock(&self.reducer).commit_order();
        self.undo = None;
        self.steps += 1;
        // What draws numbers between two steps, such as a batcher, then does so alike after a resume.
        self.reseed(u64::MAX);
        Ok(())
    }

    fn validate(&self, weight: f64) -> Result<()> {
        let problem = if !(weight.is_finite() && weight >= 0.0) {
            format!("a batch's weight must be finite and not negative, but is {weight}")
        } else if self.group.current_step().is_some() {
            "a step began inside another: step each model in turn".into()
        } else {
            return Ok(());
        };
        Err(Error::Usage(format!(
            "rank {}: {problem}",
            self.group.rank()
        )))
    }

    /// Whether a step is plain Burn, with nobody to talk to and nothing to wait for.
    pub(super) fn is_alone(&self) -> bool {
        self.group.world_size() == 1
            && self.group.host().min_ranks().is_none()
            && lock(&self.reducer).hook.is_none()
            && !self.got_signal()
            && !self.group.timeline().is_wanted()
    }

    pub(super) fn roll_back<M: Module>(&mut self, model: &mut M) {
        self.group.meter().discard();
        self.synced.forget(&self.volatile);
        let mut reducer = lock(&self.reducer);
        reducer.accumulated = Default::default();
        reducer.roll_back_order();
        if let Some((inventory, hook_state)) = self.undo.take() {
            reducer.hook_state = hook_state;
            self.rewrote_model = true;
            restore_buffers(model, &inventory, |_| true);
        }
    }

    fn warn_of_bypass(&self, path: &str) {
        self.bypass_warning.call_once(|| {
            warn(&format!(
                "rank {}: the gradient of `{path}` did not pass through `Param::val` on the step's \
                 model, so it is averaged only after the step's closure; that sends every gradient \
                 twice, and clipping is exact only if the optimizer does it",
                self.group.rank()
            ));
        });
    }
}
