//! The thread that owns the communicator. It only polls, so it is always free to abort.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use burn_ddp_gloo::Group;
use cudarc::nccl::sys::ncclUniqueId;

use crate::call::Collective;
use crate::gpu::{Event, Stream};
use crate::handle::Handle;
use crate::watch::{Watch, pause};
use crate::{Buffer, Error, Gpu, Result};

/// How long an orderly end may take before it becomes an abort, and kernels after an abort.
pub(crate) const TIME_TO_CLOSE: Duration = Duration::from_secs(5);

const STARTING: &str = "starting NCCL";

/// The buffer, and when the device was seen to have finished with it.
pub(crate) type Outcome = Result<(Buffer, Instant)>;

pub(crate) struct Call {
    pub collective: Collective,
    pub description: String,
    pub buffer: Buffer,
    pub reply: Sender<Outcome>,
}

/// A call, and the proof to come that every rank has made it and has its data ready.
pub(crate) type Request = (Call, burn_ddp_gloo::Work<()>);

struct Worker {
    watch: Watch,
    handle: Handle,
    stream: Stream,
    waiting: VecDeque<Request>,
    /// Calls that NCCL has seen. The event is missing while the kernel is not yet on the stream.
    running: VecDeque<(Call, Option<Event>)>,
    /// Calls that have ended here, each with the proof to come that it has on every rank.
    ended: VecDeque<Request>,
    /// Carries those proofs. Their timing follows the device, so they have an order of their own.
    witnesses: Group,
    last_progress: Instant,
}

/// Serves `requests` until the sender is gone or something fails. `started` hears how starting went.
pub(crate) fn run(
    watch: Watch,
    gpu: &Gpu,
    (id, witnesses): (ncclUniqueId, Group),
    started: Sender<()>,
    requests: Receiver<Request>,
) {
    let opened = gpu.enter().and_then(|current| match Stream::new(&current) {
        Ok(stream) => Ok((current, stream)),
        Err(error) => Err(watch.device_error(STARTING, &error.to_string())),
    });
    let (_current, stream) = match opened {
        Ok(opened) => opened,
        Err(error) => return drop(watch.fail(error)),
    };
    let mut worker = Worker {
        handle: Handle::new(&gpu.library, watch.rank, watch.world_size),
        watch,
        stream,
        waiting: VecDeque::new(),
        running: VecDeque::new(),
        ended: VecDeque::new(),
        witnesses,
        last_progress: Instant::now(),
    };
    let outcome = worker.start(id).and_then(|()| {
        let _ = started.send(());
        worker.serve(&requests)
    });
    match outcome {
        Ok(()) => worker.finalize(),
        Err(error) => {
            // Waiters learn of it from the watch, and so before the abort, which may block.
            let cause = worker.watch.fail(error);
            tracing::debug!(
                rank = worker.watch.rank,
                "aborting the NCCL communicator: {cause}"
            );
            drop(started);
            worker.waiting.extend(requests.try_iter());
        }
    }
}

impl Worker {
    fn start(&mut self, id: ncclUniqueId) -> Result<()> {
        let started = self.handle.start_init(id);
        self.settle(started, STARTING, self.watch.timeout())
    }

    fn serve(&mut self, requests: &Receiver<Request>) -> Result<()> {
        loop {
            if self.waiting.is_empty() && self.running.is_empty() && self.ended.is_empty() {
                let Ok(request) = requests.recv() else {
                    return Ok(());
                };
                self.waiting.push_back(request);
                self.last_progress = Instant::now();
            }
            self.watch.check()?;
            self.launch_agreed()?;
            self.retire_finished()?;
            self.reply_to_confirmed()?;
            self.check_deadline()?;
            let pause = pause(self.last_progress);
            match requests.recv_timeout(pause) {
                Ok(request) => self.waiting.push_back(request),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => thread::sleep(pause),
            }
        }
    }

    /// Puts calls on the stream in their order, without waiting for earlier ones to finish.
    fn launch_agreed(&mut self) -> Result<()> {
        while let Some((call, agreement)) = self.waiting.pop_front_if(|(_, it)| it.is_done()) {
            if let Err(error) = agreement.wait() {
                self.running.push_back((call, None));
                return Err(error.into());
            }
            if self.running.is_empty() {
                self.last_progress = Instant::now();
            }
            // Only now, when the calls are known to be equal, will every rank refuse alike.
            if let Some(problem) = call
                .collective
                .problem(call.buffer.len, self.watch.world_size)
            {
                let error = Error::InvalidArgument(format!("{}: {problem}", call.description));
                let _ = call.reply.send(Err(error));
            } else if call.buffer.len == 0 {
                let _ = call.reply.send(Ok((call.buffer, Instant::now())));
            } else {
                self.launch(call)?;
            }
        }
        Ok(())
    }

    fn launch(&mut self, call: Call) -> Result<()> {
        let during = call.description.clone();
        // SAFETY: `running` keeps the buffer until its event, or the end of the stream in `drop`.
        let started = unsafe {
            self.handle
                .start(call.collective, &call.buffer, &self.stream)
        };
        self.running.push_back((call, None));
        self.settle(started, &during, self.watch.timeout())?;
        let done = self.stream.mark();
        let done = done.map_err(|error| self.watch.device_error(&during, &error.to_string()))?;
        if let Some((_, event)) = self.running.back_mut() {
            *event = Some(done);
        }
        Ok(())
    }

    fn retire_finished(&mut self) -> Result<()> {
        while let Some((call, Some(done))) = self.running.front() {
            let failed = |what: String| self.watch.device_error(&call.description, &what);
            let is_reached = done
                .is_reached()
                .map_err(|error| failed(error.to_string()))?;
            // Asked after the event: a kernel that gives up also reaches it, and leaves garbage.
            self.handle.is_settled().map_err(failed)?;
            if !is_reached {
                break;
            }
            self.watch.check()?;
            if let Some((call, _)) = self.running.pop_front() {
                let confirmation = self.witnesses.labelled(&*call.description).start_barrier();
                self.ended.push_back((call, confirmation));
            }
            self.last_progress = Instant::now();
        }
        Ok(())
    }

    /// A kernel that a peer aborts still passes on what it has, and this rank's kernel then ends
    /// on garbage with no error. So a result counts only once every rank has seen its kernel end.
    fn reply_to_confirmed(&mut self) -> Result<()> {
        while let Some((call, confirmation)) = self.ended.pop_front_if(|(_, it)| it.is_done()) {
            if let Err(error) = confirmation.wait() {
                self.running.push_back((call, None));
                return Err(error.into());
            }
            let _ = call.reply.send(Ok((call.buffer, Instant::now())));
            self.last_progress = Instant::now();
        }
        Ok(())
    }

    fn check_deadline(&self) -> Result<()> {
        let on_the_host = self.ended.front().or(self.waiting.front());
        let (call, limit) = match (self.running.front(), on_the_host) {
            (Some((call, _)), _) => (call, self.watch.timeout()),
            // The host group's own time-out says more, so it gets to come first.
            (None, Some((call, _))) => (call, self.watch.timeout().saturating_mul(2)),
            (None, None) => return Ok(()),
        };
        if self.last_progress.elapsed() > limit {
            return Err(self.watch.timeout_error(&call.description, limit));
        }
        Ok(())
    }

    /// Waits for the host side of a call that has just been made.
    fn settle(&self, started: Result<(), String>, during: &str, limit: Duration) -> Result<()> {
        let failed = |what: String| self.watch.device_error(during, &what);
        started.map_err(failed)?;
        let since = Instant::now();
        while !self.handle.is_settled().map_err(failed)? {
            self.watch.check()?;
            if since.elapsed() > limit {
                return Err(self.watch.timeout_error(during, limit));
            }
            thread::sleep(pause(since));
        }
        Ok(())
    }

    /// Ends in good order if the peers allow it. Otherwise `drop` aborts.
    fn finalize(&mut self) {
        if self.watch.check().is_ok() {
            let started = self.handle.start_finalize();
            match self.settle(started, "closing NCCL", TIME_TO_CLOSE) {
                Ok(()) => self.handle.destroy(),
                Err(error) => tracing::debug!("aborting the NCCL communicator: {error}"),
            }
        }
    }

    fn stream_drains(&self) -> bool {
        let since = Instant::now();
        let Ok(end) = self.stream.mark() else {
            return false;
        };
        while end.is_reached() == Ok(false) && since.elapsed() < TIME_TO_CLOSE {
            thread::sleep(pause(since));
        }
        end.is_reached() == Ok(true)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Dropping the replies wakes their waiters. Freeing memory waits for the device, so no
        // buffer goes before the abort.
        let on_the_host = self.waiting.drain(..).chain(self.ended.drain(..));
        let buffers: Vec<Buffer> = (on_the_host.map(|(call, _)| call.buffer))
            .chain(self.running.drain(..).map(|(call, _)| call.buffer))
            .collect();
        self.handle.abort();
        if !buffers.is_empty() && !self.stream_drains() {
            // A kernel may yet write to them, so the memory must never be used again.
            tracing::warn!(
                "NCCL's kernels did not stop: {} buffers stay allocated",
                buffers.len()
            );
            std::mem::forget(buffers);
        }
    }
}
