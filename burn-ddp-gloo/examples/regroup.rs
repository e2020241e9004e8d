//! Counts steps on a group that outlives its members. Kill some, and start them again.
//!
//! ```text
//! burn-ddp-run --nproc-per-node 4 --min-ranks 2 --max-restarts 9 target/debug/examples/regroup
//! ```

use std::{process::ExitCode, time::Duration};

use burn_ddp_gloo::{Error, Group, ReduceOp};

fn main() -> ExitCode {
    let Err(error) = run();
    println!("stopped: {error}");
    ExitCode::FAILURE
}

fn run() -> Result<std::convert::Infallible, Error> {
    let group = Group::from_env()?;
    let mut steps = 0;
    loop {
        match count_until_somebody_joins(&group, &mut steps) {
            Err(error) if error.is_peer_failure() => println!("failed: {error}"),
            outcome => outcome?,
        }
        group.regroup()?;
    }
}

fn count_until_somebody_joins(group: &Group, steps: &mut u64) -> Result<(), Error> {
    // The last step may have finished on only some ranks, and a joiner has taken none.
    let mut most = [*steps];
    group.all_reduce(&mut most, ReduceOp::Max)?;
    *steps = most[0];
    let (ranks, generation, link) = (group.world_size(), group.generation(), group.link());
    println!("{ranks} ranks in generation {generation}, from step {steps}, over {link:?}");
    loop {
        let mut gradient = vec![1u64; 100_000];
        group.all_reduce(&mut gradient, ReduceOp::Sum)?;
        assert!(gradient == vec![ranks as u64; 100_000]);
        *steps += 1;

        // Ranks hear of a joiner at different times, and must all regroup after the same step.
        let mut joiners = [u8::from(group.has_waiting_joiners())];
        group.all_reduce(&mut joiners, ReduceOp::Max)?;
        if joiners == [1] {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}
