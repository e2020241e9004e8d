//! A wgpu rank and a CPU rank train together.

use burn::optim::{AdamConfig, SgdConfig};
use burn::prelude::*;
use burn_ddp::{Ddp, DdpConfig, DeviceChoice, Placement, ProcessGroup};

use crate::common::models::{Classifier, Kind};
use crate::common::{assert_close, on_processes, unanimous, weights};

const STEPS: usize = 12;

/// Rank 0 on wgpu and rank 1 on the CPU.
fn mixed(group: &ProcessGroup) -> (ProcessGroup, Classifier) {
    let choice = [DeviceChoice::Wgpu, DeviceChoice::Flex][group.rank()];
    let placement = Placement::default().with_device(choice);
    let group = ProcessGroup::new(group.host().clone(), placement).unwrap();
    assert_eq!(group.device() == Device::flex(), group.rank() == 1);
    let model = Classifier::new(Kind::Mlp, group.rank() as u64, &group.device().autodiff());
    (group, model)
}

fn items(step: usize, rank: usize) -> [usize; 2] {
    [4 * step + 2 * rank, 4 * step + 2 * rank + 1]
}

#[test]
fn they_train_as_one_process_does() {
    let last = unanimous(on_processes(2, |group| {
        let (group, model) = mixed(&group);
        let config = DdpConfig::new().with_bucket_bytes(128);
        let (mut ddp, mut model) = Ddp::new(&group, model, config).unwrap();
        let mut optim = SgdConfig::new().init();
        for step in 0..STEPS {
            let grads = ddp.step(&mut model, |it| it.backward(&items(step, group.rank())));
            model = optim.step(0.1, model, grads.unwrap());
        }
        ddp.check_replicas(&mut model).unwrap();
        weights(&model)
    }));

    let mut model = Classifier::new(Kind::Mlp, 0, &Device::flex().autodiff());
    let mut optim = SgdConfig::new().init();
    for step in 0..STEPS {
        let grads = model.backward(&[items(step, 0), items(step, 1)].concat());
        model = optim.step(0.1, model, grads);
    }
    assert_close(&last, &weights(&model), 2e-5);
}

#[test]
fn their_optimizers_drift_and_each_check_undoes_that() {
    const EVERY: usize = 4;
    let seen = on_processes(2, |group| {
        let (group, model) = mixed(&group);
        let config = DdpConfig::new().with_check_every(EVERY as u64);
        let (mut ddp, mut model) = Ddp::new(&group, model, config).unwrap();
        let (mut optim, mut seen) = (AdamConfig::new().init(), Vec::new());
        for step in 0..=STEPS {
            let grads = ddp.step(&mut model, |model| {
                seen.push(weights(model));
                model.backward(&items(step, group.rank()))
            });
            // A software renderer rounds as the CPU does, so the rates stand in for real hardware.
            let rate = [0.05, 0.050_000_5][group.rank()];
            model = optim.step(rate, model, grads.unwrap());
        }
        seen
    });
    assert_ne!(seen[0], seen[1], "nothing drifted");
    for (step, (gpu, cpu)) in seen[0].iter().zip(&seen[1]).enumerate() {
        // Three steps part them by up to 1.5e-6, and the smallest tensor is about 0.1.
        assert_close(cpu, gpu, if step % EVERY == 0 { 0.0 } else { 3e-5 });
    }
}
