//! How far a call has come, and waiting for it.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::health::{Health, pause};
use crate::stream::Event;
use crate::worker::Commits;
use crate::{Buffer, Error, Gpu, Result, lock};

/// How often a waiter looks at the host group itself, in case the worker is blocked in NCCL.
const WAITER_POLL: Duration = Duration::from_millis(50);
/// How long a waiter spins before it sleeps. The driver's own waits spin too.
const TIME_TO_SPIN: Duration = Duration::from_millis(250);

/// Held by both the worker and the [`Work`], so that neither frees it under the other.
pub(crate) type SharedBuffer = Arc<Mutex<Option<Buffer>>>;

#[derive(Clone, Debug)]
pub(crate) enum CallStage {
    Issued,
    /// On the stream, with an event behind it.
    Launched(Arc<Event>),
    /// With when it was seen to end.
    Ended(Instant),
    Failed(Error),
    /// The communicator has failed, and its [`Health`] says why.
    Abandoned,
}

/// What the worker tells those who wait for one call.
#[derive(Debug)]
pub(crate) struct CallProgress {
    /// Among the communicator's calls, from 1.
    pub number: u64,
    pub description: String,
    stage: Mutex<CallStage>,
    changed: Condvar,
}

impl CallProgress {
    pub fn new(number: u64, description: String) -> Self {
        Self {
            number,
            description,
            stage: Mutex::new(CallStage::Issued),
            changed: Condvar::new(),
        }
    }

    pub fn set(&self, stage: CallStage) {
        *lock(&self.stage) = stage;
        self.changed.notify_all();
    }
}

/// What it takes to wait for a communicator's calls.
#[derive(Debug)]
pub(crate) struct CallWaiter {
    pub health: Health,
    pub gpu: Gpu,
    pub commits: Arc<Commits>,
    pub worker: Thread,
}

impl CallWaiter {
    /// The event behind the call's kernel, unless that has already ended.
    pub fn until_launched(&self, call: &CallProgress) -> Result<Option<Arc<Event>>> {
        match self.until(call, |stage| matches!(stage, CallStage::Issued))? {
            CallStage::Launched(done) => Ok(Some(done)),
            _ => Ok(None),
        }
    }

    pub fn until_ended(&self, call: &CallProgress) -> Result<Instant> {
        if let Some(done) = self.until_launched(call)? {
            // The worker sleeps between polls, so poll here and wake it as soon as the kernel ends.
            let (_current, since) = (self.gpu.enter(), Instant::now());
            while done.is_reached() == Ok(false) && self.health.check().is_ok() {
                match since.elapsed() {
                    waited if waited < TIME_TO_SPIN => thread::yield_now(),
                    waited if waited < self.health.timeout() => pause(since),
                    _ => break,
                }
            }
            self.worker.unpark();
        }
        match self.until(call, |stage| matches!(stage, CallStage::Launched(_)))? {
            CallStage::Ended(at) => Ok(at),
            _ => Err(self.cause(&call.description)),
        }
    }

    /// Waits for the worker. It enforces the time-outs; the one here is for when NCCL blocks it, as
    /// `NCCL_COMM_BLOCKING=1` allows.
    fn until(&self, call: &CallProgress, must_wait: fn(&CallStage) -> bool) -> Result<CallStage> {
        let (since, limit) = (Instant::now(), self.health.timeout().saturating_mul(4));
        loop {
            let waited = (call.changed)
                .wait_timeout_while(lock(&call.stage), WAITER_POLL, |it| must_wait(it));
            let stage = waited.unwrap_or_else(PoisonError::into_inner).0.clone();
            match stage {
                CallStage::Failed(error) => return Err(error),
                CallStage::Abandoned => return Err(self.cause(&call.description)),
                _ if !must_wait(&stage) => return Ok(stage),
                _ if since.elapsed() > limit => {
                    let error = self.health.timeout_error(&call.description, limit);
                    return Err(self.health.fail(error));
                }
                // A committed call may finish even after a failure, as when a peer has left after
                // its own last kernel.
                _ if self.commits.covers(call.number) => {}
                _ => self.health.check()?,
            }
        }
    }

    /// Why the worker has stopped. If no failure is recorded yet, this records one.
    pub fn cause(&self, during: &str) -> Error {
        let error = self.health.device_error(during, "NCCL's thread has ended");
        self.health.fail(error)
    }
}

/// A collective under way. Dropping this does not cancel it.
#[derive(Debug)]
#[must_use = "only `wait` tells whether the collective succeeded"]
pub struct Work {
    waiter: CallWaiter,
    progress: Arc<CallProgress>,
    buffer: SharedBuffer,
}

impl Work {
    pub(crate) fn new(
        waiter: CallWaiter,
        progress: Arc<CallProgress>,
        buffer: SharedBuffer,
    ) -> Self {
        Self {
            waiter,
            progress,
            buffer,
        }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        let is_under_way = matches!(
            *lock(&self.progress.stage),
            CallStage::Issued | CallStage::Launched(_)
        );
        !is_under_way || self.waiter.health.check().is_err()
    }

    /// Gives the buffer back once the device has finished, so that any stream may use it.
    pub fn wait(self) -> Result<Buffer> {
        Ok(self.wait_timed()?.0)
    }

    /// Like [`wait`](Self::wait), and also says when the collective was seen to end.
    pub fn wait_timed(self) -> Result<(Buffer, Instant)> {
        let ended = self.waiter.until_ended(&self.progress)?;
        Ok((self.take_buffer()?, ended))
    }

    /// Gives the buffer of an [enqueued](crate::Communicator::enqueue) call back without waiting
    /// for the device. Later work on the buffer's [stream](Buffer::on_stream) runs after the
    /// collective, and until then only that stream may use the memory or give it out again.
    ///
    /// A buffer that names no stream is waited for.
    pub fn wait_on_stream(self) -> Result<Buffer> {
        let Some(stream) = lock(&self.buffer).as_ref().and_then(|buffer| buffer.stream) else {
            return self.wait();
        };
        let Self {
            waiter, progress, ..
        } = &self;
        if let Some(done) = waiter.until_launched(progress)? {
            let _current = waiter.gpu.enter()?;
            stream.run_after(&done).map_err(|error| {
                let health = &waiter.health;
                health.fail(health.device_error(&progress.description, &error.to_string()))
            })?;
        }
        self.take_buffer()
    }

    /// After a failure the worker takes the buffer, to free it once no kernel can touch it.
    fn take_buffer(&self) -> Result<Buffer> {
        let buffer = lock(&self.buffer).take();
        buffer.ok_or_else(|| self.waiter.cause(&self.progress.description))
    }
}
