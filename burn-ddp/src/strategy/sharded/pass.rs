//! One run of the user's closure on a sharded model. Every rank has one at the same time.

use std::any::Any;
use std::collections::HashMap;
use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, Weak};

use burn::backend::DispatchTensor;
use burn::module::{LoraAdapter, Param};
use burn::optim::GradientsParams;
use burn::prelude::*;

use super::catcher::{Catcher, Purpose, second_backward};
use super::gathered::{Source, gathered, merged};
use super::lora::Factors;
use super::schedule::Call;
use super::sequencer::Sequencer;
use super::transfers::{Sums, Transfers};
use super::{ShardedParam, Shards};
use crate::comm::Align;
use crate::step::ActiveMicroBatch;
use crate::support::{lock, panic_text};
use crate::tape::{Ladder, anchored, record_remade};
use crate::tensor::{are_clones, widen, with_autodiff_of};
use crate::{Error, ProcessGroup, Result, Shard};

/// A tap that runs late holds a whole gradient, so a sharded use climbs more than one level.
const LEVELS_PER_USE: usize = 3;
/// A weight that forward asks for this often, as a recurrent layer does, stays until the pass ends.
const REPEATS: u8 = 3;
/// The most bytes that stay for that reason.
const REPEATED_BYTES: usize = 64 << 20;

pub(super) struct Pass {
    group: ProcessGroup,
    params: Arc<[ShardedParam]>,
    ladder: Ladder,
    active: Weak<ActiveMicroBatch>,
    /// Whether weights stay once they are fetched.
    keeps: bool,
    /// Whether they are all fetched first, so that the model has them as its own.
    is_whole: bool,
    bases: Mutex<HashMap<usize, Base>>,
    state: Mutex<State>,
}

/// The `Param` that the model has in a pass, and its tensor without autodiff.
type Base = (Box<dyn Any + Send>, DispatchTensor);

struct State {
    /// Neither `Param::val` nor backward can return an error, so the first one waits here.
    sequencer: Result<Sequencer>,
    catcher: Catcher,
    /// By forward's call: how often it was made, and its weight if that stays.
    repeated: HashMap<u32, (u8, Option<Tensor<1>>)>,
    repeated_bytes: usize,
    /// Outside a step, which has its own count.
    levels: usize,
}

/// Runs `body` on `module` outside a step, with the sharded weights in reach. Every rank makes
/// this call.
pub(crate) fn lend<M: Module, T>(
    shards: &mut Shards,
    module: &M,
    body: impl FnOnce(&M) -> T,
) -> Result<T> {
    if !shards.is_on() {
        return Ok(body(module));
    }
    let group = shards.group.clone();
    group.report((|| {
        shards.connect()?;
        let sums = &mut Sums::new();
        let look = || run(shards, module, (Purpose::Look, sums), |_, it| body(it));
        let (result, _) = catch_unwind(AssertUnwindSafe(look)).unwrap_or_else(|panic| {
            // The other ranks may be waiting for this one's weights.
            (group.host()).abort(&format!("it panicked: {}", panic_text(&*panic)));
            resume_unwind(panic)
        })?;
        let replica = shards.generation.iter().flat_map(|it| &it.replica);
        replica.into_iter().try_for_each(|it| it.queue().check())?;
        Ok(result)
    })())
}

/// The gradients that reach this rank are added to `sums`. Also returns, by parameter, whether this
/// rank has sent one.
pub(super) fn run<M: Module, T>(
    shards: &mut Shards,
    module: &M,
    (purpose, sums): (Purpose, &mut Sums),
    body: impl FnOnce(&Pass, &M) -> T,
) -> Result<(T, Vec<bool>)> {
    let pass = Pass::begin(shards, purpose, take(sums));
    if pass.is_whole {
        (0..pass.params.len()).for_each(|index| drop(pass.fetch(Call::fetch(index, false))));
    }
    let module = gathered(shards, &pass, module);
    shards.take_read();
    let aligner = Arc::<Pass>::downgrade(&pass);
    let result = pass.group.aligned_by(aligner, || body(&pass, &module));
    if let Some(param) = shards.take_read() {
        pass.attempt::<()>(|_, _| Err(read_otherwise(&pass.group, param)));
    }

    let state = &mut *lock(&pass.state);
    let sequencer = state.sequencer.as_mut().map_err(|error| error.clone())?;
    state.catcher.send(sequencer, None)?;
    sequencer.finish()?;
    if let Some(generation) = &mut shards.generation {
        *generation.schedule(purpose) = take(&mut sequencer.schedule);
        generation.kept = sequencer.transfers.kept.take().unwrap_or_default();
    }
    *sums = take(&mut sequencer.transfers.sums);
    Ok((result, take(&mut state.catcher.has_sent)))
}

impl Pass {
    fn begin(shards: &mut Shards, purpose: Purpose, sums: Sums) -> Arc<Self> {
        let active = ActiveMicroBatch::find(&shards.group).filter(|_| purpose != Purpose::Look);
        let schedule = (shards.generation.as_mut()).map(|it| take(it.schedule(purpose)));
        let transfers = Transfers::new(shards, sums, active.is_some());
        let keeps = shards.config.shard == Shard::Optimizer;
        let pass = Arc::new(Self {
            group: shards.group.clone(),
            params: shards.params.clone(),
            ladder: shards.ladder.clone(),
            active: active.as_ref().map(Arc::downgrade).unwrap_or_default(),
            keeps,
            is_whole: keeps && shards.config.precision.dtype().is_none(),
            bases: Mutex::default(),
            state: Mutex::new(State {
                sequencer: Ok(Sequencer::new(transfers, schedule.unwrap_or_default())),
                catcher: Catcher::new(&shards.params, purpose),
                repeated: HashMap::new(),
                repeated_bytes: 0,
                levels: 0,
            }),
        });
        if let Some(active) = active {
            let replica = shards.generation.iter().flat_map(|it| &it.replica);
            let apart = replica.filter(|it| it.is_subgroup() && it.queue().is_on_device());
            apart.for_each(|replica| active.check_at_end(replica));
        }
        pass
    }

    /// What the model has as parameter number `index`. A stand-in always takes gradients, which
    /// shows if anything computes with it.
    pub(super) fn base<const D: usize>(&self, index: usize) -> Option<Param<Tensor<D>>> {
        let (param, typed) = (&self.params[index], self.params[index].typed::<D>()?);
        let make = || {
            let base = match self.whole(index) {
                Some(weight) => typed.with(typed.shaped(weight), param.trainable),
                None => typed.with_stand_in(param.path(), true),
            };
            let tensor = base.base().without_autodiff().into_dispatch();
            (Box::new(base) as _, tensor)
        };
        let bases = &mut lock(&self.bases);
        (bases.entry(index).or_insert_with(make).0.downcast_ref()).cloned()
    }

    /// What `Param::val` gives for one use of a sharded parameter.
    pub(super) fn weight<const D: usize>(
        self: &Arc<Self>,
        source: &Source,
        base: Tensor<D>,
        lora: Option<&LoraAdapter>,
    ) -> Tensor<D> {
        let (index, param, device) = (source.param, &self.params[source.param], base.device());
        let own = base.clone().without_autodiff().into_dispatch();
        if !(lock(&self.bases).get(&index)).is_some_and(|it| are_clones(&it.1, &own)) {
            if self.is_whole {
                return merged(lora, base);
            }
            self.attempt::<()>(|_, _| Err(read_otherwise(&self.group, param)));
        }
        let active = self.active.upgrade();
        let casts = active.as_ref().and_then(|it| it.taps().casts());
        let is_narrow = source.may_cast && casts.is_some_and(|it| it.target(param.dtype).is_some());
        let call = Call::fetch(index, is_narrow);

        let tracked = lora.map(|it| [it.a.val(), it.b.val()]);
        let values = (tracked.clone()).map(|it| it.map(Tensor::without_autodiff));
        let factors = values.zip(lora).map(|(it, lora)| Factors(it, lora.scale));
        let (shape, merging) = (param.shape.clone(), factors.clone());
        let finish = move |flat: Tensor<1>| {
            let weight: Tensor<D> = flat.reshape(shape.clone());
            merging.iter().fold(weight, |weight, it| it.merge(weight))
        };
        let value = with_autodiff_of(finish(self.fetch(call)), &device);

        let learns = param.trainable && base.is_require_grad();
        let has_adapter = tracked.iter().flatten().any(Tensor::is_tracked);
        let (level, follows_training) = match active {
            Some(it) => (it.taps()).add_foreign_uses(LEVELS_PER_USE, learns || has_adapter),
            None => (self.next_level(), true),
        };
        // Backward needs a frozen weight that comes after a trained one. The tape would hold it
        // unless it is tracked, so it is, at the price of a needless gradient.
        let is_needed_again = follows_training && base.is_require_grad() && !self.keeps;
        if !(learns || has_adapter || is_needed_again) {
            return value;
        }
        if learns {
            lock(&self.state).catcher.expect(index, level);
        }
        let [a, b] = tracked.map_or([None, None], |it| it.map(|it| Some(it.into_dispatch())));
        let active = self.active.clone();
        let note_end = move || active.upgrade().iter().for_each(|it| it.note_backward());
        let rung = anchored(self.ladder.rung(level, &device), note_end);
        let (pass, again) = (Arc::downgrade(self), Arc::downgrade(self));
        let remake = move || finish(upgraded(&again).fetch(call.in_backward()));
        let backward = move |gradient: Tensor<1>| {
            let both = factors.as_ref().map(|it| it.gradients(gradient.clone()));
            let [a, b] = both.map_or([None, None], |it| it.map(|it| Some(it.into_dispatch())));
            let own = learns.then(|| upgraded(&pass).catch::<D>((index, level), gradient));
            [own.flatten(), a, b]
        };
        let parents = [Some(base.into_dispatch()), a, b];
        record_remade(value, (parents, rung), remake, backward)
    }

    /// Takes the sharded parameters' gradients out of those that the closure has `returned`.
    pub(super) fn take_returned(&self, returned: &mut GradientsParams) {
        self.attempt(|_, catcher| catcher.take_returned(&self.group, returned, self.is_whole));
    }

    /// After a failure this gives zeros, so that the closure can run to its end.
    fn fetch(&self, call: Call) -> Tensor<1> {
        let (key, param) = (call.in_backward().0, &self.params[call.param()]);
        let known = lock(&self.state).repeated.get(&key).cloned();
        let (count, kept) = known.unwrap_or_default();
        let fetch = || self.attempt(|it, _| it.run(call, None)).flatten();
        let Some(weight) = kept.clone().or_else(fetch) else {
            let narrow = self.active.upgrade().filter(|_| call.is_narrow());
            let narrow = narrow.and_then(|it| it.taps().casts().map(|it| it.dtype));
            return param.zeros(narrow.unwrap_or(param.dtype));
        };
        let is_in_forward = call.0 != key;
        if is_in_forward && kept.is_none() && !self.keeps {
            let (state, count) = (&mut *lock(&self.state), count.saturating_add(1));
            let bytes = state.repeated_bytes + param.len() * weight.dtype().size();
            let stays = count >= REPEATS && bytes <= REPEATED_BYTES;
            state.repeated_bytes = if stays { bytes } else { state.repeated_bytes };
            (state.repeated).insert(key, (count, stays.then(|| weight.clone())));
        }
        weight
    }

    fn whole(&self, index: usize) -> Option<Tensor<1>> {
        let state = lock(&self.state);
        let sequencer = state.sequencer.as_ref().ok().filter(|_| self.is_whole)?;
        sequencer.transfers.kept(Call::fetch(index, false))
    }

    /// Returns what the parameter's leaf should get.
    fn catch<const D: usize>(
        &self,
        (index, level): (usize, usize),
        gradient: Tensor<1>,
    ) -> Option<DispatchTensor> {
        let param = &self.params[index];
        let Some(active) = self.active.upgrade() else {
            // The Learner's trial only tells batches apart, for which one gradient is enough.
            let is_first = lock(&self.state).catcher.is_first_look();
            let shaped = || gradient.reshape::<D, _>(param.shape.clone());
            return is_first.then(|| shaped().cast(param.dtype).into_dispatch());
        };
        let gradient = active.unscale(widen(gradient));
        let is_second_backward = active.has_run_backward();
        let marker = self.attempt(|sequencer, catcher| {
            if is_second_backward {
                return Err(second_backward(&self.group));
            }
            let marker = catcher.catch((index, level), gradient?);
            catcher.send(sequencer, Some(level)).map(|()| marker)
        });
        let marker = marker.flatten()?;
        active.note_marker(param.id);
        Some(marker)
    }

    fn next_level(&self) -> usize {
        let levels = &mut lock(&self.state).levels;
        *levels += 2 * LEVELS_PER_USE;
        Ladder::shared_level(*levels)
    }

    /// Runs `work` unless the pass has failed, and fails it if `work` does.
    fn attempt<T>(
        &self,
        work: impl FnOnce(&mut Sequencer, &mut Catcher) -> Result<T>,
    ) -> Option<T> {
        let state = &mut *lock(&self.state);
        let result = work(state.sequencer.as_mut().ok()?, &mut state.catcher);
        let result = self.group.report(result);
        result.map_err(|error| state.sequencer = Err(error)).ok()
    }
}

impl Align for Pass {
    fn align(&self, group: &ProcessGroup) {
        self.attempt(|sequencer, _| sequencer.align(group));
    }
}

fn upgraded(pass: &Weak<Pass>) -> Arc<Pass> {
    let advice = "call `backward()` on a sharded model inside the closure that ran forward";
    pass.upgrade().expect(advice)
}

pub(super) fn read_otherwise(group: &ProcessGroup, param: &ShardedParam) -> Error {
    Error::Usage(format!(
        "rank {}: `{}` is sharded, and was read by `Param::base`, a visitor or a mapper, which get \
         no values: read it by `val()`, or keep it whole with `Shard::Optimizer` in f32 or a larger \
         `min_shard_bytes`",
        group.rank(),
        param.path()
    ))
}
