//! A kernel that fails on purpose, and takes its context with it.
//!
//! An aborted NCCL kernel runs to its end on whatever is in its buffers, and so do the kernels
//! queued behind it, here and on its peers. A trap ends all of a context's kernels where they are,
//! and every later wait or copy in that context is an error. So nothing hangs, and nobody reads
//! garbage.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use cudarc::driver::result::{self as driver, DriverError};
use cudarc::driver::sys::{CUfunction, CUmodule, CUresult};

use crate::gpu::ContextGuard;
use crate::health::pause;
use crate::stream::Stream;

const PTX: &CStr = c".version 6.0
.target sm_50
.address_size 64
.visible .entry burn_ddp_trap()
{
    trap;
}
";

#[derive(Debug)]
pub(crate) struct Trap {
    module: CUmodule,
    function: CUfunction,
    stream: Stream,
}

// SAFETY: the driver lets any number of threads use one module.
unsafe impl Send for Trap {}
// SAFETY: as above.
unsafe impl Sync for Trap {}

impl Trap {
    /// Loading can wait for the device, so it must be done before any kernel hangs.
    pub fn load(current: &ContextGuard) -> Result<Self, DriverError> {
        let stream = Stream::new(current)?;
        // SAFETY: the text is PTX, and ends in a zero.
        let module = unsafe { driver::module::load_data(PTX.as_ptr().cast()) }?;
        // SAFETY: the module was just loaded.
        let function = unsafe { driver::module::get_function(module, c"burn_ddp_trap".into()) }?;
        Ok(Self {
            module,
            function,
            stream,
        })
    }

    /// Launches the kernel, and says whether the current context has failed within `limit`.
    pub fn trigger(&self, limit: Duration) -> bool {
        let (one, stream, since) = ((1, 1, 1), self.stream.0, Instant::now());
        // SAFETY: the kernel takes no arguments, and touches no memory. If the context has failed
        // already, so does this, and the event tells.
        let _ = unsafe { driver::launch_kernel(self.function, one, one, 0, stream.0, &mut []) };
        let end = match stream.mark() {
            Ok(end) => end,
            // Running out of memory does not show that the context has failed.
            Err(DriverError(error)) => return error != CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        };
        while end.is_reached().is_ok() && since.elapsed() < limit {
            pause(since);
        }
        end.is_reached().is_err()
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        // SAFETY: we loaded it, and nothing launches it again.
        let _ = unsafe { driver::module::unload(self.module) };
    }
}
