//! Random Learner jobs, against plain Burn on the union of their batches and against unbroken runs.

use std::path::Path;

use burn_ddp::Shard;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

use crate::common::{Values, assert_close, on_threads, unanimous};
use crate::jobs::{Edit, Seed, Setup, Source, Steps, logs, unite};

/// After so many steps the job stops, and goes on with so many ranks.
type Break = (usize, usize);

/// Returns the steps, the weights, and whether it was interrupted.
fn run(
    setup: Setup,
    folder: &Path,
    (ranks, run): (usize, u64),
    steps: usize,
) -> (Steps, Values, bool) {
    let folder = folder.to_owned();
    let outcomes = on_threads(ranks, move |group| setup.play(&group, &folder, run, steps));
    let ends = outcomes
        .iter()
        .map(|it| (it.weights.clone(), it.was_interrupted));
    let (weights, was_interrupted) = unanimous(ends.collect());
    (unite(&outcomes), weights, was_interrupted)
}

/// Checks that each epoch has every item once, and returns its batches.
fn into_epochs(setup: Setup, steps: Steps) -> Vec<Vec<Vec<usize>>> {
    let (mut epochs, mut batches) = (Vec::new(), Vec::new());
    for step in steps {
        batches.extend(step);
        let mut items = batches.concat();
        if items.len() >= setup.items {
            items.sort();
            assert_eq!(items, Vec::from_iter(1..=setup.items));
            epochs.push(std::mem::take(&mut batches));
        }
    }
    assert_eq!(batches, [[0]; 0], "an epoch is unfinished");
    epochs
}

/// Returns the weights.
pub fn check(setup: Setup, ranks: usize, stop: Option<Break>) -> Values {
    let [ours, plain] = [(); 2].map(|()| TempDir::new().unwrap());
    let first_steps = stop.map_or(usize::MAX, |it| it.0);
    let (mut steps, mut weights, was_interrupted) =
        run(setup, ours.path(), (ranks, 0), first_steps);
    assert_eq!(was_interrupted, steps.len() == first_steps);
    if let Some((_, later_ranks)) = stop {
        // Alone, a loader is left as it is, and has to keep its seed.
        let reseeded = u64::from(ranks > 1);
        let rest = run(setup, ours.path(), (later_ranks, reseeded), usize::MAX);
        assert!(!rest.2);
        steps.extend(rest.0);
        weights = rest.1;
    }
    let epochs = into_epochs(setup, steps);
    assert_close(&weights, &setup.plain(plain.path(), epochs.clone()), 2e-4);

    let (ours, plain) = (logs(ours.path()), logs(plain.path()));
    assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(plain.keys()));
    for (path, values) in &plain {
        let epoch = (1..)
            .zip(&epochs)
            .find(|it| *path == format!("train/epoch-{}/Loss.log", it.0));
        let expected = match epoch {
            // Plain Burn counts every batch's loss alike, however large the batch.
            Some((_, batches)) => {
                let rows = |item: &usize| if setup.is_weighted { 1 + item % 3 } else { 1 };
                let rows = Vec::from_iter(
                    batches
                        .iter()
                        .map(|it| it.iter().map(rows).sum::<usize>() as f64),
                );
                let sum: f64 = rows
                    .iter()
                    .zip(values)
                    .map(|(rows, loss)| rows * loss)
                    .sum();
                sum / rows.iter().sum::<f64>()
            }
            None => *values.last().unwrap(),
        };
        let found = *ours[path].last().unwrap();
        assert!(
            (found - expected).abs() <= 2e-4 * expected.abs(),
            "{path}: {found} for {expected}"
        );
    }
    weights
}

fn check_with_a_break(mut setup: Setup, ranks: usize, mut stop: Option<Break>) {
    setup.saves_steps |= stop.is_some();
    setup.began_alone = ranks == 1;
    // Shards belong to their ranks. And an order that one rank had alone cannot be shared by
    // ranks with other seeds, as the resumed run warns.
    let by_rank = matches!(
        setup.source,
        Source::Burn {
            seed: Seed::ByRank,
            ..
        }
    );
    if setup.source == Source::OwnShards || by_rank && ranks == 1 {
        stop = stop.map(|(steps, _)| (steps, ranks));
    }
    let weights = check(setup, ranks, stop);
    if stop.is_some_and(|it| it.1 == ranks) && !by_rank {
        let folder = TempDir::new().unwrap();
        assert_eq!(weights, run(setup, folder.path(), (ranks, 0), usize::MAX).1);
    }
}

fn source() -> impl Strategy<Value = Source> {
    let seed = prop_oneof![Just(Seed::None), Just(Seed::Same), Just(Seed::ByRank)];
    prop_oneof![
        4 => (0..4_usize, seed).prop_map(|(workers, seed)| Source::Burn { workers, seed }),
        2 => (0..3_usize).prop_map(|workers| Source::Sampled { workers }),
        1 => Just(Source::Stream(0)),
        1 => (1..60_usize).prop_map(Source::Stream),
        1 => Just(Source::OwnShards),
    ]
}

fn edit() -> impl Strategy<Value = Edit> {
    prop_oneof![
        Just(Edit::None),
        Just(Edit::Clamp),
        (0.5..3.0).prop_map(Edit::ClipOver),
        (0.8..3.0).prop_map(Edit::SkipOver),
        (3..20_usize).prop_map(Edit::DropAt),
    ]
}

prop_compose! {
    fn setup()(
        (source, edit) in (source(), edit()),
        (items, batch_size, accumulation) in (1..40_usize, 1..5_usize, 1..4_usize),
        (epochs, patience, valid_items) in (1..4_usize, 1..3_usize, 1..12_usize),
        [is_sorted, is_weighted, has_rankings, declares_merge, saves_steps] in any::<[bool; 5]>(),
    ) -> Setup {
        Setup {
            source, items, is_sorted, batch_size, accumulation, is_weighted, edit, has_rankings,
            declares_merge, epochs, patience, valid_items, saves_steps, began_alone: false, shard: None,
        }
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 100,
        cases: 40 * std::env::var("BURN_DDP_TEST_EFFORT").map_or(1, |text| text.parse().unwrap()),
        ..Config::default()
    })]

    #[test]
    fn any_job_equals_plain_burn(
        setup in setup(),
        ranks in 1..=4_usize,
        stop in proptest::option::of((1..8_usize, 1..=4_usize)),
    ) {
        check_with_a_break(setup, ranks, stop);
    }

    #[test]
    fn any_job_of_a_trainer_equals_plain_burn(
        mut setup in setup(),
        shard in prop_oneof![1 => Just(Shard::None), 2 => Just(Shard::Optimizer), 3 => Just(Shard::Full)],
        ranks in 1..=4_usize,
        stop in proptest::option::of((1..8_usize, 1..=4_usize)),
    ) {
        setup.shard = Some(shard);
        if shard != Shard::None {
            setup.edit = Edit::None;
        }
        check_with_a_break(setup, ranks, stop);
    }
}
