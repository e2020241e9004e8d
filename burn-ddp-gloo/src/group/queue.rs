//! Keeps a group's calls in the order issued, whichever thread runs them.

use std::{
    cell::Cell,
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread::JoinHandle,
};

use crate::{
    Result,
    system::{lock, spawn},
};

pub(super) type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    /// The queue whose jobs this thread runs.
    static SERVING: Cell<*const Queue> = const { Cell::new(std::ptr::null()) };
}

#[derive(Default)]
struct QueueState {
    next_ticket: u64,
    /// The ticket whose turn it is.
    current_ticket: u64,
    jobs: VecDeque<(u64, Job)>,
    thread: Option<JoinHandle<()>>,
    is_closed: bool,
}

/// A ticket lock in which some tickets belong to jobs for the progress thread.
///
/// Waiting for the lock needs no deadline: every call ahead has its own.
#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<QueueState>,
    ticket_changed: Condvar,
}

/// Holds the lock, and so the right to use the channel. Dropping it serves the next ticket.
pub(super) struct QueueGuard<'a>(&'a Queue);

impl Drop for QueueGuard<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.current_ticket += 1;
        if state.current_ticket < state.next_ticket {
            self.0.ticket_changed.notify_all();
        }
    }
}

impl Queue {
    /// Whether this is the queue's progress thread, inside a job that holds the lock already.
    fn is_in_job(&self) -> bool {
        std::ptr::eq(SERVING.get(), self)
    }

    pub fn is_progress_thread() -> bool {
        !SERVING.get().is_null()
    }

    /// Waits for all earlier calls. Gives `None` inside a job, which holds the lock already.
    pub fn acquire(&self) -> Option<QueueGuard<'_>> {
        if self.is_in_job() {
            return None;
        }
        let mut state = lock(&self.state);
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        drop(
            self.ticket_changed
                .wait_while(state, |s| s.current_ticket != ticket),
        );
        Some(QueueGuard(self))
    }

    /// Has the progress thread run `job` after all earlier calls. Inside a job it runs at once.
    pub fn submit(self: &Arc<Self>, job: Job) -> Result<()> {
        let mut state = lock(&self.state);
        if self.is_in_job() || state.is_closed {
            drop(state);
            let _guard = self.acquire();
            job();
            return Ok(());
        }
        if state.thread.is_none() {
            let queue = self.clone();
            state.thread = Some(spawn("ddp-progress", move || queue.serve())?);
        }
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        state.jobs.push_back((ticket, job));
        let is_due = state.current_ticket == ticket;
        drop(state);
        if is_due {
            self.ticket_changed.notify_all();
        }
        Ok(())
    }

    fn serve(&self) {
        SERVING.set(self);
        loop {
            let must_wait = |state: &mut QueueState| match state.jobs.front() {
                Some((ticket, _)) => *ticket != state.current_ticket,
                None => !state.is_closed,
            };
            let state = self.ticket_changed.wait_while(lock(&self.state), must_wait);
            let next = state
                .unwrap_or_else(PoisonError::into_inner)
                .jobs
                .pop_front();
            let Some((_, job)) = next else {
                return;
            };
            let _guard = QueueGuard(self);
            job();
        }
    }

    /// Lets the queued jobs finish, and ends the progress thread.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        let thread = state.thread.take();
        drop(state);
        self.ticket_changed.notify_all();
        if let Some(thread) = thread.filter(|_| !self.is_in_job()) {
            let _ = thread.join();
        }
    }
}
