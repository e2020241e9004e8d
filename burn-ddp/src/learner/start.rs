//! Gets a run its stepper: a new one, or that of the user's [`Trainer`].

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::module::{ModuleVisitor, Param};
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::train::metric::store::EventStoreClient;
use burn::train::{Learner, LearnerModel};

use super::Settings;
use super::records::records_of;
use super::review::Shrink;
use crate::checkpoint::parts::{Record, load_module_optimizer};
use crate::params::{EachParam, Model, Skeleton};
use crate::step::Stepper;
use crate::strategy::sharded::Shards;
use crate::{Ddp, Error, Result, Trainer, ddp, digest};

/// Without a trainer's `ddp`, this starts all ranks from one `model`, and keeps the stepper in
/// `own`. Every rank makes this call.
pub(super) fn start<'a, M: LearnerModel>(
    settings: &mut Settings<M>,
    model: &mut Model<Skeleton<M>>,
    ddp: Option<&'a mut Ddp>,
    own: &'a mut Option<(Stepper, Shards)>,
) -> Result<(&'a mut Stepper, &'a mut Shards)> {
    let (group, config, hook) = (&settings.group, &settings.config, settings.hook.take());
    let Some(Ddp {
        stepper, shards, ..
    }) = ddp
    else {
        ddp::refuse_to_shard(config)?;
        let stepper = ddp::start(group, model, config.clone(), hook)?;
        let (stepper, shards) = own.insert((stepper, Shards::none(group)));
        return Ok((stepper, shards));
    };
    let advice = if *config != stepper.config || !group.is_same(&stepper.group) {
        "give `distributed` the group and the `DdpConfig` that the `Trainer` has"
    } else if shards.is_on() && hook.is_some() {
        "`with_hook` does not work with `shard`: leave one of them out"
    } else if shards.is_on() && !optimizes_plainly(&model.module.module) {
        "the model has a `TrainStep::optimize` of its own, which cannot reach sharded parameters: \
         leave it out, and give the optimizer parameter groups or clipping"
    } else {
        stepper.strategy = ddp::strategy(config, hook);
        return Ok((stepper, shards));
    };
    Err(Error::Usage(advice.into()))
}

/// Gives `trainer` the model and the optimizer that it has lent to `learner`.
pub(super) fn give_back<M: LearnerModel>(
    trainer: &mut Trainer<M>,
    learner: &Learner<M>,
    store: &EventStoreClient,
) -> Result<()> {
    trainer.module = Some(learner.model());
    let record = Record::of_optimizer(records_of(learner, store)?.0)?;
    load_module_optimizer(&mut trainer.optimizer, record, &Default::default())
}

/// Tries `optimize` on single numbers, with gradients that any limit would cut.
fn optimizes_plainly<M: LearnerModel>(model: &M) -> bool {
    struct Huge(GradientsParams);
    impl ModuleVisitor for Huge {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.register::<D>(param.id, param.base().inner() + 1e4);
        }
    }
    let after = |optimize: fn(M, &mut ModuleOptimizer, GradientsParams) -> M| {
        let (tiny, mut gradients) = (
            Shrink.apply(model.valid()).train(),
            Huge(GradientsParams::new()),
        );
        tiny.visit(&mut gradients);
        digest(&optimize(tiny, &mut SgdConfig::new().init(), gradients.0)).ok()
    };
    let own = || after(|model, optim, gradients| model.optimize(optim, 1.0.into(), gradients));
    let plain = after(|model, optim, gradients| optim.step(1.0, model, gradients));
    catch_unwind(AssertUnwindSafe(own)).is_ok_and(|own| own == plain)
}
