//! What every rank must see from any [`Transport`], judged by plain arithmetic.
//!
//! It runs on the host transport, on NCCL's test double, and in the `transport` benchmark on
//! whatever a machine has.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{Pending, ProcessGroup, ReduceOp, Transport};

const PATIENCE: Duration = Duration::from_secs(120);

const OPS: [ReduceOp; 5] = [
    ReduceOp::Sum,
    ReduceOp::Mean,
    ReduceOp::Min,
    ReduceOp::Max,
    ReduceOp::Product,
];

/// Runs every check on the group's transport and device, and panics at the first that fails.
pub fn run(group: &ProcessGroup) {
    let suite = Suite::new(group);
    let name = suite.transport.name().to_owned();
    for (dtype, epsilon) in [
        (DType::F32, f32::EPSILON.into()),
        (DType::F64, f64::EPSILON),
        (DType::F16, 1.0 / 1024.0),
        (DType::BF16, 1.0 / 128.0),
    ] {
        let mut everywhere = [u8::from(suite.device.supports_dtype(dtype))];
        let host = group.host();
        host.all_reduce(&mut everywhere, ReduceOp::Min).unwrap();
        if dtype == DType::F32 || everywhere == [1] {
            for share in [0, 1, 259] {
                suite.collectives(dtype, epsilon, share);
            }
            suite.a_nan_on_any_rank_survives(dtype);
        }
    }
    suite.all_ranks_get_the_same_bits();
    suite.inputs_are_computed_first_and_left_alone();
    suite.calls_return_at_once_and_finish_unwatched();
    suite.queued_calls_keep_their_payloads();
    suite.bad_arguments_leave_it_usable();
    suite.a_subgroup_numbers_ranks_its_own_way();
    if suite.ranks > 1 {
        suite.different_calls_fail_everywhere();
    }
    suite.it_regroups_after_an_abort();
    assert_eq!(suite.transport.name(), name, "after regrouping");
    // CubeCL's threads outlive `main`, and must have no work left when the process exits.
    suite.device.sync().unwrap();
    group.barrier().unwrap();
}

/// Small powers of two, whose sums and products are exact in every type.
fn value(rank: usize, at: usize) -> f64 {
    [1.0, -2.0, 0.5, -1.0, 2.0, 1.0, -0.5][(3 * rank + at + at / 7) % 7]
}

fn numbers(tensor: Tensor<1>) -> Vec<f64> {
    match tensor.dims() {
        [0] => Vec::new(),
        _ => tensor.into_data().iter::<f64>().collect(),
    }
}

fn result(pending: Box<dyn Pending>) -> Vec<f64> {
    numbers(pending.wait().unwrap())
}

struct Suite<'a> {
    group: &'a ProcessGroup,
    transport: &'a dyn Transport,
    device: Device,
    rank: usize,
    ranks: usize,
}

impl<'a> Suite<'a> {
    fn new(group: &'a ProcessGroup) -> Self {
        Self {
            group,
            transport: &**group.transport(),
            device: group.device(),
            rank: group.rank(),
            ranks: group.world_size(),
        }
    }

    fn tensor(&self, dtype: DType, len: usize, value: impl Fn(usize) -> f64) -> Tensor<1> {
        let data = TensorData::new((0..len).map(value).collect(), [len]);
        Tensor::from_data(data, (&self.device, dtype))
    }

    fn sum_of_ones(&self, label: &str, dtype: DType, len: usize) -> Box<dyn Pending> {
        let ones = self.tensor(dtype, len, |_| 1.0);
        self.transport.all_reduce(label, ones, ReduceOp::Sum)
    }

    #[track_caller]
    fn assert_usable(&self) {
        let sum = self.sum_of_ones("usable", DType::F32, 1);
        assert_eq!(result(sum), [self.ranks as f64]);
    }

    fn reduced(&self, op: ReduceOp, at: usize) -> f64 {
        let values = (0..self.ranks).map(|rank| value(rank, at));
        match op {
            ReduceOp::Sum => values.sum(),
            ReduceOp::Mean => values.sum::<f64>() / self.ranks as f64,
            ReduceOp::Min => values.fold(f64::INFINITY, f64::min),
            ReduceOp::Max => values.fold(f64::NEG_INFINITY, f64::max),
            _ => values.product(),
        }
    }

    fn collectives(&self, dtype: DType, epsilon: f64, share: usize) {
        let (transport, rank, len) = (self.transport, self.rank, share * self.ranks);
        let input = |len| self.tensor(dtype, len, |at| value(rank, at));
        let expect = |what: String, pending: Box<dyn Pending>, right: Vec<f64>, slack: f64| {
            let what = format!("{what} of {share} {dtype:?} for each rank, on rank {rank}");
            let tensor = pending.wait().expect(&what);
            assert_eq!(tensor.device(), self.device, "{what}");
            assert_eq!(tensor.dtype(), dtype, "{what}");
            let found = numbers(tensor);
            assert_eq!(found.len(), right.len(), "{what}");
            for (at, (found, right)) in found.into_iter().zip(right).enumerate() {
                let is_close = (found - right).abs() <= slack;
                assert!(is_close, "{what}: element {at} is {found}, not {right}");
            }
        };
        for op in OPS {
            let rounds = f64::from(op == ReduceOp::Mean);
            let slack = rounds * epsilon * self.ranks as f64;
            let right: Vec<f64> = (0..len).map(|at| self.reduced(op, at)).collect();
            let own = right[rank * share..][..share].to_vec();
            let pending = transport.all_reduce("conformance", input(len), op);
            expect(format!("all_reduce({op:?})"), pending, right, slack);
            let pending = transport.reduce_scatter("conformance", input(len), op);
            expect(format!("reduce_scatter({op:?})"), pending, own, slack);
        }
        for root in 0..self.ranks {
            let pending = transport.broadcast("conformance", input(share), root);
            let right = (0..share).map(|at| value(root, at)).collect();
            expect(format!("broadcast({root})"), pending, right, 0.0);

            let op = ReduceOp::Sum;
            let call = burn_ddp::Collective::Reduce { op, root };
            let pending = transport.start("conformance", input(share), call);
            let right = (0..share).map(|at| self.reduced(op, at)).collect();
            match rank == root {
                true => expect(call.to_string(), pending, right, 0.0),
                false => assert_eq!(pending.wait().unwrap().dims(), [share]),
            }
        }
        let pending = transport.all_gather("conformance", input(share));
        let right = (0..len).map(|at| value(at / share, at % share)).collect();
        expect("all_gather".into(), pending, right, 0.0);
    }

    fn a_nan_on_any_rank_survives(&self, dtype: DType) {
        // Each share has a place for each rank's NaN, and a last one for none.
        let share = self.ranks + 1;
        let input = self.tensor(dtype, share * self.ranks, |at| {
            match at % share == self.rank {
                true => f64::NAN,
                false => 1.0,
            }
        });
        let right = Vec::from_iter((0..share).map(|at| at < self.ranks));
        let nans = |pending| Vec::from_iter(result(pending).into_iter().map(f64::is_nan));
        for op in OPS {
            let all = nans(self.transport.all_reduce("NaN", input.clone(), op));
            assert_eq!(all, right.repeat(self.ranks), "{op:?} of {dtype:?}");
            let own = nans(self.transport.reduce_scatter("NaN", input.clone(), op));
            assert_eq!(own, right, "scattered {op:?} of {dtype:?}");
        }
    }

    fn all_ranks_get_the_same_bits(&self) {
        let inexact = self.tensor(DType::F32, 1000, |at| {
            ((at + 1000 * self.rank) as f64).sin()
        });
        let own = result(self.transport.all_reduce("bits", inexact, ReduceOp::Sum));
        let all = self.group.host().all_gather(&own).unwrap();
        assert!(all.chunks(own.len()).all(|other| other == own));
    }

    /// A back end may compute lazily, and share memory between tensors.
    fn inputs_are_computed_first_and_left_alone(&self) {
        let whole = self.tensor(DType::F32, 512, |at| at as f64) * 2.0 + 1.0;
        let (own, ranks) = (|at| 2.0 * at as f64 + 1.0, self.ranks as f64);
        let inputs = [
            (whole.clone(), Vec::from_iter(0..512)),
            (whole.clone().narrow(0, 256, 64), Vec::from_iter(256..320)),
            (whole.clone().narrow(0, 3, 1).expand([5]), vec![3; 5]),
        ];
        for (input, places) in inputs {
            let sum = self.transport.all_reduce("shared", input, ReduceOp::Sum);
            // The result is computed with, on this thread.
            let found = numbers(sum.wait().unwrap() + 1.0);
            let right = places.into_iter().map(|at| ranks * own(at) + 1.0);
            assert_eq!(found, Vec::from_iter(right));
        }
        assert_eq!(numbers(whole), Vec::from_iter((0..512).map(own)));
    }

    fn calls_return_at_once_and_finish_unwatched(&self) {
        let (release, released) = mpsc::channel();
        let host = self.group.host();
        let hold = host.submit(move |_| Ok(released.recv_timeout(PATIENCE)));
        let pending = self.sum_of_ones("held", DType::F32, 3);
        assert!(!pending.is_done(), "a call overtook an earlier one");
        release.send(()).expect("a call does not block");
        hold.wait().unwrap().unwrap();

        let started = Instant::now();
        while !pending.is_done() {
            assert!(started.elapsed() < PATIENCE, "no progress without `wait`");
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(result(pending), [self.ranks as f64; 3]);
    }

    fn queued_calls_keep_their_payloads(&self) {
        let len = |call: usize| 4 * (1 + call * call % 97);
        let start = |call: usize| {
            let input = self.tensor(DType::F32, len(call), |_| call as f64) * 2.0 + 1.0;
            (
                call,
                self.transport.all_reduce("queued", input, ReduceOp::Sum),
            )
        };
        let mut queued: Vec<_> = (0..24).map(start).collect();
        // A dropped call still runs. Ranks drop different ones.
        queued.remove(self.rank % queued.len());
        for (call, pending) in queued.into_iter().rev() {
            let right = vec![((2 * call + 1) * self.ranks) as f64; len(call)];
            assert_eq!(result(pending), right, "call {call}");
        }
    }

    fn bad_arguments_leave_it_usable(&self) {
        let input = || self.tensor(DType::F32, self.ranks + 1, |_| 1.0);
        let from_nobody = self.transport.broadcast("bad", input(), self.ranks);
        assert!(from_nobody.wait().is_err());
        if self.ranks > 1 {
            let uneven = self.transport.reduce_scatter("bad", input(), ReduceOp::Sum);
            assert!(uneven.wait().is_err());
        }
        self.assert_usable();
    }

    fn a_subgroup_numbers_ranks_its_own_way(&self) {
        let members: Vec<usize> = (0..self.ranks).rev().take(2).collect();
        if let Some(subgroup) = self.group.subgroup(&members).unwrap() {
            assert_eq!(subgroup.transport().name(), self.transport.name());
            let own = self.tensor(DType::F32, 1, |_| self.rank as f64);
            let all = result(subgroup.transport().all_gather("members", own));
            assert_eq!(all, Vec::from_iter(members.iter().map(|&it| it as f64)));
        }
        self.finish_usable();
    }

    fn different_calls_fail_everywhere(&self) {
        let usual = ("same", DType::F32, 4, ReduceOp::Sum);
        for odd in [
            ("other", DType::F32, 4, ReduceOp::Sum),
            ("same", DType::F32, 8, ReduceOp::Sum),
            ("same", DType::F32, 0, ReduceOp::Sum),
            ("same", DType::F16, 4, ReduceOp::Sum),
            ("same", DType::F32, 4, ReduceOp::Mean),
        ] {
            let (label, dtype, len, op) = if self.rank == 1 { odd } else { usual };
            let ones = self.tensor(dtype, len, |_| 1.0);
            let error = self
                .transport
                .all_reduce(label, ones, op)
                .wait()
                .unwrap_err();
            assert!(error.to_string().contains("different calls"), "{error}");
            self.transport.regroup().unwrap();
            self.finish_usable();
        }
    }

    fn it_regroups_after_an_abort(&self) {
        let sent = self.group.bytes_sent();
        if self.rank == 0 {
            self.group.host().abort("a drill");
        }
        let error = self.sum_of_ones("cut", DType::F32, 1).wait().unwrap_err();
        assert!(error.to_string().contains("a drill"), "{error}");
        self.transport.regroup().unwrap();
        self.assert_usable();
        assert!(self.ranks == 1 || self.group.bytes_sent() > sent);
    }

    /// Like `assert_usable`, before a failure that must not cut that call short on a slower rank.
    fn finish_usable(&self) {
        self.assert_usable();
        // A faster rank may already end the generation during this one.
        let _ = self.group.barrier();
    }
}
