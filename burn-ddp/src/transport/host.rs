//! The detach-then-copy transport, which serves every Burn device.

use std::sync::Arc;
use std::time::Instant;

use burn::prelude::*;
use burn::tensor::{DType, bf16, f16};
use burn_ddp_gloo::Work;

use super::{Pending, Transport};
use crate::{Error, HostGroup, ReduceOp, Result};

/// Copies to the host, communicates and copies back, all on the group's progress thread. A tensor
/// that is already in host memory, and that nobody else holds, is reduced in place.
#[derive(Debug)]
pub(crate) struct HostTransport {
    peers: HostGroup,
}

impl HostTransport {
    pub(crate) fn new(peers: &HostGroup) -> Self {
        Self {
            peers: peers.clone(),
        }
    }

    fn start(&self, label: &str, tensor: Tensor<1>, call: Collective) -> Box<dyn Pending> {
        let take = hand_over(tensor);
        let work = self.peers.labelled(label).submit(move |peers| {
            let result = take(peers).and_then(|tensor| call.run(peers, tensor));
            if let Err(error @ Error::Device(_)) = &result {
                peers.abort(&error.to_string());
            }
            Ok(result.map(|tensor| (tensor, Instant::now())))
        });
        Box::new(HostPending(work))
    }
}

impl Transport for HostTransport {
    fn name(&self) -> &str {
        super::select::HOST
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

    fn regroup(&self) -> Result<()> {
        Ok(self.peers.regroup()?)
    }

    fn subgroup(&self, members: &HostGroup) -> Result<Arc<dyn Transport>> {
        Ok(Arc::new(Self::new(members)))
    }
}

/// Takes a tensor on another thread, once it has been computed.
type Take = Box<dyn FnOnce(&HostGroup) -> Result<Tensor<1>> + Send>;

fn hand_over(tensor: Tensor<1>) -> Take {
    #[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
    if super::cube::is_on_gpu(&tensor) && tensor.dims() != [0] {
        use super::cube::{register, resolve, within_deadline, written};
        let launched = resolve(tensor).map(|tensor| (written(&tensor), tensor));
        return Box::new(move |peers| {
            let (wait, tensor) = launched?;
            within_deadline(peers, wait)?;
            Ok(register(tensor))
        });
    }
    Box::new(move |_| Ok(tensor))
}

struct HostPending(Work<Result<(Tensor<1>, Instant)>>);

impl Pending for HostPending {
    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    fn wait(self: Box<Self>) -> Result<Tensor<1>> {
        Ok(self.wait_timed()?.0)
    }

    fn wait_timed(self: Box<Self>) -> Result<(Tensor<1>, Instant)> {
        self.0.wait()?
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Collective {
    AllReduce(ReduceOp),
    Broadcast(usize),
    AllGather,
    ReduceScatter(ReduceOp),
}

impl Collective {
    /// Starts this collective on `transport`.
    pub(crate) fn start(
        self,
        transport: &dyn Transport,
        label: &str,
        tensor: Tensor<1>,
    ) -> Box<dyn Pending> {
        match self {
            Self::AllReduce(op) => transport.all_reduce(label, tensor, op),
            Self::Broadcast(root) => transport.broadcast(label, tensor, root),
            Self::AllGather => transport.all_gather(label, tensor),
            Self::ReduceScatter(op) => transport.reduce_scatter(label, tensor, op),
        }
    }

    fn run(self, peers: &HostGroup, tensor: Tensor<1>) -> Result<Tensor<1>> {
        let (device, dtype) = (tensor.device(), tensor.dtype());
        let data = self.run_on_host(peers, read(tensor)?)?;
        tracing::trace!(elements = data.num_elements(), "copy to the device");
        Ok(match dtype {
            // CubeCL cannot make this type from data.
            DType::Flex32 => Tensor::<1>::from_data(data, (&device, DType::F32)).cast(dtype),
            _ => Tensor::from_data(data, (&device, dtype)),
        })
    }

    /// Runs this collective on numbers in host memory. The result is flat if `data` is.
    pub(crate) fn run_on_host(self, peers: &HostGroup, data: TensorData) -> Result<TensorData> {
        match data.dtype() {
            DType::F64 => self.typed::<f64>(peers, data),
            DType::F32 => self.typed::<f32>(peers, data),
            DType::Flex32 => {
                let (bytes, shape, _) = data.into_parts();
                self.typed::<f32>(peers, TensorData::from_bytes(bytes, shape, DType::F32))
            }
            DType::F16 => self.typed::<f16>(peers, data),
            DType::BF16 => self.typed::<bf16>(peers, data),
            DType::I64 => self.typed::<i64>(peers, data),
            DType::I32 => self.typed::<i32>(peers, data),
            DType::I16 => self.typed::<i16>(peers, data),
            DType::I8 => self.typed::<i8>(peers, data),
            DType::U64 => self.typed::<u64>(peers, data),
            DType::U32 => self.typed::<u32>(peers, data),
            DType::U16 => self.typed::<u16>(peers, data),
            DType::U8 => self.typed::<u8>(peers, data),
            other => Err(Error::Usage(format!(
                "rank {} gave {self:?} a tensor of {other:?}: convert it to numbers first",
                peers.rank()
            ))),
        }
    }

    fn typed<T>(self, peers: &HostGroup, mut data: TensorData) -> Result<TensorData>
    where
        T: burn_ddp_gloo::Element + burn::tensor::Element,
    {
        let values: &mut [T] = match data.num_elements() {
            0 => &mut [], // an empty buffer need not be aligned
            _ => data
                .as_mut_slice()
                .map_err(|error| Error::Device(format!("cannot read a tensor: {error}")))?,
        };
        let resized = match self {
            Self::AllReduce(op) => return Ok(peers.all_reduce(values, op).map(|()| data)?),
            Self::Broadcast(root) => return Ok(peers.broadcast(values, root).map(|()| data)?),
            Self::AllGather => peers.all_gather(values)?,
            Self::ReduceScatter(op) => peers.reduce_scatter(values, op)?,
        };
        let len = resized.len();
        Ok(TensorData::new(resized, [len]))
    }
}

/// Copies a tensor to the host.
pub(crate) fn read<const D: usize, K: burn::tensor::kind::Basic>(
    tensor: Tensor<D, K>,
) -> Result<TensorData> {
    tracing::trace!(elements = tensor.shape().num_elements(), "copy to the host");
    tensor
        .try_into_data()
        .map_err(|error| Error::Device(format!("cannot copy a tensor from its device: {error}")))
}
