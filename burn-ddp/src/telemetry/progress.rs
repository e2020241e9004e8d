//! The line that says every few seconds how training goes, for loops and the Learner.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::meter::Times;
use super::{Meter, StepStatistics};
use crate::comm::gather;
use crate::{ProcessGroup, Result};

/// A straggler works so many times as long as the median of the other ranks.
const STRAGGLING: f64 = 1.25;
/// Fewer seconds of work than these say little about a rank.
const LEAST_WORK: f64 = 1.0;

pub(crate) struct Reporter {
    group: ProcessGroup,
    meter: Arc<Meter>,
    started: Instant,
    /// The share of the run that was done before this process's first step.
    done_at_start: Option<f64>,
    /// The steps that have overflowed, of all that it has seen.
    skipped: usize,
    window_start: (Instant, Times),
    window: Window,
}

/// Where a run stands.
pub(crate) struct Place {
    pub(crate) name: String,
    /// From 0 to 1, if the run's length is known.
    pub(crate) done: Option<f64>,
}

/// The steps since the last line.
#[derive(Default)]
struct Window {
    items: f64,
    norms: (f64, usize),
    loss_scale: Option<f64>,
}

#[derive(Serialize, Deserialize)]
struct Report<T> {
    times: Times,
    items: f64,
    values: T,
}

impl Reporter {
    pub(crate) fn new(group: &ProcessGroup) -> Self {
        let (meter, now) = (Meter::of(group), Instant::now());
        Self {
            group: group.clone(),
            started: now,
            done_at_start: None,
            skipped: 0,
            window_start: (now, meter.times()),
            window: Window::default(),
            meter,
        }
    }

    /// Leaves the time so far out of the next line's rate.
    pub(crate) fn restart_clock(&mut self) {
        (self.window_start, self.window.items) = ((Instant::now(), self.meter.times()), 0.0);
    }

    /// Counts a step in which this rank had so many `items`, and before which a share was `done`.
    pub(crate) fn note(&mut self, statistics: StepStatistics, items: f64, done: Option<f64>) {
        self.done_at_start = self.done_at_start.or(done);
        self.skipped += usize::from(statistics.skipped);
        let window = &mut self.window;
        window.items += items;
        window.loss_scale = statistics.loss_scale;
        if let Some(norm) = statistics.grad_norm {
            window.norms = (window.norms.0 + norm, window.norms.1 + 1);
        }
    }

    /// Prints a line, with what `merge` makes of all ranks' `values`. Every rank makes this call.
    pub(crate) fn report<T: Serialize + DeserializeOwned>(
        &mut self,
        place: Place,
        values: T,
        merge: impl FnOnce(Vec<T>) -> Result<BTreeMap<String, f64>>,
    ) -> Result<()> {
        let (window, (since, before)) = (std::mem::take(&mut self.window), self.window_start);
        self.restart_clock();
        let own = Report {
            times: self.meter.times().since(before),
            items: window.items,
            values,
        };
        let all = (self.meter).waiting(|| gather(self.group.host(), "progress", &own))?;
        let times = Vec::from_iter(all.iter().map(|it| it.times));
        let items: f64 = all.iter().map(|it| it.items).sum();
        let mut parts = named(&merge(all.into_iter().map(|it| it.values).collect())?);

        if let (sum, steps @ 1..) = window.norms {
            parts.push(format!("grad norm {}", number(sum / steps as f64)));
        }
        parts.extend(window.loss_scale.map(|it| format!("loss scale {it}")));
        parts.extend(self.skips());
        let rate = items / (self.window_start.0 - since).as_secs_f64();
        let digits = if rate < 100.0 { 2 } else { 0 };
        parts.push(format!("{rate:.digits$} items/s"));
        let exposed = times.iter().map(|it| it.exposed_share()).sum::<f64>() / times.len() as f64;
        parts.push(format!("{:.0}% exposed", 100.0 * exposed));
        parts.extend(self.time_left(place.done));
        if let Some((rank, ratio)) = straggler(&times) {
            let host = self.group.host().hosts().swap_remove(rank);
            parts.push(format!(
                "rank {rank} ({host}) takes {ratio:.1} times as long"
            ));
        }
        self.print(&place.name, &parts);
        Ok(())
    }

    /// Prints a line of `values` that are merged already.
    #[cfg(feature = "train")]
    pub(crate) fn summarize(&self, name: &str, values: &BTreeMap<String, f64>) {
        self.print(
            name,
            &Vec::from_iter(named(values).into_iter().chain(self.skips())),
        );
    }

    fn skips(&self) -> Option<String> {
        (self.skipped > 0).then(|| format!("{} skipped so far", self.skipped))
    }

    fn print(&self, name: &str, parts: &[String]) {
        if self.group.rank() == 0 {
            // `println!` would panic if nobody reads it.
            drop(writeln!(io::stdout(), "{name}: {}", parts.join(", ")));
        }
    }

    fn time_left(&self, done: Option<f64>) -> Option<String> {
        let (done, before) = done.zip(self.done_at_start)?;
        let elapsed = self.started.elapsed().as_secs_f64();
        let seconds = (elapsed * (1.0 - done) / (done - before)).ceil() as u64;
        (before < done && done <= 1.0).then(|| match seconds {
            ..120 => format!("{seconds} s left"),
            120..7200 => format!("{} min left", seconds / 60),
            _ => format!("{} h {} min left", seconds / 3600, seconds / 60 % 60),
        })
    }
}

impl fmt::Debug for Reporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reporter").finish_non_exhaustive()
    }
}

fn named(values: &BTreeMap<String, f64>) -> Vec<String> {
    let part = |(name, value): (&String, &f64)| format!("{name} {}", number(*value));
    values.iter().map(part).collect()
}

fn number(value: f64) -> String {
    match value == 0.0 || (0.01..1e7).contains(&value.abs()) {
        true => format!("{value:.4}"),
        false => format!("{value:.3e}"),
    }
}

/// The rank that holds the others up, if one does, and its time for a step over theirs.
fn straggler(ranks: &[Times]) -> Option<(usize, f64)> {
    let mut worked = Vec::from_iter(ranks.iter().map(Times::work_per_step).enumerate());
    worked.sort_by(|a, b| a.1.total_cmp(&b.1));
    let (rank, longest) = worked.pop()?;
    let ratio = longest / worked.get(worked.len() / 2)?.1;
    (ratio.is_finite() && ratio >= STRAGGLING && ranks[rank].worked >= LEAST_WORK)
        .then_some((rank, ratio))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn among(seconds_and_steps: &[(f64, u64)]) -> Option<(usize, f64)> {
        let times = seconds_and_steps.iter().map(|&(worked, steps)| Times {
            worked,
            exposed: 1.0,
            steps,
        });
        straggler(&Vec::from_iter(times))
    }

    #[test]
    fn a_straggler_is_much_slower_than_most_in_each_step() {
        assert_eq!(among(&[(1.0, 1), (3.0, 1)]), Some((1, 3.0)));
        assert_eq!(among(&[(4.0, 2), (2.0, 2), (0.1, 2)]), Some((0, 2.0)));
        assert_eq!(among(&[(1.0, 1), (1.2, 1), (1.0, 1)]), None);
        assert_eq!(among(&[(9.0, 9), (1.0, 1)]), None, "a joiner");
        assert_eq!(among(&[(0.1, 1), (0.3, 1)]), None, "too short to tell");
        assert_eq!(among(&[(1.0, 1)]), None);
    }
}
