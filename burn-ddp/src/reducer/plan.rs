//! Which gradients share a bucket, and in which order buckets launch.
//!
//! From three ranks on, the order of summation follows the offsets in a bucket. So a plan depends
//! on the order of first use alone, never on timing, and a rerun gives the same bits.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Reducer;
use super::exchange::Setting;
use crate::packing::Packing;
use crate::replica::Inventory;
use crate::transport::NCCL;
use crate::{BucketParam, LinkKind, ProcessGroup, ReduceOp, Result};

/// Marks an entry that forward has not used.
pub(super) const NEVER_USED: u32 = u32::MAX;

/// The entries that have gradients, in the order in which backward is expected to make them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LaunchOrder {
    /// The [`Inventory::layout`] that this holds for.
    layout: u64,
    entries: Vec<usize>,
    /// By entry, the number of uses before its first.
    #[serde(default)]
    first_uses: Vec<u32>,
}

#[derive(Debug)]
pub(super) struct Plan {
    layout: u64,
    bucket_bytes: usize,
    pub(super) packing: Packing,
    pub(super) buckets: Vec<Bucket>,
}

#[derive(Debug)]
pub(super) struct Bucket {
    pub(super) entries: Vec<usize>,
    pub(super) params: Arc<[BucketParam]>,
}

impl Reducer {
    /// The plan for a step. When its model's layout is new, the ranks agree on one first.
    pub(super) fn plan(&mut self, setting: &Setting, first_uses: &[u32]) -> Result<Arc<Plan>> {
        let (group, inventory, on_gpu) =
            (&setting.group, &setting.inventory, setting.shares.on_gpu);
        // A hook is promised gradients that lie end to end.
        let packing = Packing::aligned_if(on_gpu && self.hook.is_none());
        let layout = inventory.layout;
        let order = match &mut self.order {
            Some(order) if order.layout == layout => order,
            stale => {
                let mut earliest = first_uses.to_vec();
                group
                    .host()
                    .labelled("bucket plan")
                    .all_reduce(&mut earliest, ReduceOp::Min)?;
                let leaves = inventory.leaves().filter(|(_, entry)| entry.len() > 0);
                let entries = launch_order(leaves.map(|(index, _)| index).collect(), &earliest);
                self.plan = None;
                self.order_before_step = Some(stale.take());
                stale.insert(LaunchOrder {
                    layout,
                    entries,
                    first_uses: earliest,
                })
            }
        };
        let bucket_bytes = self.bucket_bytes.unwrap_or_else(|| {
            let total = inventory.leaves().map(|(_, entry)| entry.bytes()).sum();
            default_bucket_bytes(total, group, on_gpu)
        });
        let wanted = (layout, bucket_bytes, packing);
        self.plan
            .take_if(|plan| (plan.layout, plan.bucket_bytes, plan.packing) != wanted);
        let plan = self
            .plan
            .get_or_insert_with(|| Arc::new(Plan::new(inventory, order, bucket_bytes, packing)));
        Ok(plan.clone())
    }

    /// Plans anew for the next step if `first_uses`, which are equal on all ranks, place an entry
    /// that had no place so far. Its bucket would otherwise always launch last.
    pub(super) fn learn_order(&mut self, first_uses: impl Iterator<Item = u32> + Clone) {
        let Some(order) = self.next_order.as_ref().or(self.order.as_ref()) else {
            return;
        };
        let pairs = order.first_uses.iter().copied().zip(first_uses);
        if pairs
            .clone()
            .any(|(old, new)| old == NEVER_USED && new != NEVER_USED)
        {
            let latest = |(old, new)| if new == NEVER_USED { old } else { new };
            let first_uses: Vec<u32> = pairs.map(latest).collect();
            self.next_order = Some(LaunchOrder {
                layout: order.layout,
                entries: launch_order(order.entries.clone(), &first_uses),
                first_uses,
            });
        }
    }

    /// Ends a step that has succeeded.
    pub(crate) fn commit_order(&mut self) {
        self.order_before_step = None;
        if let Some(order) = self.next_order.take() {
            self.adopt_order(Some(order));
        }
    }

    /// Ends a step that has failed, perhaps before every rank had learnt of a new order.
    pub(crate) fn roll_back_order(&mut self) {
        self.next_order = None;
        if let Some(order) = self.order_before_step.take() {
            self.adopt_order(order);
        }
    }

    /// Takes over the order that another rank, or an earlier run, planned from.
    pub(crate) fn adopt_order(&mut self, order: Option<LaunchOrder>) {
        self.order = order;
        self.plan = None;
    }
}

impl Plan {
    fn new(
        inventory: &Inventory,
        order: &LaunchOrder,
        bucket_bytes: usize,
        packing: Packing,
    ) -> Self {
        let all = &inventory.entries;
        let size = |index: usize| (all[index].dtype, all[index].bytes());
        let bucket = |entries: Vec<usize>| {
            let lengths = entries.iter().map(|&index| all[index].len());
            let ranges = packing.ranges(all[entries[0]].dtype, lengths);
            let params = entries
                .iter()
                .zip(ranges)
                .map(|(&index, range)| BucketParam {
                    path: all[index].path.clone(),
                    shape: all[index].shape.clone(),
                    range,
                });
            Bucket {
                params: params.collect(),
                entries,
            }
        };
        let groups = group_by_size(&order.entries, bucket_bytes, size);
        Self {
            layout: order.layout,
            bucket_bytes,
            packing,
            buckets: groups.into_iter().map(bucket).collect(),
        }
    }
}

/// Only the last bucket cannot overlap backward, so it should be a small part of the whole; and
/// each bucket must be large enough that the link's latency does not show.
fn default_bucket_bytes(gradient_bytes: usize, group: &ProcessGroup, on_gpu: bool) -> usize {
    if on_gpu {
        // A GPU moves megabytes in the time that a launch takes. Through the host, CubeCL waits
        // for the device after each upload of over 10 MiB.
        let largest = match group.transport().name() {
            NCCL => 25 << 20,
            _ => 8 << 20,
        };
        return (gradient_bytes / 4).clamp(4 << 20, largest);
    }
    let smallest = if group.host().link() == LinkKind::SharedMemory {
        1 << 20
    } else {
        256 << 10
    };
    // In host memory a call costs less than packing a MiB for each rank does.
    let largest_mebibytes = group.world_size().min(16);
    (gradient_bytes / 16).clamp(smallest, largest_mebibytes << 20)
}

/// Last used, first launched. Entries not used so far go last, where they hold nothing up if a
/// later step does use them.
fn launch_order(mut entries: Vec<usize>, first_uses: &[u32]) -> Vec<usize> {
    entries.sort_by_key(|&entry| {
        let first_use = first_uses[entry];
        (
            first_use == NEVER_USED,
            std::cmp::Reverse((first_use, entry)),
        )
    });
    entries
}

/// Cuts `items` into groups of one kind and at most `cap` bytes, ordered by their last item. An
/// item of over half the cap is alone, which saves copying it, and does not cut the others' group short.
pub(crate) fn group_by_size<K: PartialEq>(
    items: &[usize],
    cap: usize,
    kind_and_bytes: impl Fn(usize) -> (K, usize),
) -> Vec<Vec<usize>> {
    let mut groups: Vec<(usize, Vec<usize>)> = Vec::new();
    // For each kind: the group being filled, and its bytes.
    let mut open: Vec<(K, usize, usize)> = Vec::new();
    for (position, &item) in items.iter().enumerate() {
        let (kind, bytes) = kind_and_bytes(item);
        if bytes > cap / 2 {
            groups.push((position, vec![item]));
            continue;
        }
        open.retain(|(other, _, filled)| *other != kind || filled + bytes <= cap);
        match open.iter_mut().find(|(other, ..)| *other == kind) {
            Some((_, group, filled)) => {
                *filled += bytes;
                groups[*group].0 = position;
                groups[*group].1.push(item);
            }
            None => {
                open.push((kind, groups.len(), bytes));
                groups.push((position, vec![item]));
            }
        }
    }
    groups.sort_by_key(|(last, _)| *last);
    groups.into_iter().map(|(_, group)| group).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_used_launches_first_and_the_unused_last() {
        assert_eq!(
            launch_order(vec![0, 1, 2, 3], &[4, NEVER_USED, 0, 9]),
            [3, 0, 2, 1]
        );
    }

    #[test]
    fn groups_are_capped_and_of_one_kind() {
        let items = [
            ('a', 4),
            ('b', 2),
            ('a', 4),
            ('a', 4),
            ('a', 20),
            ('b', 2),
            ('a', 1),
        ];
        let groups = group_by_size(&[0, 1, 2, 3, 4, 5, 6], 8, |item| items[item]);
        assert_eq!(groups, [vec![0, 2], vec![4], vec![1, 5], vec![3, 6]]);
    }
}
