use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::plan::{JobPlan, RUN_ID};
use crate::rank::Program;
use crate::supervisor;

/// How to start this machine's ranks of a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Launch {
    pub(crate) nproc_per_node: usize,
    pub(crate) nnodes: usize,
    pub(crate) node_rank: usize,
    pub(crate) master_addr: Option<String>,
    pub(crate) master_port: Option<u16>,
    pub(crate) min_ranks: Option<usize>,
    pub(crate) max_restarts: usize,
    pub(crate) grace_period: Duration,
    pub(crate) env: RankEnv,
}

impl Default for Launch {
    fn default() -> Self {
        Self::new(1)
    }
}

impl Launch {
    /// A job of `nproc_per_node` ranks on this machine alone.
    pub fn new(nproc_per_node: usize) -> Self {
        Self {
            nproc_per_node,
            nnodes: 1,
            node_rank: 0,
            master_addr: None,
            master_port: None,
            min_ranks: None,
            max_restarts: 0,
            grace_period: Duration::from_secs(30),
            env: RankEnv::default(),
        }
    }

    /// The number of machines. Each runs one launcher, with the same number of ranks.
    pub fn with_nnodes(mut self, nnodes: usize) -> Self {
        self.nnodes = nnodes;
        self
    }

    /// This machine's index, from 0.
    pub fn with_node_rank(mut self, node_rank: usize) -> Self {
        self.node_rank = node_rank;
        self
    }

    /// The name or address of machine 0. With several machines it must be given here or in
    /// `MASTER_ADDR`.
    pub fn with_master_addr(mut self, host: impl Into<String>) -> Self {
        self.master_addr = Some(host.into());
        self
    }

    /// The port on which rank 0 listens. The default is a free one on one machine, and
    /// `MASTER_PORT` or 29500 on several.
    pub fn with_master_port(mut self, port: u16) -> Self {
        self.master_port = Some(port);
        self
    }

    /// Lets the job go on after a rank fails, as long as `min_ranks` may remain.
    pub fn with_min_ranks(mut self, min_ranks: usize) -> Self {
        self.min_ranks = Some(min_ranks);
        self
    }

    /// Starts a failed rank again, with the same environment, up to this many times for all of
    /// this machine's ranks together.
    pub fn with_max_restarts(mut self, max_restarts: usize) -> Self {
        self.max_restarts = max_restarts;
        self
    }

    /// How long ranks may take to stop after Ctrl-C or SIGTERM. The default is 30 seconds.
    pub fn with_grace_period(mut self, grace_period: Duration) -> Self {
        self.grace_period = grace_period;
        self
    }

    /// Sets a variable for every rank, on top of this process's environment.
    pub fn with_env(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.0.insert(key.into(), value.into());
        self
    }

    /// Runs `program` once per rank, and returns when every process has ended.
    ///
    /// While it runs it handles Ctrl-C and SIGTERM; then it puts the earlier handlers back.
    pub fn run(
        &self,
        program: impl AsRef<OsStr>,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<(), Error> {
        let plan = JobPlan::new(self, &|name| std::env::var(name).ok())?;
        let program = Program {
            path: program.as_ref().into(),
            args: args.into_iter().map(|arg| arg.as_ref().into()).collect(),
        };
        supervisor::run(&plan, &program)
    }

    /// Runs this executable once per rank, with the arguments that it was given.
    ///
    /// Call it only when [`is_rank`](crate::is_rank) is false.
    pub fn run_self(&self) -> Result<(), Error> {
        if std::env::var_os(RUN_ID).is_some() {
            return Err(Error::InvalidConfig(
                "a rank called run_self(), which would start ranks without end; \
                 call it only when is_rank() is false"
                    .into(),
            ));
        }
        let program = std::env::current_exe().map_err(Error::system("find this executable"))?;
        self.run(program, std::env::args_os().skip(1))
    }
}

/// Environment variables. The job's secret is neither shown nor saved.
#[derive(Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub(crate) struct RankEnv(pub BTreeMap<String, String>);

impl RankEnv {
    fn without_secret(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter().filter(|(key, _)| *key != crate::plan::SECRET)
    }
}

impl fmt::Debug for RankEnv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.without_secret()).finish()
    }
}

impl Serialize for RankEnv {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let shown: BTreeMap<_, _> = self.without_secret().collect();
        shown.serialize(serializer)
    }
}
