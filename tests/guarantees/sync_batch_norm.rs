//! `SyncBatchNorm` against Burn's own batch norm on the union of the batches.

use std::panic::catch_unwind;

use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::{Batch, Ddp, DdpConfig, ProcessGroup, SyncBatchNorm};

use crate::at_each_size;
use crate::case::{Case, batch, items, rank_of, union};
use crate::common::{
    Values, assert_close, device, gradients, numbers, on_threads, rows, seeded, unanimous, weights,
};
use crate::layers::{Layers, WIDTH, backward, inputs, layers, through};

const TOLERANCE: f64 = 1e-4;

type Model = (Layers, Vec<SyncBatchNorm>);

fn plain(channels: usize, device: &Device) -> BatchNorm {
    seeded(BatchNormConfig::new(channels).init(device), 3)
}

fn model(seed: u64, group: &ProcessGroup, device: &Device) -> Model {
    let norm = |channels| SyncBatchNorm::new(group, plain(channels, device));
    (layers(4, seed, device), vec![norm(2), norm(1)])
}

/// Between the norms, items take different layers, so that ranks fill different buckets.
fn body(model: &Model, items: &[usize]) -> GradientsParams {
    let (layers, norms) = model;
    let normalized = |x: Tensor<2>, index: usize| {
        let x = x.reshape([items.len() as i32, 2 - index as i32, -1]);
        norms[index].forward(x).reshape([items.len(), WIDTH])
    };
    let x = normalized(through(layers, [0], inputs(layers, items)), 0);
    let own_layer =
        |(row, &item)| through(layers, [1 + rank_of(item) % 2], x.clone().narrow(0, row, 1));
    let x = Tensor::cat(items.iter().enumerate().map(own_layer).collect(), 0);
    backward(model, through(layers, [3], normalized(x, 1)))
}

fn case() -> Case<Model> {
    let mut case = Case::on_group(model, body);
    case.tolerance = TOLERANCE;
    case
}

#[test]
fn gradients_and_statistics_equal_one_process() {
    assert!(
        case()
            .check()
            .weights
            .keys()
            .any(|path| path.ends_with("running_var"))
    );
}

#[test]
fn also_with_gradient_checkpointing() {
    let build = |seed, group: &ProcessGroup, device: &Device| {
        model(seed, group, &device.clone().gradient_checkpointing())
    };
    let mut case = Case::on_group(build, body);
    (case.tolerance, case.steps) = (TOLERANCE, 2);
    case.check();
}

#[test]
fn a_rank_that_replays_a_batch_adds_nothing() {
    // One item would give a channel two values, which normalize to ±1 and pass no gradient back.
    let case = case().with_batches(|step, rank| match rank == step % 2 || step == 2 {
        true => vec![Batch::new(vec![998, 999], 0.0)],
        false => vec![batch([items(step, rank), items(step + 4, rank)].concat())],
    });
    case.check();
    // The statistics are the same on all ranks without being sent.
    let mut case = case;
    case.config = case.config.with_sync_buffers(false);
    case.check();
}

fn images(items: &[usize], offset: f64, device: &Device) -> Tensor<4> {
    rows(items, 12, device).reshape([items.len(), 3, 2, 2]) + offset
}

fn normalize(ddp: &mut Ddp, norm: &mut SyncBatchNorm, input: Batch<Tensor<4>>) -> Values {
    let mut output = Values::new();
    let body = |norm: &SyncBatchNorm, x| {
        let y: Tensor<4> = norm.forward(x);
        output.insert("output".into(), numbers(y.clone()));
        backward(norm, y.flatten(1, 3))
    };
    ddp.step_on(norm, input, body).unwrap();
    output
}

/// What Burn's batch norm makes of `own` in a batch of `all`.
fn expected_output(norm: &BatchNorm, own: &[usize], all: &[usize], offset: f64) -> Values {
    let start = all.iter().position(|item| *item == own[0]).unwrap();
    let output = norm.forward(images(all, offset, &device()));
    Values::from([("output".into(), numbers(output.narrow(0, start, own.len())))])
}

fn wrap(group: &ProcessGroup, across: &ProcessGroup) -> (Ddp, SyncBatchNorm) {
    let norm = SyncBatchNorm::new(across, plain(3, &device()));
    Ddp::new(group, norm, DdpConfig::new()).unwrap()
}

#[test]
fn the_output_equals_burns_batch_norm_also_far_from_zero() {
    at_each_size(|group| {
        let ((mut ddp, mut norm), reference) = (wrap(&group, &group), plain(3, &device()));
        // Near 300, neighbouring values of f32 are 3e-5 apart.
        for (step, offset, tolerance) in [(0, 0.0, TOLERANCE), (1, 300.0, 2e-4)] {
            let (own, all) = (items(step, group.rank()), union(step, group.world_size()));
            let input = batch(own.clone()).map(|own| images(&own, offset, &device()));
            let actual = normalize(&mut ddp, &mut norm, input);
            assert_close(
                &actual,
                &expected_output(&reference, &own, &all, offset),
                tolerance,
            );
            assert_close(&weights(&norm.norm), &weights(&reference), TOLERANCE);
        }
    });
}

#[test]
fn statistics_include_a_micro_batch_that_rank_0_only_replayed() {
    at_each_size(|group| {
        let ((mut ddp, mut norm), reference) = (wrap(&group, &group), plain(3, &device()));
        let (rank, ranks) = (group.rank(), group.world_size());
        let input = |step| images(&items(step, rank), 0.0, &device());
        let body =
            |norm: &SyncBatchNorm, x: Tensor<4>| backward(norm, norm.forward(x).flatten(1, 3));
        ddp.accumulate(&mut norm, Batch::new(input(0), 1.0), body)
            .unwrap();
        normalize(&mut ddp, &mut norm, Batch::new(input(1), rank as f64));
        reference.forward(images(&union(0, ranks), 0.0, &device()));
        reference.forward(images(&union(1, ranks)[1..], 0.0, &device()));
        assert_close(&weights(&norm.norm), &weights(&reference), TOLERANCE);
    });
}

#[test]
fn it_can_cover_a_subgroup() {
    on_threads(4, |whole| {
        let pairs = [[0, 1], [2, 3]];
        let own_pair = pairs.map(|ranks| whole.subgroup(&ranks).unwrap());
        let (mut ddp, mut norm) = wrap(&whole, own_pair.iter().flatten().next().unwrap());
        let own = items(0, whole.rank());
        let all = pairs[whole.rank() / 2].map(|rank| items(0, rank)).concat();
        let input = batch(own.clone()).map(|own| images(&own, 0.0, &device()));
        let expected = expected_output(&plain(3, &device()), &own, &all, 0.0);
        assert_close(&normalize(&mut ddp, &mut norm, input), &expected, TOLERANCE);
    });
}

/// A layer on each side of `norm`: the first one's gradient depends on how the statistics do.
fn around(layers: &Layers, items: &[usize], norm: impl Fn(Tensor<3>) -> Tensor<3>) -> Tensor<2> {
    let x = through(layers, [0], inputs(layers, items));
    let x = norm(x.reshape([items.len(), 2, WIDTH / 2]));
    through(layers, [1], x.reshape([items.len(), WIDTH]))
}

/// Plain Burn's gradients of the mean loss over all `batches`, each normalized by itself.
fn normalized_apart(batches: &[Vec<usize>]) -> Values {
    let model = (layers(2, 0, &device()), plain(2, &device()));
    let output = |items: &Vec<usize>| around(&model.0, items, |x| model.1.forward(x));
    let outputs = Tensor::cat(batches.iter().map(output).collect(), 0);
    gradients(&model, &backward(&model, outputs))
}

/// The gradients of a step of `group` whose norm covers `part`, named as in [`normalized_apart`].
fn step_with_norm_across(group: &ProcessGroup, part: &ProcessGroup, own: Vec<usize>) -> Values {
    let norm = SyncBatchNorm::new(part, plain(2, &device()));
    let config = DdpConfig::new().with_bucket_bytes(64);
    let (mut ddp, mut model) = Ddp::new(group, (layers(2, 0, &device()), norm), config).unwrap();
    let grads = ddp.step_on(&mut model, batch(own), |model, items| {
        backward(model, around(&model.0, &items, |x| model.1.forward(x)))
    });
    gradients(&(model.0, model.1.norm), &grads.unwrap())
}

/// Sub-groups whose ranks have 4 + 1 and 2 + 3 + 5 [`items`]. The first is not in rank order.
const PARTS: [&[usize]; 2] = [&[3, 0], &[1, 2, 4]];

fn own_part(whole: &ProcessGroup) -> ProcessGroup {
    let parts = PARTS.map(|ranks| whole.subgroup(ranks).unwrap());
    parts.into_iter().flatten().next().unwrap()
}

fn items_of(ranks: &[usize]) -> Vec<usize> {
    ranks.iter().flat_map(|&rank| items(0, rank)).collect()
}

#[test]
fn gradients_through_subgroups_are_averaged_over_the_whole_group() {
    let actual = unanimous(on_threads(5, |whole| {
        step_with_norm_across(&whole, &own_part(&whole), items(0, whole.rank()))
    }));
    assert_close(&actual, &normalized_apart(&PARTS.map(items_of)), TOLERANCE);

    // The comparison tells these statistics from the whole group's, and from each rank's own.
    let by_rank = Vec::from_iter((0..5).map(|rank| items(0, rank)));
    for batches in [vec![union(0, 5)], by_rank] {
        let other = normalized_apart(&batches);
        assert!(catch_unwind(|| assert_close(&actual, &other, 100.0 * TOLERANCE)).is_err());
    }
}

#[test]
fn subgroups_that_train_apart_each_get_their_own_gradients() {
    let actual = on_threads(5, |whole| {
        let part = own_part(&whole);
        let gradients = step_with_norm_across(&part, &part, items(0, whole.rank()));
        whole.barrier().unwrap();
        gradients
    });
    for ranks in PARTS {
        let actual = unanimous(ranks.iter().map(|&rank| &actual[rank]).collect());
        assert_close(actual, &normalized_apart(&[items_of(ranks)]), TOLERANCE);
    }
}

#[test]
fn one_rank_can_evaluate_alone() {
    at_each_size(|group| {
        let model = model(0, &group, &device());
        let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
        for step in 0..2 {
            if group.rank() == 1 {
                let sent = group.bytes_sent();
                let x = inputs(&model, &[1, 2]).reshape([2, 2, 2]);
                model.valid().1[0].forward(x.inner());
                // Also by one who forgets `valid()`.
                body(&model, &[1, 2]);
                assert_eq!(group.bytes_sent(), sent);
            }
            let own = items(step, group.rank());
            ddp.step(&mut model, |model| body(model, &own)).unwrap();
        }
        ddp.check_replicas(&mut model).unwrap();
    });
}

#[test]
fn a_rank_that_skips_it_makes_an_error_and_no_hang() {
    at_each_size(|group| {
        let model = model(0, &group, &device());
        let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
        let own = match group.rank() {
            0 => Batch::empty(),
            rank => batch(items(0, rank)),
        };
        let outcome = ddp.step_on(&mut model, own, |model, items| body(model, &items));
        let text = outcome.unwrap_err().to_string();
        assert!(text.contains("different calls"), "{text}");
    });
}

#[test]
fn a_namesake_does_not_keep_the_statistics_of_a_replay() {
    #[derive(Module, Debug)]
    struct SyncBatchNorm {
        norm: BatchNorm,
    }
    on_threads(2, |group| {
        let (norm, config) = (
            plain(3, &device()),
            DdpConfig::new().with_sync_buffers(false),
        );
        let (mut ddp, mut model) = Ddp::new(&group, SyncBatchNorm { norm }, config).unwrap();
        let before = weights(&model);
        let batch = Batch::new(images(&[1, 2], 5.0, &device()), group.rank() as f64);
        let body =
            |it: &SyncBatchNorm, x: Tensor<4>| backward(it, it.norm.forward(x).flatten(1, 3));
        ddp.step_on(&mut model, batch, body).unwrap();
        drop(model.valid());
        assert_eq!(weights(&model) == before, group.rank() == 0);
    });
}
