//! GPU tensors, below Burn's fusion layer.
//!
//! Each thread has a stream of its own, and CubeCL makes one stream wait for another only up to a
//! tensor's allocation, not for later writes in place. So a tensor goes to another thread together
//! with an event that is recorded on the thread that computed it.

use burn::backend::ir::{InitOperationIr, OperationIr, OperationOutput};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Cube, DispatchDevice, StreamId, TensorMetadata};
use burn::prelude::*;
use burn_cubecl::cubecl::future::block_on;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_fusion::{Fusion, FusionBackend, NoOp, get_client};

use crate::{Error, Result};

pub(super) fn is_on_gpu(tensor: &Tensor<1>) -> bool {
    matches!(tensor.device().as_dispatch(), DispatchDevice::Cube(_))
}

/// Launches the kernels that compute `tensor`, without waiting for them, and gives its memory.
pub(super) fn resolve(tensor: Tensor<1>) -> Result<CubeTensor> {
    let primitive = tensor
        .try_into_primitive::<Cube>()
        .map_err(|error| Error::Device(format!("cannot reach a tensor's memory: {error:?}")))?;
    Ok(Cube::resolve(primitive))
}

/// The inverse of [`resolve`], on any thread.
pub(super) fn register(tensor: CubeTensor) -> Tensor<1> {
    Tensor::from_primitive::<Cube>(Cube::register(tensor))
}

/// Records an event behind this thread's kernels, and gives a function that waits for it.
pub(super) fn written(tensor: &CubeTensor) -> impl FnOnce() -> Result<(), String> + Send + use<> {
    let event = tensor.client.sync_buffers([&tensor.handle]);
    move || block_on(event).map_err(|error| error.to_string())
}

/// `Cube` is one or the other of these, as the user turns fusion on or off.
trait Layer: Backend {
    fn resolve(tensor: FloatTensor<Self>) -> CubeTensor;
    fn register(tensor: CubeTensor) -> FloatTensor<Self>;
}

impl Layer for CubeBackend {
    fn resolve(tensor: CubeTensor) -> CubeTensor {
        tensor
    }

    fn register(tensor: CubeTensor) -> CubeTensor {
        tensor
    }
}

impl<B> Layer for Fusion<B>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor, Device = CubeDevice>,
{
    fn resolve(tensor: FloatTensor<Self>) -> CubeTensor {
        tensor.client.clone().resolve_tensor_float::<B>(tensor)
    }

    fn register(tensor: CubeTensor) -> FloatTensor<Self> {
        let client = get_client::<B>(&tensor.device());
        let init = InitOperationIr::create(tensor.shape(), tensor.dtype(), || {
            client.register_tensor_handle(B::float_tensor_handle(tensor))
        });
        let (stream, init) = (StreamId::current(), OperationIr::Init(init));
        client.register(stream, init, NoOp::<B>::new()).output()
    }
}
