//! Parameters that some ranks, or all, do not use. See also `overlap`.

use burn::optim::{AdamWConfig, GradientsParams};

use crate::at_each_size;
use crate::case::{Case, batch, items, rank_of, step_of};
use crate::common::{device, weights};
use crate::layers::{Layers, backward, inputs, layers, routed, through, wrapped};

fn case(route: fn(usize) -> Vec<usize>) -> Case<Layers> {
    let backward = move |model: &Layers, items: &[usize]| routed(model, items, route);
    Case::new(|seed, device| layers(4, seed, device), backward)
}

#[test]
fn weight_decay_leaves_alone_what_no_rank_used() {
    // Layer 1 is used by rank 0 only, and layers 2 and 3 by none.
    let mut case = case(|item| {
        if rank_of(item) == 0 {
            vec![0, 1]
        } else {
            vec![0]
        }
    });
    case.optimizer = || AdamWConfig::new().with_weight_decay(0.5).init();
    case.tolerance = 1e-4;
    let (start, end) = (weights(&layers(4, 0, &device())), case.check().weights);
    assert_ne!(end["1.weight"], start["1.weight"]);
    assert_eq!(end["2.weight"], start["2.weight"]);
}

#[test]
fn the_set_and_the_order_may_change_with_each_step_and_rank() {
    let mut case = case(|item| {
        let (step, rank) = (step_of(item), rank_of(item));
        Vec::from_iter((0..=(step + rank) % 3).map(|hop| (step + hop * (rank + 1)) % 4))
    });
    case.steps = 8;
    case.check();
}

#[test]
fn a_layer_whose_output_the_loss_ignores_gets_no_gradient() {
    let body = |model: &Layers, items: &[usize]| {
        let x = through(model, [0], inputs(model, items));
        let _ignored = through(model, [1, 2], x.clone());
        let output = through(model, [2], x);
        let _also_ignored = through(model, [0, 3], output.clone());
        backward(model, output)
    };
    let trace = Case::new(|seed, device| layers(4, seed, device), body).check();
    assert_eq!(trace.gradients[0].len(), 4);
}

#[test]
fn a_rank_whose_loss_reaches_no_parameter_still_takes_part() {
    let body = |model: &Layers, items: &[usize]| {
        let skips = |item: usize| (rank_of(item) + step_of(item)).is_multiple_of(2);
        match items.iter().all(|&item| skips(item)) {
            true => GradientsParams::new(),
            false => routed(
                model,
                items,
                |item| if skips(item) { vec![] } else { vec![0, 1] },
            ),
        }
    };
    Case::new(|seed, device| layers(2, seed, device), body).check();
}

#[test]
fn they_cost_no_extra_message() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrapped(&group, 4);
        let mut cost = |route: Vec<usize>| {
            let before = group.bytes_sent();
            let body = |model: &Layers, items: Vec<usize>| routed(model, &items, |_| route.clone());
            ddp.step_on(&mut model, batch(items(0, group.rank())), body)
                .unwrap();
            group.bytes_sent() - before
        };
        cost(vec![0, 1, 2, 3]);
        let with_all_used = cost(vec![0, 1, 2, 3]);
        assert!(with_all_used > 0);
        assert_eq!(cost(vec![0, 1]), with_all_used);
        assert_eq!(cost(vec![group.rank()]), with_all_used);
    });
}
