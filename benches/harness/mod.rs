//! What the benchmarks share: starting or joining ranks, and reporting from the first.

pub mod memory;

use std::{
    env,
    error::Error,
    fs::{self, File},
    io::{self, Write},
    process::{self, ExitCode},
};

use burn_ddp_gloo::{Group, GroupConfig, LinkKind, ReduceOp};
use burn_ddp_run::{Launch, is_rank};
use clap::{Parser, ValueEnum};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Names the file in which rank 0 leaves its lines for the process that started it.
const REPORT_FILE: &str = "BENCHMARK_REPORT_FILE";

#[derive(clap::Args)]
pub struct Job {
    /// Processes to start, unless a launcher started this one
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    /// The link to insist on [default: shared memory on one host, else TCP]
    #[arg(long, value_enum)]
    link: Option<Link>,
    /// Print one JSON object per line instead of a table
    #[arg(long)]
    pub json: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Link {
    Tcp,
    Shm,
}

impl Job {
    pub fn connect(&self) -> Result<Group> {
        let config = GroupConfig::from_env()?;
        let config = match self.link {
            Some(Link::Tcp) => config.with_link(LinkKind::Tcp),
            Some(Link::Shm) => config.with_link(LinkKind::SharedMemory),
            None => config,
        };
        Ok(config.connect()?)
    }

    /// The launcher puts a rank before each line, which would spoil JSON, so results go by a file.
    fn start_ranks(&self) -> Result<()> {
        let stamp = std::time::UNIX_EPOCH.elapsed()?.as_nanos();
        let path = env::temp_dir().join(format!("benchmark-{}-{stamp}", process::id()));
        File::create_new(&path)?;
        let launch = Launch::new(self.ranks).with_env(REPORT_FILE, path.to_string_lossy());
        let outcome = launch.run_self();
        let report = fs::read(&path);
        fs::remove_file(&path)?;
        io::stdout().write_all(&report?)?;
        Ok(outcome?)
    }
}

/// Where results go. On all ranks but the first, that is nowhere.
pub fn report(group: &Group) -> Result<Box<dyn Write>> {
    Ok(match (group.rank(), env::var_os(REPORT_FILE)) {
        (0, Some(path)) => Box::new(File::options().append(true).open(path)?),
        (0, None) => Box::new(io::stdout()),
        _ => Box::new(io::sink()),
    })
}

pub fn slowest_median(group: &Group, mut seconds: Vec<f64>) -> Result<f64> {
    seconds.sort_by(f64::total_cmp);
    let mut median = [seconds[seconds.len() / 2]];
    group.all_reduce(&mut median, ReduceOp::Max)?;
    Ok(median[0])
}

/// Calls `run_rank` in every rank of the job that the arguments ask for.
pub fn main<A: Parser>(job: fn(&A) -> &Job, run_rank: fn(&A) -> Result<()>) -> ExitCode {
    // `cargo test --all-targets` runs benchmarks too, without `--bench`.
    let may_be_a_test = cfg!(debug_assertions) || env::args_os().len() == 1;
    if may_be_a_test && !env::args_os().any(|arg| arg == "--bench") {
        let name = env!("CARGO_CRATE_NAME");
        eprintln!("nothing measured: run `cargo bench --bench {name}`");
        return ExitCode::SUCCESS;
    }
    let args = A::parse();
    let outcome = match is_rank() {
        true => run_rank(&args),
        false => job(&args).start_ranks(),
    };
    if let Err(error) = &outcome {
        eprintln!("error: {error}");
    }
    ExitCode::from(u8::from(outcome.is_err()))
}
