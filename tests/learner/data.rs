//! Sharding, uneven data and accumulation.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::data::dataloader::DataLoaderBuilder;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::optim::{GradientsAccumulator, SgdConfig};
use burn::train::Learner;
use burn_ddp::{GroupConfig, SampledLoader, Sharding};

use crate::common::models::{Classifier, ExampleBatcher, Examples, Kind, dataset, loader};
use crate::common::{Values, assert_close, noise, on_threads_with, unanimous, weights};
use crate::models::{Noisy, Spy};
use crate::{TOLERANCE, across, in_folder, logged, mlp, sgd, trained, training};

/// Plain SGD. Each step sums the mean gradients of its micro-batches, as Burn's Learner does.
fn one_process(
    steps: impl IntoIterator<Item = Vec<Vec<usize>>>,
    rate: impl Fn(usize) -> f64,
) -> Values {
    let (mut model, mut optim) = (mlp(), SgdConfig::new().init());
    for (step, micro_batches) in steps.into_iter().enumerate() {
        let mut sum = GradientsAccumulator::new();
        micro_batches
            .iter()
            .for_each(|items| sum.accumulate(&model, model.backward(items)));
        model = optim.step(rate(step), model, sum.grads());
    }
    weights(&model)
}

#[test]
fn ranks_with_three_five_and_no_batches_keep_one_schedule() {
    let shard = |rank: usize| [0..5, 100..110, 0..0][rank].clone();
    let (results, _) = in_folder(3, move |group, folder| {
        let schedule = ExponentialLrSchedulerConfig::new(0.2, 0.8).init().unwrap();
        let training =
            training(folder, loader(shard(group.rank()), 2), loader(0..4, 2)).num_epochs(2);
        weights(&trained(
            across(group, folder, training).launch(Learner::new(
                mlp(),
                SgdConfig::new().init(),
                schedule,
            )),
        ))
    });
    let union = |step: usize| {
        (0..3)
            .flat_map(|rank| shard(rank).skip(2 * (step % 5)).take(2))
            .collect()
    };
    let expected = one_process((0..10).map(|step| vec![union(step)]), |step| {
        0.2 * 0.8_f64.powi(step as i32)
    });
    assert_close(&unanimous(results), &expected, TOLERANCE);
}

#[test]
fn accumulation_equals_one_process_also_with_a_ragged_end() {
    for ranks in [2, 3] {
        let shard = |rank: usize| 100 * rank..100 * rank + 9 - 3 * rank;
        let (results, _) = in_folder(ranks, move |group, folder| {
            let training = training(folder, loader(shard(group.rank()), 2), loader(0..4, 2))
                .grads_accumulation(3);
            weights(&trained(across(group, folder, training).launch(sgd(mlp()))))
        });
        let union = |batch: usize| {
            (0..ranks)
                .flat_map(|rank| shard(rank).skip(2 * batch).take(2))
                .collect()
        };
        let expected = one_process(
            [0..3, 3..5].map(|batches| batches.map(union).collect()),
            |_| 0.1,
        );
        assert_close(&unanimous(results), &expected, TOLERANCE);
    }
}

#[test]
fn accumulation_sends_gradients_once_for_each_optimizer_step() {
    let sent = |micro_batches| {
        let (sent, _) = in_folder(2, move |group, folder| {
            let training = training(folder, loader(0..256, 2), loader(0..4, 2))
                .grads_accumulation(micro_batches);
            trained(across(group, folder, training).launch(sgd(mlp())));
            group.bytes_sent()
        });
        sent[1]
    };
    assert!(sent(1) > 3 * sent(4), "{} and {}", sent(1), sent(4));
}

#[test]
fn the_sampler_uses_every_item_once_and_reshuffles_across_ranks() {
    for (ranks, workers) in [(2, 0), (3, 2)] {
        let (results, _) = in_folder(ranks, move |group, folder| {
            let train = SampledLoader::new(dataset(0..29), ExampleBatcher, 3, 7)
                .with_workers(workers)
                .build(group);
            let training = training(folder, train, loader(0..4, 2)).num_epochs(2);
            let spy = trained(across(group, folder, training).launch(sgd(Spy::new())));
            (weights(&spy.inner), spy.batches())
        });
        let (last, batches): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        // With 3 ranks, the last step has 2 items: rank 2 replays a batch, which must not count.
        let steps = 29_usize.div_ceil(3 * ranks);
        let counts = |rank: usize, step: usize| ranks == 2 || rank < 2 || step % steps + 1 < steps;
        let union = |step: usize| -> Vec<usize> {
            (0..ranks)
                .filter(|&rank| counts(rank, step))
                .flat_map(|rank| batches[rank][step].clone())
                .collect()
        };
        for epoch in [0..steps, steps..2 * steps] {
            let mut items: Vec<usize> = epoch.flat_map(union).collect();
            items.sort();
            assert_eq!(items, Vec::from_iter(0..29));
        }
        let own = |epoch: usize| BTreeSet::from_iter(batches[0][epoch * steps..][..steps].concat());
        assert_ne!(own(0), own(1));
        assert_close(
            &unanimous(last),
            &one_process((0..2 * steps).map(|step| vec![union(step)]), |_| 0.1),
            TOLERANCE,
        );
    }
}

#[test]
fn data_that_is_already_sharded_is_left_alone() {
    let (batches, _) = in_folder(2, |group, folder| {
        let own = 10 * group.rank();
        let training = training(folder, loader(own..own + 4, 2), loader(0..4, 2));
        trained(
            across(group, folder, training)
                .with_sharding(Sharding::AlreadySharded)
                .launch(sgd(Spy::new())),
        )
        .batches()
    });
    assert_eq!(batches, [[[0, 1], [2, 3]], [[10, 11], [12, 13]]]);
}

#[test]
fn a_weight_of_the_users_own_replaces_the_item_count() {
    let (results, _) = in_folder(2, |group, folder| {
        let training = across(
            group,
            folder,
            training(folder, loader(0..2, 1), loader(0..4, 2)),
        );
        weights(&trained(
            training
                .with_batch_weight(|batch: &Examples| [1.0, 3.0][batch.items[0]])
                .launch(sgd(mlp())),
        ))
    });
    assert_close(
        &unanimous(results),
        &one_process([vec![vec![0, 1, 1, 1]]], |_| 0.1),
        TOLERANCE,
    );
}

#[test]
fn batch_norm_learns_from_a_burn_loader_on_data_sorted_by_class() {
    let (_, folder) = in_folder(2, |group, folder| {
        let mut sorted = Vec::from_iter(0..400);
        sorted.sort_by_key(|&item| noise(item as u64, 1)[0] > 0.0);
        let train = DataLoaderBuilder::new(ExampleBatcher)
            .batch_size(20)
            .shuffle(1);
        let training =
            training(folder, train.build(dataset(sorted)), loader(1000..1200, 50)).num_epochs(10);
        let learner = Learner::new(Noisy::new(0), burn::optim::AdamConfig::new().init(), 0.02);
        trained(across(group, folder, training).launch(learner));
    });
    // With one class on each rank, batch norm would subtract the very signal.
    let accuracy = logged(folder.path(), "Accuracy");
    assert!(accuracy[9] > 85.0, "{accuracy:?}");
}

#[test]
fn gradient_checkpointing_changes_no_weight() {
    let (results, _) = in_folder(2, |group, folder| {
        let training = across(
            group,
            folder,
            training(folder, loader(0..4, 1), loader(0..4, 2)),
        );
        let model = Classifier::new(
            Kind::Mlp,
            0,
            &group.device().autodiff().gradient_checkpointing(),
        );
        weights(&trained(
            training.with_sharding(Sharding::Slices).launch(sgd(model)),
        ))
    });
    assert_close(
        &unanimous(results),
        &one_process([vec![vec![0, 2]], vec![vec![1, 3]]], |_| 0.1),
        TOLERANCE,
    );
}

#[test]
fn samplers_that_differ_are_an_error_on_every_rank() {
    let (errors, _) = in_folder(2, |group, folder| {
        let train =
            SampledLoader::new(dataset(0..8), ExampleBatcher, 2, group.rank() as u64).build(group);
        across(group, folder, training(folder, train, loader(0..4, 2)))
            .launch(sgd(mlp()))
            .error
            .unwrap()
            .to_string()
    });
    assert!(
        errors
            .iter()
            .all(|error| error.contains("training loaders differ")),
        "{errors:?}"
    );
}

#[test]
fn interleaving_a_shuffled_loader_uses_every_item_once_in_each_epoch() {
    let (batches, _) = in_folder(2, |group, folder| {
        let train = DataLoaderBuilder::new(ExampleBatcher)
            .batch_size(2)
            .shuffle(5)
            .build(dataset(0..10));
        let training = across(
            group,
            folder,
            training(folder, train, loader(0..4, 2)).num_epochs(3),
        );
        trained(
            training
                .with_sharding(Sharding::Interleaved)
                .launch(sgd(Spy::new())),
        )
        .batches()
    });
    for (first, second) in batches[0].chunks(3).zip(batches[1].chunks(3)) {
        // Of five batches the second rank has two, and then replays one.
        let mut items = [first, &second[..2]].concat().concat();
        items.sort();
        assert_eq!(items, Vec::from_iter(0..10));
    }
}

#[test]
fn shards_stay_whole_when_the_only_one_of_another_length_is_lost() {
    let folder = tempfile::TempDir::new().unwrap();
    let path = folder.path().to_owned();
    let recovering = |config: GroupConfig| config.with_min_ranks(2);
    let batches = on_threads_with(3, recovering, move |group| {
        let rank = group.rank();
        let train = loader(10 * rank..10 * rank + [4, 4, 3][rank], 2);
        let training = across(
            &group,
            &path,
            training(&path, train, loader(0..4, 2)).num_epochs(2),
        );
        let training = training.with_batch_weight(move |_| {
            assert_ne!(rank, 2, "this rank is meant to fail");
            1.0
        });
        let launch = AssertUnwindSafe(|| trained(training.launch(sgd(Spy::new()))).batches());
        catch_unwind(launch).ok()
    });
    let twice = |own: usize| {
        Some(
            [[own, own + 1], [own + 2, own + 3]]
                .repeat(2)
                .into_iter()
                .map(Vec::from)
                .collect(),
        )
    };
    assert_eq!(batches, [twice(0), twice(10), None]);
}
