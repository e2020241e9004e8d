//! Shares a sharded model out again, among the ranks that are left or have joined.
//!
//! A rank gives a parameter up only when all its new owners have it, so a further failure in the
//! middle loses no more than it would have before.

use std::sync::Arc;

use crate::checkpoint::Transfer;
use crate::checkpoint::parts::{Parts, load_owned, save_owned};
use crate::comm::gather;
use crate::strategy::sharded::Shards;
use crate::tensor::{CHUNK_BYTES, group_by_size};
use crate::{Error, Result};

/// Gives each rank its share as it is after `steps`, which `leader` has taken. Every rank makes
/// this call.
pub(super) fn share_out(shards: &mut Shards, steps: u64, leader: usize) -> Result<()> {
    shards.catch_up(steps);
    let (peers, params) = (shards.group.host().clone(), shards.params.clone());
    let own = shards.owned.iter().zip(&*params);
    let own = Vec::from_iter(own.map(|(owned, param)| (owned.is_some(), param.trainable)));
    let all = gather(&peers, "shards held", &own)?;
    shards.set_trainable(all[leader].iter().map(|(_, is_trainable)| *is_trainable));
    let holders = |index: usize| Vec::from_iter((0..all.len()).filter(|&rank| all[rank][index].0));
    let mut lost = (0..params.len()).filter(|&index| holders(index).is_empty());
    if let Some(first) = lost.next() {
        return Err(Error::State(format!(
            "every copy of `{}` was lost after step {steps} (lost parameters: {}): start \
             the job again, to resume from its last checkpoint",
            params[first].path(),
            lost.count() + 1
        )));
    }

    let (ownership, hosts) = (Arc::new(shards.plan()), peers.hosts());
    let numbers = Vec::from_iter(0..params.len());
    let bytes = |index: usize| ((), params[index].len() * params[index].dtype.size());
    for batch in group_by_size(&numbers, CHUNK_BYTES, bytes) {
        for &index in &batch {
            let holders = holders(index);
            for &to in ownership
                .owners(index)
                .iter()
                .filter(|it| !holders.contains(it))
            {
                let near = holders.iter().find(|&&rank| hosts[rank] == hosts[to]);
                let (from, mut parts) = (*near.unwrap_or(&holders[0]), Parts::default());
                if from == peers.rank() {
                    save_owned(shards, index, &mut parts)?;
                }
                let mut parts = Transfer::between(&peers, from, to, parts)?;
                if to == peers.rank() {
                    load_owned(shards, index, &mut parts)?;
                }
            }
        }
        peers.labelled("shards moved").barrier()?;
        for index in batch {
            shards.owned[index].take_if(|_| !ownership.owners(index).contains(&peers.rank()));
        }
    }
    shards.ownership = ownership;
    Ok(())
}
