//! GPU tensors, below Burn's fusion layer.
//!
//! Each thread has a stream of its own, and CubeCL makes one stream wait for another only up to a
//! tensor's allocation, not for later writes in place. So a tensor goes to another thread together
//! with an event that is recorded on the thread that computed it.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use burn::backend::ir::{InitOperationIr, OperationIr, OperationOutput};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Cube, DispatchDevice, StreamId, TensorMetadata};
use burn::prelude::*;
use burn_cubecl::CubeBackend;
use burn_cubecl::cubecl::future::block_on;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::{Fusion, FusionBackend, NoOp, get_client};

use crate::{Error, HostGroup, Result};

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

/// Calls `wait` within the group's deadline. A wait for the device cannot be interrupted, so it gets
/// a thread that can be left behind.
pub(super) fn within_deadline(
    peers: &HostGroup,
    wait: impl FnOnce() -> Result<(), String> + Send + 'static,
) -> Result<()> {
    let failed = |why: String| Error::Device(format!("cannot compute a tensor: {why}"));
    let (sender, outcome) = mpsc::channel();
    let waiter = thread::Builder::new().spawn(move || drop(sender.send(wait())));
    waiter.map_err(|error| failed(error.to_string()))?;
    let (since, limit) = (Instant::now(), peers.collective_timeout());
    while since.elapsed() < limit {
        match outcome.recv_timeout(Duration::from_millis(50)) {
            Ok(ended) => return ended.map_err(failed),
            Err(RecvTimeoutError::Timeout) => peers.check()?,
            Err(RecvTimeoutError::Disconnected) => return Err(failed("its wait panicked".into())),
        }
    }
    Err(failed(format!("the device is still busy after {limit:?}")))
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

impl<B: FusionBackend<FloatTensorPrimitive = CubeTensor>> Layer for Fusion<B> {
    fn resolve(tensor: FloatTensor<Self>) -> CubeTensor {
        tensor.client.clone().resolve_tensor_float::<B>(tensor)
    }

    fn register(tensor: CubeTensor) -> FloatTensor<Self> {
        fuse::<B>(tensor)
    }
}

fn fuse<B: FusionBackend>(tensor: FloatTensor<B>) -> FloatTensor<Fusion<B>> {
    let client = get_client::<B>(&tensor.device());
    let init = InitOperationIr::create(tensor.shape(), tensor.dtype(), || {
        client.register_tensor_handle(B::float_tensor_handle(tensor))
    });
    let (stream, init) = (StreamId::current(), OperationIr::Init(init));
    client.register(stream, init, NoOp::<B>::new()).output()
}
