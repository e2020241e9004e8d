//! Groups that shrink and grow, with ranks as threads. `processes.rs` has the deaths.

mod common;

use std::time::Duration;

use burn_ddp_gloo::{Error, Group, GroupConfig, ReduceOp};
use common::{Log, assert_mentions, bounded, each, eventually, free_port, groups};

fn local_ranks(group: &Group) -> Vec<u8> {
    group.all_gather(&[group.local_rank() as u8]).unwrap()
}

#[test]
fn survivors_keep_their_order_their_local_ranks_and_their_handles() {
    let mut groups = groups(5, |config| config.with_min_ranks(3));
    groups.retain(|group| ![0, 3].contains(&group.rank()));
    each(groups, |group| {
        let clone = group.labelled("made before");
        assert!(group.barrier().unwrap_err().is_peer_failure());
        group.regroup().unwrap();
        assert_eq!((clone.world_size(), clone.check()), (3, Ok(())));
        assert_eq!(local_ranks(&clone), [1, 2, 4]);
        assert!(group.generation() > 0 && !group.joined_late());
    });
}

#[test]
fn too_few_survivors_stop_with_the_reason() {
    let cases = vec![
        (Some(3), "below the minimum of 3"),
        (None, "BURN_DDP_MIN_RANKS"),
    ];
    each(cases, |(minimum, advice)| {
        let mut groups = groups(3, |config| {
            minimum
                .into_iter()
                .fold(config, GroupConfig::with_min_ranks)
        });
        groups.remove(1);
        each(groups, |group| {
            group.barrier().unwrap_err();
            for _ in 0..2 {
                let error = group.regroup().unwrap_err();
                assert!(matches!(error, Error::Regroup(_)) && !error.is_peer_failure());
                assert_mentions(error, &["losing rank 1 leaves 2", advice]);
            }
            assert_eq!(group.barrier().unwrap_err().failed_rank(), Some(1));
        });
    });
}

#[test]
fn a_busy_survivor_is_waited_for() {
    let (heartbeat, log) = (Duration::from_secs(3), Log::default());
    let mut groups = groups(4, |config| {
        let config = config.with_min_ranks(1).with_heartbeat_timeout(heartbeat);
        config.with_slow_warning(heartbeat / 2)
    });
    groups.pop();
    each(groups, |group| {
        if group.rank() == 1 {
            std::thread::sleep(heartbeat * 3 / 2);
            let warning = format!("for rank 1 ({}) to regroup", group.hosts()[1]);
            eventually("a warning", || log.text().contains(&warning));
        }
        log.capture(|| group.regroup().unwrap());
        assert_eq!(local_ranks(&group), [0, 1, 2]);
    });
}

#[test]
fn regrouping_alone_is_an_error_for_those_who_call_on() {
    each(groups(3, |config| config), |group| {
        if group.rank() != 1 {
            assert_mentions(
                group.barrier().unwrap_err(),
                &["rank 1", "began to regroup"],
            );
        }
        group.regroup().unwrap();
        assert_eq!(local_ranks(&group), [0, 1, 2]);
    });
}

#[test]
fn a_subgroup_does_not_outlive_its_generation() {
    each(groups(2, |config| config), |group| {
        let old = group.subgroup(&[1, 0]).unwrap().unwrap();
        assert!(matches!(old.regroup(), Err(Error::InvalidArgument(_))));
        group.regroup().unwrap();
        assert_mentions(old.barrier().unwrap_err(), &["make subgroups again"]);
        let new = group.subgroup(&[1, 0]).unwrap().unwrap();
        assert_eq!(local_ranks(&new), [1, 0]);
    });
}

/// Steps until the group has `size` ranks, regrouping as a trainer would.
fn grow_to(group: &Group, size: usize) {
    eventually("the group being complete", || {
        let mut joiners = [u8::from(group.has_waiting_joiners())];
        if group.all_reduce(&mut joiners, ReduceOp::Min).is_err() || joiners == [1] {
            group.regroup().unwrap();
        }
        group.world_size() == size && group.generation() > 0
    });
}

#[test]
fn each_rank_in_turn_is_replaced_by_a_joiner() {
    let port = free_port();
    let config = |rank| bounded(GroupConfig::new(rank, 3, "127.0.0.1", port)).with_min_ranks(2);
    let mut groups = each(vec![0, 1, 2], |rank| config(rank).connect().unwrap());
    for (replaced, order) in [
        (0, [1, 2, 0]),
        (1, [2, 0, 1]),
        (2, [0, 1, 2]),
        (0, [1, 2, 0]),
    ] {
        groups.remove(0);
        let seats = groups.into_iter().map(Some).chain([None]).collect();
        groups = each(seats, |seat: Option<Group>| {
            let group = match seat {
                Some(group) => {
                    assert!(group.barrier().is_err());
                    group.regroup().unwrap();
                    if group.world_size() < 3 {
                        grow_to(&group, 3);
                    }
                    group
                }
                None => config(replaced).connect().unwrap(),
            };
            assert_eq!(local_ranks(&group), order);
            group
        });
        assert!(groups[2].joined_late() && groups[2].rank() == 2);
    }
}

#[test]
fn a_group_of_one_can_grow() {
    let port = free_port();
    let config = bounded(GroupConfig::new(0, 1, "127.0.0.1", port)).with_min_ranks(1);
    let founder = config.clone().connect().unwrap();
    let joiner = std::thread::spawn(move || local_ranks(&config.connect().unwrap()));
    grow_to(&founder, 2);
    assert_eq!(local_ranks(&founder), [0, 1]);
    assert_eq!(joiner.join().unwrap(), [0, 1]);
}
