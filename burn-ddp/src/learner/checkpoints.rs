//! Checkpoints on disk: Burn's three files, and a manifest that is written last.
//!
//! A checkpoint is complete when its manifest exists, and the newest complete one is never
//! deleted, so a kill at any moment leaves one that loads.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;
use std::{fmt, fs, iter};

use burn::tensor::Bytes;
use burn::train::checkpoint::{Checkpointer, CheckpointerError};
use serde::{Deserialize, Serialize};

use super::metrics::History;
use super::records::{PARTS, Part, PartialRecords, Records};
use crate::checkpoint::{Snapshot, StoredTensors};
use crate::comm::{decode, encode};
use crate::support::lock;
use crate::{Error, Position, Result};

pub(super) const MANIFEST_VERSION: u32 = 1;
/// Starts the name of a checkpoint taken within an epoch. Others are named by their epoch.
const STEP_PREFIX: &str = "step-";
/// The name of a second copy, which exists while the newest checkpoint is being overwritten.
const SPARE: &str = "step-spare";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Resume {
    Epoch(usize),
    Latest,
}

/// `ddp-NAME.msgpack`: what resuming needs besides Burn's records. This is a stored format, as are
/// the types in it.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) version: u32,
    /// Microseconds since 1970.
    pub(super) saved_at: u64,
    pub(super) position: Position,
    pub(super) history: History,
    #[serde(rename = "carry")]
    pub(super) snapshot: Snapshot,
    pub(super) local_hook_states: Vec<StoredTensors>,
}

/// The part of a manifest that every version has.
#[derive(Deserialize)]
struct Heading {
    version: u32,
    saved_at: u64,
    position: Position,
}

impl Manifest {
    /// A time for the next manifest that is after `last`, even if the clock is not.
    pub(super) fn time_after(last: u64) -> u64 {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (now.as_micros() as u64).max(last.saturating_add(1))
    }
}

pub(super) struct Found {
    pub(super) name: String,
    pub(super) saved_at: u64,
    epoch: usize,
}

#[derive(Clone)]
pub(super) struct Checkpoints {
    directory: PathBuf,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// By epoch, the checkpoints that Burn's strategy may decide to save.
    expected: HashMap<usize, (Manifest, PartialRecords)>,
    /// The names to delete, once they are not the newest.
    unwanted: BTreeSet<String>,
}

impl Checkpoints {
    pub(super) fn new(directory: PathBuf) -> Self {
        Self {
            directory,
            state: Arc::default(),
        }
    }

    pub(super) fn find(&self, resume: Resume) -> Option<Found> {
        match resume {
            Resume::Latest => self.complete().into_iter().max_by_key(|it| it.saved_at),
            // Plain Burn's checkpoints have no manifest.
            Resume::Epoch(epoch) => self.has_records(&epoch.to_string()).then(|| Found {
                name: epoch.to_string(),
                saved_at: 0,
                epoch,
            }),
        }
    }

    /// Fails now, and not after an epoch, if the folder cannot be written.
    pub(super) fn ensure_writable(&self) -> Result<()> {
        let probe = self.directory.join(format!("probe-{}", std::process::id()));
        fs::create_dir_all(&self.directory)
            .and_then(|()| fs::write(&probe, []))
            .and_then(|()| fs::remove_file(&probe))
            .map_err(|error| {
                let folder = self.directory.display();
                Error::State(format!(
                    "cannot write to {folder}: {error}; choose another folder"
                ))
            })
    }

    pub(super) fn missing(&self, epoch: usize) -> Error {
        let [path, ..] = self.record_paths(&epoch.to_string());
        let names = BTreeSet::from_iter(self.complete().into_iter().map(|found| found.name));
        let cause = format!(
            "no rank has all the files of that epoch; this one has the checkpoints {names:?}"
        );
        file_error("find", &path, cause)
    }

    pub(super) fn unloadable(&self, name: &str, cause: Error) -> Error {
        file_error("load", &self.directory.join(format!("*-{name}.bpk")), cause)
    }

    /// The number of finished epochs in the newest checkpoint.
    pub(super) fn latest_epoch(&self) -> Option<usize> {
        self.find(Resume::Latest).map(|found| found.epoch)
    }

    pub(super) fn read(&self, name: &str) -> Result<(Records, Option<Manifest>)> {
        let [model, optim, scheduler] = self.record_paths(name).map(|path| {
            fs::read(&path)
                .map(Bytes::from_bytes_vec)
                .map_err(|error| file_error("read", &path, error))
        });
        let records = Records([model?, optim?, scheduler?]);
        let path = self.manifest_path(name);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((records, None)),
            bytes => bytes.map_err(|error| file_error("read", &path, error))?,
        };
        let heading: Heading = decode(&bytes).map_err(|error| file_error("read", &path, error))?;
        if heading.version > MANIFEST_VERSION {
            return Err(file_error(
                "read",
                &path,
                "a newer burn-ddp wrote it; upgrade",
            ));
        }
        let manifest = decode(&bytes).map_err(|error| file_error("read", &path, error))?;
        Ok((records, Some(manifest)))
    }

    /// Gets ready for the records of `epoch`, which arrive only if Burn's strategy saves it.
    pub(super) fn expect_epoch(&self, epoch: usize, manifest: Manifest) {
        let expected = (manifest, PartialRecords::default());
        lock(&self.state).expected.insert(epoch, expected);
    }

    pub(super) fn write_step(&self, records: &Records, manifest: &Manifest) -> Result<()> {
        let name = format!("{STEP_PREFIX}{}", manifest.snapshot.steps);
        self.write(&mut lock(&self.state), &name, records, manifest)
    }

    fn write(
        &self,
        state: &mut State,
        name: &str,
        records: &Records,
        manifest: &Manifest,
    ) -> Result<()> {
        fs::create_dir_all(&self.directory)
            .map_err(|error| file_error("create", &self.directory, error))?;
        self.remove_partials_before(manifest.saved_at);
        let newest = self.find(Resume::Latest);
        if newest.is_some_and(|found| found.name == name) {
            self.write_files(SPARE, records, manifest)?;
        }
        self.write_files(name, records, manifest)?;
        self.remove(SPARE)?;
        state.unwanted.remove(name);
        self.prune(state)
    }

    fn write_files(&self, name: &str, records: &Records, manifest: &Manifest) -> Result<()> {
        let saved_at = manifest.saved_at;
        let manifest = encode(manifest)?;
        let contents = (records.0.iter().map(|bytes| &bytes[..])).chain([&manifest[..]]);
        let paths = (self.record_paths(name).into_iter()).chain([self.manifest_path(name)]);
        let mut written = Vec::new();
        for (index, (path, bytes)) in paths.zip(contents).enumerate() {
            let partial = self.directory.join(format!("partial-{saved_at}.{index}"));
            write_durably(&partial, bytes).map_err(|error| file_error("write", &partial, error))?;
            written.push((partial, path));
        }
        if let Some((partial, _)) = written.iter().find(|(partial, _)| !partial.exists()) {
            return Err(file_error("write", partial, "another rank has taken over"));
        }
        // Files of an earlier run by this name must never mix with the new ones.
        self.remove(name)?;
        for (partial, path) in written {
            fs::rename(partial, &path).map_err(|error| file_error("write", &path, error))?;
        }
        #[cfg(unix)]
        fs::File::open(&self.directory)
            .and_then(|directory| directory.sync_all())
            .unwrap_or_else(|error| tracing::debug!(%error, "cannot sync the checkpoint folder"));
        Ok(())
    }

    /// Half-written files are from an earlier rank 0. If that only froze, it cannot finish without
    /// them.
    fn remove_partials_before(&self, saved_at: u64) {
        let files = fs::read_dir(&self.directory).into_iter().flatten();
        for path in files.flatten().map(|file| file.path()) {
            let stem = path.file_stem().and_then(|stem| stem.to_str());
            let begun_at = stem.and_then(|stem| stem.strip_prefix("partial-")?.parse().ok());
            if begun_at.is_some_and(|begun_at: u64| begun_at < saved_at) {
                drop(fs::remove_file(path));
            }
        }
    }

    /// Deletes unwanted checkpoints and those of steps, except the newest of all.
    fn prune(&self, state: &mut State) -> Result<()> {
        let complete = self.complete();
        let newest = complete.iter().max_by_key(|found| found.saved_at);
        let newest = newest.map(|found| &found.name);
        let steps = (complete.iter()).filter(|found| found.name.starts_with(STEP_PREFIX));
        state.unwanted.extend(steps.map(|found| found.name.clone()));
        let mut to_delete = state.unwanted.extract_if(.., |name| Some(name) != newest);
        to_delete.try_for_each(|name| self.remove(&name))
    }

    fn remove(&self, name: &str) -> Result<()> {
        for path in iter::once(self.manifest_path(name)).chain(self.record_paths(name)) {
            match fs::remove_file(&path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(file_error("delete", &path, error));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn complete(&self) -> Vec<Found> {
        let files = fs::read_dir(&self.directory).into_iter().flatten();
        let found = files.flatten().filter_map(|file| {
            let file_name = file.file_name();
            let name = file_name.to_str()?.strip_prefix("ddp-")?;
            let name = name.strip_suffix(".msgpack")?;
            let heading: Heading = decode(&fs::read(file.path()).ok()?).ok()?;
            self.has_records(name).then(|| Found {
                name: name.to_owned(),
                saved_at: heading.saved_at,
                epoch: heading.position.epoch,
            })
        });
        found.collect()
    }

    fn has_records(&self, name: &str) -> bool {
        self.record_paths(name).iter().all(|path| path.is_file())
    }

    fn record_paths(&self, name: &str) -> [PathBuf; 3] {
        PARTS.map(|part| self.directory.join(format!("{part}-{name}.bpk")))
    }

    fn manifest_path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("ddp-{name}.msgpack"))
    }
}

/// Burn calls these on one thread for each record, off the training thread.
impl<R: Part> Checkpointer<R> for Checkpoints {
    fn save(&self, epoch: usize, record: R) -> Result<(), CheckpointerError> {
        let state = &mut *lock(&self.state);
        let Some((_, partial)) = state.expected.get_mut(&epoch) else {
            return Ok(());
        };
        partial.add(record)?;
        let Some((records, (manifest, _))) = partial
            .take_if_complete()
            .and_then(|records| Some((records, state.expected.remove(&epoch)?)))
        else {
            return Ok(());
        };
        // Records arrive in order, so the epochs before this one were not saved.
        state.expected.retain(|other, _| *other > epoch);
        self.write(state, &epoch.to_string(), &records, &manifest)
            .map_err(for_burn)
    }

    fn delete(&self, epoch: usize) -> Result<(), CheckpointerError> {
        let state = &mut *lock(&self.state);
        state.unwanted.insert(epoch.to_string());
        self.prune(state).map_err(for_burn)
    }

    /// Burn restores on every rank before our strategy runs, and panics if a file is missing.
    /// The real records are loaded later, from whichever rank has them.
    fn restore(&self, _: usize) -> Result<R, CheckpointerError> {
        Ok(R::blank())
    }
}

fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = fs::File::create(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}

fn file_error(verb: &str, path: &Path, cause: impl fmt::Display) -> Error {
    let path = path.display();
    Error::State(format!("cannot {verb} the checkpoint file {path}: {cause}"))
}

fn for_burn(error: Error) -> CheckpointerError {
    CheckpointerError::IOError(io::Error::other(error))
}
