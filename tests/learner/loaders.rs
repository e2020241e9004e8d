//! Under the default sharding, any loader gives each item once and mixes the classes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderBuilder, DataLoaderIterator};
use burn::data::dataset::transform::{SamplerDataset, SamplerDatasetOptions};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::train::{Learner, SupervisedTraining};
use burn_ddp::{DdpConfig, Distributed, SampledLoader, Sharding};

use crate::common::models::{ExampleBatcher, Examples, dataset, examples, loader};
use crate::common::{Job, noise, unanimous, weights};
use crate::models::{Noisy, Spy};
use crate::scripted::Scripted;
use crate::user_metrics::WithOwnOutput;
use crate::{Loader, across, in_folder, mlp, sgd, trained, training};

fn sorted(mut items: Vec<usize>) -> Vec<usize> {
    items.sort();
    items
}

/// Takes a time that depends on the items, so that workers overtake each other.
struct Slow;

impl Batcher<usize, Examples> for Slow {
    fn batch(&self, items: Vec<usize>, device: &Device) -> Examples {
        std::thread::sleep(Duration::from_micros(300 * (items[0] % 7) as u64));
        examples(&items, device)
    }
}

pub fn by_class(items: std::ops::Range<usize>) -> Vec<usize> {
    let mut items = Vec::from_iter(items);
    items.sort_by_key(|&item| noise(item as u64, 1)[0] > 0.0);
    items
}

#[test]
fn each_item_is_used_once_and_sorted_data_keeps_its_mix_or_gets_a_warning() {
    let job = Job::new();
    // Is it sorted, has the model batch norm, the workers, the seeds, checkpoints in mid-epoch.
    for case @ (is_sorted, has_norm, workers, seeds, every, how, warning) in [
        (false, true, 4, [0, 0], 0, "Blocks", ""),
        (false, false, 0, [0, 1], 0, "Blocks", ""),
        (true, true, 0, [0, 0], 5, "Interleaved", ""),
        (true, false, 0, [0, 0], 5, "Interleaved", ""),
        (true, false, 0, [0, 1], 0, "Slices", ""),
        (true, false, 4, [0, 0], 0, "Slices", ""),
        (true, true, 4, [0, 0], 5, "Slices", "BATCH NORM SEES ONLY"),
        (true, false, 4, [0, 0], 5, "Blocks", "MAY LEARN MUCH WORSE"),
    ] {
        let endings = job.try_run(2, |group| {
            let items = if is_sorted {
                by_class(0..1280)
            } else {
                Vec::from_iter(0..1280)
            };
            let builder = DataLoaderBuilder::new(Slow)
                .batch_size(32)
                .num_workers(workers);
            let train = builder.shuffle(seeds[group.rank()]).build(dataset(items));
            let (folder, valid) = (
                job.folder().join(format!("{case:?}").replace('"', "")),
                loader(0..4, 2),
            );
            if has_norm {
                let training = across(&group, &folder, training(&folder, train, valid));
                let model = trained(training.checkpoint_every(every).launch(sgd(Noisy::new(0))));
                return model.batches.lock().unwrap().concat();
            }
            let training = across(&group, &folder, training(&folder, train, valid));
            trained(training.checkpoint_every(every).launch(sgd(Spy::new())))
                .batches()
                .concat()
        });
        let output = &endings[0].output;
        let items = endings
            .iter()
            .flat_map(|it| it.result.clone().expect(output));
        assert_eq!(sorted(items.collect()), Vec::from_iter(0..1280));
        assert!(
            output.contains(&format!(". `Sharding::{how}`")),
            "{case:?}: {output}"
        );
        assert!(output.contains(warning), "{case:?}: {output}");
        assert_eq!(
            output.contains("WARN"),
            !warning.is_empty(),
            "{case:?}: {output}"
        );
    }
}

#[test]
fn sorted_data_is_noticed_by_gradients_if_the_output_is_the_users_own() {
    let job = Job::new();
    for (items, how) in [
        (by_class(0..1280), "Interleaved"),
        (Vec::from_iter(0..1280), "Blocks"),
    ] {
        let folder = job.folder().join(how);
        let endings = job.try_run(2, |group| {
            let train = DataLoaderBuilder::new(ExampleBatcher)
                .batch_size(32)
                .shuffle(1);
            let training =
                SupervisedTraining::new(&folder, train.build(dataset(items)), loader(0..4, 2));
            let learner =
                Learner::new(WithOwnOutput { inner: mlp() }, SgdConfig::new().init(), 0.1);
            trained(
                training
                    .distributed(&group, &folder, DdpConfig::new())
                    .launch(learner),
            );
        });
        let output = &endings[0].output;
        assert!(output.contains(&format!(". `Sharding::{how}`")), "{output}");
    }
}

#[test]
fn sets_of_one_length_with_other_items_get_a_warning() {
    let own = |rank: usize| loader(1000 * rank..1000 * rank + 400, 8);
    let (output, _) = outcome(&Job::new(), "", Sharding::Auto, own);
    assert!(
        output.contains("SOME ITEMS ARE NEVER TRAINED ON"),
        "{output}"
    );
}

#[test]
fn on_sorted_data_each_step_and_each_rank_has_a_mix_of_classes() {
    let (batches, _) = in_folder(2, |group, folder| {
        let training = training(folder, loader(0..256, 4), loader(0..4, 2));
        trained(across(group, folder, training).launch(sgd(Spy::new()))).batches()
    });
    // Of eight classes with 32 items each.
    let classes =
        |batches: &[Vec<usize>]| BTreeSet::from_iter(batches.concat().iter().map(|it| it / 32));
    for step in 0..29 {
        let four_steps = [&batches[0][step..step + 4], &batches[1][step..step + 4]].concat();
        assert_eq!(classes(&four_steps).len(), 8);
    }
    assert!(
        batches.iter().all(|own| classes(own).len() >= 7),
        "{batches:?}"
    );
}

/// The output of rank 0, and each rank's error or items.
fn outcome(
    job: &Job,
    name: &str,
    sharding: Sharding,
    train: impl FnOnce(usize) -> Loader,
) -> (String, Vec<Result<Vec<usize>, String>>) {
    let folder = job.folder().join(name);
    let endings = job.try_run(2, |group| {
        let training = training(&folder, train(group.rank()), loader(0..4, 2));
        let training = across(&group, &folder, training).with_sharding(sharding);
        let result = training.launch(sgd(Spy::with_dropout()));
        result.error.map_or(
            Ok(result.model.batches().concat()),
            |it| Err(it.to_string()),
        )
    });
    let output = endings[0].output.clone();
    (
        output.clone(),
        endings
            .into_iter()
            .map(|it| it.result.expect(&output))
            .collect(),
    )
}

#[track_caller]
fn assert_all_fail_with(results: &[Result<Vec<usize>, String>], text: &str) {
    let fails = |it: &Result<_, String>| it.as_ref().is_err_and(|it| it.contains(text));
    assert!(results.iter().all(fails), "{results:?}");
}

#[test]
fn one_line_says_how_the_data_is_split() {
    let (output, _) = outcome(&Job::new(), "", Sharding::Auto, |_| loader(0..27, 4));
    let lines = Vec::from_iter(output.lines().filter(|it| it.contains("global batch")));
    let facts = [
        "2 rank(s) on",
        "Flex",
        "`host`",
        "global batch 8",
        "by rank: 15, 12",
        "AlreadySharded",
    ];
    assert!(
        lines.len() == 1 && facts.iter().all(|it| lines[0].contains(it)),
        "{output}"
    );
}

#[test]
fn an_epoch_with_no_step_and_streams_that_differ_are_errors() {
    let job = Job::new();
    let (_, results) = outcome(&job, "empty", Sharding::Auto, |_| loader(0..0, 4));
    assert_all_fail_with(&results, "epoch 1 has no step");
    let stream = |rank| {
        Scripted::stream(
            ExampleBatcher,
            Vec::from_iter((0..4 + rank).map(|it| vec![it])),
            0,
        )
    };
    let (_, results) = outcome(&job, "streams", Sharding::Auto, stream);
    assert_all_fail_with(&results, "`Sharding::AlreadySharded`");
    let cut = |rank: usize| {
        let batches = Vec::from_iter(Vec::from_iter(0..16).chunks([4, 2][rank]).map(Vec::from));
        Scripted::stream(ExampleBatcher, batches, 0)
    };
    assert_all_fail_with(
        &outcome(&job, "cuts", Sharding::Auto, cut).1,
        "one batch size",
    );
    let (_, results) = outcome(&job, "own streams", Sharding::AlreadySharded, stream);
    assert_eq!(results, [Ok(vec![0, 1, 2, 3]), Ok(vec![0, 1, 2, 3, 4])]);
}

#[test]
fn identical_batches_are_found_in_spite_of_dropout() {
    let job = Job::new();
    for workers in [0, 3] {
        let draws = |seed: usize| {
            let options = SamplerDatasetOptions::from(200).with_seed(seed as u64);
            let builder = DataLoaderBuilder::new(ExampleBatcher)
                .batch_size(4)
                .num_workers(workers);
            builder.build(SamplerDataset::new(dataset(0..1000), options))
        };
        let (_, results) = outcome(&job, &format!("same {workers}"), Sharding::Auto, |_| {
            draws(0)
        });
        assert_all_fail_with(&results, "ignores its index");
        let (output, results) = outcome(&job, &format!("own {workers}"), Sharding::Auto, draws);
        assert!(
            results.iter().all(Result::is_ok) && !output.contains("identical"),
            "{output}"
        );
    }
    let folder = job.folder().join("sampled");
    let errors = job.run(2, |group| {
        let draws = SamplerDataset::new(
            dataset(0..1000),
            SamplerDatasetOptions::from(200).with_seed(0),
        );
        let train = SampledLoader::new(draws, ExampleBatcher, 4, 0).build(&group);
        let training = training(&folder, train, loader(0..4, 2)).grads_accumulation(2);
        Err(across(&group, &folder, training)
            .launch(sgd(mlp()))
            .error
            .unwrap()
            .to_string())
    });
    assert_all_fail_with(&errors, "ignores its index");
    for (name, sharding, items) in [
        ("whole", Sharding::AlreadySharded, Vec::from_iter(0..8)),
        ("constant", Sharding::Auto, vec![5; 8]),
    ] {
        let (output, results) = outcome(&job, name, sharding, |_| loader(items, 2));
        assert!(results.iter().all(Result::is_ok), "{results:?}");
        assert_eq!(
            output.matches("ranks 0 and 1 got identical").count(),
            1,
            "{output}"
        );
    }
}

/// A loader of the user's own around another, which claims a length.
struct Wrapper(Loader, usize);

impl DataLoader<Examples> for Wrapper {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<Examples> + 'a> {
        self.0.iter()
    }

    fn num_items(&self) -> usize {
        self.1
    }

    fn to_device(&self, device: &Device) -> Loader {
        Arc::new(Self(self.0.to_device(device), self.1))
    }

    fn slice(&self, start: usize, end: usize) -> Loader {
        assert_ne!(self.1, 33, "this one cannot be sliced");
        Arc::new(Self(self.0.slice(start, end), end - start))
    }
}

#[test]
fn a_loader_of_the_users_own_gives_each_item_once_whatever_length_it_claims() {
    let job = Job::new();
    for (claimed, workers) in [(32, 3), (16, 0), (40, 0), (33, 0)] {
        let inner = DataLoaderBuilder::new(Slow)
            .batch_size(4)
            .shuffle(1)
            .num_workers(workers);
        let train = |_| Arc::new(Wrapper(inner.build(dataset(0..32)), claimed)) as Loader;
        let (_, results) = outcome(&job, &claimed.to_string(), Sharding::Auto, train);
        assert_eq!(
            sorted(results.into_iter().flat_map(Result::unwrap).collect()),
            Vec::from_iter(0..32)
        );
    }
}

struct Augmenting;

impl Batcher<usize, Examples> for Augmenting {
    fn batch(&self, items: Vec<usize>, device: &Device) -> Examples {
        let mut batch = Slow.batch(items, device);
        if batch.items.iter().any(|item| item % 7 == 0) {
            batch.inputs = batch.inputs.clone() + batch.inputs.random_like(Distribution::Default);
        }
        batch
    }
}

#[test]
fn random_augmentation_with_workers_repeats_on_a_rerun_and_after_a_resume() {
    let job = Job::new();
    for is_sampled in [true, false] {
        let run = |name: &str, last_batch: usize| {
            let folder = job.folder().join(format!("{name} {is_sampled}"));
            let endings = job.try_run(2, |group| {
                group.device().seed(3);
                let train = match is_sampled {
                    true => SampledLoader::new(dataset(0..40), Augmenting, 2, 1)
                        .with_workers(2)
                        .build(&group),
                    false => DataLoaderBuilder::new(Augmenting)
                        .batch_size(2)
                        .shuffle(1)
                        .num_workers(2)
                        .build(dataset(0..40)),
                };
                let training = training(&folder, train, loader(0..4, 2));
                let (spy, interrupter) = (Spy::with_dropout(), training.interrupter());
                let seen = spy.batches.clone();
                let stop = move |_: &_| {
                    if seen.lock().unwrap().len() == last_batch {
                        interrupter.stop(None);
                    }
                    1.0
                };
                let training = across(
                    &group,
                    &folder,
                    training.grads_accumulation(2).num_epochs(2),
                );
                let training = training
                    .with_batch_weight(stop)
                    .checkpoint_every(100)
                    .resume_latest();
                weights(&trained(training.launch(sgd(spy))))
            });
            let output = endings[0].output.clone();
            assert!(
                name == "broken" || output.contains("the workers are unused"),
                "{output}"
            );
            unanimous(endings.into_iter().map(|it| it.result.unwrap()).collect())
        };
        let whole = run("whole", usize::MAX);
        assert_ne!(run("broken", 8), whole);
        assert_eq!(run("broken", usize::MAX), whole);
    }
}

#[test]
fn a_sampled_loader_gives_a_custom_loop_its_share_and_else_warns() {
    let endings = Job::new().try_run(3, |group| {
        let sampled = SampledLoader::new(dataset(0..10), ExampleBatcher, 3, 1);
        let own = sampled
            .epoch(&group, 0)
            .map(Result::unwrap)
            .filter(|it| it.weight() > 0.0);
        let own = Vec::from_iter(own.flat_map(|it| it.into_item().unwrap().items));
        assert_eq!(sampled.build(&group).iter().count(), 4);
        own
    });
    assert!(endings[0].output.contains("`SampledLoader::epoch`"));
    let items = endings.into_iter().flat_map(|it| it.result.unwrap());
    assert_eq!(sorted(items.collect()), Vec::from_iter(0..10));
}
