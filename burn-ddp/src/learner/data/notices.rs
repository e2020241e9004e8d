//! What the first rank tells the user about the data.

use super::sharding::Sharding;
use crate::support::even_part;

const SAMPLED: &str = "a `SampledLoader`";

/// How one rank's share comes about.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// `None` for our sampler.
    pub(super) sharding: Option<Sharding>,
    /// `None` for a stream.
    pub(super) len: Option<usize>,
    pub(super) batch_size: usize,
}

impl Layout {
    pub(super) fn items_of(self, rank: usize, ranks: usize) -> Option<usize> {
        let (len, size) = (self.len?, self.batch_size.max(1));
        let (rounds, rest) = (len / (size * ranks), len % (size * ranks));
        Some(match self.sharding {
            None => rounds * size + even_part(rest, rank, ranks).len(),
            Some(Sharding::AlreadySharded) => len,
            Some(Sharding::Slices) => even_part(len, rank, ranks).len(),
            Some(_) => rounds * size + rest.saturating_sub(rank * size).min(size),
        })
    }

    /// With what it takes for granted, and what it costs.
    pub(super) fn describe(self, ranks: usize) -> String {
        let own_data = "if each rank has data of its own, say `Sharding::AlreadySharded`";
        let mixing = format!("shuffle a set that is sorted by class once, or use {SAMPLED}");
        match self.sharding {
            None => format!("Items are dealt out by {SAMPLED}"),
            Some(Sharding::AlreadySharded) => "Each rank has data of its own".into(),
            Some(Sharding::Blocks) if ranks == 1 => {
                format!("`Sharding::Blocks` makes each batch of neighbouring items: {mixing}")
            }
            _ if ranks == 1 => "The loader is left as it is".into(),
            Some(Sharding::Blocks) => format!(
                "`Sharding::Blocks` makes each batch of neighbouring items: {mixing}; {own_data}"
            ),
            Some(Sharding::Slices) => {
                format!("`Sharding::Slices` gives each rank one run of the items: {own_data}")
            }
            Some(_) => format!(
                "Under `Sharding::Interleaved` each rank loads every batch, and all must get them \
                 in one order: {SAMPLED} loads only a rank's share; {own_data}"
            ),
        }
    }
}

/// Such as `5000, 5000`, or `5000 each` for many ranks.
pub(super) fn list_items(by_rank: &[Option<usize>]) -> String {
    let Some(items) = by_rank.iter().copied().collect::<Option<Vec<_>>>() else {
        return "a stream of unknown length".into();
    };
    let runs = items.chunk_by(|a, b| a == b).map(|run| match run.len() {
        ..=4 => vec![run[0].to_string(); run.len()].join(", "),
        ranks => format!("{} on each of {ranks}", run[0]),
    });
    format!("items by rank: {}", runs.collect::<Vec<_>>().join(", "))
}

pub(super) const BATCH_NORM_ON_BLOCKS: &str = "the model has batch norm, and each batch is a run \
    of neighbouring items. If the data set is sorted by class, it will not learn: wrap the set in a \
    `ShuffledDataset` with one seed on all ranks, or use a `SampledLoader`. \
    `with_sharding(Sharding::Blocks)` says that the set is mixed";

pub(super) const READS_ALL_FIRST: &str = "the training loader is not one of Burn's, so it was read \
    through once to check its length: `with_sharding(Sharding::Blocks)` trusts that instead";

pub(super) const DRAWS_NUMBERS: &str = "loading a batch draws from the device's random stream, \
    which threads cannot share and still repeat a run. So batches are loaded on the training \
    thread, and the workers are unused: move the augmentation into the `TrainStep` to use them";

pub(super) fn inexact_resume(epoch: usize, sharding: Sharding) -> String {
    format!(
        "epoch {epoch} goes on by skipping items of the loader, under `Sharding::{sharding:?}`. That \
         misses some and repeats others, unless the loader starts as it did before, with the same \
         seed and at most one worker, and in a group of the same size. `Sharding::Blocks` and \
         {SAMPLED} are always exact"
    )
}
