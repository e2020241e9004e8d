//! No rank of a sharded job ever holds the whole model.

use burn::module::{Lora, ParamGroup};
use burn::nn::{Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::optim::momentum::MomentumConfig;
use burn::prelude::*;
use burn_ddp::{Batch, CheckpointConfig, DdpConfig, Shard, Trainer};

use crate::common::{Job, rows};
use crate::memory::{live_bytes, peak_above};

const RANKS: usize = 8;
const LAYERS: usize = 64;
const WIDTH: usize = 512;

type Model = Vec<Linear>;

/// Each figure is a rank's peak, as a share of the weights alone. Its own share is an eighth, and
/// the weights and gradients in flight are up to a quarter.
#[test]
fn from_its_making_to_its_export() {
    let job = Job::new();
    let peaks = job.run(RANKS, |group| {
        let (device, floor) = (group.device().autodiff(), live_bytes());
        let (file, folder) = (
            job.folder().join("model.bpk"),
            job.folder().join("checkpoint"),
        );
        let forward = |model: &Model, x| model.iter().fold(x, |x, it| it.forward(x)).mean();
        let step = |trainer: &mut Trainer<Model>| {
            let batch = Batch::new(rows(&[group.rank()], WIDTH, &device), 1.0);
            trainer.step(0.1, [batch], forward).map(drop)
        };
        let make = || {
            let layer =
                LinearConfig::new(WIDTH, WIDTH).with_initializer(burn::nn::Initializer::Zeros);
            let model = Vec::from_iter((0..LAYERS).map(|_| layer.init(&device)));
            let optimizer = SgdConfig::new()
                .with_momentum(Some(MomentumConfig::new()))
                .init();
            Trainer::new(
                &group,
                model,
                optimizer,
                DdpConfig::new().with_shard(Shard::Full),
            )
        };
        let (mut trainer, mut peaks) = (None, Vec::new());
        let mut measure = |what: &str, work: &mut dyn FnMut() -> burn_ddp::Result<()>| {
            let bytes = peak_above(floor, || work().unwrap());
            peaks.push((
                what.to_owned(),
                bytes as f64 / (4 * LAYERS * WIDTH * WIDTH) as f64,
            ));
        };
        measure("making", &mut || make().map(|it| trainer = Some(it)));
        let mut trainer = trainer.unwrap();
        trainer
            .resume(CheckpointConfig::new(&folder), &mut [])
            .unwrap();
        measure("two steps", &mut || {
            step(&mut trainer).and_then(|()| step(&mut trainer))
        });
        let inputs = [rows(&[0], WIDTH, &group.device())];
        measure("evaluating", &mut || {
            trainer.evaluate(inputs.clone(), forward).map(drop)
        });
        measure("saving", &mut || trainer.save(&mut []));
        measure("exporting", &mut || trainer.export(&file));
        drop(trainer);

        let mut trainer = make().unwrap();
        measure("loading", &mut || {
            trainer.modify(|it| it.try_load_file(&file))
        });
        measure("resuming", &mut || {
            trainer.resume(CheckpointConfig::new(&folder), &mut [])
        });
        let all_but_the_first = ParamGroup::all().exclude(ParamGroup::from_path("0.weight"));
        trainer
            .modify(|it| Ok::<_, String>(it.freeze_group(all_but_the_first)))
            .unwrap();
        measure("a step through frozen layers", &mut || step(&mut trainer));
        measure("a step with LoRA", &mut || {
            trainer.modify(|it| Ok::<_, String>(it.apply_lora(Lora::new(1, 1.0))))?;
            step(&mut trainer)
        });
        peaks
    });
    eprintln!("{:?}", peaks[0]);
    for (what, share) in peaks.concat() {
        assert!(share < 0.7, "{what} takes {share:.2} of the weights");
    }
}
