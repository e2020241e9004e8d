//! Finds out how one of the user's loaders cuts its data. Its batches are opaque.

use burn::data::dataloader::{BatchDataLoader, DataLoader, MultiThreadDataLoader};
use burn::data::dataset::DatasetError;
use serde::{Deserialize, Serialize};

use super::batches::counted;
use super::source::Loader;

/// So many items are read first from a loader with workers, or more if that is one batch.
const FIRST_ITEMS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Burn's loader with no workers.
    OneThread,
    /// Burn's loader with workers, whose batches come in any order.
    Workers,
    Other,
}

impl Kind {
    /// Burn's loader trait has no downcast, so its own two are known by their sizes, which do not
    /// depend on the items' type. Whatever is concluded from this is checked as batches come.
    pub(super) fn of<O>(loader: &dyn DataLoader<O>) -> Self {
        match size_of_val(loader) {
            size if size == size_of::<BatchDataLoader<(), O>>() => Self::OneThread,
            size if size == size_of::<MultiThreadDataLoader<(), O>>() => Self::Workers,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Survey {
    /// It can be sliced, and all batches but one have this many items.
    Batches(usize),
    /// It can be sliced, and its batches differ in size.
    Uneven,
    /// Its length is unknown or wrong, or it cannot be sliced.
    Stream,
}

impl Survey {
    /// It reads some batches. If the loader's length is not to be `trusted`, it reads all.
    pub(super) fn of<O>(loader: &Loader<O>, trusted: bool) -> Result<Self, DatasetError> {
        let (len, kind) = (loader.num_items(), Kind::of(&**loader));
        if len == 0 || loader.slice(0, 1).num_items() != 1 {
            return Ok(Self::Stream);
        }
        let mut sizes = match kind {
            Kind::OneThread => sizes(loader, 3)?,
            Kind::Other if !trusted => sizes(loader, len + 1)?,
            // To the end of a slice, since workers would read on by amounts that differ by rank.
            _ => {
                let mut end = FIRST_ITEMS.min(len);
                loop {
                    match sizes(&loader.slice(0, end), usize::MAX)? {
                        one if one.len() == 1 && end < len => end = len.min(4 * end),
                        sizes => break sizes,
                    }
                }
            }
        };
        if kind == Kind::Other && !trusted && sizes.iter().sum::<usize>() != len {
            return Ok(Self::Stream);
        }
        sizes.sort();
        Ok(match sizes[..] {
            [] => Self::Stream,
            [_, second, .., last] if second != last => Self::Uneven,
            [.., last] => Self::Batches(last),
        })
    }
}

/// The items in each of the first `most` batches.
fn sizes<O>(loader: &Loader<O>, most: usize) -> Result<Vec<usize>, DatasetError> {
    let batches = counted(&**loader).take(most);
    batches.map(|batch| Ok(batch?.1)).collect()
}
