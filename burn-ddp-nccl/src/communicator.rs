//! The collectives, as a caller sees them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use burn_ddp_gloo::internal::DeadlineThread;
use burn_ddp_gloo::{Group, ReduceOp};

use crate::health::{Health, pause};
use crate::stream::Event;
use crate::work::{CallProgress, CallStage, CallWaiter};
use crate::worker::{self, Commits, LaunchRequest, NcclCall, TIME_TO_CLOSE};
use crate::{Buffer, Collective, Error, Gpu, Result, Work, call, lock, rendezvous, self_test};

/// NCCL collectives among the ranks of one generation of a [`Group`].
///
/// Each call works in place and returns at once. All ranks make the same calls in the same order,
/// counting their calls on the group and on the GPU's other communicators. The `label` of a call
/// names it in errors, and must be equal too.
///
/// Any failure but [`InvalidArgument`](crate::Error::InvalidArgument) aborts the communicator and
/// the group's generation, on every rank. To go on, [`Group::regroup`] and make a new communicator.
#[derive(Debug)]
pub struct Communicator {
    pub(crate) health: Health,
    gpu: Gpu,
    /// Locked while a call is issued, so that the group and the worker see one order.
    issued: Mutex<Issued>,
    commits: Arc<Commits>,
    worker: JoinHandle<()>,
    bytes_sent: AtomicU64,
    deadline_thread: DeadlineThread,
}

#[derive(Debug)]
struct Issued {
    requests: Option<Sender<LaunchRequest>>,
    count: u64,
    last_enqueued: Option<Arc<CallProgress>>,
}

/// Who makes sure that the ranks' calls are equal, and that they ended well on all.
#[derive(Clone, Copy, PartialEq)]
enum CheckedBy {
    Communicator,
    Caller,
}

impl Communicator {
    /// Connects the ranks' GPUs. Every rank of `group` calls it, each with a GPU of its own.
    ///
    /// If NCCL does not start on some rank, all get [`Error::Unavailable`]. A broken link shows
    /// only in the first collective, unless you use [`with_trial`](Self::with_trial).
    pub fn new(group: &Group, gpu: &Gpu) -> Result<Self> {
        Self::connect(group, gpu, &[])
    }

    /// Like [`new`](Self::new), and also runs two small collectives. NCCL reaches its peers only
    /// when a collective needs them, so this finds a broken link while the group can do without it.
    pub fn with_trial(group: &Group, gpu: &Gpu) -> Result<Self> {
        let trial = [
            Collective::AllReduce(ReduceOp::Sum),
            Collective::Broadcast { root: 0 },
        ];
        Self::connect(group, gpu, &trial)
    }

    fn connect(group: &Group, gpu: &Gpu, trial: &[Collective]) -> Result<Self> {
        let health = Health::new(group);
        let id = rendezvous::agree_on_id(group, gpu)?;
        let everyone = Vec::from_iter(0..health.world_size);
        let confirmation_group = group.subgroup(&everyone)?.ok_or(Error::Outdated)?;
        let (requests, incoming) = mpsc::channel();
        let commits = Arc::<Commits>::default();
        let parts = (
            health.clone(),
            gpu.clone(),
            confirmation_group,
            commits.clone(),
        );
        let worker = thread::Builder::new()
            .name("burn-ddp-nccl".into())
            .spawn(move || worker::run(parts, id, incoming))
            .map_err(|error| {
                health.mark_started();
                health.fail(health.device_error("starting a thread", &error.to_string()))
            })?;
        let communicator = Self {
            health,
            gpu: gpu.clone(),
            issued: Mutex::new(Issued {
                requests: Some(requests),
                count: 0,
                last_enqueued: None,
            }),
            commits,
            worker,
            bytes_sent: AtomicU64::new(0),
            deadline_thread: DeadlineThread::default(),
        };
        self_test::run(&communicator, gpu, trial).map_err(|error| {
            match gpu.shared.context_failure.get() {
                // Doing without NCCL would not bring the GPU back.
                Some(context_failure) => {
                    group.abort(context_failure);
                    Error::Device(context_failure.clone())
                }
                None => error,
            }
        })?;
        communicator.bytes_sent.store(0, Ordering::Relaxed);
        Ok(communicator)
    }

    /// Replaces each element by its reduction across ranks.
    ///
    /// NCCL's [`ReduceOp::Mean`] first multiplies by 1/n rounded to the element type. That cannot
    /// overflow, but it biases `bf16` by up to 0.4% unless n is a power of two. Its
    /// [`ReduceOp::Min`] and [`ReduceOp::Max`] skip a NaN, as C's `fmin` and `fmax` do.
    pub fn all_reduce(&self, label: &str, buffer: Buffer, op: ReduceOp) -> Work {
        self.start(label, Collective::AllReduce(op), buffer)
    }

    /// Replaces the elements by those of rank `root`.
    pub fn broadcast(&self, label: &str, buffer: Buffer, root: usize) -> Work {
        self.start(label, Collective::Broadcast { root }, buffer)
    }

    /// The buffer has one equal share for each rank. Fills in the others' shares.
    pub fn all_gather(&self, label: &str, buffer: Buffer) -> Work {
        self.start(label, Collective::AllGather, buffer)
    }

    /// The buffer has one equal share for each rank. Replaces this rank's share by its reduction
    /// across ranks.
    pub fn reduce_scatter(&self, label: &str, buffer: Buffer, op: ReduceOp) -> Work {
        self.start(label, Collective::ReduceScatter(op), buffer)
    }

    /// Starts any of the collectives above.
    pub fn start(&self, label: &str, collective: Collective, buffer: Buffer) -> Work {
        self.issue(label, collective, buffer, CheckedBy::Communicator)
    }

    /// Starts a collective without comparing it across ranks, for a caller that checks many at
    /// once.
    ///
    /// Calls that differ between ranks hang until the time-out, or give garbage. So does a kernel
    /// that another rank aborts, with no error here. Before the results count, each rank calls
    /// [`commit`](Self::commit) or [`synchronize`](Self::synchronize), and *then* all compare the
    /// calls that they made, over the host group.
    pub fn enqueue(&self, label: &str, collective: Collective, buffer: Buffer) -> Work {
        self.issue(label, collective, buffer, CheckedBy::Caller)
    }

    /// Promises never to abort what was [enqueued](Self::enqueue) so far, so that it cannot end on
    /// garbage. It does not wait for the device.
    ///
    /// If one of those calls then cannot finish, the GPU's context is made to fail: all that waits
    /// for the GPU or reads from it gets an error, and this process cannot use it again.
    pub fn commit(&self) -> Result<()> {
        let Some(last) = lock(&self.issued).last_enqueued.clone() else {
            return Ok(());
        };
        // Only a kernel that is on the stream can be left to finish.
        self.waiter().until_launched(&last)?;
        match self.commits.extend_to(last.number) {
            true => Ok(()),
            false => Err(self.waiter().cause("committing NCCL's calls")),
        }
    }

    /// Waits until this rank's GPU has finished all that was [enqueued](Self::enqueue).
    pub fn synchronize(&self) -> Result<()> {
        let last = lock(&self.issued).last_enqueued.clone();
        last.map_or(Ok(()), |last| self.waiter().until_ended(&last).map(drop))
    }

    /// The bytes that this rank's calls would send on a ring. NCCL does not tell the true figure.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent.load(Ordering::Relaxed)
    }

    fn waiter(&self) -> CallWaiter {
        CallWaiter {
            health: self.health.clone(),
            gpu: self.gpu.clone(),
            commits: self.commits.clone(),
            worker: self.worker.thread().clone(),
        }
    }

    fn issue(
        &self,
        label: &str,
        collective: Collective,
        mut buffer: Buffer,
        checked_by: CheckedBy,
    ) -> Work {
        let description = format!(
            "NCCL {collective} of {} {:?} ({label})",
            buffer.len, buffer.element
        );
        let written = self
            .mark_written(&buffer, checked_by)
            .unwrap_or_else(|problem| {
                self.health
                    .fail(self.health.device_error(&description, &problem));
                None
            });
        let mut issued = lock(&self.issued);
        let is_healthy = self.health.check().is_ok();
        let agreement = (is_healthy && checked_by == CheckedBy::Communicator)
            .then(|| self.agree(&description, &mut buffer));
        if is_healthy {
            let bytes = call::bytes_sent(collective, buffer.bytes(), self.health.world_size);
            self.bytes_sent.fetch_add(bytes, Ordering::Relaxed);
        }
        issued.count += 1;
        let progress = Arc::new(CallProgress::new(issued.count, description));
        if checked_by == CheckedBy::Caller {
            issued.last_enqueued = Some(progress.clone());
        }
        let buffer = Arc::new(Mutex::new(Some(buffer)));
        let request = LaunchRequest {
            call: NcclCall {
                collective,
                buffer: buffer.clone(),
                needs_confirmation: checked_by == CheckedBy::Communicator,
                progress: progress.clone(),
            },
            agreement,
            written,
            ticket: self.gpu.shared.launch_queue.take_ticket(&self.health),
        };
        // Even after a failure the worker takes the buffer, and frees it after the abort. Freed
        // here, it would wait for a kernel that may hang.
        if (issued.requests.as_ref()).is_none_or(|requests| requests.send(request).is_err()) {
            progress.set(CallStage::Abandoned);
        }
        self.worker.thread().unpark();
        Work::new(self.waiter(), progress, buffer)
    }

    /// An event behind the kernels that write `buffer`, if it names their stream.
    fn mark_written(
        &self,
        buffer: &Buffer,
        checked_by: CheckedBy,
    ) -> Result<Option<Event>, String> {
        let own = self.gpu.index;
        if let Some(other) = buffer.gpu_index.filter(|&index| index != own) {
            return Err(format!("its buffer is on GPU {other}, not {own}"));
        }
        if checked_by == CheckedBy::Caller && buffer.wait_until_written.is_some() {
            return Err("an enqueued call needs `Buffer::on_stream`, not `after`".into());
        }
        let Some(stream) = buffer.stream else {
            return Ok(None);
        };
        let _current = self.gpu.enter().map_err(|error| error.to_string())?;
        stream.mark().map(Some).map_err(|error| error.to_string())
    }

    /// NCCL hangs or corrupts data when calls differ, so the host group compares them first, as
    /// the label of a barrier.
    fn agree(&self, description: &str, buffer: &mut Buffer) -> burn_ddp_gloo::Work<()> {
        let wait_until_written = buffer.wait_until_written.take();
        let failed = format!("the data for {description} could not be computed");
        let thread = self.deadline_thread.clone();
        self.health
            .group
            .labelled(description)
            .submit(move |group| {
                if let Some(wait) = wait_until_written
                    && let Err(reason) = thread.run(group, wait)?.flatten()
                {
                    group.abort(&format!("{failed}: {reason}"));
                }
                group.barrier()
            })
    }
}

impl Drop for Communicator {
    /// Lets issued calls finish, for a bounded time. A worker that is blocked in NCCL is left
    /// behind.
    fn drop(&mut self) {
        lock(&self.issued).requests.take();
        self.worker.thread().unpark();
        let (since, mut healthy_for) = (Instant::now(), Duration::ZERO);
        while !self.worker.is_finished() {
            // The GPU may be far behind the host, and the other ranks need its kernels.
            if self.health.check().is_ok() {
                healthy_for = since.elapsed().min(self.health.timeout().saturating_mul(2));
            }
            if since.elapsed() > healthy_for + 3 * TIME_TO_CLOSE {
                let rank = self.health.rank;
                return tracing::warn!("NCCL is still busy on rank {rank}; not waiting for it");
            }
            pause(since);
        }
    }
}
