//! Takes a GPU's tensor through host memory, with one wait for the device.
//!
//! Both copies are put on the stream of the thread that computed the tensor. On another stream,
//! CubeCL would wait for the device after each kernel that reads the result.

use std::future::poll_fn;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use burn::backend::StreamId;
use burn::prelude::*;
use burn::tensor::{AllocationProperty, Bytes};
use burn_cubecl::cubecl::future::block_on;
use burn_cubecl::tensor::CubeTensor;

use super::host::{Collective, Job};
use crate::support::lock;
use crate::{Error, HostGroup, Result, cube};

type Wait = Box<dyn FnOnce() + Send>;

/// A wait for the device cannot be interrupted, so waits share a thread that can be left behind.
#[derive(Clone, Debug, Default)]
pub(super) struct Staging(Arc<Mutex<Option<Sender<Wait>>>>);

impl Staging {
    /// Starts the copy to the host, and gives the rest of the collective.
    pub(super) fn prepare(&self, tensor: Tensor<1>, call: Collective) -> Job {
        let tensor = match cube::resolve(tensor) {
            Ok(tensor) => tensor,
            Err(error) => return Box::new(|_| Err(error)),
        };
        let (shape, download) = (tensor.meta.shape().clone(), start_download(&tensor));
        let (staging, stream) = (self.clone(), StreamId::current());

        Box::new(move |peers| {
            let elements = shape.num_elements();
            tracing::trace!(elements, "copy to the host");
            let bytes = staging.within_deadline(peers, move || block_on(download))?;
            let bytes = writable(bytes?, elements * tensor.elem_size());
            let data =
                call.run_on_host(peers, TensorData::from_bytes(bytes, shape, tensor.dtype))?;

            tracing::trace!(elements = data.num_elements(), "copy to the device");
            let (bytes, shape, _) = data.into_parts();
            let handle = stream.executes(|| tensor.client.create(bytes));
            let result = CubeTensor::new_contiguous(
                tensor.client,
                tensor.device,
                shape,
                handle,
                tensor.dtype,
            );
            Ok(Box::new(|| cube::register(result)))
        })
    }

    fn within_deadline<T: Send + 'static>(
        &self,
        peers: &HostGroup,
        wait: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        // Taken for now, so that a thread that never comes back is not used again.
        let known = lock(&self.0).take();
        let thread = known.map_or_else(start_thread, Ok)?;
        let (sender, outcome) = mpsc::channel();
        let _ = thread.send(Box::new(move || drop(sender.send(wait()))));
        let (since, limit) = (Instant::now(), peers.collective_timeout());
        while since.elapsed() < limit {
            match outcome.recv_timeout(Duration::from_millis(50)) {
                Ok(value) => {
                    *lock(&self.0) = Some(thread);
                    return Ok(value);
                }
                Err(RecvTimeoutError::Timeout) => peers.check()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(failed("its wait panicked".into()));
                }
            }
        }
        Err(failed(format!("the device is still busy after {limit:?}")))
    }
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

fn start_thread() -> Result<Sender<Wait>> {
    let (sender, waits) = mpsc::channel::<Wait>();
    let thread = thread::Builder::new().name("burn-ddp-device".into());
    let started = thread.spawn(move || waits.into_iter().for_each(|wait| wait()));
    started.map_err(|error| failed(error.to_string()))?;
    Ok(sender)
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
