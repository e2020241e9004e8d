//! A call that is queued or running.

use std::{
    fmt,
    sync::{Arc, Condvar, Mutex, PoisonError},
};

use crate::{Result, system::lock};

struct Slot<R> {
    result: Mutex<Option<Result<R>>>,
    filled: Condvar,
}

/// The handle of a call that runs in the background. Dropping it does not cancel the call.
#[must_use = "the call's result, and its error, are only seen by waiting for it"]
pub struct Work<R>(Arc<Slot<R>>);

impl<R> Work<R> {
    pub(super) fn new() -> Self {
        Self(Arc::new(Slot {
            result: Mutex::new(None),
            filled: Condvar::new(),
        }))
    }

    /// A function that completes the work.
    pub(super) fn finisher(&self) -> impl FnOnce(Result<R>) + use<R> {
        let slot = self.0.clone();
        move |result| {
            *lock(&slot.result) = Some(result);
            slot.filled.notify_one();
        }
    }

    /// Blocks until the call has ended, which the group's time-outs make sure that it does.
    pub fn wait(self) -> Result<R> {
        let mut slot = lock(&self.0.result);
        loop {
            if let Some(result) = slot.take() {
                return result;
            }
            slot = self
                .0
                .filled
                .wait(slot)
                .unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        lock(&self.0.result).is_some()
    }
}

impl<R> fmt::Debug for Work<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut work = f.debug_struct("Work");
        work.field("is_done", &self.is_done()).finish()
    }
}
