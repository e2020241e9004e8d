//! Has every rank's disk follow the first rank's, which alone has the manifests.
//!
//! A shard whose manifest is not on that disk may have one on an earlier first rank's. So its name
//! says which folder got the manifest, and only that folder can show it to be of no use.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::claim::SET_ASIDE;
use super::files::{create_folder, file_error, names_in, remove, rename, write_sealed};
use super::shard_files::{FOLDER, Origin};
use super::{Keep, Listing, prune};
use crate::Result;
use crate::checkpoint::Run;
use crate::support::{mix, short_hash};

const ID_FILE: &str = "ddp-id";

/// A number that names `folder`, and no copy of it. The first call makes it.
pub(in crate::checkpoint) fn folder_id(folder: &Path) -> Result<u64> {
    let path = folder.join(ID_FILE);
    if !path.exists() {
        write_sealed(&path, &Run::random_id())?;
    }
    let read = || Ok((fs::read(&path)?, time_of_arrival(&fs::metadata(&path)?)));
    let (bytes, time) = read().map_err(|error: io::Error| file_error("read", &path, error))?;
    Ok(mix(&[short_hash(blake3::hash(&bytes)), time]))
}

/// A time that copying a file does not keep.
fn time_of_arrival(file: &fs::Metadata) -> u64 {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        mix(&[file.ctime() as u64, file.ctime_nsec() as u64])
    }
    #[cfg(windows)]
    std::os::windows::fs::MetadataExt::creation_time(file)
}

/// What becomes of the shards, by their stems.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::checkpoint) struct Sweep {
    in_use: BTreeSet<String>,
    pruned: BTreeSet<String>,
    /// With the subfolder that the manifest is in.
    set_aside: BTreeMap<String, String>,
    /// `None` if a manifest cannot be read, since that could name any shard.
    folder_id: Option<u64>,
}

impl Sweep {
    /// Prunes the first rank's `folder`.
    pub(in crate::checkpoint) fn after_pruning(
        folder: &Path,
        (run, serial): (&Run, u64),
        keep: &Keep,
    ) -> Result<Self> {
        let before = stems(&Listing::of(folder)?);
        prune(folder, run, serial, keep)?;
        let (listing, mut sweep) = (Listing::of(folder)?, Self::default());
        if !is_readable(&listing) {
            return Ok(sweep);
        }
        sweep.in_use = stems(&listing);
        sweep.pruned = &before - &sweep.in_use;
        sweep.folder_id = Some(folder_id(folder)?);
        for name in names_in(folder)?
            .iter()
            .filter(|it| it.starts_with(SET_ASIDE))
        {
            let listing = Listing::of(&folder.join(name))?;
            sweep.folder_id.take_if(|_| !is_readable(&listing));
            (sweep.set_aside).extend(stems(&listing).into_iter().map(|stem| (stem, name.clone())));
        }
        Ok(sweep)
    }

    /// Ranks that share `folder` may do this at the same time.
    pub(in crate::checkpoint) fn apply(
        &self,
        folder: &Path,
        (run, serial): (&Run, u64),
    ) -> Result<()> {
        for file in names_in(&folder.join(FOLDER))? {
            let Some((stem, origin)) = Origin::of(&file).filter(|it| !self.in_use.contains(it.0))
            else {
                continue;
            };
            let path = folder.join(FOLDER).join(&file);
            let is_over = origin.run != run.id || origin.serial < serial;
            if let Some(subfolder) = self.set_aside.get(stem) {
                let aside = folder.join(subfolder).join(FOLDER);
                create_folder(&aside)?;
                rename(&path, &aside.join(&file))
                    .or_else(|error| if path.exists() { Err(error) } else { Ok(()) })?;
            } else if self.pruned.contains(stem) || is_over && self.folder_id == Some(origin.folder)
            {
                remove(&path)?;
            }
        }
        Ok(())
    }
}

fn stems(listing: &Listing) -> BTreeSet<String> {
    let shards = listing.found.iter().flat_map(|it| &it.shards);
    shards.map(|it| it.stem.clone()).collect()
}

fn is_readable(listing: &Listing) -> bool {
    (listing.found.iter()).all(|it| !it.has_manifest || it.run.is_some())
}
