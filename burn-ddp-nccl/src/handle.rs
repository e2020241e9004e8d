//! The raw communicator. Every call into NCCL on it is made here, by one thread at a time.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use cudarc::nccl::sys::{ncclComm_t, ncclUniqueId};

use crate::Collective;
use crate::abi::{Config, Status};
use crate::call::nccl_op;
use crate::stream::RawStream;
use crate::{Buffer, Library, lock};

/// A non-blocking communicator. Dropping it aborts it.
///
/// After each call that starts something, [`is_ready`](Self::is_ready) must be true before any
/// other call, and before an event is recorded: until then the kernel is not on the stream.
pub(crate) struct Handle {
    library: Library,
    /// Null when there is none. Boxed, as NCCL may write it from its own thread while it starts.
    raw: Mutex<Box<ncclComm_t>>,
    rank: usize,
    world_size: usize,
}

// SAFETY: any thread may use a communicator while no other does, which the lock makes sure of.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub fn new(library: &Library, rank: usize, world_size: usize) -> Self {
        Self {
            library: library.clone(),
            raw: Mutex::new(Box::new(ptr::null_mut())),
            rank,
            world_size,
        }
    }

    pub fn start_init(&self, id: ncclUniqueId) -> Result<(), String> {
        let mut config = Config::NON_BLOCKING;
        let (rank, world_size) = (self.rank as c_int, self.world_size as c_int);
        let init = self.library.functions.ncclCommInitRankConfig;
        // SAFETY: `raw` outlives the communicator, and NCCL copies the config before it returns.
        let status = unsafe { init(&mut **lock(&self.raw), world_size, id, rank, &mut config) };
        self.accept(status)
    }

    /// Starts `collective` in place on `buffer`.
    ///
    /// # Safety
    /// The buffer is kept until `stream` has run the collective, even if this returns an error.
    pub unsafe fn start(
        &self,
        collective: Collective,
        buffer: &Buffer,
        stream: RawStream,
    ) -> Result<(), String> {
        let nccl = &self.library.functions;
        let held = self.alive()?;
        let (raw, stream) = (**held, stream.0.cast());
        let (len, element) = (buffer.len, buffer.element.to_nccl());
        let all = buffer.address as *mut c_void;
        let share = len / self.world_size;
        let own = all.wrapping_byte_add(self.rank * share * buffer.element.size());
        let reduction = |op| nccl_op(op).ok_or("NCCL has no such reduction");
        // SAFETY: `all` holds `len` elements and `own` is this rank's share of them, which is
        // NCCL's in-place layout. The caller keeps them.
        let status = unsafe {
            match collective {
                Collective::AllReduce(op) => {
                    (nccl.ncclAllReduce)(all, all, len, element, reduction(op)?, raw, stream)
                }
                Collective::Broadcast { root } => {
                    (nccl.ncclBroadcast)(all, all, len, element, root as c_int, raw, stream)
                }
                Collective::Reduce { op, root } => {
                    let (op, root) = (reduction(op)?, root as c_int);
                    (nccl.ncclReduce)(all, all, len, element, op, root, raw, stream)
                }
                Collective::AllGather => {
                    (nccl.ncclAllGather)(own, all, share, element, raw, stream)
                }
                Collective::ReduceScatter(op) => {
                    (nccl.ncclReduceScatter)(all, own, share, element, reduction(op)?, raw, stream)
                }
                _ => return Err("NCCL has no such collective".into()),
            }
        };
        self.accept(status)
    }

    /// Whether the last call has finished on the host. A failure on the device shows here too.
    pub fn is_ready(&self) -> Result<bool, String> {
        let mut state = Status::SUCCESS;
        let raw = self.alive()?;
        // SAFETY: the communicator is alive.
        let status = unsafe { (self.library.functions.ncclCommGetAsyncError)(**raw, &mut state) };
        self.accept(status)?;
        self.accept(state)?;
        Ok(state == Status::SUCCESS)
    }

    pub fn start_finalize(&self) -> Result<(), String> {
        let raw = self.alive()?;
        // SAFETY: the communicator is alive.
        self.accept(unsafe { (self.library.functions.ncclCommFinalize)(**raw) })
    }

    /// Frees a communicator whose finalization has finished.
    pub fn destroy(&self) {
        if let Ok(mut raw) = self.alive() {
            // SAFETY: the communicator is alive, and is not used again.
            unsafe { (self.library.functions.ncclCommDestroy)(std::mem::take(&mut **raw)) };
        }
    }

    /// Frees the communicator and tells its kernels to stop. This may block.
    pub fn abort(&self) {
        if let Ok(mut raw) = self.alive() {
            // SAFETY: the communicator is alive, no other thread uses it, and it is not used again.
            unsafe { (self.library.functions.ncclCommAbort)(std::mem::take(&mut **raw)) };
        }
    }

    fn alive(&self) -> Result<MutexGuard<'_, Box<ncclComm_t>>, String> {
        let raw = Some(lock(&self.raw)).filter(|raw| !raw.is_null());
        raw.ok_or_else(|| "the communicator was aborted".into())
    }

    fn accept(&self, status: Status) -> Result<(), String> {
        match status {
            Status::SUCCESS | Status::IN_PROGRESS => Ok(()),
            failure => Err(self.library.explain(failure)),
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.abort();
    }
}
