//! Random graphs, unused sets, micro-batches, bucket caps and world sizes against one process.

use std::sync::Arc;

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::{Batch, DdpConfig, Shard};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::case::{Case, batch, rank_of, step_of};
use crate::layers::{Layers, inputs, layers, loss};
use crate::sharding;

const LAYERS: usize = 5;
const STEPS: usize = 3;
const MAX_RANKS: usize = 4;

/// One more value in a graph. Its inputs count back from the newest, around the end.
#[derive(Clone, Debug)]
enum Op {
    Layer {
        layer: usize,
        input: usize,
    },
    /// Uses the weight without `Param::val`.
    Bypass {
        layer: usize,
        input: usize,
    },
    Product(usize, usize),
    Detached(usize),
}

/// What a rank does in a step.
#[derive(Clone, Debug)]
struct Work {
    /// The last value is the output, so earlier ones may be dead ends.
    graph: Vec<Op>,
    micro_batches: Vec<MicroBatch>,
}

#[derive(Clone, Debug)]
enum MicroBatch {
    Items(usize),
    Replay,
    Empty,
}

fn work() -> impl Strategy<Value = Work> {
    let (layer, input) = (0..LAYERS, prop_oneof![3 => Just(0), 1 => 0..8_usize]);
    let op = prop_oneof![
        24 => (layer.clone(), input.clone()).prop_map(|(layer, input)| Op::Layer { layer, input }),
        1 => (layer, input.clone()).prop_map(|(layer, input)| Op::Bypass { layer, input }),
        8 => (input.clone(), 0..8_usize).prop_map(|(left, right)| Op::Product(left, right)),
        1 => input.prop_map(Op::Detached),
    ];
    let micro_batch = prop_oneof![
        10 => (1..=3_usize).prop_map(MicroBatch::Items),
        1 => Just(MicroBatch::Replay),
        1 => Just(MicroBatch::Empty),
    ];
    (vec(op, 1..8), vec(micro_batch, 1..=3)).prop_map(|(graph, micro_batches)| Work {
        graph,
        micro_batches,
    })
}

fn output(model: &Layers, graph: &[Op], items: &[usize]) -> Tensor<2> {
    let mut values = vec![inputs(model, items)];
    for op in graph {
        let value = |back: usize| values[values.len() - 1 - back % values.len()].clone();
        values.push(match *op {
            Op::Layer { layer, input } => model[layer].forward(value(input)).tanh(),
            Op::Bypass { layer, input } => value(input).matmul(model[layer].weight.base()),
            Op::Product(left, right) => value(left) * (value(right) + 1.0),
            Op::Detached(input) => value(input).detach(),
        });
    }
    values.pop().unwrap()
}

/// The mean loss of `items`, each of which takes the graph of its step and rank.
fn loss_of(works: &[Work], model: &Layers, items: &[usize]) -> Tensor<1> {
    let of_a_rank = |items: &[usize]| {
        let work = &works[step_of(items[0]) * MAX_RANKS + rank_of(items[0])];
        output(model, &work.graph, items)
    };
    let by_rank = items.chunk_by(|a, b| rank_of(*a) == rank_of(*b));
    loss(Tensor::cat(by_rank.map(of_a_rank).collect(), 0))
}

fn batches_of(works: &[Work], step: usize, rank: usize) -> Vec<Batch<Vec<usize>>> {
    let kinds = works[step * MAX_RANKS + rank].micro_batches.iter();
    let micro_batch = |(index, kind): (usize, &MicroBatch)| {
        let first = 100 * step + 10 * rank + 3 * index;
        match kind {
            MicroBatch::Items(count) => batch(Vec::from_iter(first..first + count)),
            MicroBatch::Replay => Batch::new(vec![first], 0.0),
            MicroBatch::Empty => Batch::empty(),
        }
    };
    kinds.enumerate().map(micro_batch).collect()
}

fn check(ranks: usize, bucket_bytes: usize, works: Vec<Work>) {
    let graphs = works.clone();
    let body = move |model: &Layers, items: &[usize]| {
        let loss = loss_of(&graphs, model, items);
        match loss.is_tracked() {
            true => GradientsParams::from_grads(loss.backward(), model),
            false => GradientsParams::new(),
        }
    };
    let case = Case::new(|seed, device| layers(LAYERS, seed, device), body);
    let mut case = case.with_batches(move |step, rank| batches_of(&works, step, rank));
    case.config = DdpConfig::new().with_bucket_bytes(bucket_bytes);
    case.steps = STEPS;
    case.check_on(ranks);
}

fn check_trainer(ranks: usize, shard: Shard, shards_biases: bool, mut works: Vec<Work>) {
    // With no weight to read, a bypass is an error, which `sharding::refusals` checks.
    for op in works
        .iter_mut()
        .flat_map(|it| &mut it.graph)
        .filter(|_| shard == Shard::Full)
    {
        if let Op::Bypass { layer, input } = *op {
            *op = Op::Layer { layer, input };
        }
    }
    let graphs = works.clone();
    let loss = move |model: &Layers, items: &[usize]| loss_of(&graphs, model, items);
    let mut case = sharding::Case::new(|seed, _, device| layers(LAYERS, seed, device), loss);
    case.batches = Arc::new(move |step, rank| batches_of(&works, step, rank));
    if shards_biases {
        case.configure = |config| config.with_min_shard_bytes(0);
    }
    case.steps = STEPS;
    case.check_on(ranks, shard);
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 200,
        cases: 48 * std::env::var("BURN_DDP_TEST_EFFORT").map_or(1, |text| text.parse().unwrap()),
        ..Config::default()
    })]

    #[test]
    fn any_graph_equals_one_process(
        ranks in 1..=MAX_RANKS,
        bucket_bytes in 0..500_usize,
        works in vec(work(), STEPS * MAX_RANKS),
    ) {
        check(ranks, bucket_bytes, works);
    }

    #[test]
    fn any_graph_equals_one_process_however_it_is_sharded(
        ranks in 1..=MAX_RANKS,
        shards_biases in any::<bool>(),
        works in vec(work(), STEPS * MAX_RANKS),
    ) {
        for shard in sharding::MODES {
            check_trainer(ranks, shard, shards_biases, works.clone());
        }
    }
}
