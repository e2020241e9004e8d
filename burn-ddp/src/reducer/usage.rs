//! The one message that ends an exchange: which parameters the ranks used, and who ran backward.

use burn_ddp_gloo::Work;

use super::exchange::Setting;
use crate::ReduceOp;

/// By entry, over all ranks.
pub(super) struct Usage {
    pub(super) used: Vec<bool>,
    pub(super) late: Vec<bool>,
    /// The earliest.
    pub(super) first_uses: Vec<u32>,
    /// The ranks that ran backward.
    pub(super) ran: Vec<usize>,
}

impl Usage {
    /// `late` is `None` on a rank that ran no backward. The message also compares the calls that
    /// were enqueued, so that different ones are found before anybody waits for their kernels.
    pub(super) fn start(
        setting: &Setting,
        used: &[bool],
        late: Option<&[bool]>,
        first_uses: &[u32],
    ) -> Work<Self> {
        let (group, count) = (&setting.group, used.len());
        let (rank, calls) = (group.rank(), group.enqueued());
        let is_late = (0..count).map(|entry| late.is_some_and(|late| late[entry]));
        let ran = (0..group.world_size()).map(|other| other == rank && late.is_some());
        let flags = used
            .iter()
            .copied()
            .chain(is_late)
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

        let label = format!("parameters used in step {}", setting.step);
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
                late: flags.by_ref().take(count).collect(),
                ran: (flags.enumerate())
                    .filter_map(|(rank, ran)| ran.then_some(rank))
                    .collect(),
            })
        })
    }
}
