//! Runs the transport conformance suite through Burn, and then measures all-reduce:
//!
//!     cargo bench --features cuda --bench transport -- --device cuda --transport nccl

#[path = "../tests/transport/conformance.rs"]
mod conformance;

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use burn::prelude::*;
use burn_ddp::{
    DeviceChoice, HostGroup, Launch, Placement, ProcessGroup, ReduceOp, TransportChoice,
};
use clap::Parser;

const REPEATS: usize = 21;

#[derive(Parser)]
struct Args {
    /// How many ranks to start, unless a launcher has.
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    #[arg(long, default_value = "auto")]
    transport: TransportChoice,
    /// The size of the largest tensor, in bytes.
    #[arg(long, default_value_t = 256 << 20)]
    largest: usize,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let result = match burn_ddp::is_rank() {
        true => run(&args),
        false => Launch::new(args.ranks).run_self().map_err(Into::into),
    };
    if let Err(error) = result {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(args: &Args) -> Result<(), Box<dyn Error>> {
    let placement = Placement::default()
        .with_device(args.device)
        .with_transport(args.transport);
    let group = ProcessGroup::new(HostGroup::from_env()?, placement)?;
    let say = |line: String| {
        if group.rank() == 0 {
            println!("{line}");
        }
    };
    conformance::run(&group);
    say(format!("conformance passed on {group:?}"));
    say(format!(
        "all_reduce of f32, the slowest rank's median of {REPEATS}"
    ));
    say("       bytes    time (us)   algbw GB/s   busbw GB/s".into());
    let ranks = group.world_size() as f64;
    let sizes = (10..32).step_by(2).map(|power| 1 << power);
    for bytes in sizes.filter(|&bytes| bytes <= args.largest) {
        let seconds = time_all_reduce(&group, bytes)?;
        let algorithm = bytes as f64 / seconds / 1e9;
        let (micros, bus) = (seconds * 1e6, algorithm * 2.0 * (ranks - 1.0) / ranks);
        say(format!(
            "{bytes:>12} {micros:>12.1} {algorithm:>12.2} {bus:>12.2}"
        ));
    }
    Ok(())
}

/// From a tensor that is ready on the device to its sum that is ready there.
fn time_all_reduce(group: &ProcessGroup, bytes: usize) -> Result<f64, Box<dyn Error>> {
    let (device, ranks) = (group.device(), group.world_size());
    let mut seconds = Vec::new();
    for _ in 0..REPEATS {
        let own = vec![group.rank() as f32 + 1.0; bytes / size_of::<f32>()];
        let input = Tensor::<1>::from_floats(own.as_slice(), &device);
        device.sync()?;
        group.barrier()?;
        let started = Instant::now();
        let sum = group.all_reduce(input, ReduceOp::Sum)?;
        device.sync()?;
        seconds.push(started.elapsed().as_secs_f64());

        let right = (ranks * (ranks + 1) / 2) as f32;
        let is_right = sum.into_data().iter::<f32>().all(|found| found == right);
        assert!(is_right, "wrong sums among {bytes} bytes");
    }
    seconds.sort_by(f64::total_cmp);
    let mut median = [seconds[REPEATS / 2]];
    group.host().all_reduce(&mut median, ReduceOp::Max)?;
    Ok(median[0])
}
