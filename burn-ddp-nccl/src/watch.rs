//! Ties a communicator to one generation of the host group: each learns of the other's failure.

use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use burn_ddp_gloo::Group;

use crate::{Error, Result};

/// NCCL can trip over a dead peer a moment before the host group names it.
const TIME_TO_NAME_A_PEER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub(crate) struct Watch {
    pub group: Group,
    pub rank: usize,
    pub world_size: usize,
    generation: u64,
    failure: Arc<OnceLock<Error>>,
}

impl Watch {
    pub fn new(group: &Group) -> Self {
        Self {
            group: group.clone(),
            rank: group.rank(),
            world_size: group.world_size(),
            generation: group.generation(),
            failure: Arc::default(),
        }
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
        if matches!(error, Error::Device(_)) && self.world_size > 1 {
            let started = Instant::now();
            while self.check().is_ok() && started.elapsed() < TIME_TO_NAME_A_PEER {
                thread::sleep(pause(started));
            }
        }
        let known = self.check().err();
        let is_news = known.is_none();
        let cause = self.failure.get_or_init(|| {
            if is_news {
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

/// How long to sleep between polls: a twentieth of the wait so far, which bounds the time lost.
pub(crate) fn pause(waiting_since: Instant) -> Duration {
    (waiting_since.elapsed() / 20).clamp(Duration::from_micros(10), Duration::from_millis(2))
}
