//! A Learner's model, optimizer and scheduler, as the bytes of Burn's own files.

use std::sync::{Arc, Mutex};

use burn::lr_scheduler::LrSchedulerRecord;
use burn::optim::{OptimizerRecord, SgdConfig};
use burn::prelude::*;
use burn::store::ModuleRecord;
use burn::tensor::Bytes;
use burn::train::checkpoint::{
    AsyncCheckpointer, Checkpoint, Checkpointer, CheckpointerError, KeepLastNCheckpoints,
};
use burn::train::metric::store::EventStoreClient;
use burn::train::{Learner, LearnerModel, LearningCheckpointer};
use serde::{Deserialize, Serialize};

use crate::checkpoint::{about, load_model, load_optimizer};
use crate::params::flush_batch_norm;
use crate::support::lock;
use crate::{Error, Result};

/// The names that Burn gives the three files, in the order of [`Records`].
pub(super) const PARTS: [&str; 3] = ["model", "optim", "scheduler"];

#[derive(Serialize, Deserialize)]
pub(super) struct Records(pub(super) [Bytes; 3]);

/// One of the three records.
pub(super) trait Part: Checkpoint {
    const INDEX: usize;
    /// A record that loads into anything, without panicking.
    fn blank() -> Self;
}

impl Part for ModuleRecord {
    const INDEX: usize = 0;
    fn blank() -> Self {
        None::<burn::nn::Relu>.into_record().allow_partial(true)
    }
}

impl Part for OptimizerRecord {
    const INDEX: usize = 1;
    fn blank() -> Self {
        SgdConfig::new().init().to_record()
    }
}

impl Part for LrSchedulerRecord {
    const INDEX: usize = 2;
    fn blank() -> Self {
        Self::new()
    }
}

/// Records that arrive one by one, each from its own thread.
#[derive(Default)]
pub(super) struct PartialRecords([Option<Bytes>; 3]);

impl PartialRecords {
    pub(super) fn add<R: Part>(&mut self, record: R) -> Result<(), CheckpointerError> {
        self.0[R::INDEX] = Some(
            record
                .checkpoint_into_bytes()
                .map_err(CheckpointerError::Record)?,
        );
        Ok(())
    }

    pub(super) fn take_if_complete(&mut self) -> Option<Records> {
        match std::mem::take(&mut self.0) {
            [Some(model), Some(optim), Some(scheduler)] => Some(Records([model, optim, scheduler])),
            some => {
                self.0 = some;
                None
            }
        }
    }
}

impl Records {
    /// The Learner shows its optimizer and scheduler to nothing but a checkpointer.
    pub(super) fn of<M: LearnerModel>(
        learner: &Learner<M>,
        store: &EventStoreClient,
    ) -> Result<Self> {
        flush_batch_norm(&learner.model());
        let capture = Capture::default();
        let errors = burn::train::Interrupter::new();
        let mut checkpointer = LearningCheckpointer::new(
            AsyncCheckpointer::new(capture.clone()).with_interrupter(errors.clone()),
            AsyncCheckpointer::new(capture.clone()).with_interrupter(errors.clone()),
            AsyncCheckpointer::new(capture.clone()).with_interrupter(errors.clone()),
            Box::new(KeepLastNCheckpoints::new(1)),
        );
        checkpointer.checkpoint(learner, 1, store);
        drop(checkpointer); // waits for its threads
        let records = lock(&capture.0).take_if_complete();
        records
            .ok_or_else(|| Error::State(format!("cannot record the Learner: {:?}", errors.error())))
    }

    pub(super) fn load_into<M: LearnerModel>(self, learner: &mut Learner<M>) -> Result<()> {
        let [model, optim, scheduler] = self.0;
        let scheduler = LrSchedulerRecord::from_bytes(scheduler).map_err(about("scheduler"))?;
        // Tried on a clone first, because the Learner panics on a record that does not fit.
        let model = load_model(&learner.model(), model.to_vec())?;
        load_optimizer(optim, |record| learner.load_optim(record))?;
        learner.load_model(model.into_record());
        learner.load_scheduler(scheduler);
        Ok(())
    }
}

#[derive(Clone, Default)]
struct Capture(Arc<Mutex<PartialRecords>>);

impl<R: Part> Checkpointer<R> for Capture {
    fn save(&self, _: usize, record: R) -> Result<(), CheckpointerError> {
        lock(&self.0).add(record)
    }

    fn delete(&self, _: usize) -> Result<(), CheckpointerError> {
        Ok(())
    }

    fn restore(&self, _: usize) -> Result<R, CheckpointerError> {
        Ok(R::blank())
    }
}
