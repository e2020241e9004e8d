//! Reads a checkpoint, and checks it against its manifest.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use super::Found;
use super::files::file_error;
use super::listing::{manifest_file, part_file};
use super::manifest::AnyVersion;
use crate::Result;
use crate::checkpoint::parts::{MODEL, OPTIMIZER, Parts, Record};
use crate::checkpoint::rank_of_part;

pub(super) const DAMAGED: &str =
    "it does not match its checksum, so it is damaged or was overwritten";

pub(in crate::checkpoint) struct Loaded {
    pub(in crate::checkpoint) shared: Parts,
    /// By rank. Each may be as large as the model, so it stays on disk until it is sent.
    pub(in crate::checkpoint) local: BTreeMap<usize, Box<dyn FnOnce() -> Result<Record>>>,
    /// The files of the model and the optimizer, if they are to be streamed.
    pub(in crate::checkpoint) streamed: Vec<PathBuf>,
}

impl Found {
    pub(in crate::checkpoint) fn read(&self, folder: &Path, streams: bool) -> Result<Loaded> {
        let mut loaded = Loaded {
            shared: Parts::default(),
            local: BTreeMap::new(),
            streamed: Vec::new(),
        };
        let mut checksums = BTreeMap::new();
        if self.has_manifest {
            let path = self.locate(folder, &manifest_file(&self.name));
            match AnyVersion::read(&path)? {
                AnyVersion::First(manifest) => {
                    let local = manifest.migrate(&mut loaded.shared)?;
                    for (rank, record) in local.into_iter().enumerate() {
                        loaded.local.insert(rank, Box::new(|| Ok(record)));
                    }
                }
                AnyVersion::Second(it) if it.serial == self.serial => checksums = it.checksums,
                _ => return Err(file_error("read", &path, "it has just been replaced")),
            }
        }
        for part in &self.parts {
            let path = self.locate(folder, &part_file(part, &self.name));
            let expected = checksums.remove(part);
            if let Some(expected) = &expected
                && hash_file(&path).map_err(|it| file_error("read", &path, it))? != expected.file
            {
                return Err(file_error("read", &path, DAMAGED));
            }
            if streams && [MODEL, OPTIMIZER].contains(&part.as_str()) {
                loaded.streamed.push(path);
                continue;
            }
            let read = || read_record(path, expected.map(|it| it.record));
            match rank_of_part(part) {
                Some(rank) => drop(loaded.local.insert(rank, Box::new(read))),
                None => loaded.shared.add(part, read()?),
            }
        }
        Ok(loaded)
    }
}

fn read_record(path: PathBuf, checksum: Option<String>) -> Result<Record> {
    let record = Record::read_file(&path).map_err(|error| file_error("read", &path, error))?;
    match checksum {
        Some(expected) if record.checksum()? != expected => Err(file_error("read", &path, DAMAGED)),
        _ => Ok(record),
    }
}

pub(super) fn hash_file(path: &Path) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    Ok(hasher
        .update_reader(File::open(path)?)?
        .finalize()
        .to_string())
}
