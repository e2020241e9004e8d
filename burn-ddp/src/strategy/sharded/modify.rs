//! Lets the user's code load, freeze or adapt a sharded model.
//!
//! Burn passes each tensor that it loads through its parameter's load mapper. Ours keeps the
//! tensor on its owners and returns a stand-in, so any loader works, one tensor at a time.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use burn::backend::DispatchTensor;
use burn::module::{ModuleMapper, Param};
use burn::prelude::*;

use super::gathered::Substitute;
use super::lora::Adapters;
use super::param::{Place, Typed, one_element};
use super::survey::survey;
use super::{ShardedParam, Shards};
use crate::comm::gather;
use crate::params::{Hidden, Skeleton, ensure_clones_agree, hash_data, unequal_clones};
use crate::support::lock;
use crate::tensor::{are_clones, flatten, read, with_autodiff_of};
use crate::{Error, Result};

/// What has been loaded.
#[derive(Default)]
struct Inbox {
    /// By parameter, those of this rank's share.
    values: BTreeMap<usize, Tensor<1>>,
    hashes: BTreeMap<String, u64>,
    /// By parameter, the tensors that the model may have for it, without autodiff.
    stand_ins: HashMap<usize, Vec<DispatchTensor>>,
    error: Option<Error>,
}

/// Returns what `change` makes of `module`. Every rank makes this call, unless it `is_alone`.
pub(crate) fn modify<M: Module>(
    shards: &mut Shards,
    (module, is_alone): (M, bool),
    change: impl FnOnce(M) -> Result<M>,
) -> Result<M> {
    let inbox = Arc::<Mutex<Inbox>>::default();
    let changed = change(Loadable(shards, &inbox, HashMap::new()).apply(shards, module));
    let mut inbox = std::mem::take(&mut *lock(&inbox));
    let taken = changed.and_then(|module| take_back(shards, module, &mut inbox));
    if !is_alone {
        let own = taken.as_ref().map(|it| (&inbox.hashes, &it.1));
        let own = own.map(|(hashes, params)| describe(hashes, params));
        ensure_alike(shards, own.map_err(ToString::to_string))?;
    }
    let (module, params, adapters) = taken?;

    for (index, owned) in shards.owned.iter_mut().enumerate() {
        let Some(owned) = owned else { continue };
        owned.value = inbox.values.remove(&index).unwrap_or(owned.value.clone());
        // As in plain Burn, where state goes by id.
        if params[index].id != shards.params[index].id {
            owned.optimizer = shards.blank.clone();
        }
    }
    (shards.hidden, shards.params, shards.adapters) = (hidden(&params), params.into(), adapters);
    shards.has_clones = survey(&module).iter().any(|it| it.places.len() > 1);
    shards.forget_copies();
    Ok(module)
}

fn hidden(params: &[ShardedParam]) -> Hidden {
    Hidden::new(
        params
            .iter()
            .enumerate()
            .map(|(at, it)| (it.id, at))
            .collect(),
    )
}

fn take_back<M: Module>(
    shards: &Shards,
    module: M,
    inbox: &mut Inbox,
) -> Result<(M, Vec<ShardedParam>, Adapters)> {
    inbox.error.take().map_or(Ok(()), Err)?;
    let found = survey(&module);
    let places = found.iter().flat_map(|it| &it.places);
    let places = HashMap::from_iter(places.map(|it| (it.path.clone(), it.clone())));
    let indexed = shards.params.iter().enumerate();
    let paths = indexed.flat_map(|(at, it)| it.places.iter().map(move |it| (it.path.as_str(), at)));
    let mut collector = Collector {
        old: &shards.params,
        by_path: paths.collect(),
        places,
        inbox,
        path: Vec::new(),
        new: BTreeMap::new(),
    };
    let module = module.map(&mut collector);
    let Collector { new, by_path, .. } = collector;
    if let Some(path) = by_path.keys().min() {
        return Err(replaced(path));
    }
    let params = Vec::from_iter(new.into_values());
    for param in &params {
        let hash = |place: &Place| inbox.hashes.get(&place.path);
        if (param.places.iter()).any(|it| hash(it) != hash(&param.places[0])) {
            return Err(unequal_clones(param.path()));
        }
    }
    let hidden = hidden(&params);
    ensure_clones_agree(&Skeleton::new(module.clone(), &hidden))?;
    let adapters = Adapters::of(&module, &survey(&module), &hidden)?;
    Ok((module, params, adapters))
}

fn describe(hashes: &BTreeMap<String, u64>, params: &[ShardedParam]) -> Vec<(Option<u64>, bool)> {
    let each = |it: &ShardedParam| (hashes.get(it.path()).copied(), it.trainable);
    params.iter().map(each).collect()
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
        "`{path}` is sharded, so `Trainer::modify` can load, freeze or adapt it, but not map or \
         replace it: do that before `Trainer::new`"
    ))
}

/// It counts how often it has met each parameter, to tell its places apart.
struct Loadable<'a>(&'a Shards, &'a Arc<Mutex<Inbox>>, HashMap<usize, usize>);

impl Substitute for Loadable<'_> {
    fn param<const D: usize>(
        &mut self,
        index: usize,
        param: &ShardedParam,
        typed: &Typed<D>,
    ) -> Param<Tensor<D>> {
        let met = self.2.entry(index).and_modify(|it| *it += 1).or_insert(0);
        let (path, shape) = (param.places[*met].path.clone(), param.shape.clone());
        let (inbox, original) = (self.1.clone(), typed.at_rest.clone());
        let is_owner = self.0.owned[index].is_some();
        let blank = typed.with_stand_in(&path, param.trainable);
        lock(&inbox).allow(index, &blank.base());
        blank.load_mapper(move |tensor| {
            let (inbox, device) = (&mut *lock(&inbox), tensor.device());
            let loaded = (original.clone().transform_for_load(tensor, original.id)).into_value();
            if loaded.shape() != shape || !loaded.dtype().is_float() {
                inbox.error = Some(replaced(&path));
                return loaded;
            }
            let stand_in = one_element(f64::NAN, &loaded).expand(shape.clone());
            let value = flatten(loaded.without_autodiff());
            match read(value.clone()) {
                Ok(data) => drop(inbox.hashes.insert(path.clone(), hash_data(&data))),
                Err(error) => inbox.error = Some(error),
            }
            inbox.values.extend(is_owner.then_some((index, value)));
            inbox.allow(index, &stand_in);
            with_autodiff_of(stand_in, &device)
        })
    }
}

impl Inbox {
    fn allow<const D: usize>(&mut self, index: usize, stand_in: &Tensor<D>) {
        let tensor = stand_in.clone().without_autodiff().into_dispatch();
        self.stand_ins.entry(index).or_default().push(tensor);
    }
}

/// Finds the sharded parameters by their paths, since a record brings its own ids.
struct Collector<'a> {
    old: &'a [ShardedParam],
    /// Those that it has yet to meet unharmed.
    by_path: HashMap<&'a str, usize>,
    places: HashMap<String, Place>,
    inbox: &'a Inbox,
    path: Vec<String>,
    new: BTreeMap<usize, ShardedParam>,
}

impl Collector<'_> {
    fn take<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Option<Param<Tensor<D>>> {
        let path = self.path.join(".");
        let index = *self.by_path.get(path.as_str())?;
        let (old, tensor) = (&self.old[index], param.base().without_autodiff());
        let mut allowed = self.inbox.stand_ins.get(&index)?.iter();
        allowed.find(|it| are_clones(it, &tensor.clone().into_dispatch()))?;
        if !self.new.contains_key(&index) {
            let places = old
                .places
                .iter()
                .map(|it| self.places.get(&it.path).cloned());
            let mut own = old.typed()?.with(tensor, param.is_require_grad());
            own.id = param.id;
            (self.new).insert(index, ShardedParam::of(own, places.collect::<Option<_>>()?));
        }
        self.by_path.remove(path.as_str());
        Some(self.new[&index].typed()?.at_rest.clone())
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
