//! Times a collective on `f32` at several sizes, and checks the result of every call.
//!
//! ```text
//! cargo bench --bench collectives -- --op all_reduce --link shm --sizes 1024,1048576
//! ```
//!
//! Each call is timed alone, between barriers. The figure is the slowest rank's median.

use std::{
    env,
    error::Error,
    fs::{self, File},
    io::{self, Write},
    process::{self, ExitCode},
    time::Instant,
};

use burn_ddp_gloo::{Group, GroupConfig, LinkKind, ReduceOp};
use burn_ddp_run::{Launch, is_rank};
use clap::{Parser, ValueEnum};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Names the file in which rank 0 leaves its lines for the process that started it.
const REPORT_FILE: &str = "COLLECTIVES_REPORT_FILE";
const SECONDS_PER_SIZE: f64 = 0.5;
const WARM_UP_CALLS: usize = 3;
/// Inputs repeat with this period: a prime, so that a misplaced chunk shows.
const PERIOD: usize = 4093;

/// Times a collective on f32, and checks its results.
#[derive(Parser)]
struct Args {
    /// The collective. Reductions are sums.
    #[arg(long, value_enum, default_value = "all_reduce")]
    op: Op,
    /// The link to insist on [default: shared memory on one host, else TCP]
    #[arg(long, value_enum)]
    link: Option<Link>,
    /// Bytes in the whole buffer, rounded down to whole elements
    #[arg(
        long,
        value_name = "BYTES,...",
        value_delimiter = ',',
        default_value = "1024,65536,1048576,26214400,268435456"
    )]
    sizes: Vec<usize>,
    /// Processes to start, unless a launcher started this one
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    /// Timed calls per size [default: as many as fit in half a second, and at least 7]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    calls: Option<u32>,
    /// Print one JSON object per size instead of a table
    #[arg(long)]
    json: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Link {
    Tcp,
    Shm,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Op {
    AllReduce,
    Broadcast,
    AllGather,
    ReduceScatter,
}

impl Op {
    fn name(self) -> String {
        let value = self.to_possible_value();
        value.map_or_else(String::new, |value| value.get_name().into())
    }

    /// The share of the buffer that crosses each link, by nccl-tests' convention.
    fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::Broadcast => 1.0,
            Self::AllGather | Self::ReduceScatter => others,
        }
    }
}

/// One period of a rank's input. The values are small integers, so their sums are exact.
fn pattern(rank: usize) -> Vec<f32> {
    let value = |index| ((index + 7 * rank) % PERIOD) as f32;
    (0..PERIOD).map(value).collect()
}

fn count_wrong(values: &[f32], period: &[f32]) -> usize {
    let differing = values.chunks(PERIOD).filter(|&v| v != &period[..v.len()]);
    let wrong = differing.map(|v| v.iter().zip(period).filter(|(a, b)| a != b).count());
    wrong.sum()
}

/// One collective at one size.
struct Case<'a> {
    group: &'a Group,
    op: Op,
    /// Elements in the whole buffer.
    count: usize,
    input: Vec<f32>,
    patterns: Vec<Vec<f32>>,
    /// One period of the sum over all ranks, from where this rank's result starts.
    sum: Vec<f32>,
    wrong: usize,
}

impl<'a> Case<'a> {
    fn new(group: &'a Group, op: Op, bytes: usize) -> Result<Self> {
        let (ranks, elements) = (group.world_size(), bytes / size_of::<f32>());
        let share = elements / ranks;
        let (count, length, start) = match op {
            Op::AllReduce | Op::Broadcast => (elements, elements, 0),
            Op::AllGather => (share * ranks, share, 0),
            Op::ReduceScatter => (share * ranks, share * ranks, share * group.rank()),
        };
        let mut input = Vec::new();
        let reserved = input.try_reserve_exact(length);
        reserved.map_err(|_| format!("{bytes} bytes do not fit in memory"))?;
        input.resize(length, 0.0);
        let patterns: Vec<_> = (0..ranks).map(pattern).collect();
        let sum = |index| patterns.iter().map(|p| p[(start + index) % PERIOD]).sum();
        Ok(Self {
            group,
            op,
            count,
            input,
            sum: (0..PERIOD).map(sum).collect(),
            patterns,
            wrong: 0,
        })
    }

    /// Makes one call, counts its wrong values, and gives its duration in seconds.
    fn call(&mut self) -> Result<f64> {
        let (group, input) = (self.group, &mut self.input);
        for chunk in input.chunks_mut(PERIOD) {
            chunk.copy_from_slice(&self.patterns[group.rank()][..chunk.len()]);
        }
        // A rank may fall asleep in the first, and would start late.
        group.barrier()?;
        group.barrier()?;
        let started = Instant::now();
        let output = match self.op {
            Op::AllReduce => group.all_reduce(input, ReduceOp::Sum).map(|()| None),
            Op::Broadcast => group.broadcast(input, 0).map(|()| None),
            Op::AllGather => group.all_gather(input).map(Some),
            Op::ReduceScatter => group.reduce_scatter(input, ReduceOp::Sum).map(Some),
        }?;
        let seconds = started.elapsed().as_secs_f64();
        // Checking must not take a core from a rank that is still in the call.
        group.barrier()?;
        let output = output.as_ref().unwrap_or(input);
        self.wrong += match self.op {
            Op::AllReduce | Op::ReduceScatter => count_wrong(output, &self.sum),
            Op::Broadcast => count_wrong(output, &self.patterns[0]),
            Op::AllGather => {
                let shares = output.chunks(input.len().max(1)).zip(&self.patterns);
                shares.map(|(share, own)| count_wrong(share, own)).sum()
            }
        };
        Ok(seconds)
    }

    /// The slowest rank's median in seconds, and the wrong values on all ranks.
    fn measure(&mut self, calls: Option<u32>) -> Result<(f64, u64)> {
        let mut round = [f64::MAX];
        for _ in 0..WARM_UP_CALLS {
            let started = Instant::now();
            self.call()?;
            round[0] = round[0].min(started.elapsed().as_secs_f64());
        }
        self.group.all_reduce(&mut round, ReduceOp::Max)?;
        let calls = calls.unwrap_or(((SECONDS_PER_SIZE / round[0]) as u32).clamp(7, 20_000));
        let times = (0..calls).map(|_| self.call());
        let mut times = times.collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        let (mut median, mut wrong) = ([times[times.len() / 2]], [self.wrong as u64]);
        self.group.all_reduce(&mut median, ReduceOp::Max)?;
        self.group.all_reduce(&mut wrong, ReduceOp::Sum)?;
        Ok((median[0], wrong[0]))
    }
}

fn run_rank(args: &Args) -> Result<()> {
    let config = GroupConfig::from_env()?;
    let group = match args.link {
        Some(Link::Tcp) => config.with_link(LinkKind::Tcp),
        Some(Link::Shm) => config.with_link(LinkKind::SharedMemory),
        None => config,
    }
    .connect()?;
    let mut out: Box<dyn Write> = match (group.rank(), env::var_os(REPORT_FILE)) {
        (0, Some(path)) => Box::new(File::options().append(true).open(path)?),
        (0, None) => Box::new(io::stdout()),
        _ => Box::new(io::sink()),
    };
    let (op, ranks) = (args.op.name(), group.world_size());
    if !args.json {
        writeln!(
            out,
            "# {op}, {ranks} ranks, link {:?}\n\
             #       size         count    type         time   algbw   busbw  #wrong\n\
             #        (B)    (elements)                 (us)  (GB/s)  (GB/s)",
            group.link()
        )?;
    }
    for &size in &args.sizes {
        let mut case = Case::new(&group, args.op, size)?;
        let (seconds, wrong) = case.measure(args.calls)?;
        let (count, bytes) = (case.count, case.count * size_of::<f32>());
        if !args.json {
            let (micros, speed) = (seconds * 1e6, bytes as f64 / seconds / 1e9);
            let bus = speed * args.op.bus_factor(ranks);
            let row = format!("{bytes:12}  {count:12}   float  {micros:11.2}");
            writeln!(out, "{row}  {speed:6.2}  {bus:6.2}  {wrong:6}")?;
        } else if wrong == 0 {
            let row = serde_json::json!({"op": op, "bytes": bytes, "seconds": seconds});
            writeln!(out, "{row}")?;
        }
        if wrong > 0 {
            return Err(format!("{op} of {bytes} bytes gave {wrong} wrong values").into());
        }
    }
    Ok(())
}

/// The launcher puts a rank before each line, which would spoil JSON, so results go by a file.
fn start_ranks(ranks: usize) -> Result<()> {
    let stamp = std::time::UNIX_EPOCH.elapsed()?.as_nanos();
    let path = env::temp_dir().join(format!("collectives-{}-{stamp}", process::id()));
    File::create_new(&path)?;
    let launch = Launch::new(ranks).with_env(REPORT_FILE, path.to_string_lossy());
    let outcome = launch.run_self();
    let report = fs::read(&path);
    fs::remove_file(&path)?;
    io::stdout().write_all(&report?)?;
    Ok(outcome?)
}

fn main() -> ExitCode {
    // `cargo test --all-targets` runs benchmarks too, without `--bench`.
    let may_be_a_test = cfg!(debug_assertions) || env::args_os().len() == 1;
    if may_be_a_test && !env::args_os().any(|arg| arg == "--bench") {
        eprintln!("nothing measured: run `cargo bench --bench collectives`");
        return ExitCode::SUCCESS;
    }
    let args = Args::parse();
    let outcome = match is_rank() {
        true => run_rank(&args),
        false => start_ranks(args.ranks),
    };
    if let Err(error) = &outcome {
        eprintln!("error: {error}");
    }
    ExitCode::from(u8::from(outcome.is_err()))
}
