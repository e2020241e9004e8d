//! Times a collective on `f32` at several sizes, and checks the result of every call.
//!
//! ```text
//! cargo bench --bench collectives -- --op all_reduce --link shm --sizes 1024,1048576
//! ```
//!
//! Each call is timed alone, between barriers. The figure is the slowest rank's median.

mod harness;

use std::{io::Write, process::ExitCode, time::Instant};

use burn_ddp_gloo::{Group, ReduceOp};
use clap::{Parser, ValueEnum};

use harness::{Job, Result, slowest_median};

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
    /// Bytes in the whole buffer, rounded down to whole elements (for each rank, if it is split)
    #[arg(
        long,
        value_name = "BYTES,...",
        value_delimiter = ',',
        default_value = "1024,65536,1048576,26214400,268435456"
    )]
    sizes: Vec<usize>,
    /// Timed calls per size [default: as many as fit in half a second, and at least 7]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    calls: Option<u32>,
    #[command(flatten)]
    job: Job,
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
        let times = times.collect::<Result<_>>()?;
        let (median, mut wrong) = (slowest_median(self.group, times)?, [self.wrong as u64]);
        self.group.all_reduce(&mut wrong, ReduceOp::Sum)?;
        Ok((median, wrong[0]))
    }
}

fn run_rank(args: &Args) -> Result<()> {
    let group = args.job.connect()?;
    let mut out = harness::report(&group)?;
    let (op, ranks) = (args.op.name(), group.world_size());
    if !args.job.json {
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
        if !args.job.json {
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

fn main() -> ExitCode {
    harness::main(|args: &Args| &args.job, run_rank)
}
