//! Clones of a parameter, which share its id. That is how Burn models tie two layers.

use std::any::Any;
use std::collections::HashMap;

use burn::module::{ModuleMapper, Param, ParamId};
use burn::prelude::*;

use super::{Inventory, hash_values};
use crate::{Error, Result};

/// Makes each later clone the first one again.
pub(crate) fn retie<M: Module>(module: M) -> M {
    struct Firsts(HashMap<ParamId, Box<dyn Any>>);
    impl ModuleMapper for Firsts {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let first = (self.0.entry(param.id)).or_insert_with(|| Box::new(param.clone()));
            first.downcast_ref().cloned().unwrap_or(param)
        }
    }
    module.map(&mut Firsts(HashMap::new()))
}

/// Fails if [`retie`] would change a value.
pub(crate) fn ensure_clones_agree<M: Module>(module: &M) -> Result<()> {
    let (inventory, mut firsts) = (Inventory::of(module)?, HashMap::new());
    for entry in &inventory.entries {
        let first = *firsts.entry(entry.id).or_insert(entry);
        if first.path != entry.path && hash_values(first)? != hash_values(entry)? {
            return Err(unequal_clones(&first.path));
        }
    }
    Ok(())
}

pub(crate) fn unequal_clones(path: &str) -> Error {
    Error::Usage(format!(
        "`{path}` shares its id with a parameter that has other values, and a `Trainer` keeps such \
         clones tied: give them one value, or ids of their own"
    ))
}
