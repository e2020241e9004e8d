//! Frozen layers, adapters and reparameterizations.

use burn::module::{Lora, Param, QLora, Quantizer, Reparameterization, Reparameterizer};
use burn::nn::LinearConfig;
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::quantization::{Calibration, QuantValue};
use burn_ddp::{Ddp, DdpConfig};

use crate::at_each_size;
use crate::case::{Case, RATE};
use crate::common::{rows, seeded};
use crate::hooks::record_buckets;
use crate::layers::{Layers, backward, layers, straight};

#[test]
fn layers_can_be_frozen_and_unfrozen_in_mid_run() {
    let mut case = Case::new(|seed, device| layers(3, seed, device), straight);
    case.steps = 6;
    case.before_step = |mut model, step| {
        match step {
            0 => model[0] = model[0].clone().freeze(),
            2 => model[0] = model[0].clone().unfreeze(),
            4 => model[2] = model[2].clone().freeze(),
            _ => {}
        }
        model
    };
    let counts = Vec::from_iter(case.check().gradients.iter().map(|step| step.len()));
    assert_eq!(counts, [4, 4, 6, 6, 4, 4]);
}

#[test]
fn lora_equals_one_process() {
    let build =
        |seed, device: &Device| seeded(layers(3, seed, device).apply_lora(Lora::new(2, 4.0)), seed);
    let trace = Case::new(build, straight).check();
    assert!(trace.gradients[0].keys().all(|path| path.contains("lora")));
}

#[test]
fn lora_on_quantized_weights_equals_one_process() {
    let build = |seed, device: &Device| {
        let scheme = device.settings().quantization.scheme;
        let quantizer = Quantizer::new(Calibration::MinMax, scheme.with_value(QuantValue::Q8S));
        let lora = QLora::new(Lora::new(2, 4.0), quantizer);
        seeded(layers(2, seed, device).apply_qlora(lora), seed)
    };
    Case::new(build, straight).check();
}

#[test]
fn lora_sends_only_the_adapters() {
    const WIDE: usize = 128;
    at_each_size(|group| {
        let device = group.device().autodiff();
        let model = LinearConfig::new(WIDE, WIDE).init(&device);
        let model = model.apply_lora(Lora::new(1, 1.0));
        let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
        let buckets = record_buckets(&mut ddp);
        let (before, mut optim) = (group.bytes_sent(), SgdConfig::new().init());
        for step in 0..3 {
            let x = rows(&[step], WIDE, &device);
            let grads = ddp.step(&mut model, |model| backward(model, model.forward(x)));
            model = optim.step(RATE, model, grads.unwrap());
        }
        let (sent, frozen_bytes) = (group.bytes_sent() - before, 4 * WIDE * WIDE);
        assert!(sent < frozen_bytes as u64 / 4, "{sent} bytes were sent");
        let lengths = buckets.try_iter().map(|bucket| bucket.tensor().dims()[0]);
        assert_eq!(Vec::from_iter(lengths), [2 * WIDE; 3]);
    });
}

/// A weight as a trained length and a trained direction.
#[derive(Module, Debug)]
pub struct WeightNorm {
    length: Param<Tensor<1>>,
}

impl Reparameterization for WeightNorm {
    const NAME: &'static str = "weight_norm";

    fn apply<const D: usize>(&self, direction: Tensor<D>) -> Tensor<D> {
        let norm = direction.clone().square().sum().sqrt();
        direction * (self.length.val() / norm).unsqueeze()
    }
}

pub struct NormalizeWeights;

impl Reparameterizer for NormalizeWeights {
    type Reparam = WeightNorm;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<WeightNorm>) {
        let length = Param::from_tensor(Tensor::ones([1], &param.device()));
        (param, (D == 2).then_some(WeightNorm { length }))
    }
}

#[test]
fn a_users_own_reparameterization_equals_one_process() {
    let build = |seed, device: &Device| -> Layers {
        layers(3, seed, device).apply_reparameterization(NormalizeWeights)
    };
    let trace = Case::new(build, straight).check();
    assert_eq!(trace.gradients[0].len(), 9);
}
