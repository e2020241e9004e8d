//! Guarantee: buffers are read from the live model at every sync.

use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn_ddp::{Batch, Ddp, DdpConfig, ProcessGroup};

use crate::at_each_size;
use crate::common::{numbers, weights};
use crate::layers::buffer;

#[derive(Module, Debug)]
struct Model {
    norm: BatchNorm,
    float: Param<Tensor<1>>,
    int: Param<Tensor<1, Int>>,
    bool: Param<Tensor<1, Bool>>,
}

impl Model {
    fn new(value: i32, device: &Device) -> Self {
        Self {
            norm: BatchNormConfig::new(1).init(device),
            float: buffer(Tensor::from_data([value as f32], device)),
            int: buffer(Tensor::from_data([value], device)),
            bool: buffer(Tensor::from_data([value % 2 == 1], device)),
        }
    }

    fn replace_buffers(&mut self, value: i32) {
        let norm = self.norm.clone();
        *self = Self::new(value, &self.float.device());
        self.norm = norm;
    }

    #[track_caller]
    fn assert_holds(&self, value: i32) {
        assert_eq!(numbers(self.float.val()), [f64::from(value)]);
        assert_eq!(self.int.val().into_scalar::<i32>(), value);
        assert_eq!(self.bool.val().into_scalar::<bool>(), value % 2 == 1);
    }

    /// Feeds a batch of this `mean`.
    fn backward(&self, mean: f32) -> GradientsParams {
        let x = Tensor::<2>::from_data([[mean - 1.0], [mean + 1.0]], &self.float.device());
        GradientsParams::from_grads(self.norm.forward(x).square().mean().backward(), self)
    }

    #[track_caller]
    fn assert_running_mean(&self, expected: f64) {
        let mean = weights(self)["norm.running_mean"][0];
        assert!((mean - expected).abs() < 1e-5, "{mean} is not {expected}");
    }
}

/// Each rank's buffers start as its number plus one.
fn wrap(group: &ProcessGroup, config: DdpConfig) -> (Ddp, Model) {
    let model = Model::new(group.rank() as i32 + 1, &group.device().autodiff());
    Ddp::new(group, model, config).unwrap()
}

fn step(ddp: &mut Ddp, model: &mut Model, batch: Batch<f32>) {
    let grads = ddp.step_on(model, batch, Model::backward).unwrap();
    *model = SgdConfig::new().init().step(0.1, model.clone(), grads);
}

#[test]
fn a_buffer_replaced_on_rank_0_is_everywhere_before_forward_and_after_the_step() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrap(&group, DdpConfig::new());
        for value in 10..16 {
            if group.rank() == 0 {
                model.replace_buffers(value);
            }
            let body = |model: &Model| {
                model.assert_holds(value);
                model.backward(0.0)
            };
            ddp.step(&mut model, body).unwrap();
            model.assert_holds(value);
        }
    });
}

#[test]
fn a_buffer_replaced_on_another_rank_goes_back_to_the_sources() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrap(&group, DdpConfig::new());
        for _ in 0..2 {
            if group.rank() == 1 {
                model.replace_buffers(8);
            }
            step(&mut ddp, &mut model, Batch::new(0.0, 1.0));
            model.assert_holds(1);
        }
    });
}

#[test]
fn batch_norm_statistics_are_equal_and_include_the_last_step() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrap(&group, DdpConfig::new());
        let mut expected = 0.0;
        for mean in [5.0, 0.0, 10.0] {
            let own = mean + 10.0 * group.rank() as f32;
            step(&mut ddp, &mut model, Batch::new(own, 1.0));
            expected = 0.9 * expected + 0.1 * f64::from(mean);
            model.assert_running_mean(expected);
            ddp.check_replicas(&mut model).unwrap();
        }
    });
}

#[test]
fn the_lowest_rank_that_had_data_is_the_source() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrap(&group, DdpConfig::new());
        let rank = group.rank();
        let mut expected = 0.0;
        for (value, idle) in [(20, Batch::new(999.0, 0.0)), (30, Batch::empty())] {
            model.replace_buffers(value + rank as i32);
            let own = Batch::new(10.0 * rank as f32, 1.0);
            step(&mut ddp, &mut model, if rank == 0 { idle } else { own });
            model.assert_holds(value + 1);
            expected = 0.9 * expected + 1.0;
            model.assert_running_mean(expected);
        }
    });
}

#[test]
fn a_replayed_batch_leaves_no_trace_in_the_statistics() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrap(&group, DdpConfig::new());
        ddp.accumulate(&mut model, Batch::new(10.0, 1.0), Model::backward)
            .unwrap();
        step(&mut ddp, &mut model, Batch::new(999.0, 0.0));
        model.assert_running_mean(1.0);
    });
}

#[test]
fn syncing_at_each_step_can_be_switched_off_and_the_sync_at_start_stays() {
    at_each_size(|group| {
        let config = DdpConfig::new().with_sync_buffers(false);
        let (mut ddp, mut model) = wrap(&group, config.with_check_every(1));
        model.assert_holds(1);
        let rank = group.rank() as i32;
        model.replace_buffers(rank);
        for _ in 0..2 {
            step(&mut ddp, &mut model, Batch::new(10.0 * rank as f32, 1.0));
        }
        model.assert_holds(rank);
        model.assert_running_mean(1.9 * f64::from(rank));
    });
}

#[test]
fn the_sync_at_start_can_be_switched_off_and_the_sync_at_each_step_stays() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrap(&group, DdpConfig::new().with_broadcast_at_start(false));
        model.assert_holds(group.rank() as i32 + 1);
        step(&mut ddp, &mut model, Batch::new(0.0, 1.0));
        model.assert_holds(1);
    });
}
