//! One rank's run, from the first broadcast to the last epoch.
//!
//! All progress is in the position and the metric history. So after a failure the ranks adopt
//! those of the most advanced, and take up the same loop again.

mod division;
mod roll_call;
mod splits;
mod state;
mod training;
mod validation;

use burn::train::metric::store::Split;
use burn::train::{
    EventProcessorTraining, InferenceStep, Learner, LearnerEvent, LearnerModel, TrainLoader,
    TrainStep, TrainingComponents, ValidLoader,
};

use super::feed::Feed;
use super::{Outputs, Settings};
use crate::replica::{Inventory, Versions};
use crate::support::warn;
use crate::{Ddp, Position, ProcessGroup, Result};
use division::{Division, Sharded};

struct Run<'a, M: LearnerModel> {
    group: ProcessGroup,
    settings: Settings<M>,
    outputs: &'a Outputs,
    burn: &'a mut TrainingComponents<M>,
    learner: &'a mut Learner<M>,
    ddp: Ddp,
    train: Feed<<M as TrainStep>::Input>,
    valid: Feed<<M as InferenceStep>::Input>,
    sharded: Sharded,
    position: Position,
    /// The split that Burn's metrics are in, and its epoch.
    open_split: Option<(Split, usize)>,
    /// The number of batches that this rank has had in that split.
    iteration: usize,
    /// The last epoch that early stopping has judged, and its verdict.
    judged: (usize, bool),
    stopped_early: bool,
    /// The last epoch that this rank has loaded, or offered to Burn's checkpointer.
    checkpointed: usize,
    /// The time in the last manifest. All ranks keep it, because their clocks may disagree.
    saved_at: u64,
}

/// Whether training goes on, as all ranks have agreed.
#[derive(Clone, Copy, PartialEq)]
#[must_use]
enum Flow {
    Continue,
    Stop,
}

pub(super) fn train<M: LearnerModel>(
    mut settings: Settings<M>,
    outputs: &Outputs,
    burn: &mut TrainingComponents<M>,
    learner: &mut Learner<M>,
    train: TrainLoader<M>,
    valid: ValidLoader<M>,
) -> Result<()> {
    let group = settings.group.clone();
    let mut device = learner
        .model()
        .devices()
        .into_iter()
        .next()
        .unwrap_or_else(|| group.device());
    if !device.is_autodiff() {
        device = device.autodiff();
    }
    learner.fork(&device);
    let (mut ddp, model) = Ddp::new(&group, learner.model(), settings.config.clone())?;
    if let Some(hook) = settings.hook.take() {
        ddp.set_boxed_hook(hook);
    }
    let mut run = Run {
        train: Feed::new(&group, &train, device.clone()),
        valid: Feed::new(&group, &valid, device.inner()),
        group,
        settings,
        outputs,
        burn,
        learner,
        ddp,
        sharded: Sharded::default(),
        position: Position::default(),
        open_split: None,
        iteration: 0,
        judged: (0, false),
        stopped_early: false,
        checkpointed: 0,
        saved_at: 0,
    };
    let started = run.start(model);
    run.group.report(started)?;
    let result = run.train_through_failures();
    run.abandon_split();
    result
}

impl<M: LearnerModel> Run<'_, M> {
    fn start(&mut self, model: M) -> Result<()> {
        self.keep_model(model)?;
        if self.outputs.lead.is_ours() {
            self.outputs.checkpoints.ensure_writable()?;
        }
        self.flush();
        if self.settings.split_validation
            && !self
                .outputs
                .recorder
                .is_first_logger(&self.burn.event_store)
        {
            self.settings.split_validation = false;
            self.warn_once_for_all(
                "a metric logger that is added before `distributed` sees one rank's values, so \
                 validation is not split; add it after `distributed`",
            );
        }
        Ok(())
    }

    fn train_through_failures(&mut self) -> Result<()> {
        loop {
            match self.train_to_the_end() {
                Ok(()) => return Ok(()),
                Err(error) => self.recover(error)?,
            }
        }
    }

    fn train_to_the_end(&mut self) -> Result<()> {
        self.ddp.ensure_aligned()?;
        self.outputs.lead.update(&self.group);
        if let Some(resume) = self.settings.resume {
            self.resume(resume)?;
            (self.settings.resume, self.checkpointed) = (None, self.position.epoch);
        } else if self.position.epoch > 0 && self.position.item == 0 {
            // The first rank may have died, or fallen behind, just as this epoch ended.
            let manifest = self.manifest(self.position)?;
            self.checkpoint_epoch(manifest);
        }
        let division = self.divide_data()?;
        while self.position.epoch < self.burn.num_epochs && !self.stopped_early {
            let is_done = |run: &Self, split| run.outputs.recorder.has_merged(&split, run.epoch());
            if !is_done(self, Split::Train) && self.train_split(division)? == Flow::Stop
                || !is_done(self, Split::Valid) && self.valid_split(division)? == Flow::Stop
            {
                break;
            }
            self.end_epoch()?;
        }
        // This waits for the last checkpoint, while others are still there to write it instead.
        drop(
            self.burn
                .checkpointer
                .take_if(|_| self.outputs.lead.is_ours()),
        );
        self.ddp.finish()
    }

    fn end_epoch(&mut self) -> Result<()> {
        let epoch = self.epoch();
        if self.settings.config.check_every > 0 {
            let mut model = self.learner.model();
            self.ddp.check_replicas(&mut model)?;
            self.keep_model(model)?;
        }
        let next = Position::at_epoch(epoch);
        let manifest = self.manifest(next)?;
        let own = self.should_stop_early(epoch);
        self.stopped_early = self.group.gather("early stopping", &own)?.contains(&true);

        self.position = next;
        let ended = self
            .burn
            .event_processor
            .process_train(LearnerEvent::EndEpoch(epoch));
        self.burn.interrupter.fail_on_error(ended);
        self.checkpoint_epoch(manifest);
        Ok(())
    }

    /// The strategy is shown each epoch once, and also those before a resume or a join.
    fn should_stop_early(&mut self, epoch: usize) -> bool {
        if let Some(strategy) = &mut self.burn.early_stopping {
            for epoch in self.judged.0 + 1..=epoch {
                self.judged = (epoch, strategy.should_stop(epoch, &self.burn.event_store));
            }
        }
        self.judged.1
    }

    /// The epoch under way, from 1 as Burn counts.
    fn epoch(&self) -> usize {
        self.position.epoch + 1
    }

    /// Gives the Learner what the `Ddp` wrote into `model`, a clone of the Learner's own. The only
    /// way in is a record, so this is skipped where the two share all that changed.
    fn keep_model(&mut self, model: M) -> Result<()> {
        if !self.ddp.take_rewrote_model() {
            return Ok(());
        }
        let identity = |model: &M| -> Result<_> {
            let inventory = Inventory::of(model)?;
            let nodes: Vec<_> = inventory.entries.iter().map(|entry| entry.node).collect();
            Ok((nodes, Versions::of(&inventory)?))
        };
        if identity(&model)? != identity(&self.learner.model())? {
            self.learner.load_model(model.into_record());
            self.ddp.mark_synced(&self.learner.model())?;
        }
        Ok(())
    }

    fn warn_once_for_all(&self, message: &str) {
        if self.outputs.lead.is_ours() {
            warn(message);
        }
    }
}
