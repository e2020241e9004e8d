//! Trains a model on a group and in one plain Burn process, and compares the two.

use std::sync::Arc;

use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn_ddp::{Batch, Ddp, DdpConfig, ProcessGroup};

use crate::SIZES;
use crate::common::{Values, assert_close, device, gradients, on_threads, unanimous, weights};

pub const RATE: f64 = 0.1;
pub const TOLERANCE: f64 = 1e-5;

/// A batch of `rank + 1` items, so that no two ranks count the same.
pub fn items(step: usize, rank: usize) -> Vec<usize> {
    Vec::from_iter((0..=rank).map(|item| 100 * step + 10 * rank + item))
}

pub fn step_of(item: usize) -> usize {
    item / 100
}

pub fn rank_of(item: usize) -> usize {
    item / 10 % 10
}

/// All ranks' [`items`].
pub fn union(step: usize, ranks: usize) -> Vec<usize> {
    (0..ranks).flat_map(|rank| items(step, rank)).collect()
}

/// `items`, counted by their number.
pub fn batch(items: Vec<usize>) -> Batch<Vec<usize>> {
    let count = items.len();
    Batch::new(items, count as f64)
}

type Build<M> = dyn Fn(u64, &ProcessGroup, &Device) -> M + Send + Sync;
type Backward<M> = dyn Fn(&M, &[usize]) -> GradientsParams + Send + Sync;
type Batches = dyn Fn(usize, usize) -> Vec<Batch<Vec<usize>>> + Send + Sync;

#[derive(Clone)]
pub struct Case<M> {
    build: Arc<Build<M>>,
    backward: Arc<Backward<M>>,
    /// The micro-batches of a step and a rank.
    pub batches: Arc<Batches>,
    /// Changes the model before a step.
    pub before_step: fn(M, usize) -> M,
    pub optimizer: fn() -> ModuleOptimizer,
    pub config: DdpConfig,
    pub steps: usize,
    pub tolerance: f64,
}

/// The gradients of each step, and the weights at the end.
#[derive(Debug, PartialEq)]
pub struct Trace {
    pub gradients: Vec<Values>,
    pub weights: Values,
}

impl<M: Module + 'static> Case<M> {
    /// `build` makes a model from a seed, and `backward` takes the mean loss over some items.
    pub fn new(
        build: impl Fn(u64, &Device) -> M + Send + Sync + 'static,
        backward: impl Fn(&M, &[usize]) -> GradientsParams + Send + Sync + 'static,
    ) -> Self {
        Self::on_group(move |seed, _, device| build(seed, device), backward)
    }

    /// For a model that holds its group. The one process takes no step, so it never communicates.
    pub fn on_group(
        build: impl Fn(u64, &ProcessGroup, &Device) -> M + Send + Sync + 'static,
        backward: impl Fn(&M, &[usize]) -> GradientsParams + Send + Sync + 'static,
    ) -> Self {
        Self {
            build: Arc::new(build),
            backward: Arc::new(backward),
            batches: Arc::new(|step, rank| vec![batch(items(step, rank))]),
            before_step: |model, _| model,
            // Adam would hide a sum taken for a mean.
            optimizer: || SgdConfig::new().init(),
            config: DdpConfig::new().with_bucket_bytes(64),
            steps: 4,
            tolerance: TOLERANCE,
        }
    }

    pub fn with_batches(
        mut self,
        batches: impl Fn(usize, usize) -> Vec<Batch<Vec<usize>>> + Send + Sync + 'static,
    ) -> Self {
        self.batches = Arc::new(batches);
        self
    }

    /// Compares at each of the [`SIZES`], and returns what the largest group did.
    pub fn check(&self) -> Trace {
        let [.., largest] = SIZES.map(|ranks| self.check_on(ranks));
        let moved = |values: &Values| values.values().flatten().any(|value| *value != 0.0);
        assert!(largest.gradients.iter().any(moved), "nothing was trained");
        largest
    }

    pub fn check_on(&self, ranks: usize) -> Trace {
        let case = self.clone();
        let actual = unanimous(on_threads(ranks, move |group| case.on_rank(&group)));
        let expected = self.on_one_process(ranks);
        for (actual, expected) in actual.gradients.iter().zip(&expected.gradients) {
            assert_close(actual, expected, self.tolerance);
        }
        assert_close(&actual.weights, &expected.weights, self.tolerance);
        actual
    }

    /// Only rank 0 starts with the weights of the one process.
    fn on_rank(&self, group: &ProcessGroup) -> Trace {
        let model = (self.build)(group.rank() as u64, group, &group.device().autodiff());
        let (mut ddp, model) = Ddp::new(group, model, self.config.clone()).unwrap();
        let body = |model: &M, items: Vec<usize>| (self.backward)(model, &items);
        self.train(model, &mut |model, step| {
            let mut batches = (self.batches)(step, group.rank());
            let last = batches.pop().unwrap();
            for earlier in batches {
                ddp.accumulate(model, earlier, body).unwrap();
            }
            ddp.step_on(model, last, body).unwrap()
        })
    }

    fn on_one_process(&self, ranks: usize) -> Trace {
        let alone = on_threads(1, |group| group).remove(0);
        self.train((self.build)(0, &alone, &device()), &mut |model, step| {
            let batches = (0..ranks).flat_map(|rank| (self.batches)(step, rank));
            let counted = batches.filter(|batch| batch.weight() > 0.0);
            match Vec::from_iter(counted.filter_map(Batch::into_item).flatten()) {
                union if union.is_empty() => GradientsParams::new(),
                union => (self.backward)(model, &union),
            }
        })
    }

    fn train(&self, mut model: M, run: &mut dyn FnMut(&mut M, usize) -> GradientsParams) -> Trace {
        let (mut optim, mut all) = ((self.optimizer)(), Vec::new());
        for step in 0..self.steps {
            model = (self.before_step)(model, step);
            let grads = run(&mut model, step);
            all.push(gradients(&model, &grads));
            model = optim.step(RATE, model, grads);
        }
        Trace {
            gradients: all,
            weights: weights(&model),
        }
    }
}
