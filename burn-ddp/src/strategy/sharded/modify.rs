//! Lets the user's code load, freeze or adapt a sharded model.
//!
//! Burn passes each tensor that it loads through its parameter's load mapper. Ours keeps the
//! tensor on its owners and returns a stand-in, so any loader works, one tensor at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use burn::backend::DispatchTensor;
use burn::module::{ModuleMapper, Param};
use burn::prelude::*;

use super::gathered::Substitute;
use super::lora::Adapters;
use super::param::{Place, Typed};
use super::survey::{survey, with_nan};
use super::{ShardedParam, Shards};
use crate::comm::gather;
use crate::params::{
    Listed, Skeleton, ensure_clones_agree, hash_data, list, restore_ids, unequal_clones,
};
use crate::support::lock;
use crate::tensor::{are_clones, flatten, read, with_autodiff_of};
use crate::{Error, Result};

/// The stand-ins that the user's code has been given.
#[derive(Default)]
struct Inbox {
    /// By parameter.
    stand_ins: HashMap<usize, Vec<StandIn>>,
    error: Option<Error>,
}

#[derive(Clone)]
struct StandIn {
    /// Without autodiff.
    tensor: DispatchTensor,
    /// `None` if it stands for the weight as it was. A load counts only if its stand-in comes back.
    hash: Option<u64>,
    /// What was loaded, on an owner.
    value: Option<Tensor<1>>,
}

/// The model before the change.
struct Before {
    listed: Vec<Listed>,
    with_nan: BTreeSet<String>,
}

/// A changed model, with the stand-ins that came back in it.
struct Changed<M> {
    module: M,
    params: Vec<(ShardedParam, StandIn)>,
    adapters: Adapters,
}

/// Returns what `change` makes of `module`. Every rank makes this call, but for one that
/// `is_joining`.
pub(crate) fn modify<M: Module>(
    shards: &mut Shards,
    (module, is_joining): (M, bool),
    change: impl FnOnce(M) -> Result<M>,
) -> Result<M> {
    let inbox = Arc::<Mutex<Inbox>>::default();
    let before = Before {
        listed: list(&module),
        with_nan: with_nan(shards, &module),
    };
    let loadable = Loadable {
        shards,
        inbox: &inbox,
        times_met: HashMap::new(),
    };
    let module = loadable.apply(shards, module);
    shards.take_read();
    let changed = change(module);
    let inbox = std::mem::take(&mut *lock(&inbox));
    let changed = changed.and_then(|module| collect(shards, module, inbox, &before));
    if !is_joining {
        let summary = |(param, it): &(ShardedParam, StandIn)| (it.hash, param.trainable);
        let own = changed
            .as_ref()
            .map(|it| it.params.iter().map(summary).collect());
        ensure_alike(shards, own.map_err(ToString::to_string))?;
    }
    let Changed {
        module,
        params,
        adapters,
    } = changed?;

    let (params, stand_ins): (Vec<_>, Vec<_>) = params.into_iter().unzip();
    for (owned, stand_in) in shards.owned.iter_mut().zip(stand_ins) {
        if let Some((owned, value)) = owned.as_mut().zip(stand_in.value) {
            owned.value = value;
        }
    }
    (shards.params, shards.adapters) = (params.into(), adapters);
    shards.has_clones = survey(&module).iter().any(|it| it.places.len() > 1);
    shards.forget_copies();
    Ok(module)
}

/// Checks the user's `module`, and puts its sharded parameters back at rest.
fn collect<M: Module>(
    shards: &Shards,
    module: M,
    inbox: Inbox,
    before: &Before,
) -> Result<Changed<M>> {
    inbox.error.map_or(Ok(()), Err)?;
    let was_read = shards.take_read();
    let found = survey(&module);
    let places = found.iter().flat_map(|it| &it.places);
    let places = HashMap::from_iter(places.map(|it| (it.path.clone(), it.clone())));
    let indexed = shards.params.iter().enumerate();
    let paths = indexed.flat_map(|(at, it)| it.places.iter().map(move |it| (it.path.as_str(), at)));
    let mut collector = Collector {
        old: &shards.params,
        by_path: paths.collect(),
        places,
        stand_ins: inbox.stand_ins,
        path: Vec::new(),
        new: BTreeMap::new(),
        unequal: None,
    };
    let module = restore_ids(module.map(&mut collector), &before.listed)?;
    if let Some(path) = collector.by_path.keys().min() {
        return Err(replaced(path));
    }
    collector
        .unequal
        .map_or(Ok(()), |it| Err(unequal_clones(&it)))?;
    let found = survey(&module);
    for it in &found {
        let old = shards.hidden.get(&it.id).map(|&at| &shards.params[at]);
        if let Some(copied) = old.filter(|old| old.places.len() != it.places.len()) {
            return Err(replaced(copied.path()));
        }
    }
    let skeleton = Skeleton::new(module.clone(), &shards.hidden);
    let nan = (&with_nan(shards, &module) - &before.with_nan).pop_first();
    if let Some(path) = was_read.map(|it| it.path().to_owned()).or(nan) {
        return Err(Error::Usage(format!(
            "a sharded weight has no values inside `Trainer::modify`, and `{path}` is one that was \
             read, or holds the NaN of one: read them with `val()` in `Trainer::evaluate`"
        )));
    }
    ensure_clones_agree(&skeleton)?;
    Ok(Changed {
        adapters: Adapters::of(&module, &found, &shards.hidden)?,
        params: collector.new.into_values().collect(),
        module,
    })
}

/// Each owner keeps what it has loaded itself, so all must have loaded the same.
fn ensure_alike(shards: &Shards, own: Result<Vec<(Option<u64>, bool)>, String>) -> Result<()> {
    let all = gather(shards.group.host(), "changes to the model", &own)?;
    for (rank, outcome) in all.iter().enumerate() {
        let theirs = outcome
            .as_ref()
            .map_err(|why| Error::Mismatch(format!("rank {rank}: {why}")))?;
        let mut pairs = all[0].iter().flatten().zip(theirs);
        if let Some(index) = pairs.position(|(ours, theirs)| ours != theirs) {
            return Err(Error::Mismatch(format!(
                "rank 0 and rank {rank} loaded or froze `{}` differently: make the same change on \
                 every rank, from the same file",
                shards.params[index].path()
            )));
        }
    }
    Ok(())
}

fn replaced(path: &str) -> Error {
    Error::Usage(format!(
        "`{path}` is sharded, so `Trainer::modify` can load, freeze or adapt it, but not map, \
         copy or replace it: do that before `Trainer::new`, or on the exported model"
    ))
}

struct Loadable<'a> {
    shards: &'a Shards,
    inbox: &'a Arc<Mutex<Inbox>>,
    /// By parameter, which tells its places apart.
    times_met: HashMap<usize, usize>,
}

impl Substitute for Loadable<'_> {
    fn param<const D: usize>(
        &mut self,
        index: usize,
        param: &ShardedParam,
        typed: &Typed<D>,
    ) -> Param<Tensor<D>> {
        let met = self
            .times_met
            .entry(index)
            .and_modify(|it| *it += 1)
            .or_insert(0);
        let (path, shape) = (param.places[*met].path.clone(), param.shape.clone());
        let (inbox, original) = (self.inbox.clone(), typed.at_rest.clone());
        let (is_owner, tripwire) = (self.shards.owned[index].is_some(), param.tripwire.clone());
        let blank = typed.with_stand_in(&path, param.trainable);
        lock(&inbox).add(index, &blank.base(), None, None);
        blank.load_mapper(move |tensor| {
            let (inbox, device) = (&mut *lock(&inbox), tensor.device());
            let loaded = (original.clone().transform_for_load(tensor, original.id)).into_value();
            if loaded.shape() != shape || !loaded.dtype().is_float() {
                inbox.error = Some(replaced(&path));
                return loaded;
            }
            let stand_in = tripwire.nan(&loaded).expand(shape.clone());
            let value = flatten(loaded.without_autodiff());
            match read(value.clone()).map(|data| hash_data(&data)) {
                Ok(hash) => inbox.add(index, &stand_in, Some(hash), is_owner.then_some(value)),
                Err(error) => inbox.error = Some(error),
            }
            with_autodiff_of(stand_in, &device)
        })
    }
}

impl Inbox {
    fn add<const D: usize>(
        &mut self,
        index: usize,
        tensor: &Tensor<D>,
        hash: Option<u64>,
        value: Option<Tensor<1>>,
    ) {
        let tensor = tensor.clone().without_autodiff().into_dispatch();
        (self.stand_ins.entry(index).or_default()).push(StandIn {
            tensor,
            hash,
            value,
        });
    }
}

/// Finds the sharded parameters by their paths, since a record brings its own ids.
struct Collector<'a> {
    old: &'a [ShardedParam],
    /// Those that it has yet to meet unharmed.
    by_path: HashMap<&'a str, usize>,
    places: HashMap<String, Place>,
    stand_ins: HashMap<usize, Vec<StandIn>>,
    path: Vec<String>,
    new: BTreeMap<usize, (ShardedParam, StandIn)>,
    /// A parameter whose clones were loaded differently.
    unequal: Option<String>,
}

impl Collector<'_> {
    fn take<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Option<Param<Tensor<D>>> {
        let path = self.path.join(".");
        let index = *self.by_path.get(path.as_str())?;
        // An operation such as `to_device` may keep the storage, and would pass for a freeze.
        if param.is_tracked() && !param.is_require_grad() {
            return None;
        }
        let (old, tensor) = (&self.old[index], param.base().without_autodiff());
        let mut given = self.stand_ins.get(&index)?.iter();
        let stand_in = given.find(|it| are_clones(&it.tensor, &tensor.clone().into_dispatch()))?;
        if !self.new.contains_key(&index) {
            let places = old
                .places
                .iter()
                .map(|it| self.places.get(&it.path).cloned());
            let own = old.typed()?.with(tensor, param.is_require_grad());
            let new = ShardedParam::of(own, places.collect::<Option<_>>()?);
            self.new.insert(index, (new, stand_in.clone()));
        }
        let (new, first) = &self.new[&index];
        if first.hash != stand_in.hash {
            self.unequal = Some(new.path().into());
        }
        self.by_path.remove(path.as_str());
        Some(new.typed()?.at_rest.clone())
    }
}

impl ModuleMapper for Collector<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.take(&param).unwrap_or(param)
    }
}
