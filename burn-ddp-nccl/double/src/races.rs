//! Finds memory that NCCL touches while a launch or a copy that names it may still, or already, run.

use std::collections::BTreeMap;
use std::ops::Range;

/// A place in a stream: the stream, and the number of tasks up to there.
pub type Place = (usize, u64);

/// For each stream, how many of its tasks are known to have run.
#[derive(Clone, Default)]
pub struct Clock(BTreeMap<usize, u64>);

impl Clock {
    pub fn reach(&mut self, (stream, tasks): Place) {
        let known = self.0.entry(stream).or_default();
        *known = tasks.max(*known);
    }

    pub fn join(&mut self, other: &Self) {
        other
            .0
            .iter()
            .for_each(|(&stream, &tasks)| self.reach((stream, tasks)));
    }

    fn is_past(&self, (stream, tasks): Place) -> bool {
        self.0.get(&stream).is_some_and(|&known| known >= tasks)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum User {
    Nccl,
    LaunchOrCopy,
}

/// The last use of each range by each stream. A launch names only the first byte of each buffer.
#[derive(Default)]
pub struct Uses {
    nccl: BTreeMap<(usize, usize, usize), u64>,
    others: BTreeMap<(usize, usize, usize), u64>,
}

impl Uses {
    /// Notes a use at `place`, which comes after all of `clock`. Returns whether it races.
    pub fn races(&mut self, user: User, bytes: Range<usize>, place: Place, clock: &Clock) -> bool {
        let (own, theirs) = match user {
            User::Nccl => (&mut self.nccl, &self.others),
            User::LaunchOrCopy => (&mut self.others, &self.nccl),
        };
        own.insert((bytes.start, bytes.end, place.0), place.1);
        theirs.iter().any(|(&(start, end, stream), &tasks)| {
            start < bytes.end && bytes.start < end && !clock.is_past((stream, tasks))
        })
    }
}

impl User {
    /// What it is called when this one comes second in a race.
    pub fn race(self) -> &'static str {
        match self {
            Self::Nccl => "NCCL touched memory that an earlier launch or copy may still use",
            Self::LaunchOrCopy => "a launch or copy named memory that NCCL may still use",
        }
    }
}
