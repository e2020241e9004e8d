//! Times a sharded step, and measures its memory.
//!
//! ```text
//! cargo bench --bench sharding -- --shard full --ranks 4 --batch 16
//! ```

mod harness;

use std::io::Write;
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Instant;

use burn::nn::{Linear, LinearConfig};
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_ddp::{Batch, DdpConfig, Placement, ProcessGroup, ReduceOp, Shard, Trainer};
use clap::Parser;
use serde_json::json;

use harness::memory::status_bytes;
use harness::{Job, Result};

const LAYERS: usize = 24;
const WIDTH: usize = 1024;
/// The first step learns the schedule, and makes the optimizer's state.
const WARM_UP_STEPS: usize = 2;

/// Trains 24 × (Linear 1024→1024, tanh) with AdamW, on one thread per rank.
#[derive(Parser)]
struct Args {
    /// none, optimizer or full
    #[arg(long, default_value = "full")]
    shard: Shard,
    /// Items per rank and step
    #[arg(long, default_value = "16")]
    batch: NonZeroUsize,
    /// Timed steps
    #[arg(long, default_value = "9")]
    steps: NonZeroUsize,
    /// Also give the last loss, the bytes sent in a step, and the peak's growth after warming up
    #[arg(long)]
    details: bool,
    #[command(flatten)]
    job: Job,
}

fn run(args: &Args) -> Result<()> {
    let group = ProcessGroup::new(args.job.connect()?, Placement::from_env()?)?;
    let (device, peers) = (group.device().autodiff(), group.host());
    device.seed(1 + group.rank() as u64);
    let x = Tensor::<2>::random(
        [args.batch.get(), WIDTH],
        Distribution::Normal(0.0, 1.0),
        &device,
    );
    let loss = |model: &Vec<Linear>, x: Tensor<2>| {
        let y = model.iter().fold(x.clone(), |x, it| it.forward(x).tanh());
        (y - x.cos()).square().mean()
    };

    let before = status_bytes("VmRSS")?;
    let model = Vec::from_iter((0..LAYERS).map(|_| LinearConfig::new(WIDTH, WIDTH).init(&device)));
    let config = DdpConfig::new().with_shard(args.shard);
    let mut trainer = Trainer::new(&group, model, AdamWConfig::new().init(), config)?;
    let (mut times, mut losses, mut warm_peak, mut sent) = (Vec::new(), Vec::new(), 0, 0);
    for step in 0..WARM_UP_STEPS + args.steps.get() {
        group.barrier()?;
        let (started, sent_before) = (Instant::now(), group.bytes_sent());
        let own = trainer.step(1e-4, [Batch::new(x.clone(), 1.0)], loss)?;
        device.sync()?;
        times.push(started.elapsed().as_secs_f64());
        sent = group.bytes_sent() - sent_before;
        let numbers = own
            .into_iter()
            .map(|(it, weight)| (it.into_scalar::<f32>(), weight));
        losses.push(group.weighted_mean(numbers)?);
        if step == WARM_UP_STEPS {
            warm_peak = status_bytes("VmHWM")?;
        }
    }
    if !losses.is_sorted_by(|a, b| a > b) && losses[losses.len() - 1] > losses[0] / 2.0 {
        return Err(format!("the model does not learn: its losses are {losses:?}").into());
    }

    let peak = status_bytes("VmHWM")?;
    let mut bytes = [peak - before, peak - warm_peak, sent as i64];
    peers.all_reduce(&mut bytes, ReduceOp::Max)?;
    let seconds = harness::slowest_median(peers, times.split_off(WARM_UP_STEPS))?;
    let mut row = json!({"seconds": seconds, "peak_bytes": bytes[0]});
    if args.details {
        (row["growth_bytes"], row["sent_bytes"]) = (bytes[1].into(), bytes[2].into());
        row["loss"] = losses.pop().into();
    }
    let mut out = harness::report(peers)?;
    match row.as_object().filter(|_| !args.job.json) {
        Some(row) => {
            (row.iter()).try_for_each(|(name, value)| writeln!(out, "{name:<16}{value}"))?
        }
        None => writeln!(out, "{row}")?,
    }
    Ok(())
}

fn main() -> ExitCode {
    // SAFETY: no other thread exists yet. The ranks inherit both, and read them as they start.
    unsafe {
        std::env::set_var("RAYON_NUM_THREADS", "1");
        // So that a freed tensor leaves the resident set at once.
        std::env::set_var("MALLOC_MMAP_THRESHOLD_", "65536");
    }
    harness::main::<Args>(|args| &args.job, run)
}
