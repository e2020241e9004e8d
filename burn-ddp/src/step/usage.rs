//! The one message that ends an exchange: which parameters the ranks used, and who ran backward.

use super::Step;
use crate::{ReduceOp, Work};

/// By entry, over all ranks.
pub(super) struct Usage {
    pub(super) used: Vec<bool>,
    pub(super) bypassed: Vec<bool>,
    /// The earliest.
    pub(super) first_uses: Vec<u32>,
    /// The ranks that ran backward.
    pub(super) ran: Vec<usize>,
}

impl Usage {
    /// `bypassed` is `None` on a rank that ran no backward. The message also compares the calls
    /// that were enqueued, so that different ones are found before anybody waits for their kernels.
    pub(super) fn start(
        step: &Step,
        used: &[bool],
        bypassed: Option<&[bool]>,
        first_uses: &[u32],
    ) -> Work<Self> {
        let (group, count) = (&step.group, used.len());
        let (rank, calls) = (group.rank(), group.queue().unchecked());
        let is_bypassed = (0..count).map(|entry| bypassed.is_some_and(|bypassed| bypassed[entry]));
        let ran = (0..group.world_size()).map(|other| other == rank && bypassed.is_some());
        let flags = used
            .iter()
            .copied()
            .chain(is_bypassed)
            .chain(ran)
            .map(u32::from);
        // The message is reduced to its maximum, which for an inverted number gives the minimum.
        let hash = calls.hash() as u32;
        let inverted = first_uses.iter().map(|first_use| !first_use);
        let mut message: Vec<u32> = [hash, !hash]
            .into_iter()
            .chain(inverted)
            .chain(flags)
            .collect();

        let label = format!("parameters used in step {}", step.number);
        group.host().labelled(label).submit(move |peers| {
            peers.all_reduce(&mut message, ReduceOp::Max)?;
            if message[0] != !message[1] {
                return Err(calls.find_difference(peers));
            }
            let (first_uses, flags) = message[2..].split_at(count);
            let mut flags = flags.iter().map(|flag| *flag == 1);
            Ok(Self {
                first_uses: first_uses.iter().map(|inverted| !inverted).collect(),
                used: flags.by_ref().take(count).collect(),
                bypassed: flags.by_ref().take(count).collect(),
                ran: (flags.enumerate())
                    .filter_map(|(rank, ran)| ran.then_some(rank))
                    .collect(),
            })
        })
    }
}
