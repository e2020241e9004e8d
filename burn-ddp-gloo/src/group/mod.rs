//! The handle that users hold.

mod calls;
mod forming;
mod queue;
mod work;

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, atomic::Ordering},
    time::Duration,
};

pub use work::Work;

use crate::{
    Error, LinkKind, Result,
    call::Label,
    channel::{CallOptions, Channel, RankMap},
    control::{ControlHandle, Departure, Failure},
    rendezvous::Session,
    system::{lock, panic_text},
};
use queue::Queue;

/// One rank's handle on a group of processes.
///
/// Clones share one queue, in which calls run in the order issued. Dropping the last of them
/// finishes the queued calls, says goodbye to the group, and ends every thread and socket.
#[derive(Clone)]
pub struct Group {
    /// Absent in the handle that a job is given, so that the user's last handle waits for the job.
    owner: Option<Arc<Owner>>,
    core: Arc<Core>,
    label: Option<Label>,
}

/// Counts the user's handles, as opposed to those that queued jobs hold.
struct Owner(Arc<Core>);

impl Drop for Owner {
    fn drop(&mut self) {
        // A panic is a death to the others, and must not wait for queued calls to time out.
        if std::thread::panicking() {
            let rank_map = self.0.rank_map();
            let (rank, departure) = (rank_map.members[rank_map.rank], Departure::Dead);
            let failure = Failure::Lost { rank, departure };
            self.0.control().fail(rank_map.view.generation, failure);
        }
        self.0.queue.close();
    }
}

/// What all clones of a [`Group`] share.
struct Core {
    queue: Arc<Queue>,
    rank_map: Mutex<Arc<RankMap>>,
    link: Mutex<LinkKind>,
    joined_late: bool,
    /// Only locked by whoever holds the queue's guard. Absent after a failed attempt to make it.
    channel: Mutex<Option<Channel>>,
    session: Arc<Session>,
}

impl Core {
    fn new(session: Arc<Session>, rank_map: Arc<RankMap>, joined_late: bool) -> Self {
        Self {
            queue: Arc::default(),
            rank_map: Mutex::new(rank_map),
            link: Mutex::new(LinkKind::Tcp),
            joined_late,
            channel: Mutex::new(None),
            session,
        }
    }

    fn control(&self) -> &Arc<ControlHandle> {
        &self.session.control_thread.control
    }

    fn rank_map(&self) -> Arc<RankMap> {
        lock(&self.rank_map).clone()
    }
}

impl Group {
    fn owning(core: Core) -> Self {
        let core = Arc::new(core);
        Self {
            owner: Some(Arc::new(Owner(core.clone()))),
            core,
            label: None,
        }
    }

    /// This process's number in the group, from 0. Regrouping can change it.
    pub fn rank(&self) -> usize {
        lock(&self.core.rank_map).rank
    }

    /// The number of ranks. Regrouping can change it.
    pub fn world_size(&self) -> usize {
        lock(&self.core.rank_map).members.len()
    }

    /// This process's number on its host, by which to pick a GPU. It never changes.
    pub fn local_rank(&self) -> usize {
        let rank_map = self.core.rank_map();
        rank_map
            .member(rank_map.rank)
            .local_rank
            .unwrap_or_default()
    }

    /// Each rank's host. Two names are equal exactly when the ranks share a host; network
    /// namespaces count as different hosts.
    pub fn hosts(&self) -> Vec<String> {
        let rank_map = self.core.rank_map();
        let hosts = rank_map.view.hosts();
        rank_map
            .members
            .iter()
            .map(|&rank| hosts[rank].clone())
            .collect()
    }

    /// [`LinkKind::SharedMemory`] if all collectives travel that way. It is the same on all ranks.
    pub fn link(&self) -> LinkKind {
        *lock(&self.core.link)
    }

    /// The payload bytes that this process has sent, in all generations and subgroups.
    pub fn bytes_sent(&self) -> u64 {
        self.core.control().bytes_sent.load(Ordering::Relaxed)
    }

    /// The collectives that this process has begun, in all generations and subgroups.
    pub fn collectives(&self) -> u64 {
        self.core.control().collectives.load(Ordering::Relaxed)
    }

    /// How long a call may wait for ranks that are alive.
    pub fn collective_timeout(&self) -> Duration {
        self.core.control().config.collective_timeout
    }

    /// The number of the current membership: 0 at first, and higher after each regroup.
    pub fn generation(&self) -> u64 {
        lock(&self.core.rank_map).view.generation
    }

    /// The fewest ranks that the group goes on with, if it recovers from losing any.
    pub fn min_ranks(&self) -> Option<usize> {
        self.core.control().config.min_ranks
    }

    /// Whether a process is waiting to join. Ranks learn this at slightly different times, so they
    /// must agree on it before they all [`regroup`](Self::regroup).
    pub fn has_waiting_joiners(&self) -> bool {
        self.core.control().state().has_joiners
    }

    /// Whether this process joined a job that was already running.
    pub fn joined_late(&self) -> bool {
        self.core.joined_late
    }

    /// A handle on the same queue whose calls carry a label, such as "bucket 3 of 7, step 688".
    ///
    /// Ranks must give a call the same label. Errors, warnings and reports show it.
    pub fn labelled(&self, label: impl Into<Arc<str>>) -> Self {
        Self {
            owner: self.owner.clone(),
            core: self.core.clone(),
            label: Some(Label::new(label.into())),
        }
    }

    /// Ends this generation: pending and later calls on every rank fail with this reason.
    pub fn abort(&self, reason: &str) {
        self.core.rank_map().abort(self.core.control(), reason);
    }

    /// The failure that has ended this generation, if any has. It does not communicate.
    pub fn check(&self) -> Result<()> {
        self.core.control().check(self.generation(), None)
    }

    /// Runs `job` on the group's progress thread, after all calls issued so far.
    ///
    /// Calls that the job makes on this group run at once, and none from elsewhere comes between
    /// them. A job that panics aborts the generation.
    pub fn submit<R: Send + 'static>(
        &self,
        job: impl FnOnce(&Group) -> Result<R> + Send + 'static,
    ) -> Work<R> {
        let work = Work::new();
        let finish = work.finisher();
        let (core, label) = (self.core.clone(), self.label.clone());
        let run = move || {
            let owner = None;
            // The job's handle is dropped before its result is seen, so the user's is the last.
            let result = Self { owner, core, label }.run_job(job);
            finish(result);
        };
        if let Err(error) = self.core.queue.submit(Box::new(run)) {
            self.abort(&error.to_string());
            work.finisher()(Err(error));
        }
        work
    }

    fn run_job<R>(self, job: impl FnOnce(&Group) -> Result<R>) -> Result<R> {
        catch_unwind(AssertUnwindSafe(|| job(&self))).unwrap_or_else(|panic| {
            let reason = format!("a background call panicked: {}", panic_text(&*panic));
            self.abort(&reason);
            let rank_map = self.core.rank_map();
            Err(Error::Aborted {
                rank: rank_map.members[rank_map.rank],
                host: rank_map.member(rank_map.rank).host.clone(),
                reason,
            })
        })
    }

    /// Runs a blocking call after all earlier calls.
    fn on_channel<R>(
        &self,
        call: impl FnOnce(&mut Channel, CallOptions) -> Result<R>,
    ) -> Result<R> {
        let _guard = self.core.queue.acquire();
        let options = CallOptions {
            label: self.label.as_ref(),
            may_yield: !Queue::is_progress_thread(),
        };
        let mut channel = lock(&self.core.channel);
        match channel.as_mut() {
            Some(channel) => call(channel, options),
            None => self
                .check()
                .and(Err(Error::Regroup("regrouping failed".into()))),
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank())
            .field("world_size", &self.world_size())
            .field("generation", &self.generation())
            .field("link", &self.link())
            .finish_non_exhaustive()
    }
}
