//! What can go wrong.

/// The result of anything that involves NCCL or a GPU.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why NCCL cannot be used, or a call on it could not finish.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// NCCL cannot be used by these ranks. Their host group is unharmed.
    #[error("{0}")]
    Unavailable(String),

    /// An argument of a call is wrong. The communicator is unharmed.
    #[error("{0}")]
    InvalidArgument(String),

    /// NCCL or the CUDA driver reported a failure.
    #[error("{0}")]
    Device(String),

    /// A call outlasted the group's collective time-out.
    #[error("{0}")]
    Timeout(String),

    /// The group has regrouped since the communicator was made.
    #[error("the group has regrouped since this NCCL communicator was made: make a new one")]
    Outdated,

    /// The host group failed: a rank died or gave up, or ranks made different calls.
    #[error(transparent)]
    Group(#[from] burn_ddp_gloo::Error),
}
