//! Ranks as real processes.
//!
//! Each is this test binary, run again for the same test. It goes through the test up to the call
//! that started it, plays its rank there, and exits. Earlier calls give it their stored results.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use burn_ddp::ProcessGroup;
use serde::{Serialize, de::DeserializeOwned};
use tempfile::TempDir;

use super::DEADLINE;

const FOLDER: &str = "TEST_FOLDER";
const CALL: &str = "TEST_CALL";

/// For a test that starts ranks once. Keep slow work after this call, so that they skip it.
pub fn on_processes<T: Serialize + DeserializeOwned>(
    ranks: usize,
    rank: impl FnOnce(ProcessGroup) -> T,
) -> Vec<T> {
    Job::new().run(ranks, rank)
}

/// Starts ranks any number of times. A test has at most one.
pub struct Job {
    folder: PathBuf,
    _owned: Option<TempDir>,
    calls: Cell<usize>,
    env: Vec<(String, String)>,
}

/// How one process ended.
pub struct Ending<T> {
    pub result: Option<T>,
    /// Standard output and standard error.
    pub output: String,
}

impl Job {
    pub fn new() -> Self {
        let (folder, owned) = match env::var_os(FOLDER) {
            Some(folder) => (folder.into(), None),
            None => TempDir::new()
                .map(|owned| (owned.path().to_owned(), Some(owned)))
                .unwrap(),
        };
        Self {
            folder,
            _owned: owned,
            calls: Cell::new(0),
            env: Vec::new(),
        }
    }

    pub fn with_env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// A folder that all ranks see.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether this is the test itself, and not one of its ranks.
    pub fn is_test(&self) -> bool {
        self._owned.is_some()
    }

    /// Runs `rank` in each of `ranks` processes, and returns their results by rank.
    pub fn run<T: Serialize + DeserializeOwned>(
        &self,
        ranks: usize,
        rank: impl FnOnce(ProcessGroup) -> T,
    ) -> Vec<T> {
        let endings = self.try_run(ranks, rank);
        let outputs: Vec<&str> = endings.iter().map(|ending| &*ending.output).collect();
        assert!(
            endings.iter().all(|ending| ending.result.is_some()),
            "a rank failed:\n{}",
            outputs.join("\n")
        );
        endings
            .into_iter()
            .filter_map(|ending| ending.result)
            .collect()
    }

    /// Like [`run`](Self::run), for ranks that may die.
    pub fn try_run<T: Serialize + DeserializeOwned>(
        &self,
        ranks: usize,
        rank: impl FnOnce(ProcessGroup) -> T,
    ) -> Vec<Ending<T>> {
        let call = self.calls.replace(self.calls.get() + 1);
        let file =
            |rank: &str, kind: &str| self.folder.join(format!("call-{call}-rank-{rank}.{kind}"));
        if self.is_test() {
            let start =
                |rank: usize| self.start(call, rank, ranks, &file(&rank.to_string(), "log"));
            let mut children: Vec<Rank> = (0..ranks).map(start).collect();
            let deadline = Instant::now() + DEADLINE;
            while children
                .iter_mut()
                .any(|child| child.0.try_wait().unwrap().is_none())
            {
                assert!(Instant::now() < deadline, "a rank hangs");
                thread::sleep(Duration::from_millis(10));
            }
        } else if env::var(CALL) == Ok(call.to_string()) {
            let result = rank(ProcessGroup::from_env().unwrap());
            fs::write(
                file(&env::var("RANK").unwrap(), "result"),
                rmp_serde::to_vec(&result).unwrap(),
            )
            .unwrap();
            std::process::exit(0);
        }
        let ending = |rank: String| Ending {
            result: fs::read(file(&rank, "result"))
                .ok()
                .map(|bytes| rmp_serde::from_slice(&bytes).unwrap()),
            output: fs::read_to_string(file(&rank, "log")).unwrap(),
        };
        (0..ranks).map(|rank| ending(rank.to_string())).collect()
    }

    fn start(&self, call: usize, rank: usize, ranks: usize, log: &Path) -> Rank {
        let log = fs::File::create(log).unwrap();
        let child = Command::new(env::current_exe().unwrap())
            .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env(FOLDER, &self.folder)
            .env(CALL, call.to_string())
            .envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())))
            .envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, ranks.to_string())))
            // A named job on one host finds a port by itself.
            .env(
                "TORCHELASTIC_RUN_ID",
                format!("{} {call}", self.folder.display()),
            )
            .env("BURN_DDP_HEARTBEAT_TIMEOUT", DEADLINE.as_secs().to_string())
            .env("RAYON_NUM_THREADS", "1")
            .envs(self.env.iter().cloned())
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn();
        Rank(child.unwrap())
    }
}

struct Rank(Child);

impl Drop for Rank {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
