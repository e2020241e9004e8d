//! The ranks of a job, and what they can do together.

mod collectives;
mod device;
mod differentiable;
mod enqueued;
mod messages;

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};

use burn::prelude::*;

pub(crate) use collectives::{flatten, like};
pub use device::{DeviceChoice, Placement};
pub(crate) use device::{arithmetic, ensure_supported, launches_kernels, variable};
pub(crate) use enqueued::Enqueued;
pub(crate) use messages::{decode, encode, gather};

use crate::reducer::Step;
use crate::statistics::{Meter, Timeline};
use crate::support::{lock, warn};
use crate::transport::DeviceQueue;
use crate::{Error, HostGroup, Result, Transport, transport};

/// The ranks of a job. Clones are handles on the same group.
///
/// Every rank must make the same collective calls in the same order; ranks that do not all get an
/// error that shows both calls.
#[derive(Clone)]
pub struct ProcessGroup {
    peers: HostGroup,
    transport: Arc<dyn Transport>,
    device: Device,
    shared: Arc<Shared>,
}

thread_local! {
    /// Lets a collective on one group, such as a sub-group, find the step of another.
    static STEP_ON_THIS_THREAD: RefCell<Weak<Step>> = const { RefCell::new(Weak::new()) };
}

struct Shared {
    /// The step under way, which collectives inside forward need to know.
    step: Mutex<Weak<Step>>,
    /// Burn's loader trait has no downcast, so the Learner recognises our loaders by this list.
    #[cfg_attr(not(feature = "train"), expect(dead_code))]
    loaders: Mutex<Vec<Weak<dyn Any + Send + Sync>>>,
    /// With the generation that they belong to.
    enqueued: Mutex<(u64, Enqueued)>,
    /// The queues of other groups that this one's steps have used, each with our generation then.
    other_queues: Mutex<Vec<(u64, Weak<dyn DeviceQueue>)>>,
    detach_warning: Once,
    joining: AtomicBool,
    meter: Meter,
    timeline: Timeline,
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
        let transport = transport::select(&peers, &device, placement.transport)?;
        Ok(Self::assemble(peers, transport, device, true))
    }

    fn assemble(
        peers: HostGroup,
        transport: Arc<dyn Transport>,
        device: Device,
        is_whole_job: bool,
    ) -> Self {
        let shared = Shared {
            step: Mutex::default(),
            loaders: Mutex::default(),
            enqueued: Mutex::default(),
            other_queues: Mutex::default(),
            detach_warning: Once::new(),
            joining: AtomicBool::new(is_whole_job && peers.joined_late()),
            meter: Meter::default(),
            timeline: Timeline::from_env(is_whole_job),
        };
        Self {
            peers,
            transport,
            device,
            shared: Arc::new(shared),
        }
    }

    /// Sends tensors through `transport` from now on. Every rank must do the same.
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
    /// [`Ddp::recover`](crate::Ddp::recover). Until then it must make no collective call of its own.
    pub fn is_joining(&self) -> bool {
        self.shared.joining.load(Ordering::Relaxed)
    }

    pub(crate) fn mark_joined(&self) {
        self.shared.joining.store(false, Ordering::Relaxed);
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// Waits until every rank has made this call, and its GPU has run the collectives of the steps
    /// before it. So a rank may exit right afterwards.
    pub fn barrier(&self) -> Result<()> {
        if self.current_step().is_none() {
            self.synchronize()?;
        }
        Ok(self.peers.barrier()?)
    }

    /// Runs `work` on one rank of each host, and only then on the others: the first fills a
    /// cache, such as a download folder, and the rest find it full.
    pub fn first_on_each_host<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        if self.is_joining() {
            return Ok(work());
        }
        let hosts = self.peers.hosts();
        let turn = self.peers.labelled("first on each host");
        if hosts[..self.rank()].contains(&hosts[self.rank()]) {
            turn.barrier()?;
            return Ok(work());
        }
        let result = work();
        turn.barrier()?;
        Ok(result)
    }

    /// A group of `ranks` alone, numbered in the order given, or `None` on the other ranks.
    /// Every rank of this group makes the call, with the same list.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Option<Self>> {
        let Some(members) = self.peers.subgroup(ranks)? else {
            return Ok(None);
        };
        let transport = self.transport.subgroup(&members)?;
        Ok(Some(Self::assemble(
            members,
            transport,
            self.device(),
            false,
        )))
    }

    /// Makes the group usable again after a failed step. Every rank that is left makes this call.
    /// To go on training after losing a rank, use [`Ddp::recover`](crate::Ddp::recover).
    pub fn regroup(&self) -> Result<()> {
        self.transport.regroup()
    }

    /// Passes `result` on, and tells the other ranks of a failure that they would wait on.
    pub(crate) fn report<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            if !error.is_unanimous() && self.peers.check().is_ok() {
                self.peers.abort(&error.to_string());
            }
        })
    }

    /// Whether a new generation may get past `error`.
    pub(crate) fn can_recover_from(&self, error: &Error) -> bool {
        // A rank that aborts, after a panic or a fault of its device, is about to leave.
        let is_loss = |cause: &burn_ddp_gloo::Error| {
            cause.is_peer_failure() || cause.failed_rank().is_some_and(|rank| rank != self.rank())
        };
        self.peers.min_ranks().is_some()
            && match error {
                Error::Joining => true,
                Error::Group(cause) => is_loss(cause),
                // A transport may notice a lost peer first, in words of its own.
                Error::Transport(_) => self.peers.check().is_err_and(|cause| is_loss(&cause)),
                _ => false,
            }
    }

    pub(crate) fn meter(&self) -> &Meter {
        &self.shared.meter
    }

    pub(crate) fn timeline(&self) -> &Timeline {
        &self.shared.timeline
    }

    pub(crate) fn current_step(&self) -> Option<Arc<Step>> {
        let own = lock(&self.shared.step).upgrade();
        own.or_else(|| STEP_ON_THIS_THREAD.with_borrow(Weak::upgrade))
    }

    pub(crate) fn set_current_step(&self, step: &Arc<Step>) {
        *lock(&self.shared.step) = Arc::downgrade(step);
        STEP_ON_THIS_THREAD.set(Arc::downgrade(step));
    }

    #[cfg(feature = "train")]
    pub(crate) fn loaders(&self) -> std::sync::MutexGuard<'_, Vec<Weak<dyn Any + Send + Sync>>> {
        lock(&self.shared.loaders)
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
