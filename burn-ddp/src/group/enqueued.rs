//! A step's collectives, for which the host need not wait, and the checks that they leave to it.
//!
//! Through NCCL, nothing compares an enqueued call with the other ranks', and a kernel that a peer
//! aborts ends on garbage with no error. So before a step counts, each rank *seals* its calls, and
//! then all exchange a hash of them. A rank seals by waiting for its GPU, if the group recovers
//! from failures, and otherwise by promising not to abort those calls.

use std::sync::Arc;

use burn::prelude::*;

use super::ProcessGroup;
use crate::support::{lock, short_hash};
use crate::transport::host::Collective;
use crate::{GroupError, HostGroup, Pending, Result};

/// Calls that have yet to be compared with the other ranks'.
#[derive(Clone, Debug, Default)]
pub(crate) struct Enqueued(Vec<String>);

impl Enqueued {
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

impl ProcessGroup {
    /// Starts a collective whose result may be computed with, but counts only after the check.
    pub(crate) fn enqueue(
        &self,
        label: &str,
        tensor: Tensor<1>,
        call: Collective,
    ) -> Box<dyn Pending> {
        let Some(queue) = self.transport.device_queue() else {
            return call.start(&*self.transport, label, tensor);
        };
        let ([len], dtype) = (tensor.dims(), tensor.dtype());
        let description = format!("NCCL {call:?} of {len} {dtype:?} ({label})");
        self.with_enqueued(|calls| calls.0.push(description));
        queue.enqueue(label, tensor, call)
    }

    pub(crate) fn enqueued(&self) -> Enqueued {
        self.with_enqueued(|calls| calls.clone())
    }

    /// The first half of the check. The caller then compares what this returns.
    pub(crate) fn seal_enqueued(&self) -> Result<Enqueued> {
        match (self.transport.device_queue(), self.peers.min_ranks()) {
            (None, _) => {}
            (Some(queue), None) => queue.commit()?,
            (Some(queue), Some(_)) => queue.synchronize()?,
        }
        Ok(self.enqueued())
    }

    /// Ends a check that has passed.
    pub(crate) fn forget_enqueued(&self) {
        self.with_enqueued(|calls| calls.0.clear());
    }

    /// The whole check, in round trips of its own. A transport that checks each call needs none.
    pub(crate) fn check_enqueued(&self) -> Result<()> {
        let calls = self.enqueued();
        if calls.0.is_empty() {
            return Ok(());
        }
        // Compared first, because calls that differ hang, and could not be aborted once sealed.
        let peers = self.peers.labelled("calls of a micro-batch");
        let hashes = peers.all_gather(&[calls.hash()])?;
        if hashes.iter().any(|hash| *hash != hashes[0]) {
            return Err(calls.find_difference(&self.peers).into());
        }
        self.seal_enqueued()?;
        peers.barrier()?;
        self.forget_enqueued();
        Ok(())
    }

    /// Makes [`synchronize`](Self::synchronize) cover `other`, which one of our steps has used.
    pub(crate) fn synchronize_with(&self, other: &Self) {
        let Some(queue) = other.transport.device_queue().as_ref().map(Arc::downgrade) else {
            return;
        };
        let mut queues = lock(&self.shared.other_queues);
        queues.retain(|(_, known)| known.strong_count() > 0 && !known.ptr_eq(&queue));
        queues.push((self.peers.generation(), queue));
    }

    /// Waits until this rank's GPU has run the collectives of the steps so far.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let others = lock(&self.shared.other_queues).clone().into_iter();
        let others = others.filter(|(generation, _)| *generation == self.peers.generation());
        let others = others.filter_map(|(_, queue)| queue.upgrade());
        let mut queues = self.transport.device_queue().into_iter().chain(others);
        queues.try_for_each(|queue| queue.synchronize())
    }

    /// A failure ends the generation, and with it the calls that were never checked.
    fn with_enqueued<T>(&self, visit: impl FnOnce(&mut Enqueued) -> T) -> T {
        let (generation, calls) = &mut *lock(&self.shared.enqueued);
        if std::mem::replace(generation, self.peers.generation()) != *generation {
            calls.0.clear();
        }
        visit(calls)
    }
}
