//! One run of one rank: its process, whatever that starts, and its output.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::Sender;
use std::thread;
use std::time::Instant;

use crate::Error;
use crate::console::{SharedConsole, Stream};
use crate::plan::Plan;
use crate::platform::{ProcessTree, Seat};
use crate::relay::{Relay, Source};

pub(crate) struct Program {
    pub path: PathBuf,
    pub args: Vec<OsString>,
}

pub(crate) struct Exit {
    pub rank: usize,
    pub at: Instant,
    pub status: io::Result<ExitStatus>,
}

pub(crate) struct Output {
    pub out: Option<Relay>,
    pub err: Option<Relay>,
}

impl Output {
    pub fn relays(&self) -> impl Iterator<Item = &Relay> {
        self.out.iter().chain(&self.err)
    }

    pub fn last_words(&self) -> Vec<String> {
        self.err.iter().flat_map(Relay::last_lines).collect()
    }
}

/// What it takes to start a rank.
pub(crate) struct Starter<'a> {
    pub plan: &'a Plan,
    pub program: &'a Program,
    pub console: SharedConsole,
    /// The ranks' way to the terminal.
    pub seat: Option<Seat>,
    pub exits: Sender<Exit>,
}

/// In a job that recovers, any rank may become the first.
pub(crate) fn may_show_dashboard(plan: &Plan, rank: usize) -> bool {
    rank == 0 || Seat::IS_FOR_ANY_RANK && plan.min_ranks.is_some()
}

impl Starter<'_> {
    pub fn start(&self, rank: usize) -> Result<(ProcessTree, Output), Error> {
        self.try_start(rank).map_err(|cause| Error::Spawn {
            rank,
            program: self.program.path.clone(),
            cause,
        })
    }

    fn try_start(&self, rank: usize) -> io::Result<(ProcessTree, Output)> {
        let mut command = Command::new(&self.program.path);
        command
            .args(&self.program.args)
            // An outer torchrun's store is not at our master port.
            .env_remove("TORCHELASTIC_USE_AGENT_STORE")
            .envs(self.plan.environment(rank))
            .stdin(if rank == 0 {
                Stdio::inherit()
            } else {
                Stdio::null()
            })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let seat = self
            .seat
            .as_ref()
            .filter(|_| may_show_dashboard(self.plan, rank));
        let screen = match seat {
            Some(seat) => seat.attach(rank, &mut command)?,
            None => None,
        };
        let (tree, mut child) = ProcessTree::spawn(command, &self.plan.run_id(rank))?;

        let relay = |source, input: Box<dyn io::Read + Send>| {
            Relay::start(rank, source, input, self.console.clone())
        };
        let out = match (screen, child.stdout.take()) {
            (Some(screen), _) => Some(relay(Source::Terminal, Box::new(screen))?),
            (None, Some(pipe)) => Some(relay(Source::Pipe(Stream::Out), Box::new(pipe))?),
            (None, None) => None,
        };
        let err = child.stderr.take();
        let err = err.map(|pipe| relay(Source::Pipe(Stream::Err), Box::new(pipe)));
        let err = err.transpose()?;

        tracing::debug!(rank, pid = child.id(), "started");
        let exits = self.exits.clone();
        thread::Builder::new().spawn(move || {
            let status = child.wait();
            let at = Instant::now();
            let _ = exits.send(Exit { rank, at, status });
        })?;
        Ok((tree, Output { out, err }))
    }
}
