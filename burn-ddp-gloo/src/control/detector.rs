//! Decides from the times of heartbeats which ranks are silent, and which can be taken for dead.

use std::{collections::BTreeMap, time::Duration};

use super::message::Departure;

pub(super) struct FailureDetector {
    timeout: Duration,
    now: Duration,
    /// When each watched rank was last heard, or when watching it began.
    heard: BTreeMap<usize, Duration>,
    /// The same for the ranks that always watch this one.
    watchers: BTreeMap<usize, Duration>,
    /// Ranks that are back from a long silence, and until when they are suspected of having been on
    /// the other side of a partition.
    suspected: BTreeMap<usize, Duration>,
    /// Until then, a closed connection proves no death: this process was frozen, and the peer may
    /// have evicted it.
    recently_frozen_until: Duration,
}

impl FailureDetector {
    pub fn new(timeout: Duration, now: Duration, watchers: impl Iterator<Item = usize>) -> Self {
        Self {
            timeout,
            now,
            heard: BTreeMap::new(),
            watchers: watchers.map(|rank| (rank, now)).collect(),
            suspected: BTreeMap::new(),
            recently_frozen_until: Duration::ZERO,
        }
    }

    /// Forgets the ranks of the generation that has ended.
    pub fn start_over(&mut self, watchers: impl Iterator<Item = usize>) {
        *self = Self {
            recently_frozen_until: self.recently_frozen_until,
            ..Self::new(self.timeout, self.now, watchers)
        };
    }

    /// Must be called several times per time-out: a longer gap means that this process was frozen.
    pub fn advance(&mut self, now: Duration) {
        if now.saturating_sub(self.now) > self.timeout / 2 {
            let all = self.heard.values_mut().chain(self.watchers.values_mut());
            all.for_each(|heard| *heard = now);
            self.recently_frozen_until = now.saturating_add(self.timeout);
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
        for times in [&mut self.heard, &mut self.watchers] {
            if let Some(heard) = times.get_mut(&rank)
                && self.now - std::mem::replace(heard, self.now) > self.timeout / 2
            {
                self.suspected
                    .insert(rank, self.now.saturating_add(self.timeout));
            }
        }
    }

    /// Whether `rank` was out of touch a moment ago.
    pub fn suspects(&self, rank: usize) -> bool {
        self.suspected
            .get(&rank)
            .is_some_and(|&until| self.now < until)
    }

    /// Whether any rank is out of touch, or was a moment ago.
    pub fn suspects_any(&self) -> bool {
        self.watched()
            .any(|rank| self.quiet_for(rank) > self.timeout / 2)
            || self.suspected.keys().any(|&rank| self.suspects(rank))
    }

    pub fn silent(&self) -> Vec<usize> {
        let is_silent = |&rank: &usize| self.quiet_for(rank) > self.timeout;
        self.watched().filter(is_silent).collect()
    }

    /// What it means that a rank's connection has ended. After a pause on either side, the rank may
    /// have regrouped without this one first, and that group may still be training.
    pub fn departure_on_close(&self, rank: usize) -> Departure {
        match self.now < self.recently_frozen_until || self.quiet_for(rank) > self.timeout / 2 {
            true => Departure::Silent,
            false => Departure::Dead,
        }
    }

    fn quiet_for(&self, rank: usize) -> Duration {
        let heard = self.heard.get(&rank);
        heard.map_or(Duration::ZERO, |&heard| self.now.saturating_sub(heard))
    }
}
