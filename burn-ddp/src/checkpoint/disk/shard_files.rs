//! The files that each rank writes of a sharded checkpoint. No name is ever used twice.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Listing;
use super::files::{create_folder, file_error, names_in, remove, rename, sync_folder};
use super::reading::DAMAGED;
use crate::Result;
use crate::checkpoint::Run;
use crate::checkpoint::parts::{LazyRecord, MODEL, OPTIMIZER, Parts};

const FOLDER: &str = "shards";
const PARTS: [&str; 2] = [MODEL, OPTIMIZER];

/// One rank's two files. Manifests store this, so its fields are a format.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::checkpoint) struct ShardFiles {
    /// The run's id, the checkpoint's serial number and the rank.
    stem: String,
    /// Those of the model's and the optimizer's record.
    checksums: [String; 2],
}

impl ShardFiles {
    /// For `parts`, which has the model's and the optimizer's.
    pub(in crate::checkpoint) fn new(
        (run, serial, rank): (&Run, u64, usize),
        parts: &Parts,
    ) -> Result<Self> {
        let [model, optimizer] = PARTS.map(|part| parts.0[part].checksum());
        Ok(Self {
            stem: format!("{:x}-{serial}-{rank}", run.id),
            checksums: [model?, optimizer?],
        })
    }

    pub(in crate::checkpoint) fn paths(&self, folder: &Path) -> [PathBuf; 2] {
        PARTS.map(|part| {
            folder
                .join(FOLDER)
                .join(format!("{}-{part}.bpk", self.stem))
        })
    }

    /// If this fails, it leaves neither file.
    pub(in crate::checkpoint) fn write(&self, folder: &Path, mut parts: Parts) -> Result<()> {
        create_folder(&folder.join(FOLDER))?;
        let write = |(part, path): (&str, PathBuf)| {
            let written = parts.take(part)?.write_file(&path);
            written.map_err(|error| file_error("write", &path, error))?;
            let synced = File::options()
                .write(true)
                .open(&path)
                .and_then(|it| it.sync_all());
            synced.map_err(|error| file_error("write", &path, error))
        };
        let written = PARTS
            .into_iter()
            .zip(self.paths(folder))
            .try_for_each(write);
        sync_folder(&folder.join(FOLDER));
        sync_folder(folder);
        written.inspect_err(|_| drop(self.remove(folder)))
    }

    pub(in crate::checkpoint) fn verify(&self, folder: &Path) -> Result<()> {
        for (path, expected) in self.paths(folder).iter().zip(&self.checksums) {
            let checksum = LazyRecord::open(path).and_then(LazyRecord::checksum);
            if checksum.map_err(|error| file_error("read", path, error))? != *expected {
                return Err(file_error("read", path, DAMAGED));
            }
        }
        Ok(())
    }

    pub(super) fn remove(&self, folder: &Path) -> Result<()> {
        self.paths(folder).iter().try_for_each(|path| remove(path))
    }

    /// Moves those that are in `folder` to the checkpoint folder `other`.
    pub(super) fn move_to(&self, folder: &Path, other: &Path) -> Result<()> {
        create_folder(&other.join(FOLDER))?;
        let moves = self.paths(folder).into_iter().zip(self.paths(other));
        (moves.filter(|(from, _)| from.exists())).try_for_each(|(from, to)| rename(&from, &to))
    }

    /// The stems that the manifests in `folder` name.
    pub(in crate::checkpoint) fn in_use(folder: &Path) -> Result<BTreeSet<String>> {
        let found = Listing::of(folder)?.found.into_iter();
        Ok(found.flat_map(|it| it.shards).map(|it| it.stem).collect())
    }
}

/// Deletes the files of `run` from before the checkpoint `serial` that are not `in_use`. This is
/// how a rank with a disk of its own prunes.
pub(in crate::checkpoint) fn sweep(
    folder: &Path,
    (run, serial): (&Run, u64),
    in_use: &BTreeSet<String>,
) -> Result<()> {
    let is_unused = |file: &String| {
        let (stem, _) = file.rsplit_once('-')?;
        let mut fields = stem.split('-');
        let id = u64::from_str_radix(fields.next()?, 16).ok()?;
        let own: u64 = fields.next()?.parse().ok()?;
        Some(own < serial && run.owns_by_id(id, own) && !in_use.contains(stem))
    };
    let folder = folder.join(FOLDER);
    let mut unused = names_in(&folder)?
        .into_iter()
        .filter(|it| is_unused(it) == Some(true));
    unused.try_for_each(|file| remove(&folder.join(file)))
}
