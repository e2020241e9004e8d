//! Loads a run of batches, ahead on workers unless that would change the random numbers.

use std::collections::VecDeque;

use burn::data::dataset::DatasetError;
use burn::prelude::*;
use burn::tensor::{DType, Distribution};

use super::{Load, Loaded, Prefetch, data_error};
use crate::tensor::read;

/// So many of a run's batches are watched for draws, and then the first of each epoch.
const WATCHED_BATCHES: usize = 32;

pub(crate) struct Loading<'a, O> {
    prefetch: Prefetch<'a, O>,
    /// The workers that have yet to start, and the device whose random stream they would share.
    waiting: Option<(usize, Device)>,
    pub(crate) draws: Draws,
    /// Those since the last [`keep_from_here`](Self::keep_from_here).
    recent: VecDeque<Load<O>>,
    /// How many of them are to come again.
    again: usize,
}

/// What is known of whether loading draws from the device's random stream.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Draws {
    /// So many batches have been watched, and have not.
    NotSoFar(usize),
    Yes,
}

impl Draws {
    pub(crate) const WARNING: &str = "loading a batch draws from the device's random stream, which \
        threads cannot share and still repeat a run. So batches are loaded on the training thread, \
        and the workers are unused: move the augmentation into the `TrainStep` or the step's \
        closure to use them";
}

impl<'a, O: Send + 'static> Loading<'a, O> {
    pub(crate) fn new(
        loads: impl Iterator<Item = Load<O>> + 'a,
        workers: usize,
        device: &Device,
        draws: Draws,
    ) -> Self {
        let may_start = workers > 0 && draws != Draws::Yes;
        Self {
            prefetch: Prefetch::new(loads),
            waiting: may_start.then(|| (workers, device.clone().inner())),
            draws,
            recent: VecDeque::new(),
            again: 0,
        }
    }

    /// `reseed` sets the device's random stream, from which a batcher may draw.
    pub(crate) fn next(&mut self, reseed: impl Fn()) -> Option<Loaded<O>> {
        reseed();
        if self.again > 0 {
            self.again -= 1;
            return Some(self.recent[self.recent.len() - 1 - self.again]());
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

    /// Marks the place that [`rewind`](Self::rewind) goes back to.
    pub(crate) fn keep_from_here(&mut self) {
        self.recent.drain(..self.recent.len() - self.again);
    }

    pub(crate) fn rewind(&mut self) {
        self.again = self.recent.len();
    }

    /// The first batch since that place, loaded once more.
    pub(crate) fn first_again(&self) -> Option<Loaded<O>> {
        Some(self.recent.front()?())
    }

    fn fetch(&mut self) -> Option<Loaded<O>> {
        let (loaded, load) = self.prefetch.next()?;
        self.recent.push_back(load);
        Some(loaded)
    }
}

fn draw(device: &Device) -> Result<Vec<u8>, DatasetError> {
    let numbers = Tensor::<1>::random([4], Distribution::Default, (device, DType::F32));
    let numbers = read(numbers).map_err(|error| data_error(error.to_string()))?;
    Ok(numbers.as_bytes().to_vec())
}
