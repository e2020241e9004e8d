//! The buckets of one backward, from launch to averaged gradients.

use std::sync::Arc;
use std::time::Instant;

use burn::prelude::*;

use super::accumulated::WeightedSums;
use super::plan::Plan;
use super::usage::Usage;
use super::{Reducer, Shares, scaled};
use crate::replica::Inventory;
use crate::statistics::Activity;
use crate::transport::host::Collective;
use crate::{Error, GradBucket, Pending, ProcessGroup, ReduceOp, Reduction, Result};

/// What stays the same throughout a step that communicates.
pub(super) struct Setting {
    pub(super) group: ProcessGroup,
    pub(super) inventory: Arc<Inventory>,
    pub(super) shares: Shares,
    pub(super) step: u64,
}

pub(super) struct Exchange {
    setting: Arc<Setting>,
    plan: Arc<Plan>,
    /// Which `backward()` of the step this is.
    backward: usize,
    /// What earlier micro-batches add.
    earlier: WeightedSums,
    /// By entry, whether this rank adds a gradient.
    used: Vec<bool>,
    first_uses: Vec<u32>,
    launched: Vec<Stage>,
    /// The bucket being checked for completeness, and how many of its entries have passed.
    checked: (usize, usize),
}

#[allow(clippy::large_enum_variant, reason = "there is one for each bucket")]
enum Stage {
    Sent {
        pending: Box<dyn Pending>,
        at: Instant,
        bytes: usize,
    },
    Done(Tensor<1>),
}

/// The outcome of an [`Exchange`], by entry.
pub(super) struct Averaged {
    /// `None` where no rank had a gradient, so that weight decay leaves the parameter alone.
    pub(super) gradients: Vec<Option<Tensor<1>>>,
    /// Whether some rank may still add to the gradient after this.
    pub(super) late: Vec<bool>,
    /// The ranks whose backward this was. The others only followed.
    pub(super) ran: Vec<usize>,
}

impl Exchange {
    pub(super) fn new(
        setting: &Arc<Setting>,
        reducer: &mut Reducer,
        backward: usize,
        first_uses: &[u32],
    ) -> Result<Self> {
        let earlier = reducer
            .accumulated
            .caught
            .get_mut(backward)
            .map(std::mem::take);
        Ok(Self {
            plan: reducer.plan(setting, first_uses)?,
            setting: setting.clone(),
            backward,
            earlier: earlier.unwrap_or_default(),
            used: vec![false; first_uses.len()],
            first_uses: first_uses.to_vec(),
            launched: Vec::new(),
            checked: (0, 0),
        })
    }

    pub(super) fn bucket_count(&self) -> usize {
        self.plan.buckets.len()
    }

    /// How many buckets, from the first on, hold only complete gradients.
    pub(super) fn full_buckets(&mut self, is_complete: impl Fn(usize) -> bool) -> usize {
        let (bucket, passed) = &mut self.checked;
        while let Some(entries) = self.plan.buckets.get(*bucket).map(|bucket| &bucket.entries) {
            match entries.get(*passed) {
                Some(&entry) if is_complete(entry) => *passed += 1,
                Some(_) => break,
                None => (*bucket, *passed) = (*bucket + 1, 0),
            }
        }
        *bucket
    }

    /// Launches buckets, in order, until `count` are. `take` gives an entry's local gradient.
    pub(super) fn launch(
        &mut self,
        count: usize,
        reducer: &mut Reducer,
        mut take: impl FnMut(usize) -> Option<Tensor<1>>,
    ) -> Result<()> {
        let (plan, setting) = (self.plan.clone(), self.setting.clone());
        let own_weight = setting.shares.totals[setting.group.rank()];
        for (index, bucket) in plan
            .buckets
            .iter()
            .enumerate()
            .take(count)
            .skip(self.launched.len())
        {
            let gradients = bucket.entries.iter().map(|&entry| {
                let own = self.own_mean(entry, take(entry));
                own.unwrap_or_else(|| setting.inventory.entries[entry].zeros())
            });
            let tensor = plan.packing.pack(gradients);
            let dtype = setting.inventory.entries[bucket.entries[0]].dtype;
            // Scaled before the sum, which could otherwise overflow a half-precision type.
            let weighed = |tensor| scaled(tensor, setting.shares.factor(own_weight));
            let stage = match &mut reducer.hook {
                None if setting.shares.is_exact_mean(dtype) => {
                    self.send(index, Collective::AllReduce(ReduceOp::Mean), tensor)
                }
                None => self.start(index, Reduction::Sum(weighed(tensor)))?,
                Some(hook) => {
                    let bucket = GradBucket {
                        index,
                        count: plan.buckets.len(),
                        step: setting.step,
                        backward: self.backward,
                        params: bucket.params.clone(),
                        tensor: weighed(tensor),
                    };
                    self.start(index, hook.reduce(bucket, &mut reducer.hook_state))?
                }
            };
            self.launched.push(stage);
        }
        Ok(())
    }

    /// The weighted mean of this rank's micro-batches.
    fn own_mean(&mut self, entry: usize, last: Option<Tensor<1>>) -> Option<Tensor<1>> {
        let (shares, rank) = (&self.setting.shares, self.setting.group.rank());
        if let Some(last) = last {
            self.earlier.add(entry, last, shares.lasts[rank]);
        }
        let mean = self
            .earlier
            .take(entry, |weight| weight / shares.totals[rank]);
        self.used[entry] = mean.is_some();
        mean
    }

    fn start(&self, index: usize, reduction: Reduction) -> Result<Stage> {
        Ok(match reduction {
            Reduction::Sum(tensor) => {
                self.send(index, Collective::AllReduce(ReduceOp::Sum), tensor)
            }
            Reduction::Gather(tensor) => self.send(index, Collective::AllGather, tensor),
            Reduction::Done(tensor) => {
                Stage::Done(self.fit(index, self.setting.group.detach(tensor))?)
            }
        })
    }

    fn send(&self, index: usize, call: Collective, tensor: Tensor<1>) -> Stage {
        let Setting { group, step, .. } = &*self.setting;
        let count = self.bucket_count();
        let label = format!("bucket {} of {count}, step {step}", index + 1);
        Stage::Sent {
            at: Instant::now(),
            bytes: tensor.dims()[0] * tensor.dtype().size(),
            pending: group.enqueue(&label, group.detach(tensor), call),
        }
    }

    /// Makes what came back for a bucket fit its parameters.
    fn fit(&self, index: usize, tensor: Tensor<1>) -> Result<Tensor<1>> {
        let bucket = &self.plan.buckets[index];
        let first = &self.setting.inventory.entries[bucket.entries[0]];
        let expected = bucket.params.last().map_or(0, |param| param.range.end);
        let [len] = tensor.dims();
        if len != expected {
            return Err(Error::Usage(format!(
                "rank {}: the hook or transport gave {len} values for bucket {index}, which holds \
                 {expected}",
                self.setting.group.rank()
            )));
        }
        let tensor = tensor
            .without_autodiff()
            .to_device(&first.tensor.device().inner());
        Ok(if tensor.dtype() == first.dtype {
            tensor
        } else {
            tensor.cast(first.dtype)
        })
    }

    /// Launches what is left and waits for everything. `late` marks this rank's late entries,
    /// unless it ran no backward.
    pub(super) fn finish(
        mut self,
        reducer: &mut Reducer,
        late: Option<&[bool]>,
        mut take: impl FnMut(usize) -> Option<Tensor<1>>,
    ) -> Result<Averaged> {
        let setting = self.setting.clone();
        let entries = &setting.inventory.entries;
        self.launch(self.bucket_count(), reducer, &mut take)?;
        for (index, _) in setting
            .inventory
            .leaves()
            .filter(|(_, entry)| entry.len() == 0)
        {
            self.own_mean(index, take(index));
        }

        // Queued right behind the buckets, whether or not anything is unused.
        let usage = Usage::start(&setting, &self.used, late, &self.first_uses);
        let buckets = self.settle(reducer)?;
        let usage = usage.wait()?;
        reducer.learn_order(usage.first_uses.iter().copied());

        let mut gradients = vec![None; entries.len()];
        for (bucket, flat) in self.plan.buckets.iter().zip(buckets) {
            let lengths = bucket.params.iter().map(|param| param.range.len());
            let parts = self.plan.packing.unpack(flat, lengths);
            for (&entry, part) in bucket.entries.iter().zip(parts) {
                gradients[entry] = Some(part);
            }
        }
        for ((gradient, used), entry) in gradients.iter_mut().zip(usage.used).zip(entries) {
            *gradient = used.then(|| gradient.take().unwrap_or_else(|| entry.zeros()));
        }
        Ok(Averaged {
            gradients,
            late: usage.late,
            ran: usage.ran,
        })
    }

    /// Resumes the hook round by round, each in bucket order, until every bucket is done.
    fn settle(&mut self, reducer: &mut Reducer) -> Result<Vec<Tensor<1>>> {
        let mut done = vec![None; self.launched.len()];
        let mut queue: std::collections::VecDeque<_> =
            self.launched.drain(..).enumerate().collect();
        // A bucket is under way only once the one before it is through.
        let mut link_free = None;
        while let Some((index, stage)) = queue.pop_front() {
            match stage {
                Stage::Done(tensor) => done[index] = Some(tensor),
                Stage::Sent { pending, at, bytes } => {
                    let (result, ended) = pending.wait_timed()?;
                    let started = at.max(link_free.replace(ended).unwrap_or(at));
                    let meter = self.setting.group.meter();
                    meter.note(Activity::Bucket { index, bytes }, started..ended);
                    let next = match &mut reducer.hook {
                        Some(hook) => hook.resume(index, result, &mut reducer.hook_state),
                        None => Reduction::Done(result),
                    };
                    queue.push_back((index, self.start(index, next)?));
                }
            }
        }
        Ok(done.into_iter().flatten().collect())
    }
}
