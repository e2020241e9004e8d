//! Takes a run's checkpoints, and resumes from one, together with the other ranks.

use burn::train::metric::store::EventStoreClient;
use burn::train::{LearnerModel, LearningCheckpointer};

use super::Outputs;
use super::checkpoints::{MANIFEST_VERSION, Manifest, Resume};
use super::records::Records;
use super::trainer::Trainer;
use crate::checkpoint::{Snapshot, StoredTensors};
use crate::comm::{decode, encode, gather, share_bytes};
use crate::params::flush_batch_norm;
use crate::{Position, Result};

pub(super) struct Saver<'a, M: LearnerModel> {
    /// Burn's own, which applies the user's checkpointing strategy.
    checkpointer: &'a mut Option<LearningCheckpointer<M>>,
    store: &'a EventStoreClient,
    outputs: &'a Outputs,
    /// The last epoch that this rank has loaded, or offered to the checkpointer.
    last_epoch: usize,
    /// The time in the last manifest. All ranks keep it, because their clocks may disagree.
    saved_at: u64,
}

impl<'a, M: LearnerModel> Saver<'a, M> {
    pub(super) fn new(
        checkpointer: &'a mut Option<LearningCheckpointer<M>>,
        store: &'a EventStoreClient,
        outputs: &'a Outputs,
    ) -> Self {
        Self {
            checkpointer,
            store,
            outputs,
            last_epoch: 0,
            saved_at: 0,
        }
    }

    /// Loads the checkpoint on every rank, from whichever has its files, and moves `position`
    /// there.
    pub(super) fn resume(
        &mut self,
        trainer: &mut Trainer<M>,
        resume: Resume,
        position: &mut Position,
    ) -> Result<()> {
        let checkpoints = &self.outputs.checkpoints;
        let peers = trainer.stepper.group.host().clone();
        let found = checkpoints.find(resume);
        let own = found.as_ref().map(|found| found.saved_at);
        let times = gather(&peers, "checkpoints found", &own)?;
        let newest = times.iter().copied().max().flatten();
        let Some(source) = times.iter().position(|it| it.is_some() && *it == newest) else {
            if let Resume::Epoch(epoch) = resume {
                return Err(checkpoints.missing(epoch));
            }
            self.last_epoch = position.epoch;
            return Ok(());
        };
        self.saved_at = newest.unwrap_or(0);
        let name = found.map(|found| found.name).unwrap_or_default();
        let read = || encode(&(checkpoints.read(&name)?, &name));
        let bytes = share_bytes(&peers, "checkpoint", source, read)?;
        let ((records, manifest), name): ((Records, Option<Manifest>), String) = decode(&bytes)?;
        drop(bytes);
        let loaded = records.load_into(trainer.learner);
        loaded.map_err(|error| checkpoints.unloadable(&name, error))?;

        if let Resume::Epoch(epoch) = resume {
            *position = Position::at_epoch(epoch);
        }
        if let Some(manifest) = manifest {
            let stepper = &mut trainer.stepper;
            *position = manifest.position;
            self.outputs.recorder.set_history(manifest.history);
            manifest.snapshot.load_into(stepper);
            if let Some(own) = manifest.local_hook_states.into_iter().nth(peers.rank()) {
                stepper.progress.hook_state.local = own.onto(&stepper.device);
            }
        }
        tracing::info!(?position, source, "resumed from a checkpoint");
        trainer.mark_synced()?;
        self.last_epoch = position.epoch;
        Ok(())
    }

    /// Every rank makes this call.
    pub(super) fn manifest(
        &mut self,
        trainer: &Trainer<M>,
        position: Position,
    ) -> Result<Manifest> {
        let stepper = &trainer.stepper;
        stepper.group.queue().synchronize()?;
        let hook_state = StoredTensors::of(&stepper.progress.hook_state.local)?;
        let now = Manifest::time_after(self.saved_at);
        let all = gather(stepper.group.host(), "hook state", &(hook_state, now))?;
        let (local_hook_states, times): (Vec<_>, Vec<u64>) = all.into_iter().unzip();
        self.saved_at = times.into_iter().max().unwrap_or(now);
        Ok(Manifest {
            version: MANIFEST_VERSION,
            saved_at: self.saved_at,
            position,
            history: self.outputs.recorder.history(),
            snapshot: Snapshot::of(stepper)?,
            local_hook_states,
        })
    }

    /// Takes a checkpoint within an epoch. Every rank makes this call.
    pub(super) fn save_step(&mut self, trainer: &Trainer<M>, position: Position) -> Result<()> {
        let manifest = self.manifest(trainer, position)?;
        if !self.outputs.first_rank.is_us() {
            return Ok(());
        }
        let records = Records::of(trainer.learner, self.store)?;
        self.outputs.checkpoints.write_step(&records, &manifest)
    }

    /// Offers the epoch that has just ended to Burn's checkpointing strategy, once.
    pub(super) fn save_epoch(&mut self, trainer: &Trainer<M>, manifest: Manifest) {
        let epoch = manifest.position.epoch;
        let is_due = self.outputs.first_rank.is_us() && self.last_epoch < epoch;
        if let Some(checkpointer) = self.checkpointer.as_mut().filter(|_| is_due) {
            flush_batch_norm(&trainer.learner.model());
            self.outputs.checkpoints.expect_epoch(epoch, manifest);
            checkpointer.checkpoint(trainer.learner, epoch, self.store);
            self.last_epoch = epoch;
        }
    }

    /// Dropping Burn's checkpointer waits for its threads.
    pub(super) fn wait_for_last_checkpoint(&mut self) {
        self.checkpointer
            .take_if(|_| self.outputs.first_rank.is_us());
    }
}
