//! One small program with every kind of state, as a custom loop and in the Learner.

use std::path::Path;
use std::sync::{Arc, Mutex};

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::ParamGroup;
use burn::nn::{Dropout, DropoutConfig, Linear, LinearConfig};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::train::metric::store::{Aggregate, Direction, Split};
use burn::train::metric::{AccuracyMetric, LossMetric};
use burn::train::{
    ClassificationOutput, InferenceStep, Learner, MetricEarlyStoppingStrategy, StoppingCondition,
    SupervisedTraining, TrainOutput, TrainStep,
};
use burn_ddp::{
    CheckpointConfig, Compression, Ddp, DdpConfig, Distributed, ModuleState, Position,
    ProcessGroup, SampledLoader, Sampler, TrainingState,
};
use serde::{Deserialize, Serialize};

use crate::common::models::{CLASSES, Examples, WIDTH, classify, dataset, examples};
use crate::common::{Silent, Values, on_threads, seeded, unanimous, weights};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    Loop,
    Learner,
}

pub const DRIVERS: [Driver; 2] = [Driver::Loop, Driver::Learner];

/// By default, two ranks take three epochs of three steps, and rank 1 has no item in the third.
#[derive(Clone, Copy, Debug)]
pub struct Program {
    pub driver: Driver,
    pub items: usize,
    pub batch_size: usize,
    pub epochs: usize,
    /// Of the weights and the random stream.
    pub seed: u64,
    pub sampler_seed: u64,
    pub rate: f64,
    pub is_sgd: bool,
    /// Dropout and noise in the batcher, for ranks that are processes.
    pub is_random: bool,
    pub has_power_sgd: bool,
    pub resume: bool,
    pub run_name: Option<&'static str>,
    pub save_every: u64,
    /// Saves and stops after this many steps of its own.
    pub stop_after: usize,
    /// Ends as a crash would after this many, with no last checkpoint.
    pub crash_after: usize,
    /// The rest is for the Learner only.
    pub from_epoch: Option<usize>,
    pub patience: usize,
    pub has_sampler: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trained {
    /// In a loop, followed by those of its averaged copy.
    pub weights: Vec<Values>,
    /// The items of each batch that this rank trained on.
    pub batches: Vec<Vec<usize>>,
}

pub type Outcome = Result<Trained, String>;

impl Program {
    pub fn new(driver: Driver) -> Self {
        Self {
            driver,
            items: 9,
            batch_size: 2,
            epochs: 3,
            seed: 0,
            sampler_seed: 5,
            rate: 0.05,
            is_sgd: false,
            is_random: false,
            has_power_sgd: true,
            resume: true,
            run_name: None,
            save_every: 2,
            stop_after: usize::MAX,
            crash_after: usize::MAX,
            from_epoch: None,
            patience: usize::MAX,
            has_sampler: true,
        }
    }

    /// On two threads, which must end alike. The batches are rank 0's.
    pub fn run(self, folder: &Path) -> Outcome {
        let folder = folder.to_owned();
        let outcomes = on_threads(2, move |group| self.play(&group, &folder));
        let weights = |outcome: &Outcome| outcome.clone().map(|it| it.weights).ok();
        unanimous(outcomes.iter().map(weights).collect());
        outcomes.into_iter().next().unwrap()
    }

    /// Its checkpoints are in `folder/checkpoint`.
    pub fn play(self, group: &ProcessGroup, folder: &Path) -> Outcome {
        group.device().seed(self.seed);
        let model = Net::new(self, &group.device().autodiff());
        let batches = model.batches.clone();
        let weights = match self.driver {
            Driver::Loop => self
                .in_a_loop(group, folder, model)
                .map_err(|it| it.to_string()),
            Driver::Learner => self.in_the_learner(group, folder, model),
        }?;
        let batches = batches.lock().unwrap().clone();
        Ok(Trained { weights, batches })
    }

    fn in_a_loop(
        self,
        group: &ProcessGroup,
        folder: &Path,
        model: Net,
    ) -> burn_ddp::Result<Vec<Values>> {
        let (mut optim, mut scheduler) = (self.optimizer(&model), self.scheduler());
        let (mut ddp, mut model) = Ddp::new(group, model, self.config())?;
        let (mut position, mut count) = (Position::default(), Count(0));
        let mut average = ModuleState(model.head.valid());
        macro_rules! state {
            () => {
                &mut [
                    &mut optim,
                    &mut scheduler,
                    &mut position,
                    &mut average,
                    &mut count,
                ]
            };
        }
        let mut config = CheckpointConfig::new(folder.join("checkpoint")).with_resume(self.resume);
        if let Some(name) = self.run_name {
            config = config.with_run_name(name);
        }
        ddp.resume(config, &mut model, state!())?;

        let sampler = Sampler::shuffled(self.items, self.batch_size, self.sampler_seed);
        let (device, mut taken) = (group.device().autodiff(), 0);
        loop {
            let result = if taken == self.crash_after {
                return Err(burn_ddp::Error::Usage("crash".into()));
            } else if position.epoch < self.epochs && taken < self.stop_after {
                let (batch, next) = sampler.batch_at(group, position);
                let batch = batch.map(|items| self.batch(items, &device));
                match ddp.step_on(&mut model, batch, |it, batch| {
                    TrainStep::step(it, batch).grads
                }) {
                    Ok(grads) => {
                        (model, position) = (optim.step(scheduler.step(), model, grads), next);
                        let newest = model.head.weight.val().inner();
                        average.0.weight = average.0.weight.map(|it| it * 0.9 + newest * 0.1);
                        (count.0, taken) = (count.0 + 1, taken + 1);
                        match ddp.steps().is_multiple_of(self.save_every) {
                            true => ddp.save_in_background(&model, state!()),
                            false => Ok(()),
                        }
                    }
                    Err(error) => Err(error),
                }
            } else {
                match ddp.save(&model, state!()).and_then(|()| ddp.finish()) {
                    Ok(()) => break,
                    failed => failed,
                }
            };
            if let Err(error) = result {
                ddp.recover(error, &mut model, state!())?;
            }
        }
        assert_eq!(ddp.steps(), u64::from(count.0));
        Ok(vec![weights(&model), weights(&average.0)])
    }

    fn in_the_learner(
        self,
        group: &ProcessGroup,
        folder: &Path,
        model: Net,
    ) -> Result<Vec<Values>, String> {
        let builder = || DataLoaderBuilder::new(self).batch_size(self.batch_size);
        let (items, seed) = (dataset(0..self.items), self.sampler_seed);
        let train = match self.has_sampler {
            true => SampledLoader::new(items, self, self.batch_size, seed).build(group),
            false => builder().shuffle(seed).build(items),
        };
        let patience = StoppingCondition::NoImprovementSince {
            n_epochs: self.patience,
        };
        let (loss, lowest) = (LossMetric::new(), Direction::Lowest);
        let mut training =
            SupervisedTraining::new(folder, train, builder().build(dataset(100..104)))
                .metrics((AccuracyMetric::new(), LossMetric::new()))
                .early_stopping(MetricEarlyStoppingStrategy::new(
                    &loss,
                    Aggregate::Mean,
                    lowest,
                    Split::Valid,
                    patience,
                ))
                .renderer(Box::new(Silent))
                .num_epochs(self.epochs);
        if let Some(epoch) = self.from_epoch {
            training = training.checkpoint(epoch);
        }
        let (interrupter, batches) = (training.interrupter(), model.batches.clone());
        let learner = Learner::new(model.clone(), self.optimizer(&model), self.scheduler());
        *model.after_forward.lock().unwrap() = Some(Hook(Box::new(move || {
            match batches.lock().unwrap().len() {
                taken if taken == self.stop_after => interrupter.stop(Some("enough")),
                taken if taken == self.crash_after => {
                    interrupter.fail(burn::data::dataset::DatasetError::new(
                        std::io::Error::other("crash"),
                    ));
                }
                _ => {}
            }
        })));
        let mut training = training
            .distributed(group, folder, self.config())
            .checkpoint_every(self.save_every);
        if self.resume {
            training = training.resume_latest();
        }
        if let Some(name) = self.run_name {
            training = training.with_run_name(name);
        }
        let result = training.launch(learner);
        result
            .error
            .map_or(Ok(vec![weights(&result.model)]), |it| Err(it.to_string()))
    }

    fn config(self) -> DdpConfig {
        let (rank, warmup_steps) = (1, 1);
        match self.has_power_sgd {
            true => DdpConfig::new().with_compression(Compression::PowerSgd { rank, warmup_steps }),
            false => DdpConfig::new(),
        }
    }

    /// The head has an optimizer of its own, chosen by id before the model is wrapped.
    pub fn optimizer(self, model: &Net) -> ModuleOptimizer {
        let sgd = SgdConfig::new().with_momentum(Some(MomentumConfig::new()));
        let rest = if self.is_sgd {
            sgd.init()
        } else {
            AdamConfig::new().init()
        };
        rest.with_group(
            ParamGroup::ids_from_module(model.head.clone()),
            sgd.build(),
            None,
        )
    }

    pub fn scheduler(self) -> ModuleLrScheduler {
        let schedule = ExponentialLrSchedulerConfig::new(self.rate, 0.95);
        schedule.init().unwrap()
    }
}

impl Batcher<usize, Examples> for Program {
    fn batch(&self, items: Vec<usize>, device: &Device) -> Examples {
        let mut batch = examples(&items, device);
        if self.is_random {
            batch.inputs = batch.inputs.clone() + batch.inputs.random_like(Distribution::Default);
        }
        batch
    }
}

/// State of a type that burn-ddp does not know.
struct Count(u8);

impl TrainingState for Count {
    fn save(&self) -> burn_ddp::Result<Vec<u8>> {
        Ok(vec![self.0])
    }

    fn load(&mut self, bytes: Vec<u8>) -> burn_ddp::Result<()> {
        self.0 = bytes[0];
        Ok(())
    }
}

struct Hook(Box<dyn Fn() + Send>);

impl std::fmt::Debug for Hook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Hook")
    }
}

#[derive(Module, Debug)]
pub struct Net {
    pub first: Linear,
    dropout: Dropout,
    pub head: Linear,
    #[module(skip)]
    batches: Arc<Mutex<Vec<Vec<usize>>>>,
    #[module(skip)]
    after_forward: Arc<Mutex<Option<Hook>>>,
}

impl Net {
    pub fn new(program: Program, device: &Device) -> Self {
        let model = Self {
            first: LinearConfig::new(WIDTH, 6).init(device),
            dropout: DropoutConfig::new(if program.is_random { 0.3 } else { 0.0 }).init(),
            head: LinearConfig::new(6, CLASSES).init(device),
            batches: Arc::default(),
            after_forward: Arc::default(),
        };
        seeded(model, program.seed)
    }
}

impl TrainStep for Net {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> TrainOutput<ClassificationOutput> {
        self.batches.lock().unwrap().push(examples.items.clone());
        let output = InferenceStep::step(self, examples);
        self.after_forward
            .lock()
            .unwrap()
            .iter()
            .for_each(|hook| hook.0());
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Net {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> ClassificationOutput {
        let hidden = self
            .dropout
            .forward(self.first.forward(examples.inputs).tanh());
        classify(self.head.forward(hidden), examples.labels)
    }
}
