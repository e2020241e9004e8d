//! Runs what is on the streams. Work advances only while somebody polls or waits.

use crate::Fault;
use crate::collective::{self, Kernel};
use crate::machine::{DELAY, Machine};
use crate::ptx::{Launch, Stop};
use crate::races::StreamPosition;

const REMOTE_ERROR: u32 = 6;

pub enum Task {
    Wait(StreamPosition),
    Copy(Box<dyn FnOnce() + Send>),
    /// `None` if kernels are skipped.
    Launch(Option<Launch>),
    Collective(Kernel),
}

impl Machine {
    pub fn has_reached(&self, (stream, tasks): StreamPosition) -> bool {
        self.streams[&stream].done >= tasks
    }

    /// Runs all that can run on a GPU.
    pub fn advance(&mut self, gpu: usize) {
        let own = self.streams.iter().filter(|(_, stream)| stream.gpu == gpu);
        let handles: Vec<usize> = own.map(|(&handle, _)| handle).collect();
        while handles.iter().any(|&handle| self.run_first(gpu, handle)) {}
    }

    fn run_first(&mut self, gpu: usize, handle: usize) -> bool {
        let can_run = match self.streams[&handle].tasks.front() {
            None => false,
            Some(&Task::Wait(place)) => self.has_reached(place),
            Some(&Task::Collective(kernel)) => self.try_collective(gpu, handle, kernel),
            Some(_) => true,
        };
        if !can_run {
            return false;
        }
        let stream = self.stream(handle);
        (stream.done, stream.polls) = (stream.done + 1, 0);
        match stream.tasks.pop_front() {
            Some(Task::Copy(copy)) => copy(),
            Some(Task::Launch(Some(launch))) => self.run_launch(gpu, &launch),
            _ => {}
        }
        true
    }

    fn run_launch(&mut self, gpu: usize, launch: &Launch) {
        let memory = self.gpu(gpu).memory.iter();
        let memory: Vec<_> = memory
            .map(|(&start, (_, len))| start..start + len)
            .collect();
        // SAFETY: these ranges are allocated, and the machine's lock keeps others out of them.
        match unsafe { launch.run(&memory) } {
            Ok(()) => return,
            Err(Stop::Trap) => {}
            Err(Stop::Breach(what)) => drop(self.require(gpu, false, &what)),
        }
        // As on a GPU, a fault ends all of the context's work.
        self.gpu(gpu).report.has_failed = true;
        let own = self.streams.values_mut().filter(|stream| stream.gpu == gpu);
        own.for_each(|stream| stream.tasks.clear());
    }

    /// Whether the kernel has ended.
    fn try_collective(&mut self, gpu: usize, stream: usize, kernel: Kernel) -> bool {
        self.stream(stream).polls += 1;
        let fault = self.gpu(gpu).fault;
        let own = &self.communicators[&kernel.communicator];
        let (ranks, is_aborted) = (own.world_size, own.is_freed);
        let is_stalled = matches!(
            fault,
            Fault::KernelHangs | Fault::AbortBlocks | Fault::DriverBlocks | Fault::PeersElsewhere
        );
        if self.streams[&stream].polls < DELAY || is_stalled && !is_aborted {
            return false;
        }
        if !self.require_memory(gpu, kernel.send, kernel.send_bytes(ranks))
            || !self.require_memory(gpu, kernel.receive, kernel.receive_bytes(ranks))
        {
            return true;
        }

        let own = self.communicators.get_mut(&kernel.communicator).unwrap();
        let (number, has_posted) = own.kernels;
        let topic = format!("kernel{number}");
        // A kernel that gives up still passes something on, and still writes something.
        if is_aborted || fault == Fault::KernelMisleads && !has_posted {
            own.peers.post(&topic, &collective::garbage(&kernel, ranks));
        } else if !has_posted && fault != Fault::KernelFails {
            // SAFETY: checked above.
            own.peers
                .post(&topic, &unsafe { collective::input(&kernel, ranks) });
        }
        own.kernels.1 = true;
        if is_aborted || fault == Fault::KernelFails {
            // SAFETY: checked above.
            unsafe { collective::scribble(&kernel, ranks) };
            own.error = Some(REMOTE_ERROR);
        } else {
            let all = own.peers.collect(&topic);
            let Some(all) = all.filter(|_| fault != Fault::KernelMisleads) else {
                return false;
            };
            // SAFETY: checked above.
            if !unsafe { collective::run(&kernel, own.rank, &all) } {
                // Like NCCL's at times, the kernel hangs.
                self.gpu(gpu).report.met_different_calls = true;
                return false;
            }
            // All have posted this kernel's input, so none needs that of the one before.
            own.peers
                .withdraw(&format!("kernel{}", number.wrapping_sub(1)));
        }
        own.kernels = (number + 1, false);
        true
    }
}
