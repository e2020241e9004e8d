//! One rank of each part of the GPU archive. `run`, beside this file, starts the ranks, and picks
//! the device and the transport through `BURN_DDP_DEVICE` and `BURN_DDP_TRANSPORT`.

#[path = "../../tests/common/mod.rs"]
mod common;
#[path = "../../tests/transport/conformance.rs"]
mod conformance;
#[allow(dead_code, reason = "shared with the `training` benchmark")]
#[path = "../training/models.rs"]
mod models;
mod speed;
mod training;

use std::error::Error;

use burn_ddp::ProcessGroup;
use clap::{Parser, Subcommand};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    part: Option<Part>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true, global = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Part {
    /// Runs the transport's conformance suite
    Conformance,
    /// Compares an MLP, a CNN and a transformer with one process
    Parity,
    /// Kills the last rank in mid-step, and compares the rest with one process
    Recovery,
    /// Kills the last rank with no recovery while its GPU is behind its host
    Loss {
        /// The side of the matrices whose products hold the GPU up
        #[arg(long, default_value_t = 8192)]
        side: usize,
    },
    /// Measures all-reduce
    AllReduce {
        /// The size of the largest tensor, in bytes
        #[arg(long, default_value_t = 64 << 20)]
        largest: usize,
    },
    /// Measures a step through the reducer beside plain Burn's
    Step {
        #[arg(long, default_value_t = 4096)]
        batch: usize,
        /// How many steps make a round
        #[arg(long, default_value_t = 20)]
        steps: usize,
    },
}

fn main() -> Result {
    let Some(part) = Args::parse().part else {
        eprintln!("nothing measured: see benches/gpu/pack");
        return Ok(());
    };
    let group = ProcessGroup::from_env()?;
    say(&group, format!("{group:?}"));
    match part {
        Part::Conformance => {
            conformance::run(&group);
            Ok(())
        }
        Part::Parity => training::parity(&group),
        Part::Recovery => training::recovery(&group),
        Part::Loss { side } => training::loss(&group, side),
        Part::AllReduce { largest } => speed::all_reduce(&group, largest),
        Part::Step { batch, steps } => speed::step(&group, batch, steps),
    }
}

fn say(group: &ProcessGroup, line: String) {
    if group.rank() == 0 {
        println!("{line}");
    }
}
