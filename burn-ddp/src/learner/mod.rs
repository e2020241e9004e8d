//! Data-parallel training with Burn's Learner.

mod data;
mod driver;
mod entry;
mod evaluator;
mod events;
mod log;
mod logging;
mod metrics;
mod outputs;
mod own_renderer;
mod records;
mod relay;
mod renderer;
mod review;
mod roll_call;
mod run;
mod saver;
mod settings;
mod start;
mod state;
mod statistics;
mod stopping;
mod validation;

use std::fmt;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::train::logger::MetricLogger;
use burn::train::metric::Metric;
use burn::train::{
    InferenceStep, Learner, LearnerModel, LearningResult, SupervisedTraining, TrainStep,
    TrainingStrategy,
};

pub use data::Sharding;
pub use evaluator::{
    DistributedEvaluation, DistributedEvaluator, DistributedEvaluatorBuilder, Evaluated,
};
pub use metrics::Merge;
pub use outputs::PortableOutput;

use crate::checkpoint::Resume;
use crate::{CommHook, DdpConfig, ProcessGroup, Trainer};
use entry::EntryPoint;
use logging::ExperimentLog;
use metrics::{Merges, Recorder};
use outputs::Courier;
use own_renderer::{has_own_renderer, no_data};
use records::Ignore;
use renderer::StandbyRenderer;
use review::KeptEpochs;
use settings::Settings;

/// Adds [`distributed`](Self::distributed) to Burn's `SupervisedTraining`.
pub trait Distributed<M: LearnerModel> {
    /// Trains across the ranks of `group`. Call it last before `launch`, with the `directory` that
    /// `SupervisedTraining::new` was given. A loader's batch size is per rank.
    ///
    /// The first rank alone shows the dashboard and writes logs and checkpoints. To that end, this
    /// replaces the checkpointers, the application logger and the training strategy. Burn hides
    /// its `gradient_checkpointing()` call from such a strategy: make the model on
    /// `device.autodiff().gradient_checkpointing()` instead.
    fn distributed(
        self,
        group: &ProcessGroup,
        directory: impl AsRef<Path>,
        config: DdpConfig,
    ) -> DistributedTraining<M>;
}

impl<M: LearnerModel> Distributed<M> for SupervisedTraining<M> {
    fn distributed(
        self,
        group: &ProcessGroup,
        directory: impl AsRef<Path>,
        config: DdpConfig,
    ) -> DistributedTraining<M> {
        crate::comm::size_thread_pool();
        DistributedTraining {
            training: self,
            directory: directory.as_ref().to_owned(),
            loggers: Vec::new(),
            merges: Merges::default(),
            settings: Settings::new(group, config),
        }
    }
}

/// A `SupervisedTraining` that runs across ranks. Every rank must set it up in the same way.
#[must_use = "nothing trains until `launch`"]
pub struct DistributedTraining<M: LearnerModel> {
    training: SupervisedTraining<M>,
    directory: PathBuf,
    loggers: Vec<Box<dyn MetricLogger>>,
    merges: Merges,
    settings: Settings<M>,
}

impl<M: LearnerModel> DistributedTraining<M> {
    /// Sends gradients through `hook`, in place of [`DdpConfig::compression`].
    pub fn with_hook(mut self, hook: impl CommHook) -> Self {
        self.settings.hook = Some(Box::new(hook));
        self
    }

    /// Sets how an ordinary Burn loader is shared out.
    pub fn with_sharding(mut self, sharding: Sharding) -> Self {
        self.settings.sharding = sharding;
        self
    }

    /// Sets whether validation is split across ranks, as it is by default, or left to the first.
    pub fn with_split_validation(mut self, enabled: bool) -> Self {
        self.settings.split_validation = enabled;
        self
    }

    /// Counts each training batch's gradient and loss by `weight`, such as its tokens, and not by
    /// its items.
    pub fn with_batch_weight(
        mut self,
        weight: impl Fn(&<M as TrainStep>::Input) -> f64 + Send + 'static,
    ) -> Self {
        self.settings.batch_weight = Some(Box::new(weight));
        self
    }

    /// Like [`with_batch_weight`](Self::with_batch_weight), for the loss in validation.
    pub fn with_valid_batch_weight(
        mut self,
        weight: impl Fn(&<M as InferenceStep>::Input) -> f64 + Send + 'static,
    ) -> Self {
        self.settings.valid_batch_weight = Some(Box::new(weight));
        self
    }

    /// With accumulation, gives the `TrainStep` the ranks' average in every micro-batch, at the
    /// cost of an exchange for each. One that is seen to edit its gradients gets this by itself.
    pub fn sync_every_micro_batch(mut self) -> Self {
        self.settings.syncs_each_micro_batch = true;
        self
    }

    /// Says how the ranks' values of a `metric` of your own make the whole set's. Without it, the
    /// ranks send each other their outputs, which is exact and slow.
    pub fn with_merge(mut self, metric: &impl Metric, merge: Merge) -> Self {
        self.merges.set(&metric.name(), Some(merge));
        self
    }

    /// Lets output types of your own travel, for the metrics that cannot be merged.
    pub fn with_portable_outputs(mut self) -> Self
    where
        <M as TrainStep>::Output: PortableOutput,
        <M as InferenceStep>::Output: PortableOutput,
    {
        self.settings.couriers = (Some(Courier::new()), Some(Courier::new()));
        self
    }

    /// Adds a metric logger, which is fed on the first rank only and gets whole-set values.
    /// One that was given to `SupervisedTraining` sees its own rank's values, on every rank.
    pub fn with_metric_logger(mut self, logger: impl MetricLogger + 'static) -> Self {
        self.loggers.push(Box::new(logger));
        self
    }

    /// Adds each step's [`StepStatistics`](crate::StepStatistics) to the training metrics.
    pub fn with_statistics(mut self) -> Self {
        self.training = self.settings.statistics.register(self.training);
        self
    }

    /// Resumes the folder's latest run from its last whole checkpoint, on whichever rank that is,
    /// or starts afresh if it has none. For a given epoch, use Burn's own `checkpoint(epoch)`.
    pub fn resume_latest(mut self) -> Self {
        self.settings.start.resume = Resume::Latest;
        self
    }

    /// Names the run. The folder's latest run is resumed if it has this name, and only then. So with
    /// a scheduler's job id, a new job starts afresh and a restarted one goes on.
    pub fn with_run_name(mut self, name: impl Into<String>) -> Self {
        self.settings.start.run_name = Some(name.into());
        self
    }

    /// Also takes a checkpoint every `steps` optimizer steps, and when training is interrupted.
    /// Only the newest of these is kept. 0, the default, takes none.
    pub fn checkpoint_every(mut self, steps: u64) -> Self {
        self.settings.checkpoint_every = steps;
        self
    }

    /// Like [`launch`](Self::launch), for the model and the optimizer of a `trainer`, which may be
    /// sharded. It must have the group and the settings that `distributed` was given. The result's
    /// `model` is the trainer.
    ///
    /// # Panics
    ///
    /// If an earlier failure has left the trainer without a model.
    pub fn launch_trainer(
        mut self,
        mut trainer: Trainer<M>,
        scheduler: impl Into<ModuleLrScheduler>,
    ) -> LearningResult<Trainer<M>> {
        let module = (trainer.module.take()).expect("this `Trainer` lost its model in a failure");
        let learner = Learner::new(module, trainer.optimizer.clone(), scheduler);
        let trainer = Arc::new(Mutex::new(trainer));
        self.settings.trainer = Some(trainer.clone());
        let result = self.launch(learner);
        let trainer = Arc::into_inner(trainer).expect("the settings end with the run");
        LearningResult {
            model: trainer.into_inner().unwrap_or_else(PoisonError::into_inner),
            renderer: result.renderer,
            interrupted: result.interrupted,
            error: result.error,
        }
    }

    /// Trains. A failure on any rank comes back in the result's `error` on all. Without one, the
    /// last checkpoint is whole by then.
    pub fn launch(self, learner: Learner<M>) -> LearningResult<M> {
        let Self {
            mut training,
            directory,
            loggers,
            merges,
            settings,
        } = self;
        let first_rank = FirstRank::default();
        first_rank.update(&settings.group);
        let blank = SupervisedTraining::new("", no_data(&settings.group), no_data(&settings.group));
        let keeps_renderer =
            first_rank.is_us() && has_own_renderer(&training, blank, SupervisedTraining::renderer);
        let prints_progress = !keeps_renderer && !io::stdout().is_terminal();
        if prints_progress || !first_rank.is_us() {
            let standby = StandbyRenderer::new(&first_rank, training.interrupter());
            training = training.renderer(Box::new(standby));
        }
        let recorder = Recorder::new(&directory, loggers, merges, &first_rank);
        let kept_epochs = KeptEpochs::default();
        training
            .with_application_logger(Some(Box::new(ExperimentLog::new(&directory, &first_rank))))
            .with_metric_logger(recorder.clone())
            // Validation is merged after it ends, so its line is drawn during the next epoch.
            .metric_train(recorder.clone())
            .with_custom_checkpointers(kept_epochs.clone(), Ignore, Ignore)
            .with_training_strategy(TrainingStrategy::Custom(Arc::new(EntryPoint::new(
                settings,
                Outputs {
                    first_rank,
                    prints_progress,
                    recorder,
                    kept_epochs,
                    checkpoint_folder: directory.join("checkpoint"),
                },
            ))))
            .launch(learner)
    }
}

impl<M: LearnerModel> fmt::Debug for DistributedTraining<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DistributedTraining")
            .field("group", &self.settings.group)
            .field("directory", &self.directory)
            .finish_non_exhaustive()
    }
}

/// What a run writes to.
#[derive(Clone)]
struct Outputs {
    first_rank: FirstRank,
    /// Whether this rank prints progress lines while it is the first.
    prints_progress: bool,
    recorder: Recorder,
    kept_epochs: KeptEpochs,
    checkpoint_folder: PathBuf,
}

/// Whether this rank is the one that shows the dashboard and writes files.
#[derive(Clone, Default)]
struct FirstRank(Arc<AtomicBool>);

impl FirstRank {
    fn is_us(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    fn update(&self, group: &ProcessGroup) {
        self.0.store(group.rank() == 0, Ordering::Relaxed);
    }
}
