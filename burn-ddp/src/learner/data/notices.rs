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

    /// With what it costs, and what it takes for granted unless a trial `has_checked` that.
    pub(super) fn describe(self, ranks: usize, has_checked: bool) -> String {
        let mut text = match self.sharding {
            None => return format!("Items are dealt out by {SAMPLED}"),
            Some(Sharding::AlreadySharded) => return "Each rank has data of its own".into(),
            Some(Sharding::Blocks) => {
                "`Sharding::Blocks` shuffles whole batches of neighbouring items, in place of the \
                 loader's own shuffle"
            }
            _ if ranks == 1 => "The loader is left as it is",
            Some(Sharding::Slices) => "`Sharding::Slices` gives each rank one run of the items",
            Some(_) if has_checked => {
                "`Sharding::Interleaved` has each rank load every batch, which a `SampledLoader` avoids"
            }
            Some(_) => "`Sharding::Interleaved` has each rank load every batch, and needs one order on all",
        }
        .to_owned();
        if ranks > 1 && !has_checked {
            text += "; if each rank has data of its own, say `Sharding::AlreadySharded`";
        }
        text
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

pub(super) const SORTED_BLOCKS: &str = "the training set seems to be sorted by class, and THE MODEL \
    MAY LEARN MUCH WORSE than in plain Burn: to go on exactly in mid-epoch, each batch has to be a run \
    of neighbouring items. A `SampledLoader` cures this, and so does a `ShuffledDataset` with one \
    seed on all ranks. `Sharding::Slices` mixes well, but misses some items after a resume";

pub(super) const SORTED_SLICES: &str = "the training set seems to be sorted by class, and the ranks' \
    loaders do not deliver in one order. So each rank has one run of it, and BATCH NORM SEES ONLY \
    THAT RUN'S CLASSES, from which it may learn much worse than in plain Burn. A `SampledLoader` \
    cures this, and so does a `ShuffledDataset` with one seed on all ranks";

pub(super) const SETS_DIFFER: &str = "the ranks' training sets have one length, but other items at \
    the same indices, so SOME ITEMS ARE NEVER TRAINED ON. If each rank has data of its own, say \
    `Sharding::AlreadySharded`. Otherwise give all the same order, as by sorting the files' names";

pub(super) const READS_ALL_FIRST: &str = "the training loader is not one of Burn's, so it was read \
    through once to check its length: `with_sharding(Sharding::Blocks)` trusts that instead";

pub(super) const DRAWS_NUMBERS: &str = "loading a batch draws from the device's random stream, \
    which threads cannot share and still repeat a run. So batches are loaded on the training \
    thread, and the workers are unused: move the augmentation into the `TrainStep` to use them";

pub(super) fn inexact_resume(epoch: usize) -> String {
    format!(
        "epoch {epoch} goes on by skipping items of the loader, whose order cannot be checked. If \
         it has workers, if its seed or batch size or the number of ranks has changed, or after a \
         recovery, that misses some and repeats others; {SAMPLED} never does"
    )
}
