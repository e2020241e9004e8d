//! Layers that work across ranks.

mod marker;
mod sync_batch_norm;

#[cfg(feature = "train")]
pub(crate) use marker::has_plain_batch_norm;
pub use sync_batch_norm::SyncBatchNorm;
