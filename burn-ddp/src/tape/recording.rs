//! What the taps of a micro-batch have seen, as their listener may ask about it.

use std::time::Instant;

use burn::prelude::*;

use super::Gradients;
use super::leaf::Leaf;
use super::uses::Uses;
use crate::tensor::sum;

/// What the taps have seen. An *entry* is a tensor's place in the list that they were made from.
pub(crate) struct Recording {
    pub(super) leaves: Vec<Option<Leaf>>,
    pub(super) uses: Uses,
    /// By entry, the sum of what its taps have caught and nobody has taken.
    pub(super) caught: Vec<Option<Tensor<1>>>,
    /// `None` outside a backward.
    pub(super) pass: Option<Pass>,
}

/// How far the backward under way has come.
#[derive(Default)]
pub(super) struct Pass {
    /// When its first tap ran, and the level of its latest.
    pub(super) taps: Option<(Instant, usize)>,
    /// The anchors whose tap or collective has run, and which have yet to run themselves.
    pub(super) open_anchors: usize,
}

/// A backward that is under way. Gradients are flat, and have no autodiff.
pub(crate) struct Backward<'a> {
    pub(crate) recording: &'a mut Recording,
    gradients: &'a mut Gradients,
}

impl Recording {
    /// By entry, the number of uses before its first, or [`NEVER_USED`](super::NEVER_USED).
    pub(crate) fn first_uses(&self) -> &[u32] {
        self.uses.first()
    }

    /// Whether a backward has yet to reach a collective that forward recorded.
    pub(crate) fn has_collectives_ahead(&self) -> bool {
        self.uses.collectives_ahead > 0
    }

    /// Whether an operation from before the micro-batch may have added to the gradient of `entry`.
    /// The answer holds only until somebody else clones or drops that parameter.
    pub(crate) fn met_older_graph(&self, entry: usize) -> bool {
        (self.leaves[entry].as_ref()).is_some_and(Leaf::met_older_graph)
    }
}

impl<'a> Backward<'a> {
    pub(super) fn new(recording: &'a mut Recording, gradients: &'a mut Gradients) -> Self {
        Self {
            recording,
            gradients,
        }
    }

    /// When the first tap ran.
    pub(crate) fn started_at(&self) -> Option<Instant> {
        Some(self.recording.pass.as_ref()?.taps?.0)
    }

    /// Whether this backward can add nothing more to the gradient of `entry`.
    pub(crate) fn is_complete(&self, entry: usize) -> bool {
        let Recording { leaves, uses, .. } = &*self.recording;
        let taps = self.recording.pass.as_ref().and_then(|pass| pass.taps);
        uses.is_complete(entry, taps.map_or(usize::MAX, |(_, level)| level))
            && !leaves[entry].as_ref().is_some_and(Leaf::is_bypassed)
    }

    /// At the end of backward: by entry, whether its gradient may yet grow by bypassing the taps.
    pub(crate) fn bypassed(&self) -> Vec<bool> {
        let leaves = &self.recording.leaves;
        // A graph from before the micro-batch may reach any leaf.
        let met_older_graph = leaves.iter().flatten().any(Leaf::met_older_graph);
        let is_bypassed = |leaf: &Leaf| met_older_graph || leaf.is_bypassed();
        let flags = leaves.iter().map(|it| it.as_ref().is_some_and(is_bypassed));
        flags.collect()
    }

    /// Removes the gradient of `entry` so far: what its taps caught, and what bypassed them.
    pub(crate) fn take(&mut self, entry: usize) -> Option<Tensor<1>> {
        let bypassed = (self.recording.leaves[entry].as_ref()?.node).take(self.gradients);
        sum(self.recording.caught[entry].take(), bypassed)
    }

    /// Adds to the gradient that `backward()` will return for `entry`.
    pub(crate) fn give(&mut self, entry: usize, gradient: Tensor<1>) {
        if let Some(leaf) = &self.recording.leaves[entry] {
            leaf.node.give(self.gradients, gradient);
        }
    }
}
