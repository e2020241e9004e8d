//! Mixed precision on each back end: right where Burn checks element types, and refused elsewhere.

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{Ddp, DdpConfig, Error, Precision, autocast};

use crate::common::models::{Classifier, Examples, Kind, examples};
use crate::common::{assert_close, gradients, on_threads};

fn backward(model: &Classifier, items: &[usize]) -> GradientsParams {
    let examples = examples(items, &model.devices()[0]);
    let inputs = autocast(examples.inputs);
    let loss = model.classify(Examples { inputs, ..examples }).loss;
    burn_ddp::backward(&(loss.cast(DType::F32) / 4.0), model)
}

#[test]
fn bf16_is_close_to_f32_or_is_refused() {
    check(Precision::Bf16, DType::BF16, 6e-2);
}

#[test]
fn f16_is_close_to_f32_or_is_refused() {
    check(Precision::F16, DType::F16, 1e-2);
}

fn check(precision: Precision, dtype: DType, tolerance: f64) {
    on_threads(2, move |group| {
        let model = Classifier::new(Kind::Mlp, 0, &group.device().autodiff());
        let config = DdpConfig::new().with_precision(precision);
        let wrapped = Ddp::new(&group, model, config.with_max_grad_norm(100.0));
        let is_flex = format!("{:?}", group.device()).contains("Flex");
        let is_fused = cfg!(any(
            feature = "cuda",
            feature = "wgpu",
            feature = "cpu",
            feature = "rocm"
        ));
        if !(is_flex || is_fused) || !group.device().supports_dtype(dtype) {
            println!("{precision} is to be refused");
            return assert!(matches!(wrapped, Err(Error::Device(_))), "{wrapped:?}");
        }
        let (mut ddp, mut model) = wrapped.unwrap();
        let expected = gradients(&model, &backward(&model, &[0, 1]));
        let grads = ddp.step(&mut model, |model| backward(model, &[group.rank()]));
        assert_close(&gradients(&model, &grads.unwrap()), &expected, tolerance);

        let error = ddp
            .step(&mut model, |model| model.backward(&[0]))
            .unwrap_err();
        assert!(
            error.to_string().contains("`burn_ddp::autocast`"),
            "{error}"
        );
    });
}
