//! Tells the silent from the dead, given the time and who was heard when.

use std::{collections::BTreeMap, time::Duration};

use super::message::Fate;

pub(super) struct Detector {
    timeout: Duration,
    now: Duration,
    /// When each watched rank was last heard, or when watching it began.
    heard: BTreeMap<usize, Duration>,
    /// Until then this process has itself been frozen too recently to judge others.
    drowsy_until: Duration,
}

impl Detector {
    pub fn new(timeout: Duration, now: Duration) -> Self {
        Self {
            timeout,
            now,
            heard: BTreeMap::new(),
            drowsy_until: Duration::ZERO,
        }
    }

    /// Must be called several times per time-out: a longer gap means that this process was frozen.
    pub fn advance(&mut self, now: Duration) {
        if now.saturating_sub(self.now) > self.timeout / 2 {
            self.heard.values_mut().for_each(|heard| *heard = now);
            self.drowsy_until = now.saturating_add(self.timeout);
        }
        self.now = now;
    }

    pub fn watch_only(&mut self, ranks: impl Iterator<Item = usize>) {
        let since = |rank| (rank, self.heard.get(&rank).copied().unwrap_or(self.now));
        self.heard = ranks.map(since).collect();
    }

    pub fn watched(&self) -> impl Iterator<Item = usize> {
        self.heard.keys().copied()
    }

    pub fn hear(&mut self, rank: usize) {
        self.heard.entry(rank).and_modify(|heard| *heard = self.now);
    }

    pub fn silent(&self) -> Vec<usize> {
        let is_silent = |&rank: &usize| self.quiet_for(rank) > self.timeout;
        self.watched().filter(is_silent).collect()
    }

    /// What it means that a rank's connection has ended. After a gap on either side, it may have
    /// gone on without us before it ended, and whoever it took along may still be training.
    pub fn fate_on_closing(&self, rank: usize) -> Fate {
        match self.now < self.drowsy_until || self.quiet_for(rank) > self.timeout / 2 {
            true => Fate::Silent,
            false => Fate::Dead,
        }
    }

    fn quiet_for(&self, rank: usize) -> Duration {
        let heard = self.heard.get(&rank);
        heard.map_or(Duration::ZERO, |&heard| self.now.saturating_sub(heard))
    }
}
