//! Shards and reshuffles, as a pure function of seed and position.

use serde::{Deserialize, Serialize};

use super::DataOrder;
use super::batch::Origin;
use crate::support::{even_part, mix};
use crate::{Batch, ProcessGroup};

/// How far the whole group has come through the data. It means the same at any world size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Position {
    /// The number of finished epochs.
    pub epoch: usize,
    /// The number of items used in the epoch under way, by all ranks together.
    pub item: usize,
}

impl Position {
    /// The start of the epoch that follows `epoch` finished ones.
    pub fn at_epoch(epoch: usize) -> Self {
        Self { epoch, item: 0 }
    }
}

/// Deals out the indices of a data set: each one exactly once in an epoch, over all ranks.
///
/// All ranks get the same number of batches. The last ones may be short, and a rank that the data
/// does not reach replays an item at weight 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sampler {
    len: usize,
    batch_size: usize,
    seed: Option<u64>,
}

impl Sampler {
    /// Shuffles `len` items anew for each epoch, across ranks. `batch_size` is per rank, and
    /// 0 counts as 1. A step fails unless every rank uses the same three numbers.
    pub fn shuffled(len: usize, batch_size: usize, seed: u64) -> Self {
        Self {
            len,
            batch_size,
            seed: Some(seed),
        }
    }

    /// Like [`shuffled`](Self::shuffled), without shuffling.
    pub fn in_order(len: usize, batch_size: usize) -> Self {
        Self {
            len,
            batch_size,
            seed: None,
        }
    }

    /// This rank's batches of epoch number `epoch`, from 0.
    pub fn epoch(
        &self,
        group: &ProcessGroup,
        epoch: usize,
    ) -> impl Iterator<Item = Batch<Vec<usize>>> + use<> {
        self.rest_of_epoch(group.rank(), group.world_size(), Position::at_epoch(epoch))
    }

    /// This rank's batch at `position`, and the position after it. A loop that keeps its position
    /// can resume, and can go on in a group of another size, with no item lost or repeated.
    pub fn batch_at(
        &self,
        group: &ProcessGroup,
        position: Position,
    ) -> (Batch<Vec<usize>>, Position) {
        self.share(group.rank(), group.world_size(), position)
    }

    pub(crate) fn rest_of_epoch(
        self,
        rank: usize,
        ranks: usize,
        start: Position,
    ) -> impl Iterator<Item = Batch<Vec<usize>>> + Clone + use<> {
        let items = (start.item..self.len).step_by(self.global_batch(ranks));
        items.map(move |item| self.share(rank, ranks, Position { item, ..start }).0)
    }

    #[cfg(feature = "train")]
    pub(crate) fn batch_size(&self) -> usize {
        self.batch_size.max(1)
    }

    pub(crate) fn order(&self) -> DataOrder {
        DataOrder {
            len: self.len,
            seed: self.seed,
        }
    }

    pub(super) fn hash(&self) -> u64 {
        let seed = self.seed.map_or(0, |seed| mix(&[seed]));
        mix(&[self.len as u64, self.batch_size as u64, seed])
    }

    fn global_batch(&self, ranks: usize) -> usize {
        self.batch_size.max(1).saturating_mul(ranks)
    }

    pub(crate) fn share(
        &self,
        rank: usize,
        ranks: usize,
        position: Position,
    ) -> (Batch<Vec<usize>>, Position) {
        let Position { epoch, item } = position;
        let count = self.len.saturating_sub(item).min(self.global_batch(ranks));
        let own: Vec<usize> = even_part(count, rank, ranks)
            .map(|offset| self.index(epoch, item + offset))
            .collect();
        let mut batch = match (count, own.len()) {
            (0, _) => Batch::empty(),
            (_, 0) => Batch::new(vec![self.index(epoch, item)], 0.0),
            (_, len) => Batch::new(own, len as f64),
        };
        batch.sampler = Some(Origin {
            sampler: *self,
            position,
            ranks,
        });
        match item + count {
            item if item < self.len => (batch, Position { epoch, item }),
            _ => (batch, Position::at_epoch(epoch + 1)),
        }
    }

    /// The index at `place` in the order of `epoch`. Stored positions rely on this never changing.
    ///
    /// A Feistel network permutes the numbers below a power of four, with no table. Applying it
    /// again until the result is below `len` permutes those.
    fn index(&self, epoch: usize, place: usize) -> usize {
        let Some(seed) = self.seed else {
            return place;
        };
        let half_bits = (usize::BITS - self.len.leading_zeros()).div_ceil(2).max(2);
        let (mask, key) = ((1 << half_bits) - 1, mix(&[seed, epoch as u64]));
        let mut number = place as u64;
        loop {
            for round in 0..8 {
                let (high, low) = (number >> half_bits, number & mask);
                number = low << half_bits | (high ^ mix(&[key.wrapping_add(round), low])) & mask;
            }
            if number < self.len as u64 {
                return number as usize;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(sampler: Sampler, epoch: usize) -> Vec<usize> {
        (0..sampler.len)
            .map(|place| sampler.index(epoch, place))
            .collect()
    }

    #[test]
    fn every_item_is_used_once_while_the_group_changes_size() {
        for len in [0, 1, 2, 5, 16, 17, 100, 1023] {
            let sampler = Sampler::shuffled(len, 3, len as u64);
            let (mut position, mut seen) = (Position::default(), Vec::new());
            for ranks in [4, 3, 1, 5].into_iter().cycle() {
                let shares: Vec<_> = (0..ranks)
                    .map(|rank| sampler.share(rank, ranks, position))
                    .collect();
                position = shares[0].1;
                let counted = shares.into_iter().filter(|(batch, _)| batch.weight() > 0.0);
                seen.extend(counted.flat_map(|(batch, _)| batch.into_item().unwrap()));
                if position.epoch == 1 {
                    break;
                }
            }
            seen.sort();
            assert_eq!(seen, Vec::from_iter(0..len));
        }
    }

    #[test]
    fn each_epoch_and_seed_has_an_order_of_its_own() {
        let sampler = Sampler::shuffled(50, 1, 0);
        assert_ne!(order(sampler, 0), order(sampler, 1));
        assert_ne!(order(sampler, 0), order(Sampler::shuffled(50, 1, 1), 0));
    }

    #[test]
    fn every_item_comes_first_about_equally_often() {
        let mut counts = [0; 10];
        (0..5000).for_each(|epoch| counts[Sampler::shuffled(10, 1, 7).index(epoch, 0)] += 1);
        assert!(
            counts.iter().all(|count| (420..580).contains(count)),
            "{counts:?}"
        );
    }
}
