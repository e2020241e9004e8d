//! Moves one weight from its owner, or one gradient to its owners.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use burn::prelude::*;
use burn::tensor::DType;

use super::schedule::Call;
use super::{Ownership, ShardedParam, Shards};
use crate::telemetry::Meter;
use crate::tensor::{cast, widened};
use crate::{Collective, Error, Pending, ProcessGroup, ReduceOp, Result, Shard};

/// Backward waits while more than this many bytes of gradients are on their way, besides the newest.
const IN_FLIGHT_BYTES: usize = 2 << 20;

/// Under [`Shard::Optimizer`], the weights that every rank has, by parameter and by whether they
/// are in 16 bits. One that is on its way has no value yet.
pub(super) type Kept = HashMap<(usize, bool), Option<Tensor<1>>>;

/// By parameter, the gradients that have reached this owner. They are in f32 at least.
pub(super) type Sums = BTreeMap<usize, Tensor<1>>;

pub(super) struct Transfers {
    pub(super) group: ProcessGroup,
    replica: Option<ProcessGroup>,
    ownership: Arc<Ownership>,
    params: Arc<[ShardedParam]>,
    owned: Vec<Option<Tensor<1>>>,
    narrow: Option<DType>,
    /// Outside a step, waits count for nothing.
    meter: Option<Arc<Meter>>,
    pub(super) kept: Option<Kept>,
    pub(super) sums: Sums,
    reductions: VecDeque<(Call, Box<dyn Pending>)>,
}

pub(super) struct Fetch(Call, Option<Box<dyn Pending>>);

impl Transfers {
    /// It has the kept weights of `shards` until the caller puts them back.
    pub(super) fn new(shards: &mut Shards, sums: Sums, is_in_step: bool) -> Self {
        let generation = shards.generation.as_mut();
        let taken = generation.map(|it| (it.replica.clone(), std::mem::take(&mut it.kept)));
        let (replica, kept) = taken.unwrap_or_default();
        let owned = shards
            .owned
            .iter()
            .map(|it| Some(it.as_ref()?.value.clone()));
        Self {
            group: shards.group.clone(),
            replica,
            ownership: shards.ownership.clone(),
            params: shards.params.clone(),
            owned: owned.collect(),
            narrow: shards.config.precision.dtype(),
            meter: is_in_step.then(|| Meter::of(&shards.group)),
            kept: (shards.config.shard == Shard::Optimizer).then_some(kept),
            sums,
            reductions: VecDeque::new(),
        }
    }

    pub(super) fn bytes(&self, call: Call) -> usize {
        self.params[call.param()].len() * self.dtype(call).size()
    }

    pub(super) fn dtype(&self, call: Call) -> DType {
        let own = self.params[call.param()].dtype;
        match call.is_fetch() {
            true => self.narrow.filter(|_| call.is_narrow()).unwrap_or(own),
            false => widened(own),
        }
    }

    /// The weight that `call` would fetch, if every rank has it.
    pub(super) fn kept(&self, call: Call) -> Option<Tensor<1>> {
        let kept = self.kept.as_ref().filter(|_| call.is_fetch())?;
        kept.get(&(call.param(), call.is_narrow()))?.clone()
    }

    pub(super) fn start_fetch(&mut self, call: Call) -> Fetch {
        let (index, key) = (call.param(), (call.param(), call.is_narrow()));
        if let Some(kept) = &mut self.kept {
            if kept.contains_key(&key) {
                return Fetch(call, None);
            }
            kept.insert(key, None);
        }
        let start = |replica: &ProcessGroup| {
            let root = self.ownership.source(index, self.group.rank());
            let own = self.own(call).filter(|_| root == replica.rank());
            let label = format!("weight `{}`", self.params[index].path());
            let tensor = own.unwrap_or_else(|| self.params[index].room(self.dtype(call)));
            (replica.queue()).enqueue(&label, tensor, Collective::Broadcast { root })
        };
        Fetch(call, self.replica.as_ref().map(start))
    }

    /// Fetches are waited for in the order in which they started.
    pub(super) fn wait(&mut self, Fetch(call, pending): Fetch) -> Result<Tensor<1>> {
        let fetched = pending.map(|it| self.waiting(|| it.wait())).transpose()?;
        self.collect(usize::MAX)?;
        // An owner's own value costs no memory, unless it has to be cast.
        let fetched = fetched.filter(|_| call.is_narrow() || self.owned[call.param()].is_none());
        let weight = (self.kept(call).or(fetched)).or_else(|| self.own(call));
        if let Some(kept) = &mut self.kept {
            kept.insert((call.param(), call.is_narrow()), weight.clone());
        }
        weight.ok_or_else(|| {
            let (rank, path) = (self.group.rank(), self.params[call.param()].path());
            Error::State(format!(
                "rank {rank} lacks `{path}`: call `Trainer::recover`"
            ))
        })
    }

    pub(super) fn reduce(&mut self, call: Call, gradient: Option<Tensor<1>>) -> Result<()> {
        let (param, op) = (&self.params[call.param()], ReduceOp::Sum);
        if self.group.world_size() == 1 {
            gradient.into_iter().for_each(|it| self.add(call, it));
            return Ok(());
        }
        let collective = match *self.ownership.owners(call.param()) {
            [root] => Collective::Reduce { op, root },
            // Two reductions would add in two orders, and the owners would drift apart.
            _ => Collective::AllReduce(op),
        };
        let gradient = gradient.unwrap_or_else(|| param.zeros(self.dtype(call)));
        let label = format!("gradient of `{}`", param.path());
        let pending = self.group.queue().enqueue(&label, gradient, collective);
        self.collect(IN_FLIGHT_BYTES)?;
        self.reductions.push_back((call, pending));
        Ok(())
    }

    pub(super) fn finish(&mut self) -> Result<()> {
        self.collect(0)
    }

    /// Runs `call`, which blocks on other ranks.
    pub(super) fn waiting<T>(&self, call: impl FnOnce() -> T) -> T {
        match &self.meter {
            Some(meter) => meter.waiting(call),
            None => call(),
        }
    }

    /// Takes in the reductions that are done, and waits until at most `bytes` are left.
    fn collect(&mut self, bytes: usize) -> Result<()> {
        let mut left: usize = self.reductions.iter().map(|it| self.bytes(it.0)).sum();
        while let Some((call, pending)) =
            (self.reductions).pop_front_if(|(_, pending)| left > bytes || pending.is_done())
        {
            left -= self.bytes(call);
            let sum = self.waiting(|| pending.wait())?;
            self.add(call, sum);
        }
        Ok(())
    }

    fn add(&mut self, call: Call, gradient: Tensor<1>) {
        if self.owned[call.param()].is_some() {
            let earlier = self.sums.remove(&call.param());
            let sum = earlier.into_iter().fold(gradient, Tensor::add);
            self.sums.insert(call.param(), sum);
        }
    }

    fn own(&self, call: Call) -> Option<Tensor<1>> {
        Some(cast(self.owned[call.param()].clone()?, self.dtype(call)))
    }
}
