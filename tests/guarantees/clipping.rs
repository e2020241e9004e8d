//! Changing the gradients inside the step: clipping and loss scaling.

use burn::grad_clipping::GradientClipping;
use burn::module::{ModuleVisitor, Param};
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn_ddp::{Batch, Ddp, DdpConfig};

use crate::at_each_size;
use crate::case::{Case, RATE, batch, items};
use crate::common::{gradients, numbers};
use crate::fine_tuning::NormalizeWeights;
use crate::layers::{Knob, Layers, inputs, layers, loss, straight, through, with_gradient};

#[derive(Clone, Copy)]
enum Change {
    ClipValue(f32),
    Multiply(f64),
}

fn changed<M: Module>(model: &M, grads: GradientsParams, change: Change) -> GradientsParams {
    struct Changer(GradientsParams, Change);
    impl ModuleVisitor for Changer {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let change = |gradient: Tensor<D>| match self.1 {
                Change::ClipValue(limit) => GradientClipping::Value(limit).clip_gradient(gradient),
                Change::Multiply(factor) => gradient * factor,
            };
            if let Some(gradient) = self.0.remove(param.id).map(change) {
                self.0.register(param.id, gradient);
            }
        }
    }
    let mut changer = Changer(grads, change);
    model.visit(&mut changer);
    changer.0
}

fn clipped_by_global_norm(model: &Layers, items: &[usize]) -> GradientsParams {
    let grads = straight(model, items);
    let values = gradients(model, &grads).into_values().flatten();
    let norm = values.map(|value| value * value).sum::<f64>().sqrt();
    changed(model, grads, Change::Multiply((0.05 / norm).min(1.0)))
}

fn with_scaled_loss(model: &Layers, items: &[usize]) -> GradientsParams {
    let loss = loss(through(model, 0..3, inputs(model, items))) * 1024.0;
    let grads = GradientsParams::from_grads(loss.backward(), model);
    changed(model, grads, Change::Multiply(1.0 / 1024.0))
}

/// Two micro-batches, of which one rank in turn lacks the last.
fn ragged(step: usize, rank: usize) -> Vec<Batch<Vec<usize>>> {
    let last = match (rank == step % 2, step < 2) {
        (true, true) => Batch::new(vec![999], 0.0),
        (true, false) => Batch::empty(),
        (false, _) => batch(items(step + 50, rank)),
    };
    vec![batch(items(step, rank)), last]
}

#[test]
fn clipping_sees_the_average() {
    at_each_size(|group| {
        let device = group.device().autodiff();
        let knob = Knob::from_tensor(Tensor::ones([1, 1], &device));
        let (mut ddp, mut knob) = Ddp::new(&group, knob, DdpConfig::new()).unwrap();
        let own = Tensor::full([1, 1], [10.0, -8.0, 4.0][group.rank()], &device);
        let body = |knob: &Knob| changed(knob, with_gradient(knob, own), Change::ClipValue(1.0));
        let grads = ddp.step(&mut knob, body).unwrap();
        assert_eq!(numbers(grads.get::<2>(knob.id).unwrap()), [1.0]);
    });
}

#[test]
fn a_parameter_gives_its_averaged_gradient_where_its_val_does_not() {
    at_each_size(|group| {
        let knob = Knob::from_tensor(Tensor::ones([1, 1], &group.device().autodiff()));
        let (mut ddp, mut knob) = Ddp::new(&group, knob, DdpConfig::new()).unwrap();
        let body = |knob: &Knob| {
            let grads = (knob.val() * [1.0, 5.0, 3.0][group.rank()])
                .sum()
                .backward();
            assert!((numbers(knob.grad(&grads).unwrap())[0] - 3.0).abs() < 1e-6);
            assert!(
                knob.val().grad(&grads).is_none(),
                "the manual names this limit"
            );
            GradientsParams::from_grads(grads, knob)
        };
        ddp.step(&mut knob, body).unwrap();
    });
}

#[test]
fn clipping_by_global_norm_equals_one_process_also_with_accumulation() {
    let case = Case::new(
        |seed, device| layers(3, seed, device),
        clipped_by_global_norm,
    );
    let clipped = case.check().gradients.remove(0).into_values().flatten();
    let norm = clipped.map(|value| value * value).sum::<f64>().sqrt();
    assert!((norm - 0.05).abs() < 1e-6, "nothing was clipped: {norm}");
    case.with_batches(ragged).check();
}

#[test]
fn loss_scaling_equals_one_process_also_with_accumulation() {
    let plain = |seed, device: &Device| layers(3, seed, device);
    let case = Case::new(plain, with_scaled_loss);
    case.check();
    case.with_batches(ragged).check();
    let normalized =
        move |seed, device: &Device| plain(seed, device).apply_reparameterization(NormalizeWeights);
    Case::new(normalized, with_scaled_loss)
        .with_batches(ragged)
        .check();
}

#[test]
fn an_overflow_on_one_rank_is_seen_by_all_so_that_all_skip_the_step() {
    at_each_size(|group| {
        let device = group.device().autodiff();
        let knob = Knob::from_tensor(Tensor::ones([1, 1], &device));
        let (mut ddp, mut knob) = Ddp::new(&group, knob, DdpConfig::new()).unwrap();
        let own = Tensor::full([1, 1], [1.0, f32::INFINITY, 1.0][group.rank()], &device);
        let body = |knob: &Knob| {
            let grads = with_gradient(knob, own);
            assert_eq!(numbers(grads.get::<2>(knob.id).unwrap()), [f64::INFINITY]);
            GradientsParams::new()
        };
        assert!(ddp.step(&mut knob, body).unwrap().is_empty());
    });
}

#[test]
fn clipping_gradients_that_are_still_local_does_not_split_the_replicas() {
    at_each_size(|group| {
        let model = layers(3, 0, &group.device().autodiff());
        let model = model.apply_reparameterization(NormalizeWeights);
        let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
        for step in 0..3 {
            let body = |model: &Layers| clipped_by_global_norm(model, &items(step, group.rank()));
            let grads = ddp.step(&mut model, body).unwrap();
            model = SgdConfig::new().init().step(RATE, model, grads);
            ddp.check_replicas(&mut model).unwrap();
        }
    });
}
