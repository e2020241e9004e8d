//! Fits a line on every rank that a launcher starts:
//!
//!     cargo build --example custom_loop
//!     cargo run -p burn-ddp-run -- --nproc-per-node 2 target/debug/examples/custom_loop

use burn::nn::LinearConfig;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn_ddp::{Ddp, DdpConfig, Error, HostGroup, Placement, ProcessGroup, Sampler};

fn main() -> Result<(), Error> {
    let placement = match &Vec::from_iter(std::env::args().skip(1))[..] {
        [] => Placement::from_env()?,
        [flag, name] if flag == "--device" => Placement::from_env()?.with_device(name.parse()?),
        _ => return Err(Error::Usage("usage: custom_loop [--device NAME]".into())),
    };
    let group = ProcessGroup::new(HostGroup::from_env()?, placement)?;
    let device = group.device().autodiff();
    let xs: Vec<f32> = (0..100).map(|index| index as f32 / 50.0 - 1.0).collect();
    let sampler = Sampler::shuffled(xs.len(), 8, 0);
    let mut optim = SgdConfig::new().init();

    let model = LinearConfig::new(1, 1).init(&device);
    let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new())?;
    for epoch in 0..30 {
        for batch in sampler.epoch(&group, epoch) {
            let grads = ddp.step_on(&mut model, batch, |model, indices| {
                let x: Vec<f32> = indices.iter().map(|&index| xs[index]).collect();
                let x = Tensor::<1>::from_floats(x.as_slice(), &device).unsqueeze_dim::<2>(1);
                let loss = (model.forward(x.clone()) - (x * 3.0 + 1.0)).square().mean();
                GradientsParams::from_grads(loss.backward(), model)
            })?;
            model = optim.step(0.2, model, grads);
        }
    }

    let (rank, ranks) = (group.rank(), group.world_size());
    let slope: f32 = model.weight.val().into_scalar();
    println!(
        "rank {rank}/{ranks} slope={slope:.3} weights={}",
        burn_ddp::digest(&model)?
    );
    Ok(())
}
