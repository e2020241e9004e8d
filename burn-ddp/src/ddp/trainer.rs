//! A model and its optimizer in one, which is what lets them be sharded.

use std::fmt;
use std::path::Path;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::prelude::*;

use crate::checkpoint::export;
use crate::checkpoint::parts::Record;
use crate::comm::{on_any_rank, size_thread_pool};
use crate::params::{Model, Skeleton, retie};
use crate::step::ActiveMicroBatch;
use crate::strategy::sharded::{self, StepSettings};
use crate::{
    Batch, CheckpointConfig, CurrentBatch, Ddp, DdpConfig, Error, ProcessGroup, Result, Shard,
    TrainingState, backward,
};

/// Trains a model that it owns, replicated or sharded as [`DdpConfig::shard`] says. Your loop is
/// the same in every mode, and every rank makes each call.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::optim::AdamWConfig;
/// use burn::prelude::*;
/// use burn_ddp::{Batch, DdpConfig, ProcessGroup, Shard, Trainer};
///
/// let group = ProcessGroup::from_env()?;
/// let device = group.device().autodiff();
/// let (model, optim) = (LinearConfig::new(256, 256).init(&device), AdamWConfig::new().init());
/// let mut trainer = Trainer::new(&group, model, optim, DdpConfig::new().with_shard(Shard::Full))?;
///
/// let batch = Batch::new(Tensor::<2>::ones([8, 256], &device), 8.0);
/// let losses = trainer.step(1e-3, [batch], |model, x| model.forward(x).square().mean())?;
/// # assert_eq!(losses.len(), 1);
/// # Ok::<(), burn_ddp::Error>(())
/// ```
///
/// The model that a closure gets is good only inside it. There `Param::val` fetches a sharded
/// weight. Any other read of a weight that is not there finds NaN: on `flex` that is always an
/// error, and on other back ends only if a gradient reaches it.
pub struct Trainer<M> {
    pub(crate) ddp: Ddp,
    /// `None` while an optimizer has it, which can then work in place, and after a failure that
    /// may have left it half changed.
    pub(crate) module: Option<M>,
    /// It has the state of what every rank holds.
    pub(crate) optimizer: ModuleOptimizer,
}

impl<M: Module> Trainer<M> {
    /// Like [`Ddp::new`], and each rank keeps only its share. Burn makes a model's tensors when
    /// they are first read, so pass one straight from `init`, and it never exists whole.
    ///
    /// A sharded job that loses a rank in this call fails.
    pub fn new(
        group: &ProcessGroup,
        model: M,
        optimizer: ModuleOptimizer,
        config: DdpConfig,
    ) -> Result<Self> {
        size_thread_pool();
        group.report((|| {
            config.validate()?;
            if config.shard != Shard::None
                && !Record::of_optimizer(optimizer.to_record())?.is_empty()
            {
                let advice =
                    "a sharded model needs a new optimizer: load state by `Trainer::resume`";
                return Err(Error::Usage(advice.into()));
            }
            let (shards, module) = sharded::split(group, (model, &optimizer), &config)?;
            let mut skeleton = shards.skeleton(module);
            let ddp = Ddp::start(group, &mut skeleton, config)?;
            Ok(Self {
                ddp: Ddp { shards, ..ddp },
                module: Some(skeleton.module),
                optimizer,
            })
        })())
    }

    /// The step count and the statistics, and what a `StepLoader` and a `ProgressLog` take.
    pub fn ddp(&self) -> &Ddp {
        &self.ddp
    }

    /// Has `change` load weights, with any of Burn's records or stores, or freeze, unfreeze or
    /// `apply_lora`. A sharded weight has no values there, and one that is loaded goes straight to
    /// its owners. Every rank must make the same change, from the same file.
    ///
    /// Parameters keep their ids, and so their optimizer's groups and state. If a rank is lost in
    /// this call, the trainer cannot be used any more.
    pub fn modify<E: fmt::Display>(
        &mut self,
        change: impl FnOnce(M) -> Result<M, E>,
    ) -> Result<()> {
        let change = |module| change(module).map_err(|error| Error::State(error.to_string()));
        let (module, group) = (self.skeleton()?.module, self.ddp.stepper.group.clone());
        let Ddp {
            stepper,
            shards,
            names,
            ..
        } = &mut self.ddp;
        // A joiner gets the job's values later.
        let is_joining = stepper.ensure_started().is_err();
        let result = sharded::modify(shards, (module, is_joining), change).and_then(|module| {
            let mut skeleton = shards.skeleton(module);
            self.module = None;
            if stepper.config.broadcast_at_start && !is_joining {
                skeleton = group.broadcast_module(skeleton, 0)?;
                stepper.buffers.mark_synced(&Model::new(&mut skeleton))?;
            }
            names.update(&skeleton);
            self.module = Some(skeleton.module);
            Ok(())
        });
        group.report(result).map_err(|error| match error {
            // Some ranks may have made the change, so a recovery could mix two models.
            Error::Group(_) | Error::Transport(_) => {
                self.module = None;
                Error::State(format!(
                    "`Trainer::modify` cannot be recovered from: {error}"
                ))
            }
            other => other,
        })
    }

    /// Takes one optimizer step at the learning `rate`. `loss` runs forward on each of this rank's
    /// `batches`, and returns its mean loss. The result is that of one process on the union of all
    /// ranks' batches.
    ///
    /// Returns this rank's losses, each with the weight of its batch, as
    /// [`ProcessGroup::weighted_mean`] takes them. After an error, nothing has been updated.
    pub fn step<T>(
        &mut self,
        rate: impl Into<ModuleLearningRate>,
        batches: impl IntoIterator<Item = Batch<T>>,
        mut loss: impl FnMut(&M, T) -> Tensor<1>,
    ) -> Result<Vec<(Tensor<1>, f64)>> {
        let (rate, mut losses) = (rate.into(), Vec::new());
        let (group, is_sharded) = (self.ddp.stepper.group.clone(), self.ddp.shards.is_on());
        let mut body = |module: &M, (item, weight)| {
            let loss = CurrentBatch::during(weight, || loss(module, item));
            losses.extend((weight > 0.0).then(|| (loss.clone().without_autodiff(), weight)));
            let active = ActiveMicroBatch::find(&group);
            let misuse = if is_sharded && active.as_ref().is_some_and(|it| it.has_run_backward()) {
                sharded::second_backward(&group)
            } else if !loss.is_autodiff() {
                let advice = "the loss has no autodiff: make the model on `device.autodiff()`";
                Error::Usage(advice.into())
            } else if loss.is_tracked() {
                return backward(&loss, module);
            } else {
                return GradientsParams::new();
            };
            active.expect("the stepper runs this closure").fail(misuse);
            GradientsParams::new()
        };
        let batches = batches.into_iter().map(|batch| {
            let weight = batch.weight();
            batch.map(|item| (item, weight))
        });
        let gradients = self.with_skeleton(|ddp, skeleton, _| {
            if !ddp.shards.is_on() {
                let body = |it: &Skeleton<M>, item| (body(&it.module, item), ());
                return Ok(ddp.step_with(skeleton, batches, body)?.0);
            }
            let settings = StepSettings {
                rate: rate.clone(),
                scale: 1.0,
                shows_gradients: false,
            };
            let (parts, model) = (
                (&mut ddp.stepper, &mut ddp.shards),
                &mut Model::new(skeleton),
            );
            let result = sharded::step(parts, model, (batches.collect(), settings), body);
            ddp.report_a_stop(result.as_ref().err());
            let (gradients, findings) = ddp.outcome_of("step", result)?;
            ddp.warn_of_twins(findings);
            Ok(gradients)
        })?;
        self.module = (self.module.take()).map(|it| self.optimizer.step(rate, it, gradients));
        Ok(losses)
    }

    /// Runs `forward` on the model's `valid()` form for each of this rank's `batches`. Ranks may
    /// have different numbers of them, or none.
    pub fn evaluate<T, V>(
        &mut self,
        batches: impl IntoIterator<Item = T>,
        mut forward: impl FnMut(&M, T) -> V,
    ) -> Result<Vec<V>> {
        let (module, shards) = (self.started()?.module.valid(), &mut self.ddp.shards);
        let (mut batches, mut values) = (batches.into_iter().fuse(), Vec::new());
        loop {
            let batch = batches.next();
            // This may be inside another trainer's step.
            shards.group.align();
            if on_any_rank(shards.group.host(), "evaluation", [batch.is_some()])? == [false] {
                return Ok(values);
            }
            values.extend(sharded::lend(shards, &module, |it| {
                batch.map(|batch| forward(it, batch))
            })?);
        }
    }

    /// Has the first rank write the model to one file, which Burn's `load_file` reads. No rank
    /// holds more than its share and one tensor meanwhile.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        let result = export(&self.ddp.shards, &self.started()?, path.as_ref());
        self.ddp.stepper.group.report(result)
    }

    /// The whole model, on every rank, which needs the memory for it.
    pub fn gather(&self) -> Result<M> {
        let result = sharded::whole_model(&self.ddp.shards, self.started()?.module);
        self.ddp.stepper.group.report(result.map(retie))
    }

    /// The [`digest`](crate::digest) of the whole model.
    pub fn digest(&self) -> Result<String> {
        let result = sharded::digest(&self.ddp.shards, &self.started()?);
        self.ddp.stepper.group.report(result)
    }

    /// As [`Ddp::resume`], with the optimizer in front of `state`. The checkpoint may be of any
    /// world size and any [`Shard`], if each of its files is in some rank's folder.
    pub fn resume(
        &mut self,
        config: CheckpointConfig,
        state: &mut [&mut dyn TrainingState],
    ) -> Result<()> {
        self.with_state(state, |ddp, model, state| ddp.resume(config, model, state))
    }

    /// As [`Ddp::save`]. Each rank writes its own share.
    pub fn save(&mut self, state: &mut [&mut dyn TrainingState]) -> Result<()> {
        self.with_state(state, |ddp, model, state| ddp.save(model, state))
    }

    /// As [`Ddp::save_in_background`]. Each rank copies its share first.
    pub fn save_in_background(&mut self, state: &mut [&mut dyn TrainingState]) -> Result<()> {
        self.with_state(state, |ddp, model, state| {
            ddp.save_in_background(model, state)
        })
    }

    /// As [`Ddp::recover`], and the new group shares the model out again. If every copy of a share
    /// is gone, the error says so.
    pub fn recover(&mut self, error: Error, state: &mut [&mut dyn TrainingState]) -> Result<()> {
        self.with_state(state, |ddp, model, state| ddp.recover(error, model, state))
    }

    /// As [`Ddp::finish`].
    pub fn finish(&mut self) -> Result<()> {
        self.ddp.finish()
    }

    fn skeleton(&self) -> Result<Skeleton<M>> {
        let lost =
            || Error::Usage("this `Trainer` lost its model in a failure: make a new one".into());
        Ok((self.ddp.shards).skeleton(self.module.clone().ok_or_else(lost)?))
    }

    fn started(&self) -> Result<Skeleton<M>> {
        self.ddp.stepper.ensure_started()?;
        self.ddp.stepper.group.align();
        (self.ddp.stepper.group).report(self.ddp.shards.ensure_shared_out())?;
        self.skeleton()
    }

    fn with_skeleton<T>(
        &mut self,
        call: impl FnOnce(&mut Ddp, &mut Skeleton<M>, &mut ModuleOptimizer) -> Result<T>,
    ) -> Result<T> {
        let mut skeleton = self.skeleton()?;
        let result = call(&mut self.ddp, &mut skeleton, &mut self.optimizer);
        self.module = Some(skeleton.module);
        result
    }

    fn with_state(
        &mut self,
        state: &mut [&mut dyn TrainingState],
        call: impl FnOnce(&mut Ddp, &mut Skeleton<M>, &mut [&mut dyn TrainingState]) -> Result<()>,
    ) -> Result<()> {
        self.with_skeleton(|ddp, skeleton, optimizer| {
            let mut all: Vec<&mut dyn TrainingState> = vec![optimizer];
            all.extend(
                state
                    .iter_mut()
                    .map(|it| &mut **it as &mut dyn TrainingState),
            );
            call(ddp, skeleton, &mut all)
        })
    }
}

impl<M> fmt::Debug for Trainer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Trainer").field(&self.ddp).finish()
    }
}
