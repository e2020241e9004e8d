//! The end of a step: the ranks agree that nobody runs another backward, and that all hold the
//! same gradients.

use std::collections::HashMap;

use burn::optim::GradientsParams;

use super::announcements::{Announcement, Announcements, Intent};
use super::buffers::BufferSync;
use super::edits::Edits;
use super::exchange::{Exchange, Reducer};
use super::{ActiveMicroBatch, Findings, Gradients, twins};
use crate::params::{AnyModel, Changes, take_buffer_shapes};
use crate::support::short_hash;
use crate::tensor::{cast, scaled, sum, widen};
use crate::{Error, ReduceOp, Result};

/// A step's last micro-batch, after its closure has returned.
pub(super) struct Closing {
    pub(super) reducer: Reducer,
    /// The number of `backward()` calls that reached the model on this rank.
    pub(super) backwards: usize,
    /// By entry, whether its gradient bypassed the taps.
    pub(super) bypassed: Vec<bool>,
    pub(super) first_uses: Vec<u32>,
    pub(super) edits: Edits,
    /// Under `View::Own`, the step's gradients. They hold unless a closure has edited its own.
    pub(super) averages: Option<Gradients>,
}

impl Closing {
    /// Afterwards `gradients` are the step's, and the buffers of `model` are equal on all ranks.
    pub(super) fn close(
        mut self,
        active: &ActiveMicroBatch,
        buffers: &mut BufferSync,
        model: &mut dyn AnyModel,
        gradients: &mut GradientsParams,
    ) -> Result<(Reducer, Findings)> {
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
        let (group, before) = (step.group.clone(), step.inventory.clone());
        let reshaped = (inventory.as_ref()).is_some_and(|now| now.layout != before.layout);
        // All ranks must send the same shapes, which only the old ones are sure to be.
        let sendable = inventory
            .as_ref()
            .map(|now| if reshaped { &*before } else { now });
        let sendable = sendable.filter(|_| self.reducer.ran_everywhere());
        let enqueued =
            sendable.map(|it| meter.waiting(|| buffers.enqueue_last_changes(source, it)));
        let mut enqueued = enqueued.transpose()?.flatten();
        meter.waiting(|| {
            let all = self.agree_on_end(active, &changes, reshaped)?;
            changes.merge(&all.changed_buffers);
            meter.set_slowest_rank(all.slowest_rank());
            let findings = Findings {
                twins: twins::find(&self.reducer.step, self.reducer.sketch)?,
                replaced: all.any(|rank| rank.replaced_a_gradient == 1),
                dropped: all.any(|rank| rank.dropped != 0),
            };
            self.settle_gradients(&all, findings, gradients)?;
            if let Some(mut inventory) = inventory {
                if all.any(|rank| rank.reshaped_a_buffer == 1) {
                    take_buffer_shapes(&group, model, &inventory, source, &changes)?;
                    (inventory, enqueued) = (model.inventory()?, None);
                }
                buffers.sync(source, model, &inventory, &changes, enqueued)?;
                buffers.remember(&inventory, changes);
            }
            Ok((self.reducer, findings))
        })
    }

    fn settle_gradients(
        &mut self,
        all: &Announcements,
        findings: Findings,
        gradients: &mut GradientsParams,
    ) -> Result<()> {
        let is_own_edited = self.averages.is_some() && (findings.replaced || findings.dropped);
        if is_own_edited || !all.dropped_alike() || all.first_with(Intent::EndAndRepair).is_some() {
            return self.repair(gradients);
        }
        let entries = &self.reducer.step.inventory.entries;
        if let Some(averages) = self.averages.take() {
            *gradients = GradientsParams::new();
            for (entry, average) in entries.iter().zip(averages) {
                if let Some(average) = average {
                    entry.tensor.insert_gradient(gradients, entry.id, average);
                }
            }
        }
        Ok(())
    }

    /// Announces the end until all ranks do, and meanwhile follows the others' exchanges.
    fn agree_on_end(
        &mut self,
        active: &ActiveMicroBatch,
        changes: &Changes,
        reshaped: bool,
    ) -> Result<Announcements> {
        let (group, number) = (self.reducer.step.group.clone(), self.reducer.step.number);
        let microseconds_worked = self.reducer.step.meter.worked().as_micros() as u64;
        // Twins show only in an exchange.
        let step = &self.reducer.step;
        let mut followed = match self.backwards {
            0 if !step.is_empty || twins::are_sought(step) => self.follow_first_exchange()?,
            _ => 0,
        };
        loop {
            let has_unsent = match self.averages {
                Some(_) => self.backwards == 0,
                None => self.reducer.accumulated.has_gradients(),
            };
            let has_local_gradients = followed > 0 || has_unsent || self.bypassed.contains(&true);
            let (intent, calls) = match (active.has_groups_to_check(), has_local_gradients) {
                (true, _) => (Intent::CheckOtherGroups, group.queue().unchecked()),
                (false, true) => (Intent::EndAndRepair, group.queue().seal()?),
                (false, false) => (Intent::End, group.queue().seal()?),
            };
            let own = Announcement {
                intent: intent as u8,
                microseconds_worked,
                calls: calls.hash(),
                dropped: match &self.edits.dropped {
                    none if none.is_empty() => 0,
                    some => short_hash(blake3::hash(some.as_bytes())) as u32 | 1,
                },
                replaced_a_gradient: self.edits.has_replaced.into(),
                reshaped_a_buffer: reshaped.into(),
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
    /// It is taken when a gradient bypassed the taps, when a rank ran no backward, or when ranks
    /// dropped different gradients. They may then have clipped different values inside the step,
    /// so every gradient is sent again.
    fn repair(&mut self, gradients: &mut GradientsParams) -> Result<()> {
        let mut accumulated = std::mem::take(&mut self.reducer.accumulated);
        let (mut earlier, saw_own) = (accumulated.returned, self.averages.take().is_some());
        if saw_own {
            accumulated.caught.clear();
        }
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
        // What a replay drops says nothing about the step, unless all ranks replay.
        let counts = |rank: usize| weights.last_weights[rank] > 0.0;
        let has_a_say = counts(rank) || !ran.iter().any(|&other| counts(other));
        let is_dropped = |index| u8::from(has_a_say && self.edits.dropped.contains(index));
        let mut flags: Vec<u8> = self.bypassed.iter().map(is_bypassed).collect();
        flags.extend((0..entries.len()).map(is_dropped));
        let peers = step
            .group
            .host()
            .labelled("gradients that bypassed the taps");
        peers.all_reduce(&mut flags, ReduceOp::Max)?;
        let (bypassed, dropped) = flags.split_at(entries.len());
        let giver = ran.iter().find(|&&rank| counts(rank)).or(ran.first());

        // Clones of a parameter share its id, under which Burn keeps the last one's gradient.
        let leaves = step.inventory.leaves();
        let last_with_id: HashMap<_, _> = leaves.map(|(index, entry)| (entry.id, index)).collect();
        let mut terms = vec![None; entries.len()];
        for index in last_with_id.into_values() {
            let entry = &entries[index];
            let factor = match saw_own || bypassed[index] == 1 || !ran.contains(&rank) {
                true => weights.factor(weights.last_weights[rank]),
                // It is the average already, so one rank adds it and the others add nothing.
                false => f64::from(giver == Some(&rank)),
            };
            let returned = entry.tensor.remove_gradient(gradients, entry.id);
            let returned = returned.filter(|_| factor > 0.0 && dropped[index] == 0);
            let returned = returned.map(|it| scaled(widen(cast(it, entry.dtype)), factor));
            // A closure that saw the whole step's gradient has dropped all of it.
            let earlier = earlier.take(index, |weight| weights.factor(weight));
            let earlier = earlier.filter(|_| saw_own || dropped[index] == 0);
            terms[index] = sum(returned, earlier.map(widen));
        }
        for (entry, sum) in entries.iter().zip(step.strategy.sum_again(step, terms)?) {
            if let Some(sum) = sum {
                (entry.tensor).insert_gradient(gradients, entry.id, cast(sum, entry.dtype));
            }
        }
        Ok(())
    }
}
