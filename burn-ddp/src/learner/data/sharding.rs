//! The ways to share out one of Burn's loaders, and how the ranks choose one.

use burn::train::{LearnerModel, TrainStep};
use serde::{Deserialize, Serialize};

use super::notices;
use super::source::Source;
use super::survey::{Kind, Survey};
use super::trial::{self, Trial};
use crate::nn::has_plain_batch_norm;
use crate::strategy::sharded::Shards;
use crate::support::warn;
use crate::{Error, ProcessGroup, Result};

/// How the ranks share an ordinary Burn loader. A [`SampledLoader`](crate::SampledLoader) shards
/// by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Sharding {
    /// `Blocks`, unless that cannot work, or a trial of some batches finds the data sorted by
    /// class. A line at the start of training names the choice.
    #[default]
    Auto,
    /// Each rank takes one fixed run of the items, shuffled only within itself.
    Slices,
    /// Each rank loads every batch and trains on every n-th, so that even on sorted data all see
    /// the same mix, as batch norm needs. Items are used exactly once only if the ranks' loaders
    /// deliver in the same order: with one seed, and at most one worker.
    Interleaved,
    /// Each rank's loaders hold its own data, and are left alone.
    AlreadySharded,
    /// Each batch is a run of neighbouring items, and the ranks take these in an order that is
    /// shuffled for each epoch. Every item is used exactly once, whatever the loader's workers and
    /// seed, and also across a resume or the loss of a rank.
    Blocks,
}

/// How an epoch is dealt out. Checkpoints store it, so its fields are a format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::learner) struct Dealing {
    /// Never `Auto`.
    pub(super) sharding: Sharding,
    /// Under `Blocks`, the items in one.
    pub(super) block_size: usize,
}

impl From<Sharding> for Dealing {
    fn from(sharding: Sharding) -> Self {
        let block_size = 0;
        Self {
            sharding,
            block_size,
        }
    }
}

/// What the user has asked for.
#[derive(Clone, Copy)]
pub(in crate::learner) struct Wish {
    pub(in crate::learner) sharding: Sharding,
    /// Whether checkpoints are taken in mid-epoch.
    pub(in crate::learner) saves_steps: bool,
}

/// Chooses how to share out a loader that every rank holds whole.
pub(super) struct Chooser {
    pub(super) wish: Wish,
    /// It is made once in a job, and a joiner takes it over.
    pub(super) trial: Option<Trial>,
}

impl Chooser {
    /// Every rank makes this call.
    pub(super) fn choose<M: LearnerModel>(
        &mut self,
        group: &ProcessGroup,
        source: &mut Source<<M as TrainStep>::Input>,
        (model, shards): (&M, &mut Shards),
    ) -> Result<Dealing> {
        let Wish {
            sharding,
            saves_steps,
        } = self.wish;
        let (is_auto, recovers) = (
            sharding == Sharding::Auto,
            group.host().min_ranks().is_some(),
        );
        if source.sampler().is_some() || !is_auto && sharding != Sharding::Blocks {
            return Ok(if is_auto { Sharding::Slices } else { sharding }.into());
        }
        let is_alone = is_auto && group.world_size() == 1 && !recovers;
        if is_alone && (!saves_steps || source.kind() == Kind::OneThread) {
            return Ok(Sharding::Interleaved.into());
        }

        let surveys = source.survey_all(!is_auto)?;
        let block_size = match Survey::common(&surveys) {
            Survey::Batches(size) => size,
            _ if !is_auto => {
                return Err(Error::Mismatch(format!(
                    "`Sharding::Blocks` needs loaders of known length and one batch size, but by \
                     rank they have {surveys:?}: leave the choice to `Sharding::Auto`"
                )));
            }
            Survey::Stream => return Ok(Sharding::Interleaved.into()),
            Survey::Uneven => return Ok(Sharding::Slices.into()),
        };
        let blocks = Dealing {
            sharding: Sharding::Blocks,
            block_size,
        };
        let has_batch_norm = has_plain_batch_norm(model);
        // In a short epoch, a few steps cover all of the data however it is sorted.
        let few = if has_batch_norm {
            1
        } else {
            trial::BATCHES * group.world_size()
        };
        if !is_auto || block_size == 1 || source.len() / block_size <= few {
            return Ok(blocks);
        }

        let earlier = self.trial;
        let trial = earlier.map_or_else(
            || Trial::run(group, source, block_size, (model, shards)),
            Ok,
        )?;
        let has_one_order = self.trial.insert(trial).has_one_order;
        let (dealing, notice) = match (has_batch_norm, recovers || saves_steps && !has_one_order) {
            _ if !trial.is_sorted => (blocks, None),
            // Nothing else is exact in mid-epoch, but batch norm cannot learn from one class.
            (false, true) => (blocks, Some(notices::SORTED_BLOCKS)),
            _ if has_one_order => (Sharding::Interleaved.into(), None),
            (true, _) if group.world_size() > 1 => {
                (Sharding::Slices.into(), Some(notices::SORTED_SLICES))
            }
            _ => (Sharding::Slices.into(), None),
        };
        let notices = [notice, trial.sets_differ.then_some(notices::SETS_DIFFER)];
        if earlier.is_none() && group.rank() == 0 {
            notices.into_iter().flatten().for_each(warn);
        }
        Ok(dealing)
    }
}
