//! The remote control. Tests link their own copy of this crate, so they reach the loaded copy's
//! state through its symbols. Both copies come from one compilation, so Rust's types can cross.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::machine::machine;

/// How one GPU, or NCCL on it, misbehaves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fault {
    /// All is well.
    #[default]
    None,
    /// Starting a communicator ends in an error.
    InitFails,
    /// Starting a communicator never ends.
    InitHangs,
    /// A collective is refused on the spot.
    LaunchFails,
    /// A collective stays `ncclInProgress`.
    LaunchHangs,
    /// A collective does not return, as on a blocking communicator.
    LaunchBlocks,
    /// A collective that is blocked stays so, and new ones work.
    OldLaunchBlocks,
    /// Kernels do not finish.
    KernelHangs,
    /// Kernels end without a result, and the communicator reports an error.
    KernelFails,
    /// Kernels do not finish, while the peers' end on garbage with no error, as after an abort.
    KernelMisleads,
    /// Kernels do not finish, and `ncclCommAbort` does not return.
    AbortBlocks,
    /// Kernels do not finish, and polling an event blocks while one hangs.
    DriverBlocks,
    /// Kernels do not finish, as when the peers are in processes that never run theirs.
    PeersElsewhere,
}

/// One of the two events that order a collective against compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OrderingEvent {
    /// NCCL's stream waits for it.
    BeforeNccl,
    /// The compute stream waits for it.
    AfterNccl,
}

/// What has happened on one GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Breaches of NCCL's or CUDA's rules.
    pub violations: Vec<String>,
    /// Collectives that NCCL was asked for.
    pub launched: usize,
    /// Copies between host and device.
    pub copies: usize,
    /// Those of them that went to the host.
    pub copies_to_host: usize,
    /// Kernels that were launched, other than NCCL's.
    pub kernels: usize,
    /// Times that the host waited for the device, in the driver or by polling an event.
    pub host_waits: usize,
    /// Whether NCCL was given calls that differ between ranks.
    pub met_different_calls: bool,
    /// Whether a kernel has faulted, which ends the context.
    pub has_failed: bool,
    /// Communicators that were aborted.
    pub aborted: usize,
    /// Communicators that were finalized and destroyed.
    pub destroyed: usize,
    /// Allocations that have not been freed.
    pub allocations: usize,
    /// Context references, streams, events and communicators that have not been freed.
    pub handles: usize,
}

/// The shared library, which Cargo builds beside the test programs.
pub fn path() -> PathBuf {
    let program = std::env::current_exe().expect("the test program has a path");
    program.with_file_name("libnccl_double.so")
}

/// The first of `count` consecutive GPUs that no other test of this process has.
pub fn claim_gpus(count: usize) -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    NEXT.fetch_add(count, Ordering::Relaxed)
}

/// Makes a GPU misbehave, until the next call.
pub fn inject(gpu: usize, fault: Fault) {
    loaded::<fn(usize, Fault)>("nccl_double_inject")(gpu, fault);
}

/// Makes a GPU behave as if nothing waited for this event.
pub fn ignore(gpu: usize, event: OrderingEvent) {
    loaded::<fn(usize, OrderingEvent)>("nccl_double_ignore")(gpu, event);
}

/// Lets a GPU use memory that was allocated elsewhere.
///
/// # Safety
/// These bytes are valid whenever that GPU is asked to use them.
pub unsafe fn lend_memory(gpu: usize, address: usize, bytes: usize) {
    loaded::<fn(usize, usize, usize)>("nccl_double_lend_memory")(gpu, address, bytes);
}

/// What has happened on a GPU so far.
pub fn report(gpu: usize) -> Report {
    loaded::<fn(usize) -> Report>("nccl_double_report")(gpu)
}

/// Sets the version code that this thread reads.
pub fn set_version(code: i32) {
    loaded::<fn(i32)>("nccl_double_set_version")(code);
}

fn loaded<F: Copy>(name: &str) -> F {
    static LIBRARY: LazyLock<libloading::Library> = LazyLock::new(|| {
        // SAFETY: it is this crate, which has no initializers.
        unsafe { libloading::Library::new(path()) }.expect("the double is built")
    });
    // SAFETY: the callers above give the types of the functions below.
    *unsafe { LIBRARY.get(name) }.expect("the double exports its controls")
}

#[unsafe(no_mangle)]
fn nccl_double_inject(gpu: usize, fault: Fault) {
    machine().gpu(gpu).fault = fault;
}

#[unsafe(no_mangle)]
fn nccl_double_report(gpu: usize) -> Report {
    machine().gpu(gpu).report.clone()
}

#[unsafe(no_mangle)]
fn nccl_double_set_version(code: i32) {
    crate::nccl::VERSION.set(code);
}

#[unsafe(no_mangle)]
fn nccl_double_ignore(gpu: usize, event: OrderingEvent) {
    machine().gpu(gpu).ignored = Some(event);
}

#[unsafe(no_mangle)]
fn nccl_double_lend_memory(gpu: usize, address: usize, bytes: usize) {
    let mut machine = machine();
    let memory = &mut machine.gpu(gpu).memory;
    // The lender may have cut its memory up in another way before.
    memory.retain(|&start, (_, len)| start + *len <= address || address + bytes <= start);
    memory.insert(address, (Vec::new(), bytes));
}
