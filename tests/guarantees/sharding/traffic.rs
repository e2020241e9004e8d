//! What a sharded step sends, and when.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use burn::nn::LinearConfig;
use burn::optim::SgdConfig;
use burn::tensor::DType;
use burn_ddp::{Batch, DdpConfig, GroupConfig, Precision, Shard, Trainer, autocast};

use super::{SHARDED, config};
use crate::common::{Spy, on_backward, on_threads, on_threads_with, rows};
use crate::layers::{Layers, inputs, layers, loss, through};

/// What all ranks send in a step, as a multiple of the model's bytes for each rank but one.
fn sent(config: DdpConfig, recovers: bool) -> f64 {
    let (ranks, count, width) = (3, 3, 128);
    let copies = move |it: GroupConfig| if recovers { it.with_min_ranks(1) } else { it };
    let bytes = on_threads_with(ranks, copies, move |group| {
        let device = group.device().autodiff();
        let layer = |_| {
            LinearConfig::new(width, width)
                .with_bias(false)
                .init(&device)
        };
        let model = Vec::from_iter((0..count).map(layer));
        let mut trainer =
            Trainer::new(&group, model, SgdConfig::new().init(), config.clone()).unwrap();
        let mut step = || {
            let (before, batch) = (
                group.bytes_sent(),
                Batch::new(rows(&[group.rank()], width, &device), 1.0),
            );
            let forward =
                |it: &Layers, x| loss(through(it, 0..count, autocast(x)).cast(DType::F32));
            trainer.step(0.1, [batch], forward).unwrap();
            group.bytes_sent() - before
        };
        step();
        step()
    });
    bytes.iter().sum::<u64>() as f64 / ((ranks - 1) * count * width * width * 4) as f64
}

#[test]
fn a_step_sends_what_the_docs_say() {
    // Backward does not need the first of the three weights.
    for (shard, fetches) in [(Shard::Optimizer, 1.0), (Shard::Full, 5.0 / 3.0)] {
        let in_bf16 = config(shard).with_precision(Precision::Bf16);
        for (actual, expected) in [
            (sent(config(shard), false), fetches + 1.0),
            (sent(in_bf16, false), fetches / 2.0 + 1.0),
            (sent(config(shard), true), fetches + 2.0),
        ] {
            assert!(
                (actual - expected).abs() < 0.02,
                "{shard}: {actual} for {expected}"
            );
        }
    }
}

#[test]
fn through_a_users_transport_gradients_leave_while_backward_goes_on() {
    for shard in SHARDED {
        on_threads(2, move |group| {
            let (group, spy) = Spy::on(group);
            let model = layers(6, 0, &group.device().autodiff());
            let mut trainer =
                Trainer::new(&group, model, SgdConfig::new().init(), config(shard)).unwrap();
            for _ in 0..2 {
                let (early, spy) = (Arc::new(AtomicUsize::new(0)), spy.clone());
                spy.reset();
                let forward = |model: &Layers, item| {
                    let (early, spy) = (early.clone(), spy.clone());
                    let x = through(model, 0..1, inputs(model, &[item]));
                    loss(through(
                        model,
                        1..6,
                        on_backward(x, move || early.store(spy.launched(), SeqCst)),
                    ))
                };
                trainer
                    .step(0.1, [Batch::new(group.rank(), 1.0)], forward)
                    .unwrap();
                assert_eq!(early.load(SeqCst), 5);
            }
        });
    }
}

#[test]
fn after_the_first_step_the_next_weight_is_on_its_way_and_nothing_is_negotiated() {
    on_threads(2, |group| {
        let model = layers(6, 0, &group.device().autodiff());
        let mut trainer =
            Trainer::new(&group, model, SgdConfig::new().init(), config(Shard::Full)).unwrap();
        let mut calls_by_each_layer = || {
            let (before, mut calls) = (group.host().collectives(), Vec::new());
            let forward = |model: &Layers, item| {
                let x = (0..6).fold(inputs(model, &[item]), |x, at| {
                    let x = through(model, [at], x);
                    // This comes after all that has been started.
                    group.host().barrier().unwrap();
                    calls.push(group.host().collectives() - before - 2 - at as u64);
                    x
                });
                loss(x)
            };
            trainer
                .step(0.1, [Batch::new(group.rank(), 1.0)], forward)
                .unwrap();
            calls
        };
        assert_eq!(calls_by_each_layer(), [2, 4, 6, 8, 10, 12]);
        // These weights are so small that backward's five are fetched at once too.
        assert_eq!(calls_by_each_layer(), [11; 6]);
    });
}
