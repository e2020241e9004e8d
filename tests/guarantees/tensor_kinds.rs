//! Element types, memory layouts, empty tensors and gradient checkpointing.

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{Ddp, DdpConfig};

use crate::at_each_size;
use crate::case::{Case, batch, items};
use crate::common::{numbers, rows};
use crate::hooks::record_buckets;
use crate::layers::{Knob, WIDTH, backward, inputs, layers, straight, with_gradient};

type Matrices = Vec<Param<Tensor<2>>>;

fn matrix(seed: u64, shape: [usize; 2], device: &Device) -> Tensor<2> {
    let items = Vec::from_iter((0..shape[0]).map(|row| 1000 * seed as usize + row));
    rows(&items, shape[1], device) * 0.5
}

fn of_types(dtypes: &[DType], seed: u64, device: &Device) -> Matrices {
    let param = |(index, &dtype): (usize, &DType)| {
        let values = matrix(10 * seed + index as u64, [WIDTH; 2], device);
        Param::from_tensor(values.cast(dtype))
    };
    dtypes.iter().enumerate().map(param).collect()
}

fn chained(model: &Matrices, items: &[usize]) -> burn::optim::GradientsParams {
    let layer = |x: Tensor<2>, param: &Param<Tensor<2>>| {
        let product = x.cast(param.dtype()).matmul(param.val());
        product.cast(DType::F32).tanh()
    };
    backward(model, model.iter().fold(inputs(model, items), layer))
}

#[test]
fn mixed_element_types_equal_one_process() {
    use DType::{BF16, F16, F32, F64};
    // Both sides round in forward and backward too: by 2⁻¹¹ each time in f16, and 2⁻⁸ in bf16.
    for (dtypes, tolerance) in [
        ([F64, F32, F64], 1e-5),
        ([F16, F32, F16], 3e-3),
        ([BF16, F32, F16], 1.2e-2),
    ] {
        let mut case = Case::new(move |seed, device| of_types(&dtypes, seed, device), chained);
        case.tolerance = tolerance;
        case.check();
    }
}

#[test]
fn each_element_type_has_its_own_bucket_and_keeps_its_type() {
    at_each_size(|group| {
        let dtypes = [DType::F16, DType::F32, DType::F16, DType::F64, DType::F32];
        let model = of_types(&dtypes, 0, &group.device().autodiff());
        let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
        let buckets = record_buckets(&mut ddp);
        let grads = ddp.step(&mut model, |model| chained(model, &[1])).unwrap();
        let dtype = |param: &Param<Tensor<2>>| grads.get::<2>(param.id).unwrap().dtype();
        assert_eq!(Vec::from_iter(model.iter().map(dtype)), dtypes);
        assert_eq!(buckets.try_iter().count(), 3);
    });
}

#[test]
fn half_precision_gradients_do_not_overflow_on_the_way_to_their_mean() {
    at_each_size(|group| {
        let device = group.device().autodiff();
        let full = |value| Tensor::<2>::full([1, 1], value, (&device, DType::F16));
        let knob = Knob::from_tensor(full(1.0));
        let (mut ddp, mut knob) = Ddp::new(&group, knob, DdpConfig::new()).unwrap();
        let tokens = || batch(items(0, 0)).weighed_by(|_| 100_000.0);
        let body = |knob: &Knob, _| with_gradient(knob, full(40_000.0));
        ddp.accumulate(&mut knob, tokens(), body).unwrap();
        let grads = ddp.step_on(&mut knob, tokens(), body).unwrap();
        // Neighbouring values of f16 are 32 apart here.
        let mean = numbers(grads.get::<2>(knob.id).unwrap())[0];
        assert!((mean - 40_000.0).abs() <= 32.0, "{mean}");
    });
}

#[test]
fn parameters_and_gradients_that_are_not_contiguous() {
    let build = |seed, device: &Device| -> Matrices {
        let strided = matrix(seed + 5, [WIDTH, 9], device).narrow(1, 2, WIDTH);
        let transposed = matrix(seed, [WIDTH; 2], device).transpose();
        let expanded = matrix(seed + 9, [1, WIDTH], device).expand([3, WIDTH]);
        [strided, transposed, expanded]
            .map(Param::from_tensor)
            .into()
    };
    let body = |model: &Matrices, items: &[usize]| {
        let x = inputs(model, items).matmul(model[0].val().transpose());
        let x = x.matmul(model[1].val().flip([0]));
        backward(model, x + model[2].val().sum_dim(0))
    };
    for bucket_bytes in [1, 1000] {
        let mut case = Case::new(build, body);
        case.config = DdpConfig::new().with_bucket_bytes(bucket_bytes);
        case.check();
    }
}

#[test]
fn empty_parameters() {
    let build = |seed, device: &Device| -> Matrices {
        let empty = || Tensor::zeros([0, WIDTH], device);
        let all = [empty(), matrix(seed, [WIDTH; 2], device), empty()];
        all.map(Param::from_tensor).into()
    };
    let body = |model: &Matrices, items: &[usize]| {
        let x = inputs(model, items).matmul(model[1].val());
        backward(model, x + model[0].val().sum().unsqueeze())
    };
    // A rank with nothing to replay takes the gradients by another path.
    Case::new(build, body).check();
    let case = Case::new(build, body).with_batches(|step, rank| match rank {
        0 => vec![burn_ddp::Batch::empty()],
        _ => vec![batch(items(step, rank))],
    });
    case.check();
}

#[test]
fn gradient_checkpointing() {
    let build = |seed, device: &Device| layers(3, seed, &device.clone().gradient_checkpointing());
    let body = |model: &crate::layers::Layers, items: &[usize]| {
        let strategy = model[0].weight.device().gradient_checkpointing_strategy();
        assert_eq!(format!("{strategy:?}"), "Some(Balanced)");
        // Element-wise steps on a parameter are those that Burn recomputes.
        let scale = (model[0].weight.val() * 0.5).exp() * model[1].weight.val();
        let x = crate::layers::through(model, 0..3, inputs(model, items));
        backward(model, x.matmul(scale))
    };
    Case::new(build, body).check();
    Case::new(build, straight).check();
}
