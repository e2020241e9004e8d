//! What ranks are given, and what becomes of their output.

use std::process::Command;

use burn_ddp_run::Launch;

use crate::job::{LAUNCHER, launcher, run};

pub fn all() -> Vec<libtest_mimic::Trial> {
    crate::trials![
        ranks_count_across_nodes_in_both_spellings,
        each_job_has_its_own_port_and_secret,
        cores_are_divided_unless_the_user_chose,
        paths_and_arguments_arrive_unchanged,
        lines_come_whole_and_prefixed,
        a_program_starts_its_own_ranks,
        bad_settings_say_what_to_change,
        a_saved_launch_loads_and_holds_no_secret,
    ]
}

fn ranks_count_across_nodes_in_both_spellings() {
    let names =
        "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT BURN_DDP_SECRET";
    for (flags, port) in [
        (
            "--nproc-per-node 2 --nnodes 3 --node-rank 1 --master-addr box",
            29500,
        ),
        (
            "--nproc_per_node=2 --nnodes=3 --node_rank=1 --master_addr=box --master_port=77",
            77,
        ),
    ] {
        let outcome = run(launcher(flags, "variables").args(names.split(' '))).expect(0, "");
        let expected = [
            format!("[2] 2 0 6 2 box {port} -"),
            format!("[3] 3 1 6 2 box {port} -"),
        ];
        assert_eq!(outcome.sorted_lines(), expected);
    }
}

fn each_job_has_its_own_port_and_secret() {
    let job = || {
        let mut command = launcher("--nproc-per-node 2", "variables");
        let outcome = run(command
            .args(["MASTER_PORT", "BURN_DDP_SECRET"])
            .env("MASTER_PORT", "1"));
        let lines = outcome.sorted_lines();
        assert_eq!(lines[0][4..], lines[1][4..]);
        let (port, secret) = lines[0][4..].split_once(' ').unwrap();
        assert!(port.parse::<u16>().unwrap() > 1024 && secret.len() >= 32);
        secret.to_owned()
    };
    assert_ne!(job(), job());
    let own = run(launcher("", "variables")
        .arg("BURN_DDP_SECRET")
        .env("BURN_DDP_SECRET", "mine"));
    assert_eq!(own.out, "[0] mine\n");
}

fn cores_are_divided_unless_the_user_chose() {
    let threads = |chosen: &[(&str, &str)]| {
        let mut command = launcher("--nproc-per-node 2", "variables");
        command
            .args(["RAYON_NUM_THREADS", "OMP_NUM_THREADS"])
            .envs(chosen.iter().copied());
        run(&mut command).sorted_lines()[0].to_owned()
    };
    let half = (std::thread::available_parallelism().unwrap().get() / 2).max(1);
    assert_eq!(threads(&[]), format!("[0] {half} {half}"));
    assert_eq!(threads(&[("OMP_NUM_THREADS", "77")]), "[0] 77 77");
    assert_eq!(
        threads(&[("RAYON_NUM_THREADS", "5"), ("OMP_NUM_THREADS", "3")]),
        "[0] 5 3"
    );
}

fn paths_and_arguments_arrive_unchanged() {
    let folder =
        tempfile::TempDir::with_prefix_in("with spaces é ", env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = folder.path().join("my program.exe");
    // A copy could be "busy": another test's fork may still hold it open for writing.
    std::fs::hard_link(std::env::current_exe().unwrap(), &program).unwrap();
    let args = [
        "--nnodes",
        "--help",
        "--",
        "a b",
        "",
        "\"quoted\"",
        "back\\slash\\",
        "$HOME",
    ];
    let outcome = run(Command::new(LAUNCHER)
        .arg(program)
        .args(["role", "arguments"])
        .args(args));
    assert_eq!(outcome.expect(0, "").out, format!("[0] {args:?}\n"));
}

fn lines_come_whole_and_prefixed() {
    let outcome = run(&mut launcher("--nproc-per-node 3", "chatter")).expect(0, "[2] done\n");
    let line = |rank: usize| format!("[{rank}] {}", rank.to_string().repeat(10_000));
    let expected: Vec<_> = (0..150).map(|index| line(index / 50)).collect();
    assert!(outcome.sorted_lines() == expected);
}

fn a_program_starts_its_own_ranks() {
    let this = std::env::current_exe().unwrap();
    let outcome = run(Command::new(this).args(["role", "self", "a b"])).expect(0, "");
    assert_eq!(
        outcome.sorted_lines(),
        ["[0] [\"a b\"] x", "[1] [\"a b\"] x"]
    );
    run(&mut launcher("", "endless")).expect(2, "only when is_rank() is false");
}

fn bad_settings_say_what_to_change() {
    for (flags, message) in [
        ("--nproc-per-node 0", "at least 1"),
        ("--nnodes 2", "set --master-addr"),
        ("--nnodes 2 --node-rank 2 --master-addr box", "from 0 to 1"),
        ("--nproc-per-node 2 --min-ranks 3", "--min-ranks is \"3\""),
        ("--master-port 70000", "--master-port"),
        ("--nproc-per-nod 2", "--nproc-per-node"),
    ] {
        run(&mut launcher(flags, "arguments")).expect(2, message);
    }
    run(Command::new(LAUNCHER).arg("./no such program")).expect(127, "`./no such program`");
}

fn a_saved_launch_loads_and_holds_no_secret() {
    let launch = Launch::new(4).with_min_ranks(2).with_env("A", "b");
    let with_secret = launch.clone().with_env("BURN_DDP_SECRET", "hunter2");
    assert!(!format!("{with_secret:?}").contains("hunter2"));
    let saved = serde_json::to_string(&with_secret).unwrap();
    assert_eq!(serde_json::from_str::<Launch>(&saved).unwrap(), launch);
}
