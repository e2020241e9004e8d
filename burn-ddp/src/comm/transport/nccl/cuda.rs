//! From a Burn tensor on a CUDA device to the address of its elements, and the stream that
//! computes them. CubeCL does not mean to show its streams, so only this file looks at them.

use burn::backend::{CubeDevice, DispatchDevice, StreamId};
use burn::prelude::*;
use burn_cubecl::cubecl::cuda::CudaRuntime;
use burn_cubecl::cubecl::device_handle::DeviceHandle;
use burn_cubecl::cubecl::future::block_on;
use burn_cubecl::cubecl::server::ServerStorage;
use burn_ddp_nccl::{Buffer, ElementType, Gpu, Library};
use cubecl_runtime::runtime::Runtime;
use cubecl_server::stream::WriteScoped;

use super::{LentMemory, Nccl, Ordering};
use crate::tensor::cube;
use crate::{Error, Result};

type Server = <CudaRuntime as Runtime>::Server;

/// NCCL on `device`, or why that cannot be had. `None` if it is not a CUDA device.
pub(in crate::comm::transport) fn open(device: &Device) -> Option<Result<Nccl, String>> {
    let DispatchDevice::Cube(CubeDevice::Cuda(cuda)) = device.as_dispatch() else {
        return None;
    };
    let gpu = Library::load().and_then(|library| Gpu::open(&library, cuda.index));
    Some(gpu.map_err(text).map(|gpu| Nccl {
        gpu,
        device: device.clone(),
        lend,
    }))
}

fn lend(
    _: &Gpu,
    tensor: Tensor<1>,
    element: ElementType,
    ordering: Ordering,
) -> Result<LentMemory> {
    // Allocations are padded, so only the shape tells the length.
    let [len] = tensor.dims();
    let tensor = cube::exclusive(tensor)?;
    let (id, handle) = (StreamId::current(), tensor.handle.clone());
    // This queues behind the launches that were asked for, so they are then all on the stream.
    let found = DeviceHandle::<Server>::new(tensor.client.service_id().device)
        .submit_blocking(move |server| {
            let memory = handle.memory.clone();
            let pinned = server.get_resource(handle.binding(), id).map_err(text)?;
            let streams = server.write_streams().resolve(id, std::iter::empty());
            let mut streams = streams.map_err(text)?;
            let (stream, failures) = streams.current_and_failures();
            // Another thread's stream waits for this one only for memory that was allocated since
            // it last did. So this memory is marked as newest for good, and is never read ahead of
            // NCCL.
            let pool = &mut stream.memory_management_gpu;
            (pool.bind(memory.clone(), memory, u64::MAX, failures)).map_err(text)?;
            Ok((pinned, stream.sys as usize))
        })
        .unwrap_or_else(|error| Err(format!("{error:?}")));
    let (pinned, stream) =
        found.map_err(|why| Error::Device(format!("cannot reach a tensor's memory: {why}")))?;
    // SAFETY: CubeCL allocates in the primary context, and neither frees nor moves memory while
    // `pinned` lives. The elements are contiguous, and no other tensor shares them. This one is
    // not used until the buffer comes back, and the kernels that fill it are waited for below.
    let buffer = unsafe { Buffer::from_raw(pinned.resource().ptr, len, element, pinned) };
    let buffer = match ordering {
        // SAFETY: CubeCL makes its streams in that context, and keeps them for good.
        Ordering::ByEvent => unsafe { buffer.on_stream(stream as *mut _) },
        Ordering::ByWaiting => {
            let written = tensor.client.sync_buffers([&tensor.handle]);
            buffer.after(move || block_on(written).map_err(text))
        }
    };
    Ok(LentMemory {
        buffer,
        reclaim: Box::new(move |_| Ok(cube::register(tensor))),
    })
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
