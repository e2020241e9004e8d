//! What a step's closure can ask and do, alike on one rank and on several.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::module::RunningState;
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::{Batch, CurrentBatch, Ddp, DdpConfig, ReduceOp, Reduction, Sampler};

use crate::at_each_size;
use crate::case::{TOLERANCE, batch, items, union};
use crate::common::{
    Job, assert_close, device, gradients, numbers, on_backward, on_threads, pass_barrier, weights,
};
use crate::hooks::Hook;
use crate::layers::{Layers, WIDTH, backward, inputs, layers, loss, straight, through, wrapped};

#[test]
fn a_gradient_that_one_rank_drops_is_dropped_on_all() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrapped(&group, 2);
        let (rank, plain) = (group.rank(), layers(2, 0, &device()));
        let mut expected = gradients(&plain, &straight(&plain, &union(0, group.world_size())));
        let drop_a_weight = |model: &Layers, items: Vec<usize>| {
            let mut grads = straight(model, &items);
            if rank == 1 {
                grads.remove::<2>(model[0].weight.id);
            }
            grads
        };
        let grads = ddp.step_on(&mut model, batch(items(0, rank)), drop_a_weight);
        expected.remove("0.weight").unwrap();
        assert_close(&gradients(&model, &grads.unwrap()), &expected, TOLERANCE);

        let drop_all = |model: &Layers| {
            Some(straight(model, &[rank]))
                .filter(|_| rank != 0)
                .unwrap_or_default()
        };
        assert!(ddp.step(&mut model, drop_all).unwrap().is_empty());
    });
}

#[test]
fn what_a_replay_drops_is_kept() {
    on_threads(2, |group| {
        let (mut ddp, mut model) = wrapped(&group, 2);
        let body = |model: &Layers, ()| {
            let grads = straight(model, &[group.rank()]);
            match CurrentBatch::get().unwrap().is_replay() {
                true => GradientsParams::new(),
                false => grads,
            }
        };
        let grads = ddp.step_on(&mut model, Batch::new((), group.rank() as f64), body);
        let plain = layers(2, 0, &device());
        let expected = gradients(&plain, &straight(&plain, &[1]));
        assert_close(&gradients(&model, &grads.unwrap()), &expected, TOLERANCE);
    });
}

#[test]
fn a_model_that_counts_its_rows_can_leave_replays_out() {
    on_threads(2, |group| {
        let ((mut ddp, mut model), mut rows) = (wrapped(&group, 1), 0.0);
        for batch in Sampler::in_order(17, 8).epoch(&group, 0) {
            let weight = batch.weight();
            let body = |model: &Layers, items: Vec<usize>| {
                let current = CurrentBatch::get().unwrap();
                assert_eq!(current.weight(), weight);
                let own = if current.is_replay() { 0 } else { items.len() };
                let own = Tensor::<1>::full([1], own as f32, &group.device());
                rows += numbers(group.all_reduce(own, ReduceOp::Sum).unwrap())[0];
                straight(model, &items)
            };
            ddp.step_on(&mut model, batch, body).unwrap();
        }
        assert_eq!((rows, CurrentBatch::get()), (17.0, None));
    });
}

#[test]
fn a_buffer_that_gets_its_shape_in_forward_reaches_a_rank_that_replays() {
    for (micro_batches, with_data) in [(1, 0), (1, 1), (2, 0), (2, 1)] {
        on_threads(2, move |group| {
            let device = group.device().autodiff();
            let empty = RunningState::new(Tensor::<1>::zeros([0], &device));
            let model = (layers(1, 0, &device), empty);
            let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
            let body = |model: &(Layers, RunningState<Tensor<1>>), ()| {
                if model.1.value_sync().dims() == [0] {
                    model
                        .1
                        .update(Tensor::full([3], 7 + group.rank() as i32, &device));
                }
                straight(&model.0, &[group.rank()])
            };
            let own = || Batch::new((), f64::from(group.rank() == with_data));
            for _ in 0..2 {
                (1..micro_batches).for_each(|_| ddp.accumulate(&mut model, own(), body).unwrap());
                ddp.step_on(&mut model, own(), body).unwrap();
                assert_eq!(numbers(model.1.value_sync()), [7.0 + with_data as f64; 3]);
            }
        });
    }
}

#[test]
fn a_panic_puts_batch_norms_statistics_back_on_any_number_of_ranks() {
    for ranks in [1, 2] {
        on_threads(ranks, |group| {
            let model = BatchNormConfig::new(WIDTH).init(&group.device().autodiff());
            let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
            let before = weights(&model);
            pass_barrier(&group);
            let body = |model: &BatchNorm| -> GradientsParams {
                model.forward(inputs(model, &[1, 2]));
                panic!("this step is meant to fail")
            };
            let outcome = catch_unwind(AssertUnwindSafe(|| ddp.step(&mut model, body)));
            assert!(!outcome.is_ok_and(|it| it.is_ok()));
            assert_eq!(weights(&model), before);
        });
    }
}

#[test]
fn gradients_are_found_in_the_same_places_on_any_number_of_ranks() {
    for ranks in [1, 2] {
        on_threads(ranks, |group| {
            let (mut ddp, mut model) = wrapped(&group, 1);
            let body = |model: &Layers| {
                let grads = loss(through(model, [0], inputs(model, &[group.rank()]))).backward();
                assert!(model[0].weight.grad(&grads).is_some());
                assert!(model[0].weight.val().grad(&grads).is_none());
                GradientsParams::from_grads(grads, model)
            };
            ddp.step(&mut model, body).unwrap();
        });
    }
}

#[test]
fn a_parameter_can_be_read_during_backward_and_in_a_hook() {
    on_threads(2, |group| {
        let (mut ddp, mut model) = wrapped(&group, 2);
        let (sender, tapped) = std::sync::mpsc::channel::<Layers>();
        ddp.set_hook(Hook(move |bucket: burn_ddp::GradBucket| {
            tapped
                .try_iter()
                .for_each(|model| drop(model[0].weight.val()));
            Reduction::Sum(bucket.into_tensor())
        }));
        let body = |model: &Layers, items: Vec<usize>| {
            sender.send(model.clone()).unwrap();
            let weight = std::sync::Mutex::new(model[1].weight.clone());
            let read = move || drop(weight.lock().unwrap().val());
            // This runs before any tap has.
            backward(
                model,
                on_backward(through(model, 0..2, inputs(model, &items)), read),
            )
        };
        let grads = ddp.step_on(&mut model, batch(items(0, group.rank())), body);
        let plain = layers(2, 0, &device());
        let expected = gradients(&plain, &straight(&plain, &union(0, 2)));
        assert_close(&gradients(&model, &grads.unwrap()), &expected, TOLERANCE);
    });
}

#[test]
fn ranks_with_identical_batches_are_told() {
    let job = Job::new();
    let told = [[5, 6, 5], [5, 6, 7]].map(|items| {
        let endings = job.try_run(3, |group| {
            let (mut ddp, mut model) = wrapped(&group, 2);
            let body = |model: &Layers| straight(model, &[items[group.rank()]]);
            (0..3).for_each(|_| drop(ddp.step(&mut model, body).unwrap()));
        });
        let outputs = endings
            .iter()
            .map(|it| it.result.map(|()| &it.output).unwrap());
        outputs
            .map(|it| it.matches("ranks 0 and 2 got identical").count())
            .sum::<usize>()
    });
    assert_eq!(told, [1, 0]);
}
