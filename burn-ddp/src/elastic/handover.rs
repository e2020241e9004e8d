//! The state that a rank which is behind gets from the most advanced one.

use std::collections::BTreeMap;

use burn::prelude::*;

use crate::Result;
use crate::checkpoint::Transfer;
use crate::checkpoint::parts::{CustomLoop, Parts, Saveable};
use crate::step::Stepper;
use crate::strategy::sharded::{ShardedParam, Shards};

/// By name, the settings in which a joiner must equal the job.
pub(crate) type Terms = BTreeMap<String, String>;

pub(crate) trait Handover: Saveable {
    /// Rises with whatever progress is made between two steps.
    fn stage(&self) -> u64 {
        0
    }
    /// Differs between two states that have equal steps and stages, and yet are not the same.
    fn fingerprint(&self) -> Result<String> {
        Ok(String::new())
    }
    /// Those that the leader leaves out are not compared.
    fn terms(&self) -> Terms {
        Terms::new()
    }
}

impl<M: Module> Handover for CustomLoop<'_, '_, M> {
    /// A call between the step and the optimizer's may have failed on some ranks only.
    fn fingerprint(&self) -> Result<String> {
        crate::digest(self.model)
    }

    fn terms(&self) -> Terms {
        self.shards.as_deref().map(terms_of).unwrap_or_default()
    }
}

/// What the model's record does not show of `shards`.
pub(crate) fn terms_of(shards: &Shards) -> Terms {
    let describe = |it: &ShardedParam| {
        let value = format!("{:?} of {}", it.shape.as_slice(), it.dtype.name());
        (format!("`{}`", it.path()), value)
    };
    let count = (
        "number of sharded parameters".into(),
        shards.params.len().to_string(),
    );
    shards.params.iter().map(describe).chain([count]).collect()
}

/// Gives the ranks that are `behind` the state of `leader`. The others get nothing.
pub(super) fn hand_over(
    stepper: &mut Stepper,
    state: &mut dyn Handover,
    leader: usize,
    behind: Vec<usize>,
) -> Result<()> {
    let rank = stepper.group.rank();
    let (sends, receives) = (rank == leader && !behind.is_empty(), behind.contains(&rank));
    let transfer = Transfer::new(stepper.group.host(), leader, behind);
    if sends {
        transfer.send_all(|sink| Parts::stream(stepper, state, sink))?;
    } else if receives {
        transfer.receive_all()?.load_into(stepper, state)?;
    }
    Ok(())
}
