//! The transport that works in place on CUDA device memory.

#[cfg(feature = "cuda")]
pub(super) mod cuda;
#[cfg(all(test, target_os = "linux", feature = "flex"))]
mod tests;

use std::sync::Arc;
use std::time::Instant;

use burn::backend::StreamId;
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp_nccl::{Buffer, Communicator, ElementType, Error as NcclError, Gpu, Work};

use super::host::HostTransport;
use super::select::Connect;
use super::{Connection, DeviceQueue, Failed, Pending};
use crate::{Collective, Error, HostGroup, ReduceOp, Result};

/// NCCL on one rank's GPU, before it has peers.
#[derive(Clone, Debug)]
pub(super) struct Nccl {
    gpu: Gpu,
    /// The same GPU, as Burn names it.
    device: Device,
    lend: fn(&Gpu, Tensor<1>, ElementType, Ordering) -> Result<LentMemory>,
}

/// How a collective comes after the kernels that write its input.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ordering {
    ByEvent,
    /// For debugging.
    ByWaiting,
}

/// A tensor's memory, for NCCL to overwrite.
struct LentMemory {
    buffer: Buffer,
    reclaim: Reclaim,
}

/// Makes a tensor of the buffer again, once later kernels will come after the collective.
type Reclaim = Box<dyn FnOnce(Buffer) -> Result<Tensor<1>> + Send>;

impl Connect for Nccl {
    fn connect(
        &self,
        peers: &HostGroup,
        must_wait: bool,
    ) -> Result<Result<Arc<dyn Connection>, String>> {
        match Communicator::with_trial(peers, &self.gpu) {
            Ok(communicator) => Ok(Ok(Arc::new(NcclTransport {
                communicator,
                nccl: self.clone(),
                ordering: match must_wait {
                    true => Ordering::ByWaiting,
                    false => Ordering::ByEvent,
                },
                host: HostTransport::new(peers),
                peers: peers.clone(),
            }))),
            Err(NcclError::Unavailable(why)) => Ok(Err(why)),
            Err(error) => Err(convert(error)),
        }
    }
}

/// Serves one generation of a group.
#[derive(Debug)]
struct NcclTransport {
    communicator: Communicator,
    nccl: Nccl,
    ordering: Ordering,
    host: HostTransport,
    peers: HostGroup,
}

impl NcclTransport {
    /// Lends the memory of `tensor` to NCCL, for the call that `issue` makes.
    fn run(
        &self,
        label: &str,
        tensor: Tensor<1>,
        call: Collective,
        enqueued_on: Option<StreamId>,
        issue: impl FnOnce(Buffer) -> Work,
    ) -> Box<dyn Pending> {
        let (home, [len]) = (tensor.device(), tensor.dims());
        let element = element_type(tensor.dtype());
        let Some(element) = element.filter(|_| len > 0 && !would_drop_nan(call)) else {
            // NCCL has no memory to point at, no such type, or the wrong result.
            return self.host.start(label, tensor, call);
        };
        let (rank, ranks) = (self.peers.rank(), self.peers.world_size());
        let tensor = match home == self.nccl.device {
            true => tensor,
            false => tensor.to_device(&self.nccl.device),
        };
        let tensor = match call {
            // In place, a rank's input lies at its own share of the output.
            Collective::AllGather => tensor.repeat_dim(0, ranks),
            _ => tensor,
        };
        let loan = (self.nccl.lend)(&self.nccl.gpu, tensor, element, self.ordering);
        let LentMemory { buffer, reclaim } = match loan {
            Ok(loan) => loan,
            Err(error) => {
                self.peers.abort(&error.to_string());
                return Box::new(Failed(error));
            }
        };
        let share = len / ranks;
        let finish = move |buffer| {
            let result = match call {
                Collective::ReduceScatter(_) => reclaim(buffer)?.narrow(0, rank * share, share),
                _ => reclaim(buffer)?,
            };
            Ok(result.to_device(&home))
        };
        Box::new(NcclPending {
            work: issue(buffer),
            enqueued_on,
            finish: Box::new(finish),
        })
    }
}

impl DeviceQueue for NcclTransport {
    fn enqueue(&self, label: &str, tensor: Tensor<1>, call: Collective) -> Box<dyn Pending> {
        let issue = |buffer| self.communicator.enqueue(label, call, buffer);
        self.run(label, tensor, call, Some(StreamId::current()), issue)
    }

    fn commit(&self) -> Result<()> {
        self.communicator.commit().map_err(convert)
    }

    fn synchronize(&self) -> Result<()> {
        self.communicator.synchronize().map_err(convert)
    }
}

impl Connection for NcclTransport {
    fn name(&self) -> &'static str {
        "nccl"
    }

    fn start(&self, label: &str, tensor: Tensor<1>, call: Collective) -> Box<dyn Pending> {
        let issue = |buffer| self.communicator.start(label, call, buffer);
        self.run(label, tensor, call, None, issue)
    }

    fn subgroup(&self, members: &HostGroup) -> Result<Arc<dyn Connection>> {
        let must_wait = self.ordering == Ordering::ByWaiting;
        (self.nccl.connect(members, must_wait)?).map_err(Error::Transport)
    }

    fn works_on_device(&self) -> bool {
        true
    }

    fn bytes_sent(&self) -> u64 {
        self.communicator.bytes_sent()
    }

    fn device_queue(self: Arc<Self>) -> Option<Arc<dyn DeviceQueue>> {
        (self.ordering == Ordering::ByEvent).then_some(self)
    }
}

struct NcclPending {
    work: Work,
    /// The one stream that the result can be given to before it is complete.
    enqueued_on: Option<StreamId>,
    finish: Reclaim,
}

impl Pending for NcclPending {
    fn is_done(&self) -> bool {
        self.work.is_done()
    }

    fn wait(self: Box<Self>) -> Result<Tensor<1>> {
        Ok(self.wait_timed()?.0)
    }

    fn wait_timed(self: Box<Self>) -> Result<(Tensor<1>, Instant)> {
        let outcome = match self.enqueued_on == Some(StreamId::current()) {
            true => self.work.wait_on_stream().map(|it| (it, Instant::now())),
            false => self.work.wait_timed(),
        };
        let (buffer, ended) = outcome.map_err(convert)?;
        Ok(((self.finish)(buffer)?, ended))
    }
}

/// NCCL's minimum and maximum skip a NaN, which [`ReduceOp`] promises to keep.
fn would_drop_nan(call: Collective) -> bool {
    use Collective::{AllReduce, Reduce, ReduceScatter};
    let (AllReduce(op) | ReduceScatter(op) | Reduce { op, .. }) = call else {
        return false;
    };
    matches!(op, ReduceOp::Min | ReduceOp::Max)
}

fn element_type(dtype: DType) -> Option<ElementType> {
    match dtype {
        DType::F64 => Some(ElementType::F64),
        DType::F32 | DType::Flex32 => Some(ElementType::F32),
        DType::F16 => Some(ElementType::F16),
        DType::BF16 => Some(ElementType::Bf16),
        _ => None,
    }
}

fn convert(error: NcclError) -> Error {
    match error {
        NcclError::Group(cause) => Error::Group(cause),
        NcclError::InvalidArgument(problem) => Error::Usage(problem),
        other => Error::Transport(other.to_string()),
    }
}
