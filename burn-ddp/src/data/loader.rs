//! A Burn data loader that follows a [`Sampler`].

use std::any::Any;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::{fmt, io, thread};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderIterator, Progress};
use burn::data::dataset::{Dataset, DatasetError};
use burn::prelude::*;

use crate::comm::PerGroup;
use crate::support::lock;
use crate::{Batch, Position, ProcessGroup, Sampler};

type Load<O> = dyn Fn(Vec<usize>, &Device) -> Result<O, DatasetError> + Send + Sync;
/// A batch, and its number of items.
type Loaded<O> = Result<(O, usize), DatasetError>;

/// Burn's loader trait has no downcast, so the Learner recognizes our loaders by this list.
static BUILT: PerGroup<Mutex<Vec<Weak<dyn Any + Send + Sync>>>> = PerGroup::new();

/// Builds a training loader for the Learner that reshuffles across ranks, uses every item exactly
/// once in an epoch, and resumes or reshards from any step. Give it the whole data set.
pub struct SampledLoader<O> {
    load: Arc<Load<O>>,
    len: usize,
    batch_size: usize,
    seed: u64,
    workers: usize,
}

impl<O: Send + 'static> SampledLoader<O> {
    /// `batch_size` is per rank. Every rank must use the same data, batch size and `seed`.
    pub fn new<I>(
        dataset: impl Dataset<I> + 'static,
        batcher: impl Batcher<I, O> + 'static,
        batch_size: usize,
        seed: u64,
    ) -> Self {
        Self {
            len: dataset.len(),
            load: Arc::new(move |indices, device| {
                Ok(batcher.batch(dataset.get_many(indices)?, device))
            }),
            batch_size,
            seed,
            workers: 0,
        }
    }

    /// Loads ahead on this many threads, with no change to the order. The default is none.
    #[must_use]
    pub fn with_workers(mut self, workers: usize) -> Self {
        self.workers = workers;
        self
    }

    /// The loader, for a Learner that is distributed over `group`. Anywhere else, it goes through
    /// the whole data set as one process would.
    pub fn build(self, group: &ProcessGroup) -> Arc<dyn DataLoader<O>> {
        let loader = Arc::new(Sampled {
            settings: self,
            device: group.device(),
            share: None,
            next_epoch: Arc::default(),
        });
        let built = BUILT.get_or(group, Mutex::default);
        let mut known = lock(&built);
        known.retain(|other| other.strong_count() > 0);
        known.push(Arc::downgrade(
            &(loader.clone() as Arc<dyn Any + Send + Sync>),
        ));
        loader
    }
}

impl<O> Clone for SampledLoader<O> {
    fn clone(&self) -> Self {
        Self {
            load: self.load.clone(),
            ..*self
        }
    }
}

impl<O> fmt::Debug for SampledLoader<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SampledLoader")
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

/// The loader that a [`SampledLoader`] builds.
pub(crate) struct Sampled<O> {
    settings: SampledLoader<O>,
    device: Device,
    /// The rank, the number of ranks and where to start. `None` for all items, epoch after epoch.
    share: Option<(usize, usize, Position)>,
    next_epoch: Arc<AtomicUsize>,
}

impl<O: Send + 'static> Sampled<O> {
    /// `loader` itself, if it is one of ours.
    pub(crate) fn recognize(
        group: &ProcessGroup,
        loader: &Arc<dyn DataLoader<O>>,
    ) -> Option<Arc<Self>> {
        let built = BUILT.get_or(group, Mutex::default);
        let known = lock(&built);
        let same = known
            .iter()
            .find(|other| std::ptr::addr_eq(other.as_ptr(), Arc::as_ptr(loader)))?;
        same.upgrade()?.downcast().ok()
    }

    pub(crate) fn sampler(&self) -> Sampler {
        Sampler::shuffled(
            self.settings.len,
            self.settings.batch_size,
            self.settings.seed,
        )
    }

    /// This rank's share of the epoch, from `position` on.
    pub(crate) fn share(
        &self,
        group: &ProcessGroup,
        position: Position,
        device: &Device,
    ) -> Arc<dyn DataLoader<O>> {
        Arc::new(Self {
            share: Some((group.rank(), group.world_size(), position)),
            ..self.on(device)
        })
    }

    fn on(&self, device: &Device) -> Self {
        Self {
            settings: self.settings.clone(),
            device: device.clone(),
            share: self.share,
            next_epoch: self.next_epoch.clone(),
        }
    }

    /// Loads each of `batches` when it is asked for.
    fn load<I>(&self, batches: I) -> impl Iterator<Item = Loaded<O>> + use<O, I>
    where
        I: Iterator<Item = Vec<usize>>,
    {
        let (load, device) = (self.settings.load.clone(), self.device.clone());
        batches.map(move |indices| {
            let items = indices.len();
            Ok((load(indices, &device)?, items))
        })
    }

    /// Workers take the batches in turn, and are read in the same turn.
    fn load_ahead<I>(&self, batches: I) -> impl Iterator<Item = Loaded<O>> + use<O, I>
    where
        I: Iterator<Item = Vec<usize>> + Clone + Send + 'static,
    {
        let workers = self.settings.workers;
        let start = |worker| {
            let (sender, receiver) = mpsc::sync_channel(2);
            let mut own = self.load(batches.clone().skip(worker).step_by(workers));
            // A worker that cannot start drops its sender, which is reported below.
            drop(
                thread::Builder::new()
                    .spawn(move || own.try_for_each(|batch| sender.send(batch).ok())),
            );
            receiver
        };
        let receivers: Vec<_> = (0..workers).map(start).collect();
        let lost = |_| {
            DatasetError::new(io::Error::other(
                "a loader thread panicked or could not start",
            ))
        };
        batches
            .enumerate()
            .map(move |(index, _)| receivers[index % workers].recv().map_err(lost)?)
    }
}

impl<O: Send + 'static> DataLoader<O> for Sampled<O> {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<O> + 'a> {
        let whole = || {
            (
                0,
                1,
                Position::at_epoch(self.next_epoch.fetch_add(1, Ordering::Relaxed)),
            )
        };
        let (rank, ranks, start) = self.share.unwrap_or_else(whole);
        let batches = self.sampler().rest_of_epoch(rank, ranks, start);
        let batches = batches
            .filter(|batch| batch.weight() > 0.0)
            .filter_map(Batch::into_item);
        Box::new(Pass {
            batches: match self.settings.workers {
                0 => Box::new(self.load(batches)),
                _ => Box::new(self.load_ahead(batches)),
            },
            progress: Progress::new(0, self.settings.len, Some("items".into())),
        })
    }

    fn num_items(&self) -> usize {
        self.settings.len
    }

    fn to_device(&self, device: &Device) -> Arc<dyn DataLoader<O>> {
        Arc::new(self.on(device))
    }

    fn slice(&self, start: usize, end: usize) -> Arc<dyn DataLoader<O>> {
        let mut slice = self.on(&self.device);
        let load = self.settings.load.clone();
        slice.settings.load = Arc::new(move |indices, device| {
            load(indices.iter().map(|index| start + index).collect(), device)
        });
        slice.settings.len = end.min(self.settings.len).saturating_sub(start);
        slice.next_epoch = Arc::default();
        Arc::new(slice)
    }
}

struct Pass<O> {
    batches: Box<dyn Iterator<Item = Loaded<O>>>,
    progress: Progress,
}

impl<O> Iterator for Pass<O> {
    type Item = Result<O, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.batches.next()?.map(|(batch, items)| {
            self.progress.items_processed += items;
            batch
        }))
    }
}

impl<O> DataLoaderIterator<O> for Pass<O> {
    fn progress(&self) -> Progress {
        self.progress.clone()
    }
}
