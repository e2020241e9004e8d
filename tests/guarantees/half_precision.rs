//! Half-precision gradients neither overflow nor vanish, and accumulate well.

use burn::module::{ModuleMapper, Param};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{Batch, Compression, Ddp, DdpConfig};

use crate::at_each_size;
use crate::case::{batch, items, union};
use crate::common::{
    Spy, assert_close, device, gradients, noise, numbers, on_backward, on_threads,
};
use crate::layers::{
    Knob, Layers, backward, inputs, layers, straight, through, with_gradient, wrapped,
};

fn row(values: &[f32], dtype: DType, device: &Device) -> Tensor<2> {
    Tensor::<2>::from_data(TensorData::new(values.to_vec(), [1, values.len()]), device).cast(dtype)
}

fn knob(len: usize, dtype: DType, device: &Device) -> Knob {
    Param::from_tensor(row(&vec![0.0; len], dtype, device).detach())
}

#[test]
fn the_smallest_and_the_largest_f16_values_come_back() {
    let smallest = 2_f32.powi(-24);
    for (dtype, compression) in [
        (DType::F16, Compression::None),
        (DType::F16, Compression::Fp16),
        (DType::F32, Compression::Fp16),
    ] {
        for values in [vec![smallest], vec![40_000.0], vec![smallest, -40_000.0]] {
            on_threads(4, move |group| {
                let device = group.device().autodiff();
                let config = DdpConfig::new().with_compression(compression);
                let model = knob(values.len(), dtype, &device);
                let (mut ddp, mut model) = Ddp::new(&group, model, config).unwrap();
                let body = |knob: &Knob| with_gradient(knob, row(&values, dtype, &device));
                let grads = ddp.step(&mut model, body).unwrap();
                let found = grads.get::<2>(model.id).unwrap();
                assert_eq!(found.dtype(), dtype);
                let expected = Vec::from_iter(values.iter().map(|it| f64::from(*it)));
                assert_eq!(numbers(found), expected, "{dtype:?} {compression:?}");
            });
        }
    }
}

#[test]
fn bf16_gradients_of_256_micro_batches_are_rounded_only_at_the_end() {
    let values = |index: u64| Vec::from_iter(noise(index, 8).iter().map(|it| 1.0 + it / 2.0));
    let exact = move |index| numbers(row(&values(index), DType::BF16, &device()));
    on_threads(2, move |group| {
        let device = group.device().autodiff();
        let model = knob(8, DType::BF16, &device);
        let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
        let body =
            |knob: &Knob, index| with_gradient(knob, row(&values(index), DType::BF16, &device));
        let own = |index: u64| Batch::new(2 * index + group.rank() as u64, 1.0);
        (0..255).for_each(|index| ddp.accumulate(&mut model, own(index), body).unwrap());
        let grads = ddp.step_on(&mut model, own(255), body).unwrap();
        for (at, found) in numbers(grads.get::<2>(model.id).unwrap())
            .iter()
            .enumerate()
        {
            let mean = (0..512).map(|index| exact(index)[at]).sum::<f64>() / 512.0;
            // Two roundings to 8 bits: each rank's mean, and their sum.
            assert!(
                (found / mean - 1.0).abs() < 2.0 / 256.0,
                "{found} for {mean}"
            );
        }
    });
}

/// Casts each parameter, and then multiplies it if a factor is given.
struct Cast(DType, Option<f32>);

impl ModuleMapper for Cast {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let cast = param.val().cast(self.0);
        let value = self.1.into_iter().fold(cast, Tensor::mul_scalar);
        param.map(|_| value)
    }
}

fn through_a_cast(
    (model, items): (&Layers, &[usize]),
    mut cast: Cast,
    at_first_layer: impl Fn() + Send + Sync + 'static,
) -> GradientsParams {
    let (x, cast) = (
        inputs(model, items).cast(cast.0),
        model.clone().map(&mut cast),
    );
    let x = on_backward(through(&cast, [0], x), at_first_layer);
    let output = through(&cast, 1..cast.len(), x);
    drop(cast);
    backward(model, output.cast(DType::F32))
}

#[test]
fn gradients_through_a_mappers_cast_are_averaged_in_the_closure_and_overlap() {
    at_each_size(|group| {
        let (group, spy) = Spy::on(group);
        let (mut ddp, mut model) = wrapped(&group, 6);
        let plain = layers(6, 0, &device());
        let all = union(0, group.world_size());
        let expected = through_a_cast((&plain, &all), Cast(DType::F16, None), || ());
        let expected = gradients(&plain, &expected);
        ddp.step(&mut model, |it| straight(it, &[group.rank()]))
            .unwrap();
        let buckets = spy.launched();
        for _ in 0..2 {
            spy.reset();
            let watcher = spy.clone();
            let look = move || assert!(watcher.launched() + 2 >= buckets, "{}", watcher.launched());
            let mut inside = None;
            let body = |model: &Layers, items: Vec<usize>| {
                let grads = through_a_cast((model, &items), Cast(DType::F16, None), look);
                inside = Some(gradients(model, &grads));
                grads
            };
            let grads = ddp.step_on(&mut model, batch(items(0, group.rank())), body);
            assert_eq!(inside, Some(gradients(&model, &grads.unwrap())));
            assert_close(&inside.unwrap(), &expected, 2e-2);
            assert_eq!(spy.launched(), buckets);
        }
    });
}

#[test]
fn a_mapper_that_does_more_than_cast_is_not_taken_for_a_cast() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrapped(&group, 3);
        let run = |model: &Layers, items: Vec<usize>| {
            through_a_cast((model, &items), Cast(DType::F16, Some(2.0)), || ())
        };
        let plain = layers(3, 0, &device());
        let expected = gradients(&plain, &run(&plain, union(0, group.world_size())));
        let grads = ddp.step_on(&mut model, batch(items(0, group.rank())), run);
        assert_close(&gradients(&model, &grads.unwrap()), &expected, 2e-2);
    });
}

#[test]
fn an_f16_gradient_is_not_rounded_before_the_ranks_have_added_theirs() {
    // The mean is 3/4 of the smallest f16. Rank 0's own is 1/2 of that, and would round to 0.
    let smallest = 2_f32.powi(-24);
    on_threads(2, move |group| {
        let device = group.device().autodiff();
        let (mut ddp, mut model) =
            Ddp::new(&group, knob(1, DType::F16, &device), DdpConfig::new()).unwrap();
        let body =
            |knob: &Knob, value: f32| with_gradient(knob, row(&[value], DType::F16, &device));
        let first = [1.0, 2.0][group.rank()] * smallest;
        ddp.accumulate(&mut model, Batch::new(first, 1.0), body)
            .unwrap();
        let grads = ddp.step_on(&mut model, Batch::new(0.0, 1.0), body).unwrap();
        assert_eq!(
            numbers(grads.get::<2>(model.id).unwrap()),
            [f64::from(smallest)]
        );
    });
}
