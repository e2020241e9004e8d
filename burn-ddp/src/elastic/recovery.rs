//! Going on after a rank has left or joined.
//!
//! A step ends on a rank only once every rank's gradient is in it, and a step that fails is rolled
//! back. So every survivor holds a whole state, and all can adopt the most advanced.

use std::time::Instant;

use burn::tensor::Bytes;
use serde::{Deserialize, Serialize};

use super::{Handover, Setup};
use crate::checkpoint::Snapshot;
use crate::comm::{decode, encode, gather, share_bytes};
use crate::step::{LaunchOrder, Phase, Planner, Stepper};
use crate::support::warn;
use crate::{Error, GroupError, ProcessGroup, Result};

/// How far a rank has come. The greatest is the most advanced.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Milestone {
    Joining,
    Starting,
    Training { steps: u64, stage: u64 },
}

/// What a rank tells the others in a new generation.
#[derive(Serialize, Deserialize)]
struct Report {
    milestone: Milestone,
    fingerprint: String,
    /// A step can fail on some ranks after it has given others a new order.
    order: Option<LaunchOrder>,
    /// Replicas stay slightly apart after the rank that rounded differently has gone.
    mixed_hardware: bool,
}

/// Whether a new generation may get past `error`.
pub(super) fn can_recover(group: &ProcessGroup, error: &Error) -> bool {
    // A rank that aborts, after a panic or a fault of its device, is about to leave.
    let is_loss = |cause: &GroupError| {
        cause.is_peer_failure() || cause.failed_rank().is_some_and(|rank| rank != group.rank())
    };
    group.host().min_ranks().is_some()
        && match error {
            Error::Joining => true,
            Error::Group(cause) => is_loss(cause),
            // A transport may notice a lost peer first, in words of its own.
            Error::Transport(_) => group.host().check().is_err_and(|cause| is_loss(&cause)),
            _ => false,
        }
}

/// Regroups after `error`, as often as it takes, until all ranks hold the most advanced state.
pub(crate) fn recover(
    stepper: &mut Stepper,
    mut error: Error,
    state: &mut dyn Handover,
) -> Result<()> {
    let (group, started) = (stepper.group.clone(), Instant::now());
    // A joiner's first generation is the one that let it in.
    let mut must_regroup = !(group.is_joining() && matches!(error, Error::Joining));
    loop {
        if must_regroup && !can_recover(&group, &error) {
            // A joiner that does not fit in just leaves, and the job goes on.
            return match group.is_joining() {
                true => Err(error),
                false => group.report(Err(error)),
            };
        }
        let regrouped = match must_regroup {
            true => regroup(&group, &error),
            false => Ok(()),
        };
        match regrouped.and_then(|()| catch_up(stepper, state)) {
            Ok(()) => break,
            Err(next) => (error, must_regroup) = (next, true),
        }
    }
    stepper.buffers.mark_unsynced();
    if group.rank() == 0 {
        warn(&format!(
            "training goes on at step {} in a group of {}, after {:.3} s",
            stepper.progress.steps,
            group.world_size(),
            started.elapsed().as_secs_f64()
        ));
    }
    Ok(())
}

fn regroup(group: &ProcessGroup, cause: &Error) -> Result<()> {
    if matches!(cause, Error::Joining) {
        return group.regroup();
    }
    warn(&format!(
        "rank {}: regrouping, because {cause}",
        group.rank()
    ));
    group.regroup().map_err(|error| match error {
        Error::Group(GroupError::Regroup(why)) => {
            GroupError::Regroup(format!("{why}. Before that, {cause}")).into()
        }
        other => other,
    })
}

fn catch_up(stepper: &mut Stepper, state: &mut dyn Handover) -> Result<()> {
    let (group, steps) = (stepper.group.clone(), stepper.progress.steps);
    let own = Report {
        milestone: match stepper.phase {
            _ if group.is_joining() => Milestone::Joining,
            Phase::Starting(_) => Milestone::Starting,
            _ => Milestone::Training {
                steps,
                stage: state.stage(),
            },
        },
        fingerprint: state.fingerprint()?,
        order: stepper.progress.planner.order(),
        mixed_hardware: stepper.mixed_hardware,
    };
    let all = gather(group.host(), "progress", &(own, Setup::of(stepper)))?;
    let (mut reports, setups): (Vec<Report>, Vec<Setup>) = all.into_iter().unzip();
    // Reversed, so that the lowest rank wins a tie.
    let leader = (0..reports.len())
        .rev()
        .max_by_key(|&rank| reports[rank].milestone);
    let leader = leader.unwrap_or(0);
    let best = &reports[leader];
    if best.milestone == Milestone::Joining {
        return Err(Error::State(
            "every rank that held the training state is gone: resume from a checkpoint".into(),
        ));
    }
    Setup::ensure_same_config(&setups, leader, group.rank())?;
    stepper.mixed_hardware = Setup::is_mixed(&setups) || reports.iter().any(|it| it.mixed_hardware);

    let is_behind = |rank: usize| {
        let report = &reports[rank];
        let differs = report.milestone != best.milestone || report.fingerprint != best.fingerprint;
        rank != leader && (differs || best.milestone == Milestone::Starting)
    };
    if (0..reports.len()).any(is_behind) {
        let save = || encode(&(Snapshot::of(stepper)?, state.save()?));
        let bytes = share_bytes(group.host(), "training state", leader, save)?;
        if is_behind(group.rank()) {
            let (snapshot, parts): (Snapshot, Vec<Bytes>) = decode(&bytes)?;
            drop(bytes);
            state.load(parts)?;
            if snapshot.steps != steps {
                // This rank's own hook state is from before a step that has now been applied.
                stepper.progress.hook_state.local.clear();
            }
            snapshot.load_into(stepper);
        }
    }
    // From here on this rank's state is as good as any, if another failure follows.
    group.mark_joined();
    stepper.phase = Phase::BetweenSteps;
    stepper.progress.planner = Planner::with_order(reports.swap_remove(leader).order);
    Ok(())
}
