//! The one way by which a micro-batch takes this rank's own gradients from backward.

use burn::prelude::*;

use super::Gradients;
use super::loss_scale::Scaling;
use crate::tape::Backward;
use crate::{Error, Result};

pub(super) struct Intake {
    pub(super) scaling: Option<Scaling>,
    /// By entry, those that have left in buckets. It is empty unless the closure is to see them.
    sent: Gradients,
}

impl Intake {
    /// It has `room` to keep the gradients of so many entries.
    pub(super) fn new(room: usize, scaling: Option<Scaling>) -> Self {
        let sent = vec![None; room];
        Self { scaling, sent }
    }

    /// Fails in a backward that should have a loss scale, and has none.
    pub(super) fn ensure_scaled(&self, rank: usize) -> Result<()> {
        match self.scaling.as_ref().is_none_or(Scaling::has_begun) {
            true => Ok(()),
            false => Err(Error::Usage(format!(
                "rank {rank}: in f16, `loss.backward()` would lose small gradients: call \
                 `burn_ddp::backward(&loss, model)` on the step's thread, which scales the loss"
            ))),
        }
    }

    /// Removes the gradient of `entry` from `backward`.
    pub(super) fn take(&mut self, backward: &mut Backward, entry: usize) -> Option<Tensor<1>> {
        Some(self.unscale(backward.take(entry)?))
    }

    pub(super) fn unscale(&mut self, gradient: Tensor<1>) -> Tensor<1> {
        match &mut self.scaling {
            Some(scaling) => scaling.unscale(gradient),
            None => gradient,
        }
    }

    /// Like [`take`](Self::take), for a bucket.
    pub(super) fn send(&mut self, backward: &mut Backward, entry: usize) -> Option<Tensor<1>> {
        let gradient = self.take(backward, entry);
        if let Some(kept) = self.sent.get_mut(entry) {
            kept.clone_from(&gradient);
        }
        gradient
    }

    pub(super) fn take_sent(&mut self) -> Gradients {
        self.sent.iter_mut().map(Option::take).collect()
    }
}
