//! Finds the checkpoints in a folder, whole or not.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::files::{PARTIAL, file_error, names_in};
use super::manifest::AnyVersion;
use super::{Marker, ShardFiles};
use crate::Result;
use crate::checkpoint::Run;
use crate::checkpoint::parts::{MODEL, OPTIMIZER, PROGRESS, SCHEDULER};

pub(super) const BURNS_PARTS: [&str; 3] = [MODEL, OPTIMIZER, SCHEDULER];

#[derive(Default, Serialize, Deserialize)]
pub(in crate::checkpoint) struct Listing {
    pub(in crate::checkpoint) marker: Option<Marker>,
    pub(in crate::checkpoint) found: Vec<Found>,
    /// What is wrong with the marker, if anything.
    pub(in crate::checkpoint) warning: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::checkpoint) struct Found {
    pub(in crate::checkpoint) name: String,
    /// Its manifest, or else one of its parts, for messages.
    pub(in crate::checkpoint) path: String,
    /// `None` if its files do not say. Then `problem` says why.
    pub(in crate::checkpoint) run: Option<Run>,
    pub(in crate::checkpoint) problem: Option<String>,
    /// Its place in its run.
    pub(in crate::checkpoint) serial: u64,
    /// The greatest is the newest.
    pub(in crate::checkpoint) recency: (u32, u64),
    pub(in crate::checkpoint) has_manifest: bool,
    pub(in crate::checkpoint) is_too_new: bool,
    pub(in crate::checkpoint) epoch: usize,
    pub(super) parts: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(in crate::checkpoint) shards: Vec<ShardFiles>,
    /// The folder that its writer had yet to move it out of.
    pub(super) staged_in: Option<String>,
}

pub(super) fn manifest_file(name: &str) -> String {
    format!("ddp-{name}.msgpack")
}

pub(super) fn part_file(part: &str, name: &str) -> String {
    format!("{part}-{name}.bpk")
}

/// The part and the checkpoint's name, if `file` is named like one of ours.
pub(super) fn parse_part_file(file: &str) -> Option<(&str, &str)> {
    let (part, name) = file.strip_suffix(".bpk")?.split_once('-')?;
    is_name(name).then_some((part, name))
}

pub(super) fn parse_manifest_file(file: &str) -> Option<&str> {
    let name = file.strip_prefix("ddp-")?.strip_suffix(".msgpack")?;
    is_name(name).then_some(name)
}

/// Version 1 wrote `step-spare` while it replaced a checkpoint.
fn is_name(name: &str) -> bool {
    name == "step-spare"
        || name
            .strip_prefix("step-")
            .unwrap_or(name)
            .parse::<u64>()
            .is_ok()
}

impl Listing {
    pub(in crate::checkpoint) fn of(folder: &Path) -> Result<Self> {
        let files = names_in(folder)?;
        let mut found = BTreeMap::new();
        for name in files.iter().filter_map(|file| parse_manifest_file(file)) {
            found.insert(name.to_owned(), Found::from_manifest(folder, name));
        }
        for staging in files.iter().filter(|file| file.starts_with(PARTIAL)) {
            let Some(staged) = Found::staged(folder, staging)? else {
                continue;
            };
            if found
                .get(&staged.name)
                .is_none_or(|it| it.recency < staged.recency)
            {
                found.insert(staged.name.clone(), staged);
            }
        }
        let mut loose = BTreeMap::<&str, BTreeSet<&str>>::new();
        for (part, name) in files.iter().filter_map(|file| parse_part_file(file)) {
            if !found.contains_key(name) && BURNS_PARTS.contains(&part) {
                loose.entry(name).or_default().insert(part);
            }
        }
        let loose =
            (loose.iter()).map(|(name, parts)| Found::without_manifest(folder, name, parts));
        let marker = Marker::read(folder);
        Ok(Self {
            warning: marker.as_ref().err().map(ToString::to_string),
            marker: marker.ok().flatten(),
            found: found.into_values().chain(loose).collect(),
        })
    }
}

impl Found {
    /// The checkpoint in `folder`'s subfolder `staging`, if it was written to the end.
    pub(super) fn staged(folder: &Path, staging: &str) -> Result<Option<Self>> {
        let files = names_in(&folder.join(staging))?;
        let name = files.iter().find_map(|file| parse_manifest_file(file));
        Ok(name.map(|name| Self {
            staged_in: Some(staging.into()),
            ..Self::from_manifest(&folder.join(staging), name)
        }))
    }

    pub(super) fn from_manifest(folder: &Path, name: &str) -> Self {
        let path = folder.join(manifest_file(name));
        let found = Self {
            name: name.into(),
            path: path.display().to_string(),
            has_manifest: true,
            ..Self::default()
        };
        match AnyVersion::read(&path) {
            Ok(AnyVersion::First(manifest)) => Self {
                run: Some(Run::of_version_1()),
                // A longer run may have left later checkpoints, which are not this one's.
                serial: manifest.carry.snapshot.steps,
                recency: (1, manifest.saved_at),
                epoch: manifest.position.epoch,
                parts: BURNS_PARTS.map(String::from).into(),
                ..found
            },
            Ok(AnyVersion::Second(manifest)) => Self {
                run: Some(manifest.run),
                serial: manifest.serial,
                recency: (2, manifest.serial),
                epoch: manifest.position.epoch,
                parts: manifest.checksums.into_keys().collect(),
                shards: manifest.shards,
                ..found
            },
            Ok(AnyVersion::Newer) => Self {
                problem: Some(
                    file_error("read", &path, "a newer burn-ddp wrote it; upgrade").to_string(),
                ),
                is_too_new: true,
                ..found
            },
            Err(error) => Self {
                problem: Some(error.to_string()),
                ..found
            },
        }
    }

    fn without_manifest(folder: &Path, name: &str, parts: &BTreeSet<&str>) -> Self {
        let found = Self {
            name: name.into(),
            path: folder
                .join(part_file(parts.first().unwrap_or(&MODEL), name))
                .display()
                .to_string(),
            ..Self::default()
        };
        // Plain Burn never writes this part.
        let is_ours = folder.join(part_file(PROGRESS, name)).exists();
        match name.parse::<usize>() {
            Ok(epoch) if parts.len() == BURNS_PARTS.len() && !is_ours => Self {
                run: Some(Run::of_plain_burn()),
                serial: epoch as u64,
                recency: (0, epoch as u64),
                epoch,
                parts: BURNS_PARTS.map(String::from).into(),
                ..found
            },
            _ => {
                let manifest = folder.join(manifest_file(name));
                Self {
                    problem: Some(file_error("read", &manifest, "it is missing").to_string()),
                    ..found
                }
            }
        }
    }

    pub(in crate::checkpoint) fn belongs_to(&self, run: &Run) -> bool {
        self.run
            .as_ref()
            .is_some_and(|own| run.owns(own, self.serial))
    }

    /// Where one of its files is.
    pub(super) fn locate(&self, folder: &Path, file: &str) -> PathBuf {
        let staged = self.staged_in.as_ref().map(|it| folder.join(it).join(file));
        staged
            .filter(|it| it.exists())
            .unwrap_or_else(|| folder.join(file))
    }
}
