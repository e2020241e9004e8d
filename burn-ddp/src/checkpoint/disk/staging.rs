//! Writes a checkpoint so that a kill at any moment leaves the old one or the new one.
//!
//! The parts and then the manifest go into a folder of their own, and from there into place. Who
//! finds such a folder finishes the move if the manifest is in it, and otherwise deletes it.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use super::files::{
    PARTIAL, create_folder, file_error, names_in, remove, rename, sync_folder, write_sealed,
};
use super::listing::{manifest_file, part_file};
use super::manifest::Checksums;
use super::reading::hash_file;
use super::{Found, Listing, Manifest};
use crate::Result;
use crate::checkpoint::Run;
use crate::checkpoint::parts::{Parts, Record};

/// Which of a run's checkpoints stay.
#[derive(Clone)]
pub(crate) struct Keep {
    /// At least 1.
    pub(crate) newest: usize,
    pub(crate) names: BTreeSet<String>,
    /// The serial numbers of those that may lack a shard, and so do not count among the newest.
    pub(crate) incomplete: BTreeSet<u64>,
}

/// A checkpoint that is being written. If it is dropped, it leaves nothing behind.
pub(in crate::checkpoint) struct Staging {
    folder: PathBuf,
    path: PathBuf,
    name: String,
    manifest: Manifest,
    /// Whether it has begun to replace another, and so may be the only whole checkpoint.
    is_needed: bool,
}

impl Staging {
    pub(in crate::checkpoint) fn begin(
        folder: &Path,
        name: &str,
        manifest: Manifest,
    ) -> Result<Self> {
        let path = folder.join(format!("{PARTIAL}{}", manifest.serial));
        create_folder(&path)?;
        let staging = Self {
            folder: folder.into(),
            path,
            name: name.into(),
            manifest,
            is_needed: false,
        };
        // A rank that was given up for lost may still be writing. Each writer makes its folder and
        // then looks for the other's, so at least one of them sees the other.
        let serial = staging.manifest.serial;
        let is_outrun = names_in(folder)?
            .iter()
            .any(|it| staged_serial(it) > Some(serial))
            || Listing::of(folder)?
                .found
                .iter()
                .any(|it| it.recency > (2, serial));
        if is_outrun {
            return Err(file_error(
                "write",
                &staging.path,
                "another rank has taken over",
            ));
        }
        clear_partials(folder, serial)?;
        Ok(staging)
    }

    pub(in crate::checkpoint) fn write(&mut self, part: &str, record: Record) -> Result<()> {
        let path = self.path.join(part_file(part, &self.name));
        let checksum = record.checksum()?;
        record
            .write_file(&path)
            .map_err(|error| file_error("write", &path, error))?;
        let file = File::options().write(true).open(&path);
        let hash = file
            .and_then(|file| file.sync_all())
            .and_then(|()| hash_file(&path));
        let checksums = Checksums {
            file: hash.map_err(|error| file_error("write", &path, error))?,
            record: checksum,
        };
        self.manifest.checksums.insert(part.into(), checksums);
        Ok(())
    }

    /// Writes the remaining `parts`, puts the checkpoint in place, and prunes those before it.
    pub(in crate::checkpoint) fn finish(mut self, parts: Parts, keep: &Keep) -> Result<()> {
        for (part, record) in parts.0 {
            self.write(&part, record)?;
        }
        let manifest = manifest_file(&self.name);
        write_sealed(&self.path.join(&manifest), &self.manifest)?;
        sync_folder(&self.path);

        self.is_needed = self.folder.join(&manifest).exists();
        let replaced = (self.is_needed).then(|| Found::from_manifest(&self.folder, &self.name));
        let moved = move_into_place(&self.folder, &self.path, &self.name);
        // If the manifest has gone, another rank has taken over, and the files are now its own.
        if moved.is_err() && !self.is_needed && self.path.join(&manifest).exists() {
            drop(remove(&self.path.join(&manifest)));
            for part in self.manifest.checksums.keys() {
                drop(remove(&self.folder.join(part_file(part, &self.name))));
            }
        }
        moved?;
        // The one that it replaced may have had more parts, as it does with more ranks.
        for part in replaced.iter().flat_map(|it| &it.parts) {
            if !self.manifest.checksums.contains_key(part) {
                remove(&self.folder.join(part_file(part, &self.name)))?;
            }
        }
        // Other ranks may not have written their shards yet.
        match self.manifest.shards.is_empty() {
            true => prune(&self.folder, &self.manifest.run, self.manifest.serial, keep),
            false => Ok(()),
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if !self.is_needed {
            drop(discard(&self.path, &self.name));
        }
    }
}

/// The manifest goes first, so that what is left never looks like a checkpoint.
fn discard(staging: &Path, name: &str) -> Result<()> {
    remove(&staging.join(manifest_file(name))).and_then(|()| remove(staging))
}

fn staged_serial(file: &str) -> Option<u64> {
    file.strip_prefix(PARTIAL)?.parse().ok()
}

fn move_into_place(folder: &Path, staging: &Path, name: &str) -> Result<()> {
    let manifest = manifest_file(name);
    for file in names_in(staging)?.iter().filter(|file| **file != manifest) {
        rename(&staging.join(file), &folder.join(file))?;
    }
    sync_folder(folder);
    rename(&staging.join(&manifest), &folder.join(&manifest))?;
    sync_folder(folder);
    remove(staging)
}

/// Deals with what the writers of the checkpoints before `serial` left unfinished.
pub(super) fn clear_partials(folder: &Path, serial: u64) -> Result<()> {
    for mut file in names_in(folder)? {
        if !is_partial(&file) || staged_serial(&file) >= Some(serial) {
            continue;
        }
        if staged_serial(&file).is_some() {
            // Under another name, it is out of reach of a writer that only froze.
            let (old, fenced) = (folder.join(&file), format!("{file}.stale"));
            remove(&folder.join(&fenced))?;
            match rename(&old, &folder.join(&fenced)) {
                Err(error) if old.exists() => return Err(error),
                _ => file = fenced,
            }
        }
        match Found::staged(folder, &file)? {
            Some(staged) => move_into_place(folder, &folder.join(&file), &staged.name),
            None => remove(&folder.join(&file)),
        }?;
    }
    Ok(())
}

/// Whether we gave `file` its name, in this version or the first. The user's files stay.
fn is_partial(file: &str) -> bool {
    file.strip_prefix(PARTIAL).is_some_and(|rest| {
        let is_number = |text: &str| text.parse::<u64>().is_ok();
        match (rest.strip_prefix("probe-"), rest.split_once('.')) {
            (Some(number), _) => u64::from_str_radix(number, 16).is_ok(),
            (_, Some((number, end))) => is_number(number) && (end == "stale" || is_number(end)),
            _ => rest == "file" || is_number(rest),
        }
    })
}

/// Deletes the checkpoints of `run`, up to `serial`, that are not to be kept.
pub(in crate::checkpoint) fn prune(
    folder: &Path,
    run: &Run,
    serial: u64,
    keep: &Keep,
) -> Result<()> {
    let mut found = Listing::of(folder)?.found;
    found.retain(|it| it.has_manifest && it.belongs_to(run) && it.recency <= (2, serial));
    found.sort_by_key(|it| it.recency);
    let mut complete = found
        .iter()
        .rev()
        .filter(|it| !keep.incomplete.contains(&it.serial));
    let oldest_kept = complete.nth(keep.newest - 1).map(|it| it.recency);
    for unwanted in found
        .iter()
        .rev()
        .filter(|it| Some(it.recency) < oldest_kept)
    {
        if !keep.names.contains(&unwanted.name) {
            // The manifest goes last, so that whoever prunes next knows whose files these are.
            for part in &unwanted.parts {
                remove(&folder.join(part_file(part, &unwanted.name)))?;
            }
            (unwanted.shards.iter()).try_for_each(|shard| shard.remove(folder))?;
            remove(&folder.join(manifest_file(&unwanted.name)))?;
        }
    }
    Ok(())
}
