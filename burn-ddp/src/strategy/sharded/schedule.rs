//! The order of fetches and reductions that the ranks expect, learnt from their earlier passes.

use serde::{Deserialize, Serialize};

/// A call is dropped after so many passes in which no rank needed it.
const PATIENCE: u8 = 16;

/// One collective on one parameter. Its number is below `1 << 31`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Call(pub(super) u32);

const NARROW: u32 = 1;
const BACKWARD: u32 = 2;
const REDUCE: u32 = 4;

impl Call {
    /// Gives all ranks the weight, which `is_narrow` if it travels in 16 bits.
    pub(super) fn fetch(param: usize, is_narrow: bool) -> Self {
        Self((param as u32) << 3 | if is_narrow { NARROW } else { 0 })
    }

    /// Gives the owners the sum of the ranks' gradients.
    pub(super) fn reduce(param: usize) -> Self {
        Self((param as u32) << 3 | REDUCE)
    }

    /// The same fetch, which is then not taken for one of forward's.
    pub(super) fn in_backward(self) -> Self {
        Self(self.0 | BACKWARD)
    }

    pub(super) fn param(self) -> usize {
        self.0 as usize >> 3
    }

    pub(super) fn is_fetch(self) -> bool {
        self.0 & REDUCE == 0
    }

    pub(super) fn is_narrow(self) -> bool {
        self.0 & NARROW != 0
    }
}

/// The calls that one rank needed in a pass, by *segment*: the stretch between two of the model's
/// own collectives, such as those of `SyncBatchNorm`.
pub(super) type Trace = Vec<Vec<Call>>;

/// By segment, each call with the number of passes since a rank needed it. Equal on all ranks.
#[derive(Default)]
pub(super) struct Schedule(Vec<Vec<(Call, u8)>>);

impl Schedule {
    pub(super) fn calls(&self, segment: usize) -> Vec<Call> {
        let calls = self.0.get(segment).into_iter().flatten();
        calls.map(|(call, _)| *call).collect()
    }

    pub(super) fn is(&self, trace: &Trace) -> bool {
        trace.len() == self.0.len() && (0..trace.len()).all(|at| trace[at] == self.calls(at))
    }

    /// After a pass in which all ranks needed exactly these calls.
    pub(super) fn confirm(&mut self) {
        self.0.iter_mut().flatten().for_each(|(_, idle)| *idle = 0);
    }

    /// Makes room for each rank's trace, so that all could go their ways again with no surprise.
    pub(super) fn learn(&mut self, traces: &[Trace]) {
        let segments = traces.iter().map(Vec::len).max().unwrap_or(0);
        self.0.resize_with(segments, Vec::new);
        for (segment, calls) in self.0.iter_mut().enumerate() {
            calls.iter_mut().for_each(|(_, idle)| *idle += 1);
            for trace in traces.iter().filter_map(|trace| trace.get(segment)) {
                let mut at = 0;
                for &call in trace {
                    match calls[at..].iter().position(|it| it.0 == call) {
                        Some(ahead) => at += ahead,
                        None => calls.insert(at, (call, 0)),
                    }
                    calls[at].1 = 0;
                    at += 1;
                }
            }
            calls.retain(|(_, idle)| *idle < PATIENCE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trace(calls: &[u32]) -> Trace {
        vec![calls.iter().copied().map(Call).collect()]
    }

    #[test]
    fn it_holds_every_ranks_path_and_in_time_forgets_what_none_takes() {
        let mut schedule = Schedule::default();
        schedule.learn(&[trace(&[1, 2, 4]), trace(&[1, 3, 4])]);
        assert!(schedule.is(&trace(&[1, 3, 2, 4])));
        for _ in 1..PATIENCE {
            schedule.learn(&[trace(&[1, 2, 4])]);
        }
        assert!(schedule.is(&trace(&[1, 3, 2, 4])));
        schedule.learn(&[trace(&[1, 2, 4])]);
        assert!(schedule.is(&trace(&[1, 2, 4])));
    }
}
