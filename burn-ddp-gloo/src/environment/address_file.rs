//! A file through which the ranks of one host learn rank 0's port.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{env, fs, process};

use crate::config::AddressBook;
use crate::system::lock;

const LONGEST_ADDRESS: u64 = 128;

#[derive(Debug)]
pub(super) struct AddressFile {
    folder: PathBuf,
    name: String,
    published: Mutex<Option<SocketAddr>>,
}

impl AddressFile {
    pub fn for_job(job_id: &str) -> Self {
        Self {
            folder: env::temp_dir().join(folder_name()),
            name: blake3::hash(job_id.as_bytes()).to_hex()[..32].to_owned(),
            published: Mutex::default(),
        }
    }

    fn path(&self) -> io::Result<PathBuf> {
        make_private(&self.folder).map_err(|error| {
            let text = format!(
                "cannot use {}: {error}; set MASTER_PORT",
                self.folder.display()
            );
            io::Error::new(error.kind(), text)
        })?;
        Ok(self.folder.join(&self.name))
    }
}

impl AddressBook for AddressFile {
    fn publish(&self, address: SocketAddr) -> io::Result<()> {
        let path = self.path()?;
        let draft = path.with_extension(process::id().to_string());
        fs::write(&draft, address.to_string())?;
        fs::rename(draft, path)?;
        *lock(&self.published) = Some(address);
        Ok(())
    }

    fn look_up(&self) -> io::Result<Option<SocketAddr>> {
        let mut text = String::new();
        match fs::File::open(self.path()?) {
            Ok(file) => file.take(LONGEST_ADDRESS).read_to_string(&mut text)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(error),
        };
        Ok(text.parse().ok())
    }
}

impl Drop for AddressFile {
    /// Removes the file, unless a later coordinator has written it since.
    fn drop(&mut self) {
        let published = *self
            .published
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner);
        if published.is_some() && self.look_up().ok() == Some(published) {
            let _ = fs::remove_file(self.folder.join(&self.name));
        }
    }
}

#[cfg(unix)]
fn user() -> u32 {
    // SAFETY: it takes no argument and cannot fail.
    unsafe { libc::geteuid() }
}

#[cfg(unix)]
fn folder_name() -> String {
    format!("burn-ddp-{}", user())
}

/// The temporary folder is shared, and whoever could write ours could send ranks elsewhere.
#[cfg(unix)]
fn make_private(folder: &Path) -> io::Result<()> {
    use std::os::unix::fs::{DirBuilderExt, MetadataExt};

    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let found = fs::symlink_metadata(folder)?;
    if found.is_dir() && found.uid() == user() && found.mode() & 0o022 == 0 {
        return Ok(());
    }
    Err(io::Error::other("another user can write to it"))
}

#[cfg(not(unix))]
fn folder_name() -> String {
    "burn-ddp".into()
}

/// Each user of Windows has a temporary folder of their own.
#[cfg(not(unix))]
fn make_private(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)
}
