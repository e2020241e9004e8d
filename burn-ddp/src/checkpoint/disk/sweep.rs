//! Has every rank's disk follow the first rank's, which alone has the manifests.
//!
//! A shard whose manifest is not on that disk may have one on an earlier first rank's. So its name
//! says which folder got the manifest, and only that folder can show it to be of no use.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::claim::SET_ASIDE;
use super::files::{create_folder, names_in, remove, rename, unseal, write_sealed};
use super::shard_files::{FOLDER, Origin};
use super::{Keep, Listing, prune};
use crate::Result;
use crate::checkpoint::Run;
use crate::comm::decode;

const ID_FILE: &str = "ddp-id";

/// A random number that names `folder`. The first call makes it.
pub(in crate::checkpoint) fn folder_id(folder: &Path) -> Result<u64> {
    let (path, new) = (folder.join(ID_FILE), Run::random_id());
    let stored = fs::read(&path).ok();
    let stored = stored.and_then(|bytes| decode(unseal(&bytes)?).ok());
    stored.map_or_else(|| write_sealed(&path, &new).map(|()| new), Ok)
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
        let (listing, mut set_aside) = (Listing::of(folder)?, BTreeMap::new());
        let names = names_in(folder)?.into_iter();
        for name in names.filter(|it| it.starts_with(SET_ASIDE)) {
            let stems = stems(&Listing::of(&folder.join(&name))?).into_iter();
            set_aside.extend(stems.map(|stem| (stem, name.clone())));
        }
        let is_readable = (listing.found.iter()).all(|it| !it.has_manifest || it.run.is_some());
        let in_use = stems(&listing);
        Ok(Self {
            pruned: if is_readable {
                &before - &in_use
            } else {
                BTreeSet::new()
            },
            folder_id: is_readable.then(|| folder_id(folder)).transpose()?,
            in_use,
            set_aside,
        })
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
