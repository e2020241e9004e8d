//! Burn's `Evaluator` across ranks.
//!
//! Each rank runs the model on its share. Only the first has an `Evaluator`, whose "loader" gives
//! it the outputs of all. So every metric is exact, and is written once.

mod rounds;

use std::fmt::{self, Display};
use std::io::{self, IsTerminal};
use std::sync::{Arc, Mutex};

use burn::data::dataloader::DataLoader;
use burn::module::ModuleDisplay;
use burn::prelude::*;
use burn::train::{
    EvaluationResult, EvaluatorBuilder, EvaluatorComponentTypesMarker, InferenceStep, Interrupter,
};

use super::data::{Loader, Source};
use super::outputs::Courier;
use super::own_renderer::has_own_renderer;
use super::renderer::StandbyRenderer;
use super::stopping::{failure, share_reason_to_stop};
use crate::comm::gather;
use crate::support::{announce, lock, warn};
use crate::{Error, PortableOutput, ProcessGroup, Result};
use rounds::{Ending, Outputs, Set, vote};

type Builder<M> = EvaluatorBuilder<EvaluatorComponentTypesMarker<Evaluated<M>>>;

/// What Burn's `Evaluator` takes for the model. Its inputs are the real model's outputs.
#[doc(hidden)]
#[derive(Module, Debug)]
pub struct Evaluated<M> {
    model: M,
}

impl<M: Module + InferenceStep> InferenceStep for Evaluated<M> {
    type Input = M::Output;
    type Output = M::Output;

    fn step(&self, output: M::Output) -> M::Output {
        output
    }
}

/// Adds [`distributed`](Self::distributed) to Burn's `EvaluatorBuilder`.
pub trait DistributedEvaluation<M: Module + ModuleDisplay + InferenceStep + 'static> {
    /// Evaluates across the ranks of `group`. Call it last before `build`. The first rank alone
    /// shows the dashboard and writes the logs, which cover the whole set.
    fn distributed(self, group: &ProcessGroup) -> DistributedEvaluatorBuilder<M>;
}

impl<M: Module + ModuleDisplay + InferenceStep + 'static> DistributedEvaluation<M> for Builder<M> {
    fn distributed(self, group: &ProcessGroup) -> DistributedEvaluatorBuilder<M> {
        DistributedEvaluatorBuilder {
            builder: self,
            group: group.clone(),
            courier: Courier::built_in(),
            is_sharded: false,
        }
    }
}

/// An `EvaluatorBuilder` that runs across ranks. Every rank must set it up in the same way.
#[must_use = "nothing is evaluated until `build` and `eval`"]
pub struct DistributedEvaluatorBuilder<M: Module + ModuleDisplay + InferenceStep + 'static> {
    builder: Builder<M>,
    group: ProcessGroup,
    courier: Option<Courier<M::Output>>,
    is_sharded: bool,
}

impl<M: Module + ModuleDisplay + InferenceStep + 'static> DistributedEvaluatorBuilder<M> {
    /// Says that each rank's loaders hold its own data. Those that differ in length are known to.
    pub fn already_sharded(mut self) -> Self {
        self.is_sharded = true;
        self
    }

    /// Lets an output type of your own travel. Without it, the first rank evaluates alone.
    pub fn with_portable_outputs(mut self) -> Self
    where
        M::Output: PortableOutput,
    {
        self.courier = Some(Courier::new());
        self
    }

    /// Every rank must give the same `model`, as it has after training or from one file.
    pub fn build(self, model: M) -> DistributedEvaluator<M> {
        DistributedEvaluator { setup: self, model }
    }
}

/// Burn's `Evaluator`, across ranks.
#[must_use = "nothing is evaluated until `eval`"]
pub struct DistributedEvaluator<M: Module + ModuleDisplay + InferenceStep + 'static> {
    setup: DistributedEvaluatorBuilder<M>,
    model: M,
}

impl<M: Module + ModuleDisplay + InferenceStep + 'static> DistributedEvaluator<M> {
    /// Evaluates one set. Every rank makes this call, and gets any rank's error or interruption.
    pub fn eval(
        self,
        name: impl Display,
        loader: Arc<dyn DataLoader<M::Input>>,
    ) -> EvaluationResult {
        self.eval_all([(name, loader)])
    }

    /// Like [`eval`](Self::eval), for several sets in turn.
    pub fn eval_all<S: Display>(
        self,
        sets: impl IntoIterator<Item = (S, Arc<dyn DataLoader<M::Input>>)>,
    ) -> EvaluationResult {
        let (group, interrupter) = (self.setup.group.clone(), Interrupter::new());
        let mut renderer = None;
        let outcome = self.run(sets, &interrupter).and_then(|shown| {
            renderer = shown;
            share_reason_to_stop(&group, &interrupter)
        });
        if let Err(error) = group.report(outcome) {
            interrupter.fail(failure(&group, &error));
        }
        if let Some(error) = interrupter.error() {
            warn(&format!("evaluation failed: {error}"));
        }
        EvaluationResult {
            renderer: renderer.unwrap_or_else(StandbyRenderer::silent),
            interrupted: interrupter.interruption(),
            error: interrupter.error(),
        }
    }

    /// Returns the renderer, on the first rank.
    fn run<S: Display>(
        self,
        sets: impl IntoIterator<Item = (S, Loader<M::Input>)>,
        interrupter: &Interrupter,
    ) -> Result<Option<Box<dyn burn::train::renderer::MetricsRenderer>>> {
        let group = self.setup.group.clone();
        let digests = gather(group.host(), "models", &crate::digest(&self.model)?)?;
        if let Some(rank) = digests.iter().position(|it| *it != digests[0]) {
            return Err(Error::Mismatch(format!(
                "rank {rank} has another model to evaluate than rank 0: load the same file on \
                 all, or call `ProcessGroup::broadcast_module`"
            )));
        }
        let ending = Arc::new(Mutex::new(Ending::default()));
        let plan = |(name, loader): (S, _)| {
            let set = self.plan(&name, &loader, interrupter, &ending)?;
            Ok((name, Outputs(Arc::new(set))))
        };
        let sets: Vec<_> = sets.into_iter().map(plan).collect::<Result<_>>()?;
        let count = sets.len();
        let mut renderer = None;
        if group.rank() == 0 {
            let sets = sets.into_iter().map(|(name, it)| (name, Arc::new(it) as _));
            let model = Evaluated { model: self.model };
            let mut builder = self.setup.builder;
            if !io::stdout().is_terminal()
                && !has_own_renderer(&builder, Builder::new(""), Builder::renderer)
            {
                builder = builder.renderer(StandbyRenderer::silent());
            }
            let result = builder.build(model).eval_all(sets);
            let (error, stop) = (result.error, result.interrupted);
            let mut ending = lock(&ending);
            if !ending.is_over && ending.finished_sets < count {
                // The others are waiting for the next round.
                ending.failure = vote(&group, false, true).err();
            }
            match (error, stop) {
                (Some(error), _) if !ending.is_over => {
                    interrupter.fail(failure(&group, &Error::Usage(error.to_string())));
                }
                (_, Some(stop)) => interrupter.stop(stop.reason.as_deref()),
                _ => {}
            }
            renderer = Some(result.renderer);
        } else {
            sets.iter()
                .for_each(|(_, outputs)| outputs.iter().for_each(drop));
        }
        lock(&ending).failure.take().map_or(Ok(renderer), Err)
    }

    /// Every rank makes this call.
    fn plan(
        &self,
        name: &impl Display,
        loader: &Loader<M::Input>,
        interrupter: &Interrupter,
        ending: &Arc<Mutex<Ending>>,
    ) -> Result<Set<M>> {
        let DistributedEvaluatorBuilder { group, courier, .. } = &self.setup;
        let device = self.model.devices().into_iter().next();
        let mut source = Source::new(group, loader, device.unwrap_or_else(|| group.device()));
        let lengths = gather(group.host(), "sets to evaluate", &source.len())?;
        let is_sharded = self.setup.is_sharded || lengths.iter().any(|it| *it != lengths[0]);
        let ranks = group.world_size();
        let cure = "implement `PortableOutput` for it, and call `with_portable_outputs`";
        let (share, how) = match (is_sharded, courier.is_some() || ranks == 1) {
            (true, true) => (Some(source.everything()), "each on its own data".into()),
            (false, true) => {
                let how = "each on a part; if each has data of its own, call `already_sharded`";
                (Some(source.part()?), how.into())
            }
            (false, false) => {
                let how =
                    format!("but only the first works, since the output cannot travel: {cure}");
                ((group.rank() == 0).then(|| source.everything()), how)
            }
            (true, false) => {
                return Err(Error::Mismatch(format!(
                    "each rank has its own data of `{name}`, but the output cannot travel: {cure}"
                )));
            }
        };
        let items = if is_sharded {
            lengths.iter().sum()
        } else {
            lengths[0]
        };
        if group.rank() == 0 {
            announce(&format!("{ranks} rank(s) evaluate `{name}`, {how}"));
        }
        Ok(Set {
            group: group.clone(),
            model: Mutex::new(self.model.clone()),
            courier: courier.filter(|_| ranks > 1),
            share,
            items,
            interrupter: interrupter.clone(),
            ending: ending.clone(),
        })
    }
}

impl<M: Module + ModuleDisplay + InferenceStep> fmt::Debug for DistributedEvaluatorBuilder<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = f.debug_struct("DistributedEvaluatorBuilder");
        text.field("group", &self.group).finish_non_exhaustive()
    }
}

impl<M: Module + ModuleDisplay + InferenceStep> fmt::Debug for DistributedEvaluator<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = f.debug_struct("DistributedEvaluator");
        text.field("group", &self.setup.group)
            .finish_non_exhaustive()
    }
}
