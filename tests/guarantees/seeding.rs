//! One seed for the whole job. Burn's random stream is per process, so these ranks are processes.

use burn::nn::{DropoutConfig, Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn_ddp::{Batch, Ddp, DdpConfig, ProcessGroup, digest};

use crate::SIZES;
use crate::case::RATE;
use crate::common::{Job, numbers, unanimous};
use crate::layers::backward;

/// The last weights, and the dropout mask of each micro-batch.
fn train(group: ProcessGroup, seed: u64) -> (String, Vec<Vec<f64>>) {
    let device = group.device().autodiff();
    device.seed(seed);
    let model = LinearConfig::new(64, 2).init(&device);
    let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
    let mut masks = Vec::new();
    let mut body = |model: &Linear, ()| {
        let mask = DropoutConfig::new(0.5)
            .init()
            .forward(Tensor::ones([1, 64], &device));
        masks.push(numbers(mask.clone()));
        backward(model, model.forward(mask))
    };
    for _ in 0..3 {
        ddp.accumulate(&mut model, Batch::new((), 1.0), &mut body)
            .unwrap();
        let grads = ddp.step_on(&mut model, Batch::new((), 1.0), &mut body);
        model = SgdConfig::new().init().step(RATE, model, grads.unwrap());
    }
    (digest(&model).unwrap(), masks)
}

#[test]
fn one_seed_gives_equal_weights_different_masks_and_the_same_run_again() {
    let job = Job::new();
    let runs = SIZES.map(|ranks| [7, 7, 8].map(|seed| job.run(ranks, |group| train(group, seed))));
    for [first, again, other] in runs {
        assert_eq!(first, again);
        unanimous(first.iter().map(|rank| &rank.0).collect());
        assert_ne!(first[0].0, other[0].0);
        let masks = Vec::from_iter(first.iter().chain(&other).flat_map(|rank| &rank.1));
        for (index, mask) in masks.iter().enumerate() {
            assert!(
                !masks[..index].contains(mask),
                "mask {index} was drawn before"
            );
        }
    }
}
