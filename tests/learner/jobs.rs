//! A Learner job with many settings, and the same job in plain Burn.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::train::metric::store::{Aggregate, Direction, Split};
use burn::train::metric::{
    AurocMetric, ClassReduction, LearningRateMetric, LossMetric, NumericEntry, PerplexityMetric,
    PrecisionMetric,
};
use burn::train::{
    ClassificationOutput, InferenceStep, Interrupter, Learner, MetricEarlyStoppingStrategy,
    StoppingCondition, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_ddp::{
    CurrentBatch, DdpConfig, Distributed, Merge, ProcessGroup, SampledLoader, Shard, Sharding,
    Trainer,
};

use crate::common::models::{Classifier, Examples, dataset, examples};
use crate::common::{Values, gradients, noise, weights};
use crate::scripted::Scripted;
use crate::user_metrics::WorstLoss;
use crate::{Loader, Model, mlp, trained, training};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Burn {
        workers: usize,
        seed: Seed,
    },
    Sampled {
        workers: usize,
    },
    /// It claims to have so many items.
    Stream(usize),
    OwnShards,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seed {
    None,
    Same,
    ByRank,
}

/// What the `TrainStep` does to its gradients.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit {
    None,
    /// Clamps the values, whatever they are.
    Clamp,
    /// Scales them if their norm is over this, and else leaves them alone.
    ClipOver(f64),
    /// Returns none if their norm is over this.
    SkipOver(f64),
    /// Returns none for a batch with an item that is a multiple of this.
    DropAt(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub source: Source,
    pub items: usize,
    pub is_sorted: bool,
    pub batch_size: usize,
    pub accumulation: usize,
    /// An item then has 1 to 3 rows, as a text has tokens.
    pub is_weighted: bool,
    pub edit: Edit,
    /// Adds the metrics that cannot be merged.
    pub has_rankings: bool,
    pub declares_merge: bool,
    pub epochs: usize,
    pub patience: usize,
    pub valid_items: usize,
    pub saves_steps: bool,
    /// Whether the first run has one rank, and so leaves the loader as it is.
    pub began_alone: bool,
    /// With one, the job is launched with a `Trainer`.
    pub shard: Option<Shard>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            source: Source::Burn {
                workers: 0,
                seed: Seed::Same,
            },
            items: 24,
            is_sorted: false,
            batch_size: 2,
            accumulation: 1,
            is_weighted: false,
            edit: Edit::None,
            has_rankings: false,
            declares_merge: true,
            epochs: 2,
            patience: 9,
            valid_items: 5,
            saves_steps: false,
            began_alone: false,
            shard: None,
        }
    }
}

/// By step, the items of each micro-batch.
pub type Steps = Vec<Vec<Vec<usize>>>;

#[derive(Debug, Default)]
struct Diary {
    steps: Steps,
    under_way: Vec<Vec<usize>>,
    stop: Option<(usize, Stop)>,
}

struct Stop(Interrupter);

impl std::fmt::Debug for Stop {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Stop")
    }
}

#[derive(Module, Debug)]
pub struct Editor {
    inner: Classifier,
    #[module(skip)]
    edit: Edit,
    #[module(skip)]
    diary: Arc<Mutex<Diary>>,
}

impl Model for Editor {}

impl Editor {
    fn apply(&self, grads: &mut GradientsParams, edit: impl Fn(Tensor<1>) -> Tensor<1>) {
        struct Each<'a, F>(&'a mut GradientsParams, F);
        impl<F: Fn(Tensor<1>) -> Tensor<1>> burn::module::ModuleVisitor for Each<'_, F> {
            fn visit_float<const D: usize>(&mut self, param: &burn::module::Param<Tensor<D>>) {
                if let Some(it) = self.0.remove::<D>(param.id) {
                    let shape = it.shape();
                    (self.0).register::<D>(param.id, self.1(it.reshape([-1])).reshape(shape));
                }
            }
        }
        self.visit(&mut Each(grads, edit));
    }
}

impl TrainStep for Editor {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> TrainOutput<ClassificationOutput> {
        let mut items = examples.items.clone();
        items.sort();
        items.dedup();
        let mut output = TrainStep::step(&self.inner, examples);
        match self.edit {
            Edit::Clamp => self.apply(&mut output.grads, |it| it.clamp(-0.1, 0.1)),
            Edit::ClipOver(limit) | Edit::SkipOver(limit) => {
                let all = gradients(self, &output.grads).into_values().flatten();
                let norm = all.map(|it| it * it).sum::<f64>().sqrt();
                if norm > limit && self.edit == Edit::SkipOver(limit) {
                    output.grads = GradientsParams::new();
                } else if norm > limit {
                    self.apply(&mut output.grads, |it| it * (limit / norm));
                }
            }
            Edit::DropAt(each) if items.iter().any(|it| it % each == 0) => {
                output.grads = GradientsParams::new();
            }
            _ => {}
        }
        // A step that is taken again runs its batches again.
        let under_way = &mut self.diary.lock().unwrap().under_way;
        if !CurrentBatch::get().is_some_and(CurrentBatch::is_replay) && !under_way.contains(&items)
        {
            under_way.push(items);
        }
        output
    }

    fn optimize(
        self,
        optim: &mut ModuleOptimizer,
        rate: ModuleLearningRate,
        grads: GradientsParams,
    ) -> Self {
        // A sharded run tries this once, at a rate that no job has.
        if rate.base() == 1.0 {
            return optim.step(rate, self, grads);
        }
        let mut diary = self.diary.lock().unwrap();
        let step = std::mem::take(&mut diary.under_way);
        diary.steps.push(step);
        if let Some((_, stop)) = diary.stop.as_ref().filter(|it| it.0 == diary.steps.len()) {
            stop.0.stop(Some("enough"));
        }
        drop(diary);
        optim.step(rate, self, grads)
    }
}

impl InferenceStep for Editor {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> ClassificationOutput {
        self.inner.classify(examples)
    }
}

impl Batcher<usize, Examples> for Setup {
    fn batch(&self, items: Vec<usize>, device: &Device) -> Examples {
        let rows = |&item: &usize| vec![item; if self.is_weighted { 1 + item % 3 } else { 1 }];
        examples(&Vec::from_iter(items.iter().flat_map(rows)), device)
    }
}

/// How one rank's run went.
#[derive(Debug)]
pub struct Outcome {
    pub steps: Steps,
    pub weights: Values,
    pub was_interrupted: bool,
}

impl Setup {
    /// The training items, from 1.
    pub fn order(self) -> Vec<usize> {
        let mut items = Vec::from_iter(1..=self.items);
        items.sort_by_key(|&item| self.is_sorted && noise(item as u64, 1)[0] > 0.0);
        items
    }

    fn valid(self, batch_size: usize) -> Loader {
        let builder = DataLoaderBuilder::new(self).batch_size(batch_size);
        builder.build(dataset(1000..1000 + self.valid_items))
    }

    fn loaders(self, group: &ProcessGroup, run: u64) -> (Loader, Loader) {
        let (rank, ranks) = (group.rank(), group.world_size());
        let builder = || DataLoaderBuilder::new(self).batch_size(self.batch_size);
        let own = |items: Vec<usize>| dataset(items.into_iter().skip(rank).step_by(ranks));
        let train = match self.source {
            Source::Burn { workers, seed } => match seed {
                Seed::None => builder(),
                Seed::Same => builder().shuffle(7),
                Seed::ByRank => builder().shuffle(100 * run + rank as u64),
            }
            .num_workers(workers)
            .build(dataset(self.order())),
            Source::Sampled { workers } => {
                let loader = SampledLoader::new(dataset(self.order()), self, self.batch_size, 3);
                loader.with_workers(workers).build(group)
            }
            Source::Stream(claimed) => {
                let batches = Vec::from_iter(self.order().chunks(self.batch_size).map(Vec::from));
                Scripted::stream(self, batches, claimed)
            }
            Source::OwnShards => {
                let valid = builder().build(own((1000..1000 + self.valid_items).collect()));
                return (builder().shuffle(1).build(own(self.order())), valid);
            }
        };
        (train, self.valid(self.batch_size))
    }

    fn training(
        self,
        folder: &Path,
        (train, valid): (Loader, Loader),
    ) -> SupervisedTraining<Editor> {
        let patience = StoppingCondition::NoImprovementSince {
            n_epochs: self.patience,
        };
        let (loss, mean, lowest) = (LossMetric::new(), Aggregate::Mean, Direction::Lowest);
        let early = MetricEarlyStoppingStrategy::new(&loss, mean, lowest, Split::Valid, patience);
        let mut training = training(folder, train, valid)
            .metrics((PerplexityMetric::new(), WorstLoss::default()))
            .metric_train_numeric(LearningRateMetric::new())
            .early_stopping(early)
            .num_epochs(self.epochs);
        if self.has_rankings {
            let by_class = ClassReduction::Macro;
            let precision = PrecisionMetric::multiclass(1, by_class);
            training =
                training.metrics((precision, AurocMetric::multiclass(ClassReduction::Micro)));
        }
        match self.accumulation {
            1 => training,
            several => training.grads_accumulation(several),
        }
    }

    fn parts(self) -> (Editor, ModuleOptimizer, ModuleLrScheduler) {
        let model = Editor {
            inner: mlp(),
            edit: self.edit,
            diary: Arc::default(),
        };
        let optim = SgdConfig::new().with_momentum(Some(MomentumConfig::new()));
        let schedule = ExponentialLrSchedulerConfig::new(0.03, 0.97)
            .init()
            .unwrap();
        (model, optim.init(), schedule)
    }

    /// One rank of run number `run` in `folder`. The last rank stops it after `steps` of its own.
    pub fn play(self, group: &ProcessGroup, folder: &Path, run: u64, steps: usize) -> Outcome {
        let training = self.training(folder, self.loaders(group, run));
        let (model, optim, schedule) = self.parts();
        let config = DdpConfig::new().with_shard(self.shard.unwrap_or_default());
        let config = config.with_min_shard_bytes(100);
        if group.rank() + 1 == group.world_size() {
            model.diary.lock().unwrap().stop = Some((steps, Stop(training.interrupter())));
        }
        let mut training = (training.distributed(group, folder, config.clone())).resume_latest();
        if self.is_weighted {
            let rows = |batch: &Examples| batch.items.len() as f64;
            training = training
                .with_batch_weight(rows)
                .with_valid_batch_weight(rows);
        }
        if self.declares_merge {
            training = training.with_merge(&WorstLoss::default(), Merge::Max);
        }
        if self.source == Source::OwnShards {
            training = training.with_sharding(Sharding::AlreadySharded);
        }
        // Such loaders cannot give a step's batches again.
        let passes = matches!(self.source, Source::OwnShards | Source::Stream(_))
            || run > 0 && self.began_alone;
        if passes && matches!(self.edit, Edit::ClipOver(_) | Edit::SkipOver(_)) {
            training = training.sync_every_micro_batch();
        }
        let training = training.checkpoint_every(3 * u64::from(self.saves_steps));
        let (was_interrupted, model) = if self.shard.is_some() {
            let trainer = Trainer::new(group, model, optim, config).unwrap();
            let result = training.launch_trainer(trainer, schedule);
            (
                result.interrupted.is_some(),
                trained(result).gather().unwrap(),
            )
        } else {
            let result = training.launch(Learner::new(model, optim, schedule));
            (result.interrupted.is_some(), trained(result))
        };
        let steps = model.diary.lock().unwrap().steps.clone();
        Outcome {
            steps,
            weights: weights(&model),
            was_interrupted,
        }
    }

    /// Plain Burn on these batches of each epoch. It validates in one batch.
    pub fn plain(self, folder: &Path, epochs: Vec<Vec<Vec<usize>>>) -> Values {
        let loaders = (Scripted::epochs(self, epochs), self.valid(self.valid_items));
        let (model, optim, schedule) = self.parts();
        let learner = Learner::new(model, optim, schedule);
        weights(&trained(self.training(folder, loaders).launch(learner)))
    }
}

/// The ranks' steps as one process would take them.
pub fn unite(ranks: &[Outcome]) -> Steps {
    let step = |step: usize| {
        let own = || ranks.iter().map(|rank| &rank.steps[step]);
        let union = |index| {
            own()
                .filter_map(|it| it.get(index))
                .flatten()
                .copied()
                .collect()
        };
        (0..own().map(Vec::len).max().unwrap()).map(union).collect()
    };
    (0..ranks[0].steps.len()).map(step).collect()
}

/// The numbers in each of a folder's metric logs, by path. The last is the whole split's.
pub fn logs(folder: &Path) -> BTreeMap<String, Vec<f64>> {
    let inside = |path: &Path| {
        path.read_dir()
            .into_iter()
            .flatten()
            .map(|it| it.unwrap().path())
    };
    let epochs = ["train", "valid"]
        .into_iter()
        .flat_map(|it| inside(&folder.join(it)));
    let read = |file: std::path::PathBuf| {
        let text = std::fs::read_to_string(&file).unwrap();
        let values = text
            .lines()
            .filter_map(|it| NumericEntry::deserialize(it).ok());
        let name = file.strip_prefix(folder).unwrap().display().to_string();
        (
            name.replace('\\', "/"),
            values.map(|it| it.current()).collect(),
        )
    };
    epochs.flat_map(|it| inside(&it)).map(read).collect()
}
