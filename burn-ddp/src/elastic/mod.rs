//! Keeps the ranks in one state from the start to the end, though some leave or join.

mod handover;
mod recovery;
mod resharding;

use serde::{Deserialize, Serialize};

#[cfg(feature = "train")]
pub(crate) use handover::terms_of;
pub(crate) use handover::{Handover, Terms};
use recovery::can_recover;
pub(crate) use recovery::{Survivor, recover};

use crate::comm::gather;
use crate::params::{AnyModel, Inventory, compare_layouts};
use crate::step::{Phase, Stepper};
use crate::tensor::arithmetic;
use crate::{DdpConfig, Error, Result};

/// Starts all ranks from one `model`, whose inventory is `now`. A joiner waits for [`recover`].
pub(crate) fn start(stepper: &mut Stepper, model: &mut dyn AnyModel, now: Inventory) -> Result<()> {
    if !stepper.group.is_joining()
        && let Err(error) = agree_on_start(stepper, model, &now)
    {
        if !can_recover(&stepper.group, &error) {
            return Err(error);
        }
        stepper.phase = Phase::Starting(error);
    }
    Ok(())
}

/// Fails unless the ranks' models agree. Every rank makes this call.
pub(crate) fn check(stepper: &Stepper, model: &mut dyn AnyModel) -> Result<()> {
    stepper.ensure_started()?;
    let group = &stepper.group;
    group.queue().synchronize()?;
    group.report(model.inventory().and_then(|inventory| {
        stepper.compare_layouts(&inventory)?;
        stepper.strategy.check(stepper, model, inventory)
    }))
}

/// Waits until no rank can need this one any more. Every rank makes this call.
pub(crate) fn finish(stepper: &Stepper) -> Result<()> {
    stepper.ensure_started()?;
    let (peers, queue) = (stepper.group.host(), stepper.group.queue());
    queue.synchronize()?;
    // A rank's own kernel can end while NCCL still sends from its process to another's.
    if peers.min_ranks().is_some() || queue.is_on_device() {
        peers.labelled("end of training").barrier()?;
    }
    Ok(())
}

fn agree_on_start(stepper: &mut Stepper, model: &mut dyn AnyModel, now: &Inventory) -> Result<()> {
    let own = (Setup::of(stepper), stepper.progress.seed);
    let all = gather(stepper.group.host(), "settings", &own)?;
    let (setups, seeds): (Vec<Setup>, Vec<u64>) = all.into_iter().unzip();
    (0..setups.len()).try_for_each(|rank| Setup::ensure_same_config(&setups, 0, rank))?;
    stepper.mixed_hardware = Setup::is_mixed(&setups);
    stepper.progress.seed = seeds[0];

    compare_layouts(&stepper.group, now)?;
    stepper.strategy.distribute(stepper, model, now)?;
    stepper.buffers.mark_synced(model)?;
    if !stepper.config.broadcast_at_start {
        stepper.buffers.find_unsynced(now)?;
    }
    stepper.reseed_between_steps();
    Ok(())
}

/// A rank's settings and hardware, which it tells the others whenever they meet.
#[derive(Serialize, Deserialize)]
struct Setup {
    config: DdpConfig,
    arithmetic: String,
}

impl Setup {
    fn of(stepper: &Stepper) -> Self {
        Self {
            config: stepper.config.clone(),
            arithmetic: arithmetic(&stepper.device),
        }
    }

    fn is_mixed(all: &[Self]) -> bool {
        all.iter().any(|it| it.arithmetic != all[0].arithmetic)
    }

    fn ensure_same_config(all: &[Self], first: usize, second: usize) -> Result<()> {
        let (ours, theirs) = (&all[first].config, &all[second].config);
        match ours == theirs {
            true => Ok(()),
            false => Err(Error::Mismatch(format!(
                "give every rank the same settings: rank {first} has {ours:?}, and rank {second} \
                 has {theirs:?}"
            ))),
        }
    }
}
