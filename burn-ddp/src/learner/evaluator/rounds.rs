//! The outputs of all ranks on one set, as a Burn loader. In each *round*, every rank runs a batch.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use burn::data::dataloader::{DataLoader, DataLoaderIterator, Progress};
use burn::data::dataset::DatasetError;
use burn::prelude::*;
use burn::train::{InferenceStep, Interrupter};

use crate::comm::on_any_rank;
use crate::data::data_error;
use crate::learner::data::{Batches, Pass, ensure_one_stream};
use crate::learner::outputs::Courier;
use crate::support::lock;
use crate::{Error, ProcessGroup, Result};

pub(super) struct Set<M: InferenceStep> {
    pub(super) group: ProcessGroup,
    pub(super) model: Mutex<M>,
    /// `None` if only the first rank has a share.
    pub(super) courier: Option<Courier<M::Output>>,
    pub(super) share: Option<Pass<M::Input>>,
    /// Over all ranks.
    pub(super) items: usize,
    /// Gets this rank's own errors.
    pub(super) interrupter: Interrupter,
    pub(super) ending: Arc<Mutex<Ending>>,
}

/// How far the rounds of all sets have come.
#[derive(Default)]
pub(super) struct Ending {
    pub(super) finished_sets: usize,
    /// Whether the ranks have agreed to stop, or can agree on nothing any more.
    pub(super) is_over: bool,
    pub(super) failure: Option<Error>,
}

/// Opens a round. Returns whether any rank has a batch, and whether any has to stop.
pub(super) fn vote(group: &ProcessGroup, has_batch: bool, stops: bool) -> Result<[bool; 2]> {
    on_any_rank(group.host(), "evaluation", [has_batch, stops])
}

/// Every rank goes through it. Only the first gets anything.
pub(super) struct Outputs<M: InferenceStep>(pub(super) Arc<Set<M>>);

impl<M: InferenceStep + Send + 'static> DataLoader<M::Output> for Outputs<M> {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<M::Output> + 'a> {
        Box::new(Rounds {
            set: &self.0,
            batches: self.0.share.as_ref().map(Pass::batches),
            ready: VecDeque::new(),
            done: 0,
        })
    }

    fn num_items(&self) -> usize {
        self.0.items
    }

    fn to_device(&self, _: &Device) -> Arc<dyn DataLoader<M::Output>> {
        Arc::new(Self(self.0.clone()))
    }

    /// Burn's `Evaluator` takes no slices.
    fn slice(&self, _: usize, _: usize) -> Arc<dyn DataLoader<M::Output>> {
        Arc::new(Self(self.0.clone()))
    }
}

struct Rounds<'a, M: InferenceStep> {
    set: &'a Set<M>,
    batches: Option<Batches<'a, M::Input>>,
    /// Outputs, each with its number of items.
    ready: VecDeque<(M::Output, usize)>,
    done: usize,
}

impl<M: InferenceStep> Rounds<'_, M> {
    /// Returns whether the set has any more.
    fn round(&mut self, ending: &mut Ending) -> Result<bool> {
        let Set {
            group, interrupter, ..
        } = self.set;
        let next = self.batches.as_mut().and_then(|it| it.next(|| ()));
        let next = next.and_then(|it| it.map_err(|error| interrupter.fail(error)).ok());
        let [goes_on, stops] = vote(group, next.is_some(), interrupter.should_stop())?;
        ending.is_over = stops;
        if stops || !goes_on {
            return match stops {
                true => Ok(true),
                false => ensure_one_stream(group, self.batches.as_ref(), false).map(|()| false),
            };
        }
        let own = next.map(|(input, items)| (lock(&self.set.model).step(input), items));
        let all =
            (self.set.courier).map(|it| it.exchange(group, own.iter().map(|it| (&it.0, it.1))));
        let all = all.transpose()?;
        if group.rank() == 0 {
            self.ready.extend(own);
            if let Some((courier, all)) = self.set.courier.zip(all) {
                for parcel in all.into_iter().skip(1).flatten() {
                    let items = parcel.items;
                    self.ready
                        .push_back((courier.unpack(parcel, group)?, items));
                }
            }
        }
        Ok(true)
    }
}

impl<M: InferenceStep> Iterator for Rounds<'_, M> {
    type Item = Result<M::Output, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        let ending = &mut *lock(&self.set.ending);
        while self.ready.is_empty() && !ending.is_over {
            match self.round(ending) {
                Ok(true) => {}
                Ok(false) => {
                    ending.finished_sets += 1;
                    return None;
                }
                Err(error) => (ending.is_over, ending.failure) = (true, Some(error)),
            }
        }
        let Some((output, items)) = self.ready.pop_front() else {
            // Only an error keeps Burn from going on to the next set. The real one replaces it.
            let is_burns = self.set.group.rank() == 0;
            return is_burns.then(|| Err(data_error("a rank has stopped".into())));
        };
        self.done += items;
        Some(Ok(output))
    }
}

impl<M: InferenceStep> DataLoaderIterator<M::Output> for Rounds<'_, M> {
    fn progress(&self) -> Progress {
        let total = self.set.items.max(self.done);
        Progress::new(self.done, total, Some("items".into()))
    }
}
