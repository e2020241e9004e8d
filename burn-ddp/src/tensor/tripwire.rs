//! Tells whether anything has read a tensor's values.
//!
//! Flex keeps the bytes that a tensor was made from, and asks their controller at each access. The
//! other back ends copy them to a device, where nothing shows a read.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burn::prelude::*;
use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};

#[derive(Clone, Default)]
pub(crate) struct Tripwire(Arc<AtomicBool>);

impl Tripwire {
    /// One NaN of the type and on the device of `like`, without autodiff.
    pub(crate) fn nan<const D: usize>(&self, like: &Tensor<D>) -> Tensor<D> {
        let (device, dtype) = (like.device().inner(), like.dtype());
        let mut data = TensorData::new(vec![f64::NAN], [1; D]).convert_dtype(dtype);
        let tripped = self.take();
        if is_flex(&device) {
            let (mut bytes, len) = (Aligned([MaybeUninit::new(0); 8]), dtype.size());
            bytes.0[..len].write_copy_of_slice(data.as_bytes());
            let controller = Box::new(Watched(bytes, self.clone()));
            // SAFETY: all 8 bytes are initialized, and `len` is no more, as the slice above shows.
            let bytes = unsafe { Bytes::from_controller(controller, len) };
            data = TensorData::from_bytes(bytes, [1; D], dtype);
        }
        let tensor = Tensor::from_data(data, (&device, dtype));
        self.0.store(tripped, Relaxed);
        tensor
    }

    /// Whether any of its tensors has been read since the last call.
    pub(crate) fn take(&self) -> bool {
        self.0.swap(false, Relaxed)
    }
}

fn is_flex(device: &Device) -> bool {
    match device.as_dispatch() {
        #[cfg(feature = "flex")]
        burn::backend::DispatchDevice::Flex(_) => true,
        _ => false,
    }
}

#[repr(align(8))]
struct Aligned([MaybeUninit<u8>; 8]);

struct Watched(Aligned, Tripwire);

impl AllocationController for Watched {
    fn alloc_align(&self) -> usize {
        align_of::<Aligned>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Other
    }

    fn capacity(&self) -> usize {
        size_of::<Aligned>()
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        let Self(Aligned(bytes), Tripwire(tripped)) = self;
        tripped.store(true, Relaxed);
        Ok(bytes)
    }

    // SAFETY: the duty is the caller's, to write no uninitialized bytes.
    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        let Self(Aligned(bytes), Tripwire(tripped)) = self;
        tripped.store(true, Relaxed);
        Ok(bytes)
    }
}
