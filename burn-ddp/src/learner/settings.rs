//! What the user has set after `distributed`.

use std::sync::{Arc, Mutex};

use burn::train::metric::store::EventStoreClient;
use burn::train::{InferenceStep, LearnerModel, TrainStep};

use super::metrics::Recorder;
use super::outputs::Courier;
use super::statistics::StatisticsMetrics;
use crate::checkpoint::Start;
use crate::elastic::Terms;
use crate::support::warn;
use crate::{CommHook, DdpConfig, Error, ProcessGroup, Result, Sharding, Trainer};

pub(super) struct Settings<M: LearnerModel> {
    pub(super) group: ProcessGroup,
    pub(super) config: DdpConfig,
    pub(super) hook: Option<Box<dyn CommHook>>,
    /// If the run was launched with one. The Learner has its model and its optimizer meanwhile.
    pub(super) trainer: Option<Arc<Mutex<Trainer<M>>>>,
    pub(super) sharding: Sharding,
    pub(super) split_validation: bool,
    pub(super) batch_weight: Option<Box<BatchWeight<<M as TrainStep>::Input>>>,
    pub(super) valid_batch_weight: Option<Box<BatchWeight<<M as InferenceStep>::Input>>>,
    pub(super) syncs_each_micro_batch: bool,
    pub(super) couriers: Couriers<<M as TrainStep>::Output, <M as InferenceStep>::Output>,
    pub(super) start: Start,
    pub(super) checkpoint_every: u64,
    pub(super) statistics: StatisticsMetrics,
}

pub(super) type BatchWeight<I> = dyn Fn(&I) -> f64 + Send;
type Couriers<T, V> = (Option<Courier<T>>, Option<Courier<V>>);

impl<M: LearnerModel> Settings<M> {
    pub(super) fn new(group: &ProcessGroup, config: DdpConfig) -> Self {
        Self {
            group: group.clone(),
            config,
            hook: None,
            trainer: None,
            sharding: Sharding::Auto,
            split_validation: true,
            batch_weight: None,
            valid_batch_weight: None,
            syncs_each_micro_batch: false,
            couriers: (Courier::built_in(), Courier::built_in()),
            start: Start::default(),
            checkpoint_every: 0,
            statistics: StatisticsMetrics::default(),
        }
    }

    /// Compares them with the metrics and loggers that Burn has been given.
    pub(super) fn check(&mut self, recorder: &Recorder, store: &EventStoreClient) -> Result<()> {
        if let Some(name) = recorder.unknown_name() {
            return Err(Error::Usage(format!(
                "`with_merge` names the metric `{name}`, which the training does not have"
            )));
        }
        if self.batch_weight.is_some() && self.valid_batch_weight.is_none() {
            self.warn_once_for_all(
                "training batches have weights of their own, but the validation loss counts \
                 batches by their items: call `with_valid_batch_weight` too",
            );
        }
        if self.split_validation && !recorder.is_first_logger(store) {
            self.split_validation = false;
            self.warn_once_for_all(
                "a metric logger that is added before `distributed` sees one rank's values, so \
                 validation is not split; add it after `distributed`",
            );
        }
        Ok(())
    }

    /// In what a joiner must equal the job, besides its `DdpConfig` and its loaders.
    pub(super) fn terms(&self, epochs: usize, accumulation: usize) -> Terms {
        let own = [
            ("number of epochs", epochs.to_string()),
            ("accumulation", accumulation.to_string()),
            ("checkpoint interval", self.checkpoint_every.to_string()),
            ("sharding", format!("{:?}", self.sharding)),
            (
                "use of `with_batch_weight`",
                self.batch_weight.is_some().to_string(),
            ),
        ];
        Terms::from_iter(own.map(|(name, value)| (name.into(), value)))
    }

    pub(super) fn warn_once_for_all(&self, message: &str) {
        if self.group.rank() == 0 {
            warn(message);
        }
    }
}
