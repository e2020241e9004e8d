//! Access to a parameter's own node, the leaf where Burn looks for its gradient.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex};

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, Backend, BackendTensor, Dispatch, DispatchKindConversion, DispatchTensor,
    TensorMetadata,
};
use burn::prelude::*;
use burn::tensor::DType;

use super::ops::{Decorator, from_flat, into_flat};
use super::{Gradients, autodiff_id};
use crate::support::lock;

/// A node on the tape costs far more than one more parent does.
const PROBE_PARENTS: usize = 32;

/// A trainable parameter, for the length of one micro-batch.
pub(super) struct Leaf {
    pub(super) node: Box<dyn Node>,
    /// How many held the node before forward. Each operation on it holds it until its backward.
    idle_references: usize,
    /// Its casts that have taps, by their ids. Backward never gets to them, and they are held so
    /// that Burn does not sweep them away, which would change the references.
    casts: Vec<(u64, DispatchTensor)>,
}

impl Leaf {
    /// Whether `tensor` is this leaf, whose id is `id`, in another element type. If so, the caller
    /// taps it.
    pub(super) fn adopt_cast<const D: usize>(&mut self, id: u64, tensor: &Tensor<D>) -> bool {
        let Some(own) = autodiff_id(tensor).filter(|_| tensor.dtype() != self.node.dtype()) else {
            return false;
        };
        if self.casts.iter().all(|(known, _)| *known != own) {
            // No other single operation changes the type.
            if !Dispatch::is_made_from(tensor.clone().into_dispatch(), id) {
                return false;
            }
            self.casts.push((own, tensor.clone().into_dispatch()));
            self.idle_references += 1;
        }
        true
    }

    /// Whether an operation that went around the taps may still add to this leaf's gradient.
    /// A clone that the user holds looks the same, which costs time and never correctness.
    pub(super) fn is_bypassed(&self) -> bool {
        self.node.references() > self.idle_references
    }

    /// Whether an operation that was recorded before the step has run since, and so may have added
    /// to this leaf's gradient. A clone that the user dropped looks the same.
    pub(super) fn met_older_graph(&self) -> bool {
        self.node.references() < self.idle_references
    }
}

/// Opens `parameters`, which are trainable leaves like `root`.
///
/// Burn shows a node only to a backward step, so this runs a backward that computes nothing.
pub(super) fn open_leaves(
    root: &Tensor<1>,
    parameters: impl Iterator<Item = DispatchTensor>,
) -> Vec<Leaf> {
    let sink = LeafSink::default();
    let mut chain = root.clone().into_dispatch();
    let mut parameters = parameters.peekable();
    while let Some(leaf) = parameters.next() {
        chain = Dispatch::probe(chain, leaf, parameters.peek().is_none(), sink.clone());
    }
    Tensor::<1>::from_dispatch(chain).backward();
    let nodes = std::mem::take(&mut lock(&sink.0).opened);
    let leaves = nodes.into_iter().rev().map(|node| Leaf {
        idle_references: node.references(),
        casts: Vec::new(),
        node,
    });
    leaves.collect()
}

/// A leaf's node, on any back end.
pub(super) trait Node: Send {
    fn references(&self) -> usize;
    fn dtype(&self) -> DType;
    /// Removes what backward has put on the leaf so far.
    fn take(&self, gradients: &mut Gradients) -> Option<Tensor<1>>;
    /// Adds a flat gradient to the leaf's, and returns it in the leaf's shape.
    fn give(&self, gradients: &mut Gradients, gradient: Tensor<1>) -> DispatchTensor;
}

struct TypedNode<B: Backend, N> {
    tensor: FloatTensor<Autodiff<B>>,
    node: Arc<N>,
}

impl<B: Backend, N: Send + Sync> Node for TypedNode<B, N>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn references(&self) -> usize {
        Arc::strong_count(&self.node)
    }

    fn dtype(&self) -> DType {
        self.tensor.dtype()
    }

    fn take(&self, gradients: &mut Gradients) -> Option<Tensor<1>> {
        gradients.remove::<B>(&self.tensor).map(into_flat::<B>)
    }

    fn give(&self, gradients: &mut Gradients, gradient: Tensor<1>) -> DispatchTensor {
        let gradient = B::float_reshape(from_flat::<B>(gradient), self.tensor.shape());
        gradients.register::<B>(self.tensor.id(), gradient.clone());
        DispatchTensor::from_backend(BackendTensor::Float(gradient))
    }
}

#[derive(Clone, Default)]
pub(super) struct LeafSink(Arc<Mutex<Probing>>);

#[derive(Default)]
struct Probing {
    /// The leaves that wait for the next probe, in a `Vec` of the back end's own tensors.
    waiting: Option<Box<dyn Any + Send>>,
    /// Last first.
    opened: Vec<Box<dyn Node>>,
}

impl LeafSink {
    /// Keeps `leaf` until there are enough for a probe, whose last parent is the probe before it.
    pub(super) fn batch<T: Send + 'static>(&self, leaf: T, is_last: bool) -> Option<Vec<T>> {
        let waiting = &mut lock(&self.0).waiting;
        let mut leaves: Box<Vec<T>> = waiting.take().map_or_else(Box::default, |earlier| {
            earlier
                .downcast()
                .expect("an inventory's leaves are on one device")
        });
        leaves.push(leaf);
        if is_last || leaves.len() == PROBE_PARENTS - 1 {
            return Some(*leaves);
        }
        *waiting = Some(leaves);
        None
    }
}

impl fmt::Debug for LeafSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LeafSink")
    }
}

#[derive(Debug)]
pub(super) struct Probe;

impl<B: Backend> Backward<B, PROBE_PARENTS> for Probe
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = (Vec<FloatTensor<Autodiff<B>>>, LeafSink);

    fn backward(
        self,
        ops: Ops<Self::State, PROBE_PARENTS>,
        _: &mut Gradients,
        _: &mut Checkpointer,
    ) {
        let (tensors, sink) = ops.state;
        let nodes = &mut lock(&sink.0).opened;
        for (tensor, node) in tensors.into_iter().zip(ops.parents).rev() {
            nodes.extend(node.map(|node| Box::new(TypedNode::<B, _> { tensor, node }) as _));
        }
    }
}
