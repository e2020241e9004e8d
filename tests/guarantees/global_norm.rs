//! `max_grad_norm`, against clipping in f64 on the host.

use burn::module::Param;
use burn::prelude::*;
use burn_ddp::{Ddp, DdpConfig, Precision};

use crate::at_each_size;
use crate::case::{batch, items, union};
use crate::common::{
    Values, assert_close, device, gradients, noise, numbers, on_threads, unanimous,
};
use crate::layers::{Layers, layers, with_gradient};
use crate::mixed_precision::mixed;

fn norm(values: &Values) -> f64 {
    values
        .values()
        .flatten()
        .map(|it| it * it)
        .sum::<f64>()
        .sqrt()
}

/// The last layer is tied to the first, and so counts once.
fn tied() -> Layers {
    let mut model = layers(2, 0, &device());
    model.push(model[0].clone());
    model
}

#[test]
fn the_whole_step_is_clipped_once_by_the_norm_of_all_parameters() {
    for (precision, tolerance) in [(Precision::F32, 1e-5), (Precision::F16, 1e-2)] {
        for max_norm in [1e-3, 10.0, f64::INFINITY] {
            let plain = tied();
            let all = [union(0, 3), union(1, 3)].concat();
            let mut expected = gradients(&plain, &mixed(&plain, &all));
            expected.retain(|path, _| !path.starts_with('2'));
            let whole = norm(&expected);
            assert!((1e-2..1.0).contains(&whole), "{whole}");
            let factor = (max_norm / whole).min(1.0);
            expected.values_mut().flatten().for_each(|it| *it *= factor);

            let (mut actual, reported) = unanimous(on_threads(3, move |group| {
                let config = DdpConfig::new().with_max_grad_norm(max_norm);
                let wrapped = Ddp::new(&group, tied(), config.with_precision(precision));
                let (mut ddp, mut model) = wrapped.unwrap();
                let batches = [0, 1].map(|index| batch(items(index, group.rank())));
                let step = ddp.step_with(&mut model, batches, |it, items| (mixed(it, &items), ()));
                let values = gradients(&model, &step.unwrap().0);
                (values, ddp.statistics().unwrap().grad_norm.unwrap())
            }));
            actual.retain(|path, _| !path.starts_with('2'));
            assert_close(&actual, &expected, tolerance);
            assert!((reported / whole - 1.0).abs() < tolerance, "{reported}");
        }
    }
}

/// The gradient after clipping to 1, and its norm before.
fn clipped(gradient: Vec<f32>) -> (Vec<f64>, f64) {
    let mut results = on_threads(1, move |group| {
        let data = TensorData::new(gradient.clone(), [1, gradient.len()]);
        let gradient = Tensor::<2>::from_data(data, &device());
        let (knob, config) = (Param::from_tensor(gradient.zeros_like()), DdpConfig::new());
        let (mut ddp, mut knob) = Ddp::new(&group, knob, config.with_max_grad_norm(1.0)).unwrap();
        let grads = ddp
            .step(&mut knob, |it| with_gradient(it, gradient))
            .unwrap();
        let norm = ddp.statistics().unwrap().grad_norm.unwrap();
        (numbers(grads.get::<2>(knob.id).unwrap()), norm)
    });
    results.remove(0)
}

#[test]
fn gradients_whose_squares_overflow_are_clipped_and_nan_stays_visible() {
    for size in [1.0, 1e30] {
        let (values, norm) = clipped(vec![3.0 * size, 4.0 * size]);
        assert!((norm / f64::from(size) - 5.0).abs() < 1e-5, "{norm}");
        assert!((values[0] - 0.6).abs() + (values[1] - 0.8).abs() < 1e-6);
    }
    assert_eq!(clipped(vec![0.0]), (vec![0.0], 0.0));
    let (values, norm) = clipped(vec![f32::NAN, 1.0]);
    assert!(values[0].is_nan() && norm.is_nan());
}

#[test]
fn the_norm_of_a_large_tensor_is_accurate() {
    // As in an embedding table, a few rows are large and most are tiny.
    let mut gradient = noise(0, 1 << 22);
    gradient[1 << 11..].iter_mut().for_each(|it| *it *= 1e-3);
    let exact: f64 = gradient.iter().map(|&it| f64::from(it).powi(2)).sum();
    let norm = clipped(gradient).1;
    assert!(
        (norm / exact.sqrt() - 1.0).abs() < 1e-5,
        "{norm}, not {}",
        exact.sqrt()
    );
}

#[test]
fn a_limit_that_is_not_above_zero_is_refused() {
    for limit in [0.0, -1.0, f64::NAN] {
        at_each_size(move |group| {
            let config = DdpConfig::new().with_max_grad_norm(limit);
            let error = Ddp::new(&group, tied(), config).unwrap_err();
            assert!(error.to_string().contains("must be above 0"), "{error}");
        });
    }
}
