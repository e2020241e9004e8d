//! The state of the pretend machine, and its clock: work advances only while somebody polls.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::thread::ThreadId;

use crate::collective::{self, Kernel};
use crate::{Fault, Report};

/// How many polls pass before anything happens.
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
    pub report: Report,
    /// By address. Words, for their alignment, and the length in bytes.
    pub memory: BTreeMap<usize, (Vec<u64>, usize)>,
}

pub enum Task {
    Kernel(Kernel),
    Event(usize),
}

pub struct Stream {
    pub gpu: usize,
    pub tasks: VecDeque<Task>,
    pub polls: u32,
}

pub struct Event {
    pub gpu: usize,
    pub stream: Option<usize>,
    pub is_reached: bool,
}

/// The host side of a call that has answered `ncclInProgress`.
pub enum InProgress {
    Init,
    Launch { stream: usize, kernel: Kernel },
    Finalize,
}

pub struct Communicator {
    pub gpu: usize,
    pub id: usize,
    pub rank: usize,
    pub world_size: usize,
    pub thread: ThreadId,
    pub in_progress: Option<InProgress>,
    pub polls: u32,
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

    pub fn new_number(&mut self) -> usize {
        self.last_handle += 1;
        self.last_handle
    }

    pub fn new_handle(&mut self, gpu: usize) -> usize {
        self.gpu(gpu).report.handles += 1;
        self.new_number()
    }

    pub fn require(&mut self, gpu: usize, holds: bool, violation: &str) -> bool {
        if !holds {
            self.gpu(gpu).report.violations.push(violation.into());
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

    /// Whether a call that waits for the whole GPU would never return.
    pub fn is_stuck(&self, gpu: usize) -> bool {
        let is_live = |task: &Task| matches!(task, Task::Kernel(it) if !self.communicators[&it.communicator].is_freed);
        let mut streams = self.streams.values().filter(|stream| stream.gpu == gpu);
        self.gpus[&gpu].fault == Fault::KernelHangs
            && streams.any(|stream| stream.tasks.iter().any(is_live))
    }

    /// Runs the first task of a stream, if it has waited long enough and can run.
    pub fn advance(&mut self, handle: usize) {
        let stream = self.streams.get_mut(&handle).unwrap();
        stream.polls += 1;
        if stream.polls < DELAY {
            return;
        }
        match stream.tasks.front() {
            None => {}
            Some(&Task::Event(event)) => {
                self.events
                    .entry(event)
                    .and_modify(|event| event.is_reached = true);
                self.finish_first(handle);
            }
            Some(&Task::Kernel(kernel)) => self.try_kernel(handle, kernel),
        }
    }

    fn finish_first(&mut self, stream: usize) {
        let stream = self.streams.get_mut(&stream).unwrap();
        stream.tasks.pop_front();
        stream.polls = 0;
    }

    fn try_kernel(&mut self, stream: usize, kernel: Kernel) {
        let own = &self.communicators[&kernel.communicator];
        let (gpu, id, world_size, is_aborted) = (own.gpu, own.id, own.world_size, own.is_freed);
        let fails = is_aborted || self.gpu(gpu).fault == Fault::KernelFails;
        let is_misled = self.communicators.values().any(|peer| {
            peer.id == id && peer.gpu != gpu && self.gpus[&peer.gpu].fault == Fault::KernelMisleads
        });
        if fails || is_misled {
            // A kernel that gives up has still written something.
            if self.require_memory(gpu, kernel.receive, kernel.receive_bytes(world_size)) {
                // SAFETY: just checked.
                unsafe { collective::scribble(&kernel, world_size) };
            }
            self.communicators
                .get_mut(&kernel.communicator)
                .unwrap()
                .error = fails.then_some(6);
            return self.finish_first(stream);
        }

        let mut arrived = BTreeMap::new();
        for (&handle, stream) in &self.streams {
            if let Some(&Task::Kernel(kernel)) = stream.tasks.front() {
                let peer = &self.communicators[&kernel.communicator];
                if peer.id == id && !peer.is_freed && self.gpus[&peer.gpu].fault == Fault::None {
                    arrived.insert(peer.rank, (handle, peer.gpu, kernel));
                }
            }
        }
        if arrived.len() < world_size {
            return;
        }
        let mut is_sound = true;
        for &(handle, gpu, peer) in arrived.values() {
            is_sound &= self.require(gpu, peer.call == kernel.call, "ranks made different calls")
                && self.require_memory(gpu, peer.send, peer.send_bytes(world_size))
                && self.require_memory(gpu, peer.receive, peer.receive_bytes(world_size));
            self.finish_first(handle);
        }
        if is_sound {
            let kernels: Vec<Kernel> = arrived.values().map(|&(_, _, kernel)| kernel).collect();
            // SAFETY: just checked.
            unsafe { collective::run(&kernels) };
        }
    }
}
