//! One rank's run, from the first broadcast to the last epoch.
//!
//! All progress is in the position and the metric history. So after a failure the ranks adopt
//! those of the most advanced, and take up the same loop again.

use burn::train::metric::store::Split;
use burn::train::{
    EarlyStoppingStrategy, InferenceStep, Learner, LearnerModel, TrainLoader, TrainingComponents,
    ValidLoader,
};

use super::events::Events;
use super::handover::{LearnerState, RunState};
use super::loaders::{DataSplit, Loaders};
use super::roll_call::RollCall;
use super::saver::Saver;
use super::stopping::share_reason_to_stop;
use super::trainer::{OwnBatch, Trainer};
use super::{Outputs, Settings};
use crate::comm::gather;
use crate::support::warn;
use crate::{Batch, Error, Position, ProcessGroup, Result, elastic};

struct Run<'a, M: LearnerModel> {
    group: ProcessGroup,
    settings: Settings<M>,
    outputs: &'a Outputs,
    epochs: usize,
    /// The number of micro-batches in a step.
    accumulation: usize,
    state: RunState,
    trainer: Trainer<'a, M>,
    loaders: Loaders<M>,
    events: Events<'a, M>,
    saver: Saver<'a, M>,
    early_stopping: Option<&'a mut dyn EarlyStoppingStrategy>,
    /// The last epoch that early stopping has seen, and what it said.
    last_verdict: (usize, bool),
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
    let (store, interrupter, recorder) = (&burn.event_store, &burn.interrupter, &outputs.recorder);
    let mut run = Run {
        trainer: Trainer::start(learner, &mut settings)?,
        loaders: Loaders::new(&group, &train, &valid, device),
        events: Events::new(&mut burn.event_processor, store, interrupter, recorder),
        saver: Saver::new(&mut burn.checkpointer, store, outputs),
        early_stopping: burn.early_stopping.as_deref_mut().map(|it| it as _),
        last_verdict: (0, false),
        epochs: burn.num_epochs,
        accumulation: burn.grad_accumulation.unwrap_or(1),
        state: RunState {
            position: Position::default(),
            split_validation: settings.split_validation,
            resume: settings.resume,
            stopped_early: false,
        },
        group,
        settings,
        outputs,
    };
    let checked = run.check_outputs();
    run.group.report(checked)?;
    let mut result = Ok(());
    while result.is_ok()
        && let Err(error) = run.train_to_the_end()
    {
        result = run.recover(error);
    }
    run.events.abandon_split();
    result
}

impl<M: LearnerModel> Run<'_, M> {
    fn check_outputs(&mut self) -> Result<()> {
        if self.outputs.first_rank.is_us() {
            self.outputs.checkpoints.ensure_writable()?;
        }
        self.events.flush();
        if self.state.split_validation && !self.outputs.recorder.is_first_logger(self.events.store)
        {
            self.state.split_validation = false;
            self.warn_once_for_all(
                "a metric logger that is added before `distributed` sees one rank's values, so \
                 validation is not split; add it after `distributed`",
            );
        }
        Ok(())
    }

    fn train_to_the_end(&mut self) -> Result<()> {
        self.trainer.stepper.ensure_started()?;
        self.outputs.first_rank.update(&self.group);
        if let Some(resume) = self.state.resume {
            (self.saver).resume(&mut self.trainer, resume, &mut self.state.position)?;
            self.state.resume = None;
        } else if self.state.position.epoch > 0 && self.state.position.item == 0 {
            // The first rank may have died, or fallen behind, just as this epoch ended.
            let manifest = self.saver.manifest(&self.trainer, self.state.position)?;
            self.saver.save_epoch(&self.trainer, manifest);
        }
        let (sharding, epoch) = (self.settings.sharding, self.state.position.epoch);
        let data = (self.loaders).split(sharding, epoch, &self.trainer.learner.model())?;
        while self.state.position.epoch < self.epochs && !self.state.stopped_early {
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
        elastic::finish(&self.trainer.stepper)
    }

    fn train_split(&mut self, data: DataSplit) -> Result<Flow> {
        let shard = (self.loaders.train).shard(&self.group, data.sharding, self.state.position);
        let mut batches = shard.batches();
        loop {
            let weigh = |(input, items): (_, usize)| {
                let weight = self.settings.batch_weight.as_ref();
                let weight = weight.map_or(items as f64, |weight| weight(&input));
                (Batch::new(input, weight), items)
            };
            let own = batches.by_ref().take(self.accumulation);
            let own = own.map(|batch| batch.map(weigh));
            let own = own.collect::<Result<Vec<_>, _>>().unwrap_or_else(|error| {
                self.events.interrupter.fail(error);
                Vec::new()
            });
            let roll_call = match self.roll_call(&own, self.accumulation)? {
                None => return Ok(Flow::Stop),
                Some(roll_call) if roll_call.totals.is_empty() => break,
                Some(roll_call) => roll_call,
            };
            let spare = || self.loaders.train.spare();
            let mut outputs = match self.trainer.step(own, &roll_call, spare) {
                // The signal came just after the roll call.
                Err(Error::Stopped { .. }) => {
                    self.must_stop();
                    return self.stop_together().map(|()| Flow::Stop);
                }
                outputs => outputs?.into_iter(),
            };
            for (all_items, _) in roll_call.totals {
                self.state.position.item += all_items;
                if let Some(output) = outputs.next() {
                    let statistics = self.trainer.stepper.statistics.unwrap_or_default();
                    self.settings.statistics.expect_batch(statistics);
                    let rate = self.trainer.learner.lr_current();
                    (self.events).train_batch(output, self.state.position, data.train_items, rate);
                }
            }
            let every = self.settings.checkpoint_every;
            if every > 0 && self.trainer.stepper.progress.steps.is_multiple_of(every) {
                self.saver.save_step(&self.trainer, self.state.position)?;
            }
        }
        let merged = (self.events).merge(self.group.host(), Split::Train, self.epoch())?;
        for name in self.outputs.recorder.commit(&merged) {
            self.warn_once_for_all(&format!(
                "the training metric `{name}` is not an average, so it covers one rank's data only"
            ));
        }
        Ok(Flow::Continue)
    }

    /// It communicates only at its end.
    fn valid_split(&mut self, data: DataSplit) -> Result<Flow> {
        loop {
            self.events.abandon_split();
            self.evaluate(data);
            if self.roll_call(&[], 0)?.is_none() {
                return Ok(Flow::Stop);
            }
            let merged = (self.events).merge(self.group.host(), Split::Valid, self.epoch())?;
            let is_split = self.state.split_validation && !data.valid_is_sharded;
            if is_split && !merged.unmergeable.is_empty() {
                self.state.split_validation = false;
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
        let may_split = self.state.split_validation;
        let Some((shard, ranks)) = self.loaders.validation_shard(data, may_split) else {
            return;
        };
        let model = self.trainer.learner.model().valid();
        let mut position = Position::at_epoch(self.state.position.epoch);
        for batch in shard.batches() {
            let (input, items) = match batch {
                Ok(batch) => batch,
                Err(error) => return self.events.interrupter.fail(error),
            };
            let output = InferenceStep::step(&model, input);
            position.item += items * ranks;
            self.events
                .valid_batch((output, items), position, self.loaders.valid.len());
            // After a failure of the group, this pass would be thrown away.
            if self.must_stop() || self.group.host().check().is_err() {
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
        // The strategy is shown each epoch once, and also those before a resume or a join.
        if let Some(strategy) = &mut self.early_stopping {
            for epoch in self.last_verdict.0 + 1..=epoch {
                self.last_verdict = (epoch, strategy.should_stop(epoch, self.events.store));
            }
        }
        let verdicts = gather(self.group.host(), "early stopping", &self.last_verdict.1)?;
        self.state.stopped_early = verdicts.contains(&true);

        self.state.position = next;
        self.events.end_epoch(epoch);
        self.saver.save_epoch(&self.trainer, manifest);
        Ok(())
    }

    /// For a step with `room` for so many micro-batches. If any rank has to stop, all do.
    fn roll_call(&mut self, own: &[OwnBatch<M>], room: usize) -> Result<Option<RollCall>> {
        let (position, stop) = (self.state.position, self.must_stop());
        let roll_call = RollCall::take(&self.trainer, position, (own, room), stop)?;
        if roll_call.is_none() {
            self.stop_together()?;
        }
        Ok(roll_call)
    }

    fn stop_together(&mut self) -> Result<()> {
        let has_failed = share_reason_to_stop(&self.group, self.events.interrupter)?;
        match has_failed || self.settings.checkpoint_every == 0 {
            true => Ok(()),
            false => self.saver.save_step(&self.trainer, self.state.position),
        }
    }

    fn recover(&mut self, error: Error) -> Result<()> {
        let recorder = &self.outputs.recorder;
        let mut adopted = LearnerState {
            learner: self.trainer.learner,
            store: self.events.store,
            run: self.state,
            history: recorder.history(),
        };
        elastic::recover(&mut self.trainer.stepper, error.clone(), &mut adopted)?;

        let LearnerState { run, history, .. } = adopted;
        self.outputs.first_rank.update(&self.group);
        // A rank that has only now become the first had no log when it met the error.
        tracing::info!(position = ?run.position, "regrouped, because {error}");
        // Merging a split may have failed here, and not on the rank whose state this is.
        for split in [Split::Train, Split::Valid] {
            recorder.commit_from(&history, split, self.epoch());
        }
        if run.position.epoch != self.state.position.epoch {
            self.events.abandon_split();
        }
        recorder.set_history(history);
        self.state = run;
        Ok(())
    }

    /// A signal becomes an interruption.
    fn must_stop(&self) -> bool {
        let interrupter = self.events.interrupter;
        if self.trainer.stepper.got_signal() && !interrupter.should_stop() {
            interrupter.stop(Some("a signal asked it to stop"));
        }
        interrupter.should_stop()
    }

    /// The epoch under way, from 1 as Burn counts.
    fn epoch(&self) -> usize {
        self.state.position.epoch + 1
    }

    fn warn_once_for_all(&self, message: &str) {
        if self.outputs.first_rank.is_us() {
            warn(message);
        }
    }
}
