//! f16's loss scale: small gradients last, and all ranks skip a step that overflows on one.

use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{Batch, CheckpointConfig, Compression, Ddp, DdpConfig, Error, Precision};
use tempfile::TempDir;

use crate::at_each_size;
use crate::case::Case;
use crate::common::{Values, device, gradients, on_threads, unanimous, weights};
use crate::layers::{Layers, inputs, layers, loss};
use crate::mixed_precision::{backward, normed, output, through_norm, wrap};

const HUGE: f64 = 1e9;

fn times(model: &Layers, factor: f64) -> GradientsParams {
    let loss = loss(output(model, &[1, 2]).cast(DType::F32));
    burn_ddp::backward(&(loss * factor / 16.0), model)
}

/// The scale of the last step, and whether that was skipped.
fn fate(ddp: &Ddp) -> (f64, bool) {
    let statistics = ddp.statistics().unwrap();
    (statistics.loss_scale.unwrap(), statistics.skipped)
}

#[test]
fn gradients_below_the_range_of_f16_last() {
    let build = |seed, device: &Device| layers(2, seed, device);
    let mut case = Case::new(build, |model, _| times(model, 1e-6));
    (case.config.precision, case.tolerance) = (Precision::F16, 2e-2);
    let trace = case.check();
    let mut all = trace.gradients[0].values().flatten();
    assert!(all.all(|it| it.abs() < 1e-7), "f16 ends at 6e-8");
}

#[test]
fn an_overflow_in_any_micro_batch_that_counts_skips_the_step_on_all() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrap(&group, layers(2, 0, &device()), Precision::F16);
        let (mut optim, mut scale) = (AdamWConfig::new().with_weight_decay(0.5).init(), 32768.0);
        for (factors, weight, skips) in [
            ([1.0, 1.0], 1.0, false),
            ([HUGE, 1.0], 1.0, true),
            ([1.0, f64::NAN], 1.0, true),
            ([HUGE, HUGE], 0.0, false),
        ] {
            let own = factors.map(|factor| match group.rank() {
                1 => Batch::new(factor, weight),
                _ => Batch::new(1.0, 1.0),
            });
            let step = ddp.step_with(&mut model, own, |it, factor| (times(it, factor), ()));
            let (grads, before) = (step.unwrap().0, weights(&model));
            assert_eq!((fate(&ddp), grads.is_empty()), ((scale, skips), skips));
            model = optim.step(0.01, model, grads);
            assert_eq!(weights(&model) == before, skips);
            scale /= if skips { 2.0 } else { 1.0 };
        }
        assert_eq!(ddp.steps(), 4);
        assert!(weights(&model).values().flatten().all(|it| it.is_finite()));
        ddp.check_replicas(&mut model).unwrap();
    });
}

#[test]
fn a_closure_that_hides_the_overflow_is_skipped_too() {
    on_threads(1, |group| {
        let (mut ddp, mut model) = wrap(&group, layers(1, 0, &device()), Precision::F16);
        let step = ddp.step(&mut model, |model| {
            let (id, mut edited) = (model[0].weight.id, GradientsParams::new());
            edited.register(id, times(model, HUGE).get::<2>(id).unwrap().ones_like());
            edited
        });
        assert!(step.unwrap().is_empty());
    });
}

#[test]
fn a_skipped_step_leaves_nothing_in_batch_norm_or_in_a_hook() {
    let run = |factors: &'static [f64]| -> Values {
        unanimous(on_threads(2, move |group| {
            let (rank, warmup_steps) = (1, 0);
            let config = DdpConfig::new().with_precision(Precision::F16);
            let config = config.with_compression(Compression::PowerSgd { rank, warmup_steps });
            let (mut ddp, mut model) = Ddp::new(&group, normed(&device()), config).unwrap();
            for &factor in factors {
                let x = inputs(&model, &[group.rank(), 5, 6]) * factor;
                let step = ddp.step(&mut model, |model| backward(model, through_norm(model, x)));
                let values = gradients(&model, &step.unwrap());
                assert_eq!(values.is_empty(), factor.is_nan());
                assert!(values.values().flatten().all(|it| it.is_finite()));
            }
            weights(&model.valid())
        }))
    };
    assert_eq!(run(&[1.0, f64::NAN, 2.0]), run(&[1.0, 2.0]));
}

#[test]
fn an_overflow_that_no_scale_cures_is_an_error_on_all() {
    on_threads(2, |group| {
        let (mut ddp, mut model) = wrap(&group, layers(1, 0, &device()), Precision::F16);
        let factor = [1.0, f64::NAN][group.rank()];
        let error = (0..20).find_map(|_| ddp.step(&mut model, |it| times(it, factor)).err());
        assert!(
            matches!(error, Some(Error::Overflow { step: 15, .. })),
            "{error:?}"
        );
    });
}

#[test]
fn a_checkpoint_holds_the_scale_for_any_number_of_ranks() {
    let folder = TempDir::new().unwrap();
    let run = |ranks, factors: &'static [f64]| {
        let config = CheckpointConfig::new(folder.path());
        unanimous(on_threads(ranks, move |group| {
            let (mut ddp, mut model) = wrap(&group, layers(1, 0, &device()), Precision::F16);
            ddp.resume(config.clone(), &mut model, &mut []).unwrap();
            for &factor in factors {
                ddp.step(&mut model, |it| times(it, factor)).unwrap();
            }
            ddp.save(&model, &mut []).unwrap();
            fate(&ddp)
        }))
    };
    assert_eq!(run(2, &[HUGE, 1.0, HUGE]), (16384.0, true));
    assert_eq!(run(3, &[1.0]), (8192.0, false));
}
