//! The decorator: a backend extension that lets the autodiff back end record our nodes.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

#[cfg(feature = "cubecl")]
use burn::backend::Cube;
#[cfg(feature = "flex")]
use burn::backend::Flex;
use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::{BalancedCheckpointing, CheckpointStrategy};
use burn::backend::autodiff::ops::{Backward, NodeGuard, Ops, OpsKind};
use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, Backend, BackendTensor, DispatchKindConversion, DispatchTensor, TensorMetadata,
    backend_extension,
};
use burn::prelude::*;

use super::Gradients;
use super::leaf::{LeafSink, Probe};
use super::remade::Remake;

/// What a node of ours can do when backward reaches it. Tensors are flat and have no autodiff.
pub(super) trait Backprop {
    /// Takes the gradient of this node. Only a node that an ordinary operation used has one.
    fn take_gradient(&mut self) -> Tensor<1>;
    /// Adds `gradient` to that of the first parent.
    fn pass_on(&mut self, gradient: Tensor<1>);
    /// Adds `gradient`, in the shape that it has, to that of parent number `parent`, if that is
    /// tracked.
    fn pass_to(&mut self, parent: usize, gradient: DispatchTensor);
    /// All gradients of this backward so far.
    fn gradients(&mut self) -> &mut Gradients;
}

/// What backward calls when it reaches a node of ours.
#[derive(Clone)]
pub(super) struct Callback(Arc<CallbackFn>);
type CallbackFn = dyn Fn(&mut dyn Backprop) + Send + Sync;

impl Callback {
    pub(super) fn new(on_backward: impl Fn(&mut dyn Backprop) + Send + Sync + 'static) -> Self {
        Self(Arc::new(on_backward))
    }
}

impl fmt::Debug for Callback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Callback")
    }
}

/// The default bodies serve back ends without autodiff, where there is nothing to record.
#[backend_extension(
    Flex: cfg(feature = "flex"),
    Cube: cfg(feature = "cubecl"),
    Autodiff,
)]
pub(super) trait Decorator: Backend {
    fn record(
        value: FloatTensor<Self>,
        first: FloatTensor<Self>,
        second: FloatTensor<Self>,
        callback: Callback,
    ) -> FloatTensor<Self> {
        drop((first, second, callback));
        value
    }

    fn record_anchored(
        value: FloatTensor<Self>,
        root: FloatTensor<Self>,
        rung: FloatTensor<Self>,
        on_anchor: Callback,
        callback: Callback,
    ) -> FloatTensor<Self> {
        drop((root, rung, on_anchor, callback));
        value
    }

    fn record_remade(
        value: FloatTensor<Self>,
        first: FloatTensor<Self>,
        second: FloatTensor<Self>,
        third: FloatTensor<Self>,
        rung: FloatTensor<Self>,
        callbacks: (Remake, Callback),
    ) -> FloatTensor<Self> {
        drop((first, second, third, rung, callbacks));
        value
    }

    fn probe(
        chain: FloatTensor<Self>,
        leaf: FloatTensor<Self>,
        is_last: bool,
        sink: LeafSink,
    ) -> FloatTensor<Self> {
        drop((leaf, is_last, sink));
        chain
    }

    fn node_id(tensor: FloatTensor<Self>) -> Option<u64> {
        drop(tensor);
        None
    }

    fn is_made_from(tensor: FloatTensor<Self>, leaf: u64) -> bool {
        drop((tensor, leaf));
        false
    }
}

#[cfg(feature = "flex")]
impl Decorator for Flex {}
#[cfg(feature = "cubecl")]
impl Decorator for Cube {}

impl<B: Backend, C: CheckpointStrategy> Decorator for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn record(
        value: FloatTensor<Self>,
        first: FloatTensor<Self>,
        second: FloatTensor<Self>,
        callback: Callback,
    ) -> FloatTensor<Self> {
        let parents = [first.node(), second.node()];
        add_node::<B, C, _, _>(Recorded, parents, callback, value)
    }

    fn record_anchored(
        value: FloatTensor<Self>,
        root: FloatTensor<Self>,
        rung: FloatTensor<Self>,
        on_anchor: Callback,
        callback: Callback,
    ) -> FloatTensor<Self> {
        // With a leaf of its own, the node is in a graph of its own until it is used. So recording it
        // never waits for the lock that a running backward holds.
        let root = Self::float_detach(root);
        let anchor = add_node::<B, C, _, _>(Recorded, [root.node()], on_anchor, root);
        add_node::<B, C, _, _>(Recorded, [anchor.node(), rung.node()], callback, value)
    }

    fn record_remade(
        value: FloatTensor<Self>,
        first: FloatTensor<Self>,
        second: FloatTensor<Self>,
        third: FloatTensor<Self>,
        rung: FloatTensor<Self>,
        (remake, callback): (Remake, Callback),
    ) -> FloatTensor<Self> {
        let parents = [&first, &second, &third, &rung];
        // Only this strategy drops a value, and it is ours to name for one node on any device.
        let node = (Recorded.prepare::<BalancedCheckpointing>(parents.map(|it| it.node())))
            .memory_bound()
            .retro_forward(remake.on::<B>())
            // An untracked one here would make the tape keep the value.
            .parents(parents.into_iter().filter(|it| it.is_tracked()));
        match node.stateful() {
            OpsKind::Tracked(node) => node.finish(callback, value.into_primitive()),
            OpsKind::UnTracked(node) => node.finish(value.into_primitive()),
        }
    }

    fn probe(
        chain: FloatTensor<Self>,
        leaf: FloatTensor<Self>,
        is_last: bool,
        sink: LeafSink,
    ) -> FloatTensor<Self> {
        let Some(leaves) = sink.batch(leaf, is_last) else {
            return chain;
        };
        let parents = std::array::from_fn(|index| leaves.get(index).unwrap_or(&chain).node());
        add_node::<B, C, _, _>(Probe, parents, (leaves, sink), chain)
    }

    fn node_id(tensor: FloatTensor<Self>) -> Option<u64> {
        Some(tensor.id().value)
    }

    /// Whether one operation on `leaf` alone made `tensor`. Before backward, Burn shows a node's
    /// parents only as text. Should that change, the answer is no, which costs speed.
    fn is_made_from(tensor: FloatTensor<Self>, leaf: u64) -> bool {
        let parent = format!("Parent {{ id: NodeId {{ value: {leaf} }}, is_leaf: true }}");
        let start = format!("NodeGuard {{ node: Node {{ parents: [{parent}], order: 1,");
        format!("{:?}", tensor.node()).starts_with(&start)
    }
}

/// Gives `value` a new node, which runs `step` on `state` in backward.
fn add_node<B: Backend, C: CheckpointStrategy, S: Backward<B, N>, const N: usize>(
    step: S,
    parents: [NodeGuard; N],
    state: S::State,
    value: FloatTensor<Autodiff<B>>,
) -> FloatTensor<Autodiff<B>> {
    match step.prepare::<C>(parents).compute_bound().stateful() {
        OpsKind::Tracked(node) => node.finish(state, value.into_primitive()),
        OpsKind::UnTracked(node) => node.finish(value.into_primitive()),
    }
}

#[derive(Debug)]
struct Recorded;

impl<B: Backend, const N: usize> Backward<B, N> for Recorded
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = Callback;

    fn backward(self, ops: Ops<Callback, N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        (ops.state.0)(&mut Reached::<B, N> {
            first_parent: ops.parents[0].as_ref().map(|parent| parent.id),
            ops: &ops,
            gradients,
            backend: PhantomData,
        });
    }
}

struct Reached<'a, B, const N: usize> {
    ops: &'a Ops<Callback, N>,
    first_parent: Option<NodeId>,
    gradients: &'a mut Gradients,
    backend: PhantomData<B>,
}

impl<B: Backend, const N: usize> Backprop for Reached<'_, B, N>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn take_gradient(&mut self) -> Tensor<1> {
        into_flat::<B>(self.gradients.consume::<B>(&self.ops.node))
    }

    fn pass_on(&mut self, gradient: Tensor<1>) {
        if let Some(parent) = self.first_parent {
            self.gradients
                .register::<B>(parent, from_flat::<B>(gradient));
        }
    }

    fn pass_to(&mut self, parent: usize, gradient: DispatchTensor) {
        if let Some(parent) = &self.ops.parents[parent] {
            (self.gradients).register::<B>(parent.id, on_backend::<B>(gradient));
        }
    }

    fn gradients(&mut self) -> &mut Gradients {
        self.gradients
    }
}

pub(super) fn into_flat<B: Backend>(tensor: FloatTensor<B>) -> Tensor<1>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    let flat = Shape::new([tensor.shape().num_elements()]);
    let tensor = BackendTensor::Float(B::float_reshape(tensor, flat));
    Tensor::from_dispatch(DispatchTensor::from_backend(tensor))
}

/// Callers make sure that `tensor` is on the model's device and has no autodiff.
pub(super) fn from_flat<B: Backend>(tensor: Tensor<1>) -> FloatTensor<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    on_backend::<B>(tensor.into_dispatch())
}

/// As [`from_flat`], for any shape.
pub(super) fn on_backend<B: Backend>(tensor: DispatchTensor) -> FloatTensor<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    DispatchTensor::try_into_backend(tensor)
        .expect("a gradient stays on the back end that made it")
        .float()
}
