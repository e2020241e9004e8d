//! The loader of a custom loop.

use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::{Dataset, DatasetError};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_ddp::{Batch, CheckpointConfig, Position, SampledLoader, Sampler, StepLoader};

use crate::common::models::dataset;
use crate::common::{Job, eventually, numbers, on_threads};
use crate::layers::{straight, wrapped};

/// Notes each batch, and the thread that made it.
#[derive(Clone, Default)]
struct Noting(Arc<Mutex<Vec<ThreadId>>>);

impl Batcher<usize, Vec<usize>> for Noting {
    fn batch(&self, items: Vec<usize>, _: &Device) -> Vec<usize> {
        self.0.lock().unwrap().push(thread::current().id());
        items
    }
}

fn contents<T>(batch: Batch<T>) -> (f64, Option<T>) {
    (batch.weight(), batch.into_item())
}

#[test]
fn a_step_has_the_same_items_however_it_is_cut() {
    let steps = |ranks, batch_size, micro_batches| {
        let all = on_threads(ranks, move |group| {
            let source = SampledLoader::new(dataset(0..21), Noting::default(), batch_size, 3);
            let (ddp, mut loader) = (wrapped(&group, 1).0, StepLoader::new(source, micro_batches));
            let mut position = Position::default();
            [(); 7].map(|()| {
                let batches;
                (batches, position) = loader.load(&ddp, position).unwrap();
                let counted = batches.into_iter().filter(|it| it.weight() > 0.0);
                Vec::from_iter(counted.flat_map(|it| it.into_item().unwrap()))
            })
        });
        Vec::from_iter((0..7).map(|step| {
            let mut items = Vec::from_iter(all.iter().flat_map(|rank| rank[step].clone()));
            items.sort();
            items
        }))
    };
    let whole = steps(1, 8, 1);
    assert_eq!(
        Vec::from_iter(whole.iter().map(Vec::len)),
        [8, 8, 5, 8, 8, 5, 8]
    );
    assert_eq!(steps(2, 4, 1), whole);
    assert_eq!(steps(4, 1, 2), whole);
    assert_eq!(steps(1, 1, 8), whole);
}

#[test]
fn workers_load_ahead_and_any_position_gives_its_own_batch() {
    Job::new().run(2, |group| {
        let (noting, ddp) = (Noting::default(), wrapped(&group, 1).0);
        let source = SampledLoader::new(dataset(0..401), noting.clone(), 2, 3);
        let mut loader = StepLoader::new(source.with_workers(2), 1);
        let mut load = |position| {
            let (batches, next) = loader.load(&ddp, position).unwrap();
            let expected = Sampler::shuffled(401, 2, 3).batch_at(&group, position);
            let batches = Vec::from_iter(batches.into_iter().map(contents));
            assert_eq!((batches, next), (vec![contents(expected.0)], expected.1));
            next
        };
        let middle = (0..40).fold(Position::default(), |position, _| load(position));
        eventually("batches are loaded ahead", || {
            noting.0.lock().unwrap().len() == 44
        });
        assert_ne!(noting.0.lock().unwrap()[43], thread::current().id());
        // Again, as after a failed step; back, as after a resume; and on into the next epoch.
        let _ = [middle, middle, Position::default()].map(&mut load);
        assert_eq!((0..70).fold(middle, |position, _| load(position)).epoch, 1);
    });
}

struct Noisy;

impl Batcher<usize, (Vec<usize>, f64)> for Noisy {
    fn batch(&self, items: Vec<usize>, device: &Device) -> (Vec<usize>, f64) {
        (items, draw(device))
    }
}

fn draw(device: &Device) -> f64 {
    numbers(Tensor::<1>::random([1], Distribution::Default, device))[0]
}

#[test]
fn a_resumed_loop_gets_the_same_items_and_random_numbers() {
    let job = Job::new();
    let run = |name: &str, steps| {
        let config = CheckpointConfig::new(job.folder().join(name));
        job.run(2, |group| {
            group.device().seed(1);
            let ((mut ddp, mut model), mut position) = (wrapped(&group, 1), Position::default());
            ddp.resume(config, &mut model, &mut [&mut position])
                .unwrap();
            let mut loader = StepLoader::new(SampledLoader::new(dataset(0..28), Noisy, 2, 3), 2);
            let mut seen = Vec::new();
            while ddp.steps() < steps {
                let (batches, next) = loader.load(&ddp, position).unwrap();
                seen.push((Vec::new(), draw(&group.device())));
                let step = ddp.step_with(&mut model, batches, |model, batch| {
                    (straight(model, &batch.0), batch)
                });
                seen.extend(step.unwrap().1.into_iter().map(|it| it.0));
                position = next;
            }
            ddp.save(&model, &mut [&mut position]).unwrap();
            seen
        })
    };
    let (whole, first, rest) = (run("whole", 6), run("parts", 2), run("parts", 6));
    for rank in 0..2 {
        assert_eq!([&first[rank][..], &rest[rank]].concat(), whole[rank]);
    }
    let mut draws = Vec::from_iter(whole.iter().flatten().map(|it| it.1.to_bits()));
    draws.sort();
    assert!(
        draws.windows(2).all(|it| it[0] != it[1]),
        "a stream repeats"
    );
}

struct Unreadable(usize);

impl Dataset<usize> for Unreadable {
    fn get(&self, index: usize) -> Result<usize, DatasetError> {
        match index {
            0 => Err(DatasetError::new(std::io::Error::other("a bad sector"))),
            _ => Ok(index),
        }
    }

    fn len(&self) -> usize {
        self.0
    }
}

#[test]
fn data_that_cannot_be_loaded_fails_all_ranks_with_its_reason() {
    for (len, reason) in [(8, "a bad sector"), (0, "the data set is empty")] {
        on_threads(2, move |group| {
            let (mut ddp, mut model) = wrapped(&group, 1);
            crate::common::pass_barrier(&group);
            let source = SampledLoader::new(Unreadable(len), Noting::default(), 4, 0);
            let loaded = StepLoader::new(source, 1).load(&ddp, Position::default());
            let step = loaded.and_then(|(batches, _)| {
                ddp.step_with(&mut model, batches, |it, items| (straight(it, &items), ()))
            });
            let error = step.unwrap_err().to_string();
            assert!(error.contains("cannot load its batch") && error.contains(reason));
        });
    }
}
