//! Makes `Param::val` fetch a sharded weight, on a clone of the model that lasts for one pass.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use burn::module::{LoraAdapter, ModuleMapper, Param, Reparameterization, Reparameterizer};
use burn::prelude::*;

use super::lora::Removed;
use super::param::Typed;
use super::pass::Pass;
use super::{ShardedParam, Shards};
use crate::tape::embedding_tables;

#[derive(Module, Debug)]
struct Gathered {
    lora: Option<LoraAdapter>,
    /// `None` for a parameter that is whole, and only has an adapter.
    #[module(skip)]
    source: Option<Source>,
}

#[derive(Clone, Debug)]
pub(super) struct Source {
    pass: Weak<Pass>,
    pub(super) param: usize,
    pub(super) may_cast: bool,
}

impl Reparameterization for Gathered {
    const NAME: &'static str = "sharded";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        let Some(source) = &self.source else {
            return merged(self.lora.as_ref(), base);
        };
        // Burn gives this no way to fail, and any value would pass for the weight.
        let pass = source.pass.upgrade().expect(
            "a sharded model was used after the closure that it was given to: to keep one, use \
             `Trainer::gather`",
        );
        pass.weight(source, base, self.lora.as_ref())
    }
}

pub(super) fn merged<const D: usize>(lora: Option<&LoraAdapter>, base: Tensor<D>) -> Tensor<D> {
    lora.into_iter().fold(base, |base, lora| lora.apply(base))
}

/// `module`, with the weights of `pass` in reach.
pub(super) fn gathered<M: Module>(shards: &Shards, pass: &Arc<Pass>, module: &M) -> M {
    let uncast = match shards.config.precision.dtype() {
        Some(_) => embedding_tables(module),
        None => HashSet::new(),
    };
    let (module, removed) = shards.adapters.remove(module.clone());
    module.apply_reparameterization(Gatherer {
        shards,
        pass,
        removed,
        uncast,
    })
}

struct Gatherer<'a> {
    shards: &'a Shards,
    pass: &'a Arc<Pass>,
    removed: Removed,
    uncast: HashSet<String>,
}

impl Reparameterizer for Gatherer<'_> {
    type Reparam = Gathered;

    fn reparameterize<const D: usize>(
        &mut self,
        path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Gathered>) {
        let (base, lora) = self.shards.adapters.take(&mut self.removed, path).unzip();
        let param = base.unwrap_or(param);
        let index = self.shards.hidden.get(&param.id).copied();
        let source = index.map(|param| Source {
            pass: Arc::downgrade(self.pass),
            param,
            may_cast: !self.uncast.contains(path),
        });
        let has_autodiff = param.lazy_device().is_autodiff();
        let base = index.and_then(|index| self.pass.base(index));
        let base = base.map(|it| if has_autodiff { it } else { it.valid() });
        let is_plain = lora.is_none() && source.is_none();
        let gathered = (!is_plain).then_some(Gathered { lora, source });
        (base.unwrap_or(param), gathered)
    }
}

/// What takes the place of each sharded parameter of a model.
pub(super) trait Substitute: Sized {
    fn param<const D: usize>(
        &mut self,
        index: usize,
        param: &ShardedParam,
        typed: &Typed<D>,
    ) -> Param<Tensor<D>>;

    fn apply<M: Module>(self, shards: &Shards, module: M) -> M {
        module.map(&mut Substitution(shards, self))
    }
}

struct Substitution<'a, T>(&'a Shards, T);

impl<T: Substitute> ModuleMapper for Substitution<'_, T> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let index = self.0.hidden.get(&param.id).copied();
        let sharded = index.map(|index| (index, &self.0.params[index]));
        let other = sharded.and_then(|(index, it)| Some(self.1.param(index, it, it.typed()?)));
        other.unwrap_or(param)
    }
}

/// `module`, with the right shapes for its summary.
#[cfg(feature = "train")]
pub(crate) fn with_stand_ins<M: Module>(shards: &Shards, module: M) -> M {
    struct StandIns;
    impl Substitute for StandIns {
        fn param<const D: usize>(
            &mut self,
            _: usize,
            param: &ShardedParam,
            typed: &Typed<D>,
        ) -> Param<Tensor<D>> {
            typed.with_stand_in(param.path(), param.trainable)
        }
    }
    StandIns.apply(shards, module)
}
