//! One rank's run, from the first broadcast to the last epoch.
//!
//! All progress is in the position and the metric history. So after a failure the ranks adopt
//! those of the most advanced, and take up the same loop again.

use burn::train::metric::store::Split;
use burn::train::{Learner, LearnerModel, TrainLoader, TrainStep, TrainingComponents, ValidLoader};

use super::data::{Batches, DataSplit, Loaders, Wish, explain_twins};
use super::driver::{Driver, OwnBatch};
use super::events::Events;
use super::log::RunLog;
use super::review::Review;
use super::roll_call::RollCall;
use super::saver::Saver;
use super::start::start;
use super::state::{LearnerState, RunState};
use super::stopping::{is_interrupted, share_reason_to_stop};
use super::validation::Validation;
use super::{Outputs, Settings};
use crate::comm::gather;
use crate::elastic::Survivor;
use crate::params::{Hidden, Model, Skeleton};
use crate::{Batch, Ddp, Error, Position, ProcessGroup, Result, Shard, elastic};

struct Run<'a, M: LearnerModel> {
    group: ProcessGroup,
    settings: Settings<M>,
    outputs: &'a Outputs,
    epochs: usize,
    /// The number of micro-batches in a step.
    accumulation: usize,
    position: Position,
    split_validation: bool,
    driver: Driver<'a, M>,
    loaders: Loaders<M>,
    events: Events<'a, M>,
    log: RunLog<'a>,
    saver: Saver<'a>,
    review: Review<'a, M>,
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
    (learner, ddp): (&mut Learner<M>, Option<&mut Ddp>),
    (train, valid): (TrainLoader<M>, ValidLoader<M>),
) -> Result<()> {
    let group = settings.group.clone();
    let device = learner.model().devices().into_iter().next();
    let mut device = device.unwrap_or_else(|| group.device());
    if !device.is_autodiff() {
        device = device.autodiff();
    }
    learner.fork(&device);
    let (store, interrupter, recorder) = (&burn.event_store, &burn.interrupter, &outputs.recorder);
    let accumulation = burn.grad_accumulation.unwrap_or(1);
    let mut events = Events::new(
        &mut burn.event_processor,
        (store, interrupter),
        recorder,
        &settings,
    );
    events.flush();
    settings.check(recorder, store)?;
    let wish = Wish {
        sharding: settings.sharding,
        saves_steps: settings.checkpoint_every > 0,
    };
    let (mut module, mut own) = (Skeleton::new(learner.model(), &Hidden::default()), None);
    let mut model = Model::new(&mut module);
    let parts = group.report(start(&mut settings, &mut model, ddp, &mut own))?;
    let mut driver = Driver::new(learner, parts, &settings, accumulation);
    group.report(driver.write_back(&model))?;
    drop(module);
    let mut run = Run {
        driver,
        loaders: Loaders::new(&group, (&train, &valid), wish, device),
        events,
        log: RunLog::new(&group, recorder, outputs.prints_progress, burn.num_epochs),
        saver: Saver::new(outputs, settings.config.shard != Shard::None),
        review: Review {
            checkpointer: burn.checkpointer.as_mut(),
            early_stopping: burn.early_stopping.as_deref_mut().map(|it| it as _),
            store,
            recorder,
            last: (0, false),
        },
        epochs: burn.num_epochs,
        accumulation,
        position: Position::default(),
        split_validation: settings.split_validation,
        group,
        settings,
        outputs,
    };
    // With our sampler, it would change the numbers that a seed has always given.
    run.driver.stepper.shares_first_stream = !run.loaders.is_sampled();
    run.driver.tries_first = !run.loaders.is_sampled();
    if !outputs.prints_progress {
        run.driver.stepper.pace.silence();
    }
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
    fn train_to_the_end(&mut self) -> Result<()> {
        self.driver.stepper.ensure_started()?;
        self.outputs.first_rank.update(&self.group);
        if self.saver.checkpointer.run.is_none() {
            self.position =
                (self.saver).begin(&mut self.driver, &mut self.events, &self.settings.start)?;
        }
        self.saver.settle(&self.group, self.position)?;
        self.driver.agree_on_the_habit()?;
        let model = self.driver.model().module;
        self.loaders.dealing = self.saver.dealing;
        let data = (self.loaders).split(self.position, (&model, self.driver.shards))?;
        self.saver.dealing = self.loaders.dealing;
        self.review.up_to(self.position.epoch, &model);
        drop(model);
        self.saver.checkpointer.keep.names = self.outputs.kept_epochs.names();
        let orders = &mut self.driver.stepper.progress.data_orders;
        orders.note(self.loaders.order(data), self.position, self.group.rank())?;
        if !self.is_between_epochs() {
            (self.saver).make_up_for_a_lost_checkpoint(
                &mut self.driver,
                &mut self.events,
                self.position,
            )?;
        }

        while self.between_epochs()? == Flow::Continue {
            let is_done = |run: &Self, split| run.outputs.recorder.has_merged(&split, run.epoch());
            if !is_done(self, Split::Train) && self.train_split(data)? == Flow::Stop
                || !is_done(self, Split::Valid) && self.valid_split(data)? == Flow::Stop
            {
                break;
            }
            self.end_epoch()?;
        }
        // Before the others leave, so that one of them can write it if the first rank dies.
        self.saver.checkpointer.close(&self.group)?;
        self.must_stop();
        share_reason_to_stop(&self.group, self.events.interrupter)?;
        elastic::finish(self.driver.stepper)
    }

    fn is_between_epochs(&self) -> bool {
        self.position.item == 0
            && !self
                .outputs
                .recorder
                .has_merged(&Split::Train, self.epoch())
    }

    /// Does what is due before an epoch, or nothing if that is under way.
    fn between_epochs(&mut self) -> Result<Flow> {
        let epoch = self.position.epoch;
        let mut is_last = epoch >= self.epochs;
        if epoch > 0 && self.is_between_epochs() {
            let own = self.review.up_to(epoch, &self.driver.learner.model());
            let verdicts = gather(self.group.host(), "early stopping", &own)?;
            if verdicts.contains(&true) {
                let joiners = &self.driver.stepper.joiners;
                joiners.turn_away_if_differing(&self.group, "when it stops early", own)?;
                is_last = true;
            }
            (self.saver).save_between_epochs(
                &mut self.driver,
                &mut self.events,
                self.position,
                is_last,
            )?;
        }
        Ok(if is_last { Flow::Stop } else { Flow::Continue })
    }

    fn train_split(&mut self, data: DataSplit) -> Result<Flow> {
        let share = self
            .loaders
            .share(data, self.position, self.saver.own_items);
        let mut share = self.group.report(share)?;
        self.saver.dealing = self.loaders.dealing;
        let mut batches = self.loaders.batches(&mut share);
        let every = self.settings.checkpoint_every;
        (self.events).begin_training((self.position, data.train_items), every > 0)?;
        self.log.begin_training(data.train_items);
        let mut is_checkpoint_due = false;
        loop {
            let own = self.load_step(&mut batches);
            let roll_call = self.roll_call(&own, self.accumulation)?;
            let has_failed = roll_call.stop && self.share_reason_to_stop()?;
            let is_over = roll_call.totals.is_empty();
            // Before any checkpoint, since the metrics' own values of the split cannot be saved.
            if is_over && !has_failed {
                self.end_training_split(&batches)?;
            }
            if roll_call.stop {
                return self.stop(has_failed);
            }
            if std::mem::take(&mut is_checkpoint_due) {
                self.save_step()?;
            }
            if is_over {
                return Ok(Flow::Continue);
            }
            match self.step(own, &roll_call, &mut batches, data) {
                // The signal came just after the roll call.
                Err(Error::Stopped { .. }) => {
                    self.must_stop();
                    let has_failed = self.share_reason_to_stop()?;
                    return self.stop(has_failed);
                }
                Ok(false) => batches.rewind(),
                taken => {
                    let steps = self.driver.stepper.progress.steps;
                    is_checkpoint_due = taken? && every > 0 && steps.is_multiple_of(every);
                }
            }
            if is_checkpoint_due && self.position.item != data.train_items {
                is_checkpoint_due = false;
                self.save_step()?;
            }
        }
    }

    /// This rank's batches of the next step.
    fn load_step(&self, batches: &mut Batches<<M as TrainStep>::Input>) -> Vec<OwnBatch<M>> {
        batches.keep_from_here();
        let weigh = |(input, items): (_, usize)| {
            let weight = self.settings.batch_weight.as_ref();
            let weight = weight.map_or(items as f64, |weight| weight(&input));
            (Batch::new(input, weight), items)
        };
        let next = |index| batches.next(|| self.driver.stepper.reseed_for_loading(index));
        let own = (0..self.accumulation).map_while(next);
        let own = own.map(|batch| batch.map(weigh));
        own.collect::<Result<Vec<_>, _>>().unwrap_or_else(|error| {
            self.events.interrupter.fail(error);
            Vec::new()
        })
    }

    /// Returns whether the step was taken. If not, it has to be taken again.
    fn step(
        &mut self,
        own: Vec<OwnBatch<M>>,
        roll_call: &RollCall,
        batches: &mut Batches<<M as TrainStep>::Input>,
        data: DataSplit,
    ) -> Result<bool> {
        (self.loaders).announce(own.first().map_or(0, |it| it.1), self.accumulation)?;
        self.loaders.watch(batches);
        let own = (own, batches.can_rewind());
        let spare = || batches.spare().or_else(|| self.loaders.train.spare());
        let Some(taken) = self.driver.step(own, roll_call, spare)? else {
            return Ok(false);
        };
        let (start, twins) = (self.position, taken.twins);
        self.position.item += roll_call.totals.iter().map(|it| it.items).sum::<usize>();
        let own_items: usize = taken.outputs.iter().map(|it| it.items).sum();
        self.saver.own_items = self.saver.own_items.map(|items| items + own_items);

        let statistics = self.driver.stepper.statistics.unwrap_or_default();
        let (step, rate) = (
            (taken, &*roll_call.totals),
            self.driver.learner.lr_current(),
        );
        (self.events).train_step(step, (start, data.train_items), rate, statistics)?;
        if let Some(twins) = twins {
            let model = (&self.driver.model().module, &mut *self.driver.shards);
            explain_twins(&self.group, twins, data.sharding(), batches, model)?;
        }
        let (stepper, span) = (&self.driver.stepper, (start, self.position));
        self.log.step(stepper, &mut self.events, span, own_items)?;
        Ok(true)
    }

    fn end_training_split(&mut self, batches: &Batches<<M as TrainStep>::Input>) -> Result<()> {
        self.loaders.end_epoch(batches)?;
        if self.position.item == 0 {
            return Err(Error::Mismatch(format!(
                "epoch {} has no step, because no rank's training loader gave a batch: check the \
                 data set, and that a stream starts anew for each epoch",
                self.epoch()
            )));
        }
        let items = if self.group.rank() == 0 {
            self.position.item
        } else {
            0
        };
        let merged = (self.events).merge(self.group.host(), (Split::Train, self.epoch()), items)?;
        self.outputs.recorder.commit(&merged);
        self.log.end_split(&merged);
        Ok(())
    }

    fn valid_split(&mut self, data: DataSplit) -> Result<Flow> {
        loop {
            self.events.abandon_split();
            let items = self.validate(data)?;
            if self.roll_call(&[], 0)?.stop {
                let has_failed = self.share_reason_to_stop()?;
                return self.stop(has_failed);
            }
            let split = (Split::Valid, self.epoch());
            let merged = self.events.merge(self.group.host(), split, items)?;
            if self.split_validation && !data.valid_is_sharded && !merged.partial.is_empty() {
                self.split_validation = false;
                self.settings.warn_once_for_all(&format!(
                    "{:?} cannot be merged from the ranks' values, so the first rank validates \
                     alone, which takes time: see `with_merge` and `with_portable_outputs`",
                    Vec::from_iter(merged.partial.keys())
                ));
                continue;
            }
            self.outputs.recorder.commit(&merged);
            self.log.end_split(&merged);
            return Ok(Flow::Continue);
        }
    }

    /// Returns the number of items that this rank has had.
    fn validate(&mut self, data: DataSplit) -> Result<usize> {
        let (stepper, recorder) = (&self.driver.stepper, &self.outputs.recorder);
        let share = self.loaders.validation_share(data, self.split_validation);
        let share = self.group.report(share)?;
        stepper.reseed_between_steps();
        let is_cut = self.split_validation && !data.valid_is_sharded;
        (self.events.valid).begin(recorder, is_cut || data.valid_is_sharded)?;
        let validation = Validation {
            group: &self.group,
            model: self.driver.model().module.valid(),
            weight: self.settings.valid_batch_weight.as_deref(),
            epoch: self.position.epoch,
            extent: (
                self.loaders.valid.len(),
                if is_cut { self.group.world_size() } else { 1 },
            ),
        };
        let interrupter = self.events.interrupter;
        validation.run((share, self.driver.shards), &mut self.events, || {
            is_interrupted(interrupter, stepper, recorder)
        })
    }

    fn end_epoch(&mut self) -> Result<()> {
        if self.settings.config.check_every > 0 {
            self.driver.check_replicas()?;
        }
        self.events.end_epoch(self.epoch());
        (self.position, self.saver.own_items) = (Position::at_epoch(self.epoch()), Some(0));
        Ok(())
    }

    /// For a step with `room` for so many micro-batches.
    fn roll_call(&mut self, own: &[OwnBatch<M>], room: usize) -> Result<RollCall> {
        let stop = self.must_stop();
        RollCall::take(&self.driver, self.position, (own, room), stop)
    }

    fn save_step(&mut self) -> Result<()> {
        (self.saver).save_step(&mut self.driver, &mut self.events, self.position)
    }

    /// Returns whether it is a failure.
    fn share_reason_to_stop(&mut self) -> Result<bool> {
        self.saver.settle(&self.group, self.position)?;
        self.driver.stepper.answer_signals();
        share_reason_to_stop(&self.group, self.events.interrupter)
    }

    fn stop(&mut self, has_failed: bool) -> Result<Flow> {
        if !has_failed && self.settings.checkpoint_every > 0 {
            self.save_step()?;
        }
        Ok(Flow::Stop)
    }

    fn recover(&mut self, error: Error) -> Result<()> {
        let recorder = &self.outputs.recorder;
        let mut terms = self.loaders.terms(self.group.is_joining());
        terms.extend(self.settings.terms(self.epochs, self.accumulation));
        let rate = Some(self.driver.rate().base());
        let mut adopted = LearnerState {
            terms,
            learner: self.driver.learner,
            shards: self.driver.shards,
            store: self.events.store,
            run: Some(RunState {
                position: self.position,
                history: recorder.history(),
                split_validation: self.split_validation,
                dealing: self.saver.dealing,
                rate,
                habit: self.driver.habit,
                ..RunState::default()
            }),
        };
        let own = Survivor {
            stepper: self.driver.stepper,
            state: &mut adopted,
            checkpointer: Some(&mut self.saver.checkpointer),
            failed_call: None,
        };
        elastic::recover(own, error.clone())?;

        let run = adopted.run.ok_or_else(|| {
            Error::State("the running job does not use the Learner: start the same program".into())
        })?;
        self.outputs.first_rank.update(&self.group);
        // A rank that has only now become the first had no log when it met the error.
        tracing::info!(position = ?run.position, "regrouped, because {error}");
        // Merging a split may have failed here, and not on the rank whose state this is.
        self.events.flush();
        for split in [Split::Train, Split::Valid] {
            recorder.commit_from(&run.history, split, self.epoch());
        }
        if run.position.epoch != self.position.epoch {
            self.events.abandon_split();
        }
        recorder.set_history(run.history);
        (self.position, self.split_validation) = (run.position, run.split_validation);
        (self.saver.dealing, self.driver.habit) = (run.dealing, run.habit);
        self.driver.adopted_rate = run.rate;
        self.saver.own_items = (run.position.item == 0).then_some(0);
        Ok(())
    }

    fn must_stop(&mut self) -> bool {
        let has_failed = self.saver.checkpointer.writer().has_failed();
        is_interrupted(
            self.events.interrupter,
            self.driver.stepper,
            &self.outputs.recorder,
        ) || has_failed
    }

    /// The epoch under way, from 1 as Burn counts.
    fn epoch(&self) -> usize {
        self.position.epoch + 1
    }
}
