//! Real processes that are killed, frozen and restarted.

mod common;
mod job;

use std::time::Duration;

use common::{LINKS, assert_mentions};
use job::{Job, Plan};

#[test]
fn a_killed_rank_is_named_by_every_other() {
    for (&link, victim) in LINKS.iter().zip([0, 4]) {
        let mut job = Job::start(Plan {
            link: Some(link),
            ..Plan::new(6)
        });
        job.kill(victim);
        for rank in (0..6).filter(|&rank| rank != victim) {
            let error = job.expect(rank, "failed");
            assert_mentions(
                error,
                &[&format!("rank {victim} ("), "died during all_reduce #"],
            );
        }
    }
}

#[test]
fn survivors_go_on_and_restarted_ranks_rejoin() {
    let mut job = Job::start(Plan {
        min_ranks: Some(2),
        ..Plan::new(4)
    });
    // The master; then two at once; then the coordinator, and its successor during the recovery.
    for (victims, pause) in [(&[0][..], 0), (&[1, 3], 0), (&[2, 0], 3)] {
        for &victim in victims {
            job.kill(victim);
            std::thread::sleep(Duration::from_millis(pause));
        }
        job.expect_group(4 - victims.len());
        victims.iter().for_each(|&victim| job.spawn(victim));
        job.expect_group(4);
    }
}

#[test]
fn ranks_restarted_at_once_join_the_running_job() {
    let mut job = Job::start(Plan {
        min_ranks: Some(1),
        ..Plan::new(3)
    });
    for victim in [0, 1, 2, 0, 0, 2, 1, 0] {
        job.kill(victim);
        job.spawn(victim);
        assert_mentions(job.expect(victim, "joined"), &["late=true"]);
        job.expect_group(3);
    }
}

#[test]
fn a_job_outlives_random_kills_that_do_not_wait_for_it_to_recover() {
    let mut job = Job::start(Plan {
        min_ranks: Some(1),
        link: LINKS.last().copied(),
        ..Plan::new(4)
    });
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..8 {
        let spared = rng.usize(..4);
        for _ in 0..4 {
            let victim = (spared + rng.usize(1..4)) % 4;
            job.kill(victim);
            job.spawn(victim);
            std::thread::sleep(Duration::from_millis(rng.u64(..40)));
        }
        assert!(job.expect_group(4) > 0);
    }
}

#[test]
fn below_the_minimum_the_survivor_stops() {
    let mut job = Job::start(Plan {
        min_ranks: Some(2),
        ..Plan::new(2)
    });
    job.kill(0);
    assert_mentions(job.expect(1, "stopped"), &["below the minimum of 2"]);
}

#[cfg(unix)]
mod frozen {
    use super::*;

    fn plan(size: usize) -> Plan {
        let heartbeat = Duration::from_secs(3);
        Plan {
            min_ranks: Some(1),
            heartbeat,
            ..Plan::new(size)
        }
    }

    #[test]
    fn a_frozen_rank_is_left_behind_and_cannot_disturb_when_it_wakes() {
        let mut job = Job::start(plan(3));
        job.signal(0, libc::SIGSTOP);
        for rank in [1, 2] {
            assert_mentions(
                job.expect(rank, "failed"),
                &["rank 0 (", "no heartbeat for 3s"],
            );
        }
        let generation = job.expect_group(2);
        job.signal(0, libc::SIGCONT);
        assert_mentions(job.expect(0, "stopped"), &["gave rank 0", "up for lost"]);
        job.kill(0);
        job.spawn(0);
        assert_eq!(job.expect_group(3), generation + 1);
    }

    #[test]
    fn half_of_a_group_does_not_go_on_without_the_silent_half() {
        let mut job = Job::start(plan(2));
        job.signal(1, libc::SIGSTOP);
        assert_mentions(job.expect(0, "stopped"), &["1 of 2", "no majority"]);
        // The sleeper finds its peer dead, but cannot know what that peer did first.
        job.kill(0);
        job.signal(1, libc::SIGCONT);
        assert_mentions(job.expect(1, "stopped"), &["cannot go on"]);
    }

    #[test]
    fn a_job_that_is_suspended_as_a_whole_resumes() {
        let mut job = Job::start(plan(3));
        (0..3).for_each(|rank| job.signal(rank, libc::SIGSTOP));
        std::thread::sleep(Duration::from_secs(4));
        (0..3).for_each(|rank| job.signal(rank, libc::SIGCONT));
        std::thread::sleep(Duration::from_secs(1));
        assert_eq!(job.expect_group(3), 0);
    }
}

#[cfg(target_os = "linux")]
mod resources {
    use std::fs;

    use super::*;

    fn descriptors(process: u32) -> Vec<String> {
        let entries = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
        let targets = entries.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        targets.map(|target| target.display().to_string()).collect()
    }

    #[test]
    fn sixty_four_ranks_need_few_sockets_each() {
        let job = Job::start(Plan {
            is_idle: true,
            ..Plan::new(64)
        });
        for rank in 0..64 {
            // 6 partners and 2 ring neighbours, 12 control connections, and at most 2 listeners.
            let is_socket = |target: &&String| target.starts_with("socket:");
            let sockets = || {
                descriptors(job.process_id(rank))
                    .iter()
                    .filter(is_socket)
                    .count()
            };
            common::eventually("few sockets", || (13..=22).contains(&sockets()));
        }
    }

    #[test]
    fn a_job_on_one_host_listens_on_loopback_and_its_memory_has_no_name() {
        let job = Job::start(Plan {
            is_idle: true,
            ..Plan::new(2)
        });
        let open = descriptors(job.process_id(0));
        let tables = ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/net/{table}")));
        let rows = tables.iter().flatten().flat_map(|table| table.lines());
        let rows = rows.map(|row| row.split_whitespace().collect::<Vec<_>>());
        let listening =
            rows.filter(|row| row[3] == "0A" && open.contains(&format!("socket:[{}]", row[9])));
        let addresses: Vec<&str> = listening.map(|row| row[1]).collect();
        assert!(!addresses.is_empty() && addresses.iter().all(|a| a.starts_with("0100007F:")));

        let maps = fs::read_to_string(format!("/proc/{}/maps", job.process_id(0))).unwrap();
        let segments: Vec<&str> = maps.lines().filter(|l| l.contains("/dev/shm/")).collect();
        assert!(
            segments.len() == 1 && segments[0].ends_with("(deleted)"),
            "{segments:?}"
        );
        assert!(open.iter().all(|target| !target.contains("/dev/shm/")));
    }

    #[test]
    fn regrouping_and_leaving_leak_no_thread_or_descriptor() {
        job::alone_in_a_process(|| {
            let usage = || {
                let threads = fs::read_dir("/proc/self/task").unwrap().count();
                (threads, descriptors(std::process::id()).len())
            };
            let before = usage();
            let groups = common::groups(3, |config| config.with_min_ranks(1));
            let cycle = |groups| {
                common::each(groups, |group: burn_ddp_gloo::Group| {
                    group.abort("again");
                    group.regroup().unwrap();
                    group.subgroup(&[0, 2]).unwrap();
                    group.start_barrier().wait().unwrap();
                    group
                })
            };
            let groups = cycle(groups);
            let running = usage();
            assert!(
                running.0 > before.0 && running.1 > before.1,
                "the counts miss the groups: {before:?}, then {running:?}"
            );
            let groups = (0..10).fold(groups, |groups, _| cycle(groups));
            common::eventually("no growth", || {
                usage().0 <= running.0 && usage().1 <= running.1
            });
            drop(groups);
            common::eventually("nothing left", || usage() == before);
        });
    }
}
