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
use burn_ddp_nccl::{
    Buffer, Collective as NcclCollective, Communicator, ElementType, Error as NcclError, Gpu, Work,
};

use super::host::{Collective, HostTransport};
use super::select::Connect;
use super::{DeviceQueue, Pending, Transport};
use crate::{Error, HostGroup, ReduceOp, Result};

/// NCCL on one rank's GPU, before it has peers.
#[derive(Clone, Debug)]
pub(super) struct Nccl {
    gpu: Gpu,
    /// The same GPU, as Burn names it.
    device: Device,
    lend: fn(&Gpu, Tensor<1>, ElementType, Ordering) -> Result<Loan>,
}

/// How a collective comes after the kernels that write its input.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ordering {
    ByEvent,
    /// For debugging.
    ByWaiting,
}

/// A tensor's memory, for NCCL to overwrite.
struct Loan {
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
    ) -> Result<Result<Arc<dyn Transport>, String>> {
        match Communicator::new(peers, &self.gpu) {
            Ok(communicator) => Ok(Ok(Arc::new(NcclTransport(Arc::new(Connection {
                communicator,
                nccl: self.clone(),
                ordering: match must_wait {
                    true => Ordering::ByWaiting,
                    false => Ordering::ByEvent,
                },
                host: HostTransport::new(peers),
                peers: peers.clone(),
            }))))),
            Err(NcclError::Unavailable(why)) => Ok(Err(why)),
            Err(error) => Err(convert(error)),
        }
    }
}

/// Serves one generation of a group.
#[derive(Debug)]
struct NcclTransport(Arc<Connection>);

#[derive(Debug)]
struct Connection {
    communicator: Communicator,
    nccl: Nccl,
    ordering: Ordering,
    host: HostTransport,
    peers: HostGroup,
}

impl NcclTransport {
    fn start(&self, label: &str, tensor: Tensor<1>, call: Collective) -> Box<dyn Pending> {
        let nccl = &self.0.communicator;
        self.0
            .start(label, tensor, call, None, |buffer| match call {
                Collective::AllReduce(op) => nccl.all_reduce(label, buffer, op),
                Collective::Broadcast(root) => nccl.broadcast(label, buffer, root),
                Collective::AllGather => nccl.all_gather(label, buffer),
                Collective::ReduceScatter(op) => nccl.reduce_scatter(label, buffer, op),
            })
    }
}

impl Connection {
    fn start(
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
            return call.start(&self.host, label, tensor);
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
        let Loan { buffer, reclaim } = match loan {
            Ok(loan) => loan,
            Err(error) => {
                self.peers.abort(&error.to_string());
                return Box::new(Refused(error));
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

impl DeviceQueue for Connection {
    fn enqueue(&self, label: &str, tensor: Tensor<1>, call: Collective) -> Box<dyn Pending> {
        let collective = match call {
            Collective::AllReduce(op) => NcclCollective::AllReduce(op),
            Collective::Broadcast(root) => NcclCollective::Broadcast { root },
            Collective::AllGather => NcclCollective::AllGather,
            Collective::ReduceScatter(op) => NcclCollective::ReduceScatter(op),
        };
        let issue = |buffer| self.communicator.enqueue(label, collective, buffer);
        self.start(label, tensor, call, Some(StreamId::current()), issue)
    }

    fn commit(&self) -> Result<()> {
        self.communicator.commit().map_err(convert)
    }

    fn synchronize(&self) -> Result<()> {
        self.communicator.synchronize().map_err(convert)
    }
}

impl Transport for NcclTransport {
    fn name(&self) -> &str {
        super::select::NCCL
    }

    fn all_reduce(&self, label: &str, tensor: Tensor<1>, op: ReduceOp) -> Box<dyn Pending> {
        self.start(label, tensor, Collective::AllReduce(op))
    }

    fn broadcast(&self, label: &str, tensor: Tensor<1>, root: usize) -> Box<dyn Pending> {
        self.start(label, tensor, Collective::Broadcast(root))
    }

    fn all_gather(&self, label: &str, tensor: Tensor<1>) -> Box<dyn Pending> {
        self.start(label, tensor, Collective::AllGather)
    }

    fn reduce_scatter(&self, label: &str, tensor: Tensor<1>, op: ReduceOp) -> Box<dyn Pending> {
        self.start(label, tensor, Collective::ReduceScatter(op))
    }

    fn bytes_sent(&self) -> u64 {
        self.0.communicator.bytes_sent()
    }

    /// The selection that holds this transport then replaces it.
    fn regroup(&self) -> Result<()> {
        Ok(self.0.peers.regroup()?)
    }

    fn subgroup(&self, members: &HostGroup) -> Result<Arc<dyn Transport>> {
        let must_wait = self.0.ordering == Ordering::ByWaiting;
        (self.0.nccl.connect(members, must_wait)?).map_err(Error::Transport)
    }

    fn device_queue(&self) -> Option<Arc<dyn DeviceQueue>> {
        (self.0.ordering == Ordering::ByEvent).then(|| self.0.clone() as _)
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

struct Refused(Error);

impl Pending for Refused {
    fn is_done(&self) -> bool {
        true
    }

    fn wait(self: Box<Self>) -> Result<Tensor<1>> {
        Err(self.0)
    }
}

/// NCCL's minimum and maximum skip a NaN, which [`ReduceOp`] promises to keep.
fn would_drop_nan(call: Collective) -> bool {
    let (Collective::AllReduce(op) | Collective::ReduceScatter(op)) = call else {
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
