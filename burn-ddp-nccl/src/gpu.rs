//! One GPU, through the CUDA driver: its context and its memory.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use cudarc::driver::result::{self as driver, DriverError};
use cudarc::driver::sys::{self, CUcontext, CUdevice};

use crate::launch_queue::LaunchQueue;
use crate::rendezvous::may_share_gpu;
use crate::stream::Stream;
use crate::trap::Trap;
use crate::{Buffer, Element, Error, Library, Result, lock};

/// A CUDA device, used through its primary context, which it shares with the rest of the process.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub(crate) library: Library,
    pub(crate) index: usize,
    pub(crate) uuid: [u8; 16],
    pub(crate) shared: Arc<GpuShared>,
}

/// What all of a GPU's communicators share.
#[derive(Debug)]
pub(crate) struct GpuShared {
    /// Kernels of two communicators can deadlock unless they run in one order on every rank. So
    /// all take this stream, in the order of their calls.
    pub stream: Stream,
    pub launch_queue: LaunchQueue,
    pub trap: Trap,
    /// Why the trap was used to make the context fail, if it was.
    pub context_failure: OnceLock<String>,
    /// Last, so that it outlives what was made in it.
    context: Context,
}

#[derive(Debug)]
struct Context {
    device: CUdevice,
    raw: CUcontext,
}

// SAFETY: the driver lets any number of threads use one context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    fn enter(&self) -> Result<ContextGuard, DriverError> {
        // SAFETY: the context is retained.
        unsafe { sys::cuCtxPushCurrent_v2(self.raw) }.result()?;
        Ok(ContextGuard(()))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this gives back the one reference that `GpuShared::new` took.
        let _ = unsafe { driver::primary_ctx::release(self.device) };
    }
}

impl GpuShared {
    fn of(device: CUdevice) -> Result<Arc<Self>, DriverError> {
        static OPEN: Mutex<Vec<Weak<GpuShared>>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        open.retain(|shared| shared.strong_count() > 0);
        let mut all = open.iter().filter_map(Weak::upgrade);
        // Threads that are ranks on one GPU would wait for each other on one stream.
        match all.find(|shared| shared.context.device == device && !may_share_gpu()) {
            Some(shared) => Ok(shared),
            None => Self::new(device).inspect(|shared| open.push(Arc::downgrade(shared))),
        }
    }

    fn new(device: CUdevice) -> Result<Arc<Self>, DriverError> {
        // SAFETY: the driver gave us this device.
        let raw = unsafe { driver::primary_ctx::retain(device) }?;
        let context = Context { device, raw };
        let current = context.enter()?;
        Ok(Arc::new(Self {
            stream: Stream::new(&current)?,
            launch_queue: LaunchQueue::default(),
            trap: Trap::load(&current)?,
            context_failure: OnceLock::new(),
            context,
        }))
    }
}

impl Gpu {
    /// How many GPUs this process can see. No driver is an error.
    pub fn count() -> Result<usize> {
        // SAFETY: this only tries to load the system's CUDA driver, without which cudarc panics.
        if !unsafe { sys::is_culib_present() } {
            let why = "the CUDA driver (libcuda.so.1) is not installed";
            return Err(Error::Unavailable(why.into()));
        }
        let count = driver::init()
            .and_then(|()| driver::device::get_count())
            .map_err(|error| {
                Error::Unavailable(format!("the CUDA driver finds no usable GPU: {error}"))
            })?;
        Ok(count as usize)
    }

    /// Opens the GPU of this index for use with `library`.
    pub fn open(library: &Library, index: usize) -> Result<Self> {
        let count = Self::count()?;
        if index >= count {
            return Err(Error::Unavailable(format!(
                "there is no GPU {index}: this process sees {count}. Start one rank per GPU, and \
                 check CUDA_VISIBLE_DEVICES"
            )));
        }
        let failed = |error| Error::Unavailable(format!("GPU {index} cannot be opened: {error}"));
        let device = driver::device::get(index as c_int).map_err(failed)?;
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: it writes one id. Unlike the first version, it tells MIG slices apart.
        let named = unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, device) };
        named.result().map_err(failed)?;
        Ok(Self {
            library: library.clone(),
            index,
            uuid: bytemuck::cast(uuid.bytes),
            shared: GpuShared::of(device).map_err(failed)?,
        })
    }

    /// Copies `values` into a new buffer on this GPU.
    pub fn upload<T: Element>(&self, values: &[T]) -> Result<Buffer> {
        let _current = self.enter()?;
        // SAFETY: the context is current. The driver refuses to allocate nothing, hence the 1.
        let address = self.check("allocating", unsafe {
            driver::malloc_sync(size_of_val(values).max(1))
        })?;
        let allocation = Allocation {
            gpu: self.clone(),
            address,
        };
        if !values.is_empty() {
            // SAFETY: the allocation is as long as `values`. The copy may return before the data
            // has arrived, and our streams do not wait for the default one, so we wait here.
            self.check("uploading", unsafe {
                driver::memcpy_htod_sync(address, values)
                    .and_then(|()| driver::stream::synchronize(driver::stream::null()))
            })?;
        }
        // SAFETY: only the buffer knows this memory, which lasts until `allocation` is dropped.
        let mut buffer =
            unsafe { Buffer::from_raw(address, values.len(), T::ON_DEVICE, allocation) };
        buffer.gpu_index = Some(self.index);
        Ok(buffer)
    }

    /// Copies a buffer on this GPU to the host.
    pub fn download<T: Element>(&self, buffer: &Buffer) -> Result<Vec<T>> {
        if buffer.element != T::ON_DEVICE {
            let problem = format!(
                "a buffer of {buffer:?} cannot be read as {:?}",
                T::ON_DEVICE
            );
            return Err(Error::InvalidArgument(problem));
        }
        if buffer.wait_until_written.is_some() || buffer.stream.is_some() {
            let problem = format!("a buffer of {buffer:?} may still be being written");
            return Err(Error::InvalidArgument(problem));
        }
        let _current = self.enter()?;
        let mut values = vec![T::zeroed(); buffer.len];
        if !values.is_empty() {
            // SAFETY: the buffer holds that many `T`, and no collective has it while we borrow it.
            self.check("downloading", unsafe {
                driver::memcpy_dtoh_sync(&mut values, buffer.address)
            })?;
        }
        Ok(values)
    }

    /// Makes this GPU the thread's current one until the guard is dropped.
    pub(crate) fn enter(&self) -> Result<ContextGuard> {
        self.check("selecting the device", self.shared.context.enter())
    }

    fn check<T>(&self, doing: &str, result: Result<T, DriverError>) -> Result<T> {
        let index = self.index;
        result.map_err(|error| Error::Device(format!("{doing} failed on GPU {index}: {error}")))
    }
}

/// Shows that a GPU's context is current on this thread, until it is dropped.
pub(crate) struct ContextGuard(());

impl Drop for ContextGuard {
    fn drop(&mut self) {
        let mut popped = std::ptr::null_mut();
        // SAFETY: this undoes the push of `Context::enter`, on the same thread.
        let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut popped) };
    }
}

struct Allocation {
    gpu: Gpu,
    address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Ok(_current) = self.gpu.enter() {
            // SAFETY: we allocated it, and its buffer is gone.
            let _ = unsafe { driver::free_sync(self.address) };
        }
    }
}
