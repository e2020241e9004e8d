//! A `Trainer` equals one plain Burn process in every mode. Comments in brackets name the public
//! reports of other systems that a case restates.

mod checkpoints;
mod failures;
mod files;
mod models;
mod optimizers;
mod paths;
mod refusals;
mod traffic;

use std::sync::Arc;

use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn_ddp::{Batch, DdpConfig, ProcessGroup, Shard, Trainer};

use crate::case::{RATE, TOLERANCE, batch, items};
use crate::common::{Values, assert_close, device, on_threads, unanimous, weights};
use crate::layers::{Layers, WIDTH, inputs, layers, loss, through};

pub const MODES: [Shard; 3] = [Shard::None, Shard::Optimizer, Shard::Full];
const SHARDED: [Shard; 2] = [Shard::Optimizer, Shard::Full];

/// It shards the weights of [`layers`], and not their biases.
pub fn config(shard: Shard) -> DdpConfig {
    let config = DdpConfig::new().with_shard(shard);
    config.with_min_shard_bytes(4 * WIDTH * WIDTH)
}

type Build<M> = dyn Fn(u64, &ProcessGroup, &Device) -> M + Send + Sync;
type Loss<M> = dyn Fn(&M, &[usize]) -> Tensor<1> + Send + Sync;
type Change<M> = fn(M) -> M;
type Batches = dyn Fn(usize, usize) -> Vec<Batch<Vec<usize>>> + Send + Sync;

#[derive(Clone)]
pub struct Case<M> {
    build: Arc<Build<M>>,
    loss: Arc<Loss<M>>,
    pub batches: Arc<Batches>,
    /// Changes the model before a step, if it returns a way to.
    modify: fn(usize) -> Option<Change<M>>,
    optimizer: fn(&M) -> ModuleOptimizer,
    pub configure: fn(DdpConfig) -> DdpConfig,
    /// What the one process does to its model and gradients, where a trainer does it by itself.
    by_hand: fn(&mut M, &mut GradientsParams),
    pub steps: usize,
    tolerance: f64,
}

impl<M: Module + 'static> Case<M> {
    pub fn new(
        build: impl Fn(u64, &ProcessGroup, &Device) -> M + Send + Sync + 'static,
        loss: impl Fn(&M, &[usize]) -> Tensor<1> + Send + Sync + 'static,
    ) -> Self {
        Self {
            build: Arc::new(build),
            loss: Arc::new(loss),
            batches: Arc::new(|step, rank| vec![batch(items(step, rank))]),
            modify: |_| None,
            optimizer: |_| SgdConfig::new().init(),
            configure: |config| config,
            by_hand: |_, _| (),
            steps: 4,
            tolerance: TOLERANCE,
        }
    }

    fn check(&self) {
        for ranks in 1..=3 {
            for shard in MODES {
                self.check_on(ranks, shard);
            }
        }
    }

    pub fn check_on(&self, ranks: usize, shard: Shard) -> Values {
        println!("{ranks} ranks, shard {shard}");
        let actual = self.on_ranks(ranks, shard).unwrap();
        assert_close(&actual, &self.on_one_process(ranks), self.tolerance);
        actual
    }

    /// The weights, or else all ranks' errors. Only rank 0 starts with those of the one process.
    pub fn on_ranks(&self, ranks: usize, shard: Shard) -> Result<Values, String> {
        let case = self.clone();
        let results = on_threads(ranks, move |group| {
            let model = (case.build)(group.rank() as u64, &group, &group.device().autodiff());
            let (optimizer, config) = ((case.optimizer)(&model), (case.configure)(config(shard)));
            let mut trainer = Trainer::new(&group, model, optimizer, config)?;
            for step in 0..case.steps {
                if let Some(change) = (case.modify)(step) {
                    trainer.modify(|model| Ok::<_, String>(change(model)))?;
                }
                let batches = (case.batches)(step, group.rank());
                trainer.step(RATE, batches, |model, items| (case.loss)(model, &items))?;
            }
            Ok::<_, burn_ddp::Error>(weights(&trainer.gather()?))
        });
        match results.iter().all(Result::is_ok) {
            true => Ok(unanimous(results.into_iter().flatten().collect())),
            false => Err(format!(
                "{:?}",
                Vec::from_iter(results.into_iter().map(Result::unwrap_err))
            )),
        }
    }

    pub fn on_one_process(&self, ranks: usize) -> Values {
        let alone = on_threads(1, |group| group).remove(0);
        let mut model = (self.build)(0, &alone, &device());
        let mut optimizer = (self.optimizer)(&model);
        for step in 0..self.steps {
            model = (self.modify)(step)
                .into_iter()
                .fold(model, |it, change| change(it));
            let batches = (0..ranks).flat_map(|rank| (self.batches)(step, rank));
            let counted = batches.filter(|batch| batch.weight() > 0.0);
            let union = Vec::from_iter(counted.filter_map(Batch::into_item).flatten());
            let loss = (!union.is_empty()).then(|| (self.loss)(&model, &union));
            if let Some(loss) = loss.filter(Tensor::is_tracked) {
                let mut gradients = GradientsParams::from_grads(loss.backward(), &model);
                (self.by_hand)(&mut model, &mut gradients);
                model = optimizer.step(RATE, model, gradients);
                (self.by_hand)(&mut model, &mut GradientsParams::new());
            }
        }
        weights(&model)
    }
}

fn straight(model: &Layers, items: &[usize]) -> Tensor<1> {
    loss(through(model, 0..model.len(), inputs(model, items)))
}

/// So many layers, in a row.
fn chain(count: usize) -> Case<Layers> {
    Case::new(move |seed, _, device| layers(count, seed, device), straight)
}
