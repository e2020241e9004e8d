//! Calls that cannot finish end in an error that says why, on every rank.

mod common;

use std::{sync::Barrier, time::Duration};

use burn_ddp_gloo::{Error, Group, ReduceOp, Result};
use common::{LINKS, Log, assert_mentions, each, eventually, groups, ranks};

type Call = fn(&Group) -> Result<()>;

fn sum<const N: usize>(group: &Group) -> Result<()> {
    group.all_reduce(&mut vec![0f32; N], ReduceOp::Sum)
}

#[test]
fn no_rank_gets_through_a_mismatched_collective() {
    let cases: [(Call, Call, [&str; 2]); 10] = [
        (sum::<4>, sum::<5>, ["sum of 4 f32", "sum of 5 f32"]),
        (sum::<0>, sum::<500_000>, ["of 0 f32", "of 500000 f32"]),
        (sum::<500_000>, sum::<1>, ["of 500000 f32", "of 1 f32"]),
        (sum::<0>, Group::barrier, ["all_reduce #", "barrier #"]),
        (
            sum::<4>,
            |g| g.all_reduce(&mut [0i32; 4], ReduceOp::Sum),
            ["4 f32", "4 i32"],
        ),
        (
            sum::<4>,
            |g| g.all_reduce(&mut [0f32; 4], ReduceOp::Max),
            ["sum of", "max of"],
        ),
        (
            |g| g.broadcast(&mut [0u8; 0], 0),
            |g| g.broadcast(&mut [0u8; 0], 1),
            ["from rank 0", "from rank 1"],
        ),
        (
            |g| g.broadcast(&mut [0u8; 20_000], 0),
            |g| g.all_gather(&[0u8; 20_000]).map(drop),
            ["broadcast #", "all_gather #"],
        ),
        (
            |g| g.labelled("step 7").barrier(),
            |g| g.labelled("step 8").barrier(),
            ["(step 7)", "(step 8)"],
        ),
        (
            |g| g.subgroup(&[0]).map(drop),
            |g| g.subgroup(&[1]).map(drop),
            ["[0]", "[1]"],
        ),
    ];
    for &link in LINKS {
        for size in [2, 5] {
            ranks(size, link, |group| {
                for (index, (usual, odd, both)) in cases.iter().enumerate() {
                    let call = if group.rank() == index % size {
                        odd
                    } else {
                        usual
                    };
                    let error = call(&group).unwrap_err();
                    assert!(matches!(error, Error::Mismatch(_)), "{error}");
                    assert_mentions(&error, both);
                    assert_eq!(group.check(), Err(error));
                    group.regroup().unwrap();
                }
                group.barrier().unwrap();
            });
        }
    }
}

#[test]
fn a_receive_that_can_never_be_served_is_a_mismatch() {
    let receive: Call = |g| g.receive(&mut [0u8; 2], 1 - g.rank());
    let send_too_much: Call = |g| g.send(&[0u8; 3], 0).and_then(|()| g.barrier());
    let cases: [(Call, &str); 3] = [
        (Group::barrier, "barrier #"),
        (receive, "2 u8 from rank 0"),
        (send_too_much, "3 u8 to rank 0"),
    ];
    each(cases.to_vec(), |(other, shown)| {
        each(groups(2, |config| config), |group| {
            let error = [receive, other][group.rank()](&group).unwrap_err();
            assert!(matches!(error, Error::Mismatch(_)), "{error}");
            assert_mentions(error, &["2 u8 from rank 1", shown]);
        });
    });
}

#[test]
fn an_abort_ends_pending_and_later_calls_everywhere() {
    each(groups(4, |config| config), |group| {
        let pending = (group.rank() != 2).then(|| group.start_barrier());
        match pending {
            Some(work) => assert_eq!(work.wait().unwrap_err().failed_rank(), Some(2)),
            None => group.abort("the disk is full"),
        }
        let error = group.barrier().unwrap_err();
        assert!(!error.is_peer_failure());
        assert_mentions(error, &["rank 2 (", "the disk is full"]);
    });
}

#[test]
fn a_job_that_panics_aborts_the_generation() {
    each(groups(2, |config| config), |group| {
        let work = group.submit(|group| {
            assert_eq!(group.rank(), 0, "a bug in a hook");
            group.barrier()
        });
        assert_mentions(work.wait().unwrap_err(), &["rank 1", "a bug in a hook"]);
        group.regroup().unwrap();
        group.start_barrier().wait().unwrap();
    });
}

#[test]
fn a_rank_that_panics_is_lost_like_one_that_died() {
    let mut groups = groups(3, |config| config.with_min_ranks(2));
    let doomed = groups.remove(1);
    let panicking = std::thread::spawn(move || {
        let _pending = doomed.start_barrier();
        panic!("a bug in the model");
    });
    assert!(panicking.join().is_err());
    each(groups, |group| {
        let error = group.barrier().and_then(|()| group.barrier()).unwrap_err();
        assert!(error.is_peer_failure());
        assert_mentions(error, &["rank 1 (", "died"]);
        group.regroup().unwrap();
        assert_eq!(group.world_size(), 2);
    });
}

#[test]
fn a_rank_that_leaves_after_its_last_call_fails_nobody() {
    for &link in LINKS {
        for _ in 0..5 {
            ranks(4, link, |group| {
                let mut data = vec![group.rank() as u8 + 1; 300_000];
                group.broadcast(&mut data, 0).unwrap();
                assert!(data.iter().all(|&x| x == 1));
            });
        }
    }
    let mut pair = groups(2, |config| config);
    let first = pair.remove(0);
    first.send(&[7u8], 1).unwrap();
    drop(first);
    let mut data = [0u8];
    pair[0].receive(&mut data, 0).unwrap();
    assert_eq!((data, pair[0].check()), ([7], Ok(())));
}

#[test]
fn a_rank_that_leaves_too_early_is_named() {
    for &link in LINKS {
        ranks(5, link, |group| {
            if group.rank() != 3 {
                let error = group.labelled("step 9").barrier().unwrap_err();
                assert_eq!(
                    (error.is_peer_failure(), error.failed_rank()),
                    (true, Some(3))
                );
                assert_mentions(error, &[&group.hosts()[3], "left", "barrier #1 (step 9)"]);
            }
        });
    }
    let receiver = groups(2, |config| config).remove(0);
    assert_eq!(
        receiver.receive(&mut [0u8], 1).unwrap_err().failed_rank(),
        Some(1)
    );
}

#[test]
fn a_slow_rank_is_named_in_a_warning_and_kept() {
    let log = Log::default();
    let groups = groups(4, |config| {
        config.with_slow_warning(Duration::from_millis(100))
    });
    each(groups, |group| {
        // Rank 3 is not a partner of rank 0, which has to find out who holds up the others.
        let awaited = format!("in barrier #1 (saving) for rank 3 ({})\n", group.hosts()[3]);
        match group.rank() {
            0 => return log.capture(|| group.labelled("saving").barrier().unwrap()),
            3 => eventually("a warning", || log.text().contains(&awaited)),
            _ => {}
        }
        group.labelled("saving").barrier().unwrap();
    });
}

#[test]
fn a_time_out_reports_where_the_ranks_part_ways() {
    let groups = groups(3, |config| {
        config.with_collective_timeout(Duration::from_secs(3))
    });
    let all_here = Barrier::new(3);
    each(groups, |group| {
        all_here.wait();
        sum::<2>(&group.labelled("step 1")).unwrap();
        if group.rank() == 1 {
            eventually("the time-out", || group.check().is_err());
        }
        let error = group.labelled("step 2").barrier().unwrap_err();
        assert!(matches!(error, Error::Timeout(_)), "{error}");
        let expected = [
            "waiting for rank 1 (",
            "part ways at collective #2",
            "(step 1) [sum of 2 f32] (finished",
            "barrier #2 (step 2) (still in it)",
        ];
        assert_mentions(error, &expected);
    });
}
