//! Ranks with different amounts of data, and the sampler.

use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn_ddp::{Batch, Ddp, DdpConfig, ReduceOp, Sampler};

use crate::case::{Case, TOLERANCE, batch, items};
use crate::common::{assert_close, device, gradients, numbers, on_threads, unanimous, weights};
use crate::layers::{Knob, Layers, layers, straight, with_gradient, wrapped};
use crate::{SIZES, at_each_size};

fn case() -> Case<Layers> {
    Case::new(|seed, device| layers(2, seed, device), straight)
}

#[test]
fn batches_of_1_and_3_equal_one_batch_of_4() {
    let batches = |step, rank: usize| vec![batch(items(step, 2 * rank))];
    case().with_batches(batches).check();
}

#[test]
fn gradients_can_be_weighted_by_tokens() {
    // An item stands for a sequence, whose loss is a mean over its tokens.
    let tokens =
        |items: &[usize]| Vec::from_iter(items.iter().flat_map(|&item| item..=item + item % 7));
    let body = move |model: &Layers, items: &[usize]| straight(model, &tokens(items));
    let case =
        Case::new(|seed, device| layers(2, seed, device), body).with_batches(move |step, rank| {
            vec![batch(items(step, rank)).weighed_by(|items| tokens(items).len() as f64)]
        });
    case.check();
}

#[test]
fn a_step_in_which_no_rank_has_data_gives_no_gradients() {
    let case = case().with_batches(|step, rank| match step {
        1 => vec![Batch::new(vec![9], 0.0)],
        2 => vec![Batch::empty()],
        _ => vec![batch(items(step, rank))],
    });
    assert!(
        case.check().gradients[1..3]
            .iter()
            .all(|step| step.is_empty())
    );
}

#[test]
fn a_replayed_batch_cannot_spoil_the_step_even_with_nan() {
    at_each_size(|group| {
        let device = group.device().autodiff();
        let knob = Knob::from_tensor(Tensor::ones([1, 1], &device));
        let (mut ddp, mut knob) = Ddp::new(&group, knob, DdpConfig::new()).unwrap();
        let own = match group.rank() {
            0 => Batch::new(f32::NAN, 0.0),
            _ => Batch::new(3.0, 1.0),
        };
        let body = |knob: &Knob, value| with_gradient(knob, Tensor::full([1, 1], value, &device));
        let grads = ddp.step_on(&mut knob, own, body).unwrap();
        assert_eq!(numbers(grads.get::<2>(knob.id).unwrap()), [3.0]);
    });
}

#[test]
fn a_weight_that_makes_no_sense_is_an_error_on_every_rank() {
    for weight in [-1.0, f64::NAN] {
        at_each_size(move |group| {
            let (mut ddp, mut model) = wrapped(&group, 1);
            crate::common::pass_barrier(&group);
            let own = Batch::new((), if group.rank() == 1 { weight } else { 1.0 });
            let outcome = ddp.step_on(&mut model, own, |_, ()| GradientsParams::new());
            let text = outcome.unwrap_err().to_string();
            assert!(text.contains("rank 1: a batch's weight"), "{text}");
        });
    }
}

#[test]
fn ranks_with_3_and_5_and_0_batches_keep_pace_for_two_epochs() {
    const COUNTS: [usize; 3] = [3, 5, 0];
    let rate = |steps: u64| 0.2 * 0.9_f64.powi(steps as i32);
    for ranks in SIZES {
        let (steps, actual) = unanimous(on_threads(ranks, move |group| {
            let (mut ddp, mut model) = wrapped(&group, 2);
            let rank = group.rank();
            for _epoch in 0..2 {
                let own = (0..COUNTS[rank]).map(|step| batch(items(step, rank)));
                for batch in group.keep_pace(own) {
                    let body = |model: &Layers, items: Vec<usize>| straight(model, &items);
                    let grads = ddp.step_on(&mut model, batch.unwrap(), body).unwrap();
                    model = SgdConfig::new()
                        .init()
                        .step(rate(ddp.steps()), model, grads);
                }
            }
            (ddp.steps(), weights(&model))
        }));
        assert_eq!(steps, 10);
        let expected = (0..10).fold(layers(2, 0, &device()), |model, step| {
            let active = (0..ranks).filter(|&rank| step % 5 < COUNTS[rank]);
            let all = Vec::from_iter(active.flat_map(|rank| items(step % 5, rank)));
            let grads = straight(&model, &all);
            SgdConfig::new()
                .init()
                .step(rate(step as u64 + 1), model, grads)
        });
        assert_close(&actual, &weights(&expected), TOLERANCE);
    }
}

fn counted(batches: impl Iterator<Item = Batch<Vec<usize>>>) -> Vec<usize> {
    let counted = batches.filter(|batch| batch.weight() > 0.0);
    counted.filter_map(Batch::into_item).flatten().collect()
}

#[test]
fn the_sampler_uses_every_item_once_and_reshuffles_across_ranks() {
    for ranks in SIZES {
        let shares = on_threads(ranks, |group| {
            let sampler = Sampler::shuffled(37, 3, 5);
            [0, 1].map(|epoch| {
                let mut own = counted(sampler.epoch(&group, epoch));
                own.sort();
                (sampler.epoch(&group, epoch).count(), own)
            })
        });
        for epoch in 0..2 {
            unanimous(shares.iter().map(|share| share[epoch].0).collect());
            let mut all = Vec::from_iter(shares.iter().flat_map(|share| share[epoch].1.clone()));
            all.sort();
            assert_eq!(all, Vec::from_iter(0..37));
        }
        assert!(shares.iter().all(|[first, second]| first.1 != second.1));
    }
}

#[test]
fn the_samplers_last_short_step_equals_one_process() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrapped(&group, 2);
        let len = 2 * group.world_size() + 1;
        let all = Vec::from_iter(0..len);
        let batches = Sampler::in_order(len, 2).epoch(&group, 0);
        for (own, all) in batches.zip(all.chunks(len - 1)) {
            let grads = ddp.step_on(&mut model, own, |model, items| straight(model, &items));
            let expected = gradients(&model, &straight(&model, all));
            assert_close(&gradients(&model, &grads.unwrap()), &expected, TOLERANCE);
        }
        assert_eq!(ddp.steps(), 2);
    });
}

#[test]
fn a_metric_over_the_samplers_batches_counts_no_item_twice() {
    for (len, ranks) in [(5, 2), (1, 3)] {
        let totals = unanimous(on_threads(ranks, move |group| {
            let mut totals = [0.0; 2];
            for batch in Sampler::in_order(len, 2).epoch(&group, 0) {
                let (weight, items) = (batch.weight(), batch.into_item().unwrap());
                let sum: usize = items.iter().map(|item| item + 1).sum();
                totals[0] += weight * sum as f64 / items.len() as f64;
                totals[1] += weight;
            }
            group.host().all_reduce(&mut totals, ReduceOp::Sum).unwrap();
            totals
        }));
        assert_eq!(totals, [(len * (len + 1) / 2) as f64, len as f64]);
    }
}
