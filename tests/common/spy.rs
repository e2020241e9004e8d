//! Watching the order of events: what is sent, and how far backward has come.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

#[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm", feature = "cpu"))]
use burn::backend::Cube;
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, Dispatch, Flex, backend_extension};
use burn::prelude::*;
use burn_ddp::{HostGroup, Pending, ProcessGroup, ReduceOp, Result, Transport};

use super::DEADLINE;

/// A transport that notes the all-reduces that pass through it.
#[derive(Debug)]
pub struct Spy {
    inner: Arc<dyn Transport>,
    launched: Mutex<Vec<Watched>>,
}

impl Spy {
    pub fn on(group: ProcessGroup) -> (ProcessGroup, Arc<Self>) {
        let spy = Arc::new(Self {
            inner: group.transport().clone(),
            launched: Mutex::default(),
        });
        (group.with_transport(spy.clone()), spy)
    }

    /// The number of all-reduces since the last [`reset`](Self::reset).
    pub fn launched(&self) -> usize {
        self.launched.lock().unwrap().len()
    }

    pub fn reset(&self) {
        self.launched.lock().unwrap().clear();
    }

    /// Whether the first all-reduce is launched, and completes while this thread stands still.
    pub fn first_completes(&self) -> bool {
        let Some(first) = self.launched.lock().unwrap().first().cloned() else {
            return false;
        };
        let deadline = Instant::now() + DEADLINE / 2;
        while !first.is_done() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        first.is_done()
    }
}

impl Transport for Spy {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn all_reduce(&self, label: &str, tensor: Tensor<1>, op: ReduceOp) -> Box<dyn Pending> {
        let pending = self.inner.all_reduce(label, tensor, op);
        let watched = Watched(Arc::new(Mutex::new(Some(pending))));
        self.launched.lock().unwrap().push(watched.clone());
        Box::new(watched)
    }

    fn broadcast(&self, label: &str, tensor: Tensor<1>, root: usize) -> Box<dyn Pending> {
        self.inner.broadcast(label, tensor, root)
    }

    fn all_gather(&self, label: &str, tensor: Tensor<1>) -> Box<dyn Pending> {
        self.inner.all_gather(label, tensor)
    }

    fn reduce_scatter(&self, label: &str, tensor: Tensor<1>, op: ReduceOp) -> Box<dyn Pending> {
        self.inner.reduce_scatter(label, tensor, op)
    }

    fn bytes_sent(&self) -> u64 {
        self.inner.bytes_sent()
    }

    fn regroup(&self) -> Result<()> {
        self.inner.regroup()
    }

    fn subgroup(&self, members: &HostGroup) -> Result<Arc<dyn Transport>> {
        self.inner.subgroup(members)
    }
}

#[derive(Clone)]
struct Watched(Arc<Mutex<Option<Box<dyn Pending>>>>);

impl Pending for Watched {
    fn is_done(&self) -> bool {
        let pending = self.0.lock().unwrap();
        pending.as_ref().is_none_or(|pending| pending.is_done())
    }

    fn wait(self: Box<Self>) -> Result<Tensor<1>> {
        let pending = self.0.lock().unwrap().take();
        pending.unwrap().wait()
    }
}

impl fmt::Debug for Watched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Watched")
    }
}

/// An identity. Backward calls `action` before it goes on to whatever made `tensor`.
pub fn on_backward<const D: usize>(
    tensor: Tensor<D>,
    action: impl Fn() + Send + Sync + 'static,
) -> Tensor<D> {
    let action = Action(Arc::new(action));
    Tensor::from_dispatch(Dispatch::tripwire(tensor.into_dispatch(), action))
}

#[derive(Clone)]
struct Action(Arc<dyn Fn() + Send + Sync>);

impl fmt::Debug for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Action")
    }
}

#[backend_extension(
    Flex,
    Cube: cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm", feature = "cpu")),
    Autodiff,
)]
trait Tripwire: Backend {
    fn tripwire(tensor: FloatTensor<Self>, action: Action) -> FloatTensor<Self> {
        drop(action);
        tensor
    }
}

impl Tripwire for Flex {}
#[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm", feature = "cpu"))]
impl Tripwire for Cube {}

impl<B: Backend, C: CheckpointStrategy> Tripwire for Autodiff<B, C> {
    fn tripwire(tensor: FloatTensor<Self>, action: Action) -> FloatTensor<Self> {
        let node = Backward::<B, 1>::prepare::<C>(Tripped, [tensor.node()]);
        match node.compute_bound().stateful() {
            OpsKind::Tracked(node) => node.finish(action, tensor.into_primitive()),
            OpsKind::UnTracked(node) => node.finish(tensor.into_primitive()),
        }
    }
}

#[derive(Debug)]
struct Tripped;

impl<B: Backend> Backward<B, 1> for Tripped {
    type State = Action;

    fn backward(self, ops: Ops<Action, 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        (ops.state.0)();
        let gradient = gradients.consume::<B>(&ops.node);
        if let [Some(parent)] = ops.parents {
            gradients.register::<B>(parent.id, gradient);
        }
    }
}
