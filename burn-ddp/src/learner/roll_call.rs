//! What the ranks tell each other before each step: their batches, and whether one has to stop.

use burn::train::LearnerModel;

use super::driver::{Driver, OwnBatch};
use crate::comm::gather_plain;
use crate::params::Inventory;
use crate::step::Opening;
use crate::{Batch, Position, Result};

pub(super) struct RollCall {
    /// Whether any rank has to stop.
    pub(super) stop: bool,
    /// By micro-batch. None are left at the end of the data.
    pub(super) totals: Vec<Total>,
    /// Every rank's opening of the step, sent early to save a round trip.
    pub(super) openings: Option<Vec<Opening>>,
}

/// One micro-batch, over all ranks.
pub(super) struct Total {
    pub(super) items: usize,
    pub(super) weight: f64,
    /// The lowest that has a batch in it.
    pub(super) first_rank: usize,
}

impl RollCall {
    /// `own` are this rank's batches, for a step of at most `micro_batches`.
    pub(super) fn take<M: LearnerModel>(
        driver: &Driver<M>,
        Position { epoch, item }: Position,
        (own, micro_batches): (&[OwnBatch<M>], usize),
        must_stop: bool,
    ) -> Result<Self> {
        let mut counts = Vec::from_iter(
            own.iter()
                .flat_map(|(it, items)| [*items as f64, it.weight()]),
        );
        counts.resize(2 * micro_batches, 0.0);
        counts.push(f64::from(must_stop));
        let stepper = &driver.stepper;
        let (mut openings, all) = stepper.group.report(stepper.meter.waiting(|| {
            if stepper.is_alone() {
                return Ok((Vec::new(), vec![counts]));
            }
            let inventory = Inventory::of(&driver.model())?;
            let opening = Opening::of(stepper, &inventory, &stepper.buffers.changes(&inventory)?);
            let label = format!("roll call at item {item} of epoch {}", epoch + 1);
            gather_plain(&stepper.group.host().labelled(label), opening, &counts)
        }))?;

        let total = |at: usize| all.iter().map(|counts| counts[at]).sum::<f64>();
        let stop = total(2 * micro_batches) > 0.0;
        let totals: Vec<Total> = (0..micro_batches)
            .map_while(|index| {
                Some(Total {
                    first_rank: all.iter().position(|counts| counts[2 * index] > 0.0)?,
                    items: total(2 * index) as usize,
                    weight: total(2 * index + 1),
                })
            })
            .collect();
        // Earlier micro-batches would change buffers, and so make the openings out of date.
        let are_valid = totals.len() == 1 && !openings.is_empty();
        for (opening, counts) in openings.iter_mut().zip(&all).filter(|_| are_valid) {
            let batch = Batch::new((), counts[1]).weighed_by(|()| counts[1] / totals[0].weight);
            (opening.total_weight, opening.last_weight) = (batch.weight(), batch.weight());
        }
        let openings = are_valid.then_some(openings);
        Ok(Self {
            stop,
            totals,
            openings,
        })
    }
}
