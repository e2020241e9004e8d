//! Looks at a model's float parameters without making the lazy ones.

use std::collections::{BTreeSet, HashMap, HashSet};

use burn::module::{ModuleVisitor, Param, ParamId};
use burn::prelude::*;
use burn::tensor::DType;

use super::Shards;
use super::param::Place;
use crate::params::{Skeleton, list, replace_ids};

/// A parameter with all its clones.
pub(super) struct Found {
    pub(super) id: ParamId,
    pub(super) places: Vec<Place>,
    pub(super) len: usize,
    /// For a lazy one, that of its device.
    pub(super) dtype: DType,
    /// The name of its reparameterization, such as `lora`, with the place that has it.
    pub(super) reparameterizations: Vec<(String, String)>,
    /// Whether it belongs to another's reparameterization, as LoRA's factors do.
    pub(super) is_factor: bool,
}

pub(super) fn survey<M: Module>(module: &M) -> Vec<Found> {
    let mut surveyor = Surveyor::default();
    module.visit(&mut surveyor);
    surveyor.found
}

/// The ids of what looks like a frozen parameter to a visitor, and is read and written otherwise
/// than by `Param::val`. Only such a tensor ignores a new id.
pub(super) fn running_statistics<M: Module>(module: &M) -> HashSet<ParamId> {
    let new_ids = HashMap::from_iter(list(module).iter().map(|it| (it.id, ParamId::new())));
    let ids = list(&replace_ids(module.clone(), &new_ids)).into_iter();
    (ids.map(|it| it.id).filter(|id| new_ids.contains_key(id))).collect()
}

/// In a sharded model, the paths of the tensors that stay whole and hold a NaN. It makes lazy ones.
pub(super) fn with_nan<M: Module>(shards: &Shards, module: &M) -> BTreeSet<String> {
    struct Finder(HashSet<ParamId>);
    impl ModuleVisitor for Finder {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let value = param.base().without_autodiff();
            if value.dtype().is_float() && value.shape().num_elements() > 0 {
                let has_nan = value.contains_nan().try_into_scalar::<bool>();
                self.0
                    .extend(has_nan.is_ok_and(|it| it).then_some(param.id));
            }
        }
    }
    let mut finder = Finder(HashSet::new());
    if shards.is_on() {
        Skeleton::new(module.clone(), &shards.hidden).visit(&mut finder);
    }
    let found = list(module)
        .into_iter()
        .filter(|it| finder.0.contains(&it.id));
    found.map(|it| it.path).collect()
}

#[derive(Default)]
struct Surveyor {
    /// Each name on the way, and whether it is that of a reparameterization.
    path: Vec<(String, bool)>,
    entries: usize,
    floats: usize,
    found: Vec<Found>,
    by_id: HashMap<ParamId, usize>,
    last: usize,
}

impl Surveyor {
    fn path(&self) -> String {
        Vec::from_iter(self.path.iter().map(|(name, _)| name.as_str())).join(".")
    }
}

impl ModuleVisitor for Surveyor {
    fn enter_module(&mut self, name: &str, container: &str) {
        // Burn enters a reparameterization right after it has shown the parameter.
        let is_reparameterization = container == "Reparameterization";
        if is_reparameterization {
            let own = (name.into(), self.path());
            self.found[self.last].reparameterizations.push(own);
        }
        self.path.push((name.into(), is_reparameterization));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.last = *self.by_id.entry(param.id).or_insert(self.found.len());
        if self.last == self.found.len() {
            self.found.push(Found {
                id: param.id,
                places: Vec::new(),
                len: param.lazy_shape().num_elements(),
                dtype: match param.is_initialized() {
                    true => param.dtype(),
                    false => param.lazy_device().settings().float_dtype.into(),
                },
                reparameterizations: Vec::new(),
                is_factor: self.path.iter().any(|it| it.1),
            });
        }
        let (path, entry, float) = (self.path(), self.entries, self.floats);
        (self.found[self.last].places).push(Place { path, entry, float });
        (self.entries, self.floats) = (entry + 1, float + 1);
    }

    fn visit_int<const D: usize>(&mut self, _: &Param<Tensor<D, Int>>) {
        self.entries += 1;
    }

    fn visit_bool<const D: usize>(&mut self, _: &Param<Tensor<D, Bool>>) {
        self.entries += 1;
    }
}
