//! The `burn-ddp-run` command.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use burn_ddp_run::Launch;
use clap::Parser;

/// Starts PROGRAM once per rank, and supervises the ranks until they end.
#[derive(Parser)]
#[command(version, override_usage = "burn-ddp-run [OPTIONS] PROGRAM [ARGS]...")]
struct Arguments {
    /// Ranks on this machine
    #[arg(long, alias = "nproc_per_node", value_name = "N", default_value_t = 1, value_parser = number::<usize>)]
    nproc_per_node: usize,

    /// Machines in the job, each with its own burn-ddp-run
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = number::<usize>)]
    nnodes: usize,

    /// This machine's index, from 0
    #[arg(long, alias = "node_rank", value_name = "INDEX", default_value_t = 0, value_parser = number::<usize>)]
    node_rank: usize,

    /// Name or address of machine 0 [needed with several machines]
    #[arg(long, alias = "master_addr", value_name = "HOST")]
    master_addr: Option<String>,

    /// Port of rank 0 [default: a free one on one machine, 29500 on several]
    #[arg(long, alias = "master_port", value_name = "PORT", value_parser = number::<u16>)]
    master_port: Option<u16>,

    /// Go on after a rank fails, while at least M may remain
    #[arg(long, alias = "min_ranks", value_name = "M", value_parser = number::<usize>)]
    min_ranks: Option<usize>,

    /// Restart only the rank that failed, up to N times on this machine
    #[arg(long, alias = "max_restarts", value_name = "N", default_value_t = 0, value_parser = number::<usize>)]
    max_restarts: usize,

    /// Time that ranks get to stop after Ctrl-C or SIGTERM [default: 30]
    #[arg(long, alias = "grace_period", value_name = "SECONDS", value_parser = number::<u64>)]
    grace_period: Option<u64>,

    /// The program and its arguments, passed on unchanged
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// A script saved on Windows leaves a carriage return on the last word of each line.
fn number<T: std::str::FromStr>(text: &str) -> Result<T, T::Err> {
    text.trim().parse()
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let mut launch = Launch::new(arguments.nproc_per_node)
        .with_nnodes(arguments.nnodes)
        .with_node_rank(arguments.node_rank)
        .with_max_restarts(arguments.max_restarts);
    if let Some(host) = arguments.master_addr {
        launch = launch.with_master_addr(host);
    }
    if let Some(port) = arguments.master_port {
        launch = launch.with_master_port(port);
    }
    if let Some(min_ranks) = arguments.min_ranks {
        launch = launch.with_min_ranks(min_ranks);
    }
    if let Some(seconds) = arguments.grace_period {
        launch = launch.with_grace_period(Duration::from_secs(seconds));
    }
    match launch.run(&arguments.command[0], &arguments.command[1..]) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("burn-ddp-run: {error}");
            ExitCode::from(error.exit_code())
        }
    }
}
