//! The transport that works in place on CUDA device memory.

#[cfg(feature = "cuda")]
pub(super) mod cuda;
#[cfg(all(test, target_os = "linux", feature = "flex"))]
mod tests;

use std::sync::Arc;
use std::time::Instant;

use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp_nccl::{Buffer, Communicator, ElementType, Error as NcclError, Gpu, Work};

use super::host::{Collective, HostTransport};
use super::select::Connect;
use super::{Pending, Transport};
use crate::{Error, HostGroup, ReduceOp, Result};

/// NCCL on one rank's GPU, before it has peers.
#[derive(Clone, Debug)]
pub(super) struct Nccl {
    gpu: Gpu,
    /// The same GPU, as Burn names it.
    device: Device,
    lend: fn(&Gpu, Tensor<1>, ElementType) -> Result<Loan>,
}

/// A tensor's memory, for NCCL to overwrite.
struct Loan {
    buffer: Buffer,
    reclaim: Reclaim,
}

/// Makes a tensor of the buffer again, once the device has finished with it.
type Reclaim = Box<dyn FnOnce(Buffer) -> Result<Tensor<1>> + Send>;

impl Connect for Nccl {
    fn connect(&self, peers: &HostGroup) -> Result<Result<Arc<dyn Transport>, String>> {
        match Communicator::new(peers, &self.gpu) {
            Ok(communicator) => Ok(Ok(Arc::new(NcclTransport {
                communicator,
                nccl: self.clone(),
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
    peers: HostGroup,
}

impl NcclTransport {
    fn start(&self, label: &str, tensor: Tensor<1>, call: Collective) -> Box<dyn Pending> {
        let (home, [len]) = (tensor.device(), tensor.dims());
        let Some(element) = element_type(tensor.dtype()).filter(|_| len > 0) else {
            // There is no memory to point at, or no such type in NCCL. Calls are still compared.
            return call.start(&HostTransport::new(&self.peers), label, tensor);
        };
        let (rank, ranks) = (self.peers.rank(), self.peers.world_size());
        let tensor = tensor.to_device(&self.nccl.device);
        let tensor = match call {
            // In place, a rank's input lies at its own share of the output.
            Collective::AllGather => tensor.repeat_dim(0, ranks),
            _ => tensor,
        };
        let Loan { buffer, reclaim } = match (self.nccl.lend)(&self.nccl.gpu, tensor, element) {
            Ok(loan) => loan,
            Err(error) => {
                self.peers.abort(&error.to_string());
                return Box::new(Refused(error));
            }
        };
        let work = match call {
            Collective::AllReduce(op) => self.communicator.all_reduce(label, buffer, op),
            Collective::Broadcast(root) => self.communicator.broadcast(label, buffer, root),
            Collective::AllGather => self.communicator.all_gather(label, buffer),
            Collective::ReduceScatter(op) => self.communicator.reduce_scatter(label, buffer, op),
        };
        let share = len / ranks;
        let finish = move |buffer| {
            let result = match call {
                Collective::ReduceScatter(_) => reclaim(buffer)?.narrow(0, rank * share, share),
                _ => reclaim(buffer)?,
            };
            Ok(result.to_device(&home))
        };
        Box::new(NcclPending(work, Box::new(finish)))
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
        self.communicator.bytes_sent()
    }

    /// The selection that holds this transport then replaces it.
    fn regroup(&self) -> Result<()> {
        Ok(self.peers.regroup()?)
    }

    fn subgroup(&self, members: &HostGroup) -> Result<Arc<dyn Transport>> {
        self.nccl.connect(members)?.map_err(Error::Transport)
    }
}

struct NcclPending(Work, Reclaim);

impl Pending for NcclPending {
    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    fn wait(self: Box<Self>) -> Result<Tensor<1>> {
        Ok(self.wait_timed()?.0)
    }

    fn wait_timed(self: Box<Self>) -> Result<(Tensor<1>, Instant)> {
        let (buffer, ended) = self.0.wait_timed().map_err(convert)?;
        Ok(((self.1)(buffer)?, ended))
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
