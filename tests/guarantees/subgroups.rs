//! Parts of a group, and letting one rank of each host go first.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use burn::prelude::*;
use burn_ddp::ReduceOp;

use crate::SIZES;
use crate::case::{TOLERANCE, batch, items, union};
use crate::common::{assert_close, gradients, numbers, on_threads};
use crate::layers::{straight, wrapped};

#[test]
fn two_subgroups_train_apart_and_the_whole_group_still_works() {
    on_threads(5, |whole| {
        let lists: [&[usize]; 2] = [&[3, 0], &[1, 2, 4]];
        let parts = lists.map(|ranks| whole.subgroup(ranks).unwrap());
        let own = usize::from(lists[1].contains(&whole.rank()));
        assert!(parts[1 - own].is_none());
        let part = parts[own].as_ref().unwrap();
        assert_eq!(lists[own][part.rank()], whole.rank());

        let (mut ddp, mut model) = wrapped(part, 2);
        // They take different numbers of steps, so neither can be waiting for the other.
        for step in 0..=own {
            let batch = batch(items(step, part.rank()));
            let grads = ddp.step_on(&mut model, batch, |model, items| straight(model, &items));
            let expected = gradients(&model, &straight(&model, &union(step, lists[own].len())));
            assert_close(&gradients(&model, &grads.unwrap()), &expected, TOLERANCE);
        }
        let one = Tensor::<1>::ones([1], &whole.device());
        assert_eq!(
            numbers(whole.all_reduce(one, ReduceOp::Sum).unwrap()),
            [5.0]
        );
    });
}

#[test]
fn the_first_rank_of_a_host_finishes_before_the_others_begin() {
    for ranks in SIZES {
        let log = Arc::new(Mutex::new(Vec::new()));
        let found = on_threads(ranks, move |group| {
            let download = || {
                let found = !log.lock().unwrap().is_empty();
                if !found {
                    // Gives the others every chance to come too early.
                    std::thread::sleep(Duration::from_millis(50));
                    log.lock().unwrap().push(group.rank());
                }
                found
            };
            group.first_on_each_host(download).unwrap()
        });
        assert_eq!(found, Vec::from_iter((0..ranks).map(|rank| rank > 0)));
    }
}
