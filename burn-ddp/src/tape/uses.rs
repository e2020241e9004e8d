//! Counts the uses of parameters in forward, to tell when backward has been through all of them.

use super::Ladder;

/// The first use of an entry that forward has not used.
pub(crate) const NEVER_USED: u32 = u32::MAX;

/// The uses of parameters in one micro-batch. Each has a tap, on a level of the ladder that rises
/// with the uses; backward comes down through the levels.
pub(super) struct Uses {
    count: usize,
    /// The uses of frozen parameters before any other. Backward never gets to those.
    frozen_first: usize,
    collectives: usize,
    /// The collectives that backward has yet to reach.
    pub(super) collectives_ahead: usize,
    first: Vec<u32>,
    /// By entry, the levels of its taps that have not run, lowest first.
    waiting: Vec<Vec<usize>>,
}

impl Uses {
    pub(super) fn new(entries: usize) -> Self {
        Self {
            count: 0,
            frozen_first: 0,
            collectives: 0,
            collectives_ahead: 0,
            first: vec![NEVER_USED; entries],
            waiting: vec![Vec::new(); entries],
        }
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// By entry, the number of uses before its first.
    pub(super) fn first(&self) -> &[u32] {
        &self.first
    }

    /// Returns the level of its tap.
    pub(super) fn add(&mut self, entry: usize) -> usize {
        let above = Ladder::shared_level(self.count - self.frozen_first);
        let level = Ladder::own_level(self.frozen_first + above);
        self.first[entry] = self.first[entry].min(self.count as u32);
        self.waiting[entry].push(level);
        self.count += 1;
        level
    }

    /// Counts a use of a frozen parameter, which has no tap but makes the tape deeper.
    pub(super) fn add_frozen(&mut self) {
        self.frozen_first += usize::from(self.frozen_first == self.count);
        self.count += 1;
    }

    /// Counts `count` uses whose taps are not ours. Returns their level, and whether any trainable
    /// parameter has been used by then.
    pub(super) fn add_foreign(&mut self, count: usize, is_trainable: bool) -> (usize, bool) {
        let level = Ladder::shared_level(self.count);
        match is_trainable {
            true => self.count += count,
            false => (0..count).for_each(|_| self.add_frozen()),
        }
        (level, self.frozen_first < self.count)
    }

    /// Gives a level to a differentiable collective, and returns its number, from 1.
    pub(super) fn add_collective(&mut self) -> usize {
        self.count += 1;
        self.collectives += 1;
        self.collectives_ahead += 1;
        self.collectives
    }

    pub(super) fn remove(&mut self, entry: usize, level: usize) {
        if let Some(at) = self.waiting[entry]
            .iter()
            .rposition(|other| *other == level)
        {
            self.waiting[entry].remove(at);
        }
    }

    /// Whether no tap of `entry` can still run once backward has come down to `level`. One above
    /// that has not run belongs to an output that this loss does not depend on.
    pub(super) fn is_complete(&self, entry: usize, level: usize) -> bool {
        self.waiting[entry]
            .first()
            .is_none_or(|lowest| *lowest > level)
    }
}
