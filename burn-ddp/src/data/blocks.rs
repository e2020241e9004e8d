//! Deals out a data set that can only be cut into runs of neighbouring items, called *blocks*.

use std::ops::Range;

use crate::Position;
use crate::support::mix;

/// Stored positions rely on the order of the blocks never changing.
#[derive(Clone, Copy)]
pub(crate) struct Blocks {
    pub(crate) len: usize,
    /// The items in a block, but for one that is short. It is at least 1.
    pub(crate) size: usize,
}

impl Blocks {
    /// The batches that are left at `position`, each with the rank that takes it. A block is one
    /// batch, unless the epoch began with a larger `batch_size`.
    pub(crate) fn deal(
        self,
        position: Position,
        batch_size: usize,
        ranks: usize,
    ) -> impl Iterator<Item = (Option<usize>, Range<usize>)> {
        let batches = move || {
            self.order(position.epoch).flat_map(move |block| {
                let starts = block.clone().step_by(batch_size);
                starts.map(move |start| start..block.end.min(start + batch_size))
            })
        };
        let (count, mut before, mut dealt) = (batches().count(), 0, 0);
        batches().enumerate().map(move |(index, mut batch)| {
            let used = position.item.saturating_sub(before).min(batch.len());
            before += batch.len();
            if used == batch.len() {
                return (None, batch);
            }
            batch.start += used;
            let seat = dealt % ranks;
            dealt += 1;
            // The order takes turns between the halves of the data, so a fixed seat would keep a
            // rank to one half. A last round that is short starts at the first rank.
            let first = index - seat;
            let turn = match first + ranks <= count {
                true => mix(&[position.epoch as u64, first as u64]) as usize % ranks,
                false => 0,
            };
            (Some((seat + turn) % ranks), batch)
        })
    }

    /// Shuffled so that any few blocks in a row lie evenly over the data, and so mix its classes
    /// even if it is sorted. The short block comes last, but may lie anywhere.
    fn order(self, epoch: usize) -> impl Iterator<Item = Range<usize>> {
        let (full, rest) = (self.len / self.size, self.len % self.size);
        let key = mix(&[epoch as u64]);
        let short = (key % (full as u64 + 1)) as usize;
        let start = move |block: usize| block * self.size + if block < short { 0 } else { rest };
        let shuffled = (0..full).map(move |place| start(spread(place, full, key)));
        let last = (rest > 0).then(|| short * self.size..short * self.size + rest);
        shuffled.map(move |it| it..it + self.size).chain(last)
    }
}

/// Permutes `0..len`: places go to the two halves in turn, and so on within each half. `key`
/// chooses which half is first.
fn spread(mut place: usize, mut len: usize, key: u64) -> usize {
    let mut start = 0;
    while len > 1 {
        // The half that is first gets the odd item.
        let (first, second) = (len.div_ceil(2), len / 2);
        let is_swapped = mix(&[key, start as u64, len as u64]) % 2 == 1;
        let (own, other) = if place.is_multiple_of(2) {
            (first, second)
        } else {
            (second, first)
        };
        if (place % 2 == 1) != is_swapped {
            start += other;
        }
        (place, len) = (place / 2, own);
    }
    start
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_used_once_while_the_group_and_the_batch_change_size() {
        for (len, size) in [(0, 3), (1, 3), (5, 1), (16, 4), (17, 4), (1023, 7)] {
            let (blocks, mut seen) = (Blocks { len, size }, Vec::new());
            for (ranks, batch_size) in [(4, size), (3, 2), (1, 9), (5, 3)].into_iter().cycle() {
                let (epoch, item) = (len, seen.len());
                let left = blocks.deal(Position { epoch, item }, batch_size, ranks);
                let round = left.filter_map(|(rank, batch)| Some((rank?, batch)));
                let (mut takers, batches): (Vec<_>, Vec<_>) = round.take(ranks).unzip();
                takers.sort();
                assert_eq!(takers, Vec::from_iter(0..batches.len()));
                seen.extend(batches.into_iter().flatten());
                if seen.len() == item {
                    break;
                }
            }
            seen.sort();
            assert_eq!(seen, Vec::from_iter(0..len));
        }
    }

    #[test]
    fn eight_blocks_in_a_row_come_from_eight_eighths_and_epochs_differ() {
        let order = |epoch| Vec::from_iter(Blocks { len: 640, size: 10 }.order(epoch));
        for window in order(0).windows(8) {
            let mut eighths = Vec::from_iter(window.iter().map(|block| block.start / 80));
            eighths.sort();
            assert_eq!(eighths, Vec::from_iter(0..8));
        }
        assert_ne!(order(0), order(1));
    }
}
