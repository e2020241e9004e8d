//! The buckets of one backward, from their launch to the averaged gradients.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use burn::prelude::*;
use burn::tensor::DType;

use super::accumulated::{Accumulated, WeightedSums};
use super::announcements::{Announcement, Announcements};
use super::plan::Plan;
use super::usage::Usage;
use super::{GradBucket, Gradients, HookState, Planner, Route, Step, twins};
use crate::tape::Backward;
use crate::telemetry::Activity;
use crate::tensor::{Sketch, cast, scaled};
use crate::{Error, Pending, Result, Work};

/// What the exchanges of one step share. Its `planner` and `hook_state` are copies, which replace
/// the stepper's own only if the step succeeds.
pub(super) struct Reducer {
    pub(super) step: Step,
    pub(super) planner: Planner,
    pub(super) hook_state: HookState,
    pub(super) accumulated: Accumulated,
    /// The ranks whose backward made the last exchange. The others only followed it.
    pub(super) ran: Vec<usize>,
    /// Of this rank's first bucket, while twins are sought.
    pub(super) sketch: Sketch,
}

impl Reducer {
    /// Whether every rank has run a backward, so that none has an exchange to catch up on.
    pub(super) fn ran_everywhere(&self) -> bool {
        self.ran.len() == self.step.group.world_size()
    }

    /// How much the micro-batches that made the last exchange count in the step.
    pub(super) fn factor_of_last_exchange(&self) -> f64 {
        self.step.weights.factor_of_last_batches(&self.ran)
    }
}

pub(super) struct Exchange {
    plan: Arc<Plan>,
    /// Which `backward()` of the micro-batch this is, from 0.
    backward: usize,
    /// What earlier micro-batches add.
    earlier: WeightedSums,
    state_before: HookState,
    /// By entry, whether this rank adds a gradient.
    used: Vec<bool>,
    first_uses: Vec<u32>,
    launched: Vec<Launched>,
    /// The first bucket that is not known to be full, and how many of its entries are complete.
    filling: (usize, usize),
    announcement: Option<Work<Result<Announcements>>>,
}

#[allow(clippy::large_enum_variant, reason = "there is one for each bucket")]
enum Launched {
    Sent {
        pending: Box<dyn Pending>,
        at: Instant,
        bytes: usize,
    },
    Done(Tensor<1>),
}

impl Exchange {
    /// Opens the exchange of this rank's own backward number `backward`.
    pub(super) fn open(reducer: &mut Reducer, backward: usize, first_uses: &[u32]) -> Result<Self> {
        // Every rank takes part in the first exchange unasked.
        let announcement = (backward > 0).then(|| Announcement::start_backward(&reducer.step));
        let mut exchange = Self::new(reducer, backward, first_uses)?;
        exchange.announcement = announcement;
        Ok(exchange)
    }

    /// Takes part in the exchange of a backward that only other ranks run.
    pub(super) fn follow(reducer: &mut Reducer, backward: usize, first_uses: &[u32]) -> Result<()> {
        let mut exchange = Self::new(reducer, backward, first_uses)?;
        exchange.complete(reducer, None, |_| None).map(drop)
    }

    fn new(reducer: &mut Reducer, backward: usize, first_uses: &[u32]) -> Result<Self> {
        let earlier = reducer.accumulated.caught.get_mut(backward);
        Ok(Self {
            earlier: earlier.map(std::mem::take).unwrap_or_default(),
            plan: reducer.planner.plan(&reducer.step, first_uses)?,
            backward,
            state_before: reducer.hook_state.clone(),
            used: vec![false; first_uses.len()],
            first_uses: first_uses.to_vec(),
            launched: Vec::new(),
            filling: (0, 0),
            announcement: None,
        })
    }

    /// How many buckets, from the first on, hold only complete gradients.
    pub(super) fn full_buckets(&mut self, backward: &Backward) -> usize {
        let (bucket, complete) = &mut self.filling;
        while let Some(entries) = self.plan.buckets.get(*bucket).map(|bucket| &bucket.entries) {
            match entries.get(*complete) {
                Some(&entry) if backward.is_complete(entry) => *complete += 1,
                Some(_) => break,
                None => (*bucket, *complete) = (*bucket + 1, 0),
            }
        }
        *bucket
    }

    /// Launches buckets, in order, until `count` are. `take` gives an entry's local gradient.
    pub(super) fn launch(
        &mut self,
        reducer: &mut Reducer,
        count: usize,
        mut take: impl FnMut(usize) -> Option<Tensor<1>>,
    ) -> Result<()> {
        let (plan, step) = (self.plan.clone(), &reducer.step);
        for index in self.launched.len()..count {
            let (bucket, entries) = (&plan.buckets[index], &step.inventory.entries);
            let dtype = entries[bucket.entries[0]].dtype;
            let is_wide = dtype == DType::F16 && plan.bucketing.widens_f16;
            let gradients = bucket.entries.iter().map(|&entry| {
                let own = self.own_mean(step, entry, take(entry));
                let own = own.unwrap_or_else(|| entries[entry].zeros());
                cast(own, if is_wide { DType::F32 } else { dtype })
            });
            let tensor = plan.bucketing.packing.pack_like(gradients, Some(dtype));
            if index == 0 && self.backward == 0 && twins::are_sought(step) {
                // Before anything is sent, so that a GPU does not wait for other ranks here.
                reducer.sketch = Sketch::of([tensor.clone()])?;
            }
            let bucket = GradBucket {
                tensor,
                largest_factor: step.weights.largest_factor(),
                index,
                count: plan.buckets.len(),
                step: step.number,
                backward: self.backward,
                dtype,
                params: bucket.params.clone(),
            };
            let route = step.strategy.route(step, bucket, &mut reducer.hook_state);
            self.launched.push(self.start(step, index, route)?);
        }
        Ok(())
    }

    /// The weighted mean over this rank's micro-batches, given the gradient of the `last`.
    fn own_mean(
        &mut self,
        step: &Step,
        entry: usize,
        last: Option<Tensor<1>>,
    ) -> Option<Tensor<1>> {
        let (weights, rank) = (&step.weights, step.group.rank());
        if let Some(last) = last {
            self.earlier.add(entry, last, weights.last_weights[rank]);
        }
        let mean = (self.earlier).take(entry, |weight| weight / weights.totals[rank]);
        self.used[entry] = mean.is_some();
        mean
    }

    fn start(&self, step: &Step, index: usize, route: Route) -> Result<Launched> {
        let group = &step.group;
        Ok(match route {
            Route::Send(call, tensor) => {
                let count = self.plan.buckets.len();
                let label = format!("bucket {} of {count}, step {}", index + 1, step.number);
                Launched::Sent {
                    at: Instant::now(),
                    bytes: tensor.dims()[0] * tensor.dtype().size(),
                    pending: group.queue().enqueue(&label, group.detach(tensor), call),
                }
            }
            Route::Done(tensor) => {
                Launched::Done(self.plan.fit(step, index, group.detach(tensor))?)
            }
        })
    }

    /// Ends this rank's own backward, in which the gradients of some entries `bypassed` the taps.
    /// Gives the averages, and the entries that bypassed the taps on any rank.
    pub(super) fn finish(
        mut self,
        reducer: &mut Reducer,
        bypassed: &[bool],
        take: impl FnMut(usize) -> Option<Tensor<1>>,
    ) -> Result<(Gradients, Vec<bool>)> {
        let (mut gradients, bypassed) = self.complete(reducer, Some(bypassed), take)?;
        if let Some(announcement) = self.announcement {
            announcement.wait()??;
        }
        // Closing averages all that the closures return for a bypassed entry, and so multiplies
        // this part, which is an average already, by `factor`. Dividing by it now cancels that.
        let factor = reducer.factor_of_last_exchange();
        for (gradient, _) in gradients.iter_mut().zip(&bypassed).filter(|it| *it.1) {
            if gradient.is_some() && factor == 0.0 {
                return Err(Error::Usage(
                    "a step whose gradients bypass `Param::val` must end on a micro-batch that \
                     has weight on some rank"
                        .into(),
                ));
            }
            *gradient = gradient.take().map(|it| scaled(it, factor.recip()));
        }
        Ok((gradients, bypassed))
    }

    /// Launches what is left and waits for everything. `bypassed` is `None` on a rank that follows.
    fn complete(
        &mut self,
        reducer: &mut Reducer,
        bypassed: Option<&[bool]>,
        mut take: impl FnMut(usize) -> Option<Tensor<1>>,
    ) -> Result<(Gradients, Vec<bool>)> {
        self.launch(reducer, self.plan.buckets.len(), &mut take)?;
        let step = &reducer.step;
        // An empty parameter is in no bucket, but may be used.
        for (index, _) in step.inventory.leaves().filter(|(_, it)| it.len() == 0) {
            self.own_mean(step, index, take(index));
        }

        // Queued right behind the buckets, whether or not anything is unused.
        let usage = Usage::start(step, &self.used, bypassed, &self.first_uses);
        let buckets = self.wait_for_buckets(step, &mut reducer.hook_state)?;
        let usage = usage.wait()?;
        reducer.planner.learn_order(&usage.first_uses);
        reducer.ran = usage.ran;

        let entries = &step.inventory.entries;
        let mut gradients = vec![None; entries.len()];
        for (bucket, flat) in self.plan.buckets.iter().zip(buckets) {
            let lengths = bucket.params.iter().map(|param| param.range.len());
            let parts = self.plan.bucketing.packing.unpack(flat, lengths);
            for (&entry, part) in bucket.entries.iter().zip(parts) {
                gradients[entry] = Some(part);
            }
        }
        // What no rank used gets no gradient, so that weight decay leaves it alone.
        for ((gradient, used), entry) in gradients.iter_mut().zip(usage.used).zip(entries) {
            *gradient = used.then(|| gradient.take().unwrap_or_else(|| entry.zeros()));
            if entry.trainable && !used {
                let (before, state) = (&self.state_before, &mut reducer.hook_state);
                (step.strategy).drop_unused(self.backward, &entry.path, before, state);
            }
        }
        Ok((gradients, usage.bypassed))
    }

    /// Resumes the strategy round by round, each in bucket order, until every bucket is done.
    fn wait_for_buckets(&mut self, step: &Step, state: &mut HookState) -> Result<Vec<Tensor<1>>> {
        let mut done = vec![None; self.launched.len()];
        let mut queue: VecDeque<_> = self.launched.drain(..).enumerate().collect();
        // For statistics, a bucket is under way only once the one before it is through.
        let mut link_free = None;
        while let Some((index, launched)) = queue.pop_front() {
            match launched {
                Launched::Done(tensor) => done[index] = Some(tensor),
                Launched::Sent { pending, at, bytes } => {
                    let (result, ended) = pending.wait_timed()?;
                    let started = at.max(link_free.replace(ended).unwrap_or(at));
                    (step.meter).note(Activity::Bucket { index, bytes }, started..ended);
                    let route = step.strategy.resume(index, result, state);
                    queue.push_back((index, self.start(step, index, route)?));
                }
            }
        }
        Ok(done.into_iter().flatten().collect())
    }
}
