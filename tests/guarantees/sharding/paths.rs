//! Ranks that use different parameters, or have different numbers of batches.

use std::sync::Arc;

use burn::module::Param;
use burn::optim::{AdamWConfig, SgdConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{Batch, Precision, Shard, Trainer};

use super::{Case, SHARDED, chain, config};
use crate::case::{batch, items, rank_of, step_of};
use crate::common::{assert_close, numbers, on_threads};
use crate::layers::{Layers, inputs, layers, loss, through};

/// By rank, each micro-batch's parameter and its gradient. Returns the step's two gradients.
fn gradients_of(shard: Shard, precision: Precision, work: Vec<Vec<(usize, f64)>>) -> [f64; 2] {
    let results = on_threads(work.len(), move |group| {
        let device = group.device().autodiff();
        let model = [(); 2].map(|()| Param::from_tensor(Tensor::<1>::zeros([1], &device)));
        let config = config(shard)
            .with_min_shard_bytes(0)
            .with_precision(precision);
        let mut trainer = Trainer::new(&group, model, SgdConfig::new().init(), config).unwrap();
        let batches = work[group.rank()].iter().map(|it| Batch::new(*it, 1.0));
        let loss = |model: &[Param<Tensor<1>>; 2], (at, slope): (usize, f64)| {
            model[at].val().cast(DType::F32) * slope
        };
        trainer.step(1.0, batches, loss).unwrap();
        trainer.gather().unwrap().map(|it| -numbers(it.val())[0])
    });
    crate::common::unanimous(results)
}

/// [pytorch#158719]
#[test]
fn each_rank_has_a_gradient_for_another_parameter() {
    for shard in SHARDED {
        let work = vec![vec![(0, 2.0)], vec![(1, 10.0)]];
        assert_eq!(gradients_of(shard, Precision::F32, work), [1.0, 5.0]);
    }
}

/// [open-instruct#1498, pytorch#196996]
#[test]
fn every_micro_batch_counts_and_so_does_a_parameter_first_used_in_the_last() {
    for shard in SHARDED {
        let work = vec![vec![(0, 1.0), (0, 3.0)]; 2];
        assert_eq!(gradients_of(shard, Precision::F32, work), [2.0, 0.0]);
        for precision in [Precision::F32, Precision::Bf16] {
            let work = vec![vec![(0, 1.0), (1, 3.0)]; 2];
            assert_eq!(gradients_of(shard, precision, work), [0.5, 1.5]);
        }
    }
}

/// [pytorch#155903, verl#7493]
#[test]
fn one_batch_cut_in_three_ways() {
    let expected = [(1, 4), (2, 2), (4, 1)].map(|(ranks, count)| {
        let mut case = chain(3);
        case.batches = Arc::new(move |step, rank| {
            Vec::from_iter((0..count).map(|at| batch(vec![100 * step + rank * count + at])))
        });
        SHARDED.map(|shard| case.check_on(ranks, shard))
    });
    (expected.iter().flatten()).for_each(|it| assert_close(it, &expected[0][0], 1e-5));
}

#[test]
fn ranks_have_unequal_numbers_of_micro_batches_or_none() {
    let mut case = chain(3);
    case.batches = Arc::new(|step, rank| match (step + rank) % 4 {
        0 => Vec::new(),
        1 => vec![Batch::new(vec![7], 0.0)],
        count => Vec::from_iter((0..count).map(|at| batch(items(10 * at + step, rank)))),
    });
    case.check();
}

#[test]
fn routes_differ_in_order_and_change_and_what_is_unused_does_not_decay() {
    let route = |item| match (step_of(item) / 2 + rank_of(item)) % 3 {
        0 => vec![0, 1, 2],
        1 => vec![2, 1, 0, 1],
        _ => vec![3],
    };
    let routed = move |model: &Layers, items: &[usize]| {
        let output = |&item: &usize| through(model, route(item), inputs(model, &[item]));
        loss(Tensor::cat(items.iter().map(output).collect(), 0))
    };
    let mut case = Case::new(|seed, _, device| layers(5, seed, device), routed);
    case.optimizer = |_| AdamWConfig::new().with_weight_decay(0.5).init();
    (case.steps, case.tolerance) = (6, 2e-4);
    case.check();
}

#[test]
fn evaluation_takes_any_number_of_batches_on_each_rank() {
    for shard in SHARDED {
        on_threads(3, move |group| {
            let model = layers(3, 0, &group.device().autodiff());
            let output =
                |model: &Layers, item| numbers(through(model, item % 3..3, inputs(model, &[item])));
            let own = || (0..2 * group.rank()).map(|at| at + group.rank());
            let expected = Vec::from_iter(own().map(|item| output(&model.valid(), item)));
            let mut trainer =
                Trainer::new(&group, model, SgdConfig::new().init(), config(shard)).unwrap();
            assert_eq!(trainer.evaluate(own(), output).unwrap(), expected);
        });
    }
}

/// A tape would also hold each weight that was fetched, for good.
#[test]
fn evaluation_has_no_autodiff() {
    for shard in super::MODES {
        on_threads(2, move |group| {
            let mut trainer = super::checkpoints::trainer(&group, 0, shard);
            let has_autodiff = |it: &Layers, ()| it[0].weight.val().is_autodiff();
            assert_eq!(trainer.evaluate([()], has_autodiff).unwrap(), [false]);
        });
    }
}

#[test]
fn collectives_of_any_groups_come_after_different_paths() {
    for shard in super::SHARDED {
        on_threads(3, move |group| {
            let pairs = [[0, 1], [1, 2]].map(|ranks| group.subgroup(&ranks).unwrap());
            let mut trainer = super::checkpoints::trainer(&group, 0, shard);
            let mut teacher = super::checkpoints::trainer(&group, 1, shard);
            let mut forward = |model: &Layers, ()| {
                let mut x = through(model, 0..group.rank(), inputs(model, &[group.rank()]));
                teacher
                    .evaluate([()], |it, ()| super::straight(it, &[0]))
                    .unwrap();
                for pair in pairs.iter().flatten() {
                    assert_eq!(pair.all_gather_value(&()).unwrap().len(), 2);
                    x = through(model, [2 - group.rank()], x);
                }
                assert_eq!(group.all_gather_value(&group.rank()).unwrap(), [0, 1, 2]);
                loss(x)
            };
            for _ in 0..3 {
                trainer
                    .step(0.1, [Batch::new((), 1.0)], &mut forward)
                    .unwrap();
                trainer.evaluate([()], &mut forward).unwrap();
            }
        });
    }
}
