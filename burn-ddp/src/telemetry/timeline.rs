//! Writes all ranks' steps to one file, in the Trace Event format that Perfetto opens.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::iter;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant, UNIX_EPOCH};

use serde_json::{Value, json};

use super::meter::{Activity, Span};
use crate::comm::gather;
use crate::support::{lock, warn};
use crate::{HostGroup, Result};

const VARIABLE: &str = "BURN_DDP_TIMELINE";
/// Keeps the file small enough to open.
const MAX_STEPS: usize = 1000;
const ENDING: &str = "\n]\n";
const TRACKS: [&str; 2] = ["training", "buckets"];

/// An activity, with its start and end in microseconds by the wall clock.
type Event = (Activity, u64, u64);

pub(super) struct Timeline {
    /// One moment on both clocks, so that setting the wall clock cannot fold the timeline.
    origin: (Instant, Duration),
    /// `None` unless this rank was asked for a timeline, and can still write one.
    output: Mutex<Option<Output>>,
}

struct Output {
    path: PathBuf,
    may_replace: bool,
    file: Option<File>,
    named_ranks: usize,
    steps: usize,
}

impl Timeline {
    /// Unless it `may_replace` a file of the given name, it puts a number into the name.
    pub(super) fn from_env(may_replace: bool) -> Self {
        let path = std::env::var_os(VARIABLE).filter(|path| !path.is_empty());
        Self {
            origin: (Instant::now(), UNIX_EPOCH.elapsed().unwrap_or_default()),
            output: Mutex::new(path.map(|path| Output {
                path: path.into(),
                may_replace,
                file: None,
                named_ranks: 0,
                steps: 0,
            })),
        }
    }

    pub(super) fn is_wanted(&self) -> bool {
        lock(&self.output).is_some()
    }

    /// Every rank makes this call, with the same `writer`.
    pub(super) fn add(
        &self,
        peers: &HostGroup,
        writer: usize,
        step: u64,
        spans: &[Span],
    ) -> Result<()> {
        let micros = |time: Instant| (self.origin.1 + (time - self.origin.0)).as_micros() as u64;
        let event = |(activity, time): &Span| (*activity, micros(time.start), micros(time.end));
        let own: Vec<Event> = spans.iter().map(event).collect();
        let ranks = gather(peers, "timeline", &own)?;

        lock(&self.output).take_if(|output| {
            output.steps += 1;
            // A rank that takes over must not wipe out what led up to the failure.
            output.may_replace &= peers.generation() == 0;
            if peers.rank() == writer
                && let Err(error) = output.write(step, &ranks)
            {
                warn(&format!(
                    "rank {writer} cannot write the timeline to {}: {error}; set {VARIABLE} to a \
                     file in a folder that exists",
                    output.path.display()
                ));
                return true;
            }
            output.steps == MAX_STEPS
        });
        Ok(())
    }
}

impl Output {
    /// Leaves the file valid, so that it can be opened while training runs or after a crash.
    fn write(&mut self, step: u64, ranks: &[Vec<Event>]) -> io::Result<()> {
        let mut lines = Vec::new();
        for (rank, events) in ranks.iter().enumerate() {
            if rank >= self.named_ranks {
                lines.extend(track_names(rank));
            }
            let mut events = events.clone();
            // Of two that start together, viewers want the outer one first.
            events.sort_by_key(|&(_, start, end)| (start, std::cmp::Reverse(end)));
            lines.extend(events.into_iter().map(|event| describe(rank, step, event)));
        }
        let mut text: String = lines.iter().map(|line| format!(",\n{line}")).collect();
        self.named_ranks = self.named_ranks.max(ranks.len());
        let file = match &mut self.file {
            Some(file) => {
                file.seek(SeekFrom::End(-(ENDING.len() as i64)))?;
                file
            }
            none => {
                text.replace_range(..1, "[");
                none.insert(create(&self.path, self.may_replace)?)
            }
        };
        file.write_all((text + ENDING).as_bytes())
    }
}

fn create(path: &Path, may_replace: bool) -> io::Result<File> {
    if may_replace {
        return File::create(path);
    }
    let mut number = 1_u64;
    loop {
        match File::create_new(path.with_extension(format!("{number}.json"))) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
            created => return created,
        }
    }
}

/// The process and the thread that stand for a track. Viewers treat 0 as the idle process, and
/// want the ids of threads to be unique.
fn ids(rank: usize, track: usize) -> (usize, usize) {
    let first = rank * TRACKS.len() + 1;
    (first, first + track)
}

fn track_names(rank: usize) -> impl Iterator<Item = Value> {
    let name = move |what: &str, track: usize, name: &str| {
        let (pid, tid) = ids(rank, track);
        json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}})
    };
    let process = name("process_name", 0, &format!("rank {rank}"));
    let threads = TRACKS.iter().enumerate();
    iter::once(process).chain(threads.map(move |(track, title)| name("thread_name", track, title)))
}

fn describe(rank: usize, step: u64, (activity, start, end): Event) -> Value {
    let mut args = json!({"step": step});
    let (name, track) = match activity {
        Activity::MicroBatch => ("step".into(), 0),
        Activity::Backward => ("backward".into(), 0),
        Activity::Waiting => ("waiting".into(), 0),
        Activity::Bucket { index, bytes } => {
            args["bytes"] = bytes.into();
            (format!("bucket {}", index + 1), 1)
        }
    };
    let ((pid, tid), dur) = (ids(rank, track), end.saturating_sub(start));
    json!({"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": start, "dur": dur, "args": args})
}
