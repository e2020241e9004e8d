//! Makes a folder one run's, by setting aside the checkpoints of others.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::Listing;
use super::files::{
    create_folder, file_error, names_in, rename, sync_folder, unseal, write_sealed,
};
use super::listing::{manifest_file, parse_part_file};
use super::staging::clear_partials;
use crate::Result;
use crate::checkpoint::Run;
use crate::comm::decode;
use crate::support::warn;

const FILE: &str = "ddp-run";
pub(super) const SET_ASIDE: &str = "earlier-";

/// Says which run has the folder, from before its first checkpoint. This is a stored format.
#[derive(Serialize, Deserialize)]
pub(in crate::checkpoint) struct Marker {
    pub(in crate::checkpoint) run: Run,
    /// The subfolder that the checkpoints of other runs are being moved to.
    pub(in crate::checkpoint) setting_aside: Option<String>,
}

impl Marker {
    pub(in crate::checkpoint) fn read(folder: &Path) -> Result<Option<Self>> {
        use io::ErrorKind::{NotADirectory, NotFound};
        let path = folder.join(FILE);
        let bytes = match fs::read(&path) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(None),
            bytes => bytes.map_err(|error| file_error("read", &path, error))?,
        };
        let marker = unseal(&bytes).and_then(|content| decode(content).ok());
        marker
            .map(Some)
            .ok_or_else(|| file_error("read", &path, "it is damaged"))
    }

    fn write(&self, folder: &Path) -> Result<()> {
        write_sealed(&folder.join(FILE), self).map(|()| sync_folder(folder))
    }
}

/// Returns the subfolder that other runs' checkpoints went to, if there were any.
pub(in crate::checkpoint) fn claim(folder: &Path, run: &Run) -> Result<Option<PathBuf>> {
    let Listing {
        marker, mut found, ..
    } = Listing::of(folder)?;
    found.retain(|found| !found.belongs_to(run));
    let files = names_in(folder)?;
    let taken = files
        .iter()
        .filter_map(|it| it.strip_prefix(SET_ASIDE)?.parse::<u64>().ok());
    let next = format!("{SET_ASIDE}{}", taken.max().unwrap_or(0).saturating_add(1));
    let unfinished = marker.and_then(|marker| marker.setting_aside);
    let mut marker = Marker {
        run: run.clone(),
        setting_aside: (!found.is_empty()).then(|| unfinished.unwrap_or(next)),
    };
    // From here on the other runs' checkpoints no longer count, even if a kill leaves them here.
    marker.write(folder)?;
    clear_partials(folder, u64::MAX)?;
    let Some(aside) = marker.setting_aside.take().map(|name| folder.join(name)) else {
        return Ok(None);
    };

    create_folder(&aside)?;
    let files = names_in(folder)?;
    for found in &found {
        let is_part = |file: &&String| parse_part_file(file).is_some_and(|it| it.1 == found.name);
        let manifest = files
            .iter()
            .filter(|file| **file == manifest_file(&found.name));
        (found.shards.iter()).try_for_each(|shard| shard.move_to(folder, &aside))?;
        for file in files.iter().filter(is_part).chain(manifest) {
            rename(&folder.join(file), &aside.join(file))?;
        }
    }
    sync_folder(&aside);
    marker.write(folder)?;
    let names = Vec::from_iter(found.iter().map(|found| &found.name));
    warn(&format!(
        "this run does not go on from the checkpoints {names:?}, so they are now in {}",
        aside.display()
    ));
    Ok(Some(aside))
}
