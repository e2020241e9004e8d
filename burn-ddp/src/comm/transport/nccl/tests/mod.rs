//! The transport and its selection, on several ranks, against NCCL's test double. CPU tensors are
//! copied into the double's memory, so everything runs but `cuda.rs`.

#[path = "../../../../../../tests/transport/conformance.rs"]
mod conformance;
#[cfg(all(feature = "cpu", feature = "train"))]
mod cpu;

use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use burn::nn::LinearConfig;
use burn::optim::GradientsParams;
use burn::tensor::{bf16, f16};
use burn_ddp_nccl::Library;
use nccl_double::{Fault, claim_gpus, inject, report};

use super::*;
use crate::comm::transport::built_in::BuiltIn;
use crate::comm::transport::select::{Probe, Selector};
use crate::{
    Ddp, DdpConfig, DeviceChoice, GroupConfig, Placement, ProcessGroup, Transport, TransportChoice,
};

const DEADLINE: Duration = Duration::from_secs(200);

fn lend(gpu: &Gpu, tensor: Tensor<1>, element: ElementType, _: Ordering) -> Result<LentMemory> {
    fn typed<T>(gpu: Gpu, tensor: Tensor<1>) -> Result<LentMemory>
    where
        T: burn_ddp_nccl::Element + burn::tensor::Element,
    {
        let (device, dtype, shape) = (tensor.device(), tensor.dtype(), tensor.shape());
        let values: Vec<T> = tensor.into_data().iter().collect();
        Ok(LentMemory {
            buffer: gpu.upload(&values).map_err(convert)?,
            reclaim: Box::new(move |buffer| {
                let data = TensorData::new(gpu.download::<T>(&buffer).map_err(convert)?, shape);
                Ok(Tensor::from_data(data, (&device, dtype)))
            }),
        })
    }
    match element {
        ElementType::F16 => typed::<f16>(gpu.clone(), tensor),
        ElementType::Bf16 => typed::<bf16>(gpu.clone(), tensor),
        ElementType::F32 => typed::<f32>(gpu.clone(), tensor),
        _ => typed::<f64>(gpu.clone(), tensor),
    }
}

fn on_gpu(index: usize) -> Probe {
    let library = Library::load_from(nccl_double::path()).unwrap();
    Some(Ok(Box::new(Nccl {
        gpu: Gpu::open(&library, index).unwrap(),
        device: Device::flex(),
        lend,
    })))
}

fn select(peers: &HostGroup, choice: TransportChoice, nccl: Probe) -> Result<Arc<dyn Transport>> {
    BuiltIn::select(peers, Selector::new(choice, nccl)?)
}

fn join(peers: &HostGroup, choice: TransportChoice, nccl: Probe) -> Result<ProcessGroup> {
    let placement = Placement::default().with_device(DeviceChoice::Flex);
    let group = ProcessGroup::new(peers.clone(), placement)?;
    Ok(group.with_transport(select(peers, choice, nccl)?))
}

fn elastic(config: GroupConfig) -> GroupConfig {
    config
        .with_min_ranks(1)
        .with_collective_timeout(DEADLINE)
        .with_heartbeat_timeout(DEADLINE)
}

/// Runs `rank` with the index of a GPU of its own, and checks that it broke no rule of NCCL's.
fn on_ranks(ranks: usize, rank: impl Fn(HostGroup, usize) + Sync) {
    let groups = HostGroup::local_with(ranks, elastic);
    let (first, rank) = (claim_gpus(ranks), &rank);
    thread::scope(|scope| {
        for (peers, gpu) in groups.unwrap().into_iter().zip(first..) {
            scope.spawn(move || rank(peers, gpu));
        }
    });
    for report in (first..first + ranks).map(report) {
        assert!(report.violations.is_empty(), "{report:?}");
    }
}

fn count(group: &ProcessGroup) -> Result<f32> {
    let one = Tensor::<1>::ones([1], &group.device());
    Ok(group.all_reduce(one, ReduceOp::Sum)?.into_scalar())
}

#[test]
fn the_conformance_suite_passes_on_1_to_3_ranks() {
    for ranks in 1..=3 {
        on_ranks(ranks, |peers, gpu| {
            let group = join(&peers, TransportChoice::Auto, on_gpu(gpu)).unwrap();
            assert_eq!(group.transport().name(), "nccl");
            conformance::run(&group);
            assert!(report(gpu).launched > 100);
        });
    }
}

#[test]
fn without_nccl_on_one_rank_all_fall_back_or_all_refuse() {
    on_ranks(2, |peers, gpu| {
        let first = gpu - peers.rank();
        let missing = || match peers.rank() {
            0 => on_gpu(gpu),
            _ => Some(Err("no library".into())),
        };
        let cases: [(&dyn Fn() -> Probe, &str); 2] = [
            (&missing, "no library"),
            (&|| on_gpu(first), "ranks 0 and 1 both use GPU"),
        ];
        for (nccl, cause) in cases {
            let error = join(&peers, TransportChoice::Nccl, nccl()).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
            let group = join(&peers, TransportChoice::Auto, nccl()).unwrap();
            assert_eq!(group.transport().name(), "host");
            assert_eq!(count(&group).unwrap(), 2.0);
        }
    });
}

#[test]
fn if_nccl_does_not_start_all_fall_back_or_all_refuse() {
    on_ranks(2, |peers, gpu| {
        if peers.rank() == 1 {
            inject(gpu, Fault::InitFails);
        }
        let error = join(&peers, TransportChoice::Nccl, on_gpu(gpu)).unwrap_err();
        assert!(error.to_string().contains("failed on rank 1"), "{error}");
        let group = join(&peers, TransportChoice::Auto, on_gpu(gpu)).unwrap();
        assert_eq!(group.transport().name(), "host");
        assert_eq!(count(&group).unwrap(), 2.0);
    });
}

#[test]
fn the_choice_is_made_anew_when_a_rank_has_left() {
    on_ranks(3, |peers, gpu| {
        let nccl = on_gpu(gpu).filter(|_| peers.rank() != 1);
        let group = join(&peers, TransportChoice::Auto, nccl).unwrap();
        assert_eq!(group.transport().name(), "host");
        if peers.rank() != 1 {
            count(&group).unwrap_err();
            group.regroup().unwrap();
            assert_eq!(group.transport().name(), "nccl");
            assert_eq!(count(&group).unwrap(), 2.0);
            group.barrier().unwrap();
        }
    });
}

#[test]
fn a_failed_kernel_is_an_error_on_every_rank_until_they_regroup() {
    on_ranks(2, |peers, gpu| {
        let group = join(&peers, TransportChoice::Nccl, on_gpu(gpu)).unwrap();
        group.barrier().unwrap();
        if peers.rank() == 1 {
            inject(gpu, Fault::KernelFails);
        }
        let error = count(&group).unwrap_err().to_string();
        assert!(error.contains("failed on rank 1"), "{error}");
        inject(gpu, Fault::None);
        group.regroup().unwrap();
        assert_eq!(count(&group).unwrap(), 2.0);
        group.barrier().unwrap();
    });
}

#[test]
fn training_goes_on_through_nccl_after_rank_0_has_left() {
    on_ranks(3, |peers, gpu| {
        let group = join(&peers, TransportChoice::Nccl, on_gpu(gpu)).unwrap();
        let (id, device) = (group.rank(), group.device().autodiff());
        let model = LinearConfig::new(1, 1).init(&device);
        let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
        // The weight's gradient is the mean of the ranks' inputs.
        let mut means = Vec::new();
        while ddp.steps() < if id == 0 { 1 } else { 3 } {
            let grads = ddp.step(&mut model, |model| {
                let input = Tensor::<2>::full([1, 1], 6.0 * id as f32, &device);
                GradientsParams::from_grads(model.forward(input).sum().backward(), model)
            });
            match grads.map(|grads| grads.get::<2>(model.weight.id).unwrap()) {
                Ok(gradient) => means.push(gradient.into_scalar::<f32>()),
                Err(error) => ddp.recover(error, &mut model, &mut []).unwrap(),
            }
            if ddp.steps() == 1 && group.world_size() == 3 {
                // So that the first step has ended everywhere before rank 0 goes.
                let _ = group.barrier();
            }
        }
        if id > 0 {
            assert_eq!(means, [6.0, 9.0, 9.0]);
            assert_eq!(group.transport().name(), "nccl");
            group.barrier().unwrap();
        }
    });
}

#[test]
fn a_joiner_gets_nccl_or_moves_the_job_off_it() {
    for (has_nccl, name) in [(true, "nccl"), (false, "host")] {
        let (known, first) = (OnceLock::new(), claim_gpus(2));
        let remember = |config| known.get_or_init(|| elastic(config)).clone();
        let peers = HostGroup::local_with(1, remember).unwrap().remove(0);
        let founder = select(&peers, TransportChoice::Auto, on_gpu(first)).unwrap();
        assert_eq!(founder.name(), "nccl");
        let check = |transport: &dyn Transport, peers: &HostGroup| {
            let sum = transport.all_reduce("", Tensor::ones([1], &Device::flex()), ReduceOp::Sum);
            assert_eq!(sum.wait().unwrap().into_scalar::<f32>(), 2.0);
            assert_eq!(transport.name(), name);
            peers.barrier().unwrap();
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                let peers = known.get().unwrap().clone().connect().unwrap();
                let nccl = on_gpu(first + 1).filter(|_| has_nccl);
                let joiner = select(&peers, TransportChoice::Auto, nccl).unwrap();
                check(&*joiner, &peers);
            });
            let started = Instant::now();
            while !peers.has_waiting_joiners() {
                assert!(started.elapsed() < DEADLINE, "nobody came");
                thread::sleep(Duration::from_millis(2));
            }
            founder.regroup().unwrap();
            check(&*founder, &peers);
        });
    }
}
