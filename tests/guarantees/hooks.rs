//! Guarantee: hooks see each bucket in full, keep state, and never wait.

use std::collections::BTreeMap;
use std::sync::mpsc;

use burn::prelude::*;
use burn_ddp::{CommHook, Ddp, DdpConfig, Error, GradBucket, HookState, Reduction};

use crate::at_each_size;
use crate::case::{TOLERANCE, batch, items, union};
use crate::common::{Values, assert_close, device, gradients, numbers, on_threads};
use crate::layers::{Layers, WIDTH, layers, straight, wrapped};

/// A hook of one round.
pub struct Hook<F>(pub F);

impl<F: FnMut(GradBucket) -> Reduction + Send + 'static> CommHook for Hook<F> {
    fn reduce(&mut self, bucket: GradBucket, _: &mut HookState) -> Reduction {
        (self.0)(bucket)
    }
}

/// Passes on every bucket that `ddp` reduces from now on.
pub fn record_buckets(ddp: &mut Ddp) -> mpsc::Receiver<GradBucket> {
    let (sender, receiver) = mpsc::channel();
    ddp.set_hook(Hook(move |bucket: GradBucket| {
        sender.send(bucket.clone()).unwrap();
        Reduction::Sum(bucket.into_tensor())
    }));
    receiver
}

fn step(ddp: &mut Ddp, model: &mut Layers, rank: usize) -> burn_ddp::Result<Values> {
    let body = |model: &Layers, items: Vec<usize>| straight(model, &items);
    let grads = ddp.step_on(model, batch(items(0, rank)), body)?;
    Ok(gradients(model, &grads))
}

fn plain_gradients(items: &[usize]) -> Values {
    let model = layers(3, 0, &device());
    gradients(&model, &straight(&model, items))
}

fn times(mut values: Values, factor: f64) -> Values {
    let all = values.values_mut().flatten();
    all.for_each(|value| *value *= factor);
    values
}

#[test]
fn a_hook_that_only_sums_gives_the_bits_of_no_hook() {
    for ranks in 2..=4 {
        on_threads(ranks, move |group| {
            let own = 10 * group.rank();
            let [plain, hooked] = [false, true].map(|has_hook| {
                let (mut ddp, mut model) = wrapped(&group, 3);
                if has_hook {
                    ddp.set_hook(Hook(|bucket: GradBucket| {
                        Reduction::Sum(bucket.into_tensor())
                    }));
                }
                let grads = ddp.step(&mut model, |model| straight(model, &[own]));
                gradients(&model, &grads.unwrap())
            });
            assert_eq!(plain, hooked);
            let all = Vec::from_iter((0..ranks).map(|rank| 10 * rank));
            assert_close(&plain, &plain_gradients(&all), TOLERANCE);
        });
    }
}

#[test]
fn is_last_is_true_once_on_the_last_bucket_also_after_the_plan_changes() {
    at_each_size(|group| {
        let mut model = layers(3, 0, &group.device().autodiff());
        model.iter_mut().for_each(|layer| layer.bias = None);
        let config = DdpConfig::new().with_bucket_bytes(1);
        let (mut ddp, mut model) = Ddp::new(&group, model, config).unwrap();
        let buckets = record_buckets(&mut ddp);
        let mut seen = |model: &mut Layers| {
            step(&mut ddp, model, group.rank()).unwrap();
            let facts = |bucket: GradBucket| (bucket.index(), bucket.count(), bucket.is_last());
            Vec::from_iter(buckets.try_iter().map(facts))
        };
        let three = [(0, 3, false), (1, 3, false), (2, 3, true)];
        assert_eq!(seen(&mut model), three);
        assert_eq!(seen(&mut model), three);
        model = model.freeze();
        model[1] = model[1].clone().unfreeze();
        assert_eq!(seen(&mut model), [(0, 1, true)]);
        assert_eq!(seen(&mut model.unfreeze()), three);
    });
}

#[test]
fn a_bucket_gives_each_parameters_path_shape_and_share_of_the_gradient() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrapped(&group, 3);
        let buckets = record_buckets(&mut ddp);
        step(&mut ddp, &mut model, group.rank()).unwrap();

        let mut views = BTreeMap::new();
        for bucket in buckets.try_iter() {
            let mut joined = Vec::new();
            for param in bucket.params() {
                let rank = if param.path.ends_with("bias") { 1 } else { 2 };
                assert_eq!(param.shape.as_slice(), vec![WIDTH; rank]);
                joined.extend(numbers(bucket.view(param)));
                views.insert(param.path.clone(), numbers(bucket.view(param)));
            }
            assert_eq!(joined, numbers(bucket.into_tensor()));
        }
        let own = items(0, group.rank());
        let share = own.len() as f64 / union(0, group.world_size()).len() as f64;
        assert_close(&views, &times(plain_gradients(&own), share), TOLERANCE);
    });
}

/// Gathers instead of summing, and multiplies by the number of times it has seen the bucket.
struct Counting {
    ranks: usize,
}

impl CommHook for Counting {
    fn reduce(&mut self, bucket: GradBucket, state: &mut HookState) -> Reduction {
        let zero = || Tensor::zeros([1], &bucket.tensor().device());
        let count = state.local.entry(bucket.index().to_string());
        let count = count.or_insert_with(zero);
        *count = count.clone() + 1.0;
        Reduction::Gather(bucket.into_tensor())
    }

    fn resume(&mut self, index: usize, all: Tensor<1>, state: &mut HookState) -> Reduction {
        let sum = all
            .reshape([self.ranks as i32, -1])
            .sum_dim(0)
            .flatten(0, 1);
        Reduction::Done(sum * state.local[&index.to_string()].clone())
    }
}

#[test]
fn a_hook_keeps_state_and_is_resumed_with_what_it_asked_for() {
    at_each_size(|group| {
        let ranks = group.world_size();
        let (mut ddp, mut model) = wrapped(&group, 3);
        ddp.set_hook(Counting { ranks });
        for count in 1..=3 {
            let expected = times(plain_gradients(&union(0, ranks)), count.into());
            let actual = step(&mut ddp, &mut model, group.rank()).unwrap();
            assert_close(&actual, &expected, TOLERANCE);
        }
    });
}

#[test]
fn a_result_of_the_wrong_length_is_an_error_on_every_rank() {
    at_each_size(|group| {
        let model = layers(3, 0, &group.device().autodiff());
        let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
        ddp.set_hook(Hook(|bucket: GradBucket| {
            Reduction::Sum(bucket.into_tensor().narrow(0, 0, 7))
        }));
        let error: Error = step(&mut ddp, &mut model, group.rank()).unwrap_err();
        let text = error.to_string();
        assert!(text.contains("gave 7 values for bucket 0"), "{text}");
    });
}
