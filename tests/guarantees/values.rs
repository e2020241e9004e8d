//! Values that steps return, and that ranks average, share or make on the first.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use burn::prelude::*;
use burn_ddp::{Batch, Error};
use serde::{Deserialize, Serialize};

use crate::at_each_size;
use crate::case::{batch, items, union};
use crate::common::{assert_close, gradients, numbers, on_threads};
use crate::layers::{Layers, inputs, loss, straight, through, wrapped};

fn loss_on(model: &Layers, items: &[usize]) -> Tensor<1> {
    loss(through(model, 0..2, inputs(model, items)))
}

#[test]
fn the_mean_of_what_a_step_returns_is_the_loss_of_one_process() {
    on_threads(3, |group| {
        let (mut ddp, mut model) = wrapped(&group, 2);
        let own = match group.rank() {
            0 => vec![batch(items(0, 0)), Batch::new(vec![99], 0.0)],
            1 => vec![batch(items(0, 1)), Batch::empty(), batch(items(0, 2))],
            _ => Vec::new(),
        };
        let step = ddp.step_with(&mut model, own, |model, items| {
            let loss = loss_on(model, &items);
            (burn_ddp::backward(&loss, model), numbers(loss)[0])
        });
        let (grads, losses) = step.unwrap();
        assert_eq!(losses.len(), [1, 2, 0][group.rank()]);
        let expected = numbers(loss_on(&model, &union(0, 3)))[0];
        assert!((group.weighted_mean(losses).unwrap() - expected).abs() < 1e-6);
        let expected = gradients(&model, &straight(&model, &union(0, 3)));
        assert_close(&gradients(&model, &grads), &expected, 1e-5);
    });
}

#[test]
fn a_mean_ignores_what_has_no_weight_and_refuses_a_bad_one() {
    on_threads(2, |group| {
        let mean = |pairs: [(f64, f64); 2]| group.weighted_mean([pairs[group.rank()]]);
        assert_eq!(mean([(1.0, 1.0), (5.0, 3.0)]).unwrap(), 4.0);
        assert_eq!(mean([(2.0, 1.0), (f64::NAN, 0.0)]).unwrap(), 2.0);
        assert!(mean([(2.0, 0.0), (3.0, 0.0)]).unwrap().is_nan());
        for weight in [-1.0, f64::NAN, f64::INFINITY] {
            let error = mean([(1.0, 2.0), (1.0, weight)]).unwrap_err();
            assert!(error.to_string().starts_with("rank 1: the weights"));
        }
    });
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Note {
    Nothing,
    Counts(BTreeMap<(u8, char), Vec<u128>>, Option<f32>),
}

fn note(rank: usize) -> Note {
    let counts = [((1, 'é'), vec![u128::MAX; 40_000 * rank])];
    match rank {
        0 => Note::Nothing,
        _ => Note::Counts(counts.into(), Some(f32::INFINITY)),
    }
}

#[test]
fn values_of_any_size_are_gathered_and_broadcast() {
    on_threads(1, |group| {
        assert_eq!(group.all_gather_value(&()).unwrap(), [()])
    });
    at_each_size(|group| {
        let (own, ranks) = (note(group.rank()), group.world_size());
        assert!(group.all_gather_value(&own).unwrap() == Vec::from_iter((0..ranks).map(note)));
        for root in 0..ranks {
            assert!(group.broadcast_value(&own, root).unwrap() == note(root));
        }
        let error = group.broadcast_value(&own, ranks).unwrap_err();
        assert!(
            error.to_string().contains("cannot broadcast from"),
            "{error}"
        );
    });
}

#[test]
fn a_value_of_another_type_is_an_error() {
    on_threads(2, |group| {
        let error = match group.rank() {
            0 => group.all_gather_value(&1_u8).unwrap_err(),
            _ => group.all_gather_value(&"one".to_owned()).unwrap_err(),
        };
        assert!(error.to_string().contains("use one type"), "{error}");
    });
}

#[test]
fn the_first_rank_works_after_all_have_come_and_before_any_goes_on() {
    let count = Arc::new(AtomicUsize::new(0));
    on_threads(3, move |group| {
        count.fetch_add(1, SeqCst);
        let work = || Ok::<_, Error>((group.rank(), count.fetch_add(10, SeqCst)));
        assert_eq!(group.on_first_rank(work).unwrap(), (0, 3));
        assert_eq!(count.load(SeqCst), 13);
    });
}

#[test]
fn all_ranks_learn_why_the_first_failed_and_can_go_on() {
    at_each_size(|group| {
        let error = group.on_first_rank(|| Err::<(), _>("no disk")).unwrap_err();
        assert!(matches!(&error, Error::FirstRank(why) if why == "no disk"));
        let panics = || group.on_first_rank::<(), Error>(|| panic!("no luck"));
        match catch_unwind(AssertUnwindSafe(panics)) {
            Ok(result) => assert!(result.unwrap_err().to_string().ends_with("no luck")),
            Err(_) => assert_eq!(group.rank(), 0),
        }
        group.barrier().unwrap();
    });
}
