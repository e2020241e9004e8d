//! Training state as bytes, for another rank or a later run.

mod model;
mod optimizer;
mod snapshot;

use std::fmt::Display;

use burn::lr_scheduler::LrSchedulerRecord;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::optim::ModuleOptimizer;
use burn::tensor::Bytes;

pub(crate) use model::{load_model, save_model, set_trainable, trainable_flags};
pub(crate) use optimizer::load_optimizer;
pub(crate) use snapshot::Snapshot;
#[cfg(feature = "train")]
pub(crate) use snapshot::StoredTensors;

use crate::comm::{decode, encode};
use crate::{Error, Position, Result};

/// Something besides the model that [`Ddp::recover`](crate::Ddp::recover) hands from rank to rank.
/// It must be equal on ranks that have taken the same number of steps.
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

/// For `map_err`: says which `part` of the state failed.
pub(crate) fn about<E: Display>(part: &str) -> impl FnOnce(E) -> Error {
    move |error| Error::State(format!("cannot save or load the {part}: {error}"))
}
