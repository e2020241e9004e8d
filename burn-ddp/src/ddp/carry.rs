//! Training state as bytes, for another rank or a later run.

use std::collections::BTreeMap;
use std::fmt::Display;

use burn::lr_scheduler::LrSchedulerRecord;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::optim::ModuleOptimizer;
use burn::prelude::*;
use burn::store::ModuleRecord;
use burn::tensor::Bytes;
use serde::{Deserialize, Serialize};

use super::Ddp;
use super::optimizer_record::load_optimizer;
use crate::group::{decode, encode};
use crate::reducer::LaunchOrder;
use crate::support::lock;
use crate::transport::host::read;
use crate::{Error, Position, Result};

/// Something besides the model that [`Ddp::recover`] hands from rank to rank. It must be equal on
/// ranks that have taken the same number of steps.
pub trait TrainingState {
    /// The state, as bytes.
    fn save(&self) -> Result<Vec<u8>>;

    /// Takes on the state that another rank saved.
    fn load(&mut self, bytes: Vec<u8>) -> Result<()>;
}

impl TrainingState for ModuleOptimizer {
    fn save(&self) -> Result<Vec<u8>> {
        Ok(self.into_bytes().map_err(about("optimizer"))?.to_vec())
    }

    fn load(&mut self, bytes: Vec<u8>) -> Result<()> {
        load_optimizer(Bytes::from_bytes_vec(bytes), |record| {
            *self = self.clone().load_record(record);
        })?;
        Ok(())
    }
}

impl TrainingState for ModuleLrScheduler {
    fn save(&self) -> Result<Vec<u8>> {
        Ok(self
            .to_record()
            .into_bytes()
            .map_err(about("scheduler"))?
            .to_vec())
    }

    fn load(&mut self, bytes: Vec<u8>) -> Result<()> {
        let record = LrSchedulerRecord::from_bytes(Bytes::from_bytes_vec(bytes));
        *self = self
            .clone()
            .load_record(record.map_err(about("scheduler"))?);
        Ok(())
    }
}

impl TrainingState for Position {
    fn save(&self) -> Result<Vec<u8>> {
        encode(self)
    }

    fn load(&mut self, bytes: Vec<u8>) -> Result<()> {
        decode(&bytes).map(|position| *self = position)
    }
}

pub(crate) fn about<E: Display>(part: &str) -> impl FnOnce(E) -> Error {
    move |error| Error::State(format!("cannot save or load the {part}: {error}"))
}

pub(super) fn save_model<M: Module>(model: &M) -> Result<Vec<u8>> {
    drop(model.valid()); // flushes batch-norm statistics
    Ok(model
        .clone()
        .into_record()
        .into_bytes()
        .map_err(about("model"))?
        .to_vec())
}

/// The loaded model has the saved one's `ParamId`s, under which optimizers keep their state.
pub(crate) fn load_model<M: Module>(model: &M, bytes: Vec<u8>) -> Result<M> {
    drop(model.valid()); // a pending batch-norm update would overwrite what is loaded
    let record = ModuleRecord::from_bytes(Bytes::from_bytes_vec(bytes)).map_err(about("model"))?;
    model
        .clone()
        .try_load_record(record)
        .map_err(about("model"))
}

/// Which float parameters are not frozen. A record does not say, and a loop may have changed it.
pub(super) fn trainable_flags<M: Module>(model: &M) -> Vec<bool> {
    struct Reader(Vec<bool>);
    impl ModuleVisitor for Reader {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(param.base().is_require_grad());
        }
    }
    let mut reader = Reader(Vec::new());
    model.visit(&mut reader);
    reader.0
}

pub(super) fn set_trainable<M: Module>(model: M, flags: Vec<bool>) -> M {
    struct Writer(std::vec::IntoIter<bool>);
    impl ModuleMapper for Writer {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            match self.0.next() {
                Some(flag) if flag != param.base().is_require_grad() => {
                    param.set_require_grad(flag)
                }
                _ => param,
            }
        }
    }
    model.map(&mut Writer(flags.into_iter()))
}

/// The part of a [`Ddp`] that is equal on all ranks. Checkpoint manifests store it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Carry {
    pub(crate) steps: u64,
    seed: u64,
    order: Option<LaunchOrder>,
    hook_state: StoredTensors,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StoredTensors(BTreeMap<String, TensorData>);

impl StoredTensors {
    fn of(tensors: &BTreeMap<String, Tensor<1>>) -> Result<Self> {
        let stored = tensors
            .iter()
            .map(|(key, tensor)| Ok((key.clone(), read(tensor.clone())?)));
        stored.collect::<Result<_>>().map(Self)
    }

    fn onto(self, device: &Device) -> BTreeMap<String, Tensor<1>> {
        let device = device.clone().inner();
        let tensor = |(key, data): (String, TensorData)| {
            let dtype = data.dtype();
            (key, Tensor::from_data(data, (&device, dtype)))
        };
        self.0.into_iter().map(tensor).collect()
    }
}

impl Ddp {
    pub(crate) fn carry(&self) -> Result<Carry> {
        let reducer = lock(&self.reducer);
        Ok(Carry {
            steps: self.steps,
            seed: self.seed,
            order: reducer.order.clone(),
            hook_state: StoredTensors::of(&reducer.hook_state.shared)?,
        })
    }

    pub(crate) fn adopt(&mut self, carry: Carry) {
        (self.steps, self.seed) = (carry.steps, carry.seed);
        let mut reducer = lock(&self.reducer);
        reducer.adopt_order(carry.order);
        reducer.hook_state.shared = carry.hook_state.onto(&self.device);
        self.reseed(u64::MAX);
    }
}

#[cfg(feature = "train")]
impl Ddp {
    pub(crate) fn local_hook_state(&self) -> Result<StoredTensors> {
        StoredTensors::of(&lock(&self.reducer).hook_state.local)
    }

    pub(crate) fn adopt_local_hook_state(&mut self, state: StoredTensors) {
        lock(&self.reducer).hook_state.local = state.onto(&self.device);
    }
}
