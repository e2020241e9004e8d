//! One rank's way through its share of an epoch.

use std::collections::VecDeque;

use burn::data::dataloader::DataLoader;
use burn::data::dataset::DatasetError;
use burn::prelude::*;
use burn::tensor::{DType, Distribution};

use super::source::Loader;
use crate::data::{Load, Loaded, Prefetch, data_error};
use crate::support::mix;
use crate::tensor::read;

/// So many of a run's batches are watched for draws, and then the first of each epoch.
const WATCHED_BATCHES: usize = 32;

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

pub(in crate::learner) struct Loading<'a, O> {
    prefetch: Prefetch<'a, O>,
    /// The workers that have yet to start, and the device whose random stream they would share.
    waiting: Option<(usize, Device)>,
    draws: Draws,
    /// Those since the last [`Batches::keep_from_here`], and how many of them are to come again.
    recent: (VecDeque<Load<O>>, usize),
}

/// What is known of whether loading draws from the device's random stream.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::learner) enum Draws {
    /// So many batches have been watched, and have not.
    NotSoFar(usize),
    Yes,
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
            Self::Loads(loads, workers) => Batches::Loads(Loading {
                prefetch: Prefetch::new(loads),
                waiting: (*workers > 0 && draws != Draws::Yes)
                    .then(|| (*workers, device.clone().inner())),
                draws,
                recent: Default::default(),
            }),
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
        if let Self::Loads(Loading { recent, .. }) = self {
            recent.0.drain(..recent.0.len() - recent.1);
        }
    }

    pub(in crate::learner) fn can_rewind(&self) -> bool {
        matches!(self, Self::Loads(_))
    }

    pub(in crate::learner) fn rewind(&mut self) {
        if let Self::Loads(Loading { recent, .. }) = self {
            recent.1 = recent.0.len();
        }
    }

    /// The first batch since that place, loaded once more.
    pub(super) fn first_again(&self) -> Option<Loaded<O>> {
        match self {
            Self::Loads(loading) => Some(loading.recent.0.front()?()),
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

impl<O: Send + 'static> Loading<'_, O> {
    fn next(&mut self, reseed: impl Fn()) -> Option<Loaded<O>> {
        reseed();
        if let (recent, again @ 1..) = &mut self.recent {
            *again -= 1;
            return Some(recent[recent.len() - 1 - *again]());
        }
        let (Some((workers, device)), Draws::NotSoFar(watched)) = (self.waiting.take(), self.draws)
        else {
            return self.fetch();
        };
        // A device has one random stream, and threads that share it get other numbers in each run.
        // So workers start only once some batches have left the stream alone.
        let untouched = draw(&device);
        reseed();
        let batch = self.fetch()?;
        Some(untouched.and_then(|untouched| {
            self.draws = Draws::NotSoFar(watched + 1);
            if draw(&device)? != untouched {
                self.draws = Draws::Yes;
            } else if watched + 1 < WATCHED_BATCHES {
                self.waiting = Some((workers, device));
            } else {
                self.prefetch.start_workers(workers);
            }
            batch
        }))
    }

    fn fetch(&mut self) -> Option<Loaded<O>> {
        let (loaded, load) = self.prefetch.next()?;
        self.recent.0.push_back(load);
        Some(loaded)
    }
}

fn draw(device: &Device) -> Result<Vec<u8>, DatasetError> {
    let numbers = Tensor::<1>::random([4], Distribution::Default, (device, DType::F32));
    let numbers = read(numbers).map_err(|error| data_error(error.to_string()))?;
    Ok(numbers.as_bytes().to_vec())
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
