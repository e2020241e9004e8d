//! The stepper's own state. Checkpoint manifests store these types, so their fields are a format.

use std::collections::BTreeMap;

use burn::prelude::*;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::step::{LaunchOrder, Planner, Stepper};
use crate::tensor::read;

/// The part of a stepper's progress that is equal on all ranks.
#[derive(Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) steps: u64,
    seed: u64,
    order: Option<LaunchOrder>,
    hook_state: StoredTensors,
}

impl Snapshot {
    pub(crate) fn of(stepper: &Stepper) -> Result<Self> {
        let progress = &stepper.progress;
        Ok(Self {
            steps: progress.steps,
            seed: progress.seed,
            order: progress.planner.order(),
            hook_state: StoredTensors::of(&progress.hook_state.shared)?,
        })
    }

    pub(crate) fn load_into(self, stepper: &mut Stepper) {
        let progress = &mut stepper.progress;
        (progress.steps, progress.seed) = (self.steps, self.seed);
        progress.planner = Planner::with_order(self.order);
        progress.hook_state.shared = self.hook_state.onto(&stepper.device);
        stepper.reseed_between_steps();
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StoredTensors(BTreeMap<String, TensorData>);

impl StoredTensors {
    pub(crate) fn of(tensors: &BTreeMap<String, Tensor<1>>) -> Result<Self> {
        let stored = tensors
            .iter()
            .map(|(key, tensor)| Ok((key.clone(), read(tensor.clone())?)));
        stored.collect::<Result<_>>().map(Self)
    }

    pub(crate) fn onto(self, device: &Device) -> BTreeMap<String, Tensor<1>> {
        let device = device.clone().inner();
        let tensor = |(key, data): (String, TensorData)| {
            let dtype = data.dtype();
            (key, Tensor::from_data(data, (&device, dtype)))
        };
        self.0.into_iter().map(tensor).collect()
    }
}
