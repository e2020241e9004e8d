//! Finds out how one of the user's loaders cuts its data. Its batches are opaque.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::{DatasetError, InMemDataset};
use burn::prelude::*;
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
    /// Burn's loader trait has no downcast. So its own two are known by the sizes of the loader, of
    /// an empty slice and of that one's iterator, none of which depend on the items' type.
    pub(super) fn of<O>(loader: &dyn DataLoader<O>, device: &Device) -> Self {
        let fits = |(workers, _): &(usize, Self)| {
            let builder = DataLoaderBuilder::new(NoBatcher).num_workers(*workers);
            let burns = builder
                .set_device(device.clone())
                .build(InMemDataset::new(Vec::new()));
            // A stream may be unable to slice, so that is asked of as few as can be.
            size_of_val(loader) == size_of_val(&*burns)
                && loader.num_items() > 0
                && marks(loader) == marks(&*burns)
        };
        let known = [(0, Self::OneThread), (1, Self::Workers)];
        known.into_iter().find(fits).map_or(Self::Other, |it| it.1)
    }
}

fn marks<O>(loader: &dyn DataLoader<O>) -> Option<(usize, usize, Option<String>)> {
    let slice = try_slice(loader, 0)?;
    let batches = slice.iter();
    Some((
        size_of_val(&*slice),
        size_of_val(&*batches),
        batches.progress().unit,
    ))
}

struct NoBatcher;

impl Batcher<(), ()> for NoBatcher {
    fn batch(&self, _: Vec<()>, _: &Device) {}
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
    /// What holds for all the ranks' loaders.
    pub(super) fn common(all: &[Self]) -> Self {
        match all.iter().all(|it| *it == all[0]) {
            true => all[0],
            false if all.contains(&Self::Stream) => Self::Stream,
            false => Self::Uneven,
        }
    }

    /// It reads some batches. If the loader's length is not to be `trusted`, it reads all.
    pub(super) fn of<O>(
        loader: &Loader<O>,
        kind: Kind,
        trusted: bool,
    ) -> Result<Self, DatasetError> {
        let len = loader.num_items();
        if len == 0 || try_slice(&**loader, 1).is_none() {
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

/// The first `items`, if the loader can be sliced. A stream may well panic at that.
fn try_slice<O>(loader: &dyn DataLoader<O>, items: usize) -> Option<Loader<O>> {
    let slice = catch_unwind(AssertUnwindSafe(|| loader.slice(0, items)));
    slice.ok().filter(|slice| slice.num_items() == items)
}

/// The items in each of the first `most` batches.
fn sizes<O>(loader: &Loader<O>, most: usize) -> Result<Vec<usize>, DatasetError> {
    let batches = counted(&**loader).take(most);
    batches.map(|batch| Ok(batch?.1)).collect()
}
