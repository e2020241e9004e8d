//! Finding replicas that differ: at the start, and as training goes on.

use burn::nn::LinearConfig;
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn_ddp::{Ddp, DdpConfig, Error};

use crate::at_each_size;
use crate::case::RATE;
use crate::layers::{Layers, WIDTH, layers, straight, wrapped};

/// Every rank's error must hold all of `words` when the last rank's model went through `change`.
fn refuses(change: fn(&mut Layers, &Device), words: &'static [&str]) {
    at_each_size(move |group| {
        let (device, last) = (group.device().autodiff(), group.world_size() - 1);
        let mut model = layers(3, 0, &device);
        if group.rank() == last {
            change(&mut model, &device);
        }
        let error = Ddp::new(&group, model, DdpConfig::new()).unwrap_err();
        let text = error.to_string();
        assert!(matches!(error, Error::Mismatch(_)), "{text}");
        assert!(text.contains(&format!("rank {last} has")), "{text}");
        assert!(words.iter().all(|word| text.contains(word)), "{text}");
    });
}

#[test]
fn the_first_parameter_that_differs_is_named_with_both_shapes() {
    refuses(
        |model, device| model[1..].fill(LinearConfig::new(WIDTH, 5).init(device)),
        &["`1.weight` of shape [4, 4]", "`1.weight` of shape [4, 5]"],
    );
}

#[test]
fn so_is_one_that_is_missing_or_frozen_on_one_rank() {
    refuses(
        |model, _| model.truncate(2),
        &["`2.weight`", "nothing more"],
    );
    refuses(
        |model, _| model[1] = model[1].clone().freeze(),
        &["`1.weight`", "not trainable"],
    );
}

#[test]
fn settings_that_differ_are_refused() {
    at_each_size(|group| {
        let config = DdpConfig::new().with_bucket_bytes(100 + group.rank());
        let outcome = Ddp::new(&group, layers(1, 0, &group.device().autodiff()), config);
        let text = outcome.unwrap_err().to_string();
        assert!(
            text.contains("Some(100)") && text.contains("Some(101)"),
            "{text}"
        );
    });
}

#[test]
fn freezing_on_one_rank_in_mid_run_is_an_error() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrapped(&group, 2);
        ddp.step(&mut model, |model| straight(model, &[1])).unwrap();
        if group.rank() == 1 {
            model[1] = model[1].clone().freeze();
        }
        let outcome = ddp.step(&mut model, |model| straight(model, &[1]));
        let text = outcome.unwrap_err().to_string();
        assert!(
            text.contains("`1.weight`") && text.contains("rank 1"),
            "{text}"
        );
    });
}

#[test]
fn the_periodic_check_names_the_parameter_and_the_rank_that_drifted() {
    at_each_size(|group| {
        // Two ranks cannot outvote each other, so there the higher one is named.
        let culprit = if group.world_size() == 2 { 1 } else { 0 };
        let model = layers(3, 0, &group.device().autodiff());
        let config = DdpConfig::new().with_check_every(3);
        let (mut ddp, mut model) = Ddp::new(&group, model, config).unwrap();
        let error = (0..10).find_map(|step| {
            if step == 4 && group.rank() == culprit {
                let nudge = |weight: Tensor<2>| (weight + 1e-6).detach().require_grad();
                model[1].weight = model[1].weight.clone().map(nudge);
            }
            let grads = match ddp.step(&mut model, |model| straight(model, &[group.rank()])) {
                Ok(grads) => grads,
                Err(error) => return Some(error),
            };
            model = SgdConfig::new().init().step(RATE, model.clone(), grads);
            None
        });
        let Some(Error::Drift {
            path, rank, step, ..
        }) = error
        else {
            panic!("no drift was found: {error:?}");
        };
        assert_eq!((&*path, rank, step), ("1.weight", culprit, 6));
    });
}

#[test]
fn weights_that_differ_are_found_at_once_when_the_broadcast_is_off() {
    at_each_size(|group| {
        let model = layers(1, group.rank() as u64, &group.device().autodiff());
        let config = DdpConfig::new().with_broadcast_at_start(false);
        let (mut ddp, mut model) = Ddp::new(&group, model, config).unwrap();
        let outcome = ddp.step(&mut model, |model| straight(model, &[1]));
        assert!(matches!(outcome, Err(Error::Drift { step: 0, .. })));
    });
}
