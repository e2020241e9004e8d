//! Has all ranks make the same calls in one order, whatever paths they take through the model.
//!
//! Every rank goes through the whole [`Schedule`]. It drops the weights that it does not need, and
//! adds zeros for the gradients that it does not have. A rank that needs a call which is not ahead
//! first makes all that are. Every rank gets to that end sooner or later, and there they meet in
//! *rounds*: each says what it needs, and all make those calls. So in a model that keeps to its
//! path, nothing is negotiated and every fetch can start early.

use std::collections::{BTreeSet, VecDeque};

use burn::prelude::*;

use super::schedule::{Call, Schedule, Trace};
use super::transfers::{Fetch, Transfers};
use crate::comm::gather;
use crate::{ProcessGroup, Result};

/// The next fetch is always under way, and more are until they come to this many bytes.
const PREFETCH_BYTES: usize = 4 << 20;

/// What a rank says in a round if it needs no call. Calls have smaller numbers.
const AT_THE_END: u64 = 1 << 32;
const AT_THE_END_OF_ANOTHER_PATH: u64 = AT_THE_END + 1;
/// With the size of the collective's group in the low 32 bits, and its identity above them.
const AT_A_COLLECTIVE: u64 = 1 << 63;

pub(super) struct Sequencer {
    pub(super) transfers: Transfers,
    pub(super) schedule: Schedule,
    trace: Trace,
    /// What is left of this segment's calls.
    ahead: VecDeque<Call>,
    /// The fetches among them that are under way.
    started: VecDeque<Fetch>,
}

impl Sequencer {
    pub(super) fn new(transfers: Transfers, schedule: Schedule) -> Self {
        Self {
            transfers,
            ahead: schedule.calls(0).into(),
            schedule,
            trace: vec![Vec::new()],
            started: VecDeque::new(),
        }
    }

    /// Makes `call`, with this rank's `gradient` if it is a reduction. A fetch gives its weight.
    pub(super) fn run(
        &mut self,
        call: Call,
        gradient: Option<Tensor<1>>,
    ) -> Result<Option<Tensor<1>>> {
        self.trace
            .last_mut()
            .into_iter()
            .for_each(|it| it.push(call));
        if let Some(before) = self.ahead.iter().position(|it| *it == call) {
            self.pass_over(before)?;
            return self.next(gradient);
        }
        if let Some(weight) = self.transfers.kept(call) {
            return Ok(Some(weight));
        }
        self.pass_over(self.ahead.len())?;
        Ok(self.round(call.0.into(), gradient)?.1)
    }

    /// Serves the other ranks until all of `group` have come to a collective on it. If no group is
    /// complete, the ranks go ahead, to the error that they would get without sharding.
    pub(super) fn align(&mut self, group: &ProcessGroup) -> Result<()> {
        let own = AT_A_COLLECTIVE | group.identity() << 32 | group.world_size() as u64;
        loop {
            let said = self.end_segment(own)?;
            self.begin_segment();
            let is_complete = |one: &u64| {
                let count = said.iter().filter(|it| *it == one).count();
                *one >= AT_A_COLLECTIVE && count == *one as u32 as usize
            };
            if is_complete(&own) || !said.iter().any(is_complete) {
                return Ok(());
            }
        }
    }

    /// Serves the other ranks until all are through, and learns from their paths.
    pub(super) fn finish(&mut self) -> Result<()> {
        let said = loop {
            let said = self.end_segment(match self.schedule.is(&self.trace) {
                true => AT_THE_END,
                false => AT_THE_END_OF_ANOTHER_PATH,
            })?;
            match said.iter().any(|it| *it >= AT_A_COLLECTIVE) {
                true => self.begin_segment(),
                false => break said,
            }
        };
        self.transfers.finish()?;
        if said.contains(&AT_THE_END_OF_ANOTHER_PATH) {
            let peers = self.transfers.group.host();
            let traces = gather(peers, "paths through the model", &self.trace)?;
            self.schedule.learn(&traces);
        } else {
            self.schedule.confirm();
        }
        Ok(())
    }

    fn begin_segment(&mut self) {
        self.ahead = self.schedule.calls(self.trace.len()).into();
        self.trace.push(Vec::new());
    }

    /// Returns what the ranks said in the first round in which none needed a call.
    fn end_segment(&mut self, own: u64) -> Result<Vec<u64>> {
        self.pass_over(self.ahead.len())?;
        loop {
            let (said, _) = self.round(own, None)?;
            if said.iter().all(|it| *it >= AT_THE_END) {
                return Ok(said);
            }
        }
    }

    fn pass_over(&mut self, calls: usize) -> Result<()> {
        (0..calls).try_for_each(|_| self.next(None).map(drop))
    }

    /// Makes the schedule's next call. Which fetches start here follows from the schedule alone,
    /// so all ranks start them in one order.
    fn next(&mut self, gradient: Option<Tensor<1>>) -> Result<Option<Tensor<1>>> {
        let (mut early_bytes, ahead) = (0, self.ahead.iter().enumerate());
        for (number, (at, &call)) in ahead.filter(|it| it.1.is_fetch()).enumerate() {
            if early_bytes >= PREFETCH_BYTES {
                break;
            }
            if number == self.started.len() {
                self.started.push_back(self.transfers.start_fetch(call));
            }
            early_bytes += if at > 0 {
                self.transfers.bytes(call)
            } else {
                0
            };
        }
        match self.ahead.pop_front() {
            Some(call) if !call.is_fetch() => self.transfers.reduce(call, gradient).map(|()| None),
            _ => (self.started.pop_front().map(|it| self.transfers.wait(it))).transpose(),
        }
    }

    /// Returns what each rank said, and the weight if this one asked for one.
    fn round(
        &mut self,
        own: u64,
        mut gradient: Option<Tensor<1>>,
    ) -> Result<(Vec<u64>, Option<Tensor<1>>)> {
        let transfers = &mut self.transfers;
        let peers = transfers.group.host().labelled("sharded weights needed");
        let (said, mut weight) = (transfers.waiting(|| peers.all_gather(&[own]))?, None);
        for number in BTreeSet::from_iter(said.iter().flat_map(|&it| u32::try_from(it))) {
            let (call, is_own) = (Call(number), u64::from(number) == own);
            if call.is_fetch() {
                let fetch = transfers.start_fetch(call);
                weight = (Some(transfers.wait(fetch)?).filter(|_| is_own)).or(weight);
            } else {
                transfers.reduce(call, gradient.take_if(|_| is_own))?;
            }
        }
        Ok((said, weight))
    }
}
