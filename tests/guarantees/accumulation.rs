//! Several micro-batches in one step. See also `overlap` and `clipping`.

use burn_ddp::Batch;

use crate::at_each_size;
use crate::case::{Case, TOLERANCE, batch, items, union};
use crate::common::{assert_close, gradients};
use crate::layers::{Layers, layers, routed, straight, wrapped};

fn case() -> Case<Layers> {
    Case::new(|seed, device| layers(3, seed, device), straight)
}

#[test]
fn ranks_may_have_different_numbers_of_micro_batches() {
    let case = case().with_batches(|step, rank| {
        let micro_batch = |index| batch(items(10 * step + index, rank + index % 2));
        (0..=(step + rank) % 3).map(micro_batch).collect()
    });
    case.check();
}

#[test]
fn a_parameter_used_only_in_an_earlier_micro_batch_is_averaged_too() {
    let body = |model: &Layers, items: &[usize]| routed(model, items, |item| vec![item % 2]);
    let case =
        Case::new(|seed, device| layers(2, seed, device), body).with_batches(|step, rank| {
            let first = 100 * step + 10 * rank;
            vec![batch(vec![first, first + 2]), batch(vec![first + 1])]
        });
    assert_eq!(case.check().gradients[0].len(), 4);
}

#[test]
fn the_last_micro_batch_may_be_missing_on_some_ranks_or_on_all() {
    for idle in [Batch::empty(), Batch::new(vec![999], 0.0)] {
        let case = case().with_batches(move |step, rank| {
            let last = match (step + rank) % 2 == 0 || step == 2 {
                true => idle.clone(),
                false => batch(items(step + 50, rank)),
            };
            vec![batch(items(step, rank)), last]
        });
        case.check();
    }
}

#[test]
fn earlier_micro_batches_see_local_gradients_and_the_last_sees_the_total() {
    at_each_size(|group| {
        let (mut ddp, mut model) = wrapped(&group, 3);
        let (rank, ranks) = (group.rank(), group.world_size());
        let plain = model.clone();
        let expect = |items: &[usize]| gradients(&plain, &straight(&plain, items));
        let expected = [
            expect(&items(0, rank)),
            expect(&items(1, rank)),
            expect(&[union(0, ranks), union(1, ranks), union(2, ranks)].concat()),
        ];
        let body = |model: &Layers, index: usize| {
            let grads = straight(model, &items(index, rank));
            assert_close(&gradients(model, &grads), &expected[index], TOLERANCE);
            grads
        };
        let micro_batch = |index| batch(items(index, rank)).map(|_| index);
        ddp.accumulate(&mut model, micro_batch(0), body).unwrap();
        ddp.accumulate(&mut model, micro_batch(1), body).unwrap();
        ddp.step_on(&mut model, micro_batch(2), body).unwrap();
    });
}
