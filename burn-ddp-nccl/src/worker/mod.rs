//! The thread that owns the communicator. It only polls, so it is always free to abort.

mod ending;
mod last_resort;
mod monitor;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use burn_ddp_gloo::Group;
use cudarc::driver::DriverError;
use cudarc::nccl::sys::ncclUniqueId;

use crate::call::problem;
use crate::handle::Handle;
use crate::launch_order::Ticket;
use crate::stream::Event;
use crate::watch::{Watch, pause};
use crate::work::{Progress, SharedBuffer, Stage};
use crate::{Collective, Error, Gpu, Result, lock};
pub(crate) use ending::{Commits, TIME_TO_CLOSE};
use monitor::Monitored;

pub(crate) struct Call {
    pub collective: Collective,
    pub buffer: SharedBuffer,
    /// Whether the result counts only once every rank has seen its kernel end.
    pub needs_confirmation: bool,
    pub progress: Arc<Progress>,
}

/// A call, and what it waits for before it launches.
pub(crate) struct Request {
    pub call: Call,
    /// The proof to come that every rank has made this call.
    pub agreement: Option<burn_ddp_gloo::Work<()>>,
    /// Follows the kernels that write the buffer.
    pub written: Option<Event>,
    pub ticket: Ticket,
}

struct Worker {
    watch: Watch,
    shared: Arc<Monitored>,
    gpu: Gpu,
    waiting: VecDeque<Request>,
    /// Calls that NCCL has seen. The event is missing while the kernel is not yet on the stream.
    running: VecDeque<(Call, Option<Arc<Event>>)>,
    /// Calls that have ended here, each with the proof to come that it has on every rank.
    ended: VecDeque<(Call, burn_ddp_gloo::Work<()>)>,
    /// Carries those proofs. Their timing follows the device, so they have an order of their own.
    witnesses: Group,
    last_progress: Instant,
}

/// Serves `requests` until the sender is gone or something fails.
pub(crate) fn run(
    (watch, gpu, witnesses, commits): (Watch, Gpu, Group, Arc<Commits>),
    id: ncclUniqueId,
    requests: Receiver<Request>,
) {
    let _current = match gpu.enter() {
        Ok(current) => current,
        Err(error) => return drop(watch.fail(error)),
    };
    let mut worker = Worker {
        shared: Arc::new(Monitored {
            watch: watch.clone(),
            handle: Handle::new(&gpu.library, watch.rank, watch.world_size),
            gpu: gpu.clone(),
            commits,
            pulse: Default::default(),
            awaited: Default::default(),
        }),
        watch,
        gpu,
        waiting: VecDeque::new(),
        running: VecDeque::new(),
        ended: VecDeque::new(),
        witnesses,
        last_progress: Instant::now(),
    };
    let monitored = worker.shared.start().map_err(|error| error.to_string());
    let started = monitored.and_then(|()| worker.shared.handle.start_init(id));
    let started = worker.settle(started, "starting NCCL", worker.watch.timeout());
    match started.and_then(|()| worker.serve(&requests)) {
        Ok(()) => worker.finalize(),
        Err(error) => worker.give_up(error, requests),
    }
    worker.shared.handle.abort();
}

impl Worker {
    fn serve(&mut self, requests: &Receiver<Request>) -> Result<()> {
        let mut last_request = Instant::now();
        loop {
            let is_idle =
                self.waiting.is_empty() && self.running.is_empty() && self.ended.is_empty();
            self.shared.beat(!is_idle);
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
                self.shared.beat(true);
            }
            self.watch.check()?;
            self.launch_agreed()?;
            self.retire_finished()?;
            self.reply_to_confirmed()?;
            self.check_deadline()?;
        }
    }

    /// Puts calls on the stream in their order, without waiting for earlier ones to finish.
    fn launch_agreed(&mut self) -> Result<()> {
        let is_due = |request: &mut Request| {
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
            // Only now, when the calls are known to be equal, will every rank refuse alike.
            let len = lock(&call.buffer).as_ref().map_or(0, |buffer| buffer.len);
            if let Some(problem) = problem(call.collective, len, self.watch.world_size) {
                let problem = format!("{}: {problem}", call.progress.description);
                (call.progress).set(Stage::Failed(Error::InvalidArgument(problem)));
            } else {
                self.launch(call, request.written)?;
            }
        }
        Ok(())
    }

    fn launch(&mut self, call: Call, written: Option<Event>) -> Result<()> {
        let (progress, stream) = (call.progress.clone(), self.gpu.shared.stream.0);
        let text = |error: DriverError| error.to_string();
        let may_hold_compute = written.is_some() && !call.needs_confirmation;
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
        self.settle(started, &progress.description, self.watch.timeout())?;
        let done = stream.mark().map(Arc::new).map_err(text);
        let done = done.map_err(|what| self.watch.device_error(&progress.description, &what))?;
        if let Some((_, event)) = self.running.back_mut() {
            *event = Some(done.clone());
        }
        if may_hold_compute {
            self.shared.note_awaited(&done);
        }
        progress.set(Stage::Launched(done));
        Ok(())
    }

    /// The first running call, if its kernel has ended with no error on this rank.
    fn take_finished(&mut self) -> Result<Option<Call>> {
        let Some((call, Some(done))) = self.running.front() else {
            return Ok(None);
        };
        let failed = |what: String| self.watch.device_error(&call.progress.description, &what);
        let is_reached = done.is_reached().map_err(|it| failed(it.to_string()))?;
        // Asked after the event: a kernel that gives up also reaches it, and leaves garbage.
        self.shared.handle.is_settled().map_err(failed)?;
        if is_reached {
            self.shared.commits.settle_up_to(call.progress.number);
            self.shared.note_reached(done);
        }
        let finished = self.running.pop_front_if(|_| is_reached);
        Ok(finished.map(|(call, _)| call))
    }

    fn retire_finished(&mut self) -> Result<()> {
        while let Some(call) = self.take_finished()? {
            self.last_progress = Instant::now();
            if call.needs_confirmation {
                let witnesses = self.witnesses.labelled(&*call.progress.description);
                self.ended.push_back((call, witnesses.start_barrier()));
            } else {
                call.progress.set(Stage::Ended(self.last_progress));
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
            call.progress.set(Stage::Ended(self.last_progress));
        }
        Ok(())
    }

    fn check_deadline(&self) -> Result<()> {
        let ended = self.ended.front().map(|(call, _)| call);
        let on_the_host = ended.or(self.waiting.front().map(|request| &request.call));
        let (call, limit) = match (self.running.front(), on_the_host) {
            (Some((call, _)), _) if call.needs_confirmation => (call, self.watch.timeout()),
            // It may be waiting for a slow rank. The host group's time-out names that one, and ends
            // the job on all alike, so it gets to come first.
            (Some((call, _)), _) | (None, Some(call)) => {
                (call, self.watch.timeout().saturating_mul(2))
            }
            (None, None) => return Ok(()),
        };
        if self.last_progress.elapsed() > limit {
            return Err(self.watch.timeout_error(&call.progress.description, limit));
        }
        Ok(())
    }

    /// Waits for the host side of a call that has just been made.
    fn settle(&self, started: Result<(), String>, during: &str, limit: Duration) -> Result<()> {
        let failed = |what: String| self.watch.device_error(during, &what);
        started.map_err(failed)?;
        let since = Instant::now();
        while !self.shared.handle.is_settled().map_err(failed)? {
            self.shared.beat(true);
            self.watch.check()?;
            if since.elapsed() > limit {
                return Err(self.watch.timeout_error(during, limit));
            }
            pause(since);
        }
        Ok(())
    }
}
