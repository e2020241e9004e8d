//! The ways to share out one of Burn's loaders, and how the ranks choose one.

use burn::train::{LearnerModel, TrainStep};
use serde::{Deserialize, Serialize};

use super::fingerprint;
use super::source::Source;
use super::survey::{Kind, Survey};
use crate::comm::{gather, gather_plain};
use crate::nn::has_plain_batch_norm;
use crate::{Error, ProcessGroup, Result};

/// How the ranks share an ordinary Burn loader. A [`SampledLoader`](crate::SampledLoader) shards
/// by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Sharding {
    /// `Blocks`, unless that cannot work or another is known to be better. A line at the start of
    /// training names the choice.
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

/// Chooses for a loader that every rank holds whole. Every rank makes this call.
pub(super) fn choose<M: LearnerModel>(
    group: &ProcessGroup,
    source: &mut Source<<M as TrainStep>::Input>,
    wish: Wish,
    model: &M,
) -> Result<Dealing> {
    let is_auto = wish.sharding == Sharding::Auto;
    if source.sampler().is_some() || !is_auto && wish.sharding != Sharding::Blocks {
        return Ok(if is_auto {
            Sharding::Slices
        } else {
            wish.sharding
        }
        .into());
    }
    // A pass through a loader cannot go back to where a failed step began.
    let may_pass = is_auto && group.host().min_ranks().is_none();
    let is_repeatable = || source.kind() == Kind::OneThread;
    if may_pass && group.world_size() == 1 && (!wish.saves_steps || is_repeatable()) {
        return Ok(Sharding::Interleaved.into());
    }

    let is_repeatable = is_repeatable();
    let own = source.survey(!is_auto).map_err(|error| error.to_string());
    let all = gather(group.host(), "loaders", &(own, is_repeatable))?;
    let is_repeatable = all.iter().all(|rank| rank.1);
    let surveys = all.into_iter().map(|rank| rank.0);
    let surveys: Vec<Survey> = surveys.collect::<Result<_, _>>().map_err(Error::Usage)?;
    let block_size = match surveys[0] {
        Survey::Batches(size) if surveys.iter().all(|it| *it == surveys[0]) => size,
        _ if !is_auto => {
            return Err(Error::Mismatch(format!(
                "`Sharding::Blocks` needs loaders of known length and one batch size, but by rank \
                 they have {surveys:?}: leave the choice to `Sharding::Auto`"
            )));
        }
        _ if surveys.contains(&Survey::Stream) => return Ok(Sharding::Interleaved.into()),
        _ => return Ok(Sharding::Slices.into()),
    };
    // Batch norm needs the classes to mix within a batch, as only the loader's own shuffle makes
    // them. That can be shared if all ranks get the same batches from it.
    if may_pass && is_repeatable && has_plain_batch_norm(model) {
        let own = fingerprint::by_batch_norm(group, model, || source.probe())?;
        let all = gather_plain::<_, u8>(&group.host().labelled("first batches"), own, &[])?.0;
        if all.iter().all(|other| other.matches(&all[0])) {
            return Ok(Sharding::Interleaved.into());
        }
    }
    Ok(Dealing {
        sharding: Sharding::Blocks,
        block_size,
    })
}
