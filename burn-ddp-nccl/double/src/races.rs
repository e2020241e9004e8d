//! Finds races: memory that NCCL and a launch or copy both use, with nothing to order the two.

use std::collections::BTreeMap;
use std::ops::Range;

/// A place in a stream: the stream, and the number of tasks up to there.
pub type StreamPosition = (usize, u64);

/// For each stream, how many of its tasks are known to have run.
#[derive(Clone, Default)]
pub struct VectorClock(BTreeMap<usize, u64>);

impl VectorClock {
    pub fn reach(&mut self, (stream, tasks): StreamPosition) {
        let known = self.0.entry(stream).or_default();
        *known = tasks.max(*known);
    }

    pub fn join(&mut self, other: &Self) {
        other
            .0
            .iter()
            .for_each(|(&stream, &tasks)| self.reach((stream, tasks)));
    }

    fn is_past(&self, (stream, tasks): StreamPosition) -> bool {
        self.0.get(&stream).is_some_and(|&known| known >= tasks)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Accessor {
    Nccl,
    LaunchOrCopy,
}

/// The last use of each range by each stream. A launch names only the first byte of each buffer.
#[derive(Default)]
pub struct Accesses {
    nccl: BTreeMap<(usize, usize, usize), u64>,
    others: BTreeMap<(usize, usize, usize), u64>,
}

impl Accesses {
    /// Notes a use at `place`, which comes after all of `clock`. Returns whether it races.
    pub fn races(
        &mut self,
        accessor: Accessor,
        bytes: Range<usize>,
        place: StreamPosition,
        clock: &VectorClock,
    ) -> bool {
        let (own, theirs) = match accessor {
            Accessor::Nccl => (&mut self.nccl, &self.others),
            Accessor::LaunchOrCopy => (&mut self.others, &self.nccl),
        };
        own.insert((bytes.start, bytes.end, place.0), place.1);
        theirs.iter().any(|(&(start, end, stream), &tasks)| {
            start < bytes.end && bytes.start < end && !clock.is_past((stream, tasks))
        })
    }
}

impl Accessor {
    /// The violation to report when this accessor comes second in a race.
    pub fn race(self) -> &'static str {
        match self {
            Self::Nccl => "NCCL touched memory that an earlier launch or copy may still use",
            Self::LaunchOrCopy => "a launch or copy named memory that NCCL may still use",
        }
    }
}
