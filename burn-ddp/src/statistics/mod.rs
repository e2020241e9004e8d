//! Where the time of a step goes.

mod timeline;

use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::support::lock;
use crate::{ProcessGroup, Result};
pub(crate) use timeline::Timeline;

/// One step as this rank saw it, with all of its micro-batches.
///
/// Times are taken on the host. A GPU runs behind it, so there some of `backward` shows as `exposed`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepStatistics {
    /// The step's number, from 0.
    pub step: u64,
    /// From the first gradient to the last. Zero in a group of one, which runs plain Burn.
    pub backward: Duration,
    /// How long anything was under way between this rank and the others.
    pub communication: Duration,
    /// The part of `communication` in which training stood still, waiting for the link or for a
    /// slower rank.
    pub exposed: Duration,
    /// The bytes that this rank sent.
    pub bytes_sent: u64,
    /// The rank that worked longest since the step before, loading data included. All ranks name
    /// the same.
    pub slowest_rank: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Activity {
    /// A call of [`Ddp::step`](crate::Ddp::step) or the like.
    MicroBatch,
    Backward,
    Waiting,
    Bucket {
        index: usize,
        bytes: usize,
    },
}

type Span = (Activity, Range<Instant>);

/// Notes what a rank does from the end of one step to the end of the next.
#[derive(Default)]
pub(crate) struct Meter(Mutex<State>);

#[derive(Default)]
struct State {
    spans: Vec<Span>,
    /// When the last step ended, or the first began.
    since: Option<Instant>,
    bytes_before: u64,
    slowest_rank: usize,
}

impl Meter {
    /// Marks the start of a micro-batch.
    pub(crate) fn begin(&self, bytes_sent: u64) -> Instant {
        let (mut state, now) = (lock(&self.0), Instant::now());
        state.since.get_or_insert(now);
        state.bytes_before = bytes_sent;
        now
    }

    pub(crate) fn note(&self, activity: Activity, time: Range<Instant>) {
        lock(&self.0).spans.push((activity, time));
    }

    /// Runs `call`, which blocks on other ranks.
    pub(crate) fn waiting<T>(&self, call: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let result = call();
        self.note(Activity::Waiting, started..Instant::now());
        result
    }

    /// The time since the last step that was not spent waiting.
    pub(crate) fn worked(&self) -> Duration {
        let state = lock(&self.0);
        state.since.map_or(Duration::ZERO, |since| {
            let waits = (state.spans.iter())
                .filter(|(activity, time)| *activity == Activity::Waiting && time.start >= since);
            since.elapsed().saturating_sub(covered(waits))
        })
    }

    pub(crate) fn set_slowest_rank(&self, rank: usize) {
        lock(&self.0).slowest_rank = rank;
    }

    /// Forgets a step that failed.
    pub(crate) fn discard(&self) {
        *lock(&self.0) = State::default();
    }
}

impl ProcessGroup {
    /// Sums up step number `step`, and sends it to the timeline if that has a `writer`.
    pub(crate) fn measure_step(&self, step: u64, writer: Option<usize>) -> Result<StepStatistics> {
        let state = std::mem::take(&mut *lock(&self.meter().0));
        let total = |wanted: fn(&Activity) -> bool| {
            covered(state.spans.iter().filter(|(activity, _)| wanted(activity)))
        };
        let statistics = StepStatistics {
            step,
            backward: total(|it| *it == Activity::Backward),
            communication: total(|it| matches!(it, Activity::Waiting | Activity::Bucket { .. })),
            exposed: total(|it| *it == Activity::Waiting),
            bytes_sent: self.bytes_sent().saturating_sub(state.bytes_before),
            slowest_rank: state.slowest_rank,
        };
        if let Some(writer) = writer {
            self.timeline().add(self, writer, step, &state.spans)?;
        }
        lock(&self.meter().0).since = Some(Instant::now());
        Ok(statistics)
    }
}

/// How much time lies inside at least one of `spans`.
fn covered<'a>(spans: impl Iterator<Item = &'a Span>) -> Duration {
    let mut times: Vec<_> = spans.map(|(_, time)| time).collect();
    times.sort_by_key(|time| time.start);
    let (mut total, mut reached) = (Duration::ZERO, None);
    for time in times {
        let start = time.start.max(reached.unwrap_or(time.start));
        total += time.end.saturating_duration_since(start);
        reached = reached.max(Some(time.end));
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_spans_count_once_and_gaps_not_at_all() {
        let zero = Instant::now();
        let at = |seconds| zero + Duration::from_secs(seconds);
        let spans = [(20, 21), (0, 10), (2, 3), (8, 12)]
            .map(|(start, end)| (Activity::Waiting, at(start)..at(end)));
        assert_eq!(covered(spans.iter()), Duration::from_secs(13));
    }
}
