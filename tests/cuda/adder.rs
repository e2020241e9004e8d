//! A model whose right values can be worked out by hand, and a loop that trains it.

use burn::module::{Param, RunningState};
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn_ddp::{Ddp, DdpConfig, ProcessGroup, Result};

use crate::common::{numbers, pass_barrier};
use crate::gpu_of;

/// Its weight's gradient is the input, and its buffer adds the inputs up.
#[derive(Module, Debug)]
pub struct Adder {
    pub weight: Param<Tensor<1>>,
    total: RunningState<Tensor<1>>,
}

impl Adder {
    pub fn new(device: &Device) -> Self {
        Self {
            weight: Param::from_tensor(Tensor::from_floats([0.0; 2], device)),
            total: RunningState::new(Tensor::from_floats([0.0], device)),
        }
    }

    pub fn gradients(&self, input: f32) -> GradientsParams {
        self.total.update(self.total.value_sync() + input);
        GradientsParams::from_grads((self.weight.val() * input).sum().backward(), self)
    }

    pub fn values(&self) -> (Vec<f64>, Vec<f64>) {
        (numbers(self.weight.val()), numbers(self.total.value_sync()))
    }
}

pub struct Trainer {
    pub ddp: Ddp,
    pub model: Adder,
    pub optim: ModuleOptimizer,
    /// 6 times the rank that this one started as, plus 6.
    pub input: f32,
    pub gpu: usize,
}

impl Trainer {
    /// Takes two steps, after which buffers are sent ahead too.
    pub fn warmed_up(group: &ProcessGroup) -> Self {
        let model = Adder::new(&group.device().autodiff());
        let (ddp, model) = Ddp::new(group, model, DdpConfig::new()).unwrap();
        let mut trainer = Self {
            ddp,
            model,
            optim: SgdConfig::new().init(),
            input: 6.0 + 6.0 * group.rank() as f32,
            gpu: gpu_of(&group.device()),
        };
        (0..2).for_each(|_| trainer.step().unwrap());
        trainer.ddp.finish().unwrap();
        pass_barrier(group);
        trainer
    }

    pub fn step(&mut self) -> Result<()> {
        let grads = self
            .ddp
            .step(&mut self.model, |model| model.gradients(self.input))?;
        self.model = self.optim.step(1.0, self.model.clone(), grads);
        Ok(())
    }
}
