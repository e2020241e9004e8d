//! The decorator on the autodiff backend: nodes of our own on Burn's tape.
//!
//! Everything that depends on how the tape works is in this module, so that an upgrade of Burn
//! is local. The facts relied on: steps run by depth, deepest first; a node is one deeper than its
//! deepest parent, tracked or not; and a recorded operation holds a reference to each parent.

mod ladder;
mod leaf;
mod ops;

use burn::backend::Dispatch;
use burn::prelude::*;

pub(crate) use burn::backend::autodiff::grads::Gradients;
pub(crate) use ladder::Ladder;
pub(crate) use leaf::{Leaf, open_leaves};
use ops::Decorator;
pub(crate) use ops::{Backprop, Callback};

/// Records a node that has the value of `value`, but `parents` in place of its history.
/// Backward calls `on_backward` when it gets there.
pub(crate) fn record<const D: usize>(
    value: Tensor<D>,
    parents: (Tensor<1>, Tensor<1>),
    on_backward: impl Fn(&mut dyn Backprop) + Send + Sync + 'static,
) -> Tensor<D> {
    Tensor::from_dispatch(Dispatch::record(
        value.into_dispatch(),
        parents.0.into_dispatch(),
        parents.1.into_dispatch(),
        Callback::new(on_backward),
    ))
}

/// Makes nodes of depth 1, which run after all deeper ones. Each node that hangs from an anchor
/// has its own, because a backward consumes the nodes it runs and a step may hold several.
pub(crate) struct Anchors {
    /// The leaf that they all hang from.
    pub(crate) root: Tensor<1>,
    pub(crate) on_backward: Callback,
}

impl Anchors {
    /// Like [`record`], with a new anchor and `rung` as the parents.
    pub(crate) fn record<const D: usize>(
        &self,
        value: Tensor<D>,
        rung: Tensor<1>,
        on_backward: impl Fn(&mut dyn Backprop) + Send + Sync + 'static,
    ) -> Tensor<D> {
        Tensor::from_dispatch(Dispatch::record_anchored(
            value.into_dispatch(),
            self.root.clone().into_dispatch(),
            rung.into_dispatch(),
            self.on_backward.clone(),
            Callback::new(on_backward),
        ))
    }
}

/// The tensor's node on the tape, if it has autodiff. Clones share it, and nothing else does.
pub(crate) fn node_id<const D: usize>(tensor: &Tensor<D>) -> Option<u64> {
    (tensor.is_autodiff() && tensor.dtype().is_float())
        .then(|| Dispatch::node_id(tensor.clone().into_dispatch()))
        .flatten()
}
