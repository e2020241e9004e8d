//! NCCL's functions. Every call that may answer `ncclInProgress` does.

use std::cell::Cell;
use std::ffi::c_char;
use std::hash::{BuildHasher, RandomState};
use std::thread;
use std::time::Duration;

use crate::Fault;
use crate::collective::{Call, Kernel, Kind};
use crate::file_exchange::FileExchange;
use crate::machine::{Communicator, DELAY, InProgress, Machine, current_gpu, machine};
use crate::schedule::Task;

const SUCCESS: u32 = 0;
const CUDA_ERROR: u32 = 1;
const SYSTEM_ERROR: u32 = 2;
const INVALID_ARGUMENT: u32 = 4;
const IN_PROGRESS: u32 = 7;

thread_local! {
    pub static VERSION: Cell<i32> = const { Cell::new(23007) };
}

#[repr(C)]
struct UniqueId([u8; 128]);

#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(code: &mut i32) -> u32 {
    *code = VERSION.get();
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_status: u32) -> *const c_char {
    c"an error of the double".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_communicator: usize) -> *const c_char {
    c"its last warning".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> u32 {
    // The number goes in the last bytes, so that an id that is cut short does not work.
    *id.0.last_chunk_mut().unwrap() = RandomState::new().hash_one(()).to_be_bytes();
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    communicator: &mut usize,
    world_size: i32,
    id: UniqueId,
    rank: i32,
    config: &Config,
) -> u32 {
    let Some(gpu) = current_gpu() else {
        return CUDA_ERROR;
    };
    let id = u64::from_be_bytes(*id.0.last_chunk().unwrap());
    let (rank, world_size) = (rank as usize, world_size as usize);
    if id == 0 || config.magic != 0xcafe_beef || config.size < size_of::<Config>() {
        return INVALID_ARGUMENT;
    }
    let mut machine = machine();
    let is_non_blocking = config.version >= 21400 && config.blocking == 0;
    machine.require(gpu, is_non_blocking, "a communicator is blocking");
    let Some(peers) = FileExchange::join(id, rank, world_size) else {
        machine.require(gpu, false, "an id was used twice");
        return INVALID_ARGUMENT;
    };
    *communicator = machine.new_handle(gpu);
    let new = Communicator {
        gpu,
        peers,
        kernels: (0, false),
        rank,
        world_size,
        thread: thread::current().id(),
        in_progress: Some(InProgress::Init),
        polls: 0,
        error: None,
        is_finalized: false,
        is_freed: false,
    };
    machine.communicators.insert(*communicator, new);
    IN_PROGRESS
}

impl Machine {
    /// Checks the rules that hold for every call on a communicator.
    fn enter(&mut self, handle: usize) -> &mut Communicator {
        let Communicator {
            gpu,
            thread,
            is_freed,
            ..
        } = self.communicators[&handle];
        self.require(
            gpu,
            thread == thread::current().id(),
            "two threads used a communicator",
        );
        self.require(gpu, !is_freed, "a communicator was used after it was freed");
        self.communicators.get_mut(&handle).unwrap()
    }

    fn begin(&mut self, handle: usize, call: InProgress) -> u32 {
        let communicator = self.enter(handle);
        communicator.polls = 0;
        let was_idle = communicator.in_progress.replace(call).is_none();
        let (gpu, is_sound) = (communicator.gpu, communicator.error.is_none());
        self.require(
            gpu,
            was_idle,
            "a call was made while another was in progress",
        );
        if is_sound { IN_PROGRESS } else { SYSTEM_ERROR }
    }

    fn free(&mut self, handle: usize) -> &mut crate::Report {
        let communicator = self.enter(handle);
        communicator.is_freed = true;
        communicator.peers.leave();
        let gpu = communicator.gpu;
        let report = &mut self.gpu(gpu).report;
        report.handles -= 1;
        report
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(handle: usize, state: &mut u32) -> u32 {
    let mut machine = machine();
    let gpu = machine.enter(handle).gpu;
    let fault = machine.gpu(gpu).fault;
    let communicator = machine.enter(handle);
    communicator.polls += 1;
    let is_due = communicator.polls >= DELAY;
    let finished = communicator
        .in_progress
        .take_if(|call| match (call, fault) {
            (InProgress::Init, Fault::InitHangs) => false,
            (InProgress::Init, _) => is_due && communicator.peers.all_have_posted("joined"),
            (InProgress::Launch { .. }, Fault::LaunchHangs) => false,
            _ => is_due,
        });
    match finished {
        Some(InProgress::Init) if fault == Fault::InitFails => {
            communicator.error = Some(SYSTEM_ERROR)
        }
        Some(InProgress::Finalize) => communicator.is_finalized = true,
        _ => {}
    }
    let pace = if communicator.in_progress.is_some() {
        IN_PROGRESS
    } else {
        SUCCESS
    };
    *state = communicator.error.unwrap_or(pace);
    // Only now is the kernel on the stream: an event recorded sooner is reached too soon.
    if let Some(InProgress::Launch { stream, kernel }) = finished {
        let ranks = machine.communicators[&handle].world_size;
        let touched = [
            kernel.send..kernel.send + kernel.send_bytes(ranks),
            kernel.receive..kernel.receive + kernel.receive_bytes(ranks),
        ];
        machine.enqueue(stream, Task::Collective(kernel), &touched);
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(handle: usize) -> u32 {
    machine().begin(handle, InProgress::Finalize)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(handle: usize) -> u32 {
    let mut machine = machine();
    let Communicator {
        gpu, is_finalized, ..
    } = *machine.enter(handle);
    machine.require(
        gpu,
        is_finalized,
        "a communicator was destroyed before it was finalized",
    );
    machine.free(handle).destroyed += 1;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(handle: usize) -> u32 {
    // Any thread may abort, and no other may use the communicator afterwards.
    machine().communicators.get_mut(&handle).unwrap().thread = thread::current().id();
    block_during(handle, Fault::AbortBlocks);
    machine().free(handle).aborted += 1;
    SUCCESS
}

fn block_during(handle: usize, fault: Fault) {
    let gpu = machine().enter(handle).gpu;
    if machine().gpu(gpu).fault != fault {
        return;
    }
    let lasts = |now| now == fault || now == Fault::OldLaunchBlocks;
    while lasts(machine().gpu(gpu).fault) {
        thread::sleep(Duration::from_millis(1));
    }
}

fn launch(send: usize, receive: usize, call: Call, communicator: usize, stream: usize) -> u32 {
    let kernel = Kernel {
        call,
        communicator,
        send,
        receive,
    };
    block_during(communicator, Fault::LaunchBlocks);
    let mut machine = machine();
    let Communicator { gpu, rank, .. } = *machine.enter(communicator);
    machine.gpu(gpu).report.launched += 1;
    machine.require(gpu, stream != 0, "a collective ran on the default stream");
    machine.require(
        gpu,
        kernel.is_in_place(rank),
        "a collective was not in place",
    );
    if machine.gpu(gpu).fault == Fault::LaunchFails || machine.gpu(gpu).report.has_failed {
        return CUDA_ERROR;
    }
    machine.begin(communicator, InProgress::Launch { stream, kernel })
}

/// Declares a collective, whose arguments differ from the others' only in the middle.
macro_rules! collective {
    ($name:ident($($argument:ident: $type:ty),*) => $kind:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            send: usize,
            receive: usize,
            count: usize,
            data_type: u32,
            $($argument: $type,)*
            communicator: usize,
            stream: usize,
        ) -> u32 {
            launch(send, receive, Call { kind: $kind, count, data_type }, communicator, stream)
        }
    };
}

collective!(ncclAllReduce(op: u32) => Kind::AllReduce { op });
collective!(ncclBroadcast(root: i32) => Kind::Broadcast { root: root as usize });
collective!(ncclReduce(op: u32, root: i32) => Kind::Reduce { op, root: root as usize });
collective!(ncclAllGather() => Kind::AllGather);
collective!(ncclReduceScatter(op: u32) => Kind::ReduceScatter { op });
