//! A kernel that fails under the Learner spoils neither its result nor its checkpoints.

use std::fs;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::store::ModuleRecord;
use burn::train::{InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep};
use burn_ddp::{DdpConfig, Distributed, ProcessGroup};
use nccl_double::{Fault, inject};

use crate::adder::Adder;
use crate::common::Job;
use crate::common::models::dataset;
use crate::job;

#[derive(Clone, Debug)]
pub struct Item(usize);

impl Batcher<usize, Item> for Item {
    fn batch(&self, items: Vec<usize>, _: &Device) -> Item {
        Item(items[0])
    }
}

const STEPS: usize = 6;
/// Rank 1's item in the fourth step.
const FATAL: usize = STEPS + 3;

impl TrainStep for Adder {
    type Input = Item;
    type Output = ();

    fn step(&self, Item(item): Item) -> TrainOutput<()> {
        if item == FATAL {
            inject(1, Fault::KernelFails);
        }
        let grads = self.gradients(1.0);
        TrainOutput { grads, item: () }
    }
}

impl InferenceStep for Adder {
    type Input = Item;
    type Output = ();

    fn step(&self, _: Item) {}
}

fn learn(job: &Job, group: &ProcessGroup) -> Option<String> {
    let loader = |items| {
        DataLoaderBuilder::new(Item(0))
            .batch_size(1)
            .build(dataset(0..items))
    };
    let model = Adder::new(&group.device().autodiff());
    let result = SupervisedTraining::new(job.folder(), loader(2 * STEPS), loader(2))
        .distributed(group, job.folder(), DdpConfig::new())
        .with_sharding(burn_ddp::Sharding::Slices)
        .checkpoint_every(1)
        .launch(Learner::new(model, SgdConfig::new().init(), 1.0));
    result.error.map(|error| error.to_string())
}

#[test]
fn the_learner_fails_on_every_rank_and_its_last_checkpoint_is_right() {
    let job = job();
    for error in job.run(2, |group| learn(&job, &group)) {
        let error = error.expect("the run reported success");
        assert!(error.contains("failed on rank 1"), "{error}");
    }
    let files = fs::read_dir(job.folder().join("checkpoint")).unwrap();
    let names = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    let last = names
        .filter(|name| name.starts_with("model"))
        .max()
        .unwrap();
    assert_eq!(last, "model-step-3.bpk");
    let record = ModuleRecord::load(job.folder().join("checkpoint").join(last)).unwrap();
    let saved = Adder::new(&Device::flex()).load_record(record);
    assert_eq!(saved.values(), (vec![-3.0; 2], vec![3.0]));
}
