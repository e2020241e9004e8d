//! A broadcast changes values, and nothing else.

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::DType;

use crate::common::{numbers, on_threads};

const ROOT: usize = 1;

#[derive(Module, Debug)]
struct Assorted {
    trainable: Param<Tensor<2>>,
    half: Param<Tensor<1>>,
    frozen: Param<Tensor<1>>,
    counts: Param<Tensor<1, Int>>,
    mask: Param<Tensor<1, Bool>>,
}

fn assorted(rank: usize, device: &Device) -> Assorted {
    let own = rank as f32;
    let counts = Tensor::from_data([rank as i32, -7], (device, DType::I32));
    let mask = Tensor::from_data([rank == ROOT, rank != ROOT], device);
    Assorted {
        trainable: Param::from_tensor(Tensor::from_data([[own, 2.0], [3.0, 4.0]], device)),
        half: Param::from_tensor(Tensor::from_data([own, 0.5], (device, DType::F16))),
        frozen: Param::from_tensor(Tensor::from_data([own, 5.0], device)).set_require_grad(false),
        counts: Param::initialized(Default::default(), counts),
        mask: Param::initialized(Default::default(), mask),
    }
}

#[test]
fn a_module_keeps_its_device_types_ids_and_trainable_state() {
    on_threads(2, |group| {
        let device = group.device().autodiff();
        let before = assorted(group.rank(), &device);
        let after = group.broadcast_module(before.clone(), ROOT).unwrap();

        let (trainable, half, frozen) =
            (after.trainable.val(), after.half.val(), after.frozen.val());
        let (counts, mask) = (after.counts.val(), after.mask.val());
        assert_eq!(numbers(trainable.clone()), [1.0, 2.0, 3.0, 4.0]);
        assert_eq!(numbers(half.clone()), [1.0, 0.5]);
        assert_eq!(numbers(frozen.clone()), [1.0, 5.0]);
        assert_eq!(Vec::from_iter(counts.to_data().iter::<i32>()), [1, -7]);
        assert_eq!(Vec::from_iter(mask.to_data().iter::<bool>()), [true, false]);

        for found in [
            trainable.device(),
            half.device(),
            frozen.device(),
            counts.device(),
            mask.device(),
        ] {
            assert_eq!(found, device);
        }
        assert_eq!(
            [
                trainable.dtype(),
                half.dtype(),
                counts.dtype(),
                mask.dtype()
            ],
            [
                DType::F32,
                DType::F16,
                DType::I32,
                before.mask.val().dtype()
            ]
        );
        assert_eq!(after.trainable.id, before.trainable.id);
        assert!(half.is_require_grad() && !frozen.is_require_grad());
        let grads = (trainable.clone() * frozen.clone().unsqueeze())
            .sum()
            .backward();
        assert_eq!(
            numbers(trainable.grad(&grads).unwrap()),
            [1.0, 5.0, 1.0, 5.0]
        );
    });
}

#[test]
fn a_trainable_tensor_comes_back_as_a_trainable_leaf_even_on_one_rank() {
    for ranks in [1, 2] {
        on_threads(ranks, move |group| {
            let device = group.device().autodiff();
            let own = Tensor::<2>::from_data([[group.rank() as f32, 2.0], [3.0, 4.0]], &device);
            let leaf = group
                .broadcast(own.transpose().require_grad(), ranks - 1)
                .unwrap();
            assert_eq!(leaf.device(), device);
            let grads = leaf.clone().square().sum().backward();
            let first = 2.0 * (ranks - 1) as f64;
            assert_eq!(numbers(leaf.grad(&grads).unwrap()), [first, 6.0, 4.0, 8.0]);
        });
    }
}
