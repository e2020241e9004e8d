//! The state that a rank which is behind gets from the most advanced one.

use burn::prelude::*;
use burn::tensor::Bytes;

use crate::checkpoint::{load_model, save_model, set_trainable, trainable_flags};
use crate::comm::{decode, encode};
use crate::{Error, Result, TrainingState};

/// All of a rank's training state that the stepper does not hold.
pub(crate) trait Handover {
    /// Rises with whatever progress is made between two steps.
    fn stage(&self) -> u64;
    /// Differs between two states that have equal steps and stages, and yet are not the same.
    fn fingerprint(&self) -> Result<String> {
        Ok(String::new())
    }
    fn save(&self) -> Result<Vec<Bytes>>;
    fn load(&mut self, parts: Vec<Bytes>) -> Result<()>;
}

pub(crate) struct CustomLoop<'a, 'b, M> {
    pub(crate) model: &'a mut M,
    pub(crate) state: &'a mut [&'b mut dyn TrainingState],
}

impl<M: Module> Handover for CustomLoop<'_, '_, M> {
    fn stage(&self) -> u64 {
        0
    }

    /// A call between the step and the optimizer's may have failed on some ranks only.
    fn fingerprint(&self) -> Result<String> {
        crate::digest(self.model)
    }

    fn save(&self) -> Result<Vec<Bytes>> {
        let parts = self
            .state
            .iter()
            .map(|state| state.save())
            .chain([save_model(self.model), encode(&trainable_flags(self.model))]);
        parts
            .map(|bytes| bytes.map(Bytes::from_bytes_vec))
            .collect()
    }

    fn load(&mut self, mut parts: Vec<Bytes>) -> Result<()> {
        let own_parts = parts.split_off(self.state.len().min(parts.len()));
        let Ok([model, flags]) = <[Bytes; 2]>::try_from(own_parts) else {
            return Err(Error::Usage(
                "pass the same list of state to `Ddp::recover` on every rank".into(),
            ));
        };
        *self.model = set_trainable(load_model(self.model, model.to_vec())?, decode(&flags)?);
        self.state
            .iter_mut()
            .zip(parts)
            .try_for_each(|(state, bytes)| state.load(bytes.to_vec()))
    }
}
