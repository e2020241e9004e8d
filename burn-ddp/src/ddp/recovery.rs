//! Going on after a rank has left or joined.
//!
//! A step ends on a rank only once every rank's gradient is in it, and a step that fails is rolled
//! back. So every survivor holds a whole state, and all can adopt the most advanced.

use std::time::Instant;

use burn::prelude::*;
use burn::tensor::Bytes;
use serde::{Deserialize, Serialize};

use super::carry::{Carry, load_model, save_model};
use super::{Ddp, Profile, TrainingState, same_config};
use crate::group::{decode, encode};
use crate::reducer::LaunchOrder;
use crate::support::{lock, warn};
use crate::{Error, Result};

/// All of a rank's training state that the [`Ddp`] does not hold.
pub(crate) trait Handover {
    /// Rises with whatever progress is made between two steps.
    fn stage(&self) -> u64;
    fn save(&self) -> Result<Vec<Bytes>>;
    fn load(&mut self, parts: Vec<Bytes>) -> Result<()>;
}

#[derive(Serialize, Deserialize)]
struct Report {
    /// Steps and stage. `None` for a process that is joining.
    progress: Option<(u64, u64)>,
    /// A failure can strike after only some ranks have learnt of a new order.
    order: Option<LaunchOrder>,
}

impl Ddp {
    /// Goes on after a step, or another call on the group, returned `error`: forms a new group
    /// from the ranks that are left or joining, and gives all the `model` and `state` of the most
    /// advanced. Every rank makes this call, with the same kinds of state in the same order.
    ///
    /// It needs [`GroupConfig::min_ranks`](crate::GroupConfig::min_ranks). An error that a new
    /// group would not cure is returned as it is. One `Ddp` for each group can recover.
    pub fn recover<M: Module>(
        &mut self,
        error: Error,
        model: &mut M,
        state: &mut [&mut dyn TrainingState],
    ) -> Result<()> {
        self.roll_back(model);
        self.rejoin(error, &mut CustomLoop { model, state })
    }

    pub(crate) fn rejoin(&mut self, mut error: Error, state: &mut dyn Handover) -> Result<()> {
        let started = Instant::now();
        // A joiner's first generation is the one that let it in.
        let mut must_regroup = !(self.group.is_joining() && matches!(error, Error::Joining));
        loop {
            if must_regroup && !self.group.can_recover_from(&error) {
                // A joiner that does not fit in just leaves, and the job goes on.
                return if self.group.is_joining() {
                    Err(error)
                } else {
                    self.group.report(Err(error))
                };
            }
            if !matches!(error, Error::Joining) {
                warn(&format!(
                    "rank {}: regrouping, because {error}",
                    self.group.rank()
                ));
            }
            let regrouped = if must_regroup {
                self.group.regroup()
            } else {
                Ok(())
            };
            match regrouped.and_then(|()| self.catch_up(state)) {
                Ok(()) => break,
                Err(next) => (error, must_regroup) = (next, true),
            }
        }
        self.synced.forget(&self.volatile);
        tracing::info!(
            rank = self.group.rank(),
            ranks = self.group.world_size(),
            step = self.steps,
            seconds = started.elapsed().as_secs_f64(),
            "training goes on"
        );
        Ok(())
    }

    fn catch_up(&mut self, state: &mut dyn Handover) -> Result<()> {
        let own = Report {
            progress: (!self.group.is_joining()).then(|| (self.steps, state.stage())),
            order: lock(&self.reducer).order.clone(),
        };
        let (mut reports, profiles): (Vec<Report>, Vec<Profile>) = self
            .group
            .gather("progress", &(own, self.profile()))?
            .into_iter()
            .unzip();
        let progress: Vec<_> = reports.iter().map(|report| report.progress).collect();
        let best = progress.iter().copied().max().flatten().ok_or_else(|| {
            Error::State(
                "every rank that held the training state is gone: resume from a checkpoint".into(),
            )
        })?;
        let leader = progress
            .iter()
            .position(|other| *other == Some(best))
            .unwrap_or(0);
        let rank = self.group.rank();
        same_config(&profiles, leader, rank)?;
        self.note_hardware(&profiles);

        if progress.iter().any(|other| *other != Some(best)) {
            let save = || encode(&(self.carry()?, state.save()?));
            let bytes = self.group.share_bytes("training state", leader, save)?;
            if progress[rank] != Some(best) {
                let (carry, parts): (Carry, Vec<Bytes>) = decode(&bytes)?;
                drop(bytes);
                state.load(parts)?;
                self.adopt(carry);
                // From here on this rank's state is as good as any, if another failure follows.
                self.group.mark_joined();
            }
        }
        lock(&self.reducer).adopt_order(reports.swap_remove(leader).order);
        Ok(())
    }
}

struct CustomLoop<'a, 'b, M> {
    model: &'a mut M,
    state: &'a mut [&'b mut dyn TrainingState],
}

impl<M: Module> Handover for CustomLoop<'_, '_, M> {
    fn stage(&self) -> u64 {
        0
    }

    fn save(&self) -> Result<Vec<Bytes>> {
        let parts = self
            .state
            .iter()
            .map(|state| state.save())
            .chain([save_model(self.model)]);
        parts
            .map(|bytes| bytes.map(Bytes::from_bytes_vec))
            .collect()
    }

    fn load(&mut self, mut parts: Vec<Bytes>) -> Result<()> {
        let Some(model) = parts.pop().filter(|_| parts.len() == self.state.len()) else {
            return Err(Error::Usage(
                "pass the same list of state to `Ddp::recover` on every rank".into(),
            ));
        };
        *self.model = load_model(self.model, model.to_vec())?;
        self.state
            .iter_mut()
            .zip(parts)
            .try_for_each(|(state, bytes)| state.load(bytes.to_vec()))
    }
}
