//! From a Burn tensor on a CUDA device to the address of its elements.

use burn::backend::{CubeDevice, DispatchDevice};
use burn::prelude::*;
use burn_cubecl::cubecl::cuda::CudaRuntime;
use burn_cubecl::kernel::into_contiguous;
use burn_ddp_nccl::{Buffer, ElementType, Gpu, Library};
use cubecl_runtime::runtime::Runtime;

use super::{Loan, Nccl};
use crate::transport::cube;
use crate::{Error, Result};

/// NCCL on `device`, or why that cannot be had. `None` if it is not a CUDA device.
pub(in crate::transport) fn open(device: &Device) -> Option<Result<Nccl, String>> {
    let DispatchDevice::Cube(CubeDevice::Cuda(cuda)) = device.as_dispatch() else {
        return None;
    };
    let gpu = Library::load().and_then(|library| Gpu::open(&library, cuda.index));
    Some(gpu.map_err(|error| error.to_string()).map(|gpu| Nccl {
        gpu,
        device: device.clone(),
        lend,
    }))
}

fn lend(_: &Gpu, tensor: Tensor<1>, element: ElementType) -> Result<Loan> {
    // Allocations are padded, so only the shape tells the length.
    let [len] = tensor.dims();
    let tensor = into_contiguous(cube::resolve(tensor)?);
    let tensor = match tensor.can_mut() {
        true => tensor,
        false => tensor.copy(),
    };
    let pinned = tensor
        .client
        .get_resource::<<CudaRuntime as Runtime>::Server>(tensor.handle.clone())
        .map_err(|error| Error::Device(format!("cannot reach a tensor's memory: {error}")))?;
    // SAFETY: CubeCL allocates in the primary context, and neither frees nor moves memory while
    // `pinned` lives. The elements are contiguous, and no other tensor shares them. This one is
    // not used until the buffer comes back, and `written` waits for the kernels that fill it.
    let buffer = unsafe { Buffer::from_raw(pinned.resource().ptr, len, element, pinned) };
    Ok(Loan {
        buffer: buffer.after(cube::written(&tensor)),
        reclaim: Box::new(move |_| Ok(cube::register(tensor))),
    })
}
