//! A rank's data for one step, and how much it counts.

use super::DataOrder;
use crate::{Position, ProcessGroup, ReduceOp, Result, Sampler};

/// One rank's batch, with the weight of its gradient: usually its number of items.
///
/// A rank that has run out of data should replay any real batch at weight 0. It then runs the
/// same code as the others, and neither its gradients nor its batch-norm statistics count.
#[derive(Clone, Debug)]
pub struct Batch<T> {
    item: Option<T>,
    weight: f64,
    /// Where it comes from, if a sampler made it.
    pub(super) sampler: Option<Origin>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Origin {
    pub(super) sampler: Sampler,
    pub(super) position: Position,
    /// The world size that the batch was made for.
    pub(super) ranks: usize,
}

impl<T> Batch<T> {
    /// `item`, counted by `weight`.
    pub fn new(item: T, weight: f64) -> Self {
        Self {
            item: Some(item),
            weight,
            sampler: None,
        }
    }

    /// For a rank that has nothing even to replay. The step's closure does not run there, so it
    /// must hold no collective, such as [`SyncBatchNorm`](crate::SyncBatchNorm).
    pub fn empty() -> Self {
        Self {
            item: None,
            weight: 0.0,
            sampler: None,
        }
    }

    /// The weight.
    pub fn weight(&self) -> f64 {
        self.weight
    }

    /// Only a sampler for the whole group counts: that of a sub-group may differ from rank to rank.
    fn origin(&self, world_size: usize) -> Option<Origin> {
        self.sampler.filter(|origin| origin.ranks == world_size)
    }

    /// A hash of the sampler that made this batch for a group of `world_size`, if one did.
    pub(crate) fn sampler_hash(&self, world_size: usize) -> Option<u64> {
        self.origin(world_size).map(|it| it.sampler.hash())
    }

    /// Its place in that sampler's order.
    pub(crate) fn place(&self, world_size: usize) -> Option<(DataOrder, Position)> {
        let origin = self.origin(world_size)?;
        Some((origin.sampler.order(), origin.position))
    }

    /// No data and no weight, from the same place of the same sampler.
    pub(crate) fn emptied<U>(&self) -> Batch<U> {
        Batch {
            sampler: self.sampler,
            ..Batch::empty()
        }
    }

    /// One for which a step's closure runs even if this one is [`empty`](Self::empty).
    pub(crate) fn never_empty(self) -> Batch<Option<T>> {
        Batch {
            item: Some(self.item),
            weight: self.weight,
            sampler: self.sampler,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.item.is_none()
    }

    /// The data, unless the batch is [`empty`](Self::empty).
    pub fn into_item(self) -> Option<T> {
        self.item
    }

    /// Converts the data, for instance from indices to tensors, and keeps the weight.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Batch<U> {
        Batch {
            item: self.item.map(convert),
            weight: self.weight,
            sampler: self.sampler,
        }
    }

    #[cfg(feature = "train")]
    pub(crate) fn try_map<U, E>(
        self,
        convert: impl FnOnce(T) -> Result<U, E>,
    ) -> Result<Batch<U>, E> {
        Ok(Batch {
            item: self.item.map(convert).transpose()?,
            weight: self.weight,
            sampler: self.sampler,
        })
    }

    /// Counts the batch by another measure, such as its tokens. A weight of 0 stays 0.
    #[must_use]
    pub fn weighed_by(mut self, measure: impl FnOnce(&T) -> f64) -> Self {
        if let Some(item) = self.item.as_ref().filter(|_| self.weight > 0.0) {
            self.weight = measure(item);
        }
        self
    }
}

impl ProcessGroup {
    /// Goes through this rank's `batches` until every rank has run out, replaying the last one at
    /// weight 0 meanwhile. Every rank makes this call. [`Sampler`](crate::Sampler) does not need
    /// it.
    pub fn keep_pace<T: Clone, I: IntoIterator<Item = Batch<T>>>(
        &self,
        batches: I,
    ) -> impl Iterator<Item = Result<Batch<T>>> + use<T, I> {
        let mut peers = Some(self.host().labelled("who has a batch"));
        let mut batches = batches.into_iter().fuse();
        let mut spare = None;
        std::iter::from_fn(move || {
            let batch = batches.next();
            let mut any = [u8::from(batch.is_some())];
            if let Err(error) = peers.as_ref()?.all_reduce(&mut any, ReduceOp::Max) {
                peers = None;
                return Some(Err(error.into()));
            }
            peers.take_if(|_| any == [0]);
            peers.as_ref()?;
            if let Some(item) = batch.as_ref().and_then(|batch| batch.item.clone()) {
                spare = Some(item);
            }
            Some(Ok(batch.unwrap_or_else(|| Batch {
                item: spare.clone(),
                weight: 0.0,
                sampler: None,
            })))
        })
    }
}
