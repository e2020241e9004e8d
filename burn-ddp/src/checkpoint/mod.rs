//! Training state in named parts, for another rank or a later run.
//!
//! A handover and a checkpoint carry the same [`parts`]. A [`Transfer`] streams them between ranks,
//! and a [`Checkpointer`] takes them to and from the [`disk`].

mod checkpointer;
mod choice;
mod disk;
mod export;
pub(crate) mod parts;
mod resume;
mod run;
mod sharded;
mod streaming;
mod transfer;
mod writer;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use checkpointer::Checkpointer;
pub(crate) use choice::{Resume, Start};
pub(crate) use export::export;
pub(crate) use run::Run;
pub(crate) use transfer::Transfer;

use crate::comm::gather;
use crate::{Error, HostGroup, Result};

/// The name of a checkpoint that is not one of a Learner's epochs.
pub(crate) fn name_of_step(steps: u64) -> String {
    format!("step-{steps}")
}

/// The number of finished epochs in the checkpoint that `start` would load from `folder` alone.
#[cfg(feature = "train")]
pub(crate) fn likely_epoch(folder: &std::path::Path, start: &Start) -> Option<usize> {
    let listings = [disk::Listing::of(folder).ok()?];
    let choice = choice::choose(&listings, start).ok()?;
    choice.candidates.first().map(|(_, found)| found.epoch)
}

/// The part that holds one rank's own state.
fn part_of_rank(rank: usize) -> String {
    format!("rank{rank}")
}

fn rank_of_part(part: &str) -> Option<usize> {
    part.strip_prefix("rank")?.parse().ok()
}

/// Every rank's value, or else the same error on all: that of the first rank which has one.
fn agree<T: Serialize + DeserializeOwned>(
    peers: &HostGroup,
    label: &str,
    own: Result<T>,
) -> Result<Vec<T>> {
    let all = gather(peers, label, &own.map_err(|error| error.to_string()))?;
    let name_rank = |(rank, it): (usize, Result<T, String>)| {
        it.map_err(|error| Error::Checkpoint(format!("rank {rank}: {error}")))
    };
    all.into_iter().enumerate().map(name_rank).collect()
}
