//! The state of the pretend machine.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::thread::ThreadId;

use crate::collective::Kernel;
use crate::file_exchange::FileExchange;
use crate::races::{Accesses, Accessor, StreamPosition, VectorClock};
use crate::schedule::Task;
use crate::{Fault, OrderingEvent, Report, ptx, setting};

/// How many polls pass before NCCL does anything.
pub const DELAY: u32 = 3;

thread_local! {
    /// The GPUs whose contexts this thread has pushed.
    pub static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

pub fn current_gpu() -> Option<usize> {
    CONTEXTS.with_borrow(|contexts| contexts.last().copied())
}

#[derive(Default)]
pub struct Gpu {
    pub fault: Fault,
    pub ignored: Option<OrderingEvent>,
    pub report: Report,
    /// By address: the allocation, unless the memory is lent, and the length in bytes.
    pub memory: BTreeMap<usize, (Vec<u8>, usize)>,
    /// What the host has seen to be done.
    pub seen: VectorClock,
    accesses: Accesses,
}

#[derive(Default)]
pub struct Stream {
    pub gpu: usize,
    /// Only streams for NCCL are made with a priority.
    pub is_for_nccl: bool,
    pub tasks: VecDeque<Task>,
    pub done: u64,
    /// What the next task comes after.
    pub clock: VectorClock,
    pub polls: u32,
}

#[derive(Default)]
pub struct Event {
    pub gpu: usize,
    pub place: Option<StreamPosition>,
    pub clock: VectorClock,
    pub was_polled_by_a_caller: bool,
}

/// The host side of a call that has answered `ncclInProgress`.
pub enum InProgress {
    Init,
    Launch { stream: usize, kernel: Kernel },
    Finalize,
}

pub struct Communicator {
    pub gpu: usize,
    pub peers: FileExchange,
    pub rank: usize,
    pub world_size: usize,
    pub thread: ThreadId,
    pub in_progress: Option<InProgress>,
    pub polls: u32,
    /// How many of its kernels have ended, and whether the next has posted its input.
    pub kernels: (u64, bool),
    pub error: Option<u32>,
    pub is_finalized: bool,
    pub is_freed: bool,
}

#[derive(Default)]
pub struct Machine {
    last_handle: usize,
    gpus: BTreeMap<usize, Gpu>,
    pub streams: BTreeMap<usize, Stream>,
    pub events: BTreeMap<usize, Event>,
    pub modules: BTreeMap<usize, Arc<ptx::Module>>,
    pub communicators: BTreeMap<usize, Communicator>,
}

pub fn machine() -> MutexGuard<'static, Machine> {
    static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(Mutex::default);
    MACHINE.lock().unwrap()
}

impl Machine {
    pub fn gpu(&mut self, index: usize) -> &mut Gpu {
        self.gpus.entry(index).or_default()
    }

    pub fn stream(&mut self, handle: usize) -> &mut Stream {
        self.streams.get_mut(&handle).expect("no such stream")
    }

    pub fn new_number(&mut self) -> usize {
        self.last_handle += 1;
        self.last_handle
    }

    pub fn new_handle(&mut self, gpu: usize) -> usize {
        self.gpu(gpu).report.handles += 1;
        self.new_number()
    }

    pub fn require(&mut self, gpu: usize, holds: bool, violation: &str) -> bool {
        if !holds && setting("STRICT").is_some() {
            eprintln!("the double found a breach on GPU {gpu}: {violation}");
            std::process::abort();
        }
        let violations = &mut self.gpu(gpu).report.violations;
        if !holds && !violations.iter().any(|known| known == violation) {
            violations.push(violation.into());
        }
        holds
    }

    /// Checks that these bytes lie within one live allocation.
    pub fn require_memory(&mut self, gpu: usize, address: usize, bytes: usize) -> bool {
        let below = self.gpu(gpu).memory.range(..=address).next_back();
        let is_inside = below.is_some_and(|(start, (_, len))| address + bytes <= start + len);
        self.require(
            gpu,
            is_inside,
            "memory was used out of bounds or after it was freed",
        )
    }

    /// Puts a task that names these `ranges` at the end of a stream.
    pub fn enqueue(&mut self, handle: usize, task: Task, ranges: &[Range<usize>]) {
        let accessor = match task {
            Task::Collective(_) => Accessor::Nccl,
            _ => Accessor::LaunchOrCopy,
        };
        let stream = self.streams.get_mut(&handle).expect("no such stream");
        let (index, gpu) = (stream.gpu, self.gpus.entry(stream.gpu).or_default());
        stream.tasks.push_back(task);
        let place = (handle, stream.done + stream.tasks.len() as u64);
        stream.clock.join(&gpu.seen);
        stream.clock.reach(place);
        let races = |range: &&Range<usize>| {
            gpu.accesses
                .races(accessor, (*range).clone(), place, &stream.clock)
        };
        let is_ordered = ranges.iter().filter(races).count() == 0;
        self.require(index, is_ordered, accessor.race());
    }

    /// Checks a copy that the host makes itself, at once.
    pub fn use_on_the_host(&mut self, index: usize, range: Range<usize>) {
        let Gpu { accesses, seen, .. } = self.gpu(index);
        seen.reach((0, 0));
        let races = accesses.races(Accessor::LaunchOrCopy, range, (0, 0), seen);
        self.require(index, !races, Accessor::LaunchOrCopy.race());
    }

    /// Whether a call that waits for the whole GPU would never return.
    pub fn is_stuck(&self, gpu: usize) -> bool {
        let is_live = |task: &Task| matches!(task, Task::Collective(it) if !self.communicators[&it.communicator].is_freed);
        let mut streams = self.streams.values().filter(|stream| stream.gpu == gpu);
        matches!(
            self.gpus[&gpu].fault,
            Fault::KernelHangs | Fault::DriverBlocks | Fault::PeersElsewhere
        ) && streams.any(|stream| stream.tasks.iter().any(is_live))
    }
}
