//! Runs micro-batches, so that each step happens whole or not at all.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Once};
use std::time::Instant;

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::{DType, Distribution};

use super::buffers::BufferSync;
use super::edits::Edits;
use super::micro_batch::{MicroBatch, Outcome, State};
use super::phase::Exchanged;
use super::signals::SignalWatch;
use super::{
    ActiveMicroBatch, HookState, Joiners, LossScale, Opening, Phase, Planner, ShardedGradients,
    Strategy, Twins, View, commit, opening, precision,
};
use crate::comm::gather_plain;
use crate::data::RecentOrders;
use crate::params::{AnyModel, Inventory, Model, compare_layouts};
use crate::support::{mix, panic_text, short_hash, warn};
use crate::tape::Ladder;
use crate::telemetry::{Activity, Meter, ReportPace};
use crate::tensor::{read, sum};
use crate::{Batch, DdpConfig, Error, Precision, ProcessGroup, Result, StepStatistics};

/// Takes one model through its steps.
pub(crate) struct Stepper {
    pub(crate) group: ProcessGroup,
    pub(crate) config: DdpConfig,
    pub(crate) device: Device,
    pub(crate) strategy: Arc<dyn Strategy>,
    /// Whether some ranks round differently, so that their optimizers drift apart.
    pub(crate) mixed_hardware: bool,
    /// Each rank's host, before any was lost.
    pub(crate) hosts_at_start: Vec<String>,
    pub(crate) joiners: Joiners,
    pub(crate) phase: Phase,
    pub(crate) progress: Progress,
    pub(crate) buffers: BufferSync,
    /// Those of the last step.
    pub(crate) statistics: Option<StepStatistics>,
    /// That of all this rank's batches in the last step.
    pub(crate) last_weight: f64,
    pub(crate) pace: ReportPace,
    pub(crate) meter: Arc<Meter>,
    /// Whether all ranks draw the same numbers in a run's first micro-batch, so that dropout does
    /// not hide twins.
    pub(crate) shares_first_stream: bool,
    pub(super) ladder: Ladder,
    signals: Option<SignalWatch>,
    bypass_warning: Once,
}

/// What only a step that succeeds changes. Checkpoints and handovers carry it.
#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) steps: u64,
    /// Equal on all ranks. Each micro-batch of each rank gets a random stream derived from it.
    pub(crate) seed: u64,
    pub(crate) planner: Planner,
    pub(crate) hook_state: HookState,
    pub(crate) data_orders: RecentOrders,
    /// `None` until a step in f16 has ended.
    pub(crate) loss_scale: Option<LossScale>,
}

/// Where a micro-batch stands in its step.
pub(crate) enum MicroBatchKind {
    Earlier,
    Last {
        /// What the step's weighted mean is multiplied by.
        scale: f64,
        /// Every rank's opening, if they travelled with an earlier message.
        openings: Option<Vec<Opening>>,
    },
}

/// What a micro-batch has shown. It is the same on all ranks, but under [`View::Sharded`].
#[derive(Clone, Copy, Default)]
pub(crate) struct Findings {
    pub(crate) twins: Option<Twins>,
    /// Whether a closure returned other gradients than it was given, if the [`View`] reports that.
    pub(crate) replaced: bool,
    /// Whether a closure left some out.
    pub(crate) dropped: bool,
}

impl Stepper {
    /// It does not communicate.
    pub(crate) fn new(
        group: &ProcessGroup,
        config: DdpConfig,
        device: Device,
        strategy: Arc<dyn Strategy>,
    ) -> Result<Self> {
        precision::check_device(config.precision, &device, group.rank())?;
        // This follows from the user's seed if there is one, and is random otherwise.
        let options = (&device.clone().inner(), DType::F32);
        let draw = read(Tensor::<1>::random([4], Distribution::Default, options))?;
        let seed = short_hash(blake3::hash(draw.as_bytes()));
        let progress = Progress {
            seed,
            ..Progress::default()
        };
        Ok(Self {
            group: group.clone(),
            device,
            strategy,
            mixed_hardware: false,
            hosts_at_start: group.host().hosts(),
            joiners: Joiners::default(),
            progress,
            buffers: BufferSync::new(group, config.sync_buffers),
            statistics: None,
            last_weight: 0.0,
            pace: ReportPace::from_env()?,
            phase: Phase::BetweenSteps,
            ladder: Ladder::default(),
            meter: Meter::of(group),
            signals: (config.stop_on_signal && crate::is_rank()).then(|| SignalWatch::start(group)),
            shares_first_stream: false,
            bypass_warning: Once::new(),
            config,
        })
    }

    /// Fails while this rank has yet to get the group's state.
    pub(crate) fn ensure_started(&self) -> Result<()> {
        match &self.phase {
            _ if self.group.is_joining() => Err(Error::Joining),
            Phase::Starting(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Runs `body` on `batch`. After an error or a panic, the whole step is undone. Otherwise it
    /// stays open until [`end_step`](Self::end_step).
    pub(crate) fn micro_batch<M: Module, T>(
        &mut self,
        kind: (MicroBatchKind, View),
        model: &mut Model<M>,
        batch: Batch<T>,
        body: impl FnOnce(&M, T) -> GradientsParams,
    ) -> Result<(GradientsParams, Findings)> {
        self.ensure_started()?;
        let body = |model: &M, item: Option<T>| {
            item.map_or_else(GradientsParams::new, |item| body(model, item))
        };
        match catch_unwind(AssertUnwindSafe(|| self.run(kind, model, batch, body))) {
            Ok(result) => (self.group.report(result)).inspect_err(|_| self.roll_back(model)),
            Err(panic) => {
                let (step, text) = (self.progress.steps, panic_text(&*panic));
                (self.group.host()).abort(&format!("it panicked in step {step}: {text}"));
                self.roll_back(model);
                resume_unwind(panic)
            }
        }
    }

    fn run<M: Module, T>(
        &mut self,
        (kind, view): (MicroBatchKind, View),
        model: &mut Model<M>,
        batch: Batch<T>,
        body: impl FnOnce(&M, Option<T>) -> GradientsParams,
    ) -> Result<(GradientsParams, Findings)> {
        let (weight, meter) = (batch.weight(), self.meter.clone());
        self.validate(weight)?;
        if let Some((order, position)) = batch.place(self.group.world_size()) {
            (self.progress.data_orders).note(order, position, self.group.rank())?;
        }
        self.reseed(self.phase.step().map_or(0, |it| it.micro_batches));
        let started = meter.begin(self.group.bytes_sent());
        let (inventory, state) = self.begin(kind, model, &batch)?;

        let active = ActiveMicroBatch::begin(self, &inventory, weight, (state, view));
        let call = || {
            active
                .taps
                .run(model.module, |it| body(it, batch.into_item()))
        };
        let mut gradients = catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| {
            // The other ranks are sending buffers, and lose their GPUs if that cannot finish.
            if let Some(source) = active.taps.with_listener(|it, _| it.buffer_source()) {
                let _ = self.buffers.enqueue_last_changes(source, &inventory);
            }
            let (text, rank) = (panic_text(&*panic), self.group.rank());
            let error = precision::explain(self.config.precision, text, rank);
            active.fail(error.unwrap_or_else(|| resume_unwind(panic)));
            GradientsParams::new()
        });
        let end = |it: &mut MicroBatch, recording: &_| it.end(recording, &mut gradients);
        let (outcome, bypassed) = active.taps.with_listener(end)?;
        if weight == 0.0 {
            model.restore_buffers(&inventory, |entry| !active.is_synced(entry.id));
        }

        let (mut findings, mut kept, mut exchanged) = (Findings::default(), None, None);
        match outcome {
            Outcome::Alone => active.check_groups()?,
            Outcome::Accumulated(mut accumulated, edits) => {
                active.check_groups()?;
                findings.replaced = edits.has_replaced;
                if view.is_own() {
                    let edits = self.share(edits)?;
                    let leaves = inventory.leaves();
                    let returned = leaves.filter(|(index, _)| !edits.dropped.contains(*index));
                    accumulated.end_micro_batch(returned, &mut gradients, weight);
                    findings.replaced = edits.has_replaced;
                    findings.dropped = !edits.dropped.is_empty();
                }
                kept = Some(accumulated);
            }
            Outcome::Closing(closing) => {
                let reducer;
                (reducer, findings) =
                    closing.close(&active, &mut self.buffers, model, &mut gradients)?;
                // An exchange that was in vain must leave nothing in the hook's state.
                let was_in_vain = view.is_own() && (findings.replaced || findings.dropped);
                exchanged = (!was_in_vain).then(|| Exchanged {
                    planner: reducer.planner.for_next_step(),
                    hook_state: reducer.hook_state,
                    timeline_writer: reducer.step.timeline_writer,
                });
            }
        }
        meter.note(Activity::MicroBatch, started..Instant::now());
        if let Phase::InStep(step) = &mut self.phase {
            step.micro_batches += 1;
            step.weight += weight;
            let probe = active.with_scaling(|it| it.probe.take()).flatten();
            step.probe = sum(step.probe.take(), probe.filter(|_| weight > 0.0));
            step.accumulated = kept.unwrap_or_default();
            step.exchanged = exchanged.or(step.exchanged.take());
        }
        if let Some(entry) = bypassed {
            self.warn_of_bypass(&inventory.entries[entry].path);
        }
        Ok((gradients, findings))
    }

    /// The model that the micro-batch starts with, and its first state.
    fn begin<T>(
        &mut self,
        kind: MicroBatchKind,
        model: &mut dyn AnyModel,
        batch: &Batch<T>,
    ) -> Result<(Arc<Inventory>, State)> {
        let inventory = model.inventory()?;
        let trained = inventory.leaves().map(|(_, it)| (&*it.path, it.dtype));
        precision::check_weights(self.config.precision, trained, self.group.rank())?;
        let is_whole = matches!(kind, MicroBatchKind::Last { scale: 1.0, .. })
            && (self.phase.step()).is_none_or(|step| step.accumulated.weight == 0.0);
        let is_alone = is_whole && batch.weight() > 0.0 && self.is_alone();
        if let (MicroBatchKind::Last { scale, openings }, false) = (kind, is_alone) {
            let meter = self.meter.clone();
            let open = || opening::open(self, model, inventory, batch, (scale, openings));
            let reducer = meter.waiting(open)?;
            return Ok((reducer.step.inventory.clone(), State::Computing(reducer)));
        }
        if is_alone {
            self.pace.agree(self.pace.is_time());
        }
        let inventory = Arc::new(inventory);
        let accumulated = self.phase.enter(&inventory);
        Ok(match is_alone {
            true => (inventory, State::Alone),
            false => (inventory, State::Accumulating(accumulated)),
        })
    }

    /// The edits of all ranks together.
    fn share(&self, mut edits: Edits) -> Result<Edits> {
        let peers = self.group.host().labelled("edits to gradients");
        let own = (u8::from(edits.has_replaced), edits.dropped.as_bytes());
        let (replaced, dropped) = self.meter.waiting(|| gather_plain(&peers, own.0, own.1))?;
        edits.dropped.merge(&dropped);
        edits.has_replaced = replaced.contains(&1);
        Ok(edits)
    }

    fn validate(&self, weight: f64) -> Result<()> {
        let problem = if !(weight.is_finite() && weight >= 0.0) {
            format!("a batch's weight must be finite and not negative, but is {weight}")
        } else if ActiveMicroBatch::find(&self.group).is_some() {
            "a step began inside another: step each model in turn".into()
        } else {
            return Ok(());
        };
        let rank = self.group.rank();
        Err(Error::Usage(format!("rank {rank}: {problem}")))
    }

    /// Whether a step has nobody to talk to and nothing to wait for.
    pub(crate) fn is_alone(&self) -> bool {
        self.group.world_size() == 1
            && self.group.host().min_ranks().is_none()
            && self.strategy.is_plain_on_one_rank()
            && !self.got_signal()
            && !self.meter.wants_timeline()
    }

    /// Makes the step count, after its last micro-batch, and leaves in its `gradients`, and in those
    /// that are `sharded`, what the optimizer should get. Every rank makes this call.
    pub(crate) fn end_step<M: Module>(
        &mut self,
        model: &mut Model<M>,
        gradients: &mut GradientsParams,
        sharded: Option<&mut ShardedGradients>,
    ) -> Result<()> {
        let result = commit::commit(self, model, gradients, sharded);
        (self.group.report(result)).inspect_err(|_| self.roll_back(model))
    }

    /// That of the coming step, if it has one.
    pub(super) fn loss_scale(&self) -> Option<LossScale> {
        let is_scaled = self.config.precision == Precision::F16;
        is_scaled.then(|| self.progress.loss_scale.unwrap_or_default())
    }

    /// Forgets the step under way, if there is one, and puts back the buffers that it changed.
    pub(crate) fn roll_back<M: Module>(&mut self, model: &mut Model<M>) {
        self.meter.discard();
        self.pace.agree(false);
        self.restore_buffers(model);
    }

    pub(super) fn restore_buffers<M: Module>(&mut self, model: &mut Model<M>) {
        self.buffers.mark_unsynced();
        if let Some(step) = self.phase.step() {
            model.restore_buffers(&step.before, |_| true);
            self.phase = Phase::BetweenSteps;
        }
    }

    /// Whether the step to come begins by checking the replicas.
    pub(crate) fn is_check_due(&self) -> bool {
        let steps = self.progress.steps;
        self.config.is_check_due(steps)
            || self.config.check_every > 0 && self.joiners.is_check_due(steps)
    }

    /// Fails on every rank unless all have the layout of `inventory`.
    pub(crate) fn compare_layouts(&self, inventory: &Inventory) -> Result<()> {
        let what = "the model's shapes, types or frozen parameters";
        (self.joiners).turn_away_if_differing(&self.group, what, inventory.layout)?;
        compare_layouts(&self.group, inventory)
    }

    pub(crate) fn got_signal(&self) -> bool {
        (self.signals.as_ref()).is_some_and(SignalWatch::stop_requested)
    }

    /// Notes that the ranks are stopping, so that a signal which comes late needs no answer.
    pub(crate) fn answer_signals(&self) {
        self.signals.iter().for_each(SignalWatch::answer);
    }

    /// What draws numbers between two steps, such as a batcher, then does so alike after a resume.
    pub(crate) fn reseed_between_steps(&self) {
        self.reseed(u64::MAX);
    }

    /// For loading micro-batch number `index` of the coming step.
    #[cfg(feature = "train")]
    pub(crate) fn reseed_for_loading(&self, index: usize) {
        self.reseed(u64::MAX - index as u64);
    }

    fn reseed(&self, micro_batch: u64) {
        let Progress { seed, steps, .. } = self.progress;
        let is_shared =
            self.shares_first_stream && steps == 0 && matches!(micro_batch, 0 | u64::MAX);
        let rank = if is_shared {
            0
        } else {
            self.group.rank() as u64
        };
        self.device.seed(mix(&[seed, steps, micro_batch, rank]));
    }

    fn warn_of_bypass(&self, path: &str) {
        self.bypass_warning.call_once(|| {
            warn(&format!(
                "rank {}: the gradient of `{path}` did not pass through `Param::val` on the step's \
                 model, or a `ModuleMapper` did more to it than a cast. On several ranks it is \
                 averaged only after the step's closure; that sends every gradient twice, and \
                 clipping is exact only if the optimizer does it",
                self.group.rank()
            ));
        });
    }
}
