//! Going on after a rank has left or joined.
//!
//! A step ends on a rank only once every rank's gradient is in it, and a step that fails is rolled
//! back. So every survivor holds a whole state, and all can adopt the most advanced.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::handover::hand_over;
use super::resharding::share_out;
use super::{Handover, Setup, Terms};
use crate::checkpoint::{Checkpointer, Run};
use crate::comm::gather;
use crate::step::{Joiners, LaunchOrder, Phase, Planner, Stepper, turned_away};
use crate::support::warn;
use crate::{Error, GroupError, ProcessGroup, Result};

/// What a rank brings to a recovery.
pub(crate) struct Survivor<'a> {
    pub(crate) stepper: &'a mut Stepper,
    pub(crate) state: &'a mut dyn Handover,
    pub(crate) checkpointer: Option<&'a mut Checkpointer>,
    /// Which of our calls returned the error, if the rank knows.
    pub(crate) failed_call: Option<&'static str>,
}

/// How far a rank has come. The greatest is the most advanced.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Milestone {
    Joining,
    Starting,
    Training {
        has_run: bool,
        steps: u64,
        stage: u64,
    },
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
    run: Option<Run>,
    terms: Terms,
    joined_late: bool,
    /// The error, if it was that the ranks made different calls.
    call_mismatch: Option<String>,
    /// How many joiners there were when it failed.
    joiners: usize,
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
pub(crate) fn recover(mut own: Survivor, mut error: Error) -> Result<()> {
    let (group, started) = (own.stepper.group.clone(), Instant::now());
    // A joiner's first generation is the one that let it in.
    let mut must_regroup = !(group.is_joining() && matches!(error, Error::Joining));
    loop {
        // The ranks can tell who made the odd call only in a new generation.
        let may_blame_a_joiner = is_call_mismatch(&error) && own.stepper.joiners.are_present();
        if must_regroup && !may_blame_a_joiner && !can_recover(&group, &error) {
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
        match regrouped.and_then(|()| catch_up(&mut own, &error)) {
            Ok(()) => break,
            Err(next) => (error, must_regroup) = (next, true),
        }
    }
    own.stepper.buffers.mark_unsynced();
    if group.rank() == 0 {
        warn(&format!(
            "training goes on at step {} in a group of {}, after {:.3} s",
            own.stepper.progress.steps,
            group.world_size(),
            started.elapsed().as_secs_f64()
        ));
    }
    Ok(())
}

fn is_call_mismatch(error: &Error) -> bool {
    matches!(error, Error::Group(GroupError::Mismatch(_)))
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

fn catch_up(own: &mut Survivor, cause: &Error) -> Result<()> {
    let group = own.stepper.group.clone();
    let all = gather(
        group.host(),
        "progress",
        &(Report::of(own, cause)?, Setup::of(own.stepper)),
    )?;
    let (mut reports, setups): (Vec<Report>, Vec<Setup>) = all.into_iter().unzip();
    // Reversed, so that the lowest rank wins a tie.
    let leader = (0..reports.len())
        .rev()
        .max_by_key(|&rank| reports[rank].milestone);
    let leader = leader.unwrap_or(0);
    let best = &reports[leader];
    let steps = match best.milestone {
        Milestone::Training { steps, .. } => steps,
        Milestone::Starting => 0,
        Milestone::Joining => {
            return Err(Error::State(
                "every rank that held the training state is gone: resume from a checkpoint".into(),
            ));
        }
    };
    let stepper = &mut *own.stepper;
    stepper.joiners = Joiners::new(&group, reports.iter().map(|it| it.joined_late), steps);
    // A joiner that made the odd call outside its loop has already left with the error.
    let is_member = |it: &&Report| it.joined_late && it.milestone != Milestone::Joining;
    let stayed = reports.iter().skip(1).filter(is_member).count();
    let mismatch = reports.iter().find_map(|it| it.call_mismatch.clone());
    if let Some(mismatch) = mismatch.filter(|_| reports.iter().all(|it| it.joiners <= stayed)) {
        return blame_a_joiner(stepper, own.failed_call).and(Err(Error::Mismatch(mismatch)));
    }

    let unmet_term = |rank: usize| reports[rank].unmet_term(best);
    Setup::ensure_same_config(&setups, leader, group.rank())?;
    if let Some(why) = unmet_term(group.rank()) {
        return Err(turned_away(&group, &why));
    }
    stepper.mixed_hardware = Setup::is_mixed(&setups) || reports.iter().any(|it| it.mixed_hardware);

    let is_behind = |&rank: &usize| {
        let report = &reports[rank];
        let differs = report.milestone != best.milestone || report.fingerprint != best.fingerprint;
        let fits = setups[rank].config == setups[leader].config && unmet_term(rank).is_none();
        rank != leader && fits && (differs || best.milestone == Milestone::Starting)
    };
    hand_over(
        stepper,
        own.state,
        leader,
        (0..reports.len()).filter(is_behind).collect(),
    )?;

    // From here on this rank's state is as good as any, if another failure follows.
    let best = reports.swap_remove(leader);
    group.mark_joined();
    stepper.phase = Phase::BetweenSteps;
    stepper.progress.planner = Planner::with_order(best.order);
    if let Some(checkpointer) = &mut own.checkpointer {
        checkpointer.run = best.run;
    }
    (own.state.shards()).map_or(Ok(()), |shards| share_out(shards, steps, leader))
}

/// After the ranks made different calls: turns away the joiners that were in another of our calls
/// than the job, or else those that have never taken a step with it.
fn blame_a_joiner(stepper: &Stepper, failed_call: Option<&str>) -> Result<()> {
    let (group, joiners) = (&stepper.group, &stepper.joiners);
    let call = (failed_call.map(String::from), stepper.progress.steps);
    joiners.turn_away_if_differing(group, "when it steps, saves or finishes", call)?;
    let is_untried = group.host().joined_late() && stepper.statistics.is_none();
    joiners.turn_away_if_differing(
        group,
        "its calls, as it would with another hook",
        is_untried,
    )
}

impl Report {
    fn of(own: &Survivor, cause: &Error) -> Result<Self> {
        let (stepper, group) = (&*own.stepper, &own.stepper.group);
        let run = own.checkpointer.as_ref().and_then(|it| it.run.clone());
        Ok(Self {
            milestone: match stepper.phase {
                _ if group.is_joining() => Milestone::Joining,
                Phase::Starting(_) => Milestone::Starting,
                _ => Milestone::Training {
                    has_run: run.is_some(),
                    steps: stepper.progress.steps,
                    stage: own.state.stage(),
                },
            },
            fingerprint: own.state.fingerprint()?,
            order: stepper.progress.planner.order(),
            mixed_hardware: stepper.mixed_hardware,
            run,
            terms: own.state.terms(),
            joined_late: group.host().joined_late(),
            joiners: own.stepper.joiners.count(),
            call_mismatch: is_call_mismatch(cause).then(|| cause.to_string()),
        })
    }

    /// How this rank differs from the job, if it is joining.
    fn unmet_term(&self, leader: &Self) -> Option<String> {
        let mut terms = leader
            .terms
            .iter()
            .filter(|_| self.milestone == Milestone::Joining);
        let (name, wanted) = terms.find(|(name, wanted)| self.terms.get(*name) != Some(wanted))?;
        let own = self.terms.get(name).map_or("none", String::as_str);
        Some(format!(
            "the job's {name} is {wanted}, and this process has {own}"
        ))
    }
}
