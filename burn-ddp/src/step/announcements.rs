//! What each rank does after a step's first exchange: another backward, or the end of the step.
//!
//! Both are announced by the same call, so a rank whose loss reached no parameter learns that the
//! others are exchanging gradients again, and joins in. Nobody waits for the answer before sending.

use bytemuck::{Pod, Zeroable};

use super::Step;
use crate::comm::gather_plain;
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

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(super) struct Announcement {
    pub(super) intent: u8,
    pub(super) microseconds_worked: u64,
    /// A hash of the calls that the rank has enqueued.
    pub(super) calls: u64,
    /// A hash of the entries whose gradients the closure dropped, or 0 if there are none.
    pub(super) dropped: u32,
    pub(super) replaced_a_gradient: u8,
    pub(super) reshaped_a_buffer: u8,
}

/// By rank.
pub(super) struct Announcements {
    ranks: Vec<Announcement>,
    pub(super) changed_buffers: Vec<Vec<u8>>,
}

impl Announcement {
    pub(super) fn send(
        self,
        peers: &HostGroup,
        step: u64,
        changes: &Changes,
    ) -> Result<Announcements> {
        let peers = peers.labelled(format!("backward or end of step {step}"));
        let (ranks, changed_buffers) = gather_plain(&peers, self, changes.as_bytes())?;
        Ok(Announcements {
            ranks,
            changed_buffers,
        })
    }

    /// Announces another backward, in the background.
    pub(super) fn start_backward(step: &Step) -> Work<Result<Announcements>> {
        let (number, changes) = (step.number, Changes::none(step.inventory.entries.len()));
        let mut own = Self::zeroed();
        own.intent = Intent::Backward as u8;
        (step.group.host()).submit(move |peers| Ok(own.send(peers, number, &changes)))
    }
}

impl Announcements {
    /// The first rank that has `intent`.
    pub(super) fn first_with(&self, intent: Intent) -> Option<usize> {
        self.ranks
            .iter()
            .position(|rank| rank.intent == intent as u8)
    }

    pub(super) fn slowest_rank(&self) -> usize {
        let slowest =
            (0..self.ranks.len()).max_by_key(|&rank| self.ranks[rank].microseconds_worked);
        slowest.unwrap_or(0)
    }

    pub(super) fn any(&self, has: impl Fn(&Announcement) -> bool) -> bool {
        self.ranks.iter().any(has)
    }

    pub(super) fn dropped_alike(&self) -> bool {
        !self.any(|rank| rank.dropped != self.ranks[0].dropped)
    }

    pub(super) fn calls_are_equal(&self) -> bool {
        self.ranks
            .iter()
            .all(|rank| rank.calls == self.ranks[0].calls)
    }
}
