//! Gives a deadline to a wait that cannot be interrupted, such as one for a GPU.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Group, Result, system::lock};

/// How often a wait checks whether the group has failed.
const POLL: Duration = Duration::from_millis(50);

type BlockingWait = Box<dyn FnOnce() + Send>;

/// A thread that waits for a device in the caller's place, and is left behind if the device hangs.
/// It starts with the first wait, and ends with the last clone.
#[derive(Clone, Debug, Default)]
pub struct DeadlineThread(Arc<Mutex<Option<Sender<BlockingWait>>>>);

impl DeadlineThread {
    /// Runs `wait` for at most the group's collective time-out. The outer error is a failure of
    /// the group meanwhile, and the inner one says why `wait` did not return.
    pub fn run<T: Send + 'static>(
        &self,
        group: &Group,
        wait: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Result<T, String>> {
        // Put back only on success, so that a thread that hangs is never used again.
        let idle = lock(&self.0).take();
        let thread = match idle.map_or_else(start_thread, Ok) {
            Ok(thread) => thread,
            Err(error) => return Ok(Err(error.to_string())),
        };
        let (sender, outcome) = mpsc::channel();
        let _ = thread.send(Box::new(move || drop(sender.send(wait()))));
        let (since, limit) = (Instant::now(), group.collective_timeout());
        while since.elapsed() < limit {
            match outcome.recv_timeout(POLL) {
                Ok(value) => {
                    *lock(&self.0) = Some(thread);
                    return Ok(Ok(value));
                }
                Err(RecvTimeoutError::Timeout) => group.check()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Ok(Err("the wait for the device panicked".into()));
                }
            }
        }
        Ok(Err(format!("the device is still busy after {limit:?}")))
    }
}

fn start_thread() -> std::io::Result<Sender<BlockingWait>> {
    let (sender, waits) = mpsc::channel::<BlockingWait>();
    let thread = thread::Builder::new().name("burn-ddp-device".into());
    thread.spawn(move || waits.into_iter().for_each(|wait| wait()))?;
    Ok(sender)
}
