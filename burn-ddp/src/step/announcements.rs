//! What each rank does after a step's first exchange: another backward, or the end of the step.
//!
//! Both are announced by the same call, so a rank whose loss reached no parameter learns that the
//! others are exchanging gradients again, and joins in. Nobody waits for the answer before sending.

use std::time::Duration;

use super::Step;
use crate::params::Changes;
use crate::{HostGroup, Result, Work};

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(super) enum Intent {
    Backward,
    End,
    /// The end, but this rank holds gradients that have not been averaged.
    EndAndRepair,
    /// The end, once the calls on other groups are checked. That check waits for their members, so
    /// it can begin only when none of them waits in a backward.
    CheckOtherGroups,
}

/// An announcement is an intent, the microseconds that the rank has worked, a hash of the calls
/// that it has enqueued, and the buffers that it has changed.
const CALLS_AT: usize = 1 + size_of::<u64>();
const CHANGES_AT: usize = CALLS_AT + size_of::<u64>();

/// Every rank's announcement.
pub(super) struct Announcements {
    messages: Vec<u8>,
    message_len: usize,
}

impl Announcements {
    pub(super) fn gather(
        peers: &HostGroup,
        step: u64,
        intent: Intent,
        worked: Duration,
        calls: u64,
        changes: &Changes,
    ) -> Result<Self> {
        let worked = (worked.as_micros() as u64).to_be_bytes();
        let message = [
            &[intent as u8][..],
            &worked,
            &calls.to_be_bytes(),
            changes.as_bytes(),
        ]
        .concat();
        let peers = peers.labelled(format!("backward or end of step {step}"));
        Ok(Self {
            messages: peers.all_gather(&message)?,
            message_len: message.len(),
        })
    }

    /// Announces another backward, in the background.
    pub(super) fn of_backward(step: &Step) -> Work<Result<Self>> {
        let (peers, entries) = (step.group.host(), step.inventory.entries.len());
        let step = step.number;
        peers.submit(move |peers| {
            Ok(Self::gather(
                peers,
                step,
                Intent::Backward,
                Duration::ZERO,
                0,
                &Changes::none(entries),
            ))
        })
    }

    /// The first rank that has `intent`.
    pub(super) fn first_with(&self, intent: Intent) -> Option<usize> {
        let mut messages = self.messages.chunks(self.message_len);
        messages.position(|message| message[0] == intent as u8)
    }

    /// The rank that worked longest. Big-endian numbers compare as their bytes do.
    pub(super) fn slowest_rank(&self) -> usize {
        let messages = self.messages.chunks(self.message_len).enumerate();
        let slowest = messages.max_by_key(|&(_, message)| &message[1..CALLS_AT]);
        slowest.map_or(0, |(rank, _)| rank)
    }

    pub(super) fn calls_are_equal(&self) -> bool {
        let mut messages = self.messages.chunks(self.message_len);
        messages.all(|other| other[CALLS_AT..CHANGES_AT] == self.messages[CALLS_AT..CHANGES_AT])
    }

    /// Adds the buffers that changed on any rank.
    pub(super) fn merge_into(&self, changes: &mut Changes) {
        for message in self.messages.chunks(self.message_len) {
            changes.merge(&message[CHANGES_AT..]);
        }
    }
}
