//! Going on after a rank has left or joined.
//!
//! A step ends on a rank only once every rank's gradient is in it, and a step that fails is rolled
//! back. So every survivor holds a whole state, and all can adopt the most advanced.

use std::time::Instant;

use burn::prelude::*;
use burn::tensor::Bytes;
use burn_ddp_gloo::Error::Regroup;
use serde::{Deserialize, Serialize};

use super::carry::{Carry, load_model, save_model, set_trainable, trainable_flags};
use super::{Ddp, Profile, TrainingState, same_config};
use crate::group::{decode, encode};
use crate::reducer::LaunchOrder;
use crate::support::{lock, warn};
use crate::{Error, Result};

/// All of a rank's training state that the [`Ddp`] does not hold.
pub(crate) trait Handover {
    /// Rises with whatever progress is made between two steps.
    fn stage(&self) -> u64;
    /// Tells states apart that steps and stage may not.
    fn fingerprint(&self) -> Result<String> {
        Ok(String::new())
    }
    fn save(&self) -> Result<Vec<Bytes>>;
    fn load(&mut self, parts: Vec<Bytes>) -> Result<()>;
}

/// How far a rank has come. The greatest is the most advanced.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Standing {
    Joining,
    /// It was there from the start, but has yet to be made equal to the others.
    Starting,
    Training {
        steps: u64,
        stage: u64,
    },
}

#[derive(Serialize, Deserialize)]
struct Report {
    standing: Standing,
    fingerprint: String,
    /// A failure can strike after only some ranks have learnt of a new order.
    order: Option<LaunchOrder>,
    /// Replicas stay slightly apart after the rank that rounded differently has gone.
    mixed_hardware: bool,
}

impl Ddp {
    /// Goes on after a step, or another call on the group, returned `error`: forms a new group
    /// from the ranks that are left or joining, and gives all the `model` and `state` of the most
    /// advanced. Every rank makes this call, with the same kinds of state in the same order.
    ///
    /// Update all of the state right after a step succeeds, with no collective call in between,
    /// and end the loop with [`finish`](Self::finish).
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

    /// Ends a loop that [recovers](Self::recover): waits until every rank has taken the last step.
    /// Otherwise a rank could leave with a step that failed on the others, and they would take it
    /// again without it. Pass an error to `recover`, and go back into the loop.
    ///
    /// Any loop may call it, on every rank. Through NCCL it waits for every rank's GPU, and returns
    /// a failure of the last steps that would otherwise show only when a tensor is read.
    pub fn finish(&mut self) -> Result<()> {
        self.ensure_aligned()?;
        self.group.synchronize()?;
        let peers = self.group.host();
        // A rank's own kernel can end while NCCL still sends from its process to another's.
        if peers.min_ranks().is_some() || self.group.transport().device_queue().is_some() {
            peers.labelled("end of training").barrier()?;
        }
        Ok(())
    }

    /// Fails while this rank has yet to get the group's state.
    pub(crate) fn ensure_aligned(&self) -> Result<()> {
        if self.group.is_joining() {
            return Err(Error::Joining);
        }
        self.failed_start.clone().map_or(Ok(()), Err)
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
            let regrouped = match must_regroup {
                true => self.regroup_after(&error),
                false => Ok(()),
            };
            match regrouped.and_then(|()| self.catch_up(state)) {
                Ok(()) => break,
                Err(next) => (error, must_regroup) = (next, true),
            }
        }
        self.synced.forget(&self.volatile);
        if self.group.rank() == 0 {
            warn(&format!(
                "training goes on at step {} in a group of {}, after {:.3} s",
                self.steps,
                self.group.world_size(),
                started.elapsed().as_secs_f64()
            ));
        }
        Ok(())
    }

    fn regroup_after(&self, cause: &Error) -> Result<()> {
        if matches!(cause, Error::Joining) {
            return self.group.regroup();
        }
        let rank = self.group.rank();
        warn(&format!("rank {rank}: regrouping, because {cause}"));
        self.group.regroup().map_err(|error| match error {
            Error::Group(Regroup(why)) => Regroup(format!("{why}. Before that, {cause}")).into(),
            other => other,
        })
    }

    fn standing(&self, state: &dyn Handover) -> Standing {
        match (self.group.is_joining(), &self.failed_start) {
            (true, _) => Standing::Joining,
            (_, Some(_)) => Standing::Starting,
            (_, None) => Standing::Training {
                steps: self.steps,
                stage: state.stage(),
            },
        }
    }

    fn catch_up(&mut self, state: &mut dyn Handover) -> Result<()> {
        let own = Report {
            standing: self.standing(state),
            fingerprint: state.fingerprint()?,
            order: lock(&self.reducer).order.clone(),
            mixed_hardware: self.mixed_hardware,
        };
        let (mut reports, profiles): (Vec<Report>, Vec<Profile>) = self
            .group
            .gather("progress", &(own, self.profile()))?
            .into_iter()
            .unzip();
        let ranks = 0..reports.len();
        let first_of_the_best = ranks
            .clone()
            .rev()
            .max_by_key(|&rank| reports[rank].standing);
        let leader = first_of_the_best.unwrap_or(0);
        let best = &reports[leader];
        if best.standing == Standing::Joining {
            return Err(Error::State(
                "every rank that held the training state is gone: resume from a checkpoint".into(),
            ));
        }
        same_config(&profiles, leader, self.group.rank())?;
        self.note_hardware(&profiles);
        self.mixed_hardware |= reports.iter().any(|report| report.mixed_hardware);

        let is_behind = |rank: usize| {
            let report = &reports[rank];
            let differs =
                report.standing != best.standing || report.fingerprint != best.fingerprint;
            rank != leader && (differs || best.standing == Standing::Starting)
        };
        if ranks.into_iter().any(is_behind) {
            let save = || encode(&(self.carry()?, state.save()?));
            let bytes = self.group.share_bytes("training state", leader, save)?;
            if is_behind(self.group.rank()) {
                let (carry, parts): (Carry, Vec<Bytes>) = decode(&bytes)?;
                drop(bytes);
                state.load(parts)?;
                if carry.steps != self.steps {
                    // It belongs before a step that has now been applied.
                    lock(&self.reducer).hook_state.local.clear();
                }
                self.adopt(carry);
            }
        }
        // From here on this rank's state is as good as any, if another failure follows.
        self.group.mark_joined();
        self.failed_start = None;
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

    /// A call between the step and the optimizer's may have failed on some ranks only.
    fn fingerprint(&self) -> Result<String> {
        crate::digest(self.model)
    }

    fn save(&self) -> Result<Vec<Bytes>> {
        let parts = self
            .state
            .iter()
            .map(|state| state.save())
            .chain([save_model(self.model), encode(&trainable_flags(self.model))]);
        parts
            .map(|bytes| bytes.map(Bytes::from_bytes_vec))
            .collect()
    }

    fn load(&mut self, mut parts: Vec<Bytes>) -> Result<()> {
        let own_parts = parts.split_off(self.state.len().min(parts.len()));
        let Ok([model, flags]) = <[Bytes; 2]>::try_from(own_parts) else {
            return Err(Error::Usage(
                "pass the same list of state to `Ddp::recover` on every rank".into(),
            ));
        };
        *self.model = set_trainable(load_model(self.model, model.to_vec())?, decode(&flags)?);
        self.state
            .iter_mut()
            .zip(parts)
            .try_for_each(|(state, bytes)| state.load(bytes.to_vec()))
    }
}
