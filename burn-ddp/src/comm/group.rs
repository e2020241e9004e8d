//! The handle on a job's ranks.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};

use burn::prelude::*;

use super::queue::{Queue, QueueLog};
use super::{Placement, Transport, cores, transport};
use crate::support::{mix, warn};
use crate::{HostGroup, Result};

/// The ranks of a job. Clones are handles on the same group.
///
/// Every rank must make the same collective calls in the same order; ranks that do not all get an
/// error that shows both calls.
#[derive(Clone)]
pub struct ProcessGroup {
    peers: HostGroup,
    transport: Arc<dyn Transport>,
    device: Device,
    pub(super) shared: Arc<Shared>,
}

/// What the clones of a group have in common.
pub(super) struct Shared {
    /// For a sub-group, a hash of its ranks, and of those of the groups that it was made from.
    members: Option<u64>,
    joining: AtomicBool,
    pub(super) queue: QueueLog,
    detach_warning: Once,
}

impl ProcessGroup {
    /// Joins the job that a launcher started this process in, or makes a group of one.
    pub fn from_env() -> Result<Self> {
        Self::new(HostGroup::from_env()?, Placement::from_env()?)
    }

    /// A group over `peers`, which come from [`GroupConfig::connect`](crate::GroupConfig::connect)
    /// or [`HostGroup::from_env`]. Every rank makes this call.
    pub fn new(peers: HostGroup, placement: Placement) -> Result<Self> {
        let device = placement.device.open(&peers).inspect_err(|error| {
            // A joiner that does not fit in just leaves, and the job goes on.
            if !peers.joined_late() {
                peers.abort(&error.to_string());
            }
        })?;
        let transport = transport::connect(&peers, &device, placement.transport)?;
        cores::divide(&peers);
        Ok(Self::assemble(peers, transport, device, None))
    }

    fn assemble(
        peers: HostGroup,
        transport: Arc<dyn Transport>,
        device: Device,
        members: Option<u64>,
    ) -> Self {
        let shared = Shared {
            members,
            joining: AtomicBool::new(members.is_none() && peers.joined_late()),
            queue: QueueLog::default(),
            detach_warning: Once::new(),
        };
        Self {
            peers,
            transport,
            device,
            shared: Arc::new(shared),
        }
    }

    /// Sends float tensors through `transport` from now on. Every rank must do the same.
    #[must_use]
    pub fn with_transport(mut self, transport: Arc<dyn Transport>) -> Self {
        self.transport = transport;
        self
    }

    /// This process's number, from 0. It can change when the group regroups.
    pub fn rank(&self) -> usize {
        self.peers.rank()
    }

    /// The number of ranks. It can change when the group regroups.
    pub fn world_size(&self) -> usize {
        self.peers.world_size()
    }

    /// This process's number among those on its host.
    pub fn local_rank(&self) -> usize {
        self.peers.local_rank()
    }

    /// The device that this rank should train on. Call `autodiff()` on it for the model.
    pub fn device(&self) -> Device {
        self.device.clone()
    }

    /// The transport that carries this group's tensors.
    pub fn transport(&self) -> &Arc<dyn Transport> {
        &self.transport
    }

    /// The same ranks, for collectives and messages on plain slices.
    pub fn host(&self) -> &HostGroup {
        &self.peers
    }

    /// The bytes that this rank has sent so far.
    pub fn bytes_sent(&self) -> u64 {
        self.peers.bytes_sent() + self.transport.bytes_sent()
    }

    /// Whether this process joined a running job and has yet to get its state from
    /// [`Ddp::recover`](crate::Ddp::recover). Until then it must make no collective call of its
    /// own.
    pub fn is_joining(&self) -> bool {
        self.shared.joining.load(Ordering::Relaxed)
    }

    pub(crate) fn mark_joined(&self) {
        self.shared.joining.store(false, Ordering::Relaxed);
    }

    pub(crate) fn is_subgroup(&self) -> bool {
        self.shared.members.is_some()
    }

    /// A number that its ranks share, and that a group of other ranks does not have.
    pub(crate) fn identity(&self) -> u64 {
        self.shared.members.unwrap_or(0)
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// Runs `work` on one rank of each host, and only then on the others: the first fills a
    /// cache, such as a download folder, and the rest find it full.
    pub fn first_on_each_host<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        if self.is_joining() {
            return Ok(work());
        }
        self.align();
        let hosts = self.peers.hosts();
        let peers = self.peers.labelled("first on each host");
        if hosts[..self.rank()].contains(&hosts[self.rank()]) {
            peers.barrier()?;
            return Ok(work());
        }
        let result = work();
        peers.barrier()?;
        Ok(result)
    }

    /// A group of `ranks` alone, numbered in the order given, or `None` on the other ranks.
    /// Every rank of this group makes the call, with the same list.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Option<Self>> {
        self.align();
        let Some(members) = self.peers.subgroup(ranks)? else {
            return Ok(None);
        };
        let transport = self.transport.subgroup(&members)?;
        let ranks = ranks.iter().map(|&rank| rank as u64);
        let hash = mix(&Vec::from_iter(ranks.chain([self.identity()])));
        Ok(Some(Self::assemble(
            members,
            transport,
            self.device(),
            Some(hash),
        )))
    }

    /// Makes the group usable again after a failed step. Every rank that is left makes this call.
    /// To go on training after losing a rank, use [`Ddp::recover`](crate::Ddp::recover).
    pub fn regroup(&self) -> Result<()> {
        self.transport.regroup()
    }

    /// Passes `result` on, and aborts the generation if the other ranks would wait for this one.
    pub(crate) fn report<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            if !error.is_unanimous() && self.peers.check().is_ok() {
                self.peers.abort(&error.to_string());
            }
        })
    }

    /// For the collectives of a step, which the host need not wait for.
    pub(crate) fn queue(&self) -> Queue<'_> {
        Queue(self)
    }

    /// Strips autodiff from `tensor`, and says once that this cuts the graph.
    pub(crate) fn detach<const D: usize>(&self, tensor: Tensor<D>) -> Tensor<D> {
        if tensor.is_tracked() {
            self.shared.detach_warning.call_once(|| {
                warn(&format!(
                    "rank {}: a tracked tensor was detached to be sent, so no gradient flows \
                     through the collective; use `all_reduce_with_grad` or `all_gather_with_grad` \
                     if one should",
                    self.rank()
                ));
            });
        }
        tensor.without_autodiff()
    }
}

impl fmt::Debug for ProcessGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessGroup")
            .field("rank", &self.rank())
            .field("world_size", &self.world_size())
            .field("transport", &self.transport.name())
            .field("device", &self.device)
            .finish()
    }
}
