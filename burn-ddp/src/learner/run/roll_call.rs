//! Stops all ranks at the same point when one has a reason to.

use burn::train::LearnerModel;

use super::Run;
use crate::Result;
use crate::ddp::Openings;
use crate::learner::strategy::fail;

/// What the ranks answered.
pub(super) struct RollCall {
    /// By rank.
    pub(super) counts: Vec<Vec<f64>>,
    /// Those of the step that follows.
    pub(super) openings: Option<Openings>,
}

impl<M: LearnerModel> Run<'_, M> {
    /// Gathers the ranks' `counts`, or returns `None` on all if any has to stop.
    pub(super) fn roll_call(&mut self, mut counts: Vec<f64>) -> Result<Option<RollCall>> {
        counts.push(f64::from(self.must_stop()));
        let label = format!(
            "roll call at item {} of epoch {}",
            self.position.item,
            self.epoch()
        );
        let gather = || self.ddp.open_ahead(label, &self.learner.model(), &counts);
        let (mut counts, openings) = self.group.report(self.group.meter().waiting(gather))?;
        if counts.iter_mut().all(|counts| counts.pop() == Some(0.0)) {
            return Ok(Some(RollCall { counts, openings }));
        }
        self.stop_together()?;
        Ok(None)
    }

    pub(super) fn must_stop(&self) -> bool {
        let interrupter = &self.burn.interrupter;
        if self.ddp.got_signal() && !interrupter.should_stop() {
            interrupter.stop(Some("a signal asked it to stop"));
        }
        interrupter.should_stop()
    }

    /// Gives every rank the reason. An error outranks an interruption.
    pub(super) fn stop_together(&mut self) -> Result<()> {
        let interrupter = self.burn.interrupter.clone();
        let error = interrupter.error().map(|error| error.to_string());
        let interruption = interrupter
            .interruption()
            .map(|it| it.reason.unwrap_or_else(|| "interrupted".into()));
        let (errors, interruptions): (Vec<_>, Vec<_>) = self
            .group
            .gather("reason to stop", &(error, interruption))?
            .into_iter()
            .unzip();
        let first = |reasons: Vec<Option<String>>| {
            reasons
                .into_iter()
                .enumerate()
                .find_map(|(rank, reason)| Some((rank, format!("rank {rank}: {}", reason?))))
        };
        if let Some((rank, message)) = first(errors) {
            if interrupter.error().is_none() {
                fail(&interrupter, rank, message);
            }
            return Ok(());
        }
        if !interrupter.should_stop() {
            interrupter.stop(first(interruptions).map(|(_, message)| message).as_deref());
        }
        match self.settings.checkpoint_every {
            0 => Ok(()),
            _ => self.checkpoint_step(),
        }
    }
}
