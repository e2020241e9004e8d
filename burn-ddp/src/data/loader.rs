//! A Burn data loader that follows a [`Sampler`].

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderIterator, Progress};
use burn::data::dataset::{Dataset, DatasetError};
use burn::prelude::*;

use super::{Load, Loaded, Prefetch};
use crate::comm::PerGroup;
use crate::support::{lock, warn};
use crate::{Batch, Position, ProcessGroup, Sampler};

type LoadIndices<O> = dyn Fn(Vec<usize>, &Device) -> Result<O, DatasetError> + Send + Sync;

/// Burn's loader trait has no downcast, so the Learner recognizes our loaders by this list.
static BUILT: PerGroup<Mutex<Vec<Weak<dyn Any + Send + Sync>>>> = PerGroup::new();

/// Builds a training loader that reshuffles across ranks, uses every item exactly once in an epoch,
/// and resumes or reshards from any step: for [the Learner](Self::build), or for
/// [a loop](crate::StepLoader). Give it the whole data set.
pub struct SampledLoader<O> {
    load: Arc<LoadIndices<O>>,
    len: usize,
    batch_size: usize,
    seed: u64,
    workers: Option<usize>,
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
            workers: None,
        }
    }

    /// Loads ahead on this many threads, with no change to the order. The default is none for
    /// the Learner, and one [for a loop](crate::StepLoader).
    ///
    /// If loading draws from the device's random stream, they warn and use no threads, since a run
    /// could then not be repeated. To tell, they load their first 32 batches themselves.
    #[must_use]
    pub fn with_workers(mut self, workers: usize) -> Self {
        self.workers = Some(workers);
        self
    }

    /// This rank's batches of epoch number `epoch`, from 0, for a loop of your own. They are those
    /// of [`Sampler::epoch`], and are loaded on the caller's thread as they are asked for.
    pub fn epoch(
        &self,
        group: &ProcessGroup,
        epoch: usize,
    ) -> impl Iterator<Item = Result<Batch<O>, DatasetError>> + use<O> {
        let (load, device) = (self.load.clone(), group.device().autodiff());
        let batches = self.sampler().epoch(group, epoch);
        batches.map(move |batch| batch.try_map(|indices| load(indices, &device)))
    }

    pub(crate) fn sampler(&self) -> Sampler {
        Sampler::shuffled(self.len, self.batch_size, self.seed)
    }

    pub(crate) fn workers(&self) -> Option<usize> {
        self.workers
    }

    /// A way to load each of `batches` that is not empty.
    pub(crate) fn loads<B: Iterator<Item = Batch<Vec<usize>>>>(
        &self,
        batches: B,
        device: &Device,
    ) -> impl Iterator<Item = Load<O>> + use<O, B> {
        let (load, device) = (self.load.clone(), device.clone());
        batches.filter_map(Batch::into_item).map(move |indices| {
            let (load, device) = (load.clone(), device.clone());
            Arc::new(move || Ok((load(indices.clone(), &device)?, indices.len()))) as Load<O>
        })
    }

    /// The loader, for a Learner that is distributed over `group`. Anywhere else, it goes through
    /// the whole data set as one process would, and warns of that if the group has several ranks.
    pub fn build(self, group: &ProcessGroup) -> Arc<dyn DataLoader<O>> {
        let loader = Arc::new(Sampled {
            settings: self,
            device: group.device(),
            warning: (group.world_size() > 1).then(|| Arc::new(Once::new())),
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
    /// Given when one of several ranks goes through all the items.
    warning: Option<Arc<Once>>,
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
        self.settings.sampler()
    }

    pub(crate) fn workers(&self) -> usize {
        self.settings.workers.unwrap_or(0)
    }

    /// The batches of one of `ranks` in the rest of the epoch at `start`.
    pub(crate) fn loads(
        &self,
        rank: usize,
        ranks: usize,
        start: Position,
        device: &Device,
    ) -> impl Iterator<Item = Load<O>> + use<O> {
        let batches = self.sampler().rest_of_epoch(rank, ranks, start);
        (self.settings).loads(batches.filter(|batch| batch.weight() > 0.0), device)
    }

    /// A copy that does not warn, for code that knows what each rank should take.
    pub(crate) fn on(&self, device: &Device) -> Self {
        Self {
            settings: self.settings.clone(),
            device: device.clone(),
            warning: None,
            next_epoch: self.next_epoch.clone(),
        }
    }
}

impl<O: Send + 'static> DataLoader<O> for Sampled<O> {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<O> + 'a> {
        if let Some(warning) = &self.warning {
            warning.call_once(|| {
                warn(
                    "outside the distributed Learner, a `SampledLoader` that is built gives every \
                     rank all the items: `SampledLoader::epoch` gives a rank its share",
                );
            });
        }
        let start = Position::at_epoch(self.next_epoch.fetch_add(1, Ordering::Relaxed));
        let mut prefetch = Prefetch::new(self.loads(0, 1, start, &self.device));
        prefetch.start_workers(self.workers());
        Box::new(Pass {
            batches: Box::new(prefetch.map(|(loaded, _)| loaded)),
            progress: Progress::new(0, self.settings.len, Some("items".into())),
        })
    }

    fn num_items(&self) -> usize {
        self.settings.len
    }

    fn to_device(&self, device: &Device) -> Arc<dyn DataLoader<O>> {
        Arc::new(Self {
            warning: self.warning.clone(),
            ..self.on(device)
        })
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
