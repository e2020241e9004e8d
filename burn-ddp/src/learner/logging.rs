//! Burn's `experiment.log` from the first rank only, and our warnings on the terminal.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use burn::train::ApplicationLoggerInstaller;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{fmt, registry};

use super::FirstRank;

pub(super) struct ExperimentLog {
    path: PathBuf,
    first_rank: FirstRank,
    file: Option<File>,
}

impl ExperimentLog {
    pub(super) fn new(directory: &Path, first_rank: &FirstRank) -> Self {
        Self {
            path: directory.join("experiment.log"),
            first_rank: first_rank.clone(),
            file: None,
        }
    }
}

impl ApplicationLoggerInstaller for ExperimentLog {
    fn install(&self) -> Result<(), String> {
        let file = Mutex::new(Self {
            path: self.path.clone(),
            first_rank: self.first_rank.clone(),
            file: None,
        });
        let to_file = Targets::new()
            .with_default(Level::INFO)
            .with_target("wgpu", Level::WARN);
        let to_terminal = Targets::new()
            .with_target("burn_ddp", Level::WARN)
            .with_target(crate::support::START, Level::INFO);
        // A full disk or a closed pipe would otherwise get a message for each line, or a panic.
        let file = fmt::layer()
            .with_ansi(false)
            .log_internal_errors(false)
            .with_writer(file);
        let terminal = fmt::layer()
            .with_ansi(false)
            .log_internal_errors(false)
            .without_time();
        let installed = registry()
            .with(file.with_filter(to_file))
            .with(terminal.with_writer(io::stderr).with_filter(to_terminal))
            .try_init();
        // It fails if the program has a subscriber of its own, which then gets everything.
        drop(installed);
        Ok(())
    }
}

impl Write for ExperimentLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.file.is_none() && self.first_rank.is_us() {
            self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
            self.file = Some(File::options().create(true).append(true).open(&self.path)?);
        }
        self.file
            .as_mut()
            .map_or(Ok(bytes.len()), |file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.as_mut().map_or(Ok(()), File::flush)
    }
}
