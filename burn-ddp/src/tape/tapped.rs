//! Makes `Param::val` return a tap.

use std::sync::Weak;

use burn::module::{Param, Reparameterization, Reparameterizer};
use burn::prelude::*;

use super::{Listener, Taps, autodiff_id};

#[derive(Module, Debug)]
pub(super) struct Tapped {
    #[module(skip)]
    pub(super) taps: Weak<Taps<dyn Listener>>,
    /// The [`autodiff_id`] of the parameter, unless it is frozen.
    #[module(skip)]
    pub(super) leaf: Option<u64>,
}

impl Reparameterization for Tapped {
    const NAME: &'static str = "ddp";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        match self.taps.upgrade() {
            Some(taps) => taps.tap(self.leaf, base),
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
        let tapped = Self {
            taps: self.taps.clone(),
            leaf: autodiff_id(&param).filter(|_| param.is_require_grad()),
        };
        (param, Some(tapped))
    }
}
