//! A watchdog thread, which ends a hung kernel when the worker cannot.
//!
//! A thread that waits for the device inside the driver, as when it loads a kernel, can block other
//! threads' calls, the worker's polls among them. This thread makes no such call.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::last_resort::{end_process, ensure_it_stops};
use super::{Commits, TIME_TO_CLOSE};
use crate::handle::Handle;
use crate::health::Health;
use crate::stream::Event;
use crate::{Gpu, lock};

const POLL: Duration = Duration::from_millis(200);
/// How long after a failure the worker may stand still before this thread aborts in its place.
const TIME_TO_REACT: Duration = Duration::from_secs(2);

/// What the worker shares with its watchdog.
pub(super) struct WorkerShared {
    pub health: Health,
    pub handle: Handle,
    pub commits: Arc<Commits>,
    /// When the worker last showed that it is not blocked, or `None` while it is idle.
    pub last_heartbeat: Mutex<Option<Instant>>,
    /// The event behind the last kernel that a compute stream may be waiting for, until it is
    /// reached.
    pub awaited: Mutex<Option<Arc<Event>>>,
    /// Last, so that its context outlives the rest.
    pub gpu: Gpu,
}

impl WorkerShared {
    pub fn heartbeat(&self, is_busy: bool) {
        *lock(&self.last_heartbeat) = is_busy.then(Instant::now);
    }

    pub fn note_awaited(&self, done: &Arc<Event>) {
        // Dropped outside the lock, since destroying an event can block in the driver.
        let _earlier = lock(&self.awaited).replace(done.clone());
    }

    pub fn note_reached(&self, done: &Arc<Event>) {
        lock(&self.awaited).take_if(|awaited| Arc::ptr_eq(awaited, done));
    }

    /// Starts the watchdog, which ends soon after the worker has dropped this.
    pub fn start_watchdog(self: &Arc<Self>) -> io::Result<()> {
        let shared = Arc::downgrade(self);
        let watchdog = move || {
            while shared.upgrade().map(|it| it.check_worker()).is_some() {
                thread::sleep(POLL);
            }
        };
        let thread = thread::Builder::new().name("burn-ddp-monitor".into());
        thread.spawn(watchdog).map(drop)
    }

    fn check_worker(&self) {
        let silence = lock(&self.last_heartbeat).map_or(Duration::ZERO, |last| last.elapsed());
        let (health, limit) = (&self.health, self.health.timeout().saturating_mul(2));
        if silence > limit {
            health.fail(health.timeout_error("a call into the driver or NCCL", limit));
        }
        let (true, Err(cause)) = (silence > TIME_TO_REACT, health.check()) else {
            return;
        };
        if self.commits.close() {
            // First, because the abort may block, here or in the worker.
            let awaited = lock(&self.awaited).take();
            if let Some(done) = awaited {
                ensure_it_stops(done, &self.gpu, health, &cause);
            }
            self.handle.abort();
        } else if silence > 3 * TIME_TO_CLOSE {
            end_process(health.rank, &cause);
        }
    }
}
