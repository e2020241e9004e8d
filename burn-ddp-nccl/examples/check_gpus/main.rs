//! Checks NCCL on real GPUs and measures its bandwidth:
//!
//!     cargo run --release -p burn-ddp-nccl --example check_gpus [-- RANKS [LARGEST_BYTES]]
//!
//! It runs one rank for each GPU of this machine, or joins the group of a launcher.

mod conformance;

use std::error::Error;
use std::process::ExitCode;
use std::thread;
use std::time::Instant;

use burn_ddp_gloo::{Group, ReduceOp};
use burn_ddp_nccl::{Communicator, Gpu, Library, Result};

const REPEATS: usize = 21;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), Box<dyn Error>> {
    let numbers: Result<Vec<usize>, _> = std::env::args().skip(1).map(|it| it.parse()).collect();
    let numbers = numbers.map_err(|_| "usage: check_gpus [RANKS [LARGEST_BYTES]]")?;
    let largest = numbers.get(1).copied().unwrap_or(256 << 20);
    let library = Library::load()?;
    let gpus = Gpu::count()?.max(1);

    let launched = Group::from_env()?;
    if launched.world_size() > 1 {
        let gpu = Gpu::open(&library, launched.local_rank() % gpus)?;
        return Ok(check(&launched, &gpu, &library, largest)?);
    }
    let groups = Group::local(numbers.first().copied().unwrap_or(gpus))?;
    thread::scope(|scope| {
        let start = |group: Group| {
            let library = &library;
            scope.spawn(move || {
                check(
                    &group,
                    &Gpu::open(library, group.rank() % gpus)?,
                    library,
                    largest,
                )
            })
        };
        let ranks: Vec<_> = groups.into_iter().map(start).collect();
        ranks
            .into_iter()
            .try_for_each(|rank| Ok(rank.join().map_err(|_| "a check failed")??))
    })
}

fn check(group: &Group, gpu: &Gpu, library: &Library, largest: usize) -> Result<()> {
    conformance::run(group, gpu)?;
    let ranks = group.world_size();
    let say = |line: String| {
        if group.rank() == 0 {
            println!("{line}");
        }
    };
    say(format!(
        "conformance passed on {ranks} ranks with NCCL {}",
        library.version()
    ));
    say(format!(
        "all_reduce of f32, the slowest rank's median of {REPEATS}"
    ));
    say(format!(
        "{:>12} {:>12} {:>12} {:>12}",
        "bytes", "time (us)", "algbw GB/s", "busbw GB/s"
    ));
    let communicator = Communicator::with_trial(group, gpu)?;
    for bytes in (10..32)
        .step_by(2)
        .map(|power| 1 << power)
        .filter(|&bytes| bytes <= largest)
    {
        let seconds = time_all_reduce(group, gpu, &communicator, bytes)?;
        let algorithm = bytes as f64 / seconds / 1e9;
        let bus = algorithm * 2.0 * (ranks - 1) as f64 / ranks as f64;
        say(format!(
            "{bytes:>12} {:>12.1} {algorithm:>12.2} {bus:>12.2}",
            seconds * 1e6
        ));
    }
    Ok(())
}

fn time_all_reduce(group: &Group, gpu: &Gpu, nccl: &Communicator, bytes: usize) -> Result<f64> {
    let ranks = group.world_size();
    let input = vec![group.rank() as f32 + 1.0; bytes / size_of::<f32>()];
    let mut buffer = nccl
        .all_reduce("check", gpu.upload(&input)?, ReduceOp::Sum)
        .wait()?;
    let right = (ranks * (ranks + 1) / 2) as f32;
    let wrong = gpu
        .download::<f32>(&buffer)?
        .iter()
        .filter(|&&sum| sum != right)
        .count();
    assert_eq!(wrong, 0, "wrong sums among {bytes} bytes");

    let mut seconds = Vec::new();
    for _ in 0..REPEATS {
        let started = Instant::now();
        buffer = nccl.all_reduce("timed", buffer, ReduceOp::Sum).wait()?;
        seconds.push(started.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    let mut median = [seconds[REPEATS / 2]];
    group.all_reduce(&mut median, ReduceOp::Max)?;
    Ok(median[0])
}
