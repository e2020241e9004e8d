//! How tensors travel between ranks.

mod built_in;
mod choice;
mod host;
#[cfg(any(feature = "cuda", all(test, target_os = "linux", feature = "flex")))]
mod nccl;
mod select;
#[cfg(feature = "cubecl")]
mod staging;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Instant;

use burn::prelude::*;

pub(super) use built_in::connect;
pub use choice::TransportChoice;
pub(super) use host::run_on_host;

use crate::{Collective, Error, HostGroup, ReduceOp, Result};

/// Collectives on flat float tensors without autodiff.
///
/// All ranks make the same calls in the same order. Each returns at once, and makes progress
/// without being waited on. A result has the input's device and element type, and the same bits on
/// every rank. `label` says what a call is for: ranks whose labels, lengths, types or operations
/// differ must all get an error.
pub trait Transport: Debug + Send + Sync {
    /// A short name for logs.
    fn name(&self) -> &str;

    /// Combines all ranks' tensors, element by element.
    fn all_reduce(&self, label: &str, tensor: Tensor<1>, op: ReduceOp) -> Box<dyn Pending>;

    /// Gives every rank the tensor of `root`.
    fn broadcast(&self, label: &str, tensor: Tensor<1>, root: usize) -> Box<dyn Pending>;

    /// Joins all ranks' tensors, in rank order.
    fn all_gather(&self, label: &str, tensor: Tensor<1>) -> Box<dyn Pending>;

    /// Combines all ranks' tensors and gives each rank its equal part of the result.
    fn reduce_scatter(&self, label: &str, tensor: Tensor<1>, op: ReduceOp) -> Box<dyn Pending>;

    /// Starts any collective. burn-ddp makes all its calls through this, which by default passes
    /// each on to the method of its name, and a reduction for one rank to `all_reduce`.
    fn start(&self, label: &str, tensor: Tensor<1>, call: Collective) -> Box<dyn Pending> {
        match call {
            Collective::AllReduce(op) | Collective::Reduce { op, .. } => {
                self.all_reduce(label, tensor, op)
            }
            Collective::Broadcast { root } => self.broadcast(label, tensor, root),
            Collective::AllGather => self.all_gather(label, tensor),
            Collective::ReduceScatter(op) => self.reduce_scatter(label, tensor, op),
            _ => Box::new(Failed(unsupported(self.name(), call))),
        }
    }

    /// Whether it works on a GPU's tensors where they lie, with no copy to the host. It is then
    /// given larger buckets. All ranks must answer alike. The default is for a transport that wraps
    /// the built-in one, and passes on no more than its name.
    fn works_on_device(&self) -> bool {
        self.name() == "nccl"
    }

    /// The bytes that this rank has sent other than through its [`HostGroup`].
    fn bytes_sent(&self) -> u64 {
        0
    }

    /// Forms the group's next generation from the ranks that are left or waiting to join.
    ///
    /// A joining process is inside [`ProcessGroup::new`](crate::ProcessGroup::new) meanwhile. To
    /// match its calls, a transport of your own keeps the one that it replaced, calls `regroup` on
    /// that, and then connects anew as it did at the start.
    fn regroup(&self) -> Result<()>;

    /// A transport of the same kind among `members`, each of which makes this call.
    fn subgroup(&self, members: &HostGroup) -> Result<Arc<dyn Transport>>;

    /// Only this crate's NCCL transport has one. Without it, a step makes the calls above.
    #[doc(hidden)]
    fn device_queue(&self) -> Option<Arc<dyn DeviceQueue>> {
        None
    }
}

/// One generation of a built-in transport. [`built_in`] makes a [`Transport`] of it.
trait Connection: Debug + Send + Sync {
    fn name(&self) -> &'static str;
    fn start(&self, label: &str, tensor: Tensor<1>, call: Collective) -> Box<dyn Pending>;
    fn subgroup(&self, members: &HostGroup) -> Result<Arc<dyn Connection>>;

    fn works_on_device(&self) -> bool {
        false
    }

    fn bytes_sent(&self) -> u64 {
        0
    }

    fn device_queue(self: Arc<Self>) -> Option<Arc<dyn DeviceQueue>> {
        None
    }
}

/// Collectives that are ordered against compute on the device, so that the host waits for neither
/// the device nor the other ranks. `comm/queue.rs` makes the checks that they leave out.
pub trait DeviceQueue: Send + Sync {
    /// Its `wait` gives a tensor at once, which later kernels of this thread see complete.
    fn enqueue(&self, label: &str, tensor: Tensor<1>, call: Collective) -> Box<dyn Pending>;

    /// From here on, the calls so far either give their results, or make reading the device fail.
    fn commit(&self) -> Result<()>;

    /// Waits until this rank's device has finished the calls so far.
    fn synchronize(&self) -> Result<()>;
}

/// A collective under way.
pub trait Pending: Send {
    /// Whether [`wait`](Self::wait) would return at once.
    fn is_done(&self) -> bool;

    /// Waits for the result, at most until the collective's deadline.
    fn wait(self: Box<Self>) -> Result<Tensor<1>>;

    /// Like [`wait`](Self::wait), and also says when the collective ended, for statistics. By
    /// default, that is taken to be when the wait does.
    fn wait_timed(self: Box<Self>) -> Result<(Tensor<1>, Instant)> {
        Ok((self.wait()?, Instant::now()))
    }
}

/// A collective that could not start.
struct Failed(Error);

impl Pending for Failed {
    fn is_done(&self) -> bool {
        true
    }

    fn wait(self: Box<Self>) -> Result<Tensor<1>> {
        Err(self.0)
    }
}

fn unsupported(transport: &str, call: Collective) -> Error {
    Error::Transport(format!("the {transport} transport has no {call}"))
}
