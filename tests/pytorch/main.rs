//! Repeats the runs that `train.py` made in PyTorch DDP, from the same weights and data.
//! `.ci/pytorch` runs both; plain `cargo test` leaves this out, because it needs Python.

#[path = "../common/mod.rs"]
mod common;

use std::path::Path;

use burn::module::{ModuleMapper, Param};
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::{GradientsParams, SgdConfig, momentum::MomentumConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn_ddp::{Ddp, DdpConfig, ProcessGroup};
use serde::Deserialize;

use common::models::classify;
use common::{Job, Values, assert_close, unanimous, weights};

const TOLERANCE: f64 = 1e-4;
const SIDE: usize = 6;

#[derive(Deserialize)]
struct Run {
    rate: f64,
    momentum: f64,
    /// By step and rank.
    images: Vec<Vec<Vec<f32>>>,
    labels: Vec<Vec<Vec<i32>>>,
    start: Values,
    end: Values,
}

#[derive(Module, Debug)]
struct Model {
    convs: Vec<Conv2d>,
    norms: Vec<BatchNorm>,
    hidden: Vec<Linear>,
    head: Linear,
}

impl Model {
    fn new(name: &str, device: &Device) -> Self {
        let mut model = Self {
            convs: Vec::new(),
            norms: Vec::new(),
            hidden: Vec::new(),
            head: LinearConfig::new(16, 3).init(device),
        };
        if name == "mlp" {
            let linear = |inputs| LinearConfig::new(inputs, 16).init(device);
            model.hidden = vec![linear(SIDE * SIDE), linear(16)];
        } else {
            let conv = |inputs| Conv2dConfig::new([inputs, 4], [3, 3]).init(device);
            let norm = || BatchNormConfig::new(4).init(device);
            (model.convs, model.norms) = (vec![conv(1), conv(4)], vec![norm(), norm()]);
        }
        model
    }

    fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let blocks = self.convs.iter().zip(&self.norms);
        let x = blocks.fold(images, |x, (conv, norm)| {
            relu(norm.forward(conv.forward(x)))
        });
        let hidden = |x, layer: &Linear| relu(layer.forward(x));
        self.head
            .forward(self.hidden.iter().fold(x.flatten(1, 3), hidden))
    }
}

struct Loader<'a> {
    path: Vec<String>,
    values: &'a Values,
}

impl ModuleMapper for Loader<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|old| {
            let data = TensorData::new(self.values[&self.path.join(".")].clone(), old.shape());
            Tensor::from_data(data, &old.device()).set_require_grad(old.is_require_grad())
        })
    }
}

fn train(group: &ProcessGroup, name: &str, run: &Run) -> Values {
    let (rank, device) = (group.rank(), group.device().autodiff());
    let mut model = Model::new(name, &device);
    if rank == 0 {
        let (path, values) = (Vec::new(), &run.start);
        model = model.map(&mut Loader { path, values });
    }
    let config = DdpConfig::new().with_bucket_bytes(512);
    let (mut ddp, mut model) = Ddp::new(group, model, config).unwrap();
    let momentum = MomentumConfig::new()
        .with_momentum(run.momentum)
        .with_dampening(0.0);
    let mut optim = SgdConfig::new().with_momentum(Some(momentum)).init();
    for (images, labels) in run.images.iter().zip(&run.labels) {
        let images = Tensor::<1>::from_data(&*images[rank], &device);
        let labels = Tensor::<1, Int>::from_data(&*labels[rank], &device);
        let grads = ddp.step(&mut model, |model| {
            let logits = model.forward(images.reshape([labels.dims()[0], 1, SIDE, SIDE]));
            GradientsParams::from_grads(classify(logits, labels).loss.backward(), model)
        });
        model = optim.step(run.rate, model, grads.unwrap());
    }
    weights(&model)
}

/// PyTorch's running variance averages unbiased estimates and Burn's biased ones, which are
/// smaller by (n − 1) / n for n values in a channel. What is left of the starting 1 is the same.
fn with_biased_variances(run: &Run) -> Values {
    let mut values = run.end.clone();
    let left_of_start = 0.9_f64.powi(run.labels.len() as i32);
    for (norm, side) in [(0, SIDE - 2), (1, SIDE - 4)] {
        let n = (run.labels[0][0].len() * side * side) as f64;
        let variances = values.get_mut(&format!("norms.{norm}.running_var"));
        for variance in variances.into_iter().flatten() {
            *variance = left_of_start + (*variance - left_of_start) * (n - 1.0) / n;
        }
    }
    values
}

fn largest_difference(first: &Values, second: &Values) -> f64 {
    let pairs = first.values().flatten().zip(second.values().flatten());
    pairs.map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}

fn agrees_with_pytorch(name: &str) {
    let folder = std::env::var_os("PYTORCH_RUNS").expect("run this test through .ci/pytorch");
    let job = Job::new();
    for ranks in [2, 3] {
        let file = Path::new(&folder).join(format!("{name}-{ranks}.json"));
        let run: Run = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let actual = unanimous(job.run(ranks, |group| train(&group, name, &run)));
        let expected = with_biased_variances(&run);
        assert_close(&actual, &expected, TOLERANCE);
        let difference = largest_difference(&actual, &expected);
        println!("{name} on {ranks} ranks: weights differ by at most {difference:.1e}");
        assert!(difference <= TOLERANCE);
        assert!(
            largest_difference(&run.start, &expected) > 0.1,
            "nothing was trained"
        );
    }
}

#[test]
fn mlp() {
    agrees_with_pytorch("mlp");
}

#[test]
fn cnn() {
    agrees_with_pytorch("cnn");
}
