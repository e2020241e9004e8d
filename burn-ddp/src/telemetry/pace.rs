//! Decides which steps a progress line follows.
//!
//! The ranks' clocks differ, so rank 0's decides. It says so in the message that opens a step.

use std::time::{Duration, Instant};

use burn_ddp_gloo::internal::duration_variable;

use crate::Result;

const INTERVAL: Duration = Duration::from_secs(5);

/// That of one model.
pub(crate) struct ReportPace {
    interval: Duration,
    /// `None` if this rank would print no lines.
    next: Option<Instant>,
    /// When the last step began, if a line is to follow it.
    due_since: Option<Instant>,
}

impl ReportPace {
    /// The first step gets a line, as a sign of life.
    pub(crate) fn from_env() -> Result<Self> {
        Ok(Self {
            interval: duration_variable("BURN_DDP_LOG_INTERVAL")?.unwrap_or(INTERVAL),
            next: Some(Instant::now()),
            due_since: None,
        })
    }

    /// No line is then due for as long as this rank is rank 0.
    #[cfg(feature = "train")]
    pub(crate) fn silence(&mut self) {
        self.next = None;
    }

    /// By this rank's own clock.
    pub(crate) fn is_time(&self) -> bool {
        self.next.is_some_and(|next| next <= Instant::now())
    }

    /// Notes what holds for the step under way, on all ranks.
    pub(crate) fn agree(&mut self, is_due: bool) {
        self.due_since = is_due.then(Instant::now);
    }

    pub(crate) fn end_step(&mut self) {
        if let Some((next, since)) = self.next.as_mut().zip(self.due_since) {
            *next = since + self.interval;
        }
    }

    /// Whether a line follows the last step.
    pub(crate) fn is_due(&self) -> bool {
        self.due_since.is_some()
    }
}
