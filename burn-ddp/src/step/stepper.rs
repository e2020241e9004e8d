//! Runs micro-batches, so that each step happens whole or not at all.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Once};
use std::time::Instant;

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::{DType, Distribution};

use super::accumulated::Phase;
use super::buffers::BufferSync;
use super::closing::Closing;
use super::exchange::Reducer;
use super::micro_batch::{Outcome, State};
use super::signals::SignalWatch;
use super::{Active, Hardware, HookState, Opening, Openings, Planner, Step, Strategy};
use crate::params::{AnyModel, Changes, Inventory, Model};
use crate::support::{mix, panic_text, short_hash, warn};
use crate::tape::Ladder;
use crate::telemetry::{Activity, Meter};
use crate::tensor::{launches_kernels, read};
use crate::{Batch, DdpConfig, Error, HostGroup, ProcessGroup, Result, StepStatistics};

/// Takes one model through its steps.
pub(crate) struct Stepper {
    pub(crate) group: ProcessGroup,
    pub(crate) config: DdpConfig,
    pub(crate) device: Device,
    pub(crate) strategy: Arc<dyn Strategy>,
    pub(crate) hardware: Hardware,
    pub(crate) progress: Progress,
    pub(crate) buffers: BufferSync,
    /// Those of the last step.
    pub(crate) statistics: Option<StepStatistics>,
    phase: Phase,
    ladder: Ladder,
    meter: Arc<Meter>,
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
}

/// Where a micro-batch stands in its step.
pub(crate) enum Place {
    Earlier,
    Last {
        /// What the step's weighted mean is multiplied by.
        scale: f64,
        /// The step's openings, if they travelled with an earlier message.
        openings: Option<Openings>,
    },
}

impl Stepper {
    /// It does not communicate.
    pub(crate) fn new(
        group: &ProcessGroup,
        config: DdpConfig,
        device: Device,
        strategy: Arc<dyn Strategy>,
    ) -> Result<Self> {
        // This follows from the user's seed if there is one, and is random otherwise.
        let options = (&device.clone().inner(), DType::F32);
        let draw = read(Tensor::<1>::random([4], Distribution::Default, options))?;
        let seed = short_hash(blake3::hash(draw.as_bytes()));
        Ok(Self {
            group: group.clone(),
            device,
            strategy,
            hardware: Hardware::Same,
            progress: Progress {
                seed,
                ..Progress::default()
            },
            buffers: BufferSync::new(group, config.sync_buffers),
            statistics: None,
            phase: Phase::BetweenSteps,
            ladder: Ladder::default(),
            meter: Meter::of(group),
            signals: (config.stop_on_signal && crate::is_rank()).then(SignalWatch::start),
            bypass_warning: Once::new(),
            config,
        })
    }

    /// Runs `body` on `batch`. After an error or a panic, the whole step is undone.
    pub(crate) fn micro_batch<M: Module, T>(
        &mut self,
        place: Place,
        model: &mut Model<M>,
        batch: Batch<T>,
        body: impl FnOnce(&M, T) -> GradientsParams,
    ) -> Result<GradientsParams> {
        match catch_unwind(AssertUnwindSafe(|| self.run(place, model, batch, body))) {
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
        place: Place,
        model: &mut Model<M>,
        batch: Batch<T>,
        body: impl FnOnce(&M, T) -> GradientsParams,
    ) -> Result<GradientsParams> {
        let (weight, sampler) = (batch.weight(), batch.sampler_hash(self.group.world_size()));
        let body = |model: &M| {
            (batch.into_item()).map_or_else(GradientsParams::new, |item| body(model, item))
        };
        self.validate(weight)?;
        let (earlier, earlier_weight) = self.phase.so_far();
        self.reseed(earlier);
        let started = self.meter.begin(self.group.bytes_sent());
        let is_whole_step = earlier == 0 && matches!(place, Place::Last { scale: 1.0, .. });
        if is_whole_step && weight > 0.0 && self.is_alone() {
            let gradients = body(model.module);
            return self.count_step(None).map(|()| gradients);
        }

        let inventory = model.inventory()?;
        let (inventory, state, timeline_writer) = match place {
            Place::Earlier => {
                let inventory = Arc::new(inventory);
                let accumulated = std::mem::take(self.phase.enter(&inventory));
                (inventory, State::Accumulating(accumulated), None)
            }
            Place::Last { scale, openings } => self.meter.clone().waiting(|| {
                let changes = self.buffers.changes(&inventory)?;
                let own =
                    self.opening(&inventory, &changes)
                        .with_batch(sampler, earlier_weight, weight);
                let openings = openings
                    .map_or_else(|| Openings::gather(&self.peers_for_opening(), own), Ok)?;
                let reducer = self.open(model, inventory, changes, &openings, scale)?;
                let inventory = reducer.step.inventory.clone();
                Ok::<_, Error>((
                    inventory,
                    State::Computing(reducer),
                    openings.timeline_writer(),
                ))
            })?,
        };

        let active = Active::begin(&self.group, &inventory, &self.ladder, weight, state);
        let mut gradients = self.call(&active, &inventory, || {
            body(&active.taps.attach(model.module))
        });
        // Before anything else takes a clone of a parameter, which would hide a bypass.
        let (outcome, bypassed) =
            (active.taps).with_listener(|it, recording| it.end(recording, &mut gradients))?;
        if weight == 0.0 {
            model.restore_buffers(&inventory, |entry| !active.is_synced(entry.id));
        }
        let reducer = match outcome {
            Outcome::Accumulated(accumulated) => {
                active.check_groups()?;
                *self.phase.enter(&inventory) = accumulated;
                None
            }
            Outcome::Closing(closing) => {
                Some(self.close(closing, &active, model, &mut gradients)?)
            }
        };
        if let Some(entry) = bypassed {
            self.warn_of_bypass(&inventory.entries[entry].path);
        }
        (self.meter).note(Activity::MicroBatch, started..Instant::now());
        if let Some(reducer) = reducer {
            self.count_step(timeline_writer)?;
            self.progress.planner = reducer.planner.for_next_step();
            self.progress.hook_state = reducer.hook_state;
        }
        Ok(gradients)
    }

    fn validate(&self, weight: f64) -> Result<()> {
        let problem = if !(weight.is_finite() && weight >= 0.0) {
            format!("a batch's weight must be finite and not negative, but is {weight}")
        } else if Active::find(&self.group).is_some() {
            "a step began inside another: step each model in turn".into()
        } else {
            return Ok(());
        };
        let rank = self.group.rank();
        Err(Error::Usage(format!("rank {rank}: {problem}")))
    }

    /// Whether a step is plain Burn, with nobody to talk to and nothing to wait for.
    pub(crate) fn is_alone(&self) -> bool {
        self.group.world_size() == 1
            && self.group.host().min_ranks().is_none()
            && self.strategy.is_plain_on_one_rank()
            && !self.got_signal()
            && !self.meter.wants_timeline()
    }

    /// What this rank says before a step, but for its batch. `changes` are its buffers'.
    pub(crate) fn opening(&self, inventory: &Inventory, changes: &Changes) -> Opening {
        Opening {
            layout: inventory.layout,
            got_signal: self.got_signal().into(),
            sees_joiner: self.group.host().has_waiting_joiners().into(),
            changed_a_buffer: (!changes.is_empty()).into(),
            wants_timeline: self.meter.wants_timeline().into(),
            on_gpu: launches_kernels(&self.device).into(),
            accumulates: matches!(self.phase, Phase::InStep { .. }).into(),
            ..Opening::default()
        }
    }

    fn peers_for_opening(&self) -> HostGroup {
        // The seed tells two wrapped models apart.
        let (step, model) = (self.progress.steps, self.progress.seed as u16);
        (self.group.host()).labelled(format!("start of step {step} of model {model:04x}"))
    }

    /// Acts on the `openings`, and brings the ranks' models in line for the last micro-batch.
    fn open(
        &mut self,
        model: &mut dyn AnyModel,
        mut inventory: Inventory,
        mut changes: Changes,
        openings: &Openings,
        scale: f64,
    ) -> Result<Reducer> {
        openings.ensure_step_can_begin(&self.group, &inventory)?;
        let (number, weights) = (self.progress.steps, openings.weights(scale));
        let is_check_due = self.config.is_check_due(number);
        if openings.any(|rank| rank.changed_a_buffer) {
            changes.merge_all(&self.peers_for_opening())?;
            // Unchecked values may be used only if a failure would undo them and nothing reads them
            // first. After earlier micro-batches, there is a model to go back to.
            let may_enqueue = openings.all(|rank| rank.accumulates) && !is_check_due;
            let source = weights.source();
            let enqueued =
                may_enqueue.then(|| self.buffers.enqueue(source, &inventory, changes.clone()));
            (self.buffers).sync(source, model, &inventory, &changes, enqueued.transpose()?)?;
            inventory = model.inventory()?;
        }
        if is_check_due {
            inventory = (self.strategy).check(model, inventory, number, self.hardware)?;
        }
        let inventory = Arc::new(inventory);
        Ok(Reducer {
            accumulated: std::mem::take(self.phase.enter(&inventory)),
            planner: self.progress.planner.clone(),
            hook_state: self.progress.hook_state.clone(),
            ran: Vec::new(),
            step: Step {
                number,
                group: self.group.clone(),
                inventory,
                weights,
                on_gpu: openings.any(|rank| rank.on_gpu),
                strategy: self.strategy.clone(),
                meter: self.meter.clone(),
            },
        })
    }

    /// Calls the user's closure.
    fn call<T>(&mut self, active: &Active, inventory: &Inventory, body: impl FnOnce() -> T) -> T {
        catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
            let source = active.taps.with_listener(|micro_batch, _| {
                let reducer = micro_batch.reducer().filter(|it| it.ran_everywhere());
                reducer.map(|it| it.step.weights.source())
            });
            // The other ranks are sending these, and lose their GPUs if that cannot finish.
            if let Some(source) = source {
                let _ = self.buffers.enqueue_usual(source, inventory);
            }
            resume_unwind(panic)
        })
    }

    /// Ends the step with the other ranks, and syncs the buffers that it changed.
    fn close(
        &mut self,
        mut closing: Closing,
        active: &Active,
        model: &mut dyn AnyModel,
        gradients: &mut GradientsParams,
    ) -> Result<Reducer> {
        let (meter, buffers, step) = (&self.meter, &mut self.buffers, &closing.reducer.step);
        let (entries, source) = (&step.inventory.entries, step.weights.source());
        if entries.iter().all(|entry| entry.trainable) {
            let mut changes = Changes::none(entries.len());
            meter.waiting(|| closing.close(active, gradients, &mut changes))?;
            return Ok(closing.reducer);
        }
        let inventory = model.inventory()?;
        let mut changes = buffers.changes(&inventory)?;
        meter.waiting(|| {
            let enqueued = match closing.reducer.ran_everywhere() {
                true => buffers.enqueue_usual(source, &inventory)?,
                false => None,
            };
            closing.close(active, gradients, &mut changes)?;
            buffers.sync(source, model, &inventory, &changes, enqueued)
        })?;
        buffers.remember(&inventory, changes);
        Ok(closing.reducer)
    }

    fn count_step(&mut self, timeline_writer: Option<usize>) -> Result<()> {
        let step = self.progress.steps;
        self.statistics = Some(self.meter.end_step(&self.group, step, timeline_writer)?);
        self.phase = Phase::BetweenSteps;
        self.progress.steps += 1;
        self.reseed_between_steps();
        Ok(())
    }

    /// Forgets the step under way, if there is one, and puts back the buffers that it changed.
    pub(crate) fn roll_back<M: Module>(&mut self, model: &mut Model<M>) {
        self.meter.discard();
        self.buffers.mark_unsynced();
        if let Phase::InStep { before, .. } =
            std::mem::replace(&mut self.phase, Phase::BetweenSteps)
        {
            model.restore_buffers(&before, |_| true);
        }
    }

    pub(crate) fn got_signal(&self) -> bool {
        (self.signals.as_ref()).is_some_and(SignalWatch::stop_requested)
    }

    /// What draws numbers between two steps, such as a batcher, then does so alike after a resume.
    pub(crate) fn reseed_between_steps(&self) {
        self.reseed(u64::MAX);
    }

    fn reseed(&self, micro_batch: u64) {
        let Progress { seed, steps, .. } = self.progress;
        let rank = self.group.rank() as u64;
        self.device.seed(mix(&[seed, steps, micro_batch, rank]));
    }

    fn warn_of_bypass(&self, path: &str) {
        self.bypass_warning.call_once(|| {
            warn(&format!(
                "rank {}: the gradient of `{path}` did not pass through `Param::val` on the step's \
                 model, so it is averaged only after the step's closure; that sends every gradient \
                 twice, and clipping is exact only if the optimizer does it",
                self.group.rank()
            ));
        });
    }
}
