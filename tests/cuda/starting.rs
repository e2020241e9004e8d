//! Which GPU a rank uses, and what it says when it has none.

use burn::module::Param;
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{Ddp, DdpConfig, Placement, ProcessGroup, ReduceOp, TrainingState, TransportChoice};
use nccl_double::report;

use crate::adder::Adder;
use crate::common::{numbers, unanimous};
use crate::job;

#[test]
fn falling_back_to_the_cpu_is_said() {
    let job = job()
        .with_env("NCCL_DOUBLE_GPUS", "0")
        .with_env("BURN_DDP_DEVICE", "auto")
        .with_env("BURN_DDP_TRANSPORT", "auto");
    let ending = job
        .try_run(1, |group| group.device() == Device::flex())
        .remove(0);
    assert_eq!(ending.result, Some(true), "{}", ending.output);
    let warning = "rank 0 trains on the CPU, because it finds no GPU for cuda";
    assert!(ending.output.contains(warning), "{}", ending.output);
}

#[test]
fn a_model_that_is_not_on_its_ranks_gpu_is_said() {
    let endings = job().try_run(2, |group| {
        let model = Adder::new(&Device::cuda(0).autodiff());
        Ddp::new(&group, model, DdpConfig::new()).is_ok()
    });
    for (rank, ending) in endings.into_iter().enumerate() {
        assert_eq!(ending.result, Some(true), "{}", ending.output);
        let warns = ending.output.contains("make it on `group.device()`");
        assert_eq!(warns, rank == 1, "{}", ending.output);
    }
}

#[test]
fn ranks_share_a_gpu_through_nccl_only_under_different_host_ids() {
    let job = job().with_env("NCCL_DOUBLE_GPUS", "1");
    let job = job.with_env("BURN_DDP_TRANSPORT", "host");
    let results = job.run(2, |group| {
        let placement = Placement::from_env()
            .unwrap()
            .with_transport(TransportChoice::Nccl);
        let through_nccl = || ProcessGroup::new(group.host().clone(), placement);
        let refusal = through_nccl().unwrap_err().to_string();
        // SAFETY: the other threads of this process wait, and none of them is C code.
        unsafe { std::env::set_var("NCCL_HOSTID", group.rank().to_string()) };
        let one = Tensor::<1>::from_floats([1.0], &group.device());
        let sum = numbers(
            through_nccl()
                .unwrap()
                .all_reduce(one, ReduceOp::Sum)
                .unwrap(),
        );
        (refusal.contains("ranks 0 and 1 both use GPU 0"), sum)
    });
    assert_eq!(unanimous(results), (true, vec![2.0]));
}

#[test]
fn a_loaded_optimizer_stays_off_gpu_0_and_is_never_converted() {
    job()
        .with_env("BURN_DDP_TRANSPORT", "host")
        .run(2, |group| {
            if group.rank() == 0 {
                return;
            }
            let device = group.device().autodiff();
            let start =
                |dtype| Param::from_tensor(Tensor::<1>::from_data([1.0, 2.0], (&device, dtype)));
            let step = |optim: &mut burn::optim::ModuleOptimizer, weight: Param<Tensor<1>>| {
                let grads = weight.val().square().sum().backward();
                let grads = GradientsParams::from_grads(grads, &weight);
                optim.step(0.1, weight, grads)
            };
            let (mut unbroken, mut resumed) = (AdamConfig::new().init(), AdamConfig::new().init());
            let weight = step(&mut unbroken, start(DType::F32));
            TrainingState::load(&mut resumed, TrainingState::save(&unbroken).unwrap()).unwrap();
            let [expected, found] =
                [&mut unbroken, &mut resumed].map(|it| step(it, weight.clone()));
            assert_eq!(numbers(found.val()), numbers(expected.val()));
            assert_eq!((report(0).handles, report(0).allocations), (0, 0));
            assert_eq!(Device::default(), Device::cuda(0));

            let mut narrow = AdamConfig::new().init();
            let on_cpu = Device::flex().autodiff();
            let weight = Tensor::<1>::from_data([1.0, 2.0], (&on_cpu, DType::BF16));
            step(&mut narrow, Param::from_tensor(weight));
            let error = TrainingState::load(&mut resumed, TrainingState::save(&narrow).unwrap());
            let error = error.unwrap_err().to_string();
            assert!(
                error.contains("BF16") && error.contains("configure"),
                "{error}"
            );
        });
}
