//! One rank's view of a checkpoint folder. Nothing here communicates.
//!
//! | Name | Content |
//! |---|---|
//! | `PART-NAME.bpk` | One part of the checkpoint `NAME`, which is an epoch or `step-N` |
//! | `ddp-NAME.msgpack` | Its manifest |
//! | `shards/RUN-N-RANK-PART.bpk` | What one rank adds to a part, if the model is sharded |
//! | `partial-N/` | A checkpoint that is being written. It counts as soon as its manifest is there |
//! | `ddp-run` | The run that has the folder |
//! | `ddp-lock` | Locked while a job lives |
//! | `earlier-N/` | The checkpoints of another run, set aside |

mod claim;
mod files;
mod listing;
mod lock;
mod manifest;
mod reading;
mod shard_files;
mod staging;
mod sweep;

pub(super) use claim::{Marker, claim};
pub(super) use files::{Probe, file_error};
pub(super) use listing::{Found, Listing};
pub(super) use lock::FolderLock;
pub(super) use manifest::Manifest;
pub(super) use reading::Loaded;
pub(super) use shard_files::{Origin, ShardFiles};
pub(super) use staging::{Keep, Staging, prune};
pub(super) use sweep::{Sweep, folder_id};
