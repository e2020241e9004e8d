//! More than one `backward()` in a step, and more than one model on a group.

use burn::optim::{GradientsAccumulator, GradientsParams, SgdConfig};
use burn::prelude::*;
use burn_ddp::{Batch, Ddp, DdpConfig};

use crate::at_each_size;
use crate::case::{Case, RATE, TOLERANCE, batch, items, union};
use crate::common::{Spy, assert_close, device, gradients, weights};
use crate::hooks::record_buckets;
use crate::layers::{Layers, backward, inputs, layers, straight, through, wrapped};

fn added(model: &Layers, parts: [GradientsParams; 2]) -> GradientsParams {
    let mut sum = GradientsAccumulator::new();
    for part in parts {
        sum.accumulate(model, part);
    }
    sum.grads()
}

fn two_outputs(model: &Layers, items: &[usize]) -> [Tensor<2>; 2] {
    [[0, 1], [2, 0]].map(|route| through(model, route, inputs(model, items)))
}

fn check(body: fn(&Layers, &[usize]) -> GradientsParams) {
    let case = Case::new(|seed, device| layers(3, seed, device), body);
    case.check();
    let accumulating = case.with_batches(|step, rank| match (step + rank) % 3 {
        0 => vec![batch(items(step, rank)), Batch::empty()],
        _ => vec![batch(items(step, rank)), batch(items(step + 50, rank))],
    });
    accumulating.check();
}

#[test]
fn forward_and_backward_twice() {
    check(|model, items| {
        let pass = |route| backward(model, through(model, route, inputs(model, items)));
        added(model, [[0, 1], [2, 0]].map(pass))
    });
}

#[test]
fn two_forwards_and_then_their_backwards_in_either_order() {
    check(|model, items| added(model, two_outputs(model, items).map(|x| backward(model, x))));
    check(|model, items| {
        let [first, second] = two_outputs(model, items);
        added(model, [second, first].map(|x| backward(model, x)))
    });
}

#[test]
fn a_rank_that_calls_backward_less_often_makes_an_error_and_no_hang() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrapped(&group, 2);
        let outcome = ddp.step(&mut model, |model| {
            if group.rank() == 1 {
                straight(model, &[1]);
            }
            straight(model, &[2])
        });
        let text = outcome.unwrap_err().to_string();
        assert!(text.contains("make the same calls on every rank"), "{text}");
    });
}

#[test]
fn a_forward_that_began_before_the_step_is_averaged_too() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrapped(&group, 3);
        // With a buffer, the step reads the model once more before it ends.
        model[2].bias = model[2].bias.clone().freeze();
        for inside in [vec![], vec![2], vec![0, 1, 2], vec![1, 0]] {
            for before in 1..=2 {
                let begin = |model: &Layers, items: &[usize]| {
                    through(model, 0..before, inputs(model, items))
                };
                let finish = |model: &Layers, x| backward(model, through(model, inside.clone(), x));
                let own = batch(items(0, group.rank())).map(|items| begin(&model, &items));
                let grads = ddp.step_on(&mut model, own, finish).unwrap();
                let expected = finish(&model, begin(&model, &union(0, group.world_size())));
                let (actual, expected) = (gradients(&model, &grads), gradients(&model, &expected));
                assert_close(&actual, &expected, TOLERANCE);
            }
        }
    });
}

fn critic_loss(critic: &Layers, maker: &Layers, items: &[usize]) -> GradientsParams {
    let fake = through(maker, 0..3, inputs(maker, items)).detach();
    let real = inputs(critic, items).abs();
    backward(
        critic,
        through(critic, 0..2, real) - through(critic, 0..2, fake),
    )
}

fn maker_loss(maker: &Layers, critic: &Layers, items: &[usize]) -> GradientsParams {
    let fake = through(maker, 0..3, inputs(maker, items));
    backward(maker, through(critic, 0..2, fake))
}

#[test]
fn a_gan_equals_one_process() {
    at_each_size(|group| {
        let mut optim = SgdConfig::new().init();
        let (mut maker_ddp, mut maker) = wrapped(&group, 3);
        let (mut critic_ddp, mut critic) = wrapped(&group, 2);
        let mut plain = (layers(3, 0, &device()), layers(2, 0, &device()));
        for step in 0..4 {
            let own = || batch(items(step, group.rank()));
            let grads = critic_ddp.step_on(&mut critic, own(), |critic, items| {
                critic_loss(critic, &maker, &items)
            });
            critic = optim.step(RATE, critic, grads.unwrap());
            let grads = maker_ddp.step_on(&mut maker, own(), |maker, items| {
                maker_loss(maker, &critic, &items)
            });
            maker = optim.step(RATE, maker, grads.unwrap());

            let all = union(step, group.world_size());
            let grads = critic_loss(&plain.1, &plain.0, &all);
            plain.1 = optim.step(RATE, plain.1, grads);
            let grads = maker_loss(&plain.0, &plain.1, &all);
            plain.0 = optim.step(RATE, plain.0, grads);
        }
        maker_ddp.check_replicas(&mut maker).unwrap();
        critic_ddp.check_replicas(&mut critic).unwrap();
        assert_close(&weights(&(maker, critic)), &weights(&plain), TOLERANCE);
    });
}

#[test]
fn another_models_forward_does_not_make_a_step_send_its_gradients_twice() {
    at_each_size(|group| {
        let (group, spy) = Spy::on(group);
        let (mut maker_ddp, mut maker) = wrapped(&group, 3);
        let (mut critic_ddp, mut critic) = wrapped(&group, 2);
        let hooked = [&mut maker_ddp, &mut critic_ddp].map(record_buckets);
        // With no optimizer, the leaves stay, and so does whatever the last step left on them.
        for _ in 0..3 {
            let body = |critic: &Layers| critic_loss(critic, &maker, &[1]);
            critic_ddp.step(&mut critic, body).unwrap();
            let body = |maker: &Layers| maker_loss(maker, &critic, &[1]);
            maker_ddp.step(&mut maker, body).unwrap();
        }
        let buckets = hooked.iter().flat_map(|buckets| buckets.try_iter());
        assert_eq!(spy.launched(), buckets.count());
    });
}

#[test]
fn ranks_that_step_two_models_in_different_orders_get_an_error() {
    at_each_size(|group| {
        let wrap = || Ddp::new(&group, layers(1, 0, &device()), DdpConfig::new()).unwrap();
        let mut twins = [wrap(), wrap()];
        crate::common::pass_barrier(&group);
        let (ddp, model) = &mut twins[group.rank() % 2];
        let outcome = ddp.step(model, |model| straight(model, &[1]));
        let text = outcome.unwrap_err().to_string();
        assert!(text.contains("different calls"), "{text}");
    });
}
