//! The detach-then-copy transport, which serves every Burn device.

use std::sync::Arc;
use std::time::Instant;

use burn::prelude::*;
use burn::tensor::{DType, bf16, f16};

use super::{Connection, Pending, unsupported};
use crate::tensor::{COPIES, read};
use crate::{Collective, Error, HostGroup, Result, Work};

/// Communicates on the group's progress thread, which also waits for the copy from a GPU and starts
/// the copy back. A tensor that is in host memory, and that nobody else holds, is reduced in place.
#[derive(Debug)]
pub(super) struct HostTransport {
    peers: HostGroup,
    #[cfg(feature = "cubecl")]
    device_waits: burn_ddp_gloo::internal::DeadlineThread,
}

/// Makes the result of a collective, on the thread that has waited for it.
pub(super) type Deliver = Box<dyn FnOnce() -> Tensor<1> + Send>;
/// The part of a collective that runs on the progress thread.
pub(super) type Job = Box<dyn FnOnce(&HostGroup) -> Result<Deliver> + Send>;

impl HostTransport {
    pub(super) fn new(peers: &HostGroup) -> Self {
        Self {
            peers: peers.clone(),
            #[cfg(feature = "cubecl")]
            device_waits: Default::default(),
        }
    }

    fn prepare(&self, tensor: Tensor<1>, call: Collective) -> Job {
        #[cfg(feature = "cubecl")]
        if crate::tensor::launches_kernels(&tensor.device()) && tensor.dims() != [0] {
            return super::staging::prepare(self.device_waits.clone(), tensor, call);
        }
        Box::new(move |peers| {
            let result = run(peers, tensor, call)?;
            Ok(Box::new(|| result))
        })
    }
}

impl Connection for HostTransport {
    fn name(&self) -> &'static str {
        "host"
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

    fn subgroup(&self, members: &HostGroup) -> Result<Arc<dyn Connection>> {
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

fn run(peers: &HostGroup, tensor: Tensor<1>, call: Collective) -> Result<Tensor<1>> {
    let (device, dtype) = (tensor.device(), tensor.dtype());
    #[cfg(feature = "flex")]
    if call == (Collective::Broadcast { root: peers.rank() })
        && let Some(sent) = broadcast_in_place(peers, &tensor)
    {
        return sent.map(|()| tensor);
    }
    let data = run_on_host(peers, read(tensor)?, call)?;
    tracing::trace!(target: COPIES, elements = data.num_elements(), "copy to the device");
    Ok(match dtype {
        // CubeCL cannot make this type from data.
        DType::Flex32 => Tensor::<1>::from_data(data, (&device, DType::F32)).cast(dtype),
        _ => Tensor::from_data(data, (&device, dtype)),
    })
}

/// The root still holds a weight that it sends, and reading a shared tensor would copy it.
#[cfg(feature = "flex")]
fn broadcast_in_place(peers: &HostGroup, tensor: &Tensor<1>) -> Option<Result<()>> {
    use burn::backend::{BackendTensor, DispatchTensorKind};
    let DispatchTensorKind::Flex(BackendTensor::Float(tensor)) =
        tensor.clone().into_dispatch().kind
    else {
        return None;
    };
    let values = tensor.as_slice::<f32>().filter(|it| !it.is_empty())?;
    Some(peers.broadcast_own(values).map_err(Error::from))
}

/// Runs a collective on numbers in host memory. The result is flat if `data` is.
pub(crate) fn run_on_host(
    peers: &HostGroup,
    data: TensorData,
    call: Collective,
) -> Result<TensorData> {
    match data.dtype() {
        DType::F64 => typed::<f64>(peers, data, call),
        DType::F32 => typed::<f32>(peers, data, call),
        DType::Flex32 => {
            let (bytes, shape, _) = data.into_parts();
            typed::<f32>(
                peers,
                TensorData::from_bytes(bytes, shape, DType::F32),
                call,
            )
        }
        DType::F16 => typed::<f16>(peers, data, call),
        DType::BF16 => typed::<bf16>(peers, data, call),
        DType::I64 => typed::<i64>(peers, data, call),
        DType::I32 => typed::<i32>(peers, data, call),
        DType::I16 => typed::<i16>(peers, data, call),
        DType::I8 => typed::<i8>(peers, data, call),
        DType::U64 => typed::<u64>(peers, data, call),
        DType::U32 => typed::<u32>(peers, data, call),
        DType::U16 => typed::<u16>(peers, data, call),
        DType::U8 => typed::<u8>(peers, data, call),
        other => Err(Error::Usage(format!(
            "rank {} gave {call:?} a tensor of {other:?}: convert it to numbers first",
            peers.rank()
        ))),
    }
}

fn typed<T>(peers: &HostGroup, mut data: TensorData, call: Collective) -> Result<TensorData>
where
    T: crate::Element + burn::tensor::Element,
{
    let values: &mut [T] = match data.num_elements() {
        0 => &mut [], // an empty buffer need not be aligned
        _ => data
            .as_mut_slice()
            .map_err(|error| Error::Device(format!("cannot read a tensor: {error}")))?,
    };
    let resized = match call {
        Collective::AllReduce(op) => return Ok(peers.all_reduce(values, op).map(|()| data)?),
        Collective::Broadcast { root } => {
            return Ok(peers.broadcast(values, root).map(|()| data)?);
        }
        Collective::Reduce { op, root } => {
            return Ok(peers.reduce(values, op, root).map(|()| data)?);
        }
        Collective::AllGather => peers.all_gather(values)?,
        Collective::ReduceScatter(op) => peers.reduce_scatter(values, op)?,
        _ => return Err(unsupported("host", call)),
    };
    let len = resized.len();
    Ok(TensorData::new(resized, [len]))
}
