//! One micro-batch as a state machine, which backward drives through the taps.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use burn::optim::GradientsParams;
use burn::prelude::*;

use super::accumulated::Accumulated;
use super::closing::Closing;
use super::edits::{Edits, Given};
use super::exchange::{Exchange, Reducer};
use super::intake::Intake;
use super::loss_scale::Scaling;
use super::{Gradients, View};
use crate::params::{Entry, Inventory};
use crate::support::warn;
use crate::tape::{Backward, Listener, Recording};
use crate::telemetry::{Activity, Meter};
use crate::tensor::{are_clones, widen};
use crate::{Error, ProcessGroup, ReduceOp, Result};

pub(super) struct MicroBatch {
    group: ProcessGroup,
    inventory: Arc<Inventory>,
    meter: Arc<Meter>,
    weight: f64,
    state: State,
    view: View,
    /// The number of `backward()` calls that have ended.
    backwards: usize,
    /// Whether any has, counting those that reached only sharded parameters.
    pub(super) has_run_backward: bool,
    /// By entry, whether a backward has given it a gradient through the taps.
    got_gradient: Vec<bool>,
    /// By entry, whether its gradient may have grown after the end of a backward's taps.
    bypassed: Vec<bool>,
    /// By entry, what the last backward gave to the closure, if edits are reported.
    given: Vec<Option<Given>>,
    pub(super) intake: Intake,
    /// Under `View::Own`, the step's averages.
    averages: Gradients,
}

/// An earlier micro-batch stays in the first state. The last goes back and forth between the next
/// two, once for each backward. Either can fail at any time.
#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
pub(super) enum State {
    /// All there is to a step on one rank. The gradients are handed on as they are.
    Alone,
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
    Alone,
    Accumulated(Accumulated, Edits),
    Closing(Closing),
}

impl Listener for MicroBatch {
    fn on_gradient(&mut self, backward: &mut Backward) {
        if let Err(error) = self.intake.ensure_scaled(self.group.rank()) {
            self.attempt::<()>(|_| Err(error));
        }
        self.attempt(|this| match this.exchange(backward)? {
            // Between two collectives, the ranks would launch different numbers of buckets.
            Some((_, exchange)) if !backward.recording.has_collectives_ahead() => {
                let full = exchange.full_buckets(backward);
                this.launch(full, backward)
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
            return leaves.for_each(|(index, entry)| drop(backward.give(index, entry.zeros())));
        };
        for (entry, gradient) in gradients.into_iter().enumerate() {
            self.bypassed[entry] |= bypassed[entry];
            if let Some(gradient) = gradient {
                self.got_gradient[entry] = true;
                let is_kept = self.view != View::Loop || self.intake.scaling.is_some();
                let flat = is_kept.then(|| gradient.clone());
                let both = flat.zip(backward.give(entry, gradient));
                self.given[entry] = both.map(|(flat, shaped)| Given { flat, shaped });
                if let Some((scaling, given)) =
                    (self.intake.scaling.as_mut()).zip(self.given[entry].as_ref())
                {
                    scaling.note_given(self.inventory.entries[entry].id, given);
                }
            }
        }
        self.backwards += 1;
        self.has_run_backward = true;
    }
}

impl MicroBatch {
    pub(super) fn new(
        group: &ProcessGroup,
        inventory: &Arc<Inventory>,
        weight: f64,
        (mut state, view): (State, View),
        scaling: Option<Scaling>,
    ) -> Self {
        let entries = inventory.entries.len();
        if let State::Computing(Reducer { accumulated, .. }) = &mut state
            && view.is_own()
        {
            // The sum leaves during backward, in the hope that the closure will edit nothing.
            accumulated.caught = vec![accumulated.returned.clone()];
        }
        Self {
            group: group.clone(),
            inventory: inventory.clone(),
            meter: Meter::of(group),
            weight,
            state,
            view,
            backwards: 0,
            has_run_backward: false,
            got_gradient: vec![false; entries],
            bypassed: vec![false; entries],
            given: vec![None; entries],
            intake: Intake::new(if view.is_own() { entries } else { 0 }, scaling),
            averages: Vec::new(),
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
            State::Alone | State::Accumulating(_) => work(self),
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

    /// Launches buckets until `count` are.
    fn launch(&mut self, count: usize, backward: &mut Backward) -> Result<()> {
        match &mut self.state {
            State::Exchanging(reducer, exchange) => {
                exchange.launch(reducer, count, |entry| self.intake.send(backward, entry))
            }
            _ => Ok(()),
        }
    }

    /// The gradients that `backward` returns: this rank's own, or the average over all. Also
    /// gives the entries that bypassed the taps.
    fn reduce(&mut self, backward: &mut Backward) -> Result<(Gradients, Vec<bool>)> {
        let bypassed = backward.bypassed();
        let state = self.take_state();
        let take = |entry| self.intake.take(backward, entry);
        let take_all = || (0..bypassed.len()).map(take).collect();
        match state {
            State::Alone => {
                self.state = State::Alone;
                Ok((take_all(), bypassed))
            }
            State::Accumulating(mut so_far) => {
                let gradients: Gradients = take_all();
                if !self.view.is_own() {
                    so_far.add_caught(self.backwards, &gradients, &bypassed, self.weight);
                }
                self.state = State::Accumulating(so_far);
                Ok((gradients, bypassed))
            }
            State::Exchanging(mut reducer, exchange) => {
                let take = |entry| self.intake.send(backward, entry);
                let reduced =
                    (self.meter).waiting(|| exchange.finish(&mut reducer, &bypassed, take));
                self.state = State::Computing(reducer);
                let (mut gradients, bypassed) = reduced?;
                if self.view.is_own() {
                    self.averages = gradients;
                    gradients = self.intake.take_sent();
                }
                Ok((gradients, bypassed))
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
                this.launch(full[0] as usize, backward)?;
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
            State::Alone => {
                self.find_bypassed(recording, gradients, true);
                Outcome::Alone
            }
            State::Accumulating(so_far) if self.view.is_own() => {
                self.find_bypassed(recording, gradients, true);
                Outcome::Accumulated(so_far, self.edits(gradients))
            }
            State::Accumulating(mut so_far) => {
                self.find_bypassed(recording, gradients, false);
                let bypassed = self.inventory.leaves().filter(|it| self.bypassed[it.0]);
                so_far.end_micro_batch(bypassed, gradients, self.weight);
                let edits = match self.view {
                    View::Sharded => self.edits_to_tapped(gradients),
                    _ => Edits::none(&self.inventory),
                };
                Outcome::Accumulated(so_far, edits)
            }
            State::Computing(reducer) => {
                let is_whole_step = self.view.is_own() || reducer.factor_of_last_exchange() == 1.0;
                self.find_bypassed(recording, gradients, is_whole_step);
                Outcome::Closing(Closing {
                    reducer,
                    backwards: self.backwards,
                    bypassed: self.bypassed.clone(),
                    first_uses: recording.first_uses().to_vec(),
                    edits: self.edits(gradients),
                    averages: (self.view.is_own()).then(|| std::mem::take(&mut self.averages)),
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

    fn edits(&mut self, returned: &GradientsParams) -> Edits {
        if self.view.is_own() && self.weight == 0.0 {
            return Edits::none(&self.inventory);
        }
        let given = std::mem::take(&mut self.given);
        let mut edits = Edits::find(&self.inventory, (&self.got_gradient, &given), returned);
        // If its gradients are not finite, neither is the average. Otherwise the closure may have
        // judged them by values that the average does not have.
        if self.view.is_own() && !edits.dropped.is_empty() {
            let given = given.into_iter().flatten();
            let sums = given
                .map(|it| widen(it.flat).sum())
                .reduce(|a, b| a.clone() + b.cast(a.dtype()));
            edits.has_replaced |=
                sums.is_some_and(|it| it.try_into_scalar::<f64>().is_ok_and(f64::is_finite));
        }
        // The closure has chosen among the gradients of several, or combined them.
        edits.has_replaced |= self.backwards > 1;
        edits.has_replaced &= self.view != View::Loop;
        edits
    }

    /// Counts any change, but to a gradient that bypassed the taps: there the returned one is used.
    fn edits_to_tapped(&self, returned: &GradientsParams) -> Edits {
        let mut tapped = self.inventory.leaves().filter(|it| !self.bypassed[it.0]);
        let is_edited = |(index, entry): (usize, &Entry)| {
            let found = entry.tensor.gradient(returned, entry.id);
            let is_as_given =
                |it: &Given| found.is_some_and(|found| are_clones(&found, &it.shaped));
            !self.given[index].as_ref().is_none_or(is_as_given)
        };
        Edits {
            has_replaced: self.backwards > 1 || tapped.any(is_edited),
            ..Edits::none(&self.inventory)
        }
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
                self.bypassed[index] |= entry.tensor.gradient(gradients, entry.id).is_some();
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
