//! What a release stored must open in every later one. Never rewrite a folder under `stored/`:
//! add one for each new version of the manifest.

use std::fs;
use std::path::Path;

use burn::optim::SgdConfig;
use burn::optim::momentum::MomentumConfig;
use burn::train::Learner;
use burn_ddp::{Compression, DdpConfig, Distributed, SampledLoader};
use tempfile::TempDir;

use crate::common::models::{ExampleBatcher, dataset, loader};
use crate::common::{Values, assert_close, on_threads, unanimous, weights};
use crate::models::Spy;
use crate::{trained, training};

/// Two epochs of four steps; the stored checkpoint is of step 5. Returns the weights, and the
/// number of steps that were left to take.
fn run(folder: &Path) -> (Values, usize) {
    let folder = folder.to_owned();
    unanimous(on_threads(2, move |group| {
        let train = SampledLoader::new(dataset(0..23), ExampleBatcher, 3, 11).build(&group);
        let config = DdpConfig::new().with_compression(Compression::PowerSgd {
            rank: 2,
            warmup_steps: 1,
        });
        let optim = SgdConfig::new()
            .with_momentum(Some(MomentumConfig::new()))
            .init();
        let training = training(&folder, train, loader(0..4, 2))
            .num_epochs(2)
            .distributed(&group, &folder, config);
        let spy = trained(
            training
                .resume_latest()
                .launch(Learner::new(Spy::new(), optim, 0.1)),
        );
        (weights(&spy), spy.batches().len())
    }))
}

#[test]
fn a_version_1_checkpoint_resumes_with_its_position_and_hook_state() {
    let [fresh, resumed] = [(); 2].map(|()| TempDir::new().unwrap());
    let checkpoint = resumed.path().join("checkpoint");
    fs::create_dir(&checkpoint).unwrap();
    for file in fs::read_dir("tests/learner/stored/v1").unwrap().flatten() {
        fs::copy(file.path(), checkpoint.join(file.file_name())).unwrap();
    }
    let (expected, actual) = (run(fresh.path()), run(resumed.path()));
    assert_eq!((expected.1, actual.1), (8, 3));
    assert_close(&actual.0, &expected.0, 1e-4);
}
