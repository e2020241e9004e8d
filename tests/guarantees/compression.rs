//! The built-in hooks.

use burn::prelude::*;
use burn_ddp::{Compression, Ddp, DdpConfig, ProcessGroup};

use crate::case::Case;
use crate::common::{assert_close, gradients, numbers, on_threads, rows, unanimous};
use crate::layers::{Knob, layers, straight, with_gradient};
use crate::{SIZES, at_each_size};

const POWER_SGD: Compression = Compression::PowerSgd {
    rank: 2,
    warmup_steps: 0,
};

/// One square matrix, whose gradients go through a hook.
struct Compressed {
    ddp: Ddp,
    knob: Knob,
}

impl Compressed {
    fn new(group: &ProcessGroup, side: usize, compression: Compression) -> Self {
        let knob = Knob::from_tensor(Tensor::ones([side; 2], &group.device().autodiff()));
        let config = DdpConfig::new().with_compression(compression);
        let (ddp, knob) = Ddp::new(group, knob, config).unwrap();
        Self { ddp, knob }
    }

    fn average(&mut self, own: Tensor<2>) -> Tensor<2> {
        let body = |knob: &Knob| with_gradient(knob, own.autodiff());
        let grads = self.ddp.step(&mut self.knob, body).unwrap();
        grads.get(self.knob.id).unwrap()
    }
}

fn noise(seed: usize, side: usize, device: &Device) -> Tensor<2> {
    rows(
        &Vec::from_iter(1000 * seed..1000 * seed + side),
        side,
        device,
    )
}

fn mean_over_ranks(group: &ProcessGroup, of: impl Fn(usize) -> Tensor<2>) -> Tensor<2> {
    let sum = (0..group.world_size()).map(of).reduce(|a, b| a + b);
    sum.unwrap() / group.world_size() as f64
}

fn relative_error(actual: Tensor<2>, expected: Tensor<2>) -> f64 {
    let norm = |x: Tensor<2>| numbers(x.square().sum().sqrt())[0];
    norm(actual - expected.clone()) / norm(expected)
}

#[test]
fn half_precision_hooks_equal_one_process_to_their_precision() {
    // Three roundings, of 2⁻¹¹ or 2⁻⁸ each: of the ranks' shares, and of two sums.
    for (compression, tolerance) in [(Compression::Fp16, 1.5e-3), (Compression::Bf16, 1.2e-2)] {
        let mut case = Case::new(|seed, device| layers(3, seed, device), straight);
        let exact = case.check_on(2);
        case.config = case.config.with_compression(compression);
        case.tolerance = tolerance;
        assert_ne!(case.check_on(2), exact);
        case.check_on(3);
    }
}

#[test]
fn half_precision_hooks_do_not_overflow_where_the_mean_does_not() {
    at_each_size(|group| {
        for (compression, value, precision) in [
            (Compression::Fp16, 4e4, 1e-3),
            (Compression::Bf16, 1e15, 1e-2),
        ] {
            let own = Tensor::full([2, 2], value, &group.device());
            let mean = Compressed::new(&group, 2, compression).average(own.clone());
            assert!(relative_error(mean, own) < precision);
        }
    });
}

#[test]
fn each_hook_sends_what_it_promises() {
    at_each_size(|group| {
        let own = noise(group.rank(), 96, &group.device());
        let sent = |compression| {
            let mut compressed = Compressed::new(&group, 96, compression);
            let before = group.bytes_sent();
            compressed.average(own.clone());
            let mut sent = [(group.bytes_sent() - before) as f64];
            group
                .host()
                .all_reduce(&mut sent, burn_ddp::ReduceOp::Sum)
                .unwrap();
            sent[0]
        };
        let plain = sent(Compression::None);
        for (compression, share) in [
            (Compression::Fp16, 0.55),
            (Compression::Bf16, 0.55),
            (POWER_SGD, 0.1),
        ] {
            let sent = sent(compression);
            assert!(
                sent < share * plain,
                "{compression:?} sent {sent} of {plain}"
            );
        }
    });
}

#[test]
fn power_sgd_is_exact_on_a_gradient_of_low_rank() {
    at_each_size(|group| {
        let device = group.device();
        let of = |rank: usize| {
            let left = noise(9, 24, &device).narrow(1, 0, 2);
            left.matmul(noise(rank, 24, &device).narrow(0, 0, 2))
        };
        let mean = Compressed::new(&group, 24, POWER_SGD).average(of(group.rank()));
        assert!(relative_error(mean, mean_over_ranks(&group, of)) < 1e-4);
    });
}

#[test]
fn power_sgd_sends_later_what_it_missed() {
    const STEPS: usize = 60;
    for ranks in SIZES {
        unanimous(on_threads(ranks, |group| {
            let of = |rank: usize| noise(rank, 8, &group.device());
            let mut compressed = Compressed::new(&group, 8, POWER_SGD);
            let sent = Vec::from_iter((0..STEPS).map(|_| compressed.average(of(group.rank()))));
            let expected = mean_over_ranks(&group, of);
            assert!(relative_error(sent[0].clone(), expected.clone()) > 0.5);
            let mean = sent.into_iter().reduce(|a, b| a + b).unwrap() / STEPS as f64;
            let error = relative_error(mean.clone(), expected);
            assert!(error < 0.1, "{error}");
            numbers(mean)
        }));
    }
}

#[test]
fn power_sgd_is_exact_while_it_warms_up() {
    at_each_size(|group| {
        let compression = Compression::PowerSgd {
            rank: 1,
            warmup_steps: 2,
        };
        let mut compressed = Compressed::new(&group, 8, compression);
        let of = |rank: usize| noise(rank, 8, &group.device());
        let exact = [0; 3].map(|_| {
            let mean = compressed.average(of(group.rank()));
            relative_error(mean, mean_over_ranks(&group, of)) < 1e-6
        });
        assert_eq!(exact, [true, true, false]);
    });
}

#[test]
fn power_sgd_shows_an_overflow_and_gets_over_it_and_over_zeros() {
    at_each_size(|group| {
        let mut compressed = Compressed::new(&group, 8, POWER_SGD);
        let full = |value: f32| Tensor::full([8, 8], value, &group.device());
        assert_eq!(numbers(compressed.average(full(0.0))), [0.0; 64]);
        // The squares of 1e25 overflow, though it is finite itself.
        for value in [1.0, 1e25, 1e-25] {
            let mean = Compressed::new(&group, 8, POWER_SGD).average(full(value));
            assert!(relative_error(mean / value, full(1.0)) < 1e-4, "{value}");
        }
        let own = if group.rank() == 1 {
            f32::INFINITY
        } else {
            1.0
        };
        let mean = numbers(compressed.average(full(own)));
        assert!(mean.iter().any(|value| !value.is_finite()));
        assert!(relative_error(compressed.average(full(3.0)), full(3.0)) < 1e-4);
    });
}

#[test]
fn power_sgd_keeps_each_parameter_of_a_bucket_apart() {
    // With one item in all, each weight's gradient has rank 1. Biases travel whole.
    let batches = |step, rank| match rank {
        1 => vec![crate::case::batch(vec![step])],
        _ => vec![burn_ddp::Batch::new(vec![99], 0.0)],
    };
    let mut case =
        Case::new(|seed, device| layers(3, seed, device), straight).with_batches(batches);
    case.config = DdpConfig::new().with_compression(Compression::PowerSgd {
        rank: 1,
        warmup_steps: 0,
    });
    case.check();
}

#[test]
fn power_sgd_keeps_the_residual_of_a_parameter_that_no_rank_uses() {
    let run = |idle_steps: usize| {
        unanimous(on_threads(2, move |group| {
            let device = group.device().autodiff();
            let knobs = [(); 2].map(|()| Knob::from_tensor(Tensor::zeros([8, 8], &device)));
            let (rank, warmup_steps) = (1, 0);
            let config =
                DdpConfig::new().with_compression(Compression::PowerSgd { rank, warmup_steps });
            let (mut ddp, mut model) = Ddp::new(&group, Vec::from(knobs), config).unwrap();
            let own = Vec::from_iter((0..8).map(|row| 8 * group.rank() + row));
            let mut step = |used: usize| {
                let body = |all: &Vec<Knob>| with_gradient(&all[used], rows(&own, 8, &device));
                let grads = ddp.step(&mut model, body).unwrap();
                gradients(&model, &grads)
            };
            step(0);
            (0..idle_steps).for_each(|_| drop(step(1)));
            step(0)
        }))
    };
    assert_close(&run(2), &run(0), 1e-5);
}
