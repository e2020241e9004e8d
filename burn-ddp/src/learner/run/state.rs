//! Moves a run's state to and from checkpoints, and between ranks.

use burn::tensor::Bytes;
use burn::train::metric::store::{EventStoreClient, Split};
use burn::train::{Learner, LearnerModel};
use serde::{Deserialize, Serialize};

use super::Run;
use crate::ddp::Handover;
use crate::group::{decode, encode};
use crate::learner::checkpoints::{Manifest, Resume};
use crate::learner::metrics::History;
use crate::learner::records::Records;
use crate::{Error, Position, Result};

impl<M: LearnerModel> Run<'_, M> {
    /// Loads the checkpoint on every rank, from whichever has its files.
    pub(super) fn resume(&mut self, resume: Resume) -> Result<()> {
        let checkpoints = &self.outputs.checkpoints;
        let found = checkpoints.find(resume);
        let times = self.group.gather(
            "checkpoints found",
            &found.as_ref().map(|found| found.saved_at),
        )?;
        let newest = times.iter().copied().max().flatten();
        let Some(source) = times
            .iter()
            .position(|time| time.is_some() && *time == newest)
        else {
            return match resume {
                Resume::Latest => Ok(()),
                Resume::Epoch(epoch) => Err(checkpoints.missing(epoch)),
            };
        };
        self.saved_at = newest.unwrap_or(0);
        let name = found.map(|found| found.name).unwrap_or_default();
        let bytes = self.group.share_bytes("checkpoint", source, || {
            encode(&(checkpoints.read(&name)?, &name))
        })?;
        let ((records, manifest), name): ((Records, Option<Manifest>), String) = decode(&bytes)?;
        drop(bytes);
        records
            .load_into(self.learner)
            .map_err(|error| checkpoints.unloadable(&name, error))?;

        if let Resume::Epoch(epoch) = resume {
            self.position = Position::at_epoch(epoch);
        }
        if let Some(mut manifest) = manifest {
            self.position = manifest.position;
            self.outputs.recorder.set_history(manifest.history);
            self.ddp.adopt(manifest.carry);
            if self.group.rank() < manifest.local_hook_states.len() {
                self.ddp.adopt_local_hook_state(
                    manifest.local_hook_states.swap_remove(self.group.rank()),
                );
            }
        }
        tracing::info!(position = ?self.position, source, "resumed from a checkpoint");
        self.ddp.mark_synced(&self.learner.model())
    }

    /// Every rank makes this call.
    pub(super) fn manifest(&mut self, position: Position) -> Result<Manifest> {
        self.group.synchronize()?;
        let own = (
            self.ddp.local_hook_state()?,
            Manifest::time_after(self.saved_at),
        );
        let (local_hook_states, times): (Vec<_>, Vec<u64>) =
            self.group.gather("hook state", &own)?.into_iter().unzip();
        self.saved_at = times.into_iter().max().unwrap_or(own.1);
        Ok(Manifest::new(
            self.saved_at,
            position,
            self.outputs.recorder.history(),
            self.ddp.carry()?,
            local_hook_states,
        ))
    }

    /// Every rank makes this call.
    pub(super) fn checkpoint_step(&mut self) -> Result<()> {
        let manifest = self.manifest(self.position)?;
        if !self.outputs.lead.is_ours() {
            return Ok(());
        }
        self.outputs.checkpoints.write_step(
            &Records::of(self.learner, &self.burn.event_store)?,
            &manifest,
        )
    }

    /// Offers the epoch that has just ended to Burn's checkpointing strategy, once.
    pub(super) fn checkpoint_epoch(&mut self, manifest: Manifest) {
        let epoch = self.position.epoch;
        let is_due = self.outputs.lead.is_ours() && self.checkpointed < epoch;
        if let Some(checkpointer) = self.burn.checkpointer.as_mut().filter(|_| is_due) {
            drop(self.learner.model().valid()); // flushes batch-norm statistics
            self.outputs.checkpoints.expect_epoch(epoch, manifest);
            checkpointer.checkpoint(self.learner, epoch, &self.burn.event_store);
            self.checkpointed = epoch;
        }
    }

    pub(super) fn recover(&mut self, error: Error) -> Result<()> {
        let mut state = State {
            learner: self.learner,
            store: &self.burn.event_store,
            progress: Progress {
                position: self.position,
                history: self.outputs.recorder.history(),
                split_validation: self.settings.split_validation,
                resume: self.settings.resume,
                stopped_early: self.stopped_early,
            },
        };
        self.ddp.rejoin(error.clone(), &mut state)?;

        let progress = state.progress;
        self.outputs.lead.update(&self.group);
        // A rank that has only now become the first had no log when it met the error.
        tracing::info!(position = ?progress.position, "regrouped, because {error}");
        self.log_adopted_splits(&progress.history);
        if progress.position.epoch != self.position.epoch {
            self.abandon_split();
        }
        self.position = progress.position;
        self.outputs.recorder.set_history(progress.history);
        self.settings.split_validation = progress.split_validation;
        self.settings.resume = progress.resume;
        self.stopped_early = progress.stopped_early;
        Ok(())
    }

    /// Logs a split that this rank went through, if merging it failed here and not elsewhere.
    fn log_adopted_splits(&self, history: &History) {
        for split in [Split::Train, Split::Valid] {
            self.outputs
                .recorder
                .commit_from(history, split, self.epoch());
        }
    }
}

struct State<'a, M: LearnerModel> {
    learner: &'a mut Learner<M>,
    store: &'a EventStoreClient,
    progress: Progress,
}

#[derive(Serialize, Deserialize)]
struct Progress {
    position: Position,
    history: History,
    split_validation: bool,
    /// The checkpoint that has yet to be loaded.
    resume: Option<Resume>,
    stopped_early: bool,
}

impl<M: LearnerModel> Handover for State<'_, M> {
    fn stage(&self) -> u64 {
        let progress = &self.progress;
        let switches = u64::from(progress.resume.is_none()) + u64::from(!progress.split_validation);
        (progress.position.epoch + progress.history.len()) as u64 + switches
    }

    fn save(&self) -> Result<Vec<Bytes>> {
        let progress = Bytes::from_bytes_vec(encode(&self.progress)?);
        let records = Records::of(self.learner, self.store)?;
        Ok(records.0.into_iter().chain([progress]).collect())
    }

    fn load(&mut self, parts: Vec<Bytes>) -> Result<()> {
        let [model, optim, scheduler, progress] = <[Bytes; 4]>::try_from(parts).map_err(|_| {
            Error::State("the running job does not use the Learner: start the same program".into())
        })?;
        self.progress = decode(&progress)?;
        Records([model, optim, scheduler]).load_into(self.learner)
    }
}
