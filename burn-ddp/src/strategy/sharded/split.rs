//! Shares a model out, one parameter at a time, so that a lazy one never exists whole.

use std::sync::Arc;

use burn::module::{LoraAdapter, ModuleMapper, Param, Reparameterization};
use burn::optim::ModuleOptimizer;
use burn::prelude::*;

use super::lora::Adapters;
use super::survey::{Found, running_statistics, survey};
use super::{Owned, Ownership, ShardedParam, Shards};
use crate::comm::gather;
use crate::params::{Hidden, Skeleton, ensure_clones_agree, hash_data, unequal_clones};
use crate::support::warn;
use crate::tape::ensure_supported;
use crate::tensor::{flatten, read};
use crate::{Collective, DdpConfig, Error, ProcessGroup, Result, Shard};

/// Returns this rank's share, and `module` without the values of its sharded parameters. Every
/// rank makes this call. A joiner gets its share later.
pub(crate) fn split<M: Module>(
    group: &ProcessGroup,
    (module, optimizer): (M, &ModuleOptimizer),
    config: &DdpConfig,
) -> Result<(Shards, M)> {
    let found = survey(&module);
    let chosen = choose(group, &module, &found, config);
    let hidden = Hidden::new(
        chosen
            .iter()
            .enumerate()
            .map(|(at, it)| (it.id, at))
            .collect(),
    );
    // Before any weight travels, since calls that differ would say less.
    let describe = |it: &&Found| format!("`{}` of {} × {:?}", it.places[0].path, it.len, it.dtype);
    compare(group, config, chosen.iter().map(describe))?;
    let lengths = Vec::from_iter(chosen.iter().map(|it| it.len));
    let ownership = Arc::new(Ownership::in_group(group, config, &lengths));
    let mut splitter = Splitter {
        group,
        broadcasts: config.broadcast_at_start && group.world_size() > 1 && !group.is_joining(),
        chosen: &chosen,
        hidden: &hidden,
        ownership: &ownership,
        params: Vec::new(),
        values: Vec::new(),
        hashes: Vec::new(),
        outcome: Ok(()),
    };
    let module = module.map(&mut splitter);
    splitter.outcome?;
    compare(
        group,
        config,
        splitter.params.iter().map(ShardedParam::describe),
    )?;
    ensure_clones_agree(&Skeleton::new(module.clone(), &hidden))?;

    let owned = |value: Option<_>| {
        let optimizer = optimizer.clone();
        value.map(|value| Owned { value, optimizer })
    };
    let shards = Shards {
        config: config.clone(),
        params: splitter.params.into(),
        owned: splitter.values.into_iter().map(owned).collect(),
        blank: optimizer.clone(),
        adapters: Adapters::of(&module, &found, &hidden)?,
        has_clones: found.iter().any(|it| it.places.len() > 1),
        ownership,
        hidden,
        ..Shards::none(group)
    };
    Ok((shards, module))
}

fn choose<'a, M: Module>(
    group: &ProcessGroup,
    module: &M,
    found: &'a [Found],
    config: &DdpConfig,
) -> Vec<&'a Found> {
    if config.shard == Shard::None {
        return Vec::new();
    }
    let buffers = running_statistics(module);
    let is_large = |it: &&Found| it.len * it.dtype.size().max(1) >= config.min_shard_bytes.max(1);
    let large = found.iter().filter(is_large);
    let candidates = large.filter(|it| !it.is_factor && !buffers.contains(&it.id));
    let (chosen, whole): (Vec<_>, Vec<_>) = candidates.partition(|it| {
        let mut names = it.reparameterizations.iter().map(|(name, _)| name);
        it.dtype.is_float() && names.all(|name| name == LoraAdapter::NAME)
    });
    if let Some(first) = whole.first().filter(|_| group.rank() == 0) {
        warn(&format!(
            "`{}` and {} more are quantized or have a reparameterization other than LoRA, so they \
             stay whole on every rank",
            first.places[0].path,
            whole.len() - 1
        ));
    }
    chosen
}

/// Fails unless all ranks have the same settings, and describe their `params` alike.
fn compare(
    group: &ProcessGroup,
    config: &DdpConfig,
    params: impl Iterator<Item = String>,
) -> Result<()> {
    if config.shard == Shard::None || group.is_joining() {
        return Ok(());
    }
    let own = std::iter::once(format!("{config:?}")).chain(params);
    let own = Vec::from_iter(own.chain(["nothing more".into()]));
    let all = gather(group.host(), "sharded parameters", &own)?;
    let difference = all.iter().enumerate().find_map(|(rank, theirs)| {
        Some((
            rank,
            all[0]
                .iter()
                .zip(theirs)
                .find(|(ours, theirs)| ours != theirs)?,
        ))
    });
    difference.map_or(Ok(()), |(rank, (ours, theirs))| {
        Err(Error::Mismatch(format!(
            "give every rank the same model and settings: rank 0 has {ours} where rank {rank} has \
             {theirs}"
        )))
    })
}

struct Splitter<'a> {
    group: &'a ProcessGroup,
    broadcasts: bool,
    chosen: &'a [&'a Found],
    hidden: &'a Hidden,
    ownership: &'a Ownership,
    params: Vec<ShardedParam>,
    values: Vec<Option<Tensor<1>>>,
    /// Of the parameters that have clones.
    hashes: Vec<Option<u64>>,
    outcome: Result<()>,
}

impl Splitter<'_> {
    fn take<const D: usize>(&mut self, index: usize, param: Param<Tensor<D>>) -> Result<()> {
        let (places, owners) = (&self.chosen[index].places, self.ownership.owners(index));
        ensure_supported(&param.lazy_device())?;
        let mut value = flatten(param.base().without_autodiff());
        let hash = (places.len() > 1).then(|| read(value.clone()).map(|it| hash_data(&it)));
        let hash = hash.transpose()?;
        if let Some(first) = self.hashes.get(index) {
            return (*first == hash)
                .then_some(())
                .ok_or(unequal_clones(&places[0].path));
        }
        self.hashes.push(hash);
        self.params.push(ShardedParam::of(param, places.clone()));
        if self.broadcasts {
            let (label, call) = (
                format!("weight `{}`", places[0].path),
                Collective::Broadcast { root: 0 },
            );
            value = self.group.transport().start(&label, value, call).wait()?;
        }
        let is_owner = owners.contains(&self.group.rank()) && !self.group.is_joining();
        self.values.push(is_owner.then_some(value));
        Ok(())
    }
}

/// It makes every lazy tensor, so that they draw the random numbers that they would unsharded.
impl ModuleMapper for Splitter<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.outcome.is_err() {
            return param;
        }
        let Some(&index) = self.hidden.get(&param.id) else {
            param.base();
            return param;
        };
        let id = param.id;
        let device = param.lazy_device();
        self.outcome = self.take(index, param);
        let typed = self.params.get(index).and_then(ShardedParam::typed);
        let blank = || Param::initialized(id, Tensor::zeros([1; D], &device));
        typed.map_or_else(blank, |it| it.at_rest.clone())
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        param.base();
        param
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        param.base();
        param
    }
}
