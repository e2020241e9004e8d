//! One dashboard, one set of files, and warnings that reach the terminal.

use std::fs;

use burn::train::SupervisedTraining;
use burn::train::metric::{AurocMetric, ClassReduction, LossMetric};

use crate::common::Job;
use crate::common::models::loader;
use crate::models::Spy;
use crate::{across, in_folder, mlp, sgd, trained, training};

#[test]
fn only_the_first_rank_shows_and_writes() {
    let job = Job::new();
    let folder = |rank: usize| job.folder().join(format!("rank {rank}"));
    let endings = job.try_run(3, |group| {
        let folder = folder(group.rank());
        let training = SupervisedTraining::new(&folder, loader(0..12, 2), loader(0..30, 2))
            .metrics((LossMetric::new(),))
            .metric_valid_numeric(AurocMetric::multiclass(ClassReduction::Macro))
            .num_epochs(2)
            .summary();
        trained(across(&group, &folder, training).launch(sgd(mlp())));
    });
    for (rank, ending) in endings.iter().enumerate() {
        assert!(ending.result.is_some(), "{}", ending.output);
        for shown in ["Learner Summary", "cannot be merged"] {
            assert_eq!(
                ending.output.matches(shown).count(),
                usize::from(rank == 0),
                "{}",
                ending.output
            );
        }
        assert_eq!(folder(rank).exists(), rank == 0);
    }
    let files =
        ["model-2.bpk", "optim-2.bpk", "scheduler-2.bpk"].map(|name| format!("checkpoint/{name}"));
    for file in files
        .iter()
        .map(String::as_str)
        .chain(["valid/epoch-2/Loss.log", "train/epoch-1/Loss.log"])
    {
        assert!(folder(0).join(file).is_file(), "{file} is missing");
    }
    assert!(
        fs::read_to_string(folder(0).join("experiment.log"))
            .unwrap()
            .contains("cannot be merged")
    );
}

#[test]
fn a_folder_that_cannot_be_written_fails_every_rank_before_training() {
    let (errors, _) = in_folder(2, |group, folder| {
        let file = folder.join(format!("file {}", group.rank()));
        fs::write(&file, []).unwrap();
        let training = training(&file, loader(0..4, 2), loader(0..4, 2));
        let result = across(group, &file, training).launch(sgd(Spy::new()));
        assert!(result.model.batches().is_empty());
        result.error.unwrap().to_string()
    });
    assert!(
        errors.iter().all(|error| error.contains("file 0")),
        "{errors:?}"
    );
}
