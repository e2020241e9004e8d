//! One rank's pass through the validation set.

use burn::train::{InferenceStep, LearnerModel};

use super::data::{Pass, ensure_one_stream};
use super::events::Events;
use super::relay::Own;
use super::settings::BatchWeight;
use crate::comm::on_any_rank;
use crate::strategy::sharded::{Shards, lend};
use crate::{Position, ProcessGroup, Result};

type Input<M> = <M as InferenceStep>::Input;

pub(super) struct Validation<'a, M: LearnerModel> {
    pub(super) group: &'a ProcessGroup,
    pub(super) model: M,
    pub(super) weight: Option<&'a BatchWeight<Input<M>>>,
    /// The number of finished epochs.
    pub(super) epoch: usize,
    /// The length of this rank's loader, and how many ranks go through that together.
    pub(super) extent: (usize, usize),
}

impl<M: LearnerModel> Validation<'_, M> {
    /// Shows this rank's `share` to the metrics, and returns its number of items. Every rank makes
    /// this call. They go batch by batch together only if the metrics need each other's outputs,
    /// or the model is sharded.
    pub(super) fn run(
        &self,
        (share, shards): (Option<Pass<Input<M>>>, &mut Shards),
        events: &mut Events<M>,
        must_stop: impl Fn() -> bool,
    ) -> Result<usize> {
        let mut batches = share.as_ref().map(Pass::batches);
        let (mut own_items, peers) = (0, self.group.host());
        loop {
            let next = batches.as_mut().filter(|_| !must_stop());
            let next = next.and_then(|it| it.next(|| ())).transpose();
            let next = next.unwrap_or_else(|error| {
                events.interrupter.fail(error);
                None
            });
            let mut goes_on = next.is_some();
            if events.valid.is_on() || shards.is_on() {
                let [has_batch, stops] = on_any_rank(peers, "validation", [goes_on, must_stop()])?;
                goes_on = has_batch && !stops;
            }
            // After a failure of the group, this pass would be thrown away.
            peers.check()?;
            if !goes_on {
                break;
            }
            let own = lend(shards, &self.model, |model| {
                next.map(|(input, items)| Own {
                    weight: self.weight.map_or(items as f64, |weight| weight(&input)),
                    output: InferenceStep::step(model, input),
                    items,
                    leads: true,
                })
            })?;
            own_items += own.as_ref().map_or(0, |it| it.items);
            let (epoch, item) = (self.epoch, own_items * self.extent.1);
            events.valid_batch(own, Position { epoch, item }, self.extent.0)?;
        }
        ensure_one_stream(self.group, batches.as_ref(), must_stop())?;
        Ok(own_items)
    }
}
