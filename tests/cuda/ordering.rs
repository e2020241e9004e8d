//! The two events that order NCCL against compute, and that the double misses neither.

use burn::module::Param;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::{Ddp, DdpConfig};
use nccl_double::{Fault, OrderingEvent, ignore, inject, report};

use crate::common::{numbers, unanimous};
use crate::{gpu_of, lenient_job};

/// Computes with an averaged gradient while NCCL has yet to run. Gives the result and the races.
fn step_without(event: Option<OrderingEvent>) -> (Vec<f64>, Vec<String>) {
    let mut results = lenient_job().run(2, |group| {
        let (device, gpu) = (group.device().autodiff(), gpu_of(&group.device()));
        let weight = Param::from_tensor(Tensor::<1>::from_floats([1.0; 4], &device));
        let (mut ddp, mut weight) = Ddp::new(&group, weight, DdpConfig::new()).unwrap();
        event.inspect(|&event| ignore(gpu, event));
        inject(gpu, Fault::KernelHangs);
        let grads = ddp.step(&mut weight, |weight| {
            let loss = (weight.val() * (2.0 + 4.0 * group.rank() as f32)).sum();
            GradientsParams::from_grads(loss.backward(), weight)
        });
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
