//! Makes `Param::val` return a tap.

use std::collections::HashSet;
use std::sync::Weak;

use burn::module::{Param, Reparameterization, Reparameterizer};
use burn::prelude::*;

use super::{Listener, Taps, autodiff_id};

#[derive(Module, Debug)]
pub(super) struct Tapped {
    #[module(skip)]
    taps: Weak<Taps<dyn Listener>>,
    /// The [`autodiff_id`] of the parameter, unless it is frozen.
    #[module(skip)]
    leaf: Option<u64>,
    may_cast: bool,
}

impl Reparameterization for Tapped {
    const NAME: &'static str = "ddp";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        match self.taps.upgrade() {
            Some(taps) => taps.tap(self.leaf, base, self.may_cast),
            None => base,
        }
    }
}

/// A parameter with a reparameterization of its own keeps that one, and so bypasses the taps.
pub(super) struct Tapper {
    pub(super) taps: Weak<Taps<dyn Listener>>,
    /// The paths of the parameters that mixed precision leaves as they are.
    pub(super) uncast: HashSet<String>,
}

impl Reparameterizer for Tapper {
    type Reparam = Tapped;

    fn reparameterize<const D: usize>(
        &mut self,
        path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Tapped>) {
        let tapped = Tapped {
            taps: self.taps.clone(),
            leaf: autodiff_id(&param).filter(|_| param.is_require_grad()),
            may_cast: !self.uncast.contains(path),
        };
        (param, Some(tapped))
    }
}
