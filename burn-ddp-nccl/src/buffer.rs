//! Device memory that a collective works on.

use std::any::Any;
use std::ffi::c_void;
use std::fmt;

use cudarc::nccl::sys::ncclDataType_t;

use crate::stream::RawStream;

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ElementType {
    /// [`half::f16`]
    F16,
    /// [`half::bf16`]
    Bf16,
    /// [`f32`]
    F32,
    /// [`f64`]
    F64,
}

impl ElementType {
    pub(crate) fn size(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    pub(crate) fn to_nccl(self) -> ncclDataType_t {
        match self {
            Self::F16 => ncclDataType_t::ncclFloat16,
            Self::Bf16 => ncclDataType_t::ncclBfloat16,
            Self::F32 => ncclDataType_t::ncclFloat32,
            Self::F64 => ncclDataType_t::ncclFloat64,
        }
    }
}

/// A number that can be copied to and from a [`Buffer`].
pub trait Element: burn_ddp_gloo::Element {
    /// Its type on the device.
    const ON_DEVICE: ElementType;
}

impl Element for half::f16 {
    const ON_DEVICE: ElementType = ElementType::F16;
}
impl Element for half::bf16 {
    const ON_DEVICE: ElementType = ElementType::Bf16;
}
impl Element for f32 {
    const ON_DEVICE: ElementType = ElementType::F32;
}
impl Element for f64 {
    const ON_DEVICE: ElementType = ElementType::F64;
}

pub(crate) type WaitUntilWritten = Box<dyn FnOnce() -> Result<(), String> + Send>;

/// Contiguous elements in device memory. A collective holds it until the device is done with it.
pub struct Buffer {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) element: ElementType,
    pub(crate) wait_until_written: Option<WaitUntilWritten>,
    /// The stream whose kernels write it before a collective, and read it after.
    pub(crate) stream: Option<RawStream>,
    /// Known only for what [`Gpu::upload`](crate::Gpu::upload) made.
    pub(crate) gpu_index: Option<usize>,
    _owner: Box<dyn Any + Send>,
}

impl Buffer {
    /// Wraps memory that was allocated elsewhere.
    ///
    /// # Safety
    /// Until `owner` is dropped, `address` holds `len` elements in the primary context of the GPU
    /// that the buffer is used with, and nothing else touches them, but for work that
    /// [`after`](Self::after) waits for or that [`on_stream`](Self::on_stream) orders.
    pub unsafe fn from_raw(
        address: u64,
        len: usize,
        element: ElementType,
        owner: impl Send + 'static,
    ) -> Self {
        Self {
            address,
            len,
            element,
            wait_until_written: None,
            stream: None,
            gpu_index: None,
            _owner: Box::new(owner),
        }
    }

    /// Holds the next collective back until `wait` returns, which it does once the kernels that
    /// write the buffer have run: typically by waiting for an event. It is not called on the
    /// thread that issues the collective. Its error fails the group, and so does outlasting the
    /// collective time-out.
    #[must_use]
    pub fn after(mut self, wait: impl FnOnce() -> Result<(), String> + Send + 'static) -> Self {
        self.wait_until_written = Some(Box::new(wait));
        self
    }

    /// Orders each collective after the work that is on `stream`, a `CUstream`, when the call is
    /// made. An event does that, so the host does not wait.
    ///
    /// # Safety
    /// The stream belongs to the GPU's primary context, and outlives the buffer. If the buffer is
    /// dropped after [`Work::wait_on_stream`](crate::Work::wait_on_stream), its owner frees or
    /// reuses the memory only in that stream's order.
    #[must_use]
    pub unsafe fn on_stream(mut self, stream: *mut c_void) -> Self {
        self.stream = Some(RawStream(stream.cast()));
        self
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len * self.element.size()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{} {:?} at {:#x}",
            self.len, self.element, self.address
        )
    }
}
