//! The warnings about the data.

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

pub(super) fn inexact_resume(epoch: usize) -> String {
    format!(
        "epoch {epoch} goes on by skipping items of the loader, whose order cannot be checked. If \
         it has workers, if its seed or batch size or the number of ranks has changed, or after a \
         recovery, that misses some and repeats others; a `SampledLoader` never does"
    )
}
