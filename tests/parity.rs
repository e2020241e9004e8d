//! Groups of real processes against one plain Burn process on the union of their batches.
//!
//! The optimizer is SGD, because Adam would hide a sum taken for a mean.

mod common;

use burn::optim::SgdConfig;
use burn::train::{Learner, SupervisedTraining};
use burn_ddp::{Batch, Ddp, DdpConfig, Distributed, ProcessGroup, Shard, Trainer};

use common::models::{Classifier, Kind, examples, loader};
use common::{
    Job, Values, assert_close, device, gradients, magnitude, on_processes, unanimous, weights,
};

const STEPS: usize = 20;
const RATE: f64 = 0.1;
const GRADIENT_TOLERANCE: f64 = 2e-5;
/// Rounding errors grow from step to step, most of all through the transformer's layer norms.
const WEIGHT_TOLERANCE: f64 = 5e-5;

/// Small enough for several buckets.
fn config() -> DdpConfig {
    DdpConfig::new().with_bucket_bytes(128)
}

/// Only rank 0 starts with the reference's weights.
fn replica(kind: Kind, group: &ProcessGroup) -> Classifier {
    Classifier::new(kind, group.rank() as u64, &group.device().autodiff())
}

/// The first step's gradients and the last weights of plain Burn.
fn one_process(
    kind: Kind,
    ranks: usize,
    items: impl Fn(usize, usize) -> Vec<usize>,
) -> (Values, Values) {
    let mut model = Classifier::new(kind, 0, &device());
    let (start, mut optim, mut first) = (weights(&model), SgdConfig::new().init(), None);
    for step in 0..STEPS {
        let grads = model.backward(&Vec::from_iter(
            (0..ranks).flat_map(|rank| items(step, rank)),
        ));
        first.get_or_insert_with(|| gradients(&model, &grads));
        model = optim.step(RATE, model, grads);
    }
    assert_ne!(start, weights(&model));
    (first.unwrap(), weights(&model))
}

/// Softmax ignores the bias of attention's keys, so that gradient is zero but for rounding.
fn without_key_bias(mut gradients: Values) -> Values {
    if let Some(bias) = gradients.remove("encoder.layers.0.mha.key.bias") {
        let weight = &gradients["encoder.layers.0.mha.key.weight"];
        let allowed = GRADIENT_TOLERANCE * magnitude(weight);
        assert!(magnitude(&bias) <= allowed, "{bias:?} beside {weight:?}");
    }
    gradients
}

/// Each rank's batch has another size.
fn items(step: usize, rank: usize) -> Vec<usize> {
    Vec::from_iter((0..=rank).map(|item| 100 * step + 10 * rank + item))
}

fn custom_loop(kind: Kind, ranks: usize) {
    let (first, last) = unanimous(on_processes(ranks, |group| {
        let (mut ddp, mut model) = Ddp::new(&group, replica(kind, &group), config()).unwrap();
        let (mut optim, mut first) = (SgdConfig::new().init(), None);
        for step in 0..STEPS {
            let own = items(step, group.rank());
            let batch = Batch::new(&own, own.len() as f64);
            let grads = ddp.step_on(&mut model, batch, |model, own| {
                let grads = model.backward(own);
                // Read inside the step: they must be averaged when `backward()` returns.
                first.get_or_insert_with(|| gradients(model, &grads));
                grads
            });
            model = optim.step(RATE, model, grads.unwrap());
        }
        (first.unwrap(), weights(&model))
    }));
    let expected = one_process(kind, ranks, items);
    let [first, expected_first] = [first, expected.0].map(without_key_bias);
    assert_close(&first, &expected_first, GRADIENT_TOLERANCE);
    assert_close(&last, &expected.1, WEIGHT_TOLERANCE);
}

fn learner(kind: Kind, ranks: usize) {
    let job = Job::new();
    let last = unanimous(job.run(ranks, |group| {
        let result = SupervisedTraining::new(
            job.folder(),
            loader(0..2 * STEPS * ranks, 2),
            loader(0..3, 2),
        )
        .distributed(&group, job.folder(), config())
        .with_sharding(burn_ddp::Sharding::Slices)
        .launch(Learner::new(
            replica(kind, &group),
            SgdConfig::new().init(),
            RATE,
        ));
        assert!(result.error.is_none(), "{:?}", result.error);
        weights(&result.model)
    }));
    // Each rank goes through its own run of the items.
    let items =
        |step: usize, rank: usize| vec![2 * (STEPS * rank + step), 2 * (STEPS * rank + step) + 1];
    assert_close(&last, &one_process(kind, ranks, items).1, WEIGHT_TOLERANCE);
}

fn sharded(kind: Kind, shard: Shard) {
    let last = unanimous(on_processes(3, |group| {
        let config = config().with_shard(shard).with_min_shard_bytes(64);
        let (model, optim) = (replica(kind, &group), SgdConfig::new().init());
        let mut trainer = Trainer::new(&group, model, optim, config).unwrap();
        for step in 0..STEPS {
            let own = items(step, group.rank());
            let batch = Batch::new(examples(&own, &group.device().autodiff()), own.len() as f64);
            (trainer.step(RATE, [batch], |model, own| model.classify(own).loss)).unwrap();
        }
        weights(&trainer.gather().unwrap())
    }));
    assert_close(&last, &one_process(kind, 3, items).1, WEIGHT_TOLERANCE);
}

#[test]
fn cnn_with_a_sharded_optimizer() {
    sharded(Kind::Cnn, Shard::Optimizer);
}

#[test]
fn mlp_fully_sharded() {
    sharded(Kind::Mlp, Shard::Full);
}

macro_rules! cases {
    ($($name:ident: $run:ident($kind:ident)),*) => {$(
        mod $name {
            cases!($run, $kind, one_rank 1, two_ranks 2, three_ranks 3, four_ranks 4);
        }
    )*};
    ($run:ident, $kind:ident, $($test:ident $ranks:literal),*) => {$(
        #[test]
        fn $test() {
            super::$run(super::Kind::$kind, $ranks);
        }
    )*};
}

cases! {
    mlp_in_a_loop: custom_loop(Mlp),
    cnn_in_a_loop: custom_loop(Cnn),
    transformer_in_a_loop: custom_loop(Transformer),
    mlp_in_the_learner: learner(Mlp),
    cnn_in_the_learner: learner(Cnn),
    transformer_in_the_learner: learner(Transformer)
}
