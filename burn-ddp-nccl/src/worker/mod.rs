//! The thread that owns the communicator. It only polls, so it is always free to abort.

mod last_resort;
mod shutdown;
mod watchdog;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use burn_ddp_gloo::Group;
use cudarc::driver::DriverError;
use cudarc::nccl::sys::ncclUniqueId;

use crate::call::argument_problem;
use crate::handle::Handle;
use crate::health::{Health, pause};
use crate::launch_queue::Ticket;
use crate::stream::Event;
use crate::work::{CallProgress, CallStage, SharedBuffer};
use crate::{Collective, Error, Gpu, Result, lock};
pub(crate) use shutdown::{Commits, TIME_TO_CLOSE};
use watchdog::WorkerShared;

pub(crate) struct NcclCall {
    pub collective: Collective,
    pub buffer: SharedBuffer,
    /// Whether the result counts only once every rank has seen its kernel end.
    pub needs_confirmation: bool,
    pub progress: Arc<CallProgress>,
}

/// A call, and what it waits for before it launches.
pub(crate) struct LaunchRequest {
    pub call: NcclCall,
    /// A host barrier that succeeds once every rank has made this same call.
    pub agreement: Option<burn_ddp_gloo::Work<()>>,
    /// The event behind the kernels that write the buffer.
    pub written: Option<Event>,
    pub ticket: Ticket,
}

struct Worker {
    health: Health,
    shared: Arc<WorkerShared>,
    gpu: Gpu,
    waiting: VecDeque<LaunchRequest>,
    /// Calls that NCCL has seen. The event is missing while the kernel is not yet on the stream.
    running: VecDeque<(NcclCall, Option<Arc<Event>>)>,
    /// Calls that have ended here, each with a host barrier that confirms it for all ranks.
    ended: VecDeque<(NcclCall, burn_ddp_gloo::Work<()>)>,
    /// Runs those barriers. They start when kernels end, so on the main group their order among
    /// other calls would differ between ranks.
    confirmation_group: Group,
    last_progress: Instant,
}

/// Serves `requests` until the sender is gone or something fails.
pub(crate) fn run(
    (health, gpu, confirmation_group, commits): (Health, Gpu, Group, Arc<Commits>),
    id: ncclUniqueId,
    requests: Receiver<LaunchRequest>,
) {
    let _current = match gpu.enter() {
        Ok(current) => current,
        Err(error) => return drop(health.fail(error)),
    };
    let mut worker = Worker {
        shared: Arc::new(WorkerShared {
            health: health.clone(),
            handle: Handle::new(&gpu.library, health.rank, health.world_size),
            gpu: gpu.clone(),
            commits,
            last_heartbeat: Default::default(),
            awaited: Default::default(),
        }),
        health,
        gpu,
        waiting: VecDeque::new(),
        running: VecDeque::new(),
        ended: VecDeque::new(),
        confirmation_group,
        last_progress: Instant::now(),
    };
    let watchdog = worker
        .shared
        .start_watchdog()
        .map_err(|error| error.to_string());
    let started = watchdog.and_then(|()| worker.shared.handle.start_init(id));
    let started = worker.wait_until_ready(started, "starting NCCL", worker.health.timeout());
    let started = started.inspect(|()| worker.health.mark_initialized());
    match started.and_then(|()| worker.serve(&requests)) {
        Ok(()) => worker.finalize(),
        Err(error) => worker.abort_after(error, requests),
    }
    worker.shared.handle.abort();
}

impl Worker {
    fn serve(&mut self, requests: &Receiver<LaunchRequest>) -> Result<()> {
        let mut last_request = Instant::now();
        loop {
            let is_idle =
                self.waiting.is_empty() && self.running.is_empty() && self.ended.is_empty();
            self.shared.heartbeat(!is_idle);
            let next = match is_idle {
                true => requests.recv().map_err(TryRecvError::from),
                false => requests.try_recv(),
            };
            match next {
                Ok(request) => {
                    self.waiting.push_back(request);
                    last_request = Instant::now();
                }
                Err(_) if is_idle => return Ok(()),
                Err(_) => pause(self.last_progress.max(last_request)),
            }
            if is_idle {
                self.last_progress = last_request;
                self.shared.heartbeat(true);
            }
            self.health.check()?;
            self.launch_agreed()?;
            self.retire_finished()?;
            self.reply_to_confirmed()?;
            self.check_deadline()?;
        }
    }

    /// Puts calls on the stream in their order, without waiting for earlier ones to finish.
    fn launch_agreed(&mut self) -> Result<()> {
        let is_due = |request: &mut LaunchRequest| {
            request.ticket.is_next() && request.agreement.as_ref().is_none_or(|it| it.is_done())
        };
        while let Some(request) = self.waiting.pop_front_if(is_due) {
            let (call, _ticket) = (request.call, request.ticket);
            if let Some(Err(error)) = request.agreement.map(|agreement| agreement.wait()) {
                self.running.push_back((call, None));
                return Err(error.into());
            }
            if self.running.is_empty() {
                self.last_progress = Instant::now();
            }
            // Checked after the ranks have compared their calls, so that all refuse alike.
            let len = lock(&call.buffer).as_ref().map_or(0, |buffer| buffer.len);
            if let Some(problem) = argument_problem(call.collective, len, self.health.world_size) {
                let problem = format!("{}: {problem}", call.progress.description);
                (call.progress).set(CallStage::Failed(Error::InvalidArgument(problem)));
            } else {
                self.launch(call, request.written)?;
            }
        }
        Ok(())
    }

    fn launch(&mut self, call: NcclCall, written: Option<Event>) -> Result<()> {
        let (progress, stream) = (call.progress.clone(), self.gpu.shared.stream.0);
        let text = |error: DriverError| error.to_string();
        let may_block_compute = written.is_some() && !call.needs_confirmation;
        let ordered = written.map_or(Ok(()), |written| stream.run_after(&written));
        let started = ordered.map_err(text).and_then(|()| {
            match lock(&call.buffer).as_ref().filter(|buffer| buffer.len > 0) {
                // SAFETY: `running` keeps the buffer until its event, or the end of the stream
                // after an abort, unless the buffer's own stream was made to wait for that event.
                Some(buffer) => unsafe {
                    self.shared.handle.start(call.collective, buffer, stream)
                },
                None => Ok(()),
            }
        });
        self.running.push_back((call, None));
        self.wait_until_ready(started, &progress.description, self.health.timeout())?;
        let done = stream.mark().map(Arc::new).map_err(text);
        let done = done.map_err(|what| self.health.device_error(&progress.description, &what))?;
        if let Some((_, event)) = self.running.back_mut() {
            *event = Some(done.clone());
        }
        if may_block_compute {
            self.shared.note_awaited(&done);
        }
        progress.set(CallStage::Launched(done));
        Ok(())
    }

    /// The first running call, if its kernel has ended with no error on this rank.
    fn take_finished(&mut self) -> Result<Option<NcclCall>> {
        let Some((call, Some(done))) = self.running.front() else {
            return Ok(None);
        };
        let failed = |what: String| self.health.device_error(&call.progress.description, &what);
        let is_reached = done.is_reached().map_err(|it| failed(it.to_string()))?;
        // Checked after the event: a kernel that fails also reaches it, and leaves garbage.
        self.shared.handle.is_ready().map_err(failed)?;
        if is_reached {
            self.shared
                .commits
                .mark_finished_up_to(call.progress.number);
            self.shared.note_reached(done);
        }
        let finished = self.running.pop_front_if(|_| is_reached);
        Ok(finished.map(|(call, _)| call))
    }

    fn retire_finished(&mut self) -> Result<()> {
        while let Some(call) = self.take_finished()? {
            self.last_progress = Instant::now();
            if call.needs_confirmation {
                let confirmation_group = self
                    .confirmation_group
                    .labelled(&*call.progress.description);
                self.ended
                    .push_back((call, confirmation_group.start_barrier()));
            } else {
                call.progress.set(CallStage::Ended(self.last_progress));
            }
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
            self.last_progress = Instant::now();
            call.progress.set(CallStage::Ended(self.last_progress));
        }
        Ok(())
    }

    fn check_deadline(&self) -> Result<()> {
        let ended = self.ended.front().map(|(call, _)| call);
        let on_the_host = ended.or(self.waiting.front().map(|request| &request.call));
        let (call, limit) = match (self.running.front(), on_the_host) {
            (Some((call, _)), _) if call.needs_confirmation => (call, self.health.timeout()),
            // It may be waiting for a slow rank. Wait twice as long, so that the host group's
            // time-out comes first: that one names the slow rank, and fails all ranks alike.
            (Some((call, _)), _) | (None, Some(call)) => {
                (call, self.health.timeout().saturating_mul(2))
            }
            (None, None) => return Ok(()),
        };
        if self.last_progress.elapsed() > limit {
            return Err(self.health.timeout_error(&call.progress.description, limit));
        }
        Ok(())
    }

    /// Waits until NCCL no longer answers `ncclInProgress` for the call that has just been made.
    fn wait_until_ready(
        &self,
        started: Result<(), String>,
        during: &str,
        limit: Duration,
    ) -> Result<()> {
        let failed = |what: String| self.health.device_error(during, &what);
        started.map_err(failed)?;
        let since = Instant::now();
        while !self.shared.handle.is_ready().map_err(failed)? {
            self.shared.heartbeat(true);
            self.health.check()?;
            if since.elapsed() > limit {
                return Err(self.health.timeout_error(during, limit));
            }
            pause(since);
        }
        Ok(())
    }
}
