//! Ranks that fail. Every run also checks that no process is left.

use crate::job::{Job, launcher, run};

pub fn all() -> Vec<libtest_mimic::Trial> {
    crate::trials![
        one_failure_stops_all_and_is_reported,
        the_cause_is_reported_when_its_witness_exits_first,
        success_leaves_no_descendant,
        a_killed_launcher_leaves_no_descendant,
        survivors_go_on_down_to_the_minimum,
        below_the_minimum_the_job_fails,
        only_the_failed_rank_restarts,
        restarts_run_out,
        a_restart_that_comes_too_late_is_not_waited_for,
        #[cfg(unix)]
        a_frozen_rank_is_not_waited_for,
    ]
}

fn one_failure_stops_all_and_is_reported() {
    let outcome = run(launcher("--nproc-per-node 2", "family").arg("1 fails"));
    let outcome = outcome.expect(7, "rank 1 failed first");
    assert!(
        outcome.err.ends_with("    out of cheese\n"),
        "{}",
        outcome.err
    );
}

fn the_cause_is_reported_when_its_witness_exits_first() {
    run(&mut launcher("--nproc-per-node 2", "witness")).expect(9, "rank 1 failed first");
}

fn success_leaves_no_descendant() {
    run(launcher("--nproc-per-node 2", "family").arg("all succeed")).expect(0, "");
}

fn a_killed_launcher_leaves_no_descendant() {
    let mut job = Job::start(&mut launcher("--nproc-per-node 2", "family"));
    job.wait_for(&["0 ready", "1 ready"]);
    job.launcher.kill().unwrap();
    assert_ne!(job.finish().code, Some(0));
}

fn survivors_go_on_down_to_the_minimum() {
    let outcome = run(launcher("--nproc-per-node 4 --min-ranks 2", "some fail").args(["0", "2"]));
    let outcome = outcome.expect(0, "rank 2 ended");
    assert_eq!(
        outcome.sorted_lines(),
        ["[1] survived with 2", "[3] survived with 2"]
    );
}

fn below_the_minimum_the_job_fails() {
    let outcome = run(launcher("--nproc-per-node 3 --min-ranks 2", "some fail").args(["0", "2"]));
    assert_eq!(outcome.expect(5, "fewer than 2 ranks remain").out, "");
}

fn only_the_failed_rank_restarts() {
    let outcome = run(&mut launcher(
        "--nproc-per-node 2 --max-restarts 2",
        "flaky",
    ));
    let outcome = outcome.expect(0, "restarting it (2 of 2)");
    assert_eq!(outcome.sorted_lines(), ["[0] started", "[1] recovered"]);
}

fn restarts_run_out() {
    run(&mut launcher(
        "--nproc-per-node 2 --max-restarts 1",
        "flaky",
    ))
    .expect(4, "rank 1 failed first");
}

fn a_restart_that_comes_too_late_is_not_waited_for() {
    let flags = "--nproc-per-node 2 --min-ranks 1 --max-restarts 5 --grace-period 0";
    run(&mut launcher(flags, "late")).expect(0, "restarting it (1 of 5)");
}

#[cfg(unix)]
fn a_frozen_rank_is_not_waited_for() {
    let flags = "--nproc-per-node 2 --min-ranks 1 --grace-period 0";
    run(&mut launcher(flags, "frozen")).expect(0, "rank 1 ended");
}
