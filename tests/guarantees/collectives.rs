//! Collectives on tensors, against plain arithmetic.

use std::time::Duration;

use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::ReduceOp;

use crate::at_each_size;
use crate::common::numbers;

fn ints(tensor: Tensor<2, Int>) -> Vec<i64> {
    tensor.into_data().iter().collect()
}

#[test]
fn all_reduce_of_floats_and_ints() {
    at_each_size(|group| {
        let (device, two) = (group.device(), group.world_size() == 2);
        let own = [[2.0, 4.0, 6.0][group.rank()], -1.0];
        for (op, of_two, of_three) in [
            (ReduceOp::Sum, [6, -2], [12, -3]),
            (ReduceOp::Min, [2, -1], [2, -1]),
            (ReduceOp::Max, [4, -1], [6, -1]),
            (ReduceOp::Product, [8, 1], [48, -1]),
        ] {
            let expected: [i32; 2] = if two { of_two } else { of_three };
            let floats = Tensor::<2>::from_data([own], &device);
            let result = group.all_reduce(floats.clone(), op).unwrap();
            assert_eq!(result.dims(), [1, 2]);
            assert_eq!(numbers(result), expected.map(f64::from));
            let result = group.all_reduce(floats.clone().int(), op).unwrap();
            assert_eq!(ints(result), expected.map(i64::from));
            assert_eq!(
                numbers(floats),
                own,
                "the input changed under its other holder"
            );
        }
    });
}

#[test]
fn a_half_precision_mean_does_not_overflow() {
    at_each_size(|group| {
        let own = Tensor::<1>::full([3], 40_000.0, (&group.device(), DType::F16));
        let mean = group.all_reduce(own, ReduceOp::Mean).unwrap();
        assert_eq!(numbers(mean), [40_000.0; 3]);
    });
}

#[test]
fn all_gather_takes_any_number_of_rows_from_each_rank() {
    at_each_size(|group| {
        let device = group.device();
        for heights in [[2, 2, 2], [1, 0, 3], [0, 0, 0]] {
            let of = |rank: usize| {
                let values = Vec::from_iter((0..2 * heights[rank]).map(|at| (at + rank) as f32));
                Tensor::<2>::from_data(TensorData::new(values, [2, heights[rank]]), &device)
                    .transpose()
            };
            let own = of(group.rank());
            let floats = group.all_gather(own.clone()).unwrap();
            let integers = group.all_gather(own.clone().int()).unwrap();
            let bools = group.all_gather(own.greater_elem(1.5)).unwrap();
            assert_eq!(floats.len(), group.world_size());
            for rank in 0..group.world_size() {
                let expected = of(rank);
                assert_eq!(floats[rank].to_data(), expected.to_data());
                assert_eq!(integers[rank].to_data(), expected.clone().int().into_data());
                assert_eq!(
                    bools[rank].to_data(),
                    expected.greater_elem(1.5).into_data()
                );
            }
        }
    });
}

#[test]
fn reduce_scatter_gives_each_rank_its_rows() {
    at_each_size(|group| {
        let (rank, ranks) = (group.rank() as i64, group.world_size() as i64);
        let own = Tensor::<1, Int>::arange(0..4 * ranks, &group.device()).reshape([-1, 2]);
        let expected = Vec::from_iter((0..4).map(|at| (4 * rank + at) * ranks));
        let part = group.reduce_scatter(own.clone(), ReduceOp::Sum).unwrap();
        assert_eq!((part.dims(), ints(part)), ([2, 2], expected.clone()));
        let part = group.reduce_scatter(own.float(), ReduceOp::Sum).unwrap();
        assert_eq!(ints(part.int()), expected);
    });
}

#[test]
fn empty_tensors_pass_through() {
    at_each_size(|group| {
        let empty = Tensor::<2>::zeros([0, 3], &group.device());
        let sum = group.all_reduce(empty.clone(), ReduceOp::Sum).unwrap();
        let part = group.reduce_scatter(empty.clone(), ReduceOp::Sum).unwrap();
        let copy = group.broadcast(empty.int(), 1).unwrap();
        assert_eq!([sum.dims(), part.dims(), copy.dims()], [[0, 3]; 3]);
    });
}

#[test]
fn shapes_that_differ_are_an_error_even_at_equal_length() {
    at_each_size(|group| {
        let shape = if group.rank() == 1 { [2, 3] } else { [3, 2] };
        let outcome = group.all_reduce(Tensor::<2>::ones(shape, &group.device()), ReduceOp::Sum);
        let text = outcome.unwrap_err().to_string();
        assert!(text.contains("[2, 3]") && text.contains("[3, 2]"), "{text}");
    });
}

#[test]
fn a_thousand_all_reduces_with_one_slow_rank_never_swap_payloads() {
    at_each_size(|group| {
        let (rank, ranks, device) = (group.rank(), group.world_size(), group.device());
        let len = |call: usize| {
            if call.is_multiple_of(100) {
                70_000
            } else {
                call * 7 % 23
            }
        };
        let start = |call: usize| {
            if rank == 1 && call.is_multiple_of(50) {
                std::thread::sleep(Duration::from_millis(2));
            }
            let own = Tensor::full([len(call)], (call + rank) as f32, &device);
            group.transport().all_reduce("test", own, ReduceOp::Sum)
        };
        for (call, pending) in Vec::from_iter((0..1000).map(start)).into_iter().enumerate() {
            let sum = (call * ranks + ranks * (ranks - 1) / 2) as f64;
            assert_eq!(numbers(pending.wait().unwrap()), vec![sum; len(call)]);
        }
    });
}
