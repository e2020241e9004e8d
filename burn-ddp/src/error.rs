//! What can go wrong.

use std::fmt;

/// The result of a call that involves other ranks.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of distributed training. Its message names the cause, the rank and what to try.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The group could not form, lost a rank, timed out, or its ranks made different calls.
    #[error(transparent)]
    Group(#[from] burn_ddp_gloo::Error),

    /// The ranks hold different models or settings.
    #[error("{0}")]
    Mismatch(String),

    /// A replica no longer equals the others.
    #[error(
        "`{path}` on rank {rank} has drifted from rank {reference}'s by step {step}: give every \
         rank the same optimizer and learning rate, and make gradients only inside a step"
    )]
    #[non_exhaustive]
    Drift {
        /// The first parameter that differs.
        path: String,
        /// The first rank that disagrees with the most common value.
        rank: usize,
        /// A rank that holds the most common value.
        reference: usize,
        /// The number of steps taken.
        step: u64,
    },

    /// A call that cannot work as it was made.
    #[error("{0}")]
    Usage(String),

    /// The device is missing, unsupported, or failed.
    #[error("{0}")]
    Device(String),

    /// A [`Transport`](crate::Transport) failed.
    #[error("{0}")]
    Transport(String),

    /// Training state could not be saved, sent or loaded.
    #[error("{0}")]
    State(String),

    /// A checkpoint could not be written or resumed. Every rank gets this error from the same call.
    #[error("{0}")]
    Checkpoint(String),

    /// A rank got Ctrl-C or SIGTERM. Every rank gets this error from the same step.
    #[error("rank {rank} was asked to stop by a signal")]
    #[non_exhaustive]
    Stopped {
        /// The first rank that got the signal.
        rank: usize,
    },

    /// A process is joining the job. Every rank gets this error from the same step, and passes
    /// it to [`Ddp::recover`](crate::Ddp::recover).
    #[error(
        "a process is joining the job: pass this error to `Ddp::recover` or `Trainer::recover`"
    )]
    Joining,

    /// A batch could not be loaded.
    #[error("{0}")]
    Data(String),

    /// A step in f16 overflowed even with no loss scale. Every rank gets this error from that step.
    #[error(
        "the gradients of step {step} are not finite, even with the loss scale down to 1: if the \
         data and the learning rate are sound, the model's values are too large for f16, so use bf16"
    )]
    #[non_exhaustive]
    Overflow {
        /// The number of steps taken.
        step: u64,
    },

    /// The work of [`on_first_rank`](crate::ProcessGroup::on_first_rank) failed, for this reason.
    /// Every rank gets this error from that call.
    #[error("rank 0 failed at work that it does for all ranks: {0}")]
    FirstRank(String),
}

/// The message, because this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// Whether every rank meets this error by itself, so that none is left waiting.
    pub(crate) fn is_unanimous(&self) -> bool {
        matches!(
            self,
            Self::Mismatch(_)
                | Self::Checkpoint(_)
                | Self::Drift { .. }
                | Self::Overflow { .. }
                | Self::FirstRank(_)
                | Self::Stopped { .. }
                | Self::Joining
        )
    }
}
