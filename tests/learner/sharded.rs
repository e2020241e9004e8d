//! What is particular to a sharded model in the Learner. `random_jobs` has the rest.

use std::path::Path;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{AdamConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::train::{ClassificationOutput, InferenceStep, LearningResult, TrainOutput, TrainStep};
use burn_ddp::{Batch, DdpConfig, Distributed, ProcessGroup, SampledLoader, Shard, Trainer};
use tempfile::TempDir;

use crate::common::models::{Classifier, ExampleBatcher, Examples, dataset, examples, loader};
use crate::common::{
    Values, assert_close, device, gradients, on_threads, on_threads_with, unanimous, weights,
};
use crate::{Loader, Model, in_folder, mlp, sgd, trained, training};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Quirk {
    None,
    /// A limit that no real gradient reaches.
    ClipsByTheNorm,
    EditsABias,
    DropsAll,
    HalvesTheRate,
    /// The rank that this thread plays is lost when it meets this item.
    IsLostAt(usize),
}

#[derive(Module, Debug)]
struct Quirky {
    inner: Classifier,
    #[module(skip)]
    quirk: Quirk,
    #[module(skip)]
    group: ProcessGroup,
}

impl Model for Quirky {}

impl TrainStep for Quirky {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> TrainOutput<ClassificationOutput> {
        if examples
            .items
            .iter()
            .any(|it| self.quirk == Quirk::IsLostAt(*it))
        {
            self.group.host().abort("the test ends it");
        }
        let mut output = TrainStep::step(&self.inner, examples);
        let (grads, head) = (&mut output.grads, &self.inner.head);
        let (weight, bias) = (head.weight.id, head.bias.as_ref().unwrap().id);
        match self.quirk {
            Quirk::ClipsByTheNorm
                if gradients(self, grads)
                    .values()
                    .flatten()
                    .any(|it| *it > 1e9) =>
            {
                (grads.remove::<2>(weight).into_iter())
                    .for_each(|it| grads.register(weight, it / 2.0));
            }
            Quirk::EditsABias => {
                (grads.remove::<1>(bias).into_iter()).for_each(|it| grads.register(bias, it / 2.0));
            }
            Quirk::DropsAll => *grads = GradientsParams::new(),
            _ => {}
        }
        output
    }

    fn optimize(
        self,
        optim: &mut ModuleOptimizer,
        rate: ModuleLearningRate,
        grads: GradientsParams,
    ) -> Self {
        match self.quirk {
            Quirk::HalvesTheRate => optim.step(rate.base() / 2.0, self, grads),
            _ => optim.step(rate, self, grads),
        }
    }
}

impl InferenceStep for Quirky {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> ClassificationOutput {
        self.inner.classify(examples)
    }
}

fn config() -> DdpConfig {
    let config = DdpConfig::new().with_shard(Shard::Full);
    config.with_min_shard_bytes(100)
}

fn trainer(group: &ProcessGroup, quirk: Quirk) -> Trainer<Quirky> {
    let model = Quirky {
        inner: mlp(),
        quirk,
        group: group.clone(),
    };
    Trainer::new(group, model, AdamConfig::new().init(), config()).unwrap()
}

fn sampled(group: &ProcessGroup) -> Loader {
    SampledLoader::new(dataset(0..12), ExampleBatcher, 1, 0).build(group)
}

/// The items of the first epoch, as one rank gets them.
fn order() -> Vec<usize> {
    let items = |group| Vec::from_iter(sampled(&group).iter().map(|it| it.unwrap().items[0]));
    on_threads(1, items).remove(0)
}

/// One epoch, with one item for each rank and step.
fn launch(group: &ProcessGroup, folder: &Path, quirk: Quirk) -> LearningResult<Trainer<Quirky>> {
    let training = training(folder, sampled(group), loader(20..23, 2));
    (training.distributed(group, folder, config())).launch_trainer(trainer(group, quirk), 0.01)
}

fn plain(batches: Vec<Vec<usize>>) -> Values {
    let (mut model, mut adam) = (mlp(), AdamConfig::new().init());
    for items in batches {
        model = adam.step(0.01, model.clone(), model.backward(&items));
    }
    weights(&model)
}

#[test]
fn a_step_that_edits_gradients_or_has_its_own_optimize_is_refused() {
    for (quirk, words) in [
        (Quirk::ClipsByTheNorm, "the gradient of `inner.head.weight`"),
        (Quirk::EditsABias, "the gradient of a small parameter"),
        (Quirk::DropsAll, "changed or dropped"),
        (Quirk::HalvesTheRate, "`TrainStep::optimize`"),
    ] {
        in_folder(2, move |group, folder| {
            let result = launch(group, folder, quirk);
            let error = result.error.unwrap().to_string();
            assert!(error.contains(words), "{quirk:?}: {error}");
            assert_eq!(result.model.ddp().steps(), 0);
        });
    }
}

#[test]
fn launching_without_the_trainer_or_with_other_settings_is_refused() {
    in_folder(1, |group, folder| {
        let training = training(folder, loader(0..4, 1), loader(0..4, 1));
        let result = training
            .distributed(group, folder, config())
            .launch(sgd(mlp()));
        assert!(
            result
                .error
                .unwrap()
                .to_string()
                .contains("`launch_trainer`")
        );
    });
    in_folder(1, |group, folder| {
        let training = training(folder, loader(0..4, 1), loader(0..4, 1));
        let training = training.distributed(group, folder, DdpConfig::new());
        let result = training.launch_trainer(trainer(group, Quirk::None), 0.1);
        assert!(
            result
                .error
                .unwrap()
                .to_string()
                .contains("that the `Trainer` has")
        );
    });
}

#[test]
fn the_trainer_comes_back_with_its_optimizer_and_steps_on() {
    let (all, _) = in_folder(2, |group, folder| {
        let mut trainer = trained(launch(group, folder, Quirk::None));
        let batch = Batch::new(examples(&[30 + group.rank()], &device()), 1.0);
        trainer
            .step(0.01, [batch], |it, batch| it.inner.classify(batch).loss)
            .unwrap();
        weights(&trainer.gather().unwrap().inner)
    });
    let items = [order(), vec![30, 31]].concat();
    let pairs = items.chunks(2).map(Vec::from);
    assert_close(&unanimous(all), &plain(pairs.collect()), 2e-4);
}

#[test]
fn the_first_rank_is_lost_in_mid_epoch() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().to_owned();
    let order = order();
    let fatal = order[6];
    let recovering = |config: burn_ddp::GroupConfig| config.with_min_ranks(2);
    let mut all = on_threads_with(3, recovering, move |group| {
        let quirk = if group.rank() == 0 {
            Quirk::IsLostAt(fatal)
        } else {
            Quirk::None
        };
        let result = launch(&group, &path, quirk);
        (result.error.is_none()).then(|| weights(&result.model.gather().unwrap().inner))
    });
    assert!(all.remove(0).is_none());
    let steps = [0..3, 3..6, 6..8, 8..10, 10..12].map(|it| order[it].to_vec());
    assert_close(&unanimous(all).unwrap(), &plain(steps.into()), 2e-4);
}
