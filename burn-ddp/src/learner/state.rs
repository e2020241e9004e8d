//! A Learner's run as parts, for a checkpoint or for a rank that is behind.

use burn::lr_scheduler::LrSchedulerRecord;
use burn::module::Module;
use burn::train::metric::store::EventStoreClient;
use burn::train::{Learner, LearnerModel};
use serde::{Deserialize, Serialize};

use super::data::Dealing;
use super::driver::Habit;
use super::metrics::{History, UnfinishedSplit};
use super::outputs::Parcel;
use super::records::records_of;
use crate::checkpoint::parts::{
    LEARNER, MODEL, OPTIMIZER, Parts, Record, SCHEDULER, Saveable, Sink, load_model,
    load_optimizer, load_scheduler, pieces, save_model, scheduler_record,
};
use crate::elastic::{Handover, Terms, terms_of};
use crate::params::{list, list_as_saved};
use crate::strategy::sharded::Shards;
use crate::{Error, Position, Result};

pub(super) struct LearnerState<'a, M: LearnerModel> {
    pub(super) learner: &'a mut Learner<M>,
    pub(super) shards: &'a mut Shards,
    pub(super) store: &'a EventStoreClient,
    /// `None` after loading a checkpoint of plain Burn's.
    pub(super) run: Option<RunState>,
    pub(super) terms: Terms,
}

/// Where a run stands. It is equal on all ranks. Checkpoints store it, so its fields are a format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct RunState {
    pub(super) position: Position,
    pub(super) history: History,
    pub(super) split_validation: bool,
    /// How the epoch under way is dealt out.
    pub(super) dealing: Option<Dealing>,
    pub(super) habit: Habit,
    /// The learning rate of the last step, which Burn does not save.
    pub(super) rate: Option<f64>,
    /// What follows is only in a checkpoint that was taken in mid-epoch.
    pub(super) train_split: Option<UnfinishedSplit>,
    /// By rank, the items that it has trained on in this epoch.
    pub(super) items_by_rank: Vec<usize>,
    /// The epoch's outputs so far, if a training metric cannot be merged.
    pub(super) outputs: Vec<Parcel>,
}

impl<M: LearnerModel> Saveable for LearnerState<'_, M> {
    fn save(&mut self, sink: &mut Sink) -> Result<()> {
        let (optimizer, scheduler) = records_of(self.learner, self.store)?;
        sink(OPTIMIZER, Record::of_optimizer(optimizer)?)?;
        sink(SCHEDULER, scheduler_record(scheduler)?)?;
        sink(LEARNER, Record::of_value(&self.run)?)?;
        save_model(&self.shards.skeleton(self.learner.model()), MODEL, sink)
    }

    fn load(&mut self, parts: &mut Parts) -> Result<()> {
        self.run = parts
            .take_if_present(LEARNER)
            .map(Record::into_value)
            .transpose()?;
        let (optimizer, scheduler) = (parts.take(OPTIMIZER)?, parts.take(SCHEDULER)?);

        let mut model = self.shards.skeleton(self.learner.model());
        let translation = load_model(&mut model, parts.take(MODEL)?)?;
        let listed = list(&model);
        let mut pairs = listed.iter().zip(list_as_saved(&model));
        if let Some((it, _)) = pairs.find(|(it, saved)| it.shape != saved.shape) {
            return Err(Error::State(format!(
                "Burn's Learner cannot load `{}`, which is saved in another layout: load the \
                 model's file before you make the Learner, or use `LinearLayout::Row`",
                it.path
            )));
        }
        // The only way into the Learner is one more copy, so it goes piece by piece.
        for group in pieces(&listed) {
            let piece = model.clone().into_record_group(group);
            self.learner.load_model(piece.allow_partial(true));
        }
        drop(model);

        load_scheduler(scheduler, |scheduler| {
            self.learner.load_scheduler(scheduler);
            let mut loaded = LrSchedulerRecord::new();
            let read_back = |trial: &Learner<M>| {
                let (optimizer, scheduler) = records_of(trial, self.store)?;
                loaded = scheduler;
                Ok(optimizer)
            };
            load_optimizer(
                self.learner,
                optimizer,
                &translation,
                Learner::load_optim,
                read_back,
            )?;
            Ok(loaded)
        })
    }

    fn shards(&mut self) -> Option<&mut Shards> {
        self.shards.if_on()
    }
}

impl<M: LearnerModel> Handover for LearnerState<'_, M> {
    fn stage(&self) -> u64 {
        let stage = |run: &RunState| {
            run.position.epoch + run.history.len() + usize::from(!run.split_validation)
        };
        self.run.as_ref().map_or(0, stage) as u64
    }

    fn terms(&self) -> Terms {
        let sharded = self.shards.is_on().then(|| terms_of(self.shards));
        self.terms
            .clone()
            .into_iter()
            .chain(sharded.unwrap_or_default())
            .collect()
    }
}
