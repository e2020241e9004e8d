//! Makes `Param::val` return a tap, and tracks the taps that backward has yet to reach.

use std::sync::{Arc, Weak};

use burn::module::{Param, Reparameterization, Reparameterizer};
use burn::prelude::*;

use super::Step;
use super::plan::NEVER_USED;

/// A clone of `model` that is tapped for as long as `step` lives. The user's own holds no hook.
pub(super) fn attach<M: Module>(model: &M, step: &Arc<Step>) -> M {
    model.clone().apply_reparameterization(Tapped {
        step: Arc::downgrade(step),
    })
}

#[derive(Module, Debug)]
struct Tapped {
    #[module(skip)]
    step: Weak<Step>,
}

impl Reparameterization for Tapped {
    const NAME: &'static str = "ddp";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        match self.step.upgrade() {
            Some(step) => step.tap(base),
            None => base,
        }
    }
}

/// A parameter with a reparameterization of its own keeps that one, and so bypasses the taps.
impl Reparameterizer for Tapped {
    type Reparam = Self;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Self>) {
        let tapped = param.is_require_grad().then(|| self.clone());
        (param, tapped)
    }
}

/// The uses of parameters in one step. Each has a tap, on a level of the ladder that rises with
/// the uses; backward comes down through the levels.
pub(super) struct Uses {
    count: usize,
    collectives: usize,
    first: Vec<u32>,
    /// By entry, the levels of its taps that have not run, lowest first.
    waiting: Vec<Vec<usize>>,
}

impl Uses {
    pub(super) fn new(entries: usize) -> Self {
        Self {
            count: 0,
            collectives: 0,
            first: vec![NEVER_USED; entries],
            waiting: vec![Vec::new(); entries],
        }
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// By entry, the number of uses before its first.
    pub(super) fn first(&self) -> &[u32] {
        &self.first
    }

    pub(super) fn add(&mut self, entry: usize, level: usize) {
        self.first[entry] = self.first[entry].min(self.count as u32);
        self.waiting[entry].push(level);
        self.count += 1;
    }

    /// Gives a level to a differentiable collective, and returns its number, from 1.
    pub(super) fn add_collective(&mut self) -> usize {
        self.count += 1;
        self.collectives += 1;
        self.collectives
    }

    pub(super) fn remove(&mut self, entry: usize, level: usize) {
        if let Some(at) = self.waiting[entry]
            .iter()
            .rposition(|other| *other == level)
        {
            self.waiting[entry].remove(at);
        }
    }

    /// Whether no tap of `entry` can still run once backward has come down to `level`. One above
    /// that has not run belongs to an output that this loss does not depend on.
    pub(super) fn is_complete(&self, entry: usize, level: usize) -> bool {
        self.waiting[entry]
            .first()
            .is_none_or(|lowest| *lowest > level)
    }
}
