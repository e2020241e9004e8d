//! What a sharded model adds to a checkpoint: every rank writes, and all must have finished.
//!
//! The first rank does not wait for the others before it writes the manifest. So a kill can leave a
//! checkpoint that lacks a shard, which a resume passes over. That is safe because nothing is
//! pruned before the ranks have settled.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::disk::{Keep, Origin, ShardFiles, Sweep};
use super::parts::{Parts, save_owned};
use super::{Run, agree};
use crate::strategy::sharded::Shards;
use crate::{HostGroup, Result};

/// This rank's part of a checkpoint, in memory. A rank that owns nothing has none.
pub(super) struct OwnShard(Option<(ShardFiles, Parts)>);

/// Says that a rank has written its part of a checkpoint.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Receipt {
    /// The checkpoint's serial number and name.
    pub(super) label: (u64, String),
    /// The number of receipts that make it whole.
    pub(super) writers: usize,
}

impl OwnShard {
    /// Also returns all ranks' files. Every rank makes this call.
    pub(super) fn copy(shards: &Shards, origin: Origin) -> Result<(Self, Vec<ShardFiles>)> {
        let (peers, mut parts) = (shards.group.host(), Parts::default());
        let mut owned = shards.first_owned();
        let copied = owned.try_for_each(|(index, _)| save_owned(shards, index, &mut parts));
        let describe = || ShardFiles::new(origin, peers.rank(), &parts);
        let own = copied.and_then(|()| (!parts.0.is_empty()).then(describe).transpose());
        let all = agree(peers, "shards of a checkpoint", own)?;
        let own = Self(all[peers.rank()].clone().map(|files| (files, parts)));
        Ok((own, all.into_iter().flatten().collect()))
    }

    /// A second call does nothing.
    pub(super) fn write(&mut self, folder: &Path) -> Result<()> {
        (self.0.take()).map_or(Ok(()), |(files, parts)| files.write(folder, parts))
    }
}

impl Receipt {
    /// The checkpoint that `all` ranks' receipts show to be whole.
    pub(super) fn whole(all: &[Self]) -> Option<(u64, String)> {
        let is_whole = |one: &&Self| all.iter().filter(|it| it == one).count() == one.writers;
        all.iter().find(is_whole).map(|it| it.label.clone())
    }
}

/// Prunes up to the whole checkpoint `serial`, on every rank's disk. Every rank makes this call.
pub(super) fn prune_all(
    peers: &HostGroup,
    folder: &Path,
    (run, serial): (&Run, u64),
    keep: &Keep,
) -> Result<()> {
    let own = (peers.rank() == 0).then(|| Sweep::after_pruning(folder, (run, serial), keep));
    let sweep = agree(peers, "checkpoints pruned", own.transpose())?.swap_remove(0);
    let swept = sweep.unwrap_or_default().apply(folder, (run, serial));
    agree(peers, "shards pruned", swept).map(drop)
}
