//! The files that each rank writes of a sharded checkpoint. No name is ever used twice.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::files::{create_folder, file_error, remove, rename, sync_folder};
use super::reading::DAMAGED;
use crate::Result;
use crate::checkpoint::parts::{LazyRecord, MODEL, OPTIMIZER, Parts};

pub(super) const FOLDER: &str = "shards";
const PARTS: [&str; 2] = [MODEL, OPTIMIZER];

/// One rank's two files. Manifests store this, so its fields are a format.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::checkpoint) struct ShardFiles {
    /// Its [`Origin`] and the rank.
    pub(super) stem: String,
    /// Those of the model's and the optimizer's record.
    checksums: [String; 2],
}

/// Which checkpoint a shard belongs to.
#[derive(Clone, Copy)]
pub(in crate::checkpoint) struct Origin {
    pub(in crate::checkpoint) run: u64,
    pub(in crate::checkpoint) serial: u64,
    /// The id of the folder that gets its manifest.
    pub(in crate::checkpoint) folder: u64,
}

impl Origin {
    /// With the stem, if `file` is named like a shard's.
    pub(super) fn of(file: &str) -> Option<(&str, Self)> {
        let (stem, _) = file.rsplit_once('-')?;
        let mut fields = stem.split('-');
        let mut next = |radix| u64::from_str_radix(fields.next()?, radix).ok();
        let (run, serial, folder) = (next(16)?, next(10)?, next(16)?);
        Some((
            stem,
            Self {
                run,
                serial,
                folder,
            },
        ))
    }
}

impl ShardFiles {
    /// For `parts`, which has the model's and the optimizer's.
    pub(in crate::checkpoint) fn new(
        Origin {
            run,
            serial,
            folder,
        }: Origin,
        rank: usize,
        parts: &Parts,
    ) -> Result<Self> {
        let [model, optimizer] = PARTS.map(|part| parts.0[part].checksum());
        Ok(Self {
            stem: format!("{run:x}-{serial}-{folder:x}-{rank}"),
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
}
