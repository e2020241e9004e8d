//! Shows each finished epoch to the user's strategies for early stopping and for checkpoints.
//!
//! They keep state that nobody can save. So every rank shows them every epoch once, in order, and
//! also those before a resume or a join. They then decide as they would in an unbroken run.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use burn::module::{Param, Parameter};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::store::ModuleRecord;
use burn::tensor::kind::Basic;
use burn::train::checkpoint::{Checkpointer, CheckpointerError};
use burn::train::metric::store::EventStoreClient;
use burn::train::{EarlyStoppingStrategy, Learner, LearnerModel, LearningCheckpointer};

use super::metrics::Recorder;
use super::records::Blank;
use crate::params::EachParam;
use crate::support::lock;

/// The names of the epochs that the strategy wants on disk. Burn tells it, as if it wrote them.
#[derive(Clone, Default)]
pub(super) struct KeptEpochs(Arc<Mutex<BTreeSet<String>>>);

impl KeptEpochs {
    pub(super) fn names(&self) -> BTreeSet<String> {
        lock(&self.0).clone()
    }
}

impl Checkpointer<ModuleRecord> for KeptEpochs {
    fn save(&self, epoch: usize, _: ModuleRecord) -> Result<(), CheckpointerError> {
        lock(&self.0).insert(epoch.to_string());
        Ok(())
    }

    fn delete(&self, epoch: usize) -> Result<(), CheckpointerError> {
        lock(&self.0).remove(&epoch.to_string());
        Ok(())
    }

    fn restore(&self, _: usize) -> Result<ModuleRecord, CheckpointerError> {
        Ok(ModuleRecord::blank())
    }
}

pub(super) struct Review<'a, M: LearnerModel> {
    /// Burn's own, which is the only way to the checkpointing strategy.
    pub(super) checkpointer: Option<&'a mut LearningCheckpointer<M>>,
    pub(super) early_stopping: Option<&'a mut dyn EarlyStoppingStrategy>,
    pub(super) store: &'a EventStoreClient,
    pub(super) recorder: &'a Recorder,
    /// The last epoch that was shown, and whether early stopping wanted to end there.
    pub(super) last: (usize, bool),
}

impl<M: LearnerModel> Review<'_, M> {
    /// Shows the epochs up to `epoch`, and returns whether training should stop after that one.
    pub(super) fn up_to(&mut self, epoch: usize, model: &M) -> bool {
        if self.last.0 >= epoch {
            return self.last.1;
        }
        // Burn copies the Learner that it is given each time, so this one is tiny.
        let stand_in = Learner::new(Shrink.apply(model.valid()), SgdConfig::new().init(), 0.0);
        for epoch in self.last.0 + 1..=epoch {
            self.recorder.hide_epochs_after(epoch);
            let strategy = self.early_stopping.as_mut();
            self.last = (
                epoch,
                strategy.is_some_and(|it| it.should_stop(epoch, self.store)),
            );
            if let Some(checkpointer) = &mut self.checkpointer {
                checkpointer.checkpoint(&stand_in, epoch, self.store);
            }
        }
        if let Some(checkpointer) = &self.checkpointer {
            // Its thread answers in order, so it has then passed on every decision.
            checkpointer.load_checkpoint(stand_in, epoch);
        }
        self.last.1
    }
}

/// Makes each tensor a single zero.
pub(super) struct Shrink;

impl EachParam for Shrink {
    fn map<const D: usize, K: Basic>(&mut self, param: Param<Tensor<D, K>>) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter,
    {
        Param::initialized(param.id, Tensor::zeros([1; D], &param.lazy_device()))
    }
}
