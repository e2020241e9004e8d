//! The end of a step: the ranks agree that nobody runs another backward, and that all hold the
//! same gradients.

use std::collections::HashMap;

use burn::optim::GradientsParams;

use super::ActiveMicroBatch;
use super::announcements::{Announcement, Announcements, Intent};
use super::buffers::BufferSync;
use super::exchange::{Exchange, Reducer};
use crate::params::{AnyModel, Changes};
use crate::tensor::{scaled, sum};
use crate::{Error, ReduceOp, Result};

/// A step's last micro-batch, after its closure has returned.
pub(super) struct Closing {
    pub(super) reducer: Reducer,
    /// The number of `backward()` calls that reached the model on this rank.
    pub(super) backwards: usize,
    /// By entry, whether its gradient bypassed the taps.
    pub(super) bypassed: Vec<bool>,
    pub(super) first_uses: Vec<u32>,
}

impl Closing {
    /// Afterwards `gradients` are the step's, and the buffers of `model` are equal on all ranks.
    pub(super) fn close(
        mut self,
        active: &ActiveMicroBatch,
        buffers: &mut BufferSync,
        model: &mut dyn AnyModel,
        gradients: &mut GradientsParams,
    ) -> Result<Reducer> {
        let step = &self.reducer.step;
        let (meter, entries, source) = (
            step.meter.clone(),
            &step.inventory.entries,
            step.weights.source(),
        );
        let has_buffers = entries.iter().any(|entry| !entry.trainable);
        let inventory = has_buffers.then(|| model.inventory()).transpose()?;
        let mut changes = match &inventory {
            Some(inventory) => buffers.changes(inventory)?,
            None => Changes::none(entries.len()),
        };
        let sendable = inventory.as_ref().filter(|_| self.reducer.ran_everywhere());
        let enqueued =
            sendable.map(|it| meter.waiting(|| buffers.enqueue_last_changes(source, it)));
        let enqueued = enqueued.transpose()?.flatten();
        meter.waiting(|| {
            let all = self.agree_on_end(active, &changes)?;
            changes.merge(&all.changed_buffers);
            meter.set_slowest_rank(all.slowest_rank());
            let must_repair = all.first_with(Intent::EndAndRepair);
            must_repair.map_or(Ok(()), |_| self.repair(gradients))
        })?;
        if let Some(inventory) = &inventory {
            meter.waiting(|| buffers.sync(source, model, inventory, &changes, enqueued))?;
            buffers.remember(inventory, changes);
        }
        Ok(self.reducer)
    }

    /// Announces the end until all ranks do, and meanwhile follows the others' exchanges.
    fn agree_on_end(
        &mut self,
        active: &ActiveMicroBatch,
        changes: &Changes,
    ) -> Result<Announcements> {
        let (group, number) = (self.reducer.step.group.clone(), self.reducer.step.number);
        let microseconds_worked = self.reducer.step.meter.worked().as_micros() as u64;
        let mut followed = match self.backwards {
            0 => self.follow_first_exchange()?,
            _ => 0,
        };
        loop {
            let has_local_gradients = followed > 0
                || self.reducer.accumulated.has_gradients()
                || self.bypassed.contains(&true);
            let (intent, calls) = match (active.has_groups_to_check(), has_local_gradients) {
                (true, _) => (Intent::CheckOtherGroups, group.queue().unchecked()),
                (false, true) => (Intent::EndAndRepair, group.queue().seal()?),
                (false, false) => (Intent::End, group.queue().seal()?),
            };
            let own = Announcement {
                intent: intent as u8,
                microseconds_worked,
                calls: calls.hash(),
            };
            let all = own.send(group.host(), number, changes)?;
            match all.first_with(Intent::Backward) {
                Some(ahead) if self.backwards > 0 => {
                    return Err(Error::Usage(format!(
                        "rank {} ended step {number} after {} `backward()` calls that reached the \
                         model, and rank {ahead} made more: make the same calls on every rank",
                        group.rank(),
                        self.backwards,
                    )));
                }
                Some(_) => {
                    Exchange::follow(&mut self.reducer, followed, &self.first_uses)?;
                    followed += 1;
                }
                None if !all.calls_are_equal() => {
                    return Err(calls.find_difference(group.host()).into());
                }
                None if all.first_with(Intent::CheckOtherGroups).is_some() => {
                    active.check_groups()?
                }
                None => {
                    group.queue().mark_checked();
                    return Ok(all);
                }
            }
        }
    }

    /// The first exchange is not announced, so a rank that ran no backward must assume that others
    /// did. Returns the number of exchanges that there were: 0 or 1.
    fn follow_first_exchange(&mut self) -> Result<usize> {
        let reducer = &mut self.reducer;
        let caught = reducer.accumulated.caught.clone();
        let hook_state = reducer.hook_state.clone();
        Exchange::follow(reducer, 0, &self.first_uses)?;
        if reducer.ran.is_empty() {
            (reducer.accumulated.caught, reducer.hook_state) = (caught, hook_state);
        }
        Ok(usize::from(!reducer.ran.is_empty()))
    }

    /// The slow path, which averages what the closures *returned*.
    ///
    /// It is taken when a gradient bypassed the taps, or when a rank ran no backward. Either way
    /// the ranks may have clipped different values inside the step, so every gradient is sent
    /// again.
    fn repair(&mut self, gradients: &mut GradientsParams) -> Result<()> {
        let accumulated = std::mem::take(&mut self.reducer.accumulated);
        let mut earlier = accumulated.bypassed;
        let Reducer { step, ran, .. } = &self.reducer;
        let (rank, weights, entries) = (step.group.rank(), &step.weights, &step.inventory.entries);
        for unsent in accumulated
            .caught
            .into_iter()
            .filter(|sums| !sums.is_empty())
        {
            if !ran.is_empty() {
                return Err(Error::Usage(format!(
                    "rank {rank}: an earlier micro-batch of step {} called `backward()` more often \
                     than the last: make the same calls in each",
                    step.number
                )));
            }
            earlier.absorb(unsent);
        }
        // All gradients of a rank that ran no backward are local, whatever the others' are.
        let is_bypassed = |it: &bool| u8::from(*it && self.backwards > 0);
        let mut bypassed: Vec<u8> = self.bypassed.iter().map(is_bypassed).collect();
        let peers = step
            .group
            .host()
            .labelled("gradients that bypassed the taps");
        peers.all_reduce(&mut bypassed, ReduceOp::Max)?;

        // Clones of a parameter share its id, under which Burn keeps the last one's gradient.
        let leaves = step.inventory.leaves();
        let last_with_id: HashMap<_, _> = leaves.map(|(index, entry)| (entry.id, index)).collect();
        let mut terms = vec![None; entries.len()];
        for index in last_with_id.into_values() {
            let entry = &entries[index];
            let factor = match bypassed[index] == 1 || !ran.contains(&rank) {
                true => weights.factor(weights.last_weights[rank]),
                // It is the average already, so one rank adds it and the others add nothing.
                false => f64::from(ran.first() == Some(&rank)),
            };
            let returned = entry.tensor.remove_gradient(gradients, entry.id);
            let returned = returned.filter(|_| factor > 0.0);
            let returned = returned.map(|gradient| scaled(gradient.cast(entry.dtype), factor));
            let earlier = earlier.take(index, |weight| weights.factor(weight));
            terms[index] = sum(returned, earlier);
        }
        for (entry, sum) in entries.iter().zip(step.strategy.sum_again(step, terms)?) {
            if let Some(sum) = sum {
                entry.tensor.insert_gradient(gradients, entry.id, sum);
            }
        }
        Ok(())
    }
}
