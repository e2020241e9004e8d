//! The detach-then-copy transport, which serves every Burn device.

use std::sync::Arc;
use std::time::Instant;

use burn::prelude::*;
use burn::tensor::{DType, bf16, f16};
use burn_ddp_gloo::Work;

use super::{Pending, Transport};
use crate::{Error, HostGroup, ReduceOp, Result};

/// Communicates on the group's progress thread, which also waits for the copy from a GPU and starts
/// the copy back. A tensor that is in host memory, and that nobody else holds, is reduced in place.
#[derive(Debug)]
pub(crate) struct HostTransport {
    peers: HostGroup,
    #[cfg(feature = "cubecl")]
    staging: super::staging::Staging,
}

/// Makes the result of a collective, on the thread that has waited for it.
pub(super) type Deliver = Box<dyn FnOnce() -> Tensor<1> + Send>;
/// The part of a collective that runs on the progress thread.
pub(super) type Job = Box<dyn FnOnce(&HostGroup) -> Result<Deliver> + Send>;

impl HostTransport {
    pub(crate) fn new(peers: &HostGroup) -> Self {
        Self {
            peers: peers.clone(),
            #[cfg(feature = "cubecl")]
            staging: Default::default(),
        }
    }

    fn start(&self, label: &str, tensor: Tensor<1>, call: Collective) -> Box<dyn Pending> {
        let job = self.prepare(tensor, call);
        let work = self.peers.labelled(label).submit(move |peers| {
            let result = job(peers);
            if let Err(error @ Error::Device(_)) = &result {
                peers.abort(&error.to_string());
            }
            Ok(result.map(|deliver| (deliver, Instant::now())))
        });
        Box::new(HostPending(work))
    }

    fn prepare(&self, tensor: Tensor<1>, call: Collective) -> Job {
        #[cfg(feature = "cubecl")]
        if crate::group::launches_kernels(&tensor.device()) && tensor.dims() != [0] {
            return self.staging.prepare(tensor, call);
        }
        Box::new(move |peers| {
            let result = call.run(peers, tensor)?;
            Ok(Box::new(|| result))
        })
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

struct HostPending(Work<Result<(Deliver, Instant)>>);

impl Pending for HostPending {
    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    fn wait(self: Box<Self>) -> Result<Tensor<1>> {
        Ok(self.wait_timed()?.0)
    }

    fn wait_timed(self: Box<Self>) -> Result<(Tensor<1>, Instant)> {
        let (deliver, ended) = self.0.wait()??;
        Ok((deliver(), ended))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Collective {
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
    let failed =
        |why: String| Error::Device(format!("cannot copy a tensor from its device: {why}"));
    let data = tensor.try_into_data();
    let data = data.map_err(|error| failed(error.to_string()))?;
    // A GPU's bytes are fetched when first used, and any other use panics if that fails.
    let fetched = data.bytes().read(Default::default()).map(drop);
    fetched.map_err(|error| failed(format!("{error:?}")))?;
    Ok(data)
}
