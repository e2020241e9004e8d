//! The way into Burn's Learner, which takes our run as a custom `TrainingStrategy`.

use std::sync::{Arc, Mutex};

use burn::train::{
    Interruption, Learner, LearnerModel, LearningResult, SupervisedLearningStrategy,
    SupervisedTrainingEventProcessor, TrainLoader, TrainingComponents, TrainingError, ValidLoader,
};
use burn_ddp_gloo::internal::RunReport;

use super::start::give_back;
use super::stopping::{SIGNAL, failure};
use super::{Outputs, Settings, run};
use crate::checkpoint::{Resume, likely_epoch};
use crate::strategy::sharded::with_stand_ins;
use crate::support::lock;

/// Adjusts what Burn hands over, then lets Burn's own `train` call [`Fit`].
pub(super) struct EntryPoint<M: LearnerModel>(Fit<M>);

struct Fit<M: LearnerModel> {
    /// Taken by the one call of `fit`.
    settings: Mutex<Option<Settings<M>>>,
    outputs: Outputs,
    /// Why training has ended. Burn's dashboard clears that from the interrupter when it closes.
    ending: Mutex<(Option<Interruption>, Option<Arc<TrainingError>>)>,
}

impl<M: LearnerModel> EntryPoint<M> {
    pub(super) fn new(settings: Settings<M>, outputs: Outputs) -> Self {
        Self(Fit {
            settings: Mutex::new(Some(settings)),
            outputs,
            ending: Mutex::default(),
        })
    }
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for EntryPoint<M> {
    fn train(
        &self,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        mut components: TrainingComponents<M>,
    ) -> LearningResult<M> {
        if let Some(settings) = &mut *lock(&self.0.settings) {
            if let Some(epoch) = components.checkpoint {
                settings.start.resume = Resume::Epoch(epoch);
            }
            // Only for the dashboard. The ranks agree on the checkpoint later.
            let likely = likely_epoch(&self.0.outputs.checkpoint_folder, &settings.start);
            components.checkpoint = likely.or(components.checkpoint);
        }
        components
            .summary
            .take_if(|_| !self.0.outputs.first_rank.is_us());
        let mut result = self.0.train(learner, train, valid, components);
        let (interrupted, error) = std::mem::take(&mut *lock(&self.0.ending));
        result.error = error.or(result.error);
        result.interrupted =
            (interrupted.or(result.interrupted)).filter(|_| result.error.is_none());
        // A program that forgets to look at the result must not fail in silence.
        if let Some(error) = &result.error {
            crate::support::warn(&format!("training failed: {error}"));
        }
        // The program's own reasons to stop are ways to finish, and a signal is not.
        let reason = result.interrupted.as_ref().and_then(|it| it.reason.clone());
        match (&result.error, reason.filter(|it| it.ends_with(SIGNAL))) {
            (Some(error), _) => RunReport::Failed(error.to_string()),
            (None, Some(signal)) => RunReport::Stopped(signal),
            (None, None) => RunReport::Succeeded,
        }
        .send();
        result
    }

    fn fit(
        &self,
        components: TrainingComponents<M>,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        starting_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        self.0
            .fit(components, learner, train, valid, starting_epoch)
    }
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for Fit<M> {
    fn fit(
        &self,
        mut components: TrainingComponents<M>,
        mut learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        _: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let mut shown = None;
        if let Some(settings) = lock(&self.settings).take() {
            let (group, trainer) = (settings.group.clone(), settings.trainer.clone());
            let mut trainer = trainer.as_deref().map(lock);
            let held = (&mut learner, trainer.as_mut().map(|it| &mut it.ddp));
            let mut result = run::train(
                settings,
                &self.outputs,
                &mut components,
                held,
                (train, valid),
            );
            if let Some(trainer) = &mut trainer {
                result = result.and(give_back(trainer, &learner, &components.event_store));
                shown = Some(with_stand_ins(&trainer.ddp.shards, learner.model()));
            }
            if let Err(error) = result {
                components.interrupter.fail(failure(&group, &error));
            }
        }
        let interrupter = &components.interrupter;
        *lock(&self.ending) = (interrupter.interruption(), interrupter.error());
        (
            shown.unwrap_or_else(|| learner.model()),
            components.event_processor,
        )
    }
}
