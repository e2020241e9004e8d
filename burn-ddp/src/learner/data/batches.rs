//! One rank's way through its share of an epoch.

use burn::data::dataloader::DataLoader;
use burn::prelude::*;

use super::source::Loader;
use crate::data::{Draws, Load, Loaded, Loading};
use crate::support::mix;

/// What one rank has left to do in an epoch.
pub(in crate::learner) enum Share<O> {
    /// Batches that can be loaded one by one, on so many threads.
    Loads(Box<dyn Iterator<Item = Load<O>>>, usize),
    Pass(Pass<O>),
}

/// Some of the batches of one pass through a loader.
pub(in crate::learner) struct Pass<O> {
    pub(super) loader: Loader<O>,
    pub(super) skipped_items: usize,
    /// The rank takes batch number `.0` of every `.1`.
    pub(super) interleave: (usize, usize),
}

#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
pub(in crate::learner) enum Batches<'a, O> {
    Loads(Loading<'a, O>),
    Pass(Passing<'a, O>),
}

pub(in crate::learner) struct Passing<'a, O> {
    pass: &'a Pass<O>,
    batches: Box<dyn Iterator<Item = Loaded<O>> + 'a>,
    items_read: usize,
    /// A hash of the sizes of the batches that were read.
    cuts: u64,
    dealt: usize,
    /// The last batch that was another rank's.
    passed_over: Option<O>,
}

/// Each batch with its number of items, which the loader's progress tells.
pub(super) fn counted<O>(loader: &dyn DataLoader<O>) -> impl Iterator<Item = Loaded<O>> {
    let (mut batches, mut seen) = (loader.iter(), 0);
    let next = std::iter::from_fn(move || {
        Some(batches.next()?.map(|batch| {
            let before = std::mem::replace(&mut seen, batches.progress().items_processed);
            // A loader that reports no progress still has its batches counted.
            (batch, seen.saturating_sub(before).max(1))
        }))
    });
    next.fuse()
}

impl<O: Send + 'static> Pass<O> {
    pub(super) fn whole(loader: Loader<O>) -> Self {
        Self {
            loader,
            skipped_items: 0,
            interleave: (0, 1),
        }
    }

    pub(in crate::learner) fn batches(&self) -> Batches<'_, O> {
        Batches::Pass(Passing {
            pass: self,
            batches: Box::new(counted(&*self.loader)),
            items_read: 0,
            cuts: 0,
            dealt: 0,
            passed_over: None,
        })
    }
}

impl<O: Send + 'static> Share<O> {
    pub(in crate::learner) fn batches(&mut self, device: &Device, draws: Draws) -> Batches<'_, O> {
        match self {
            Self::Pass(pass) => pass.batches(),
            Self::Loads(loads, workers) => {
                Batches::Loads(Loading::new(loads, *workers, device, draws))
            }
        }
    }
}

impl<O: Send + 'static> Batches<'_, O> {
    /// `reseed` sets the device's random stream, from which a batcher may draw.
    pub(in crate::learner) fn next(&mut self, reseed: impl Fn()) -> Option<Loaded<O>> {
        match self {
            Self::Loads(loading) => loading.next(reseed),
            Self::Pass(passing) => passing.next(reseed),
        }
    }

    /// Marks the place that [`rewind`](Self::rewind) goes back to.
    pub(in crate::learner) fn keep_from_here(&mut self) {
        if let Self::Loads(loading) = self {
            loading.keep_from_here();
        }
    }

    pub(in crate::learner) fn can_rewind(&self) -> bool {
        matches!(self, Self::Loads(_))
    }

    pub(in crate::learner) fn rewind(&mut self) {
        if let Self::Loads(loading) = self {
            loading.rewind();
        }
    }

    /// The first batch since that place, loaded once more.
    pub(super) fn first_again(&self) -> Option<Loaded<O>> {
        match self {
            Self::Loads(loading) => loading.first_again(),
            Self::Pass(_) => None,
        }
    }

    pub(in crate::learner) fn draws(&self) -> Option<Draws> {
        match self {
            Self::Loads(loading) => Some(loading.draws),
            Self::Pass(_) => None,
        }
    }

    /// How far a pass that all ranks make alike has come, counting the others' batches too, and a
    /// hash of how it was cut.
    pub(in crate::learner) fn common_items(&self) -> Option<(usize, u64)> {
        match self {
            Self::Pass(it) if it.pass.interleave.1 > 1 => Some((it.items_read, it.cuts)),
            _ => None,
        }
    }

    /// A batch to replay, if one is at hand.
    pub(in crate::learner) fn spare(&mut self) -> Option<O> {
        match self {
            Self::Pass(passing) => passing.passed_over.take(),
            Self::Loads(_) => None,
        }
    }
}

impl<O> Passing<'_, O> {
    fn next(&mut self, reseed: impl Fn()) -> Option<Loaded<O>> {
        let (seat, seats) = self.pass.interleave;
        loop {
            reseed();
            let (batch, items) = match self.batches.next()? {
                Ok(loaded) => loaded,
                Err(error) => return Some(Err(error)),
            };
            self.items_read += items;
            self.cuts = mix(&[self.cuts, items as u64]);
            if self.items_read - items >= self.pass.skipped_items {
                self.dealt += 1;
                if (self.dealt - 1) % seats == seat {
                    return Some(Ok((batch, items)));
                }
            }
            self.passed_over = Some(batch);
        }
    }
}
