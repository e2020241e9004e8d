//! Times training steps with and without communication, and checks the gradients.
//!
//! ```text
//! cargo bench --bench training -- --model mlp --batch 1024 --link shm
//! ```

#[path = "../harness/mod.rs"]
mod harness;
mod memory;
mod models;
mod scaling;
mod variants;

use std::io::Write;
use std::num::NonZeroUsize;
use std::process::ExitCode;

use burn::prelude::*;
use burn_ddp::{Placement, ProcessGroup};
use clap::{Parser, ValueEnum};
use serde_json::{Map, Value};

use harness::{Job, Result};
use models::{Cnn, Mlp, Transformer, Workload};
use variants::Variant;

/// Times training steps with and without communication, on one thread per rank.
#[derive(Parser)]
struct Args {
    /// What to train; docs/performance.md describes each
    #[arg(long, value_enum, default_value = "mlp")]
    model: Model,
    /// Items per rank and step [default: 1024 for mlp, 32 for cnn, 8 for transformer]
    #[arg(long)]
    batch: Option<NonZeroUsize>,
    /// Timed steps of each variant
    #[arg(long, default_value = "11")]
    steps: NonZeroUsize,
    #[arg(long, value_enum, default_value = "time")]
    measure: Measure,
    /// Also give `paired`: the median of `ddp` − `local` step by step, each on its slowest rank
    #[arg(long)]
    paired: bool,
    #[command(flatten)]
    job: Job,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    Mlp,
    Cnn,
    Transformer,
}

#[derive(Clone, Copy, ValueEnum)]
enum Measure {
    /// Seconds per step of each variant
    Time,
    /// Peak bytes on top of plain Burn's, and their growth over 10,000 steps of a small model
    Memory,
    /// Seconds per step on models of more and more parameters or tensors
    Scaling,
}

/// One line of results.
type Row = Vec<(&'static str, Value)>;

impl Args {
    fn connect(&self) -> Result<ProcessGroup> {
        Ok(ProcessGroup::new(
            self.job.connect()?,
            Placement::from_env()?,
        )?)
    }

    fn print(&self, group: &ProcessGroup, row: Row) -> Result<()> {
        let mut out = harness::report(group.host())?;
        if self.job.json {
            let fields = row.into_iter().map(|(name, value)| (name.into(), value));
            return Ok(writeln!(out, "{}", Value::Object(Map::from_iter(fields)))?);
        }
        let (ranks, link) = (group.world_size(), group.host().link());
        writeln!(out, "# {ranks} ranks, link {link:?}")?;
        for (name, value) in row {
            match value.as_f64().filter(|_| value.is_f64()) {
                Some(seconds) => writeln!(out, "{name:<16}{seconds:12.6} s")?,
                None => writeln!(out, "{name:<16}{:>12}", value.to_string())?,
            }
        }
        Ok(())
    }

    fn run<W: Workload>(&self, build: fn(&Device) -> W, default_batch: usize) -> Result<()> {
        let batch = self.batch.map_or(default_batch, usize::from);
        let (group, steps) = (self.connect()?, self.steps.get());
        match self.measure {
            Measure::Time => {
                let model = build(&group.device().autodiff());
                let times = variants::time(&group, model, batch, steps, &Variant::ALL)?;
                let mut row = times.medians(&group)?;
                if self.paired {
                    row.push(("paired", times.paired(&group)?.into()));
                }
                self.print(&group, row)
            }
            Measure::Memory => self.print(&group, memory::measure(&group, build, batch, steps)?),
            Measure::Scaling => scaling::measure(&group, steps, |row| self.print(&group, row)),
        }
    }
}

fn main() -> ExitCode {
    // SAFETY: no other thread exists yet.
    unsafe { std::env::set_var("RAYON_NUM_THREADS", "1") };
    harness::main::<Args>(
        |args| &args.job,
        |args| match args.model {
            Model::Mlp => args.run(Mlp::new, 1024),
            Model::Cnn => args.run(Cnn::new, 32),
            Model::Transformer => args.run(Transformer::new, 8),
        },
    )
}
