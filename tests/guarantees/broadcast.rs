//! Guarantee: a broadcast keeps the device, the element type, and trainable or frozen state.

use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{ProcessGroup, digest};

use crate::common::{gradients, numbers, on_threads};
use crate::layers::buffer;

const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];

/// Runs `check` with every root, at world sizes from 1.
fn from_every_root(check: fn(&ProcessGroup, usize)) {
    for ranks in 1..=3 {
        on_threads(ranks, move |group| {
            (0..ranks).for_each(|root| check(&group, root));
        });
    }
}

/// Values of `rank`'s own, which are not contiguous.
fn floats(rank: usize, dtype: DType, device: &Device) -> Tensor<2> {
    let values = Tensor::<2>::from_data([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], (device, dtype));
    (values + rank as f64).transpose()
}

#[test]
fn a_float_tensor_keeps_all_but_its_values() {
    from_every_root(|group, root| {
        let plain = group.device();
        let checkpointing = plain.clone().autodiff().gradient_checkpointing();
        for device in [plain.clone(), plain.autodiff(), checkpointing] {
            for dtype in FLOATS {
                let result = group.broadcast(floats(group.rank(), dtype, &device), root);
                let (result, expected) = (result.unwrap(), floats(root, dtype, &device));
                assert_eq!((result.device(), result.dtype()), (device.clone(), dtype));
                assert_eq!(
                    result.gradient_checkpointing_strategy(),
                    device.gradient_checkpointing_strategy()
                );
                assert!(!result.is_require_grad());
                assert_eq!(result.into_data(), expected.into_data());
            }
        }
    });
}

#[test]
fn a_trainable_leaf_is_still_one() {
    from_every_root(|group, root| {
        let device = group.device().autodiff();
        for dtype in FLOATS {
            let leaf = floats(group.rank(), dtype, &device).require_grad();
            let leaf = group.broadcast(leaf, root).unwrap();
            assert!(leaf.is_require_grad());
            assert_eq!(leaf.dtype(), dtype);
            let gradient = leaf.grad(&leaf.clone().square().sum().backward());
            let expected = floats(root, dtype, &device) * 2;
            assert_eq!(numbers(gradient.unwrap()), numbers(expected));
        }
    });
}

#[test]
fn int_and_bool_tensors_keep_their_element_type() {
    from_every_root(|group, root| {
        let device = group.device().autodiff();
        for dtype in [DType::I64, DType::I32, DType::I16, DType::U8] {
            let ints =
                |rank: usize| Tensor::<1, Int>::from_data([rank as i64, 9], (&device, dtype));
            let result = group.broadcast(ints(group.rank()), root).unwrap();
            assert!(result.device().is_autodiff());
            assert_eq!(result.into_data(), ints(root).into_data());
        }
        let bools = |rank: usize| Tensor::<1, Bool>::from_data([rank == 1, rank != 2], &device);
        let result = group.broadcast(bools(group.rank()), root).unwrap();
        assert_eq!(result.into_data(), bools(root).into_data());
    });
}

#[test]
fn a_parameter_keeps_its_id_and_its_state() {
    from_every_root(|group, root| {
        let device = group.device().autodiff();
        for trainable in [true, false] {
            let param = Param::from_tensor(floats(group.rank(), DType::F16, &device));
            let (id, param) = (param.id, param.set_require_grad(trainable));
            let param = group.broadcast_module(param, root).unwrap();
            assert_eq!((param.id, param.is_require_grad()), (id, trainable));
            let expected = floats(root, DType::F16, &device);
            assert_eq!(param.val().into_data(), expected.into_data());
        }
    });
}

#[derive(Module, Debug)]
struct Mixed {
    trainable: Vec<Param<Tensor<2>>>,
    frozen: Param<Tensor<2>>,
    empty: Param<Tensor<2>>,
    int: Param<Tensor<1, Int>>,
    bool: Param<Tensor<1, Bool>>,
    norm: BatchNorm,
}

impl Mixed {
    fn new(rank: usize, device: &Device) -> Self {
        let param = |dtype| Param::from_tensor(floats(rank, dtype, device));
        let norm = BatchNormConfig::new(2).init(device);
        // This leaves an update of the statistics pending.
        norm.forward(floats(rank, DType::F32, device));
        Self {
            trainable: FLOATS.map(param).into(),
            frozen: param(DType::F32).set_require_grad(false),
            empty: Param::from_tensor(Tensor::zeros([0, 3], device)),
            int: buffer(Tensor::from_data([rank as i64], (device, DType::I16))),
            bool: buffer(Tensor::from_data([rank == 1], device)),
            norm,
        }
    }

    fn assert_trains(&self) {
        let total = |param: &Param<Tensor<2>>| param.val().cast(DType::F32).sum();
        let sums = self.trainable.iter().chain([&self.frozen]).map(total);
        let loss = Tensor::cat(sums.collect(), 0).sum();
        let grads = gradients(self, &GradientsParams::from_grads(loss.backward(), self));
        let expected = [0, 1, 2, 3].map(|index| format!("trainable.{index}"));
        assert_eq!(Vec::from_iter(grads.into_keys()), expected);
    }
}

#[test]
fn a_module_gets_the_roots_parameters_and_buffers() {
    from_every_root(|group, root| {
        let device = group.device().autodiff();
        let own = Mixed::new(group.rank(), &device);
        let model = group.broadcast_module(own, root).unwrap();
        let expected = Mixed::new(root, &device);
        assert_eq!(digest(&model).unwrap(), digest(&expected).unwrap());
        let dtypes = Vec::from_iter(model.trainable.iter().map(|param| param.dtype()));
        assert_eq!((dtypes, model.int.dtype()), (FLOATS.into(), DType::I16));
        assert!(model.frozen.is_autodiff());
        assert_eq!(model.devices(), [device]);
        model.assert_trains();
    });
}

#[test]
fn a_module_in_evaluation_mode_can_go_back_to_training() {
    from_every_root(|group, root| {
        let own = Mixed::new(group.rank(), &group.device().autodiff()).valid();
        let model = group.broadcast_module(own, root).unwrap();
        assert!(!model.trainable[0].is_autodiff());
        model.train().assert_trains();
    });
}

#[test]
fn a_root_outside_the_group_is_an_error() {
    crate::at_each_size(|group| {
        let tensor = floats(0, DType::F32, &group.device());
        let text = group.broadcast(tensor, 3).unwrap_err().to_string();
        assert!(text.contains("cannot broadcast from rank 3"), "{text}");
    });
}
