//! What a micro-batch does once its closure has returned.

use std::sync::Arc;

use burn::optim::GradientsParams;

use super::{State, Step};
use crate::decorator::Leaf;
use crate::reducer::Reducer;
use crate::reducer::exchange::{Exchange, Setting};
use crate::reducer::repair::repair;
use crate::reducer::turn::{Intent, Turn};
use crate::replica::Changes;
use crate::support::{lock, warn};
use crate::{Error, ProcessGroup, ReduceOp, Result};

impl Step {
    /// Finds the `gradients` that grew after the exchange. It counts who holds each leaf, so it
    /// must come before anything else takes a clone of one.
    pub(crate) fn note_late(&self, gradients: &GradientsParams) {
        let state = &mut *lock(&self.state);
        let given: std::collections::HashSet<_> = self
            .inventory
            .leaves()
            .filter(|(index, _)| state.given[*index])
            .map(|(_, entry)| entry.id)
            .collect();
        // Only then is an exchanged gradient already on the scale that the repair expects.
        let is_whole_step = self
            .setting
            .as_ref()
            .is_some_and(|setting| setting.shares.factor_of_lasts(&state.ran) == 1.0);
        let mut suspect = None;
        for (index, entry) in self.inventory.leaves() {
            if !given.contains(&entry.id) {
                // A backward that met no tap at all passed unseen.
                state.late[index] |= entry.tensor.has_gradient(gradients, entry.id);
            } else if !state.late[index]
                && state.leaves[index]
                    .as_ref()
                    .is_some_and(Leaf::lost_a_holder)
            {
                // The first operation of a graph from before the step can run after the anchors.
                state.late[index] = is_whole_step;
                suspect = Some(entry);
            }
        }
        if let Some(entry) = suspect.filter(|_| !is_whole_step) {
            warn(&format!(
                "rank {}: `{}` seems to be used by an operation from before the step, whose \
                 gradient is then not averaged: run all of forward inside the step",
                self.group.rank(),
                entry.path
            ));
        }
    }

    /// Ends the micro-batch. If it communicates, `gradients` are then equal on all ranks, and
    /// `changes` holds the buffers that changed on any.
    ///
    /// Returns the path of a parameter whose gradient was still local inside the closure.
    pub(crate) fn end(
        &self,
        gradients: &mut GradientsParams,
        changes: &mut Changes,
    ) -> Result<Option<String>> {
        let state = &mut *lock(&self.state);
        if let Some(error) = state.error.take() {
            return Err(error);
        }
        match &self.setting {
            Some(setting) => self
                .group
                .meter()
                .waiting(|| self.agree_on_end(setting, state, gradients, changes))?,
            None => {
                self.check_groups()?;
                self.keep_late(state, gradients);
            }
        }
        let late = state.late.iter().position(|late| *late);
        Ok(late.map(|index| self.inventory.entries[index].path.clone()))
    }

    fn check_groups(&self) -> Result<()> {
        let groups = std::mem::take(&mut *lock(&self.groups_to_check));
        groups.iter().try_for_each(ProcessGroup::check_enqueued)
    }

    fn keep_late(&self, state: &State, gradients: &mut GradientsParams) {
        let accumulated = &mut lock(&self.reducer).accumulated;
        accumulated.micro_batches += 1;
        accumulated.weight += self.weight;
        for (index, entry) in self
            .inventory
            .leaves()
            .filter(|(index, _)| state.late[*index])
        {
            if let Some(gradient) = entry.tensor.remove_gradient(gradients, entry.id) {
                entry
                    .tensor
                    .insert_gradient(gradients, entry.id, gradient.clone());
                accumulated.bypassed.add(index, gradient, self.weight);
            }
        }
    }

    fn agree_on_end(
        &self,
        setting: &Arc<Setting>,
        state: &mut State,
        gradients: &mut GradientsParams,
        changes: &mut Changes,
    ) -> Result<()> {
        let reducer = &mut *lock(&self.reducer);
        let peers = setting.group.host();
        let worked = self.group.meter().worked();
        let mut followed = 0;
        if state.backwards_done == 0 {
            // If no rank turns out to have run backward, the exchange must leave no trace.
            let before = (
                reducer.accumulated.caught.clone(),
                reducer.hook_state.clone(),
            );
            state.ran = follow(setting, state, reducer, 0)?;
            match state.ran.is_empty() {
                true => (reducer.accumulated.caught, reducer.hook_state) = before,
                false => followed = 1,
            }
        }
        let turn = loop {
            let earlier = &reducer.accumulated;
            let unsent =
                !earlier.bypassed.is_empty() || earlier.caught.iter().any(|sums| !sums.is_empty());
            let intent = match followed > 0 || unsent || state.late.contains(&true) {
                _ if !lock(&self.groups_to_check).is_empty() => Intent::CheckOtherGroups,
                true => Intent::EndAndRepair,
                false => Intent::End,
            };
            let calls = match intent {
                Intent::CheckOtherGroups => setting.group.enqueued(),
                _ => setting.group.seal_enqueued()?,
            };
            let turn = Turn::announce(peers, setting.step, intent, worked, calls.hash(), changes)?;
            let ahead: Vec<usize> = turn.ranks_with(Intent::Backward).collect();
            if ahead.is_empty() {
                if !turn.calls_are_equal() {
                    return Err(calls.find_difference(peers).into());
                }
                if turn.ranks_with(Intent::CheckOtherGroups).next().is_some() {
                    self.check_groups()?;
                    continue;
                }
                setting.group.forget_enqueued();
                break turn;
            }
            if state.backwards_done > 0 {
                return Err(Error::Usage(format!(
                    "rank {} ended step {} after {} `backward()` calls that reached the model, \
                     and rank {} made more: make the same calls on every rank",
                    peers.rank(),
                    setting.step,
                    state.backwards_done,
                    ahead[0]
                )));
            }
            state.ran = follow(setting, state, reducer, followed)?;
            followed += 1;
        };
        turn.merge_into(changes);
        self.group.meter().set_slowest_rank(turn.slowest_rank());

        let mut earlier = std::mem::take(&mut reducer.accumulated);
        if turn.ranks_with(Intent::EndAndRepair).next().is_none() {
            return Ok(());
        }
        for sums in earlier.caught.into_iter().filter(|sums| !sums.is_empty()) {
            if !state.ran.is_empty() {
                return Err(Error::Usage(format!(
                    "rank {}: an earlier micro-batch of step {} called `backward()` more often \
                     than the last: make the same calls in each",
                    peers.rank(),
                    setting.step
                )));
            }
            earlier.bypassed.absorb(sums);
        }
        // A rank that ran no backward is all local, and says nothing about the others.
        let took_part = state.backwards_done > 0;
        let mut late: Vec<u8> = state
            .late
            .iter()
            .map(|late| u8::from(*late && took_part))
            .collect();
        peers
            .labelled("late gradients")
            .all_reduce(&mut late, ReduceOp::Max)?;
        let late: Vec<bool> = late.into_iter().map(|late| late == 1).collect();
        repair(setting, gradients, &state.ran, &late, earlier.bypassed)
    }
}

/// Takes part in the exchange of the others' backward of this number, and returns who ran it.
fn follow(
    setting: &Arc<Setting>,
    state: &State,
    reducer: &mut Reducer,
    backward: usize,
) -> Result<Vec<usize>> {
    let exchange = Exchange::new(setting, reducer, backward, state.uses.first())?;
    Ok(exchange.finish(reducer, None, |_| None)?.ran)
}
