//! Takes LoRA's adapters off a model, so that a fetch can merge them.
//!
//! A `Param` has room for one reparameterization, and Burn removes one only by merging it. So the
//! base and both factors are swapped for single numbers, which are merged, and then put back.

use std::any::Any;
use std::collections::HashMap;

use burn::module::{LoraAdapter, ModuleMapper, ModuleVisitor, Param, Reparameterization};
use burn::prelude::*;
use burn::tensor::DType;

use super::survey::Found;
use crate::params::Hidden;
use crate::tensor::{read, widened};
use crate::{Error, Result};

/// Each adapter's scale, by the path of its base. It is empty unless one is on a sharded base.
#[derive(Clone, Default)]
pub(super) struct Adapters(HashMap<String, f64>);

/// By path, the `Param`s that were taken out.
#[derive(Default)]
pub(super) struct Removed(HashMap<String, Box<dyn Any>>);

impl Adapters {
    /// For `module`, which has what was `found`.
    pub(super) fn of<M: Module>(module: &M, found: &[Found], hidden: &Hidden) -> Result<Self> {
        let mut sharded = found.iter().filter(|it| hidden.contains_key(&it.id));
        let Some((_, base)) = sharded.find_map(|it| it.reparameterizations.first()) else {
            return Ok(Self::default());
        };
        let all = found.iter().flat_map(|it| &it.reparameterizations);
        if let Some((name, path)) = all.clone().find(|(name, _)| name != LoraAdapter::NAME) {
            return Err(Error::Usage(format!(
                "`{base}` is sharded and reparameterized, which works only if all of the model's \
                 reparameterizations are LoRA, and `{path}` has `{name}`: leave that out, or raise \
                 `min_shard_bytes`"
            )));
        }
        // Nothing shows a scale but the merged weight, which is here 0 + 1 × 1 × scale.
        let blank = Self(all.map(|(_, path)| (path.clone(), 0.0)).collect());
        let mut reader = Reader(Vec::new(), Ok(blank.clone()));
        blank.remove(module.clone()).0.visit(&mut reader);
        reader.1
    }

    pub(super) fn remove<M: Module>(&self, module: M) -> (M, Removed) {
        let mut swapper = Swapper(Vec::new(), self, Removed::default());
        match self.0.is_empty() {
            true => (module, swapper.2),
            false => (module.map(&mut swapper).materialize(), swapper.2),
        }
    }

    /// The base at `path` and its adapter, if it had one.
    pub(super) fn take<const D: usize>(
        &self,
        removed: &mut Removed,
        path: &str,
    ) -> Option<(Param<Tensor<D>>, LoraAdapter)> {
        let (scale, base) = (*self.0.get(path)?, removed.take(path)?);
        let [a, b] = ["a", "b"].map(|name| removed.take(&format!("{path}.lora.{name}")));
        let (a, b) = (a?, b?);
        Some((base, LoraAdapter { a, b, scale }))
    }
}

impl Removed {
    fn take<const D: usize>(&mut self, path: &str) -> Option<Param<Tensor<D>>> {
        Some(*self.0.remove(path)?.downcast().ok()?)
    }
}

/// The values of an adapter's factors, without autodiff.
#[derive(Clone)]
pub(super) struct Factors(pub(super) [Tensor<2>; 2], pub(super) f64);

impl Factors {
    /// As [`LoraAdapter`] does it.
    pub(super) fn merge<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        let Self([a, b], scale) = self.clone();
        let delta = a.matmul(b).mul_scalar(scale).reshape(base.shape());
        base.cast(delta.dtype()) + delta
    }

    /// Those of the two factors, given the flat `gradient` of the merged weight.
    pub(super) fn gradients(&self, gradient: Tensor<1>) -> [Tensor<2>; 2] {
        let Self([a, b], scale) = self.clone();
        let gradient = gradient.reshape([a.dims()[0], b.dims()[1]]) * scale;
        [
            gradient.clone().matmul(b.transpose()),
            a.transpose().matmul(gradient),
        ]
    }
}

struct Swapper<'a>(Vec<String>, &'a Adapters, Removed);

impl ModuleMapper for Swapper<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.0.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.0.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (path, has_adapter) = (self.0.join("."), |path: &str| self.1.0.contains_key(path));
        let is_factor = (path.rsplit_once(".lora.")).is_some_and(|(base, _)| has_adapter(base));
        if !is_factor && !has_adapter(&path) {
            return param;
        }
        let dtype: DType = widened(param.dtype());
        let options = (&param.lazy_device().inner(), dtype);
        let number = Tensor::full([1; D], f64::from(is_factor), options);
        let swapped = Param::initialized(param.id, number);
        self.2.0.insert(path, Box::new(param));
        swapped
    }
}

struct Reader(Vec<String>, Result<Adapters>);

impl ModuleVisitor for Reader {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.0.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.0.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let adapters = self.1.as_mut().ok();
        if let Some(scale) = adapters.and_then(|it| it.0.get_mut(&self.0.join("."))) {
            match read(param.base()) {
                Ok(data) => *scale = data.iter::<f64>().sum(),
                Err(error) => self.1 = Err(error),
            }
        }
    }
}
