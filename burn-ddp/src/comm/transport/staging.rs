//! Takes a GPU's tensor through host memory, with one wait for the device.
//!
//! Both copies are put on the stream of the thread that computed the tensor. On another stream,
//! CubeCL would wait for the device after each kernel that reads the result.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use burn::backend::StreamId;
use burn::prelude::*;
use burn::tensor::{AllocationProperty, Bytes};
use burn_cubecl::cubecl::future::block_on;
use burn_cubecl::tensor::CubeTensor;
use burn_ddp_gloo::internal::DeadlineThread;

use super::host::{Job, run_on_host};
use crate::tensor::{COPIES, cube};
use crate::{Collective, Error, Result};

/// Starts the copy to the host, and gives the rest of the collective.
pub(super) fn prepare(waits: DeadlineThread, tensor: Tensor<1>, call: Collective) -> Job {
    let tensor = match cube::resolve(tensor) {
        Ok(tensor) => tensor,
        Err(error) => return Box::new(|_| Err(error)),
    };
    let (shape, download) = (tensor.meta.shape().clone(), start_download(&tensor));
    let stream = StreamId::current();

    Box::new(move |peers| {
        let elements = shape.num_elements();
        tracing::trace!(target: COPIES, elements, "copy to the host");
        let bytes = waits
            .run(peers, move || block_on(download))?
            .map_err(failed)?;
        let bytes = writable(bytes?, elements * tensor.elem_size());
        let data = run_on_host(
            peers,
            TensorData::from_bytes(bytes, shape, tensor.dtype),
            call,
        )?;

        tracing::trace!(target: COPIES, elements = data.num_elements(), "copy to the device");
        let (bytes, shape, _) = data.into_parts();
        let handle = stream.executes(|| tensor.client.create(bytes));
        let result =
            CubeTensor::new_contiguous(tensor.client, tensor.device, shape, handle, tensor.dtype);
        Ok(Box::new(|| cube::register(result)))
    })
}

/// Puts the copy on the stream now, ahead of the rest of backward.
fn start_download(tensor: &CubeTensor) -> impl Future<Output = Result<Bytes>> + Send + use<> {
    let (shape, strides) = (tensor.meta.shape().clone(), tensor.meta.strides().clone());
    let (client, handle) = (tensor.client.clone(), tensor.handle.clone());
    let source = handle.copy_descriptor(shape, strides, tensor.elem_size());
    // The read borrows its client, so both live in a future that is run up to the wait.
    let mut download = Box::pin(async move {
        let read = client.read_one_tensor_async(source);
        let mut polls = [Poll::Pending].into_iter();
        poll_fn(|_| polls.next().unwrap_or(Poll::Ready(()))).await;
        read.await.map_err(|error| failed(error.to_string()))
    });
    let _ = download
        .as_mut()
        .poll(&mut Context::from_waker(Waker::noop()));
    download
}

/// Pinned memory is a copy of our own. Other bytes may be mapped for reading, or be the tensor's.
fn writable(bytes: Bytes, len: usize) -> Bytes {
    if bytes.property() == AllocationProperty::Pinned && bytes.len() == len {
        return bytes;
    }
    // Made of words, so that it is aligned for any element.
    let mut copy = Bytes::from_elems(Vec::<u64>::with_capacity(len.div_ceil(8)));
    copy.extend_from_byte_slice(&bytes[..len]);
    copy
}

fn failed(why: String) -> Error {
    Error::Device(format!("cannot compute a tensor: {why}"))
}
