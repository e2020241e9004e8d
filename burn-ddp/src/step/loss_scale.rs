//! The loss scale of f16, without which small gradients would round to zero in backward.
//!
//! Gradients lose the scale as they leave the tape. So buckets, hooks, accumulation and the closure
//! never see it.

use std::collections::{HashMap, HashSet};

use burn::module::{ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;
use serde::{Deserialize, Serialize};

use super::edits::Given;
use crate::tensor::{are_clones, cast, flatten, sum, widen};

/// The largest power of two in f16, so that a loss in f16 can have it as its gradient.
const FIRST: f64 = 32768.0;
/// Gradients that stay zero would otherwise let it grow until f32 overflows.
const LARGEST: f64 = (1_u64 << 32) as f64;
/// It doubles after so many steps with no overflow.
const PATIENCE: u32 = 2000;

/// Checkpoints store this, so its fields are a format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LossScale {
    pub(super) value: f64,
    good_steps: u32,
}

impl Default for LossScale {
    fn default() -> Self {
        Self::fresh(FIRST)
    }
}

impl LossScale {
    fn fresh(value: f64) -> Self {
        let good_steps = 0;
        Self { value, good_steps }
    }

    /// That of the next step. `None` if the scale cannot be what made this one overflow.
    pub(super) fn next(self, has_overflowed: bool) -> Option<Self> {
        let (value, good_steps) = (self.value, self.good_steps + 1);
        match has_overflowed {
            true => (value > 1.0).then(|| Self::fresh(value / 2.0)),
            false if good_steps < PATIENCE => Some(Self { value, good_steps }),
            false => Some(Self::fresh((value * 2.0).min(LARGEST))),
        }
    }
}

/// The loss scale within one micro-batch.
pub(super) struct Scaling {
    scale: f64,
    /// During a scaled backward, the gradients that it has been given, which have no scale.
    given: Option<HashMap<ParamId, Given>>,
    marked: HashSet<ParamId>,
    /// The sum of all of this rank's gradients, which is finite unless one has overflowed.
    pub(super) probe: Option<Tensor<1>>,
}

impl Scaling {
    pub(super) fn new(scale: LossScale) -> Self {
        Self {
            scale: scale.value,
            given: None,
            marked: HashSet::new(),
            probe: None,
        }
    }

    /// Returns what to multiply the loss by.
    pub(super) fn begin(&mut self) -> f64 {
        self.given = Some(HashMap::new());
        self.scale
    }

    pub(super) fn has_begun(&self) -> bool {
        self.given.is_some()
    }

    pub(super) fn unscale(&mut self, gradient: Tensor<1>) -> Tensor<1> {
        let gradient = gradient * self.scale.recip();
        let total = cast(widen(gradient.clone()).sum(), DType::F32);
        self.probe = sum(self.probe.take(), Some(total));
        gradient
    }

    pub(super) fn note_given(&mut self, id: ParamId, gradient: &Given) {
        if let Some(given) = &mut self.given {
            given.insert(id, gradient.clone());
        }
    }

    /// For what stands in for a sharded gradient. It has no scale, whatever is added to it.
    pub(super) fn note_marker(&mut self, id: ParamId) {
        self.marked.insert(id);
    }

    /// Unscales the part of `gradients` that came by another way than the taps.
    pub(super) fn end<M: Module>(&mut self, module: &M, gradients: &mut GradientsParams) {
        module.visit(&mut Remainders {
            given: self.given.take().unwrap_or_default(),
            seen: std::mem::take(&mut self.marked),
            scaling: self,
            gradients,
        });
    }
}

struct Remainders<'a> {
    given: HashMap<ParamId, Given>,
    seen: HashSet<ParamId>,
    scaling: &'a mut Scaling,
    gradients: &'a mut GradientsParams,
}

impl ModuleVisitor for Remainders<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let id = param.id;
        let Some(found) = self.gradients.get::<D>(id).filter(|_| self.seen.insert(id)) else {
            return;
        };
        let shape = found.shape();
        let whole = match self.given.remove(&id) {
            Some(given) if are_clones(&found.clone().into_dispatch(), &given.shaped) => return,
            Some(Given { flat, .. }) => self.scaling.unscale(flatten(found) - flat.clone()) + flat,
            None => self.scaling.unscale(flatten(found)),
        };
        self.gradients.register::<D>(id, whole.reshape(shape));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(scale: LossScale, good_steps: u32) -> LossScale {
        (0..good_steps).fold(scale, |scale, _| scale.next(false).unwrap())
    }

    #[test]
    fn it_doubles_only_after_a_full_run_of_good_steps_and_not_for_ever() {
        let almost = after(LossScale::default(), 1999);
        assert_eq!((almost.value, after(almost, 1).value), (32768.0, 65536.0));
        let halved = almost.next(true).unwrap();
        assert_eq!(after(halved, 1999).value, 16384.0);
        assert_eq!(after(halved, 2000 * 200).value, LARGEST);
    }
}
