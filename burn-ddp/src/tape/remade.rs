//! A node whose value the tape does not keep: backward has it made again.
//!
//! Linear, matmul and convolution save an operand by its node. If that node is *memory-bound*, Burn
//! keeps its `RetroForward` in place of its value. Such a node must be tracked.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::retro_forward::RetroForward;
use burn::backend::autodiff::checkpoint::state::BackwardStates;
use burn::backend::{Backend, Dispatch, DispatchKindConversion, DispatchTensor};
use burn::prelude::*;

use super::ops::on_backend;
use super::{Callback, Decorator};

/// One value for each of a node's parents. Tensors may have any rank.
type Parents = [Option<DispatchTensor>; 3];

/// Returns `rung` as a tracked node. A backward that reaches it calls `on_end` when it is through.
pub(crate) fn anchored(rung: Tensor<1>, on_end: impl Fn() + Send + Sync + 'static) -> Tensor<1> {
    let (root, rung) = (rung.clone().detach().require_grad(), rung.into_dispatch());
    let (on_end, nothing) = (Callback::new(move |_| on_end()), Callback::new(|_| ()));
    let node = Dispatch::record_anchored(rung.clone(), root.into_dispatch(), rung, on_end, nothing);
    Tensor::from_dispatch(node)
}

/// Makes `value` a function of `parents`, which backward reaches at the depth of `rung` or before.
///
/// `remake` gives the value again, without autodiff. `backward` turns its flat gradient into the
/// parents' gradients, in their own shapes.
pub(crate) fn record_remade<const D: usize>(
    value: Tensor<D>,
    (parents, rung): (Parents, Tensor<1>),
    remake: impl Fn() -> Tensor<D> + Send + Sync + 'static,
    backward: impl Fn(Tensor<1>) -> Parents + Send + Sync + 'static,
) -> Tensor<D> {
    let rung = rung.into_dispatch();
    let [first, second, third] = parents.map(|it| it.unwrap_or_else(|| rung.clone()));
    let remake = Remake(Arc::new(move || remake().into_dispatch()));
    let callback = Callback::new(move |node| {
        for (parent, gradient) in backward(node.take_gradient()).into_iter().enumerate() {
            gradient.into_iter().for_each(|it| node.pass_to(parent, it));
        }
    });
    let (value, callbacks) = (value.into_dispatch(), (remake, callback));
    let node = Dispatch::record_remade(value, first, second, third, rung, callbacks);
    Tensor::from_dispatch(node)
}

#[derive(Clone)]
pub(super) struct Remake(Arc<dyn Fn() -> DispatchTensor + Send + Sync>);

impl Remake {
    pub(super) fn on<B: Backend>(self) -> impl RetroForward
    where
        DispatchTensor: DispatchKindConversion<B>,
    {
        RemakeOn::<B>(self, PhantomData)
    }
}

impl fmt::Debug for Remake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Remake")
    }
}

#[derive(Debug)]
struct RemakeOn<B>(Remake, PhantomData<B>);

impl<B: Backend> RetroForward for RemakeOn<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn forward(&self, states: &mut BackwardStates, node: NodeId) {
        states.save(node, on_backend::<B>((self.0.0)()));
    }
}
