//! A loop in f16, with clipping, the prefetching loader and the log, that loses and gains a rank.

use std::fs;
use std::path::Path;

use burn::optim::SgdConfig;
use burn::tensor::DType;
use burn_ddp::{
    Ddp, DdpConfig, Position, Precision, ProcessGroup, ProgressLog, Result, SampledLoader,
    StepLoader, autocast, digest,
};

use crate::common::models::{Classifier, ExampleBatcher, Examples, Kind, dataset};
use crate::common::{eventually, unanimous};
use crate::deaths::recovering;
use crate::probe::{await_mark, mark};

const ITEMS: usize = 300;
/// The workers have started by then.
const DEATH: u64 = 36;

/// Returns the digest and the last loss scale. A file has the items of the steps that it took.
fn train(group: &ProcessGroup, folder: &Path) -> Result<(String, f64)> {
    let is_doomed = group.rank() == 0 && !group.is_joining();
    group.on_first_rank(|| fs::create_dir(folder.join("made once")))?;
    let config = DdpConfig::new().with_precision(Precision::F16);
    let model = Classifier::new(Kind::Mlp, 0, &group.device().autodiff());
    let (mut ddp, mut model) = Ddp::new(group, model, config.with_max_grad_norm(0.1))?;
    let (mut optim, mut position) = (SgdConfig::new().init(), Position::default());
    let mut loader = StepLoader::new(
        SampledLoader::new(dataset(0..ITEMS), ExampleBatcher, 2, 0),
        1,
    );
    let (mut log, mut seen) = (ProgressLog::new(group, 0), Vec::new());
    loop {
        let mut rest = || {
            while position.epoch == 0 {
                let step = ddp.steps();
                if is_doomed && step == DEATH {
                    mark(folder, "dying");
                    await_mark(folder, "never");
                }
                if step == DEATH + 3 && group.world_size() == 2 && group.rank() == 0 {
                    mark(folder, "room");
                    eventually("a joiner", || group.host().has_waiting_joiners());
                }
                let (batches, next) = loader.load(&ddp, position)?;
                let (grads, items) = ddp.step_with(&mut model, batches, |model, examples| {
                    let (items, inputs) = (examples.items.clone(), autocast(examples.inputs));
                    let loss = model.classify(Examples { inputs, ..examples }).loss;
                    let loss = loss.cast(DType::F32) * if step < 3 { 1e9 } else { 0.1 };
                    (burn_ddp::backward(&loss, model), items)
                })?;
                (model, position) = (optim.step(0.1, model.clone(), grads), next);
                seen.extend(items.into_iter().flat_map(|it| it.0));
                let text = serde_json::to_string(&seen).unwrap();
                fs::write(folder.join(format!("seen-{}", std::process::id())), text).unwrap();
                log.step(&ddp)?;
            }
            ddp.finish()
        };
        match rest() {
            Ok(()) => break,
            Err(error) => ddp.recover(error, &mut model, &mut [&mut optim, &mut position])?,
        }
    }
    Ok((
        digest(&model)?,
        ddp.statistics().unwrap().loss_scale.unwrap(),
    ))
}

#[test]
fn no_item_is_lost_and_the_joiner_takes_over_the_loss_scale() {
    let job = recovering(2).with_env("BURN_DDP_LOG_INTERVAL", "0.000001");
    let folder = job.folder();
    let rank = |group| train(&group, folder).unwrap();
    let endings = job.direct(3, rank, |processes| {
        await_mark(folder, "dying");
        processes.kill(0);
        await_mark(folder, "room");
        processes.restart(0);
    });
    let outputs = Vec::from_iter(endings.iter().map(|it| &*it.output)).concat();
    let results = endings.iter().map(|it| it.result.clone().expect(&outputs));
    assert_eq!(unanimous(results.collect()).1, 4096.0);
    assert!(
        endings[1].output.contains("step 50: grad norm"),
        "{outputs}"
    );

    assert!(
        endings[1]
            .output
            .contains("loss scale 4096, 3 skipped so far"),
        "{outputs}"
    );

    let files = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let files = files.filter(|it| it.file_name().to_string_lossy().starts_with("seen-"));
    let read = |it: fs::DirEntry| -> Vec<usize> {
        serde_json::from_slice(&fs::read(it.path()).unwrap()).unwrap()
    };
    let mut seen = Vec::from_iter(files.flat_map(read));
    seen.sort();
    assert_eq!(seen, Vec::from_iter(0..ITEMS));
}
