//! What a `TrainStep` does to its gradients counts as it does in plain Burn.

use crate::common::{Job, Spy};
use crate::jobs::{Edit, Seed, Setup, Source};
use crate::random_jobs::check;
use crate::{common, in_folder};

const SOURCES: [Source; 3] = [
    Source::Burn {
        workers: 0,
        seed: Seed::None,
    },
    Source::Sampled { workers: 0 },
    Source::OwnShards,
];

fn accumulating(source: Source, edit: Edit) -> Setup {
    Setup {
        source,
        edit,
        accumulation: 3,
        ..Setup::default()
    }
}

#[test]
fn each_edit_equals_plain_burn_with_accumulation() {
    for (source, ranks) in SOURCES.into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
        let edits = [
            Edit::None,
            Edit::Clamp,
            Edit::ClipOver(1.2),
            Edit::DropAt(7),
        ];
        let weights = edits.map(|edit| check(accumulating(source, edit), ranks, None));
        assert!(
            weights[1..].iter().all(|it| *it != weights[0]),
            "an edit never struck"
        );
    }
}

#[test]
fn a_step_that_edits_nothing_exchanges_once_and_one_that_edits_in_each_micro_batch() {
    // Two epochs of two steps. Burn's loader has its first micro-batch tried apart.
    for (source, edit, exchanges) in [
        (SOURCES[1], Edit::None, 4),
        (SOURCES[0], Edit::None, 5),
        (SOURCES[0], Edit::Clamp, 12),
    ] {
        in_folder(2, move |group, folder| {
            let (group, spy) = Spy::on(group.clone());
            accumulating(source, edit).play(&group, folder, 0, usize::MAX);
            assert_eq!(spy.launched(), exchanges, "{source:?}, {edit:?}");
        });
    }
}

#[test]
fn a_late_edit_on_batches_that_cannot_be_had_again_is_owned_up_to() {
    let job = Job::new();
    let endings = job.try_run(2, |group| {
        let late = crate::models::Spy::doubling_at(10);
        let loaders = [100 * group.rank()..100 * group.rank() + 12, 0..4];
        let [train, valid] = loaders.map(|items| common::models::loader(items, 2));
        let training = crate::training(job.folder(), train, valid).grads_accumulation(3);
        let training = crate::across(&group, job.folder(), training);
        crate::trained(
            training
                .with_sharding(burn_ddp::Sharding::AlreadySharded)
                .launch(crate::sgd(late)),
        );
    });
    let output = &endings[0].output;
    assert_eq!(
        output.matches("Step 2 has edited each rank's own").count(),
        1,
        "{output}"
    );
}
