//! Buckets travel while backward runs. These tests go by the order of events, never by time.

use std::sync::{Arc, OnceLock};

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::{Ddp, DdpConfig, GradBucket, ProcessGroup, Reduction};

use crate::at_each_size;
use crate::case::{batch, items};
use crate::common::{Spy, on_backward, on_threads};
use crate::hooks::Hook;
use crate::layers::{LAYER_BYTES, Layers, backward, inputs, layers, straight, through, wrapped};

const LAYERS: usize = 12;

struct Watched {
    ddp: Ddp,
    model: Layers,
    spy: Arc<Spy>,
    rank: usize,
}

impl Watched {
    fn new(group: ProcessGroup) -> Self {
        let (group, spy) = Spy::on(group);
        let (ddp, model) = wrapped(&group, LAYERS);
        let rank = group.rank();
        Self {
            ddp,
            model,
            spy,
            rank,
        }
    }

    /// Takes a step along `route`. Backward stands still before its first layer, where the first
    /// bucket must complete and all but `late` must have been launched. Returns how many there are.
    fn step(&mut self, route: &[usize], late: usize) -> usize {
        let seen = Arc::new(OnceLock::new());
        let (spy, note) = (self.spy.clone(), seen.clone());
        let look = move || note.set((spy.launched(), spy.first_completes())).unwrap();
        let body = |model: &Layers, items: Vec<usize>| -> GradientsParams {
            let x = through(model, [route[0]], inputs(model, &items));
            let rest = route[1..].iter().copied();
            backward(model, through(model, rest, on_backward(x, look)))
        };
        let batch = batch(items(0, self.rank));
        self.ddp.step_on(&mut self.model, batch, body).unwrap();

        let (launched, first_completed) = *seen.get().unwrap();
        let buckets = self.spy.launched();
        assert!(buckets >= 8, "only {buckets} buckets");
        assert!(
            launched + late >= buckets,
            "only {launched} of {buckets} buckets were launched before the first layer's backward"
        );
        assert!(first_completed, "the first bucket waited for backward");
        self.spy.reset();
        buckets
    }
}

fn overlaps_from_the_first_step(route: Vec<usize>) {
    at_each_size(move |group| {
        let mut watched = Watched::new(group);
        watched.step(&route, 2);
        watched.step(&route, 2);
    });
}

#[test]
fn buckets_travel_before_the_first_layers_backward() {
    overlaps_from_the_first_step((0..LAYERS).collect());
}

#[test]
fn also_when_fields_are_declared_against_their_order_of_use() {
    overlaps_from_the_first_step((0..LAYERS).rev().collect());
    overlaps_from_the_first_step((0..LAYERS).map(|index| index * 5 % LAYERS).collect());
}

#[test]
fn unused_layers_hold_no_bucket_up() {
    at_each_size(|group| {
        let mut watched = Watched::new(group);
        watched.step(&Vec::from_iter(0..LAYERS), 2);
        for step in 0..3 {
            // No rank uses the last layer, whose bucket goes first. Other gaps move around.
            let rank = watched.rank;
            let used = |layer: &usize| *layer < 2 || !(layer + rank + step).is_multiple_of(3);
            watched.step(&Vec::from_iter((0..LAYERS - 1).filter(used)), 2);
        }
    });
}

#[test]
fn layers_that_the_first_step_did_not_use_overlap_once_they_have_been_seen() {
    at_each_size(|group| {
        let mut watched = Watched::new(group);
        watched.step(&Vec::from_iter(0..LAYERS / 2), LAYERS);
        watched.step(&Vec::from_iter(0..LAYERS), LAYERS);
        watched.step(&Vec::from_iter(0..LAYERS), 2);
    });
}

#[test]
fn accumulation_communicates_once_and_still_overlaps() {
    at_each_size(|group| {
        let mut watched = Watched::new(group.clone());
        let buckets = watched.step(&Vec::from_iter(0..LAYERS), 2);
        for _ in 0..2 {
            let sent = group.bytes_sent();
            for micro_batch in 1..3 {
                let batch = batch(items(micro_batch, group.rank()));
                let Watched { ddp, model, .. } = &mut watched;
                ddp.accumulate(model, batch, |model, items| straight(model, &items))
                    .unwrap();
            }
            assert_eq!(group.bytes_sent(), sent);
            assert_eq!(watched.step(&Vec::from_iter(0..LAYERS), 2), buckets);
        }
    });
}

#[test]
fn a_hook_does_not_cost_the_overlap() {
    at_each_size(|group| {
        let mut watched = Watched::new(group);
        watched.ddp.set_hook(Hook(|bucket: GradBucket| {
            Reduction::Sum(bucket.into_tensor())
        }));
        watched.step(&Vec::from_iter(0..LAYERS), 2);
    });
}

#[test]
fn a_tape_that_is_far_deeper_than_the_ladder_before_the_first_trained_layer_still_overlaps() {
    // One for each weight, and one for five biases.
    const BUCKETS: usize = LAYERS + LAYERS.div_ceil(5);
    on_threads(2, |group| {
        let (group, spy) = Spy::on(group);
        let device = group.device().autodiff();
        let model = (
            layers(1200, 1, &device).no_grad(),
            layers(LAYERS, 0, &device),
        );
        let config = DdpConfig::new().with_bucket_bytes(LAYER_BYTES);
        let (mut ddp, mut model) = Ddp::new(&group, model, config).unwrap();
        let watcher = spy.clone();
        let look = move || assert!(watcher.launched() + 2 >= BUCKETS, "{}", watcher.launched());
        let body = |(frozen, trained): &(Layers, Layers)| {
            let augmented = (0..800).fold(inputs(trained, &[group.rank()]), |x, _| -x);
            let x = through(trained, [0], through(frozen, 0..frozen.len(), augmented));
            backward(trained, through(trained, 1..LAYERS, on_backward(x, look)))
        };
        ddp.step(&mut model, body).unwrap();
        assert_eq!(spy.launched(), BUCKETS);
    });
}
