//! One micro-batch as a state machine, which backward drives through the taps.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use burn::optim::GradientsParams;
use burn::prelude::*;

use super::Gradients;
use super::accumulated::Accumulated;
use super::closing::Closing;
use super::exchange::{Exchange, Reducer};
use crate::params::Inventory;
use crate::support::warn;
use crate::tape::{Backward, Listener, Recording};
use crate::telemetry::{Activity, Meter};
use crate::{Error, ProcessGroup, ReduceOp, Result};

pub(super) struct MicroBatch {
    group: ProcessGroup,
    inventory: Arc<Inventory>,
    meter: Arc<Meter>,
    weight: f64,
    state: State,
    /// The number of `backward()` calls that have ended.
    backwards: usize,
    /// By entry, whether a backward has given it a gradient through the taps.
    got_gradient: Vec<bool>,
    /// By entry, whether its gradient may have grown after the end of a backward's taps.
    bypassed: Vec<bool>,
}

/// An earlier micro-batch stays in the first state. The last goes back and forth between the next
/// two, once for each backward. Either can fail at any time.
#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
pub(super) enum State {
    /// Not the step's last micro-batch. It keeps its gradients, and sends none.
    Accumulating(Accumulated),
    /// The last micro-batch, before a backward or after one.
    Computing(Reducer),
    /// The last micro-batch, during a backward. Buckets leave as they fill.
    Exchanging(Reducer, Exchange),
    /// Backward cannot return an error, so the first one waits here for the closure to return.
    Failed(Error),
    /// The closure has returned, or a panic has cut a change of state short.
    Ended,
}

/// What a micro-batch leaves when its closure has returned.
#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
pub(super) enum Outcome {
    Accumulated(Accumulated),
    Closing(Closing),
}

impl Listener for MicroBatch {
    fn on_gradient(&mut self, backward: &mut Backward) {
        self.attempt(|this| match this.exchange(backward)? {
            // Between two collectives, the ranks would launch different numbers of buckets.
            Some((reducer, exchange)) if !backward.recording.has_collectives_ahead() => {
                let full = exchange.full_buckets(backward);
                exchange.launch(reducer, full, |entry| backward.take(entry))
            }
            _ => Ok(()),
        });
    }

    /// Puts the gradients on the parameters, where code after `backward()` finds them.
    fn on_backward_end(&mut self, backward: &mut Backward) {
        if let Some(start) = backward.started_at() {
            self.meter.note(Activity::Backward, start..Instant::now());
        }
        let Some((gradients, bypassed)) = self.attempt(|this| this.reduce(backward)) else {
            // The closure still runs to its end, and may expect gradients to be there.
            let leaves = self.inventory.leaves();
            return leaves.for_each(|(index, entry)| backward.give(index, entry.zeros()));
        };
        for (entry, gradient) in gradients.into_iter().enumerate() {
            self.bypassed[entry] |= bypassed[entry];
            if let Some(gradient) = gradient {
                self.got_gradient[entry] = true;
                backward.give(entry, gradient);
            }
        }
        self.backwards += 1;
    }
}

impl MicroBatch {
    pub(super) fn new(
        group: &ProcessGroup,
        inventory: &Arc<Inventory>,
        weight: f64,
        state: State,
    ) -> Self {
        Self {
            group: group.clone(),
            inventory: inventory.clone(),
            meter: Meter::of(group),
            weight,
            state,
            backwards: 0,
            got_gradient: vec![false; inventory.entries.len()],
            bypassed: vec![false; inventory.entries.len()],
        }
    }

    /// Keeps `error` for the end, unless there is one already.
    pub(super) fn fail(&mut self, error: Error) {
        if !matches!(self.state, State::Failed(_)) {
            self.state = State::Failed(error);
        }
    }

    /// Runs `work` unless the micro-batch is over, and fails it if `work` does.
    fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        let result = match self.state {
            State::Failed(_) | State::Ended => return None,
            State::Accumulating(_) => work(self),
            // The other ranks may be waiting for our buckets.
            State::Computing(_) | State::Exchanging(..) => {
                work(self).or_else(|error| self.group.report(Err(error)))
            }
        };
        result.map_err(|error| self.fail(error)).ok()
    }

    /// The exchange of `backward`, which the first call opens. Only the last micro-batch has one.
    fn exchange(&mut self, backward: &Backward) -> Result<Option<(&mut Reducer, &mut Exchange)>> {
        if let State::Computing(_) = self.state
            && let State::Computing(mut reducer) = self.take_state()
        {
            let first_uses = backward.recording.first_uses();
            let exchange = Exchange::open(&mut reducer, self.backwards, first_uses)?;
            self.state = State::Exchanging(reducer, exchange);
        }
        Ok(match &mut self.state {
            State::Exchanging(reducer, exchange) => Some((reducer, exchange)),
            _ => None,
        })
    }

    /// The gradients that `backward` returns: this rank's own, or the average over all. Also
    /// gives the entries that bypassed the taps.
    fn reduce(&mut self, backward: &mut Backward) -> Result<(Gradients, Vec<bool>)> {
        let bypassed = backward.bypassed();
        let take = |entry| backward.take(entry);
        match self.take_state() {
            State::Accumulating(mut so_far) => {
                let gradients: Gradients = (0..bypassed.len()).map(take).collect();
                so_far.add_caught(self.backwards, &gradients, &bypassed, self.weight);
                self.state = State::Accumulating(so_far);
                Ok((gradients, bypassed))
            }
            State::Exchanging(mut reducer, exchange) => {
                let reduced =
                    (self.meter).waiting(|| exchange.finish(&mut reducer, &bypassed, take));
                self.state = State::Computing(reducer);
                reduced
            }
            _ => Err(Error::Usage(
                "two threads ran `backward()` at once inside one step".into(),
            )),
        }
    }

    /// Runs a `collective` inside `backward`, after the buckets that are full on *every* rank. That
    /// keeps one order of calls, as NCCL needs, though ranks use different parameters.
    pub(super) fn run_collective(
        &mut self,
        backward: &mut Backward,
        collective: impl FnOnce() -> Result<Tensor<1>>,
    ) -> Option<Tensor<1>> {
        self.attempt(|this| {
            if let Some((reducer, exchange)) = this.exchange(backward)? {
                let mut full = [exchange.full_buckets(backward) as u64];
                let label = "backward of SyncBatchNorm or the like, which every rank must run";
                let peers = reducer.step.group.host().labelled(label);
                peers.all_reduce(&mut full, ReduceOp::Min)?;
                exchange.launch(reducer, full[0] as usize, |entry| backward.take(entry))?;
            }
            collective()
        })
    }

    /// The rank whose buffers all take, once nothing but the step's end can follow on any.
    pub(super) fn buffer_source(&self) -> Option<usize> {
        let (State::Computing(reducer) | State::Exchanging(reducer, _)) = &self.state else {
            return None;
        };
        (reducer.ran_everywhere()).then(|| reducer.step.weights.source())
    }

    /// Ends the micro-batch, whose closure returned `gradients`. Also gives the first entry whose
    /// gradient bypassed the taps.
    pub(super) fn end(
        &mut self,
        recording: &Recording,
        gradients: &mut GradientsParams,
    ) -> Result<(Outcome, Option<usize>)> {
        let outcome = match self.take_state() {
            State::Accumulating(mut so_far) => {
                self.find_bypassed(recording, gradients, false);
                let bypassed = self.inventory.leaves().filter(|it| self.bypassed[it.0]);
                so_far.end_micro_batch(bypassed, gradients, self.weight);
                Outcome::Accumulated(so_far)
            }
            State::Computing(reducer) => {
                let is_whole_step = reducer.factor_of_last_exchange() == 1.0;
                self.find_bypassed(recording, gradients, is_whole_step);
                Outcome::Closing(Closing {
                    reducer,
                    backwards: self.backwards,
                    bypassed: self.bypassed.clone(),
                    first_uses: recording.first_uses().to_vec(),
                })
            }
            State::Failed(error) => return Err(error),
            State::Exchanging(..) | State::Ended => {
                return Err(Error::Usage(format!(
                    "rank {}: a step's closure returned in the middle of `backward()`: let a panic \
                     in backward leave the closure",
                    self.group.rank()
                )));
            }
        };
        Ok((outcome, self.bypassed.iter().position(|it| *it)))
    }

    /// Finds the `gradients` that were added to after the last tap ran. What was added to an
    /// average can be averaged again only if this micro-batch `is_whole_step`: else their weights
    /// differ.
    fn find_bypassed(
        &mut self,
        recording: &Recording,
        gradients: &GradientsParams,
        is_whole_step: bool,
    ) {
        let leaves = || self.inventory.leaves();
        let tapped = leaves().filter(|(index, _)| self.got_gradient[*index]);
        let tapped: HashSet<_> = tapped.map(|(_, entry)| entry.id).collect();
        let mut suspect = None;
        for (index, entry) in leaves() {
            if !tapped.contains(&entry.id) {
                // It can only be from a backward that met no tap at all.
                self.bypassed[index] |= entry.tensor.has_gradient(gradients, entry.id);
            } else if !self.bypassed[index] && recording.met_older_graph[index] {
                self.bypassed[index] = is_whole_step;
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

    fn take_state(&mut self) -> State {
        std::mem::replace(&mut self.state, State::Ended)
    }
}
