//! One micro-batch: its state, and the taps on its forward.

mod backward;
mod end;

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use burn::prelude::*;
use burn_ddp_gloo::Work;

use super::exchange::{Exchange, Setting};
use super::taps::{self, Uses};
use super::turn::Turn;
use super::{Reducer, Shares};
use crate::decorator::{Anchors, Ladder, Leaf, node_id, open_leaves};
use crate::replica::Inventory;
use crate::support::{lock, warn};
use crate::{Error, ProcessGroup, Result};

/// The state of one micro-batch. Taps refer to it weakly, so dropping it leaves nothing behind.
pub(crate) struct Step {
    group: ProcessGroup,
    inventory: Arc<Inventory>,
    reducer: Arc<Mutex<Reducer>>,
    weight: f64,
    /// `None` in a micro-batch that only accumulates.
    setting: Option<Arc<Setting>>,
    /// The last of them to run ends a backward.
    anchors: Anchors,
    entry_of_node: HashMap<u64, usize>,
    /// The groups on which differentiable collectives were enqueued.
    groups_to_check: Mutex<Vec<ProcessGroup>>,
    state: Mutex<State>,
}

struct State {
    leaves: Vec<Option<Leaf>>,
    uses: Uses,
    /// By entry, the sum of what its taps caught in the backward under way.
    caught: Vec<Option<Tensor<1>>>,
    /// The backward under way, if it communicates, and its announcement unless it is the first.
    exchange: Option<(Exchange, Option<Work<Result<Turn>>>)>,
    /// The level of the last tap that ran.
    level: usize,
    /// The anchors whose tap or collective has run, and which have yet to run themselves.
    open_anchors: usize,
    /// Differentiable collectives that backward has yet to reach.
    collectives_ahead: usize,
    /// When the backward under way first reached this step.
    backward_since: Option<Instant>,
    backwards_done: usize,
    /// The ranks that ran the last backward.
    ran: Vec<usize>,
    /// By entry, whether its gradient may have grown after the anchors ran.
    late: Vec<bool>,
    /// By entry, whether the step has given it a gradient.
    given: Vec<bool>,
    /// Backward cannot return an error, so the first is kept for the end of the step.
    error: Option<Error>,
}

impl Step {
    /// Starts a micro-batch, which communicates if it has the `shares` of step number `step`.
    pub(crate) fn begin(
        group: &ProcessGroup,
        reducer: &Arc<Mutex<Reducer>>,
        inventory: &Arc<Inventory>,
        weight: f64,
        shares: Option<(Shares, u64)>,
    ) -> Arc<Self> {
        let count = inventory.entries.len();
        let device = inventory.device.clone().unwrap_or_else(|| group.device());
        let root = Tensor::zeros([1], &device.autodiff()).require_grad();
        let opened = open_leaves(
            &root,
            inventory.leaves().map(|(_, entry)| entry.tensor.dispatch()),
        );
        let mut leaves: Vec<Option<Leaf>> = (0..count).map(|_| None).collect();
        for ((index, _), leaf) in inventory.leaves().zip(opened) {
            leaves[index] = Some(leaf);
        }
        let nodes = inventory
            .leaves()
            .filter_map(|(index, entry)| Some((entry.node?, index)));
        let step = Arc::new_cyclic(|step: &Weak<Self>| Self {
            group: group.clone(),
            inventory: inventory.clone(),
            reducer: reducer.clone(),
            weight,
            setting: shares.map(|(shares, step)| {
                Arc::new(Setting {
                    group: group.clone(),
                    inventory: inventory.clone(),
                    shares,
                    step,
                })
            }),
            anchors: Anchors {
                root,
                on_backward: Self::on_anchor(step.clone()),
            },
            entry_of_node: nodes.collect(),
            groups_to_check: Mutex::default(),
            state: Mutex::new(State {
                leaves,
                uses: Uses::new(count),
                caught: vec![None; count],
                exchange: None,
                level: usize::MAX,
                open_anchors: 0,
                collectives_ahead: 0,
                backward_since: None,
                backwards_done: 0,
                ran: Vec::new(),
                late: vec![false; count],
                given: vec![false; count],
                error: None,
            }),
        });
        group.set_current_step(&step);
        step
    }

    pub(crate) fn attach<M: Module>(self: &Arc<Self>, model: &M) -> M {
        taps::attach(model, self)
    }

    /// The weight of this rank's batch.
    pub(crate) fn weight(&self) -> f64 {
        self.weight
    }

    /// Makes the step fail with `error`, unless it has failed already.
    pub(crate) fn fail(&self, error: Error) {
        lock(&self.state).error.get_or_insert(error);
    }

    /// Has the end of this micro-batch check the calls that are enqueued on `group`.
    pub(crate) fn check_at_end(&self, group: &ProcessGroup) {
        let mut groups = lock(&self.groups_to_check);
        let is_checked_anyway = self.setting.is_some() && group.is_same(&self.group);
        if !is_checked_anyway && !groups.iter().any(|other| other.is_same(group)) {
            groups.push(group.clone());
            self.group.synchronize_with(group);
        }
    }

    /// Whether all ranks have run backward, and so know that none has an exchange to catch up on.
    pub(crate) fn ran_everywhere(&self) -> bool {
        let state = lock(&self.state);
        state.error.is_none() && state.ran.len() == self.group.world_size()
    }

    /// An identity on one use of a parameter, whose gradient goes to this step and not to the leaf.
    pub(super) fn tap<const D: usize>(self: &Arc<Self>, base: Tensor<D>) -> Tensor<D> {
        let Some(&entry) = node_id(&base).and_then(|node| self.entry_of_node.get(&node)) else {
            return base;
        };
        let mut state = lock(&self.state);
        let level = Ladder::shared_level(state.uses.count());
        state.uses.add(entry, level);
        let rung = self.rung(level);
        drop(state);

        let step = Arc::downgrade(self);
        self.anchors.record(base, rung, move |node| {
            let gradient = node.take_gradient();
            match step.upgrade() {
                Some(step) => step.catch(entry, level, gradient, node.gradients()),
                None => warn("a gradient is lost: call `backward()` in the step that ran forward"),
            }
        })
    }

    fn rung(&self, level: usize) -> Tensor<1> {
        let device = self.anchors.root.device();
        lock(&self.reducer).ladder(&device).rung(level, &device)
    }

    /// Notes a collective in the coming backward, and returns its number and a parent for its
    /// node. That lifts it like a tap, so that ranks whose graphs differ keep one order.
    pub(crate) fn expect_collective(self: &Arc<Self>) -> (usize, Tensor<1>) {
        let mut state = lock(&self.state);
        state.collectives_ahead += 1;
        let rung = self.rung(Ladder::own_level(state.uses.count()));
        let number = state.uses.add_collective();
        drop(state);
        (number, self.anchors.record(rung.clone(), rung, |_| ()))
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Step")
    }
}
