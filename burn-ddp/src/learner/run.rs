//! One rank's run, from the first broadcast to the last epoch.
//!
//! All progress is in the position and the metric history. So after a failure the ranks adopt
//! those of the most advanced, and take up the same loop again.

use burn::train::metric::store::Split;
use burn::train::{
    InferenceStep, Learner, LearnerModel, TrainLoader, TrainingComponents, ValidLoader,
};

use super::events::Events;
use super::handover::{LearnerState, RunState};
use super::loaders::{DataSplit, Loaders};
use super::saver::Saver;
use super::stopping::{EarlyStopping, RollCall, must_stop, share_reason_to_stop};
use super::trainer::{LocalBatch, StepPlan, Trainer};
use super::{Outputs, Settings};
use crate::comm::gather;
use crate::support::warn;
use crate::{Error, Position, ProcessGroup, Result};

struct Run<'a, M: LearnerModel> {
    group: ProcessGroup,
    settings: Settings<M>,
    outputs: &'a Outputs,
    epochs: usize,
    /// The number of micro-batches in a step.
    accumulation: usize,
    position: Position,
    trainer: Trainer<'a, M>,
    loaders: Loaders<M>,
    events: Events<'a, M>,
    saver: Saver<'a, M>,
    early_stopping: EarlyStopping<'a>,
}

/// Whether training goes on, as all ranks have agreed.
#[derive(Clone, Copy, PartialEq)]
#[must_use]
enum Flow {
    Continue,
    Stop,
}

pub(super) fn train<M: LearnerModel>(
    mut settings: Settings<M>,
    outputs: &Outputs,
    burn: &mut TrainingComponents<M>,
    learner: &mut Learner<M>,
    train: TrainLoader<M>,
    valid: ValidLoader<M>,
) -> Result<()> {
    let group = settings.group.clone();
    let device = learner.model().devices().into_iter().next();
    let mut device = device.unwrap_or_else(|| group.device());
    if !device.is_autodiff() {
        device = device.autodiff();
    }
    learner.fork(&device);
    let store = &burn.event_store;
    let mut run = Run {
        trainer: Trainer::start(learner, &mut settings)?,
        loaders: Loaders::new(&group, &train, &valid, device),
        events: Events::new(
            &mut burn.event_processor,
            store,
            &burn.interrupter,
            &outputs.recorder,
        ),
        saver: Saver::new(&mut burn.checkpointer, store, outputs),
        early_stopping: EarlyStopping::new(burn.early_stopping.as_deref_mut().map(|it| it as _)),
        epochs: burn.num_epochs,
        accumulation: burn.grad_accumulation.unwrap_or(1),
        position: Position::default(),
        group,
        settings,
        outputs,
    };
    let checked = run.check_outputs();
    run.group.report(checked)?;
    let result = run.train_through_failures();
    run.events.abandon_split();
    result
}

impl<M: LearnerModel> Run<'_, M> {
    fn check_outputs(&mut self) -> Result<()> {
        if self.outputs.first_rank.is_us() {
            self.outputs.checkpoints.ensure_writable()?;
        }
        self.events.flush();
        if self.settings.split_validation
            && !self.outputs.recorder.is_first_logger(self.events.store)
        {
            self.settings.split_validation = false;
            self.warn_once_for_all(
                "a metric logger that is added before `distributed` sees one rank's values, so \
                 validation is not split; add it after `distributed`",
            );
        }
        Ok(())
    }

    fn train_through_failures(&mut self) -> Result<()> {
        while let Err(error) = self.train_to_the_end() {
            self.recover(error)?;
        }
        Ok(())
    }

    fn train_to_the_end(&mut self) -> Result<()> {
        self.trainer.ddp.ensure_training()?;
        self.outputs.first_rank.update(&self.group);
        if let Some(resume) = self.settings.resume {
            (self.saver).resume(&mut self.trainer, resume, &mut self.position)?;
            self.settings.resume = None;
        } else if self.position.epoch > 0 && self.position.item == 0 {
            // The first rank may have died, or fallen behind, just as this epoch ended.
            let manifest = self.saver.manifest(&self.trainer, self.position)?;
            self.saver.save_epoch(&self.trainer, manifest);
        }
        let data =
            self.loaders
                .split(self.settings.sharding, self.position, self.trainer.learner)?;
        while self.position.epoch < self.epochs && !self.early_stopping.has_stopped {
            let is_done = |run: &Self, split| run.outputs.recorder.has_merged(&split, run.epoch());
            if !is_done(self, Split::Train) && self.train_split(data)? == Flow::Stop
                || !is_done(self, Split::Valid) && self.valid_split(data)? == Flow::Stop
            {
                break;
            }
            self.end_epoch()?;
        }
        // Before the others leave, so that one of them can write it if this rank dies.
        self.saver.wait_for_last_checkpoint();
        self.trainer.ddp.finish()
    }

    fn train_split(&mut self, data: DataSplit) -> Result<Flow> {
        let shard = (self.loaders.train).shard(&self.group, data.sharding, self.position);
        let mut batches = shard.batches();
        loop {
            let weigh = |batch| LocalBatch::new(batch, self.settings.batch_weight.as_deref());
            let own = batches
                .by_ref()
                .take(self.accumulation)
                .map(|it| it.map(weigh));
            let own = own.collect::<Result<Vec<_>, _>>().unwrap_or_else(|error| {
                self.events.interrupter.fail(error);
                Vec::new()
            });
            let Some(roll_call) = self.roll_call(StepPlan::counts(&own, self.accumulation))? else {
                return Ok(Flow::Stop);
            };
            let Some(plan) = StepPlan::new(roll_call) else {
                break;
            };
            match self.optimizer_step(own, plan, data.train_items) {
                // The signal came just after the roll call.
                Err(Error::Stopped { .. }) => {
                    must_stop(&self.trainer.ddp, self.events.interrupter);
                    return self.stop_together().map(|()| Flow::Stop);
                }
                stepped => stepped?,
            }
            let every = self.settings.checkpoint_every;
            if every > 0 && self.trainer.ddp.steps().is_multiple_of(every) {
                self.saver.save_step(&self.trainer, self.position)?;
            }
        }
        let merged = self
            .events
            .merge_split(&self.group, Split::Train, self.epoch())?;
        for name in self.outputs.recorder.commit(&merged) {
            self.warn_once_for_all(&format!(
                "the training metric `{name}` is not an average, so it covers one rank's data only"
            ));
        }
        Ok(Flow::Continue)
    }

    fn optimizer_step(
        &mut self,
        own: Vec<LocalBatch<M>>,
        plan: StepPlan,
        total_items: usize,
    ) -> Result<()> {
        let global_sizes = plan.global_sizes();
        let spare = || self.loaders.train.spare();
        let mut outputs = self.trainer.step(own, plan, spare)?.into_iter();
        for global_size in global_sizes {
            self.position.item += global_size;
            if let Some((output, items)) = outputs.next() {
                let statistics = self.trainer.ddp.statistics().unwrap_or_default();
                self.settings.statistics.expect_batch(statistics);
                let rate = self.trainer.learner.lr_current();
                (self.events).train_batch(output, items, self.position, total_items, rate);
            }
        }
        Ok(())
    }

    /// It communicates only at its end.
    fn valid_split(&mut self, data: DataSplit) -> Result<Flow> {
        loop {
            self.events.abandon_split();
            self.evaluate(data);
            if self.roll_call(Vec::new())?.is_none() {
                return Ok(Flow::Stop);
            }
            let merged = self
                .events
                .merge_split(&self.group, Split::Valid, self.epoch())?;
            if !merged.unmergeable.is_empty()
                && self.settings.split_validation
                && !data.valid_is_sharded
            {
                self.settings.split_validation = false;
                self.warn_once_for_all(&format!(
                    "{:?} cannot be merged from the ranks' values, so the first rank validates alone; \
                     `with_split_validation(false)` does so from the start",
                    merged.unmergeable
                ));
                continue;
            }
            for name in self.outputs.recorder.commit(&merged) {
                self.warn_once_for_all(&format!(
                    "the validation metric `{name}` is not an average, so it covers the first rank's \
                     data only; give every rank the whole validation set"
                ));
            }
            return Ok(Flow::Continue);
        }
    }

    fn evaluate(&mut self, data: DataSplit) {
        let Some((shard, ranks)) =
            (self.loaders).validation_shard(data, self.settings.split_validation)
        else {
            return;
        };
        let (model, total_items) = (
            self.trainer.learner.model().valid(),
            self.loaders.valid.len(),
        );
        let mut position = Position::at_epoch(self.position.epoch);
        for batch in shard.batches() {
            let (input, items) = match batch {
                Ok(batch) => batch,
                Err(error) => return self.events.interrupter.fail(error),
            };
            let output = InferenceStep::step(&model, input);
            position.item += items * ranks;
            self.events
                .valid_batch(output, items, position, total_items);
            // After a failure of the group, this pass would be thrown away.
            if must_stop(&self.trainer.ddp, self.events.interrupter)
                || self.group.host().check().is_err()
            {
                return;
            }
        }
    }

    fn end_epoch(&mut self) -> Result<()> {
        let epoch = self.epoch();
        if self.settings.config.check_every > 0 {
            self.trainer.check_replicas()?;
        }
        let next = Position::at_epoch(epoch);
        let manifest = self.saver.manifest(&self.trainer, next)?;
        let own = self.early_stopping.verdict(epoch, self.events.store);
        let all = gather(self.group.host(), "early stopping", &own)?;
        self.early_stopping.has_stopped = all.contains(&true);

        self.position = next;
        self.events.end_epoch(epoch);
        self.saver.save_epoch(&self.trainer, manifest);
        Ok(())
    }

    /// Gathers the ranks' `counts`, or stops and returns `None` on all if any has to stop.
    fn roll_call(&mut self, counts: Vec<f64>) -> Result<Option<RollCall>> {
        let must_stop = must_stop(&self.trainer.ddp, self.events.interrupter);
        let roll_call = RollCall::take(&self.trainer, self.position, counts, must_stop)?;
        if roll_call.is_none() {
            self.stop_together()?;
        }
        Ok(roll_call)
    }

    fn stop_together(&mut self) -> Result<()> {
        let has_failed = share_reason_to_stop(&self.group, self.events.interrupter)?;
        match has_failed || self.settings.checkpoint_every == 0 {
            true => Ok(()),
            false => self.saver.save_step(&self.trainer, self.position),
        }
    }

    fn recover(&mut self, error: Error) -> Result<()> {
        let recorder = &self.outputs.recorder;
        let mut state = LearnerState {
            learner: self.trainer.learner,
            store: self.events.store,
            run: RunState {
                position: self.position,
                history: recorder.history(),
                split_validation: self.settings.split_validation,
                resume: self.settings.resume,
                stopped_early: self.early_stopping.has_stopped,
            },
        };
        self.trainer.ddp.recover_with(error.clone(), &mut state)?;

        let adopted = state.run;
        self.outputs.first_rank.update(&self.group);
        // A rank that has only now become the first had no log when it met the error.
        tracing::info!(position = ?adopted.position, "regrouped, because {error}");
        // Merging a split may have failed here, and not on the rank whose state this is.
        for split in [Split::Train, Split::Valid] {
            recorder.commit_from(&adopted.history, split, self.epoch());
        }
        if adopted.position.epoch != self.position.epoch {
            self.events.abandon_split();
        }
        self.position = adopted.position;
        recorder.set_history(adopted.history);
        self.settings.split_validation = adopted.split_validation;
        self.settings.resume = adopted.resume;
        self.early_stopping.has_stopped = adopted.stopped_early;
        Ok(())
    }

    /// The epoch under way, from 1 as Burn counts.
    fn epoch(&self) -> usize {
        self.position.epoch + 1
    }

    fn warn_once_for_all(&self, message: &str) {
        if self.outputs.first_rank.is_us() {
            warn(message);
        }
    }
}
