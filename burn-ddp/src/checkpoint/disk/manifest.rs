//! `ddp-NAME.msgpack`, in each of its versions. These types are a stored format.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use burn::prelude::*;
use serde::{Deserialize, Serialize};

use super::ShardFiles;
use super::files::{file_error, unseal};
use super::listing::manifest_file;
use crate::checkpoint::Run;
use crate::checkpoint::parts::{HOOKS, LEARNER, PROGRESS, Parts, Record, Snapshot};
use crate::comm::decode;
use crate::{Position, Result};

const VERSION: u32 = 2;

/// A MessagePack map, and then its BLAKE3 hash.
#[derive(Serialize, Deserialize)]
pub(in crate::checkpoint) struct Manifest {
    version: u32,
    /// Rises with each checkpoint. It keeps its name so that the first release can read as far as
    /// the version, and ask for an upgrade.
    #[serde(rename = "saved_at")]
    pub(super) serial: u64,
    /// The Learner's. A custom loop keeps its own in a part.
    pub(super) position: Position,
    pub(super) run: Run,
    /// By part.
    pub(super) checksums: BTreeMap<String, Checksums>,
    /// The rest of the model and the optimizer, if they were sharded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(in crate::checkpoint) shards: Vec<ShardFiles>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Checksums {
    /// The BLAKE3 hash of the file.
    pub(super) file: String,
    /// [`Record::checksum`], taken from memory before writing and again after reading.
    pub(super) record: String,
}

impl Manifest {
    pub(in crate::checkpoint) fn exists(folder: &Path, name: &str) -> bool {
        folder.join(manifest_file(name)).exists()
    }

    pub(in crate::checkpoint) fn new(run: Run, serial: u64, position: Position) -> Self {
        Self {
            version: VERSION,
            serial,
            position,
            run,
            checksums: BTreeMap::new(),
            shards: Vec::new(),
        }
    }
}

/// It has no checksums and no run, and holds all but Burn's three records itself.
#[derive(Deserialize)]
pub(super) struct Version1 {
    /// Microseconds since 1970.
    pub(super) saved_at: u64,
    pub(super) position: Position,
    history: BTreeMap<String, BTreeMap<String, f64>>,
    pub(super) carry: Carry,
    local_hook_states: Vec<BTreeMap<String, TensorData>>,
}

#[derive(Deserialize)]
pub(super) struct Carry {
    #[serde(flatten)]
    pub(super) snapshot: Snapshot,
    hook_state: BTreeMap<String, TensorData>,
}

impl Version1 {
    /// Adds what it holds to `parts`, and returns each rank's own hook state.
    pub(super) fn migrate(self, parts: &mut Parts) -> Result<Vec<Record>> {
        #[derive(Serialize)]
        struct Learner {
            position: Position,
            history: BTreeMap<String, BTreeMap<String, f64>>,
        }
        let (position, history) = (self.position, self.history);
        parts.add(LEARNER, Record::of_value(&Learner { position, history })?);
        parts.add(PROGRESS, Record::of_value(&self.carry.snapshot)?);
        parts.add(HOOKS, Record::of_data(self.carry.hook_state));
        Ok(self
            .local_hook_states
            .into_iter()
            .map(Record::of_data)
            .collect())
    }
}

pub(super) enum AnyVersion {
    First(Version1),
    Second(Manifest),
    Newer,
}

impl AnyVersion {
    pub(super) fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Heading {
            version: u32,
        }
        let bytes = fs::read(path).map_err(|error| file_error("read", path, error))?;
        let version = decode(&bytes).map(|heading: Heading| heading.version);
        let manifest = match (version, unseal(&bytes)) {
            (Ok(1), _) => decode(&bytes).map(Self::First).ok(),
            (Ok(VERSION), Some(content)) => decode(content).map(Self::Second).ok(),
            (Ok(_), Some(_)) => Some(Self::Newer),
            _ => None,
        };
        manifest.ok_or_else(|| file_error("read", path, "it is damaged"))
    }
}
