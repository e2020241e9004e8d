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
use crate::Result;
use crate::comm::gather;

/// The next fetch is always under way, and more are until they come to this many bytes.
const PREFETCH_BYTES: usize = 4 << 20;

/// What a rank says in a round if it needs no call.
const AT_A_COLLECTIVE: u32 = 1 << 31;
const AT_THE_END: u32 = AT_A_COLLECTIVE + 1;
const AT_THE_END_OF_ANOTHER_PATH: u32 = AT_A_COLLECTIVE + 2;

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
        Ok(self.round(call.0, gradient)?.1)
    }

    /// Serves the other ranks until all have come to the model's next collective, or to their end.
    pub(super) fn align(&mut self) -> Result<()> {
        self.end_segment(AT_A_COLLECTIVE)?;
        self.begin_segment();
        Ok(())
    }

    /// Serves the other ranks until all are through, and learns from their paths.
    pub(super) fn finish(&mut self) -> Result<()> {
        let said = loop {
            let said = self.end_segment(match self.schedule.is(&self.trace) {
                true => AT_THE_END,
                false => AT_THE_END_OF_ANOTHER_PATH,
            })?;
            match said.contains(&AT_A_COLLECTIVE) {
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
    fn end_segment(&mut self, own: u32) -> Result<Vec<u32>> {
        self.pass_over(self.ahead.len())?;
        loop {
            let (said, _) = self.round(own, None)?;
            if said.iter().all(|it| *it >= AT_A_COLLECTIVE) {
                return Ok(said);
            }
        }
    }

    fn pass_over(&mut self, calls: usize) -> Result<()> {
        (0..calls).try_for_each(|_| self.next(None).map(drop))
    }

    /// Makes the schedule's next call. What starts here depends on the place alone.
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
        own: u32,
        mut gradient: Option<Tensor<1>>,
    ) -> Result<(Vec<u32>, Option<Tensor<1>>)> {
        let transfers = &mut self.transfers;
        let peers = transfers.group.host().labelled("sharded weights needed");
        let (said, mut weight) = (transfers.waiting(|| peers.all_gather(&[own]))?, None);
        for &call in BTreeSet::from_iter(said.iter().filter(|it| **it < AT_A_COLLECTIVE)) {
            if Call(call).is_fetch() {
                let fetch = transfers.start_fetch(Call(call));
                weight = (Some(transfers.wait(fetch)?).filter(|_| call == own)).or(weight);
            } else {
                transfers.reduce(Call(call), gradient.take_if(|_| call == own))?;
            }
        }
        Ok((said, weight))
    }
}
