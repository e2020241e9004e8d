//! Loads the batches of a custom loop's steps.

use std::fmt;

use crate::data::{Draws, Loading};
use crate::support::warn;
use crate::{Batch, Ddp, Error, Position, Result, SampledLoader};

/// Gives a custom loop this rank's batches, step by step, and loads ahead on threads.
///
/// A step's batches follow from the [`Position`] and the group's size alone. So a loop that lists
/// its position among its state resumes and recovers with no item lost or repeated.
pub struct StepLoader<O> {
    source: SampledLoader<O>,
    micro_batches: usize,
    draws: Draws,
    ahead: Option<Ahead<O>>,
}

/// The rest of an epoch, which is of use only if the loop goes on as expected.
struct Ahead<O> {
    /// The rank, the number of ranks, and where the next batch is.
    place: (usize, usize, Position),
    loading: Loading<'static, O>,
}

impl<O: Send + 'static> StepLoader<O> {
    /// For steps of so many `micro_batches`; 0 counts as 1. It has one worker, unless
    /// [`SampledLoader::with_workers`] says otherwise.
    pub fn new(source: SampledLoader<O>, micro_batches: usize) -> Self {
        Self {
            source,
            micro_batches: micro_batches.max(1),
            draws: Draws::NotSoFar(0),
            ahead: None,
        }
    }

    /// This rank's micro-batches for the step of `ddp` that begins at `position`, and the position
    /// after it. An epoch's last step may have fewer. It does not communicate.
    pub fn load(&mut self, ddp: &Ddp, position: Position) -> Result<(Vec<Batch<O>>, Position)> {
        let (mut batches, mut next) = (Vec::new(), position);
        while batches.len() < self.micro_batches && next.epoch == position.epoch {
            let batch;
            (batch, next) = (ddp.stepper.group).report(self.load_one(ddp, next, batches.len()))?;
            batches.push(batch);
        }
        // What the loop draws next must not depend on which thread did the loading.
        ddp.stepper.reseed_between_steps();
        Ok((batches, next))
    }

    fn load_one(&mut self, ddp: &Ddp, at: Position, index: usize) -> Result<(Batch<O>, Position)> {
        let (stepper, group) = (&ddp.stepper, &ddp.stepper.group);
        let (rank, ranks) = (group.rank(), group.world_size());
        let failed = |why: &dyn fmt::Display| {
            let (item, epoch) = (at.item, at.epoch + 1);
            Error::Data(format!(
                "rank {rank} cannot load its batch at item {item} of epoch {epoch}: {why}"
            ))
        };
        let sampler = self.source.sampler();
        if sampler.order().len == 0 {
            return Err(failed(&"the data set is empty"));
        }
        let ahead = self.ahead.take().filter(|it| it.place == (rank, ranks, at));
        let mut loading = ahead.map(|it| it.loading).unwrap_or_else(|| {
            let indices = sampler.rest_of_epoch(rank, ranks, at);
            let loads = self.source.loads(indices, &stepper.device);
            let workers = self.source.workers().unwrap_or(1);
            Loading::new(loads, workers, &stepper.device, self.draws)
        });

        loading.keep_from_here();
        let (indices, next) = sampler.share(rank, ranks, at);
        // Number 0 would be the stream that the loop itself draws from between steps.
        let reseed = || stepper.reseed_for_loading(index + 1);
        let batch = indices.try_map(|_| match loading.next(reseed) {
            Some(loaded) => loaded.map(|it| it.0).map_err(|error| failed(&error)),
            None => Err(failed(&"the epoch has ended")),
        })?;

        if loading.draws == Draws::Yes && self.draws != Draws::Yes {
            warn(&format!("rank {rank}: {}", Draws::WARNING));
        }
        self.draws = loading.draws;
        let place = (rank, ranks, next);
        self.ahead = (next.epoch == at.epoch).then_some(Ahead { place, loading });
        Ok((batch, next))
    }
}

impl<O> fmt::Debug for StepLoader<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StepLoader")
            .field("source", &self.source)
            .field("micro_batches", &self.micro_batches)
            .finish_non_exhaustive()
    }
}
