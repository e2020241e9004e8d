//! Forward and backward run in 16 bits, and all else in f32. The reference is plain Burn in f32,
//! where `autocast` and `burn_ddp::backward` change nothing.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::module::{Lora, ModuleMapper, Param};
use burn::nn::{
    BatchNorm, BatchNormConfig, Embedding, EmbeddingConfig, GruConfig, RotaryEncodingConfig,
};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{
    Batch, Compression, Ddp, DdpConfig, Error, Precision, ProcessGroup, SyncBatchNorm, autocast,
    in_f32,
};

use crate::case::{Case, batch, items};
use crate::common::{
    Spy, assert_close, device, gradients, numbers, on_backward, on_threads, seeded, weights,
};
use crate::layers::{LAYER_BYTES, Layers, WIDTH, inputs, layers, loss, straight, through};

pub const MIXED: [(Precision, DType); 2] =
    [(Precision::Bf16, DType::BF16), (Precision::F16, DType::F16)];

pub fn wrap<M: Module>(group: &ProcessGroup, model: M, precision: Precision) -> (Ddp, M) {
    let config = DdpConfig::new().with_bucket_bytes(LAYER_BYTES);
    Ddp::new(group, model, config.with_precision(precision)).unwrap()
}

pub fn output(model: &Layers, items: &[usize]) -> Tensor<2> {
    through(model, 0..model.len(), autocast(inputs(model, items)))
}

/// Small enough not to overflow at the first loss scale.
pub fn backward<M: Module>(model: &M, output: Tensor<2>) -> GradientsParams {
    burn_ddp::backward(&(loss(output.cast(DType::F32)) / 16.0), model)
}

pub fn mixed(model: &Layers, items: &[usize]) -> GradientsParams {
    backward(model, output(model, items))
}

fn two_layers(seed: u64, device: &Device) -> Layers {
    layers(2, seed, device)
}

/// The tolerance is some ten roundings.
fn check<M: Module + 'static>(mut case: Case<M>) {
    for (precision, tolerance) in [(Precision::Bf16, 6e-2), (Precision::F16, 8e-3)] {
        (case.config.precision, case.tolerance) = (precision, tolerance);
        case.check();
    }
}

#[test]
fn one_rank_gives_the_bits_of_casts_by_hand() {
    struct Cast(DType);
    impl ModuleMapper for Cast {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|it| it.cast(self.0))
        }
    }
    for (precision, dtype) in MIXED {
        let model = two_layers(0, &device());
        let scale = if dtype == DType::F16 { 32768.0 } else { 1.0 };
        let x = inputs(&model, &[1, 2]).cast(dtype);
        let y = through(&model.clone().map(&mut Cast(dtype)), 0..2, x).cast(DType::F32);
        let by_hand = GradientsParams::from_grads((loss(y) / 16.0 * scale).backward(), &model);
        let mut expected = gradients(&model, &by_hand);
        expected.values_mut().flatten().for_each(|it| *it /= scale);

        on_threads(1, move |group| {
            let (mut ddp, mut model) = wrap(&group, two_layers(0, &device()), precision);
            let grads = ddp.step(&mut model, |model| {
                assert_eq!(output(model, &[1]).dtype(), dtype);
                mixed(model, &[1, 2])
            });
            let (grads, weight) = (grads.unwrap(), &model[0].weight);
            assert_eq!(gradients(&model, &grads), expected);
            assert_eq!(grads.get::<2>(weight.id).unwrap().dtype(), DType::F32);
            assert_eq!(output(&model, &[1]).dtype(), DType::F32, "outside a step");
        });
    }
}

#[test]
fn uneven_micro_batches_and_ranks_with_no_data() {
    check(
        Case::new(two_layers, mixed).with_batches(|step, rank| match (step + rank) % 4 {
            0 => vec![Batch::empty()],
            1 => vec![batch(items(step, rank)), Batch::new(vec![7], 0.0)],
            _ => vec![batch(items(step, rank)), batch(items(step + 5, 2))],
        }),
    );
}

#[test]
fn shared_frozen_and_adapted_weights() {
    let recurrent = |model: &Layers, items: &[usize]| {
        let x = autocast(inputs(model, items));
        backward(model, through(model, [0, 1, 0, 1], x))
    };
    let half_frozen = |seed, device: &Device| {
        let mut model = two_layers(seed, device);
        model[1] = model[1].clone().no_grad();
        model
    };
    check(Case::new(half_frozen, recurrent));
    let lora = |seed, device: &Device| two_layers(seed, device).apply_lora(Lora::new(2, 1.0));
    check(Case::new(
        move |seed, it| seeded(lora(seed, it), seed),
        mixed,
    ));
}

#[test]
fn gradient_checkpointing_and_compression() {
    let build = |seed, device: &Device| two_layers(seed, &device.clone().gradient_checkpointing());
    let mut case = Case::new(build, mixed);
    case.config.compression = Compression::Fp16;
    check(case);
}

#[test]
fn a_gradient_that_bypasses_the_taps_loses_the_scale_too() {
    check(Case::new(two_layers, |model: &Layers, items| {
        let penalty = model[0].weight.base().square().mean().unsqueeze();
        backward(model, output(model, items).cast(DType::F32) + penalty)
    }));
    // Here no gradient meets a tap at all.
    check(Case::new(two_layers, |model: &Layers, items| {
        backward(model, inputs(model, items).matmul(model[0].weight.base()))
    }));
}

#[test]
fn each_of_two_backwards_is_scaled() {
    check(Case::new(two_layers, |model: &Layers, items| {
        let mut first = mixed(model, items);
        let second = backward(model, -output(model, items));
        let id = model[0].weight.id;
        first.register::<2>(id, second.get(id).unwrap());
        first
    }));
}

#[test]
fn sync_batch_norm_needs_no_change() {
    let build = |seed, group: &ProcessGroup, device: &Device| {
        let norm = BatchNormConfig::new(WIDTH).init(device);
        seeded(SyncBatchNorm::new(group, norm), seed)
    };
    check(Case::on_group(build, |norm, items| {
        backward(norm, norm.forward(autocast(inputs(norm, items))))
    }));
    let frozen = move |seed, group: &ProcessGroup, device: &Device| {
        (build(seed, group, device).freeze(), layers(1, seed, device))
    };
    check(Case::on_group(frozen, |model, items| {
        backward(model, model.0.forward(output(&model.1, items)))
    }));
}

#[test]
fn the_gradient_of_a_frequent_token_does_not_stall() {
    for has_lora in [false, true] {
        let build = move |seed, device: &Device| {
            let table = seeded(EmbeddingConfig::new(2, WIDTH).init(device), seed);
            match has_lora {
                true => seeded(table.apply_lora(Lora::new(2, 1.0)), seed),
                false => table,
            }
        };
        check(Case::new(build, |table: &Embedding, _| {
            let tokens = Tensor::zeros([1, 4096], &table.devices()[0]);
            backward(table, autocast(table.forward(tokens)).flatten(0, 1))
        }));
    }
}

#[test]
fn the_uses_of_one_parameter_add_up_in_f32() {
    on_threads(1, |group| {
        let knob = Param::from_tensor(Tensor::<1>::ones([1], &device()));
        let (mut ddp, mut knob) = wrap(&group, knob, Precision::Bf16);
        let grads = ddp.step(&mut knob, |knob| {
            let uses = Tensor::cat((0..1001).map(|_| knob.val()).collect(), 0);
            burn_ddp::backward(&uses.sum(), knob)
        });
        assert_eq!(numbers(grads.unwrap().get::<1>(knob.id).unwrap()), [1001.0]);
    });
}

#[test]
fn layers_with_tensors_of_their_own_run_in_f32() {
    let build = |seed, it: &Device| seeded(GruConfig::new(WIDTH, WIDTH, true).init(it), seed);
    check(Case::new(build, |gru, items| {
        let (x, device) = (autocast(inputs(gru, items)), &gru.devices()[0]);
        let rotary = RotaryEncodingConfig::new(3, WIDTH).init(device);
        let x = in_f32(x.unsqueeze_dim::<3>(1).repeat_dim(1, 3), |x| {
            rotary.forward(x)
        });
        backward(gru, in_f32(x, |x| gru.forward(x, None)).flatten(0, 1))
    }));
}

pub type Normed = (BatchNorm, Layers);

pub fn normed(device: &Device) -> Normed {
    let norm = BatchNormConfig::new(WIDTH).with_momentum(0.01);
    (norm.init(device), layers(1, 0, device))
}

pub fn through_norm(model: &Normed, x: Tensor<2>) -> Tensor<2> {
    through(&model.1, [0], in_f32(x, |x| model.0.forward(x)))
}

#[test]
fn batch_norm_in_f32_has_the_statistics_of_f32() {
    let pass = |model: &Normed| backward(model, through_norm(model, inputs(model, &[1, 2, 3])));
    for (precision, _) in MIXED {
        on_threads(2, move |group| {
            let plain = normed(&device());
            let (mut ddp, mut model) = wrap(&group, normed(&device()), precision);
            for _ in 0..3 {
                let expected = gradients(&plain, &pass(&plain));
                let grads = ddp.step(&mut model, pass).unwrap();
                assert_close(&gradients(&model, &grads), &expected, 6e-2);
            }
            assert_eq!(weights(&model.valid()), weights(&plain.valid()));
        });
    }
}

#[test]
fn many_micro_batches_add_up_in_f32() {
    on_threads(1, |group| {
        let knob = Param::from_tensor(Tensor::<1>::ones([1], &device()));
        let (mut ddp, mut knob) = wrap(&group, knob, Precision::Bf16);
        // In bf16, each 1 would vanish beside the 1,024.
        let slopes = (0..64).map(|it| Batch::new(if it == 0 { 1024.0 } else { 1.0 }, 1.0));
        let body = |knob: &Param<Tensor<1>>, slope: f64| {
            (burn_ddp::backward(&(knob.val() * slope), knob), ())
        };
        let (grads, _) = ddp.step_with(&mut knob, slopes, body).unwrap();
        let mean = numbers(grads.get::<1>(knob.id).unwrap())[0];
        assert!((mean * 64.0 - 1087.0).abs() < 0.01, "{mean}");
    });
}

#[test]
fn buckets_still_leave_during_backward() {
    for (precision, _) in MIXED {
        on_threads(2, move |group| {
            let (group, spy) = Spy::on(group);
            let (mut ddp, mut model) = wrap(&group, layers(12, 0, &device()), precision);
            spy.reset();
            let ((seen, launched), watched) = (std::sync::mpsc::channel(), spy.clone());
            let look = move || seen.send(watched.launched()).unwrap();
            let step = ddp.step(&mut model, |model| {
                let x = through(model, [0], autocast(inputs(model, &[group.rank()])));
                backward(model, through(model, 1..12, on_backward(x, look)))
            });
            assert_eq!(step.unwrap().len(), 24);
            let (early, all) = (launched.try_recv().unwrap(), spy.launched());
            assert!(all >= 8 && early + 2 >= all, "{early} of {all}");
        });
    }
}

#[test]
fn each_mistake_gets_an_error_that_says_what_to_do() {
    type Body = fn(&Layers, &[usize]) -> GradientsParams;
    let unscaled: Body = |model, items| crate::layers::backward(model, output(model, items));
    for (precision, body, advice) in [
        (Precision::Bf16, straight as Body, "`burn_ddp::autocast`"),
        (
            Precision::F16,
            unscaled,
            "`burn_ddp::backward(&loss, model)`",
        ),
    ] {
        for ranks in [1, 2] {
            on_threads(ranks, move |group| {
                let (mut ddp, mut model) = wrap(&group, two_layers(0, &device()), precision);
                let error = ddp.step(&mut model, |model| body(model, &[0])).unwrap_err();
                assert!(error.to_string().contains(advice), "{error}");
            });
        }
    }
    on_threads(1, |group| {
        let knob = Param::from_tensor(Tensor::<1>::ones([1], (&device(), DType::BF16)));
        let (mut ddp, mut knob) = wrap(&group, knob, Precision::Bf16);
        let error = ddp.step(&mut knob, |_| unreachable!()).unwrap_err();
        assert!(error.to_string().contains("keep trained weights in f32"));
    });
    on_threads(2, |group| {
        let config = DdpConfig::new().with_precision(MIXED[group.rank()].0);
        let error = Ddp::new(&group, two_layers(0, &device()), config).unwrap_err();
        assert!(error.to_string().contains("precision: F16"), "{error}");
    });
}

#[test]
fn sync_batch_norm_reports_a_lost_rank_as_such() {
    on_threads(2, |group| {
        let norm = SyncBatchNorm::new(&group, BatchNormConfig::new(WIDTH).init(&device()));
        let (mut ddp, mut norm) = wrap(&group, norm, Precision::Bf16);
        let step = ddp.step(&mut norm, |norm| {
            if group.rank() == 1 {
                group.host().abort("it has had enough");
            }
            backward(norm, norm.forward(autocast(inputs(norm, &[1, 2]))))
        });
        assert!(matches!(step, Err(Error::Group(_))), "{step:?}");
    });
}

#[test]
fn a_panic_about_other_types_is_left_as_it_is() {
    on_threads(1, |group| {
        let (mut ddp, mut model) = wrap(&group, two_layers(0, &device()), Precision::Bf16);
        let misread = |_: &Layers| {
            TensorData::from([1_i32]).try_into_vec::<i64>().unwrap();
            GradientsParams::new()
        };
        assert!(catch_unwind(AssertUnwindSafe(|| ddp.step(&mut model, misread))).is_err());
    });
}
