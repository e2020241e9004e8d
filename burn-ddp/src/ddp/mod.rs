//! What a training loop talks to: the wrapper, its loader and its log.

#[cfg(feature = "train")]
mod loader;
mod log;
mod trainer;

use std::fmt;
use std::sync::{Arc, Mutex};

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp_gloo::internal::RunReport;

use crate::checkpoint::parts::{CustomLoop, SecondStepper, SharedNames};
use crate::checkpoint::{Checkpointer, Resume, Start, name_of_step};
use crate::comm::size_thread_pool;
use crate::elastic::{self, Survivor};
use crate::params::{AnyModel, Model};
use crate::step::{Findings, MicroBatchKind, Stepper, Strategy, View};
use crate::strategy::sharded::Shards;
use crate::strategy::{Replicated, built_in_hook};
use crate::support::warn;
use crate::{
    Batch, CheckpointConfig, CommHook, CurrentBatch, DdpConfig, Error, HookState, Position,
    ProcessGroup, Result, Shard, StepStatistics, TrainingState,
};
#[cfg(feature = "train")]
pub use loader::StepLoader;
pub use log::ProgressLog;
pub use trainer::Trainer;

/// Keeps one model's replicas identical while they train on different data.
///
/// It puts nothing into the model, so after it is dropped the model can train alone or under
/// another group.
pub struct Ddp {
    pub(crate) stepper: Stepper,
    names: Arc<SharedNames>,
    /// Made by [`resume`](Self::resume).
    checkpointer: Option<Checkpointer>,
    /// The call that last returned an error.
    failed_call: Option<&'static str>,
    /// Whether a signal stopped the last step. The launcher then counts the job as unfinished.
    was_stopped: bool,
    /// Only a [`Trainer`]'s has any.
    pub(crate) shards: Shards,
}

impl Ddp {
    /// Checks that all ranks hold the same model and settings, then gives them rank 0's
    /// parameters and buffers. Every rank makes this call.
    ///
    /// From here on, the device's random stream is seeded anew for each rank and step, from a
    /// number drawn from rank 0's stream. So seed the device once, before this call.
    ///
    /// In a group that [recovers](Self::recover), the loss of a rank during this call is returned
    /// by the first step.
    pub fn new<M: Module>(
        group: &ProcessGroup,
        mut model: M,
        config: DdpConfig,
    ) -> Result<(Self, M)> {
        size_thread_pool();
        let ddp = refuse_to_shard(&config).and_then(|()| Self::start(group, &mut model, config));
        Ok((group.report(ddp)?, model))
    }

    fn start<M: Module>(group: &ProcessGroup, model: &mut M, config: DdpConfig) -> Result<Self> {
        Ok(Self {
            stepper: start(group, &mut Model::new(model), config, None)?,
            names: SharedNames::register(group, model),
            checkpointer: None,
            failed_call: None,
            was_stopped: false,
            shards: Shards::none(group),
        })
    }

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
        let (scale, openings) = (1.0, None);
        let (kind, model) = (
            MicroBatchKind::Last { scale, openings },
            &mut Model::new(model),
        );
        let result = (self.micro_batch(kind, model, batch, body))
            .and_then(|mut it| self.stepper.end_step(model, &mut it, None).map(|()| it));
        self.report_a_stop(result.as_ref().err());
        self.outcome_of("step", result)
    }

    /// A step over any number of micro-batches, whose `body` returns a value, such as the loss,
    /// beside its gradients. It [accumulates](Self::accumulate) all but the last.
    ///
    /// Returns the step's gradients, and this rank's values, each with the weight of its batch, as
    /// [`ProcessGroup::weighted_mean`] takes them. Those of batches with no weight are left out.
    pub fn step_with<M: Module, T, V>(
        &mut self,
        model: &mut M,
        batches: impl IntoIterator<Item = Batch<T>>,
        mut body: impl FnMut(&M, T) -> (GradientsParams, V),
    ) -> Result<(GradientsParams, Vec<(V, f64)>)> {
        let (mut batches, mut values) = (batches.into_iter(), Vec::new());
        let mut batch = batches.next().unwrap_or_else(Batch::empty);
        loop {
            let weight = batch.weight();
            let body = |model: &M, item| {
                let (gradients, value) = body(model, item);
                values.extend((weight > 0.0).then_some((value, weight)));
                gradients
            };
            match batches.next() {
                Some(next) => self.accumulate(model, std::mem::replace(&mut batch, next), body)?,
                None => return Ok((self.step_on(model, batch, body)?, values)),
            }
        }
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
        let (kind, model) = (MicroBatchKind::Earlier, &mut Model::new(model));
        let result = self.micro_batch(kind, model, batch, body);
        self.report_a_stop(result.as_ref().err());
        result.map(drop)
    }

    fn micro_batch<M: Module, T>(
        &mut self,
        kind: MicroBatchKind,
        model: &mut Model<M>,
        batch: Batch<T>,
        body: impl FnOnce(&M, T) -> GradientsParams,
    ) -> Result<GradientsParams> {
        let weight = batch.weight();
        let body = |model: &M, item| CurrentBatch::during(weight, || body(model, item));
        let (gradients, findings) =
            (self.stepper).micro_batch((kind, View::Loop), model, batch, body)?;
        self.warn_of_twins(findings);
        Ok(gradients)
    }

    fn warn_of_twins(&self, findings: Findings) {
        if let Some((first, second)) = findings.twins.filter(|_| self.stepper.group.rank() == 0) {
            warn(&format!(
                "ranks {first} and {second} got identical first batches, to judge by their \
                 gradients. If that lasts, one of them adds nothing: deal the items out with a \
                 `Sampler`, or seed each rank's data by its rank"
            ));
        }
    }

    /// Sends gradients through `hook`, in place of [`DdpConfig::compression`]. Every rank sets
    /// the same kind of hook, between the same two steps.
    pub fn set_hook(&mut self, hook: impl CommHook) {
        self.stepper.strategy = strategy(&self.stepper.config, Some(Box::new(hook)));
        // Before the first step, any state is from a checkpoint and meant for this hook.
        if self.stepper.statistics.is_some() {
            self.stepper.progress.hook_state = HookState::default();
        }
    }

    /// The number of steps taken.
    pub fn steps(&self) -> u64 {
        self.stepper.progress.steps
    }

    /// Where the time of the last step went, the norm of its gradients and its loss scale. `None`
    /// before the first. It does not communicate.
    pub fn statistics(&self) -> Option<StepStatistics> {
        self.stepper.statistics
    }

    /// Checks now that all ranks hold the same bits, as steps do by themselves every
    /// [`DdpConfig::check_every`]. Ranks on different hardware take rank 0's parameters first.
    /// Every rank makes this call.
    pub fn check_replicas<M: Module>(&mut self, model: &mut M) -> Result<()> {
        let result = elastic::check(&self.stepper, &mut Model::new(model));
        self.outcome_of("check", result)
    }

    /// Opens a folder for checkpoints, and loads the latest into `model` and `state` if `config`
    /// says so. [`steps`](Self::steps) then tells where training stands. Every rank makes this
    /// call, once, before the first step. One rank that has the files is enough, and the world
    /// size may have changed.
    ///
    /// In a group that [recovers](Self::recover), it gets past the loss of a rank by itself, and a
    /// joiner gets the running job's state.
    ///
    /// After an error, `model` and `state` may be partly loaded: make them anew before you go on.
    pub fn resume<M: Module>(
        &mut self,
        config: CheckpointConfig,
        model: &mut M,
        state: &mut [&mut dyn TrainingState],
    ) -> Result<()> {
        let misuse = match (&self.checkpointer, config.keep) {
            (Some(_), _) => Some("call `Ddp::resume` or `Trainer::resume` only once"),
            (_, 0) => Some("`with_keep` needs at least one checkpoint"),
            _ => None,
        };
        if let Some(advice) = misuse {
            return (self.stepper.group).report(Err(Error::Usage(advice.into())));
        }
        let start = Start {
            resume: if config.resume {
                Resume::Latest
            } else {
                Resume::Nothing
            },
            run_name: config.run_name,
        };
        let is_sharded = self.shards.is_on();
        self.checkpointer = Some(Checkpointer::new(config.folder, config.keep, is_sharded));
        while let Err(error) = self.begin_run(&start, model, state) {
            if let Err(error) = self.recover(error, model, state) {
                // It lets the folder go, and the call can be made again.
                self.checkpointer = None;
                return Err(error);
            }
        }
        Ok(())
    }

    fn begin_run<M: Module>(
        &mut self,
        start: &Start,
        model: &mut M,
        state: &mut [&mut dyn TrainingState],
    ) -> Result<()> {
        self.stepper.ensure_started()?;
        let (stepper, names) = (&mut self.stepper, &*self.names);
        if let Some(checkpointer) = self.checkpointer.as_mut().filter(|it| it.run.is_none()) {
            let state = &mut CustomLoop {
                model,
                state,
                names,
                shards: self.shards.if_on(),
            };
            if checkpointer.begin(stepper, state, start)?.is_some() {
                stepper.buffers.mark_synced(&Model::new(state.model))?;
            }
            checkpointer.settle(&stepper.group)?;
        }
        Ok(())
    }

    /// Writes a checkpoint of `model`, `state` and this wrapper's own state to the folder that
    /// [`resume`](Self::resume) opened. Every rank makes this call, between two steps. When it
    /// returns, the files are whole, or every rank has the same error.
    pub fn save<M: Module>(
        &mut self,
        model: &M,
        state: &mut [&mut dyn TrainingState],
    ) -> Result<()> {
        self.save_in_background(model, state)?;
        let group = &self.stepper.group;
        let result = (self.checkpointer.iter_mut()).try_for_each(|it| it.settle(group));
        self.outcome_of("save", result)
    }

    /// Like [`save`](Self::save), but returns once the state is copied. If writing fails, every
    /// rank gets the error from the next save, or from [`finish`](Self::finish).
    pub fn save_in_background<M: Module>(
        &mut self,
        model: &M,
        state: &mut [&mut dyn TrainingState],
    ) -> Result<()> {
        let (stepper, names, model) = (&self.stepper, &*self.names, &mut model.clone());
        let name = name_of_step(self.steps());
        let result = stepper.ensure_started().and_then(|()| {
            let advice = "call `Ddp::resume` or `Trainer::resume` before the first step, to say \
                          where checkpoints go";
            let checkpointer = (self.checkpointer.as_mut()).ok_or(Error::Usage(advice.into()))?;
            let state = &mut CustomLoop {
                model,
                state,
                names,
                shards: self.shards.if_on(),
            };
            checkpointer.save(stepper, state, &name, Position::default())
        });
        // A resumed run draws from this same stream.
        stepper.reseed_between_steps();
        let result = stepper.group.report(result);
        self.outcome_of("save", result)
    }

    /// This wrapper's step count, seed and hook state, for the list of another `Ddp`. So one
    /// checkpoint covers two models, such as a GAN's.
    pub fn as_state(&mut self) -> impl TrainingState {
        SecondStepper(&mut self.stepper)
    }

    /// Goes on after a step, or another call on the group, returned `error`: forms a new group
    /// from the ranks that are left or joining, and gives all the `model` and `state` of the most
    /// advanced. Every rank makes this call, with the same kinds of state in the same order.
    ///
    /// Update all of the state right after a step succeeds, with no collective call in between,
    /// and end the loop with [`finish`](Self::finish).
    ///
    /// It needs [`GroupConfig::min_ranks`](crate::GroupConfig::min_ranks). An error that a new
    /// group would not cure is returned as it is. One `Ddp` for each group can recover.
    pub fn recover<M: Module>(
        &mut self,
        mut error: Error,
        model: &mut M,
        state: &mut [&mut dyn TrainingState],
    ) -> Result<()> {
        self.stepper.roll_back(&mut Model::new(model));
        loop {
            let names = &*self.names;
            let own = Survivor {
                stepper: &mut self.stepper,
                state: &mut CustomLoop {
                    model,
                    state,
                    names,
                    shards: self.shards.if_on(),
                },
                checkpointer: self.checkpointer.as_mut(),
                failed_call: self.failed_call.take(),
            };
            elastic::recover(own, error)?;
            match self.make_up_for_a_lost_checkpoint(model, state) {
                Ok(()) => return Ok(()),
                Err(next) => error = next,
            }
        }
    }

    fn make_up_for_a_lost_checkpoint<M: Module>(
        &mut self,
        model: &M,
        state: &mut [&mut dyn TrainingState],
    ) -> Result<()> {
        let Some(checkpointer) = self.checkpointer.as_mut().filter(|it| it.run.is_some()) else {
            return Ok(());
        };
        checkpointer.settle(&self.stepper.group)?;
        match checkpointer.last_was_lost() {
            true => self.save(model, state),
            false => Ok(()),
        }
    }

    /// Ends a loop that [recovers](Self::recover): waits until every rank has taken the last step.
    /// Otherwise a rank could leave with a step that failed on the others, and they would take it
    /// again without it. Pass an error to `recover`, and go back into the loop.
    ///
    /// Any loop may call it, on every rank. Through NCCL it waits for every rank's GPU, and returns
    /// a failure of the last steps that would otherwise show only when a tensor is read. It also
    /// waits for a checkpoint that is being written.
    pub fn finish(&mut self) -> Result<()> {
        let group = &self.stepper.group;
        let result = (self.stepper.ensure_started())
            .and_then(|()| {
                self.checkpointer
                    .iter_mut()
                    .try_for_each(|it| it.close(group))
            })
            .and_then(|()| elastic::finish(&self.stepper));
        self.outcome_of("finish", result)
    }

    fn report_a_stop(&mut self, error: Option<&Error>) {
        match error {
            Some(stop @ Error::Stopped { .. }) => {
                self.was_stopped = true;
                RunReport::Stopped(stop.to_string()).send();
            }
            None if std::mem::take(&mut self.was_stopped) => RunReport::Succeeded.send(),
            _ => {}
        }
    }

    fn outcome_of<T>(&mut self, call: &'static str, result: Result<T>) -> Result<T> {
        self.failed_call = result.is_err().then_some(call);
        result
    }
}

/// For where the user, or Burn's Learner, holds the model and the optimizer.
pub(crate) fn refuse_to_shard(config: &DdpConfig) -> Result<()> {
    match config.shard {
        Shard::None => Ok(()),
        shard => Err(Error::Usage(format!(
            "the setting `shard` is `{shard}`, so the model and its optimizer go into a `Trainer`: \
             use that in place of `Ddp`, or pass it to the Learner's `launch_trainer`"
        ))),
    }
}

/// The strategy that `config` asks for, with the user's own `hook` if there is one.
pub(crate) fn strategy(config: &DdpConfig, hook: Option<Box<dyn CommHook>>) -> Arc<dyn Strategy> {
    Arc::new(Replicated {
        bucket_bytes: config.bucket_bytes,
        is_users_hook: hook.is_some(),
        hook: (hook.or_else(|| built_in_hook(config.compression))).map(Mutex::new),
    })
}

/// Starts all ranks from one `model`, for a custom loop or the Learner.
pub(crate) fn start(
    group: &ProcessGroup,
    model: &mut dyn AnyModel,
    config: DdpConfig,
    hook: Option<Box<dyn CommHook>>,
) -> Result<Stepper> {
    config.validate()?;
    // This comes first, because lazy parameters draw their values when they are first read.
    let inventory = model.inventory()?;
    let device = inventory.device.clone().unwrap_or_else(|| group.device());
    if device != group.device() {
        // It would train, but most likely on Burn's default device, which is GPU 0 for all ranks.
        warn(&format!(
            "rank {}'s model is on {:?}, but its device is {:?}: make it on `group.device()`",
            group.rank(),
            device.clone().inner(),
            group.device()
        ));
    }
    let strategy = strategy(&config, hook);
    let mut stepper = Stepper::new(group, config, device, strategy)?;
    elastic::start(&mut stepper, model, inventory)?;
    Ok(stepper)
}

impl fmt::Debug for Ddp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ddp")
            .field("group", &self.stepper.group)
            .field("config", &self.stepper.config)
            .field("steps", &self.steps())
            .finish_non_exhaustive()
    }
}
