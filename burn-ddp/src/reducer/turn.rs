//! What each rank does next: another backward, or the end of the step.
//!
//! Both are announced by the same call, so a rank whose loss reached no parameter learns that the
//! others are exchanging gradients, and joins in. Nobody waits for the answer before sending.

use burn_ddp_gloo::Work;

use crate::replica::Changes;
use crate::{HostGroup, Result};

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(super) enum Intent {
    Backward,
    End,
    /// The end, with gradients in hand that the other ranks' may not equal.
    EndAndRepair,
}

/// Every rank's announcement.
pub(super) struct Turn {
    messages: Vec<u8>,
    message_len: usize,
}

impl Turn {
    pub(super) fn announce(
        peers: &HostGroup,
        step: u64,
        intent: Intent,
        changes: &Changes,
    ) -> Result<Self> {
        let message = [&[intent as u8], changes.as_bytes()].concat();
        let peers = peers.labelled(format!("backward or end of step {step}"));
        Ok(Self {
            messages: peers.all_gather(&message)?,
            message_len: message.len(),
        })
    }

    pub(super) fn announce_backward(
        peers: &HostGroup,
        step: u64,
        entries: usize,
    ) -> Work<Result<Self>> {
        peers.submit(move |peers| {
            Ok(Self::announce(
                peers,
                step,
                Intent::Backward,
                &Changes::none(entries),
            ))
        })
    }

    pub(super) fn ranks_with(&self, intent: Intent) -> impl Iterator<Item = usize> {
        let messages = self.messages.chunks(self.message_len).enumerate();
        messages.filter_map(move |(rank, message)| (message[0] == intent as u8).then_some(rank))
    }

    /// Adds the buffers that changed on any rank.
    pub(super) fn merge_into(&self, changes: &mut Changes) {
        for message in self.messages.chunks(self.message_len) {
            changes.merge(&message[1..]);
        }
    }
}
