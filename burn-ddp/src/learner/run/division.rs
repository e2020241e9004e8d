//! Agrees on how the ranks of a generation share the data.

use burn::train::LearnerModel;
use serde::{Deserialize, Serialize};

use super::Run;
use crate::replica::Inventory;
use crate::{Error, Result, Sampler, Sharding};

#[derive(Clone, Copy)]
pub(super) struct Division {
    pub(super) sharding: Sharding,
    pub(super) train_items: usize,
    pub(super) valid_is_sharded: bool,
}

/// Which loaders have been seen to differ in length. It is kept, because the ranks that are left
/// after a failure may have shards of one length.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Sharded {
    train: bool,
    valid: bool,
}

#[derive(Serialize, Deserialize)]
struct Holding {
    sampler: Option<Sampler>,
    train_items: usize,
    valid_items: usize,
    passes: usize,
    sharded: Sharded,
}

impl<M: LearnerModel> Run<'_, M> {
    pub(super) fn divide_data(&mut self) -> Result<Division> {
        let own = Holding {
            sampler: self.train.sampler(),
            train_items: self.train.len(),
            valid_items: self.valid.len(),
            passes: self.train.passes().max(self.position.epoch),
            sharded: self.sharded,
        };
        let all = self.group.gather("data sets", &own)?;
        for other in &all {
            self.sharded.train |= other.sharded.train || other.train_items != own.train_items;
            self.sharded.valid |= other.sharded.valid || other.valid_items != own.valid_items;
        }
        let sharding = match self.settings.sharding {
            Sharding::Auto
                if self.sharded.train && all.iter().all(|rank| rank.sampler.is_none()) =>
            {
                Sharding::AlreadySharded
            }
            Sharding::Auto if Inventory::of(&self.learner.model())?.has_local_batch_norm => {
                Sharding::Interleaved
            }
            Sharding::Auto => Sharding::Slices,
            chosen => chosen,
        };
        if sharding == Sharding::AlreadySharded {
            return Ok(Division {
                sharding,
                train_items: all.iter().map(|rank| rank.train_items).sum(),
                valid_is_sharded: true,
            });
        }
        ensure_same_training_data(&all)?;
        if sharding == Sharding::Interleaved && own.sampler.is_none() {
            self.train
                .catch_up(all.iter().map(|rank| rank.passes).max().unwrap_or(0));
        }
        Ok(Division {
            sharding,
            train_items: own.train_items,
            valid_is_sharded: self.sharded.valid,
        })
    }
}

fn ensure_same_training_data(all: &[Holding]) -> Result<()> {
    let describe = |rank: &Holding| match rank.sampler {
        Some(sampler) => format!("{sampler:?}"),
        None => format!("{} items", rank.train_items),
    };
    match all
        .iter()
        .position(|rank| describe(rank) != describe(&all[0]))
    {
        None => Ok(()),
        Some(rank) => Err(Error::Mismatch(format!(
            "the ranks' training loaders differ: rank 0 has {}, and rank {rank} has {}; give all \
             the whole data set, or use `Sharding::AlreadySharded`",
            describe(&all[0]),
            describe(&all[rank])
        ))),
    }
}
