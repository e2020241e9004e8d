//! Brings ranks to one state: at the start, and again when one has left or joined.

mod handover;
mod recovery;

use serde::{Deserialize, Serialize};

pub(crate) use handover::{CustomLoop, Handover};
pub(crate) use recovery::recover;

use crate::comm::gather;
use crate::params::{AnyModel, Inventory, compare_layouts};
use crate::step::{Hardware, Stepper};
use crate::tensor::arithmetic;
use crate::{DdpConfig, Error, ProcessGroup, Result};

/// Whether a rank has been brought to the group's state. A joiner's group says that it has not.
pub(crate) enum Membership {
    /// The loss of a rank cut the start short, with this error.
    Starting(Error),
    Training,
}

impl Membership {
    /// Starts all ranks from one model, whose inventory this is. A joiner waits for [`recover`].
    pub(crate) fn start(
        stepper: &mut Stepper,
        model: &mut dyn AnyModel,
        inventory: &Inventory,
    ) -> Result<Self> {
        if stepper.group.is_joining() {
            return Ok(Self::Training);
        }
        match agree_on_start(stepper, model, inventory) {
            Err(error) if recovery::can_recover(&stepper.group, &error) => {
                Ok(Self::Starting(error))
            }
            agreed => agreed.map(|()| Self::Training),
        }
    }

    /// Fails while this rank has yet to get the state of `group`.
    pub(crate) fn ensure_training(&self, group: &ProcessGroup) -> Result<()> {
        match self {
            _ if group.is_joining() => Err(Error::Joining),
            Self::Starting(error) => Err(error.clone()),
            Self::Training => Ok(()),
        }
    }
}

fn agree_on_start(
    stepper: &mut Stepper,
    model: &mut dyn AnyModel,
    inventory: &Inventory,
) -> Result<()> {
    let own = (Setup::of(stepper), stepper.progress.seed);
    let all = gather(stepper.group.host(), "settings", &own)?;
    let (setups, seeds): (Vec<Setup>, Vec<u64>) = all.into_iter().unzip();
    (0..setups.len()).try_for_each(|rank| Setup::ensure_same_config(&setups, 0, rank))?;
    stepper.hardware = Setup::hardware(&setups);
    stepper.progress.seed = seeds[0];

    compare_layouts(&stepper.group, inventory)?;
    stepper.strategy.distribute(model, inventory)?;
    stepper.buffers.mark_synced(model)?;
    if !stepper.config.broadcast_at_start {
        stepper.buffers.find_unsynced(inventory)?;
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

    fn hardware(all: &[Self]) -> Hardware {
        match all.iter().all(|it| it.arithmetic == all[0].arithmetic) {
            true => Hardware::Same,
            false => Hardware::Mixed,
        }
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
