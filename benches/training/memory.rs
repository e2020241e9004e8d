//! What training takes of resident memory.

use burn::optim::SgdConfig;
use burn::prelude::*;
use burn_ddp::{Ddp, DdpConfig, ProcessGroup, ReduceOp};

use crate::Row;
use crate::harness::Result;
use crate::harness::memory::status_bytes;
use crate::models::{Heap, Workload};
use crate::variants::LEARNING_RATE;

const SETTLING_STEPS: usize = 1000;
const LONG_RUN_STEPS: usize = 10_000;

/// Trains for `steps` steps, in plain Burn if there is no `ddp`.
fn train<W: Workload>(
    mut ddp: Option<&mut Ddp>,
    mut model: W,
    input: &Tensor<2>,
    steps: usize,
) -> Result<W> {
    let mut optimizer = SgdConfig::new().init();
    for _ in 0..steps {
        let gradients = match &mut ddp {
            Some(ddp) => ddp.step(&mut model, |model| model.gradients(input))?,
            None => model.gradients(input),
        };
        model = optimizer.step(LEARNING_RATE, model, gradients);
    }
    Ok(model)
}

/// Each figure is in bytes, and the largest of any rank.
pub fn measure<W: Workload>(
    group: &ProcessGroup,
    build: fn(&Device) -> W,
    batch: usize,
    steps: usize,
) -> Result<Row> {
    let device = group.device().autodiff();
    // This comes first, because a leak could hide in what the large model leaves free.
    let (mut ddp, small) = Ddp::new(group, Heap::new(8, 1000, &device), DdpConfig::new())?;
    let input = Heap::input(1, &device);
    let mut small = train(Some(&mut ddp), small, &input, SETTLING_STEPS)?;
    let settled = status_bytes("VmRSS")?;
    small = train(Some(&mut ddp), small, &input, LONG_RUN_STEPS)?;
    let growth = status_bytes("VmRSS")? - settled;
    ddp.check_replicas(&mut small)?;

    let input = W::input(batch, &device);
    let model = train(None, build(&device), &input, steps)?;
    let plain_peak = status_bytes("VmHWM")?;
    let (mut ddp, model) = Ddp::new(group, model, DdpConfig::new())?;
    let mut model = train(Some(&mut ddp), model, &input, steps)?;
    ddp.check_replicas(&mut model)?;
    let extra = status_bytes("VmHWM")? - plain_peak;

    let gradients = (model.num_params() * size_of::<f32>()) as i64;
    let mut bytes = [gradients, plain_peak, extra, settled, growth];
    group.host().all_reduce(&mut bytes, ReduceOp::Max)?;
    let names = [
        "gradients",
        "plain_peak",
        "extra_peak",
        "small_run",
        "growth",
    ];
    Ok(names.into_iter().zip(bytes.map(Into::into)).collect())
}
