//! Seeded schedules of collectives, on any layout of hosts, with links cut at any byte.

mod replay;

use bytemuck::cast_slice_mut;
use fastrand::Rng;
use half::f16;

use super::{Executor, Stop, Topology, Tuning, Wire};
use crate::{
    ReduceOp::{Mean, Sum},
    element::DataType,
    seeds::for_each_seed,
};
use replay::Network;

/// Small enough for short buffers to take every path.
const TUNING: Tuning = Tuning {
    small_all_reduce: 64,
    small_other: 32,
    segment: 16,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Op {
    Barrier,
    Sum,
    /// Weighs each partial result by the ranks that it covers.
    HalfMean,
    /// Travels as 128 bits.
    IntegerMean,
    Broadcast(usize),
    AllGather,
    ReduceScatter,
    /// The mean of halves, on this rank.
    Reduce(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Call {
    op: Op,
    length: usize,
}

fn value(rank: usize, index: usize) -> i32 {
    ((index * 31 + rank * rank * 17) % 101) as i32
}

impl Call {
    fn random(size: usize, rng: &mut Rng) -> Self {
        let ops = [
            Op::Barrier,
            Op::Sum,
            Op::HalfMean,
            Op::IntegerMean,
            Op::Broadcast(rng.usize(..size)),
            Op::AllGather,
            Op::ReduceScatter,
            Op::Reduce(rng.usize(..size)),
        ];
        let (op, longest) = (ops[rng.usize(..ops.len())], 1 << rng.u32(..8));
        let length = match op {
            Op::Barrier => 0,
            Op::AllGather | Op::ReduceScatter => rng.usize(..longest) / size * size,
            Op::IntegerMean => rng.usize(..longest) / 4,
            _ => rng.usize(..longest),
        };
        Self { op, length }
    }

    fn make(self, mut collective: Executor) -> Result<Vec<f32>, Stop> {
        let Topology { rank, size, .. } = *collective.topology;
        let mut data: Vec<i32> = (0..self.length).map(|i| value(rank, i)).collect();
        let own = rank * self.length / size..(rank + 1) * self.length / size;
        let bytes = cast_slice_mut(&mut data);
        match self.op {
            Op::Barrier => collective.barrier()?,
            Op::Sum => collective.all_reduce(bytes, DataType::I32, Sum)?,
            Op::IntegerMean => collective.all_reduce(bytes, DataType::I32, Mean)?,
            Op::Broadcast(root) => collective.broadcast(bytes, root)?,
            Op::HalfMean => {
                let mut halves: Vec<_> = data.iter().map(|&x| f16::from(x as u8)).collect();
                collective.all_reduce(cast_slice_mut(&mut halves), DataType::F16, Mean)?;
                return Ok(halves.into_iter().map(f32::from).collect());
            }
            Op::Reduce(root) => {
                let mut halves: Vec<_> = data.iter().map(|&x| f16::from(x as u8)).collect();
                collective.reduce(cast_slice_mut(&mut halves), DataType::F16, (Mean, root))?;
                halves.retain(|_| rank == root);
                return Ok(halves.into_iter().map(f32::from).collect());
            }
            Op::AllGather => {
                bytes[..4 * own.start].fill(0);
                bytes[4 * own.end..].fill(0);
                collective.all_gather(bytes)?;
            }
            Op::ReduceScatter => {
                collective.reduce_scatter(bytes, DataType::I32, Sum)?;
                data = data[own].to_vec();
            }
        }
        Ok(data.into_iter().map(|x| x as f32).collect())
    }

    fn check(self, rank: usize, size: usize, result: &[f32]) {
        let share = self.length / size;
        let sum = |index| (0..size).map(|rank| value(rank, index)).sum::<i32>();
        let length = match self.op {
            Op::ReduceScatter => share,
            Op::Reduce(root) if root != rank => 0,
            _ => self.length,
        };
        assert_eq!(result.len(), length);
        for (index, &found) in result.iter().enumerate() {
            let expected = match self.op {
                Op::Barrier | Op::Sum => sum(index) as f32,
                Op::HalfMean | Op::Reduce(_) => sum(index) as f32 / size as f32,
                Op::IntegerMean => (sum(index) / size as i32) as f32,
                Op::Broadcast(root) => value(root, index) as f32,
                Op::AllGather => value(index / share, index) as f32,
                Op::ReduceScatter => sum(rank * share + index) as f32,
            };
            assert!((found - expected).abs() < 0.2, "{self:?} on rank {rank}");
        }
    }
}

/// The results of the calls that a rank finished, and how it ended.
type Ending = (Vec<Vec<f32>>, Result<(), Stop>);

/// Also checks every call that finished.
fn run(network: &mut Network, calls: impl Fn(usize) -> Vec<Call>) -> Vec<Ending> {
    let mut results = std::collections::BTreeMap::new();
    let outcomes = network.run(|topology, links, wait| {
        let finished: &mut Vec<_> = results.entry(topology.rank).or_default();
        for (index, call) in calls(topology.rank).into_iter().enumerate() {
            let wire = Wire {
                links,
                wait,
                header: blake3::hash(format!("{index} {call:?}").as_bytes()).into(),
                sent: 0,
            };
            let tuning = TUNING;
            let result = call.make(Executor {
                wire,
                topology,
                tuning,
            })?;
            if finished.len() == index {
                call.check(topology.rank, topology.size, &result);
                finished.push(result);
            }
        }
        Ok(())
    });
    results.into_values().zip(outcomes).collect()
}

fn random_hosts(rng: &mut Rng) -> Vec<u64> {
    let (size, hosts) = (rng.usize(2..=9), rng.u64(1..=5));
    (0..size).map(|_| rng.u64(..hosts)).collect()
}

#[test]
fn a_call_cut_at_any_byte_ends_on_every_rank_and_never_with_wrong_data() {
    let mut finished_on_some = 0;
    for_each_seed(2000, |rng| {
        let hosts = random_hosts(rng);
        let calls: Vec<_> = (0..2).map(|_| Call::random(hosts.len(), rng)).collect();
        let mut whole = Network::new(&hosts, rng.fork());
        let undisturbed = run(&mut whole, |_| calls.clone());
        for (results, outcome) in &undisturbed {
            assert!(outcome.is_ok(), "{outcome:?}");
            for (index, call) in calls.iter().enumerate() {
                let differs = matches!(call.op, Op::ReduceScatter | Op::Reduce(_));
                assert!(differs || results[index] == undisturbed[0].0[index]);
            }
        }

        let mut used = whole.traffic();
        used.retain(|&(_, bytes)| bytes > 0);
        let (ends, bytes) = used[rng.usize(..used.len())];
        let mut broken = Network::new(&hosts, rng.fork());
        broken.cut(ends, rng.usize(..bytes));
        let ranks = run(&mut broken, |_| calls.clone());
        assert!(matches!(ranks[ends.1].1, Err(Stop::Broken(_))));
        let counts = || ranks.iter().map(|(results, _)| results.len());
        let lead = counts().max().unwrap() - counts().min().unwrap();
        assert!(lead <= 1, "a rank is {lead} calls ahead");
        finished_on_some += lead;
        for ((results, _), (expected, _)) in ranks.iter().zip(&undisturbed) {
            assert!(expected.starts_with(results));
        }
    });
    assert!(finished_on_some > 100);
}

#[test]
fn no_rank_finishes_a_call_that_one_makes_differently() {
    for_each_seed(1000, |rng| {
        let hosts = random_hosts(rng);
        let [usual, odd] = [(); 2].map(|()| Call::random(hosts.len(), rng));
        let odd_rank = rng.usize(..hosts.len());
        if usual != odd {
            let calls = |rank| vec![if rank == odd_rank { odd } else { usual }];
            let ranks = run(&mut Network::new(&hosts, rng.fork()), calls);
            assert!(ranks.iter().all(|(results, _)| results.is_empty()));
            let mut outcomes = ranks.iter().map(|(_, outcome)| outcome);
            assert!(outcomes.any(|outcome| matches!(outcome, Err(Stop::Mismatch(..)))));
        }
    });
}

#[test]
fn bytes_cross_the_network_once_per_host() {
    const LENGTH: usize = 720;
    const HEADERS: usize = 200;
    let layouts: [&[u64]; 4] = [
        &[0, 0, 0, 1, 1, 1],
        &[0, 1, 0, 1, 0, 1, 0, 1],
        &[0, 1, 1, 1, 2, 2],
        &[0, 0, 1, 1, 2, 2, 3, 3],
    ];
    for hosts in layouts {
        let (count, bytes) = (hosts[hosts.len() - 1] as usize + 1, 4 * LENGTH);
        let budgets = [
            (Op::Sum, 2 * bytes * (count - 1) / count),
            (Op::Broadcast(2), bytes),
            (Op::AllGather, bytes),
            (Op::ReduceScatter, bytes),
            (Op::Reduce(2), bytes),
        ];
        for (op, budget) in budgets {
            let mut network = Network::new(hosts, Rng::with_seed(0));
            let ranks = run(&mut network, |_| vec![Call { op, length: LENGTH }]);
            assert!(ranks.iter().all(|(_, outcome)| outcome.is_ok()));
            let mut received = vec![0; count];
            for ((from, to), bytes) in network.traffic() {
                received[hosts[to] as usize] += bytes * usize::from(hosts[from] != hosts[to]);
            }
            let most = received.into_iter().max().unwrap();
            assert!(most <= budget + HEADERS, "{op:?} on {hosts:?}: {most}");
        }
    }
}

#[test]
fn links_per_rank_grow_as_the_logarithm_of_the_group() {
    for (size, per_host) in [(64, 64), (100, 1), (256, 8), (250, 7)] {
        let hosts: Vec<u64> = (0..size).map(|rank| rank / per_host).collect();
        let peers = |rank| Topology::new(rank, &hosts).peers().len();
        let most = (0..hosts.len()).map(peers).max().unwrap();
        assert!(most <= size.ilog2() as usize + 5, "{most} of {size}");
    }
}
