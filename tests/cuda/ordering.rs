//! What orders NCCL against compute: two events, of which the double misses neither, and the calls
//! that wait for the GPU.

use std::fs;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use burn::module::Param;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::{CommHook, Ddp, DdpConfig, GradBucket, HookState, Reduction};
use nccl_double::{Fault, OrderingEvent, ignore, inject, report};

use crate::adder::{Adder, Trainer};
use crate::common::{numbers, unanimous};
use crate::{gpu_of, job, lenient_job};

/// Computes with an averaged gradient while NCCL has yet to run. Gives the result and the races.
fn step_without(event: Option<OrderingEvent>) -> (Vec<f64>, Vec<String>) {
    let mut results = lenient_job().run(2, |group| {
        let (device, gpu) = (group.device().autodiff(), gpu_of(&group.device()));
        let weight = Param::from_tensor(Tensor::<1>::from_floats([1.0; 4], &device));
        let (mut ddp, mut weight) = Ddp::new(&group, weight, DdpConfig::new()).unwrap();
        let body = |weight: &Param<Tensor<1>>| {
            let loss = (weight.val() * (2.0 + 4.0 * group.rank() as f32)).sum();
            GradientsParams::from_grads(loss.backward(), weight)
        };
        // A run's first step waits for the device, to compare the ranks' batches.
        ddp.step(&mut weight, body).unwrap();
        group.barrier().unwrap();
        event.inspect(|&event| ignore(gpu, event));
        inject(gpu, Fault::KernelHangs);
        let grads = ddp.step(&mut weight, body);
        let result = grads.unwrap().get::<1>(weight.id).unwrap() + 10.0;
        device.flush().unwrap();
        inject(gpu, Fault::None);
        let result = numbers(result);
        ddp.finish().unwrap();
        group.barrier().unwrap();
        (result, report(gpu).violations)
    });
    match event {
        None => unanimous(results),
        Some(_) => results.remove(0),
    }
}

#[test]
fn with_both_events_nothing_races() {
    assert_eq!(step_without(None), (vec![14.0; 4], Vec::new()));
}

#[test]
fn without_the_event_before_nccl_the_double_finds_a_race() {
    let (_, races) = step_without(Some(OrderingEvent::BeforeNccl));
    assert_eq!(
        races,
        ["NCCL touched memory that an earlier launch or copy may still use"]
    );
}

#[test]
fn without_the_event_after_nccl_the_double_finds_a_race() {
    let (_, races) = step_without(Some(OrderingEvent::AfterNccl));
    assert_eq!(
        races,
        ["a launch or copy named memory that NCCL may still use"]
    );
}

/// Runs its function once a bucket has its memory, and before NCCL gets it.
struct BeforeSending<F>(F);

impl<F: FnMut() + Send + 'static> CommHook for BeforeSending<F> {
    fn reduce(&mut self, bucket: GradBucket, _: &mut HookState) -> Reduction {
        bucket.tensor().device().sync().unwrap();
        self.0();
        Reduction::Sum(bucket.into_tensor())
    }
}

/// CubeCL takes a stream that has once waited for another to be past all that was then allocated.
#[test]
fn a_thread_that_has_read_during_backward_gets_a_gradient_only_after_nccl() {
    let results = lenient_job().run(2, |group| {
        let mut trainer = Trainer::warmed_up(&group);
        let (to_logger, tensors) = mpsc::channel::<Tensor<1>>();
        let (from_logger, launched) = mpsc::channel();
        let logger = thread::spawn(move || {
            let add = |tensor: Tensor<1>| {
                let sum = tensor + 1.0;
                sum.device().flush().unwrap();
                from_logger.send(()).unwrap();
                sum
            };
            tensors.iter().take(2).map(add).last().map(numbers)
        });
        let launched = Mutex::new(launched);
        let log = Arc::new(move |tensor| {
            to_logger.send(tensor).unwrap();
            launched.lock().unwrap().recv().unwrap();
        });
        let (in_hook, device) = (log.clone(), group.device());
        let log_something = move || in_hook(Tensor::from_floats([0.0], &device));
        trainer.ddp.set_hook(BeforeSending(log_something));

        inject(trainer.gpu, Fault::KernelHangs);
        let step = |model: &Adder| model.gradients(trainer.input);
        let grads = trainer.ddp.step(&mut trainer.model, step).unwrap();
        log(grads.get(trainer.model.weight.id).unwrap());
        inject(trainer.gpu, Fault::None);
        trainer.ddp.finish().unwrap();
        (logger.join().unwrap(), report(trainer.gpu).violations)
    });
    assert_eq!(unanimous(results), (Some(vec![10.0; 2]), Vec::new()));
}

#[test]
fn a_rank_with_no_backward_still_ends_a_step_that_used_a_subgroup() {
    let results = job().run(2, |group| {
        let part = group.subgroup(&[0, 1]).unwrap().unwrap();
        let mut trainer = Trainer::warmed_up(&group);
        let mut sum = None;
        let grads = trainer.ddp.step(&mut trainer.model, |model| {
            let own = Tensor::<1>::from_floats([trainer.input], &group.device());
            sum = part.all_reduce_with_grad(own).ok();
            match group.rank() {
                0 => model.gradients(trainer.input),
                _ => GradientsParams::new(),
            }
        });
        let gradient = grads.unwrap().get::<1>(trainer.model.weight.id);
        trainer.ddp.finish().unwrap();
        [sum, gradient].map(|tensor| tensor.map(numbers))
    });
    assert_eq!(unanimous(results), [Some(vec![18.0]), Some(vec![3.0; 2])]);
}

/// A rank may exit after either, so its peers must not need it any more.
#[test]
fn barrier_and_finish_wait_for_every_gpu() {
    let job = job();
    job.run(2, |group| {
        let mut trainer = Trainer::warmed_up(&group);
        for call in ["barrier", "finish"] {
            let (gpu, released) = (trainer.gpu, job.folder().join(call));
            let is_behind = group.rank() == 1;
            if is_behind {
                inject(gpu, Fault::KernelHangs);
            }
            trainer.step().unwrap();
            thread::scope(|scope| {
                if is_behind {
                    scope.spawn(|| {
                        thread::sleep(Duration::from_millis(300));
                        fs::write(&released, "").unwrap();
                        inject(gpu, Fault::None);
                    });
                }
                let before = group.host().collectives();
                match call {
                    "barrier" => group.barrier().unwrap(),
                    _ => trainer.ddp.finish().unwrap(),
                }
                assert!(released.exists(), "{call} did not wait for the GPU");
                assert_eq!(group.host().collectives(), before + 1, "{call}");
            });
        }
        group.barrier().unwrap();
    });
}

#[test]
fn finish_waits_for_a_subgroups_collective_that_follows_the_last_bucket() {
    job().run(2, |group| {
        let (device, gpu) = (group.device(), gpu_of(&group.device()));
        let part = group.subgroup(&[0, 1]).unwrap().unwrap();
        let weight = Param::from_tensor(Tensor::<1>::ones([2], &device.clone().autodiff()));
        let (mut ddp, mut weight) = Ddp::new(&group, weight, DdpConfig::new()).unwrap();
        let body = |weight: &Param<Tensor<1>>| {
            let grads = GradientsParams::from_grads(weight.val().sum().backward(), weight);
            let one = Tensor::<1>::ones([1], &device);
            device.sync().unwrap();
            group.host().barrier().unwrap();
            inject(gpu, Fault::KernelHangs);
            drop(part.all_reduce_with_grad(one).unwrap());
            grads
        };
        ddp.step(&mut weight, body).unwrap();
        let release = thread::spawn(move || {
            thread::sleep(Duration::from_millis(300));
            let released = Instant::now();
            inject(gpu, Fault::None);
            released
        });
        ddp.finish().unwrap();
        let finished = Instant::now();
        assert!(finished >= release.join().unwrap());
    });
}
