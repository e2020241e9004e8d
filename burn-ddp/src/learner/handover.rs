//! What a rank that is behind gets from the most advanced one.

use burn::tensor::Bytes;
use burn::train::metric::store::EventStoreClient;
use burn::train::{Learner, LearnerModel};
use serde::{Deserialize, Serialize};

use super::checkpoints::Resume;
use super::metrics::History;
use super::records::Records;
use crate::comm::{decode, encode};
use crate::elastic::Handover;
use crate::{Error, Position, Result};

pub(super) struct LearnerState<'a, M: LearnerModel> {
    pub(super) learner: &'a mut Learner<M>,
    pub(super) store: &'a EventStoreClient,
    pub(super) run: RunState,
    pub(super) history: History,
}

/// Where a run stands. It is equal on all ranks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct RunState {
    pub(super) position: Position,
    pub(super) split_validation: bool,
    /// The checkpoint that has yet to be loaded.
    pub(super) resume: Option<Resume>,
    pub(super) stopped_early: bool,
}

impl<M: LearnerModel> Handover for LearnerState<'_, M> {
    fn stage(&self) -> u64 {
        let run = &self.run;
        let switches = u64::from(run.resume.is_none()) + u64::from(!run.split_validation);
        (run.position.epoch + self.history.len()) as u64 + switches
    }

    fn save(&self) -> Result<Vec<Bytes>> {
        let run = Bytes::from_bytes_vec(encode(&(self.run, &self.history))?);
        let records = Records::of(self.learner, self.store)?;
        Ok(records.0.into_iter().chain([run]).collect())
    }

    fn load(&mut self, parts: Vec<Bytes>) -> Result<()> {
        let [model, optim, scheduler, run] = <[Bytes; 4]>::try_from(parts).map_err(|_| {
            Error::State("the running job does not use the Learner: start the same program".into())
        })?;
        (self.run, self.history) = decode(&run)?;
        Records([model, optim, scheduler]).load_into(self.learner)
    }
}
