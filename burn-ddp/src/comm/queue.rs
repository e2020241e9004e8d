//! Collectives that the host does not wait for, and the check that they need afterwards.
//!
//! Through NCCL, nothing compares an enqueued call with the other ranks', and a kernel that a peer
//! aborts ends on garbage with no error. So before results count, each rank *seals* its calls, and
//! then all exchange a hash of them. A rank seals by waiting for its GPU, if the group recovers
//! from failures, and otherwise by promising not to abort those calls.

use std::sync::{Arc, Mutex, Weak};

use burn::prelude::*;

use super::{DeviceQueue, Pending};
use crate::support::{lock, short_hash};
use crate::{Collective, GroupError, HostGroup, ProcessGroup, Result};

/// Calls that have yet to be compared with the other ranks'.
#[derive(Clone, Debug, Default)]
pub(crate) struct Calls(Vec<String>);

impl Calls {
    pub(crate) fn hash(&self) -> u64 {
        short_hash(blake3::hash(self.0.join("\n").as_bytes()))
    }

    /// For ranks whose hashes differ. The host group finds the first calls that do, and fails.
    pub(crate) fn find_difference(&self, peers: &HostGroup) -> GroupError {
        let mut calls = self.0.iter().map(String::as_str).chain(["no more calls"]);
        let difference = calls.find_map(|call| peers.labelled(call).barrier().err());
        difference.unwrap_or_else(|| GroupError::Mismatch("their hashes differ".into()))
    }
}

/// What a group's [`Queue`] remembers. Each item has the generation that it belongs to.
#[derive(Default)]
pub(super) struct QueueLog {
    unchecked: Mutex<(u64, Calls)>,
    other_queues: Mutex<Vec<(u64, Weak<dyn DeviceQueue>)>>,
}

/// A group's enqueued collectives. A transport with no [`DeviceQueue`] checks each call by itself,
/// and leaves nothing to do here.
pub(crate) struct Queue<'a>(pub(super) &'a ProcessGroup);

impl Queue<'_> {
    /// Whether calls go to a device's queue, and so need the check.
    pub(crate) fn is_on_device(&self) -> bool {
        self.0.transport().device_queue().is_some()
    }

    /// Starts a collective whose result may be computed with, but counts only after the check.
    pub(crate) fn enqueue(
        &self,
        label: &str,
        tensor: Tensor<1>,
        call: Collective,
    ) -> Box<dyn Pending> {
        let Some(queue) = self.0.transport().device_queue() else {
            return self.0.transport().start(label, tensor, call);
        };
        let ([len], dtype) = (tensor.dims(), tensor.dtype());
        let description = format!("NCCL {call:?} of {len} {dtype:?} ({label})");
        self.with_unchecked(|calls| calls.0.push(description));
        queue.enqueue(label, tensor, call)
    }

    pub(crate) fn unchecked(&self) -> Calls {
        self.with_unchecked(|calls| calls.clone())
    }

    /// The first half of the check. The caller then compares what this returns.
    pub(crate) fn seal(&self) -> Result<Calls> {
        match (self.0.transport().device_queue(), self.0.host().min_ranks()) {
            (None, _) => {}
            (Some(queue), None) => queue.commit()?,
            (Some(queue), Some(_)) => queue.synchronize()?,
        }
        Ok(self.unchecked())
    }

    /// Ends a check that has passed.
    pub(crate) fn mark_checked(&self) {
        self.with_unchecked(|calls| calls.0.clear());
    }

    /// The whole check, in round trips of its own.
    pub(crate) fn check(&self) -> Result<()> {
        let calls = self.unchecked();
        if calls.0.is_empty() {
            return Ok(());
        }
        // Compared first, because calls that differ hang, and could not be aborted once sealed.
        let peers = self.0.host().labelled("calls of a micro-batch");
        let hashes = peers.all_gather(&[calls.hash()])?;
        if hashes.iter().any(|hash| *hash != hashes[0]) {
            return Err(calls.find_difference(self.0.host()).into());
        }
        self.seal()?;
        peers.barrier()?;
        self.mark_checked();
        Ok(())
    }

    /// Makes [`synchronize`](Self::synchronize) cover `other` too, for the rest of the generation.
    pub(crate) fn synchronize_with(&self, other: &ProcessGroup) {
        let Some(queue) = other
            .transport()
            .device_queue()
            .as_ref()
            .map(Arc::downgrade)
        else {
            return;
        };
        let mut queues = lock(&self.0.shared.queue.other_queues);
        queues.retain(|(_, known)| known.strong_count() > 0 && !known.ptr_eq(&queue));
        queues.push((self.0.host().generation(), queue));
    }

    /// Waits until this rank's GPU has run the calls so far.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let others = lock(&self.0.shared.queue.other_queues).clone().into_iter();
        let others = others.filter(|(generation, _)| *generation == self.0.host().generation());
        let others = others.filter_map(|(_, queue)| queue.upgrade());
        let mut queues = self.0.transport().device_queue().into_iter().chain(others);
        queues.try_for_each(|queue| queue.synchronize())
    }

    /// A failure ends the generation, and with it the calls that were never checked.
    fn with_unchecked<T>(&self, visit: impl FnOnce(&mut Calls) -> T) -> T {
        let (generation, calls) = &mut *lock(&self.0.shared.queue.unchecked);
        if std::mem::replace(generation, self.0.host().generation()) != *generation {
            calls.0.clear();
        }
        visit(calls)
    }
}
