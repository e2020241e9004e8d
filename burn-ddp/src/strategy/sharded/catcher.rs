//! Holds each sharded gradient from its first tap until it can leave.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::optim::GradientsParams;
use burn::prelude::*;

use super::ShardedParam;
use super::pass::read_otherwise;
use super::schedule::Call;
use super::sequencer::Sequencer;
use crate::tensor::{are_clones, scaled, widen};
use crate::{Error, ProcessGroup, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// Evaluation, or the Learner's trial of its data. No gradient is sent.
    Look,
    Train {
        /// What this rank's gradients are multiplied by.
        factor: f64,
        /// Whether the closure gets at the gradients. It then finds a *marker* of infinities for
        /// each sharded one, so that any clipping or check of them acts, and is caught.
        marks: bool,
    },
}

pub(super) struct Catcher {
    params: Arc<[ShardedParam]>,
    purpose: Purpose,
    /// By parameter, the levels of its taps that have not run.
    waiting: Vec<Vec<usize>>,
    caught: BTreeMap<usize, Tensor<1>>,
    markers: BTreeMap<usize, DispatchTensor>,
    has_looked: bool,
    pub(super) has_sent: Vec<bool>,
}

impl Catcher {
    pub(super) fn new(params: &Arc<[ShardedParam]>, purpose: Purpose) -> Self {
        Self {
            params: params.clone(),
            purpose,
            waiting: vec![Vec::new(); params.len()],
            caught: BTreeMap::new(),
            markers: BTreeMap::new(),
            has_looked: false,
            has_sent: vec![false; params.len()],
        }
    }

    pub(super) fn expect(&mut self, index: usize, level: usize) {
        self.waiting[index].push(level);
    }

    pub(super) fn is_first_look(&mut self) -> bool {
        !std::mem::replace(&mut self.has_looked, true)
    }

    /// Returns the parameter's marker, if it is to get one now.
    pub(super) fn catch(
        &mut self,
        (index, level): (usize, usize),
        gradient: Tensor<1>,
    ) -> Option<DispatchTensor> {
        if let Some(at) = self.waiting[index].iter().rposition(|it| *it == level) {
            self.waiting[index].remove(at);
        }
        self.add(index, gradient);
        let marks = matches!(self.purpose, Purpose::Train { marks: true, .. });
        (marks && !self.markers.contains_key(&index)).then(|| {
            let marker = self.params[index].form.filled(f64::INFINITY);
            self.markers.entry(index).or_insert(marker).clone()
        })
    }

    /// Sends the gradients that cannot grow once backward has come down to `level`, or else all.
    pub(super) fn send(&mut self, sequencer: &mut Sequencer, level: Option<usize>) -> Result<()> {
        let Purpose::Train { factor, .. } = self.purpose else {
            return Ok(());
        };
        // A tap above that has not run belongs to an output that the loss does not depend on.
        let is_ahead = |tap: &usize| level.is_some_and(|level| *tap <= level);
        let can_grow = |index: usize| self.waiting[index].iter().any(is_ahead);
        for (index, gradient) in self.caught.extract_if(.., |index, _| !can_grow(*index)) {
            let counts = factor > 0.0;
            self.has_sent[index] |= counts;
            sequencer.run(
                Call::reduce(index),
                counts.then(|| scaled(gradient, factor)),
            )?;
        }
        Ok(())
    }

    /// A gradient that came around the taps is right only if the model `is_whole`.
    pub(super) fn take_returned(
        &mut self,
        group: &ProcessGroup,
        returned: &mut GradientsParams,
        is_whole: bool,
    ) -> Result<()> {
        for (index, param) in self.params.clone().iter().enumerate() {
            match (param.form.take_gradient(returned), self.markers.get(&index)) {
                (None, None) => {}
                (Some(found), Some(marker)) if are_clones(&found, marker) => {}
                (Some(found), None) if is_whole => {
                    self.add(index, widen(param.form.flatten(found)))
                }
                (Some(_), None) => return Err(read_otherwise(group, param)),
                (_, Some(_)) => return Err(edited(group, &format!("`{}`", param.path()))),
            }
        }
        Ok(())
    }

    fn add(&mut self, index: usize, gradient: Tensor<1>) {
        let earlier = self.caught.remove(&index);
        (self.caught).insert(index, earlier.into_iter().fold(gradient, Tensor::add));
    }
}

pub(super) fn edited(group: &ProcessGroup, what: &str) -> Error {
    Error::Usage(format!(
        "rank {}: the `TrainStep` changed or dropped the gradient of {what}, or read its weight \
         other than by `val()`. No rank of a sharded model has all gradients: return them as \
         backward gives them, and clip with `with_max_grad_norm` or in the optimizer",
        group.rank()
    ))
}

/// A gradient leaves during backward, before anything can tell whether it was meant for the update.
pub(crate) fn second_backward(group: &ProcessGroup) -> Error {
    Error::Usage(format!(
        "rank {}: a sharded model takes one `backward()` for each batch, and `Trainer::step` makes \
         that call itself. For the gradient of an input, run a `no_grad()` clone of the model",
        group.rank()
    ))
}
