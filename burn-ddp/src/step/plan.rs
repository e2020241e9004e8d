//! Which gradients share a bucket, and in which order buckets launch.
//!
//! From three ranks on, the order of summation follows the offsets in a bucket. So a plan depends
//! on the order of first use alone, never on timing, and a rerun gives the same bits.

use std::sync::Arc;

use burn::prelude::*;
use serde::{Deserialize, Serialize};

use super::{BucketParam, Step};
use crate::params::Inventory;
use crate::tape::NEVER_USED;
use crate::tensor::{Packing, cast};
use crate::{Error, ReduceOp, Result};

/// How a strategy wants gradients cut into buckets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Bucketing {
    pub(crate) bytes: usize,
    pub(crate) packing: Packing,
    /// Whether f16 gradients are packed as f32. In f16, small ones would vanish if scaled before
    /// the sum, and large ones overflow if after.
    pub(crate) widens_f16: bool,
}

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
    pub(super) bucketing: Bucketing,
    pub(super) buckets: Vec<Bucket>,
}

#[derive(Debug)]
pub(super) struct Bucket {
    pub(super) entries: Vec<usize>,
    pub(super) params: Arc<[BucketParam]>,
}

/// Keeps the launch order that the ranks have agreed on, and the plan that follows from it.
#[derive(Clone, Default)]
pub(crate) struct Planner {
    order: Option<Arc<LaunchOrder>>,
    plan: Option<Arc<Plan>>,
    /// Takes over in the next step.
    next_order: Option<LaunchOrder>,
}

impl Planner {
    /// Starts from the order that another rank, or an earlier run, planned from.
    pub(crate) fn with_order(order: Option<LaunchOrder>) -> Self {
        Self {
            order: order.map(Arc::new),
            ..Self::default()
        }
    }

    pub(crate) fn order(&self) -> Option<LaunchOrder> {
        self.order.as_deref().cloned()
    }

    /// The plan for `step`. When its model's layout is new, the ranks agree on an order first.
    pub(super) fn plan(&mut self, step: &Step, first_uses: &[u32]) -> Result<Arc<Plan>> {
        let inventory = &step.inventory;
        let order = match &mut self.order {
            Some(order) if order.layout == inventory.layout => order,
            stale => {
                let mut earliest = first_uses.to_vec();
                let peers = step.group.host().labelled("bucket plan");
                peers.all_reduce(&mut earliest, ReduceOp::Min)?;
                let leaves = inventory.leaves().filter(|(_, entry)| entry.len() > 0);
                self.plan = None;
                stale.insert(Arc::new(LaunchOrder {
                    layout: inventory.layout,
                    entries: launch_order(leaves.map(|(index, _)| index).collect(), &earliest),
                    first_uses: earliest,
                }))
            }
        };
        let bucketing = step.strategy.bucketing(step);
        self.plan.take_if(|plan| plan.bucketing != bucketing);
        let new_plan = || Arc::new(Plan::new(inventory, order, bucketing));
        Ok(self.plan.get_or_insert_with(new_plan).clone())
    }

    /// Makes a new order for the next step if `first_uses`, which are equal on all ranks, show a
    /// use of an entry that had none so far. Its bucket would otherwise always launch last.
    pub(super) fn learn_order(&mut self, first_uses: &[u32]) {
        let Some(order) = self.next_order.as_ref().or(self.order.as_deref()) else {
            return;
        };
        let pairs = order.first_uses.iter().zip(first_uses);
        if (pairs.clone()).any(|(&old, &new)| old == NEVER_USED && new != NEVER_USED) {
            let latest = |(&old, &new)| if new == NEVER_USED { old } else { new };
            let first_uses: Vec<u32> = pairs.map(latest).collect();
            self.next_order = Some(LaunchOrder {
                layout: order.layout,
                entries: launch_order(order.entries.clone(), &first_uses),
                first_uses,
            });
        }
    }

    pub(super) fn for_next_step(self) -> Self {
        match self.next_order {
            Some(order) => Self::with_order(Some(order)),
            None => self,
        }
    }
}

impl Plan {
    fn new(inventory: &Inventory, order: &LaunchOrder, bucketing: Bucketing) -> Self {
        let all = &inventory.entries;
        let bucket = |entries: Vec<usize>| {
            let lengths = entries.iter().map(|&index| all[index].len());
            let ranges = bucketing.packing.ranges(all[entries[0]].dtype, lengths);
            let param = |(&index, range): (&usize, _)| BucketParam {
                path: all[index].path.clone(),
                shape: all[index].shape.clone(),
                range,
            };
            let params = entries.iter().zip(ranges).map(param).collect();
            Bucket { entries, params }
        };
        let groups = inventory.groups(&order.entries, bucketing.bytes);
        let buckets = groups.into_iter().map(bucket).collect();
        Self { bucketing, buckets }
    }

    /// Gives what came back for bucket number `index` the device and the type of its parameters.
    pub(super) fn fit(&self, step: &Step, index: usize, tensor: Tensor<1>) -> Result<Tensor<1>> {
        let bucket = &self.buckets[index];
        let first = &step.inventory.entries[bucket.entries[0]];
        let ([len], expected) = (
            tensor.dims(),
            bucket.params.last().map_or(0, |it| it.range.end),
        );
        if len != expected {
            return Err(Error::Usage(format!(
                "rank {}: the hook or transport gave {len} values for bucket {index}, which holds \
                 {expected}",
                step.group.rank()
            )));
        }
        let tensor = tensor.to_device(&first.tensor.device().inner());
        Ok(cast(tensor, first.dtype))
    }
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
}
