//! What stops one rank stops all, at the same step.

use std::io;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataset::{Dataset, DatasetError};
use burn::optim::SgdConfig;
use burn::train::logger::TrainingProgressLogger;
use burn::train::metric::LossMetric;
use burn::train::metric::store::{Aggregate, Direction, EventStoreClient, Split};
use burn::train::{
    EarlyStoppingStrategy, Interrupter, Learner, MetricEarlyStoppingStrategy, StoppingCondition,
};

use crate::common::models::{ExampleBatcher, loader};
use crate::common::{Job, unanimous, weights};
use crate::models::Spy;
use crate::{Loader, across, in_folder, sgd, trained, training};

#[test]
fn an_interrupt_on_one_rank() {
    for ranks in [2, 3] {
        let (results, _) = in_folder(ranks, |group, folder| {
            let training = training(folder, loader(0..60, 2), loader(0..4, 2)).num_epochs(3);
            let (interrupter, spy, rank) = (training.interrupter(), Spy::new(), group.rank());
            let seen = spy.batches.clone();
            let interrupt_before_the_fifth = move |_: &_| {
                if rank == 1 && seen.lock().unwrap().len() == 4 {
                    interrupter.stop(Some("enough"));
                }
                1.0
            };
            let result = across(group, folder, training)
                .with_batch_weight(interrupt_before_the_fifth)
                .launch(sgd(spy));
            assert!(
                result
                    .interrupted
                    .unwrap()
                    .reason
                    .unwrap()
                    .contains("enough")
            );
            (result.model.batches().len(), weights(&result.model))
        });
        assert_eq!(unanimous(results).0, 4);
    }
}

/// 24 items, of which one cannot be read.
pub fn broken_at(item: usize) -> Loader {
    struct Broken(usize);
    impl Dataset<usize> for Broken {
        fn get(&self, index: usize) -> Result<usize, DatasetError> {
            match index == self.0 {
                true => Err(DatasetError::new(io::Error::other("a torn file"))),
                false => Ok(index),
            }
        }
        fn len(&self) -> usize {
            24
        }
    }
    DataLoaderBuilder::new(ExampleBatcher)
        .batch_size(2)
        .build(Broken(item))
}

#[test]
fn a_data_error_on_one_rank() {
    // Item 21 is in the last rank's fifth batch of 2 ranks, and its third of 3.
    for (ranks, in_training, steps) in [(2, true, 4), (3, true, 2), (2, false, 6), (3, false, 4)] {
        let (results, _) = in_folder(ranks, move |group, folder| {
            let [train, valid] =
                [in_training, !in_training].map(|broken| broken_at(if broken { 21 } else { 99 }));
            let result = across(group, folder, training(folder, train, valid).num_epochs(2))
                .with_sharding(burn_ddp::Sharding::Slices)
                .launch(sgd(Spy::new()));
            let error = result.error.unwrap().to_string();
            assert!(error.contains("a torn file"), "{error}");
            assert!(
                group.rank() + 1 == ranks || error.contains(&format!("rank {}", ranks - 1)),
                "{error}"
            );
            (result.model.batches().len(), weights(&result.model))
        });
        assert_eq!(unanimous(results).0, steps);
    }
}

#[test]
fn early_stopping_that_only_one_rank_wants() {
    #[derive(Clone)]
    struct After(usize);
    impl EarlyStoppingStrategy for After {
        fn should_stop(&mut self, epoch: usize, _: &EventStoreClient) -> bool {
            epoch >= self.0
        }
    }
    let (steps, _) = in_folder(3, |group, folder| {
        let training = training(folder, loader(0..6, 2), loader(0..4, 2)).num_epochs(9);
        let training = training.early_stopping(After([9, 2, 9][group.rank()]));
        trained(across(group, folder, training).launch(sgd(Spy::new())))
            .batches()
            .len()
    });
    assert_eq!(steps, [2, 2, 2]);
}

#[test]
fn early_stopping_on_the_whole_sets_loss() {
    let (steps, _) = in_folder(2, |group, folder| {
        let patience = StoppingCondition::NoImprovementSince { n_epochs: 2 };
        let strategy = MetricEarlyStoppingStrategy::new(
            &LossMetric::new(),
            Aggregate::Mean,
            Direction::Lowest,
            Split::Valid,
            patience,
        );
        let training = training(folder, loader(0..4, 2), loader(0..5, 2))
            .num_epochs(9)
            .early_stopping(strategy);
        let idle = Learner::new(Spy::new(), SgdConfig::new().init(), 0.0);
        trained(across(group, folder, training).launch(idle))
            .batches()
            .len()
    });
    assert_eq!(steps, [3, 3]);
}

#[test]
fn a_reason_that_the_dashboard_clears_as_it_closes_is_still_in_the_result() {
    in_folder(2, |group, folder| {
        let training = training(folder, loader(0..8, 2), loader(0..4, 2));
        let interrupter = training.interrupter();
        let training = training.with_progress_logger(ClearsAtTheEnd(interrupter.clone()));
        if group.rank() == 0 {
            interrupter.stop(Some("enough"));
        }
        let result = across(group, folder, training).launch(sgd(Spy::new()));
        assert!(
            result
                .interrupted
                .unwrap()
                .reason
                .unwrap()
                .contains("enough")
        );
    });
}

/// Does what Burn's dashboard does.
struct ClearsAtTheEnd(Interrupter);

impl TrainingProgressLogger for ClearsAtTheEnd {
    fn start(&mut self, _: usize, _: usize, _: Option<usize>, _: Option<&str>) {}
    fn update_epoch(&mut self, _: usize) {}
    fn start_split(&mut self, _: &str, _: usize) {}
    fn update_split(&mut self, _: usize) {}
    fn end_split(&mut self) {}
    fn log_event_training(&mut self, _: String) {}
    fn end(&mut self) {
        self.0.reset();
    }
}

#[test]
fn the_rank_that_died_is_named_first() {
    let job = Job::new();
    let endings = job.try_run(2, |group| {
        let training = training(job.folder(), loader(0..8, 2), loader(0..4, 2));
        let rank = group.rank();
        let die = move |_: &_| {
            if rank == 0 {
                std::process::exit(1)
            } else {
                1.0
            }
        };
        let result = across(&group, job.folder(), training)
            .with_batch_weight(die)
            .launch(sgd(Spy::new()));
        result.error.unwrap().to_string()
    });
    let error = endings[1].result.clone().unwrap();
    assert!(
        error.starts_with("training worker on device 0 failed: rank 0"),
        "{error}"
    );
}
