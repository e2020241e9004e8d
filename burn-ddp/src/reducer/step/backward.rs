//! What happens as backward reaches a micro-batch's taps, collectives and anchors.

use std::sync::Weak;
use std::time::Instant;

use burn::prelude::*;

use super::{State, Step};
use crate::decorator::{Callback, Gradients, Leaf};
use crate::reducer::exchange::{Averaged, Exchange, Setting};
use crate::reducer::turn::Turn;
use crate::reducer::{scaled, sum};
use crate::statistics::Activity;
use crate::support::lock;
use crate::{Error, ReduceOp, Result};

impl Step {
    pub(super) fn on_anchor(step: Weak<Self>) -> Callback {
        Callback::new(move |node| {
            if let Some(step) = step.upgrade() {
                let mut state = lock(&step.state);
                state.open_anchors -= 1;
                if state.open_anchors == 0 {
                    step.finish_backward(&mut state, node.gradients());
                }
            }
        })
    }

    pub(super) fn catch(
        &self,
        entry: usize,
        level: usize,
        gradient: Tensor<1>,
        gradients: &mut Gradients,
    ) {
        let state = &mut *lock(&self.state);
        state.open_anchors += 1;
        state.backward_since.get_or_insert_with(Instant::now);
        state.level = level;
        state.uses.remove(entry, level);
        state.caught[entry] = sum(Some(gradient), state.caught[entry].take());
        self.attempt(state, |state| {
            self.open_exchange(state)?;
            // Between two collectives, ranks would launch different numbers of buckets.
            match state.collectives_ahead {
                0 => self.launch_full_buckets(state, gradients, Ok),
                _ => Ok(()),
            }
        });
    }

    /// Runs a `collective` inside backward, after the buckets that are full on *every* rank. That
    /// keeps one order of calls, as NCCL needs, though ranks use different parameters.
    pub(crate) fn run_collective<T>(
        &self,
        gradients: &mut Gradients,
        collective: impl FnOnce() -> Result<T>,
    ) -> Option<T> {
        let state = &mut *lock(&self.state);
        state.open_anchors += 1;
        state.collectives_ahead -= 1;
        self.attempt(state, |state| {
            self.open_exchange(state)?;
            if let Some(setting) = &self.setting {
                self.launch_full_buckets(state, gradients, |own| {
                    let mut full = [own as u64];
                    let label = "backward of SyncBatchNorm or the like, which every rank must run";
                    let peers = setting.group.host().labelled(label);
                    peers.all_reduce(&mut full, ReduceOp::Min)?;
                    Ok(full[0] as usize)
                })?;
            }
            collective()
        })
    }

    /// Runs `work` unless the step has failed, and keeps its error.
    fn attempt<T>(
        &self,
        state: &mut State,
        work: impl FnOnce(&mut State) -> Result<T>,
    ) -> Option<T> {
        if state.error.is_some() {
            return None;
        }
        let result = match &self.setting {
            Some(setting) => setting.group.report(work(state)),
            None => work(state),
        };
        result.map_err(|error| state.error = Some(error)).ok()
    }

    fn open_exchange(&self, state: &mut State) -> Result<()> {
        if let (Some(setting), None) = (&self.setting, &state.exchange) {
            // Every rank takes part in the first exchange unasked.
            let turn = (state.backwards_done > 0).then(|| {
                Turn::announce_backward(setting.group.host(), setting.step, state.caught.len())
            });
            let reducer = &mut lock(&self.reducer);
            let exchange =
                Exchange::new(setting, reducer, state.backwards_done, state.uses.first())?;
            state.exchange = Some((exchange, turn));
        }
        Ok(())
    }

    /// `agree` turns the number of buckets that are full here into the number to launch.
    fn launch_full_buckets(
        &self,
        state: &mut State,
        gradients: &mut Gradients,
        agree: impl FnOnce(usize) -> Result<usize>,
    ) -> Result<()> {
        let State {
            exchange: Some((exchange, _)),
            uses,
            leaves,
            caught,
            level,
            ..
        } = state
        else {
            return Ok(());
        };
        let full = exchange.full_buckets(|entry| {
            uses.is_complete(entry, *level)
                && !leaves[entry].as_ref().is_some_and(Leaf::is_bypassed)
        });
        let take = |entry| take_local(caught, leaves, gradients, entry);
        exchange.launch(agree(full)?, &mut lock(&self.reducer), take)
    }

    /// Puts the gradients on the real leaves, where code after `backward()` finds them.
    fn finish_backward(&self, state: &mut State, gradients: &mut Gradients) {
        let meter = self.group.meter();
        if let Some(since) = state.backward_since.take() {
            meter.note(Activity::Backward, since..Instant::now());
        }
        // A graph from before the step may have added to any leaf, and may still do so.
        let met_older_graph = state.leaves.iter().flatten().any(Leaf::lost_a_holder);
        let bypassed = |leaf: &Option<Leaf>| {
            leaf.as_ref()
                .is_some_and(|leaf| met_older_graph || leaf.is_bypassed())
        };
        let late: Vec<bool> = state.leaves.iter().map(bypassed).collect();
        let averaged = self.attempt(state, |state| match &self.setting {
            Some(setting) => meter.waiting(|| self.average(setting, state, gradients, &late)),
            None => Ok(self.accumulate(state, gradients, late.clone())),
        });
        // After a failure the closure still runs to its end, and may expect gradients to be there.
        let Averaged {
            gradients: results,
            late,
            ..
        } = averaged.unwrap_or_else(|| {
            let entries = self.inventory.entries.iter();
            let gradients = entries
                .map(|entry| entry.trainable.then(|| entry.zeros()))
                .collect();
            Averaged {
                gradients,
                late,
                ran: Vec::new(),
            }
        });
        for (entry, gradient) in results.into_iter().enumerate() {
            state.late[entry] |= late[entry];
            if let (Some(leaf), Some(gradient)) = (&state.leaves[entry], gradient) {
                state.given[entry] = true;
                leaf.give(gradients, gradient);
            }
        }
        state.backwards_done += 1;
        state.level = usize::MAX;
    }

    fn average(
        &self,
        setting: &Setting,
        state: &mut State,
        gradients: &mut Gradients,
        late: &[bool],
    ) -> Result<Averaged> {
        let (exchange, turn) = state.exchange.take().ok_or_else(|| {
            Error::Usage("two threads ran `backward()` at once inside one step".into())
        })?;
        let take = |entry| take_local(&mut state.caught, &state.leaves, gradients, entry);
        let mut averaged = exchange.finish(&mut lock(&self.reducer), Some(late), take)?;
        if let Some(turn) = turn {
            turn.wait()??;
        }
        state.ran = std::mem::take(&mut averaged.ran);

        // The repair will weigh a late entry as the last micro-batches', exchanged part and all.
        let weighed = setting.shares.factor_of_lasts(&state.ran);
        for (gradient, _) in averaged
            .gradients
            .iter_mut()
            .zip(&averaged.late)
            .filter(|(_, late)| **late)
        {
            if gradient.is_some() && weighed == 0.0 {
                return Err(Error::Usage(
                    "a step whose gradients bypass `Param::val` must end on a micro-batch that \
                     has weight on some rank"
                        .into(),
                ));
            }
            *gradient = gradient
                .take()
                .map(|gradient| scaled(gradient, weighed.recip()));
        }
        Ok(averaged)
    }

    /// Keeps this backward's gradients for the step's last micro-batch, and returns them as they are.
    fn accumulate(
        &self,
        state: &mut State,
        gradients: &mut Gradients,
        late: Vec<bool>,
    ) -> Averaged {
        let kept = &mut lock(&self.reducer).accumulated.caught;
        kept.resize_with(kept.len().max(state.backwards_done + 1), Default::default);
        let local = (0..late.len()).map(|entry| {
            let gradient = take_local(&mut state.caught, &state.leaves, gradients, entry)?;
            if !late[entry] {
                kept[state.backwards_done].add(entry, gradient.clone(), self.weight);
            }
            Some(gradient)
        });
        Averaged {
            gradients: local.collect(),
            late,
            ran: Vec::new(),
        }
    }
}

/// All of this rank's gradient for `entry`: what its taps caught, and what went around them.
fn take_local(
    caught: &mut [Option<Tensor<1>>],
    leaves: &[Option<Leaf>],
    gradients: &mut Gradients,
    entry: usize,
) -> Option<Tensor<1>> {
    sum(
        caught[entry].take(),
        leaves[entry].as_ref()?.take(gradients),
    )
}
