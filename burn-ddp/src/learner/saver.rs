//! When a run takes its checkpoints, and what it does with one that it resumes from.

use burn::train::LearnerModel;
use burn::train::metric::store::Split;

use super::Outputs;
use super::data::Dealing;
use super::driver::Driver;
use super::events::Events;
use super::state::{LearnerState, RunState};
use crate::checkpoint::{Checkpointer, Start, name_of_step};
use crate::comm::gather;
use crate::support::warn;
use crate::{Position, ProcessGroup, Result};

/// Every rank makes each call on it.
pub(super) struct Saver<'a> {
    pub(super) checkpointer: Checkpointer,
    outputs: &'a Outputs,
    /// The items that this rank has trained on in this epoch, unless the group has changed in it.
    pub(super) own_items: Option<usize>,
    /// How the epoch under way is dealt out.
    pub(super) dealing: Option<Dealing>,
}

impl<'a> Saver<'a> {
    pub(super) fn new(outputs: &'a Outputs, is_sharded: bool) -> Self {
        Self {
            checkpointer: Checkpointer::new(outputs.checkpoint_folder.clone(), 1, is_sharded),
            outputs,
            own_items: Some(0),
            dealing: None,
        }
    }

    /// Begins the run, and returns its position.
    pub(super) fn begin<M: LearnerModel>(
        &mut self,
        driver: &mut Driver<M>,
        events: &mut Events<M>,
        start: &Start,
    ) -> Result<Position> {
        let mut state = LearnerState {
            learner: driver.learner,
            shards: driver.shards,
            store: events.store,
            run: None,
            terms: Default::default(),
        };
        let Some(epoch) = self.checkpointer.begin(driver.stepper, &mut state, start)? else {
            return Ok(Position::default());
        };
        let run = state.run.unwrap_or_else(|| RunState {
            position: Position::at_epoch(epoch),
            ..RunState::default()
        });
        driver.mark_synced()?;
        driver.adopted_rate = run.rate;
        driver.habit = driver.habit.max(run.habit);
        (self.dealing, events.earlier_outputs) = (run.dealing, run.outputs);
        let group = &driver.stepper.group;
        self.outputs.recorder.set_history(run.history);
        if let Some(split) = run.train_split {
            (self.outputs.recorder).go_on_with(split, group.rank(), group.world_size());
        }
        self.own_items = match run.items_by_rank.len() == group.world_size() {
            true => Some(run.items_by_rank[group.rank()]),
            false => (run.position.item == 0).then_some(0),
        };
        Ok(run.position)
    }

    /// Waits for the checkpoint that is being written, while the run is at `position`.
    pub(super) fn settle(&mut self, group: &ProcessGroup, position: Position) -> Result<()> {
        let settled = self.checkpointer.settle(group);
        if let Some(aside) = self.checkpointer.writer().set_aside.take() {
            self.outputs.recorder.set_logs_aside(position.epoch, &aside);
        }
        settled
    }

    /// Takes the checkpoint that is due between two epochs, unless it is there. After the last one
    /// there is always one, so that a job which is started again has nothing left to do.
    pub(super) fn save_between_epochs<M: LearnerModel>(
        &mut self,
        driver: &mut Driver<M>,
        events: &mut Events<M>,
        position: Position,
        is_last: bool,
    ) -> Result<()> {
        self.settle(&driver.stepper.group, position)?;
        // The first rank's strategy decides for all.
        let own = self.outputs.kept_epochs.names();
        let kept = gather(driver.stepper.group.host(), "epochs to keep", &own)?.swap_remove(0);
        let epoch = position.epoch.to_string();
        let (is_kept, is_there) = (
            kept.contains(&epoch),
            self.checkpointer.newest() == Some(&epoch),
        );
        self.checkpointer.keep.names = kept;
        if is_there {
            Ok(())
        } else if is_kept {
            self.save(driver, events, position, &epoch)
        } else if is_last || self.checkpointer.last_was_lost() {
            self.save_step(driver, events, position)
        } else {
            Ok(())
        }
    }

    /// In mid-epoch, after the group has changed.
    pub(super) fn make_up_for_a_lost_checkpoint<M: LearnerModel>(
        &mut self,
        driver: &mut Driver<M>,
        events: &mut Events<M>,
        position: Position,
    ) -> Result<()> {
        if !self.checkpointer.last_was_lost() {
            return Ok(());
        }
        if self.outputs.first_rank.is_us() {
            warn("the last checkpoint may have been lost with its rank, so one is taken now");
        }
        self.save_step(driver, events, position)
    }

    pub(super) fn save_step<M: LearnerModel>(
        &mut self,
        driver: &mut Driver<M>,
        events: &mut Events<M>,
        position: Position,
    ) -> Result<()> {
        let name = name_of_step(driver.stepper.progress.steps);
        self.save(driver, events, position, &name)
    }

    fn save<M: LearnerModel>(
        &mut self,
        driver: &mut Driver<M>,
        events: &mut Events<M>,
        position: Position,
        name: &str,
    ) -> Result<()> {
        let (peers, recorder) = (&driver.stepper.group.host().clone(), &self.outputs.recorder);
        events.flush();
        let own = (
            recorder.tallies(&Split::Train, position.epoch + 1),
            self.own_items,
        );
        let (tallies, items): (_, Vec<_>) =
            gather(peers, "metrics so far", &own)?.into_iter().unzip();
        let run = RunState {
            position,
            history: recorder.history(),
            train_split: recorder.unfinished(position.epoch + 1, tallies),
            items_by_rank: items.into_iter().collect::<Option<_>>().unwrap_or_default(),
            dealing: self.dealing,
            rate: Some(driver.rate().base()),
            habit: driver.habit,
            outputs: events.outputs_so_far(),
            ..RunState::default()
        };
        let mut state = LearnerState {
            learner: driver.learner,
            shards: driver.shards,
            store: events.store,
            run: Some(run),
            terms: Default::default(),
        };
        self.checkpointer
            .save(driver.stepper, &mut state, name, position)
    }
}
