//! Tries a few batches, to find out whether neighbouring items are alike, as they are in a data set
//! that is sorted by class. Blocks of them would then teach a model something else than the loader's
//! own shuffled batches do.

use burn::train::{LearnerModel, TrainStep};
use serde::{Deserialize, Serialize};

use super::fingerprint::{by_gradients, by_targets, shows_targets};
use super::source::Source;
use super::survey::Kind;
use crate::comm::on_any_rank;
use crate::strategy::sharded::{Shards, lend};
use crate::tensor::Sketch;
use crate::{ProcessGroup, Result};

/// So many blocks are compared with so many of the loader's own batches.
pub(super) const BATCHES: usize = 16;

/// So many of the blocks are loaded twice, to see what chance alone changes.
const REPEATS: usize = 4;

/// Blocks of mixed data vary as the loader's own batches do. Those of one class vary about as many
/// times more as they have items.
const SORTED_RATIO: f32 = 4.0;

/// Differences below this share of the batches' variance are taken for rounding.
const NEGLIGIBLE: f32 = 1e-2;

/// What the trial has shown. It is the same on all ranks.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Trial {
    /// Whether blocks are far less mixed than the loader's own batches.
    pub(super) is_sorted: bool,
    /// Whether the ranks' loaders have no workers, and gave the same batches in the same order.
    pub(super) has_one_order: bool,
    /// Whether the ranks have different items at the same indices.
    pub(super) sets_differ: bool,
}

impl Trial {
    /// The loader's batches have `size` items. Every rank makes this call.
    pub(super) fn run<M: LearnerModel>(
        group: &ProcessGroup,
        source: &Source<<M as TrainStep>::Input>,
        size: usize,
        (model, shards): (&M, &mut Shards),
    ) -> Result<Self> {
        let inference = shows_targets::<M>().then(|| model.valid());
        let loader = source.for_trial(inference.is_none());
        let mut sketch = |load: &mut dyn FnMut() -> _| match &inference {
            Some(model) => lend(shards, model, |model| by_targets(group, model, load))?,
            None => lend(shards, model, |model| by_gradients(group, model, load))?,
        };
        // This rank's sketches, and the first rank's, by which all decide.
        let with_first = |own: Result<Vec<Sketch>>| -> Result<_> {
            let own = group.report(own)?;
            let mut first = own.clone();
            let peers = group.host().labelled("trial batches");
            peers.broadcast::<f32>(bytemuck::cast_slice_mut(&mut first), 0)?;
            Ok((own, first))
        };

        let blocks = source.len() / size;
        let count = blocks.min(BATCHES);
        let block = |index: usize| {
            let start = index * blocks / count * size;
            sketch(&mut || loader.slice(start, start + size).iter().next()?.ok())
        };
        let twice = (0..count).chain(0..count.min(REPEATS));
        let (own, first) = with_first(twice.map(block).collect())?;
        let (blocks, again) = first.split_at(count);
        let (of_blocks, noise) = (variance(blocks), gap(blocks, again));
        // So it is if the data set ignores its index. A pass on workers would then leave the ranks
        // at different places of its random stream, and hide that they draw the same items.
        if SORTED_RATIO * noise >= of_blocks {
            return Ok(Self::default());
        }
        let has_other_set =
            noise < NEGLIGIBLE * of_blocks && gap(blocks, &own) > NEGLIGIBLE * of_blocks;

        let mut pass = loader.iter();
        let batches = (0..count).map(|_| sketch(&mut || pass.next()?.ok()));
        let (own, batches) = with_first(batches.collect())?;
        let of_batches = variance(&batches);
        let has_other_order =
            source.kind() != Kind::OneThread || gap(&batches, &own) >= NEGLIGIBLE * of_batches;
        let [sets_differ, orders_differ] =
            on_any_rank(group.host(), "trial", [has_other_set, has_other_order])?;
        // A loader that does not shuffle has batches that are alike, but not like the whole set.
        let offset = Sketch::mean(blocks).distance(&Sketch::mean(&batches));
        Ok(Self {
            is_sorted: of_blocks > SORTED_RATIO * (of_batches + offset),
            has_one_order: !orders_differ,
            sets_differ,
        })
    }
}

fn variance(sketches: &[Sketch]) -> f32 {
    let mean = Sketch::mean(sketches);
    sketches.iter().map(|it| it.distance(&mean)).sum::<f32>() / sketches.len() as f32
}

/// The variance that the differences between two lists' pairs stand for.
fn gap(first: &[Sketch], second: &[Sketch]) -> f32 {
    let distances = first.iter().zip(second).map(|(a, b)| a.distance(b));
    distances.sum::<f32>() / (2 * first.len().min(second.len())) as f32
}
