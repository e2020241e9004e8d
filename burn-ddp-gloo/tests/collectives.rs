//! Every call gives what plain arithmetic on all ranks' inputs gives.

mod common;

use std::{sync::mpsc, time::Duration};

use burn_ddp_gloo::{Element, Error, Group, GroupConfig, LinkKind, ReduceOp};
use common::{DEADLINE, LINKS, assert_mentions, each, groups, ranks};
use half::{bf16, f16};

fn input(rank: usize, length: usize) -> Vec<i32> {
    (0..length)
        .map(|i| ((i * 31 + rank * 17) % 1009) as i32 - 500)
        .collect()
}

fn sum(size: usize, length: usize) -> Vec<i32> {
    let inputs: Vec<_> = (0..size).map(|rank| input(rank, length)).collect();
    (0..length)
        .map(|i| inputs.iter().map(|x| x[i]).sum())
        .collect()
}

#[test]
fn every_collective_at_every_size_and_length() {
    for &link in LINKS {
        for size in [1, 2, 3, 4, 5, 8] {
            ranks(size, link, |group| {
                let rank = group.rank();
                assert_eq!((group.world_size(), group.link()), (size, link));
                for length in [0, 1, 7, 3_001, if size < 5 { 400_003 } else { 40_001 }] {
                    let mut data = input(rank, length);
                    group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
                    assert!(data == sum(size, length));

                    let root = length % size;
                    let mut data = input(rank, length);
                    group.broadcast(&mut data, root).unwrap();
                    assert!(data == input(root, length));

                    let mut data = input(rank, length);
                    group.reduce(&mut data, ReduceOp::Sum, root).unwrap();
                    assert!(rank != root || data == sum(size, length));

                    let part = length.div_ceil(size);
                    let all: Vec<_> = (0..size).flat_map(|r| input(r, part)).collect();
                    assert!(group.all_gather(&input(rank, part)).unwrap() == all);

                    let share = group.reduce_scatter(&input(rank, part * size), ReduceOp::Sum);
                    assert!(share.unwrap() == sum(size, part * size)[rank * part..][..part]);
                    group.barrier().unwrap();
                }
            });
        }
    }
}

fn check_ops<T: Element + PartialOrd + std::fmt::Debug>(group: &Group, from: fn(u8) -> T) {
    let expected = [
        (ReduceOp::Sum, 12),
        (ReduceOp::Mean, 3),
        (ReduceOp::Min, 1),
        (ReduceOp::Max, 6),
        (ReduceOp::Product, 36),
    ];
    for (op, result) in expected {
        for length in [5, 70_001] {
            let mut data = vec![from([2, 3, 6, 1][group.rank()]); length];
            group.all_reduce(&mut data, op).unwrap();
            // On its way round a ring, a 16-bit mean passes through thirds, which round.
            let rounds = op == ReduceOp::Mean && size_of::<T>() == 2;
            let is_right = |x: &T| *x == from(result) || (rounds && from(2) < *x && *x < from(4));
            assert!(data.iter().all(is_right), "{op:?}: {:?}", data[0]);
        }
    }
}

#[test]
fn every_type_with_every_operation() {
    each(groups(4, |config| config), |group| {
        check_ops(&group, f32::from);
        check_ops(&group, f64::from);
        check_ops(&group, f16::from);
        check_ops(&group, bf16::from);
        check_ops(&group, |x| x as i8);
        check_ops(&group, i16::from);
        check_ops(&group, i32::from);
        check_ops(&group, i64::from);
        check_ops(&group, u8::from);
        check_ops(&group, u16::from);
        check_ops(&group, u32::from);
        check_ops(&group, u64::from);
    });
}

#[test]
fn means_do_not_overflow() {
    for size in [2, 3, 7] {
        each(groups(size, |config| config), |group| {
            for length in [1, 100_000] {
                let mut halves = vec![f16::from_f32(40_000.0); length];
                group.all_reduce(&mut halves, ReduceOp::Mean).unwrap();
                assert!(halves.iter().all(|x| x.to_f32() == 40_000.0));
            }
            let odd_one = i64::from(group.rank() == 0);
            let mut integers = [i64::MAX, i64::MIN, i64::MAX - odd_one, -5 + odd_one];
            group.all_reduce(&mut integers, ReduceOp::Mean).unwrap();
            assert_eq!(integers, [i64::MAX, i64::MIN, i64::MAX - 1, -4]);
        });
    }
}

#[test]
fn all_ranks_links_and_reruns_give_the_same_bits() {
    let run = |size, link| {
        ranks(size, link, |group| {
            let rank = group.rank();
            let mut bits = Vec::new();
            for op in [ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Min, ReduceOp::Max] {
                for length in [100, 50_000] {
                    let mut data: Vec<f32> =
                        (0..length).map(|i| ((i * 7 + rank) as f32).tan()).collect();
                    data[0] = f32::from_bits(0x7fc0_0001 + rank as u32);
                    data[1] = if rank % 2 == 0 { 0.0 } else { -0.0 };
                    group.all_reduce(&mut data, op).unwrap();
                    assert!(data[0].is_nan());
                    bits.extend(data.iter().map(|x| x.to_bits()));
                }
            }
            bits
        })
    };
    for size in [2, 4, 5] {
        let runs: Vec<_> = LINKS
            .iter()
            .chain(LINKS)
            .flat_map(|&link| run(size, link))
            .collect();
        assert!(runs.iter().all(|bits| *bits == runs[0]));
    }
}

#[test]
fn a_thousand_mixed_calls_with_one_slow_rank_keep_their_payloads() {
    for &link in LINKS {
        ranks(3, link, |group| {
            let length = |call: usize| [1, 900, 0, 20_000, 33][call % 5] + call % 3;
            let mut pending = Vec::new();
            for call in 0..1000 {
                if group.rank() == 1 && call % 100 == 0 {
                    std::thread::sleep(Duration::from_millis(5));
                }
                let mut data = vec![(call + group.rank()) as u64; length(call)];
                // Ranks need not agree on which calls block.
                if (call + group.rank()) % 7 == 0 {
                    group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
                    assert!(data == vec![3 * call as u64 + 3; length(call)]);
                } else {
                    pending.push((call, group.start_all_reduce(data, ReduceOp::Sum)));
                }
            }
            for (call, work) in pending {
                assert!(work.wait().unwrap() == vec![3 * call as u64 + 3; length(call)]);
            }
        });
    }
}

#[test]
fn handles_give_what_blocking_calls_give() {
    each(groups(2, |config| config), |group| {
        let (rank, other) = (group.rank() as u8, 1 - group.rank());
        let broadcast = group.start_broadcast(vec![rank; 2], 1);
        let gather = group.start_all_gather(vec![rank]);
        let scatter = group.start_reduce_scatter(vec![1u8, 2], ReduceOp::Sum);
        let send = group.start_send(vec![rank], other);
        let receive = group.start_receive(vec![9u8], other);
        group.start_barrier().wait().unwrap();
        assert!(receive.is_done());
        assert_eq!(broadcast.wait().unwrap(), [1, 1]);
        assert_eq!(gather.wait().unwrap(), [0, 1]);
        assert_eq!(scatter.wait().unwrap(), [2 + 2 * rank]);
        assert_eq!(receive.wait().unwrap(), [other as u8]);
        send.wait().unwrap();
    });
}

#[test]
fn ranks_that_all_send_before_they_receive_do_not_deadlock() {
    each(groups(3, |config| config), |group| {
        let (next, previous) = ((group.rank() + 1) % 3, (group.rank() + 2) % 3);
        for length in [0, 5, 6_000_000, 5] {
            group
                .send(&vec![group.rank() as u32; length], next)
                .unwrap();
            let mut data = vec![9u32; length];
            group.receive(&mut data, previous).unwrap();
            assert!(data == vec![previous as u32; length]);
        }
    });
}

#[test]
fn a_ring_sends_no_more_than_it_must() {
    let sent = ranks(4, LinkKind::Tcp, |group| {
        group
            .all_reduce(&mut vec![1f32; 1 << 18], ReduceOp::Sum)
            .unwrap();
        group.bytes_sent()
    });
    assert_eq!(sent, [2 * 3 * (1 << 20) / 4; 4]);
}

#[test]
fn subgroups_run_independently_of_their_parent() {
    each(groups(4, |config| config), |group| {
        let rank = group.rank();
        let odd = group.subgroup(&[3, 1]).unwrap();
        assert_eq!(
            odd.as_ref().map(Group::rank),
            [None, Some(1), None, Some(0)][rank]
        );
        // Rank 1 calls its groups in one order, and rank 3 in the other.
        let early = (rank == 1).then(|| group.start_all_gather(vec![rank as u8]));
        if let Some(odd) = &odd {
            assert_eq!(odd.all_gather(&[rank as u8]).unwrap(), [3, 1]);
        }
        let work = early.unwrap_or_else(|| group.start_all_gather(vec![rank as u8]));
        assert_eq!(work.wait().unwrap(), [0, 1, 2, 3]);
    });
}

#[test]
fn a_job_runs_its_calls_at_once_and_dropping_the_group_waits_for_it() {
    let results = each(groups(2, |config| config), |group| {
        let (sender, receiver) = mpsc::channel();
        drop(group.submit(move |inner| {
            let first = inner.all_gather(&[inner.rank() as u8])?;
            let second = inner.start_all_gather(first).wait()?;
            sender.send(second).unwrap();
            Ok(())
        }));
        drop(group);
        receiver.try_recv()
    });
    assert_eq!(results, [Ok(vec![0, 1, 0, 1]), Ok(vec![0, 1, 0, 1])]);
}

#[test]
fn wrong_arguments_are_errors_that_leave_the_group_usable() {
    each(groups(2, |config| config), |group| {
        let errors = [
            group.broadcast(&mut [0u8], 2).unwrap_err(),
            group.reduce_scatter(&[0u8; 3], ReduceOp::Sum).unwrap_err(),
            group.send(&[0u8], group.rank()).unwrap_err(),
            group.receive(&mut [0u8], usize::MAX).unwrap_err(),
            group.subgroup(&[0, 0]).unwrap_err(),
            group.subgroup(&[2]).unwrap_err(),
        ];
        assert!(
            errors
                .iter()
                .all(|e| matches!(e, Error::InvalidArgument(_)))
        );
        assert_mentions(&errors[1], &["3 elements", "2 ranks"]);
        group.barrier().unwrap();
    });
}

#[test]
fn a_group_of_one_needs_no_network() {
    let config = GroupConfig::single().with_collective_timeout(DEADLINE);
    let group = config.connect().unwrap();
    let work = group.start_all_reduce(vec![3.5f64], ReduceOp::Mean);
    assert_eq!((work.wait().unwrap(), group.bytes_sent()), (vec![3.5], 0));
    group.abort("testing");
    group.regroup().unwrap();
    assert_eq!((group.generation(), group.check()), (1, Ok(())));
}
