//! Large models, whose parameters are opened in batches and whose taps share rungs.

use std::sync::{Arc, OnceLock};

use burn::nn::BatchNormConfig;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::{ProcessGroup, SyncBatchNorm};

use crate::at_each_size;
use crate::case::{Case, batch, items, rank_of, step_of};
use crate::common::{Spy, on_backward};
use crate::layers::{Layers, backward, inputs, layers, through, wrapped};

const LAYERS: usize = 400;

/// Each layer adds a little to `x`, so that gradients reach the first of hundreds.
fn residual(model: &Layers, route: impl Iterator<Item = usize>, x: Tensor<2>) -> Tensor<2> {
    route.fold(x, |x, layer| through(model, [layer], x.clone()) * 0.02 + x)
}

fn check(count: usize, body: fn(&Layers, &[usize]) -> GradientsParams) {
    let mut case = Case::new(move |seed, device| layers(count, seed, device), body);
    (case.steps, case.config) = (2, case.config.with_bucket_bytes(1000));
    case.check_on(2);
}

#[test]
fn every_tensor_gets_its_own_gradient_however_the_batches_fall() {
    for count in [15, 16, 31, 32] {
        check(count, |model, items| {
            backward(model, residual(model, 0..model.len(), inputs(model, items)))
        });
    }
}

#[test]
fn layers_that_are_skipped_or_used_twice_equal_one_process() {
    check(LAYERS, |model, items| {
        let output = |&item: &usize| {
            let used = (0..LAYERS).filter(|layer| layer % 7 != rank_of(item));
            let route = used.flat_map(|layer| vec![layer; 1 + usize::from(layer % 5 == 0)]);
            residual(model, route, inputs(model, &[item]))
        };
        backward(model, Tensor::cat(items.iter().map(output).collect(), 0))
    });
}

#[test]
fn collectives_among_shared_rungs_keep_their_order() {
    type Model = (Layers, SyncBatchNorm);
    let build = |seed, group: &ProcessGroup, device: &Device| {
        let norm = SyncBatchNorm::new(group, BatchNormConfig::new(1).init(device));
        (layers(LAYERS, seed, device), norm)
    };
    // The ranks' counts of uses differ at each norm, and from step to step.
    let body = |model: &Model, items: &[usize]| {
        let (layers, norm) = model;
        let stage = |x: Tensor<2>, layers_of_stage: std::ops::Range<usize>| {
            let row = |(row, &item): (usize, &usize)| {
                let route = layers_of_stage.clone().skip(rank_of(item) + step_of(item));
                residual(layers, route, x.clone().narrow(0, row, 1))
            };
            let x = Tensor::cat(items.iter().enumerate().map(row).collect(), 0);
            norm.forward(x.unsqueeze_dim::<3>(1)).squeeze_dim(1)
        };
        let stages = [0..300, 300..303, 303..LAYERS].into_iter();
        // The loss of a norm's own output is the same for any input, and would train no layer.
        backward(model, stages.fold(inputs(model, items), stage).tanh())
    };
    let mut case = Case::on_group(build, body);
    (case.steps, case.tolerance) = (2, 1e-4);
    case.check_on(2);
}

#[test]
fn the_later_half_of_the_buckets_leaves_by_the_middle_of_backward() {
    at_each_size(|group| {
        let (group, spy) = Spy::on(group);
        let (mut ddp, mut model) = wrapped(&group, LAYERS);
        let seen = Arc::new(OnceLock::new());
        let (watcher, note) = (spy.clone(), seen.clone());
        let look = move || note.set(watcher.launched()).unwrap();
        let body = |model: &Layers, items: Vec<usize>| {
            let x = residual(model, 0..LAYERS / 2, inputs(model, &items));
            let x = on_backward(x, look);
            backward(model, residual(model, LAYERS / 2..LAYERS, x))
        };
        ddp.step_on(&mut model, batch(items(0, group.rank())), body)
            .unwrap();
        let (halfway, all) = (*seen.get().unwrap(), spy.launched());
        assert!(
            all >= LAYERS && halfway + 6 >= all / 2,
            "{halfway} of {all}"
        );
    });
}
