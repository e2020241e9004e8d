//! How a communicator ends: in good order, by an abort, or with its GPU's context.
//!
//! An aborted kernel leaves garbage in its buffers and in its peers', with no error there. To
//! *commit* a call is to promise not to abort it. No rank uses a result before all ranks have
//! committed the call or seen it end, so garbage is never used.

use std::sync::Mutex;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::{LaunchRequest, Worker, last_resort};
use crate::health::pause;
use crate::work::CallStage;
use crate::{Buffer, Error, lock};

/// How long an orderly end may take before it becomes an abort, and how long kernels get to finish
/// after a failure.
pub(crate) const TIME_TO_CLOSE: Duration = Duration::from_secs(5);

/// The calls that must not be aborted.
#[derive(Debug, Default)]
pub(crate) struct Commits(Mutex<CommitState>);

#[derive(Debug, Default)]
struct CommitState {
    last_call: u64,
    /// Calls up to this one have ended, or can no longer be read.
    last_finished: u64,
    /// Set once the worker has decided what it may abort.
    is_closed: bool,
}

impl Commits {
    /// Commits all calls up to this number, unless it is too late.
    pub fn extend_to(&self, number: u64) -> bool {
        let mut state = lock(&self.0);
        if !state.is_closed {
            state.last_call = number.max(state.last_call);
        }
        !state.is_closed
    }

    pub fn covers(&self, number: u64) -> bool {
        number <= lock(&self.0).last_call
    }

    pub(super) fn mark_finished_up_to(&self, number: u64) {
        lock(&self.0).last_finished = number;
    }

    /// Takes no more commits, and says whether the communicator may be aborted.
    pub(super) fn close(&self) -> bool {
        let mut state = lock(&self.0);
        state.is_closed = true;
        state.last_call <= state.last_finished
    }
}

impl Worker {
    /// Ends in good order if the peers allow it. Otherwise the caller aborts.
    pub(super) fn finalize(&mut self) {
        if self.health.check().is_ok() {
            let started = self.shared.handle.start_finalize();
            match self.wait_until_ready(started, "closing NCCL", TIME_TO_CLOSE) {
                Ok(()) => self.shared.handle.destroy(),
                Err(error) => tracing::debug!("aborting the NCCL communicator: {error}"),
            }
        }
    }

    pub(super) fn abort_after(&mut self, error: Error, requests: Receiver<LaunchRequest>) {
        self.shared.commits.close();
        self.shared.heartbeat(true);
        // After a device error the kernel has failed already, so waiting for it is no use.
        let grace = match error {
            Error::Device(_) => Duration::ZERO,
            _ => {
                self.health.fail(error.clone());
                TIME_TO_CLOSE
            }
        };
        // A rank that aborts the group is still alive, so kernels that all have launched can end.
        // Let them: the other ranks may have committed more calls than this one.
        let is_abort = matches!(error, Error::Group(burn_ddp_gloo::Error::Aborted { .. }));
        let let_all_finish = is_abort && self.health.group.min_ranks().is_none();
        self.let_calls_finish(let_all_finish, grace);
        let stage = match self.shared.commits.close() {
            true => CallStage::Abandoned,
            false => CallStage::Failed(self.fail_context(&error)),
        };
        self.shared.commits.mark_finished_up_to(u64::MAX);
        let cause = self.health.fail(error);
        let rank = self.health.rank;
        tracing::debug!(rank, "aborting the NCCL communicator: {cause}");

        // Waiters learn of it before the abort, which may block. Freeing memory waits for the
        // device, so no buffer goes before the abort.
        let waiting = self.waiting.drain(..).chain(requests.try_iter());
        let calls = (waiting.map(|request| request.call))
            .chain(self.ended.drain(..).map(|(call, _)| call))
            .chain(self.running.drain(..).map(|(call, _)| call));
        let buffers = calls.map(|call| {
            let buffer = lock(&call.buffer).take();
            call.progress.set(stage.clone());
            buffer
        });
        let buffers: Vec<Option<Buffer>> = buffers.collect();
        self.shared.handle.abort();
        if !buffers.is_empty() && !self.stream_drains() {
            // A kernel may yet write to them, so the memory must never be used again.
            let count = buffers.len();
            tracing::warn!("NCCL's kernels did not stop: {count} buffers stay allocated");
            std::mem::forget(buffers);
        }
    }

    /// Waits for the committed calls, or for `all` that were enqueued. They finish if every peer has
    /// launched them, whatever has become of its host since.
    fn let_calls_finish(&mut self, all: bool, limit: Duration) {
        let since = Instant::now();
        while let Some((call, Some(_))) = self.running.front() {
            let is_committed = self.shared.commits.covers(call.progress.number);
            if !is_committed && (call.needs_confirmation || !all) {
                return;
            }
            self.shared.heartbeat(true);
            match self.take_finished() {
                Ok(Some(call)) if is_committed && !call.needs_confirmation => {
                    call.progress.set(CallStage::Ended(Instant::now()));
                }
                Ok(Some(call)) => call.progress.set(CallStage::Abandoned),
                Ok(None) if since.elapsed() < limit => pause(since),
                _ => return,
            }
        }
    }

    /// Keeps the work that is queued behind a committed call from running on garbage.
    fn fail_context(&self, cause: &Error) -> Error {
        let (rank, gpu) = (self.health.rank, self.gpu.index);
        let message = format!(
            "{cause}. Rank {rank} had gone on ahead of a collective that now cannot finish, so all \
             that it has on GPU {gpu} is lost, and reading it fails. Resume from a checkpoint; to \
             outlive such failures, turn recovery on"
        );
        last_resort::fail_context(&self.gpu, rank, cause, message)
    }

    fn stream_drains(&self) -> bool {
        let since = Instant::now();
        let Ok(end) = self.gpu.shared.stream.0.mark() else {
            return false;
        };
        while end.is_reached() == Ok(false) && since.elapsed() < TIME_TO_CLOSE {
            pause(since);
        }
        end.is_reached() == Ok(true)
    }
}
