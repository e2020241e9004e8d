//! Ties a communicator to one generation of the host group: each learns of the other's failure.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use burn_ddp_gloo::Group;

use crate::{Error, Result};

/// NCCL can fail on a dead peer a moment before the host group knows which rank died.
const TIME_TO_NAME_A_PEER: Duration = Duration::from_secs(1);

/// Records whether a communicator has failed, and why. Clones share the record.
#[derive(Clone, Debug)]
pub(crate) struct Health {
    pub group: Group,
    pub rank: usize,
    pub world_size: usize,
    generation: u64,
    failure: Arc<OnceLock<Error>>,
    /// Set once NCCL has made the communicator on this rank.
    is_initialized: Arc<AtomicBool>,
    /// Set after the self-test. Until then a failure does not abort the group, which can still do
    /// without NCCL.
    has_started: Arc<AtomicBool>,
}

impl Health {
    pub fn new(group: &Group) -> Self {
        Self {
            group: group.clone(),
            rank: group.rank(),
            world_size: group.world_size(),
            generation: group.generation(),
            failure: Arc::default(),
            is_initialized: Arc::default(),
            has_started: Arc::default(),
        }
    }

    pub fn mark_initialized(&self) {
        self.is_initialized.store(true, Ordering::SeqCst);
    }

    pub fn is_initialized(&self) -> bool {
        self.is_initialized.load(Ordering::SeqCst)
    }

    pub fn mark_started(&self) {
        self.has_started.store(true, Ordering::SeqCst);
    }

    /// The first failure of the communicator or of its generation.
    pub fn check(&self) -> Result<()> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        self.group.check()?;
        if self.group.generation() != self.generation {
            return Err(Error::Outdated);
        }
        Ok(())
    }

    /// Ends the generation on every rank because of `error`, unless the group knows a better cause.
    pub fn fail(&self, error: Error) -> Error {
        let has_started = self.has_started.load(Ordering::SeqCst);
        if matches!(error, Error::Device(_)) && self.world_size > 1 && has_started {
            let started = Instant::now();
            while self.check().is_ok() && started.elapsed() < TIME_TO_NAME_A_PEER {
                pause(started);
            }
        }
        let known = self.check().err();
        let must_abort_group = known.is_none() && has_started;
        let cause = self.failure.get_or_init(|| {
            if must_abort_group {
                self.group.abort(&error.to_string());
            }
            known.unwrap_or(error)
        });
        cause.clone()
    }

    pub fn timeout(&self) -> Duration {
        self.group.collective_timeout()
    }

    pub fn device_error(&self, during: &str, what: &str) -> Error {
        Error::Device(format!("{during} failed on rank {}: {what}", self.rank))
    }

    pub fn timeout_error(&self, during: &str, limit: Duration) -> Error {
        Error::Timeout(format!(
            "{during} did not finish on rank {} within {limit:?}. Run with NCCL_DEBUG=INFO to see \
             what NCCL waits for, or raise BURN_DDP_TIMEOUT",
            self.rank
        ))
    }
}

/// Lets time pass between two polls, unless the thread is unparked. A short wait only yields, and
/// a longer one sleeps for a twentieth of the time so far, which bounds the time lost.
pub(crate) fn pause(waiting_since: Instant) {
    match waiting_since.elapsed() {
        waited if waited < Duration::from_micros(500) => thread::yield_now(),
        waited => thread::park_timeout((waited / 20).min(Duration::from_millis(2))),
    }
}
