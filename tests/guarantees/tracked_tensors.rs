//! Guarantee: tracked tensors never crash a sync, and gradients flow where they are asked for.

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::{Batch, GradBucket, ProcessGroup, ReduceOp, Reduction};

use crate::case::{TOLERANCE, batch, items, union};
use crate::common::{Job, assert_close, device, gradients, numbers};
use crate::hooks::Hook;
use crate::layers::{Layers, backward, inputs, layers, straight, through, wrapped};
use crate::{SIZES, at_each_size};

/// Processes, so that each rank's warnings can be counted.
fn warns(times: usize, rank: fn(ProcessGroup)) {
    let job = Job::new();
    for ranks in SIZES {
        for ending in job.try_run(ranks, rank) {
            assert!(ending.result.is_some(), "{}", ending.output);
            let warnings = ending.output.matches("no gradient flows").count();
            assert_eq!(warnings, times, "{}", ending.output);
        }
    }
}

#[test]
fn one_given_to_a_collective_is_detached_with_a_single_warning() {
    warns(1, |group| {
        let ranks = group.world_size();
        let tracked = || Tensor::<1>::ones([ranks], &group.device().autodiff()).require_grad() * 2;
        let mut results = group.all_gather(tracked()).unwrap();
        results.push(group.broadcast(tracked(), 1).unwrap());
        results.push(group.all_reduce(tracked(), ReduceOp::Mean).unwrap());
        results.push(group.reduce_scatter(tracked(), ReduceOp::Max).unwrap());
        for result in results {
            assert!(result.is_autodiff() && !result.is_tracked());
            assert_eq!(numbers(result)[0], 2.0);
        }
    });
}

#[test]
fn one_returned_by_a_hook_is_detached_with_a_single_warning() {
    warns(1, |group| {
        let (mut ddp, mut model) = wrapped(&group, 3);
        let weight = model[0].weight.clone();
        ddp.set_hook(Hook(move |bucket: GradBucket| {
            let tracked_zero = weight.val().sum() * 0.0;
            Reduction::Sum(bucket.into_tensor().autodiff() + tracked_zero)
        }));
        let plain = layers(3, 0, &device());
        for step in 0..2 {
            let own = batch(items(step, group.rank()));
            let grads = ddp.step_on(&mut model, own, |model, items| straight(model, &items));
            let expected = straight(&plain, &union(step, group.world_size()));
            let actual = gradients(&model, &grads.unwrap());
            assert_close(&actual, &gradients(&plain, &expected), TOLERANCE);
        }
    });
}

#[test]
fn untracked_tensors_and_trainable_leaves_cause_no_warning() {
    warns(0, |group| {
        let ones = Tensor::<1>::ones([2], &group.device().autodiff());
        group.all_reduce(ones.clone(), ReduceOp::Sum).unwrap();
        group
            .all_reduce_with_grad(ones.clone().require_grad())
            .unwrap();
        group.broadcast(ones.require_grad(), 0).unwrap();
        wrapped(&group, 1);
    });
}

#[test]
fn a_tracked_loss_can_be_reduced_in_the_middle_of_a_step() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrapped(&group, 2);
        let grads = ddp.step(&mut model, |model| {
            let output = through(model, 0..2, inputs(model, &[7]));
            let mean = group.all_reduce(output.clone(), ReduceOp::Max).unwrap();
            assert_eq!(numbers(mean), numbers(output.clone()));
            backward(model, output)
        });
        let expected = gradients(&model, &straight(&model, &[7]));
        assert_close(&gradients(&model, &grads.unwrap()), &expected, TOLERANCE);
    });
}

type Whole = fn(&ProcessGroup, Tensor<2>) -> Tensor<2>;

/// Each row's loss depends on the rows of all ranks, through `whole`.
fn mixed(
    model: &Layers,
    items: &[usize],
    whole: impl Fn(Tensor<2>) -> Tensor<2>,
) -> GradientsParams {
    let own = through(model, [0], inputs(model, items));
    let all = whole(own.clone());
    let attended = own.clone().matmul(all.clone().transpose()).matmul(all);
    backward(model, through(model, [1], own + attended))
}

fn matches_one_process(across_ranks: Whole, alone: fn(Tensor<2>) -> Tensor<2>) {
    at_each_size(move |group| {
        let (mut ddp, mut model) = wrapped(&group, 2);
        let (rank, ranks) = (group.rank(), group.world_size());
        // In the second step, rank 0 only replays a batch.
        for step in 0..2 {
            let own = match (step, rank) {
                (1, 0) => Batch::new(vec![98, 99], 0.0),
                _ => batch(items(step, rank)),
            };
            let body = |model: &Layers, items: Vec<usize>| {
                mixed(model, &items, |own| across_ranks(&group, own))
            };
            let grads = ddp.step_on(&mut model, own, body).unwrap();
            let expected = mixed(&model, &union(step, ranks)[step..], alone);
            let (actual, expected) = (gradients(&model, &grads), gradients(&model, &expected));
            assert_close(&actual, &expected, TOLERANCE);
        }
    });
}

#[test]
fn gradients_flow_through_the_differentiable_all_reduce() {
    matches_one_process(
        |group, own| group.all_reduce_with_grad(own.sum_dim(0)).unwrap(),
        |all| all.sum_dim(0),
    );
}

#[test]
fn gradients_flow_through_the_differentiable_all_gather() {
    matches_one_process(
        |group, own| Tensor::cat(group.all_gather_with_grad(own).unwrap(), 0),
        |all| all,
    );
}

#[test]
fn two_of_one_shape_keep_their_order_on_ranks_whose_graphs_differ_in_depth() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrapped(&group, 2);
        let deep = group.rank() % 2;
        let body = |model: &Layers, items: &[usize], sum: &dyn Fn(Tensor<2>) -> Tensor<2>| {
            let x = inputs(model, items);
            let [first, second] = [0, 1].map(|layer| {
                let idle_steps = if layer == deep { 8 } else { 0 };
                let own = through(model, [layer], x.clone());
                let own = (0..idle_steps).fold(own, |own, _| own * 1.0);
                sum(own.sum_dim(0))
            });
            backward(model, x * (first - second * 2.0))
        };
        let sum = |own| group.all_reduce_with_grad(own).unwrap();
        let own = batch(items(0, group.rank()));
        let grads = ddp.step_on(&mut model, own, |model, own| body(model, &own, &sum));
        let expected = body(&model, &union(0, group.world_size()), &|all| all);
        let (actual, expected) = (
            gradients(&model, &grads.unwrap()),
            gradients(&model, &expected),
        );
        assert_close(&actual, &expected, TOLERANCE);
    });
}

#[test]
fn outside_a_step_the_gradient_is_that_of_the_sum_of_the_ranks_losses() {
    at_each_size(|group| {
        let (rank, ranks) = (group.rank() as f64, group.world_size() as f64);
        let x = Tensor::<1>::ones([1], &group.device().autodiff()).require_grad();
        let sum = group.all_reduce_with_grad(x.clone() * 3.0).unwrap();
        assert_eq!(numbers(sum.clone()), [3.0 * ranks]);
        let grads = (sum * (rank + 1.0)).backward();
        let expected = 3.0 * ranks * (ranks + 1.0) / 2.0;
        assert_eq!(numbers(x.grad(&grads).unwrap()), [expected]);
    });
}
