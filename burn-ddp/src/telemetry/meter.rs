//! Notes what a rank does, and sums it up for each step.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::StepStatistics;
use super::timeline::Timeline;
use crate::comm::PerGroup;
use crate::support::lock;
use crate::{ProcessGroup, Result};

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

pub(super) type Span = (Activity, Range<Instant>);

/// Notes what a rank does from the end of one step to the end of the next.
pub(crate) struct Meter {
    state: Mutex<State>,
    times: Mutex<Times>,
    timeline: Timeline,
}

/// Seconds, over several steps.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Times {
    pub(super) worked: f64,
    pub(super) exposed: f64,
    pub(super) steps: u64,
}

impl Times {
    pub(super) fn since(self, earlier: Self) -> Self {
        Self {
            worked: self.worked - earlier.worked,
            exposed: self.exposed - earlier.exposed,
            steps: self.steps - earlier.steps,
        }
    }

    pub(super) fn work_per_step(&self) -> f64 {
        self.worked / self.steps.max(1) as f64
    }

    pub(super) fn exposed_share(&self) -> f64 {
        self.exposed / (self.worked + self.exposed).max(f64::MIN_POSITIVE)
    }
}

#[derive(Default)]
struct State {
    spans: Vec<Span>,
    /// When the last step ended, or the first began.
    since: Option<Instant>,
    bytes_before: Option<u64>,
    slowest_rank: usize,
}

impl Meter {
    /// All models of a group share one, so that waiting for one does not count as work on another,
    /// and so that they write one timeline.
    pub(crate) fn of(group: &ProcessGroup) -> Arc<Self> {
        static METERS: PerGroup<Meter> = PerGroup::new();
        METERS.get_or(group, || Self {
            state: Mutex::default(),
            times: Mutex::default(),
            timeline: Timeline::from_env(!group.is_subgroup()),
        })
    }

    pub(crate) fn wants_timeline(&self) -> bool {
        self.timeline.is_wanted()
    }

    /// Those of all steps so far.
    pub(super) fn times(&self) -> Times {
        *lock(&self.times)
    }

    /// Marks the start of a micro-batch.
    pub(crate) fn begin(&self, bytes_sent: u64) -> Instant {
        let (mut state, now) = (lock(&self.state), Instant::now());
        state.since.get_or_insert(now);
        state.bytes_before.get_or_insert(bytes_sent);
        now
    }

    pub(crate) fn note(&self, activity: Activity, time: Range<Instant>) {
        lock(&self.state).spans.push((activity, time));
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
        let state = lock(&self.state);
        state.since.map_or(Duration::ZERO, |since| {
            let waits = (state.spans.iter())
                .filter(|(activity, time)| *activity == Activity::Waiting && time.start >= since);
            since.elapsed().saturating_sub(covered(waits))
        })
    }

    pub(crate) fn set_slowest_rank(&self, rank: usize) {
        lock(&self.state).slowest_rank = rank;
    }

    /// Forgets a step that failed.
    pub(crate) fn discard(&self) {
        *lock(&self.state) = State::default();
    }

    /// Sums up step number `step`, and sends it to the timeline if that has a `writer`.
    pub(crate) fn end_step(
        &self,
        group: &ProcessGroup,
        step: u64,
        writer: Option<usize>,
    ) -> Result<StepStatistics> {
        let worked = self.worked();
        let state = std::mem::take(&mut *lock(&self.state));
        let total = |wanted: fn(&Activity) -> bool| {
            covered(state.spans.iter().filter(|(activity, _)| wanted(activity)))
        };
        let statistics = StepStatistics {
            step,
            backward: total(|it| *it == Activity::Backward),
            communication: total(|it| matches!(it, Activity::Waiting | Activity::Bucket { .. })),
            exposed: total(|it| *it == Activity::Waiting),
            bytes_sent: group
                .bytes_sent()
                .saturating_sub(state.bytes_before.unwrap_or(u64::MAX)),
            slowest_rank: state.slowest_rank,
            ..StepStatistics::default()
        };
        if let Some(writer) = writer {
            self.timeline
                .add(group.host(), writer, step, &state.spans)?;
        }
        let times = &mut *lock(&self.times);
        times.worked += worked.as_secs_f64();
        times.exposed += statistics.exposed.as_secs_f64();
        times.steps += 1;
        lock(&self.state).since = Some(Instant::now());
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
