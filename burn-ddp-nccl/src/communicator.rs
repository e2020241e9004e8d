//! The collectives, as a caller sees them.

use std::cell::OnceCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use burn_ddp_gloo::{Group, ReduceOp};

use crate::buffer::WaitUntilWritten;
use crate::call::Collective;
use crate::watch::{Watch, pause};
use crate::worker::{self, Call, Outcome, Request, TIME_TO_CLOSE};
use crate::{Buffer, Error, Gpu, Result, rendezvous};

/// How often a waiter looks at the host group itself, in case NCCL holds the worker.
const WAITER_POLL: Duration = Duration::from_millis(50);

/// NCCL collectives among the ranks of one generation of a [`Group`].
///
/// Each call works in place, on a stream of its own, and returns at once. All ranks make the same
/// calls in the same order, counting their calls on the group. The `label` of a call names it in
/// errors, and must be equal too.
///
/// Any failure but [`InvalidArgument`](crate::Error::InvalidArgument) aborts the communicator and
/// the group's generation, on every rank. To go on, [`Group::regroup`] and make a new communicator.
#[derive(Debug)]
pub struct Communicator {
    watch: Watch,
    gpu_index: usize,
    /// Locked while a call is issued, so that the group and the worker see one order.
    requests: Mutex<Option<Sender<Request>>>,
    worker: Option<JoinHandle<()>>,
    bytes_sent: AtomicU64,
}

impl Communicator {
    /// Connects the ranks' GPUs. Every rank of `group` calls it, each with a GPU of its own.
    pub fn new(group: &Group, gpu: &Gpu) -> Result<Self> {
        let watch = Watch::new(group);
        let id = rendezvous::agree_on_id(group, gpu)?;
        let everyone = Vec::from_iter(0..watch.world_size);
        let witnesses = group.subgroup(&everyone)?.ok_or(Error::Outdated)?;
        let (requests, incoming) = mpsc::channel();
        let (started, start) = mpsc::channel();
        let (worker_watch, gpu_index, gpu) = (watch.clone(), gpu.index, gpu.clone());
        let worker = thread::Builder::new()
            .name("burn-ddp-nccl".into())
            .spawn(move || worker::run(worker_watch, &gpu, (id, witnesses), started, incoming))
            .map_err(|error| {
                watch.fail(watch.device_error("starting a thread", &error.to_string()))
            })?;
        let communicator = Self {
            watch,
            gpu_index,
            requests: Mutex::new(Some(requests)),
            worker: Some(worker),
            bytes_sent: AtomicU64::new(0),
        };
        receive(&start, &communicator.watch, "starting NCCL")?;
        Ok(communicator)
    }

    /// Replaces each element by its reduction across ranks.
    ///
    /// NCCL's [`ReduceOp::Mean`] first multiplies by 1/n rounded to the element type. That cannot
    /// overflow, but it biases `bf16` by up to 0.4% unless n is a power of two.
    pub fn all_reduce(&self, label: &str, buffer: Buffer, op: ReduceOp) -> Work {
        self.issue(label, Collective::AllReduce(op), buffer)
    }

    /// Replaces the elements by those of rank `root`.
    pub fn broadcast(&self, label: &str, buffer: Buffer, root: usize) -> Work {
        self.issue(label, Collective::Broadcast { root }, buffer)
    }

    /// The buffer has one equal share for each rank. Fills in the others' shares.
    pub fn all_gather(&self, label: &str, buffer: Buffer) -> Work {
        self.issue(label, Collective::AllGather, buffer)
    }

    /// The buffer has one equal share for each rank. Replaces this rank's share by its reduction
    /// across ranks.
    pub fn reduce_scatter(&self, label: &str, buffer: Buffer, op: ReduceOp) -> Work {
        self.issue(label, Collective::ReduceScatter(op), buffer)
    }

    /// The bytes that this rank's calls would send on a ring. NCCL does not tell the true figure.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent.load(Ordering::Relaxed)
    }

    fn issue(&self, label: &str, collective: Collective, mut buffer: Buffer) -> Work {
        let description = format!(
            "NCCL {collective} of {} {:?} ({label})",
            buffer.len, buffer.element
        );
        if let Some(other) = buffer.gpu_index.filter(|&index| index != self.gpu_index) {
            let problem = format!("its buffer is on GPU {other}, not {}", self.gpu_index);
            self.watch
                .fail(self.watch.device_error(&description, &problem));
        }
        let (reply, outcome) = mpsc::channel();
        let requests = self.requests.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(requests) = &*requests {
            let agreement = match self.watch.check() {
                Ok(()) => {
                    let bytes = collective.bytes_sent(buffer.bytes(), self.watch.world_size);
                    self.bytes_sent.fetch_add(bytes, Ordering::Relaxed);
                    self.agree(&description, &mut buffer)
                }
                // The worker still takes the buffer, and frees it after the abort. Freed here, it
                // would wait for a kernel that may hang.
                Err(_) => self.watch.group.submit(|_| Ok(())),
            };
            let call = Call {
                collective,
                description: description.clone(),
                buffer,
                reply,
            };
            // If the worker has just failed, the reply is dropped and `Work` asks the watch why.
            let _ = requests.send((call, agreement));
        }
        Work {
            watch: self.watch.clone(),
            description,
            outcome,
            received: OnceCell::new(),
        }
    }

    /// NCCL hangs or corrupts data when calls differ, so the host group compares them first, as
    /// the label of a barrier. Ranks enter it once their data is written, so no NCCL kernel
    /// occupies a GPU while another rank still computes.
    fn agree(&self, description: &str, buffer: &mut Buffer) -> burn_ddp_gloo::Work<()> {
        let wait_until_written = buffer.wait_until_written.take();
        let failed = format!("the data for {description} could not be computed");
        self.watch.group.labelled(description).submit(move |group| {
            if let Some(Err(reason)) = wait_until_written.map(|wait| bounded(wait, group)) {
                group.abort(&format!("{failed}: {reason}"));
            }
            group.barrier()
        })
    }
}

/// A wait for the device cannot be interrupted, so it gets a thread that can be left behind.
fn bounded(wait: WaitUntilWritten, group: &Group) -> Result<(), String> {
    let (sender, outcome) = mpsc::channel();
    let waiter = thread::Builder::new().spawn(move || drop(sender.send(wait())));
    waiter.map_err(|error| error.to_string())?;
    let (since, limit) = (Instant::now(), group.collective_timeout());
    while group.check().is_ok() && since.elapsed() < limit {
        match outcome.recv_timeout(WAITER_POLL) {
            Err(RecvTimeoutError::Timeout) => {}
            ended => return ended.map_err(|_| "the wait for the device panicked")?,
        }
    }
    Err(format!(
        "the device is still busy after {:.1?}",
        since.elapsed()
    ))
}

impl Drop for Communicator {
    /// Lets issued calls finish, for a bounded time. A thread that NCCL holds is left behind.
    fn drop(&mut self) {
        self.requests
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        let Some(worker) = self.worker.take() else {
            return;
        };
        let since = Instant::now();
        while !worker.is_finished() && since.elapsed() < 2 * TIME_TO_CLOSE {
            thread::sleep(pause(since));
        }
        if worker.is_finished() {
            let _ = worker.join();
        } else {
            tracing::warn!(
                "NCCL is still busy on rank {}; not waiting for it",
                self.watch.rank
            );
        }
    }
}

/// A collective under way. Dropping this does not cancel it.
#[derive(Debug)]
#[must_use = "only `wait` tells whether the collective succeeded"]
pub struct Work {
    watch: Watch,
    description: String,
    outcome: Receiver<Outcome>,
    received: OnceCell<Outcome>,
}

impl Work {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        match self.outcome.try_recv() {
            Ok(outcome) => self.received.set(outcome).is_ok(),
            Err(TryRecvError::Disconnected) => true,
            Err(TryRecvError::Empty) => {
                self.received.get().is_some() || self.watch.check().is_err()
            }
        }
    }

    /// Gives the buffer back once the device has finished, so that any stream may use it.
    pub fn wait(self) -> Result<Buffer> {
        Ok(self.wait_timed()?.0)
    }

    /// Like [`wait`](Self::wait), and also says when the collective was seen to end.
    pub fn wait_timed(self) -> Result<(Buffer, Instant)> {
        match self.received.into_inner() {
            Some(outcome) => outcome,
            None => receive(&self.outcome, &self.watch, &self.description)?,
        }
    }
}

/// Waits for the worker. It keeps the deadlines; the one here is for when NCCL blocks it, as
/// `NCCL_COMM_BLOCKING=1` allows.
fn receive<T>(channel: &Receiver<T>, watch: &Watch, during: &str) -> Result<T> {
    let (since, limit) = (Instant::now(), watch.timeout().saturating_mul(4));
    loop {
        match channel.recv_timeout(WAITER_POLL) {
            Ok(value) => return Ok(value),
            Err(RecvTimeoutError::Disconnected) => {
                return Err(watch.fail(watch.device_error(during, "NCCL's thread has ended")));
            }
            Err(RecvTimeoutError::Timeout) if watch.check().is_ok() && since.elapsed() < limit => {}
            Err(RecvTimeoutError::Timeout) => {
                return Err(watch.fail(watch.timeout_error(during, limit)));
            }
        }
    }
}
