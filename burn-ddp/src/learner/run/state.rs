//! Moves a run's state to and from checkpoints, and between ranks.

use burn::tensor::Bytes;
use burn::train::metric::store::EventStoreClient;
use burn::train::{Learner, LearnerModel};

use super::Run;
use crate::ddp::Handover;
use crate::group::{decode, encode};
use crate::learner::checkpoints::{Manifest, Resume};
use crate::learner::metrics::Recorder;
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
        let name = found.map(|found| found.name).unwrap_or_default();
        let bytes = self
            .group
            .share_bytes("checkpoint", source, || encode(&checkpoints.read(&name)?))?;
        let (records, manifest): (Records, Option<Manifest>) = decode(&bytes)?;
        drop(bytes);
        records.load_into(self.learner)?;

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
    pub(super) fn manifest(&self, position: Position) -> Result<Manifest> {
        let local_hook_states = self
            .group
            .gather("hook state", &self.ddp.local_hook_state()?)?;
        Ok(Manifest::new(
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

    pub(super) fn recover(&mut self, error: Error) -> Result<()> {
        let epoch = self.epoch();
        let mut state = State {
            learner: self.learner,
            store: &self.burn.event_store,
            recorder: &self.outputs.recorder,
            position: &mut self.position,
            split_validation: &mut self.settings.split_validation,
        };
        self.ddp.rejoin(error, &mut state)?;
        if self.epoch() != epoch {
            self.abandon_split();
        }
        Ok(())
    }
}

struct State<'a, M: LearnerModel> {
    learner: &'a mut Learner<M>,
    store: &'a EventStoreClient,
    recorder: &'a Recorder,
    position: &'a mut Position,
    split_validation: &'a mut bool,
}

impl<M: LearnerModel> Handover for State<'_, M> {
    fn stage(&self) -> u64 {
        (self.position.epoch + self.recorder.history().len() + usize::from(!*self.split_validation))
            as u64
    }

    fn save(&self) -> Result<Vec<Bytes>> {
        let progress = encode(&(
            *self.position,
            self.recorder.history(),
            *self.split_validation,
        ))?;
        let records = Records::of(self.learner, self.store)?;
        Ok(records
            .0
            .into_iter()
            .chain([Bytes::from_bytes_vec(progress)])
            .collect())
    }

    fn load(&mut self, parts: Vec<Bytes>) -> Result<()> {
        let [model, optim, scheduler, progress] = <[Bytes; 4]>::try_from(parts).map_err(|_| {
            Error::State("the running job does not use the Learner: start the same program".into())
        })?;
        let history;
        (*self.position, history, *self.split_validation) = decode(&progress)?;
        self.recorder.set_history(history);
        Records([model, optim, scheduler]).load_into(self.learner)
    }
}
