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
    control::{Failure, Fate, Node},
    lane::{Caller, Lane, Roster},
    rendezvous::Session,
    system::{lock, panic_text},
};
use queue::Queue;

/// One rank's handle on a group of processes.
///
/// Clones share one queue, in which calls run in the order issued. Dropping the last of them
/// finishes the queued calls, leaves the group politely, and ends every thread and socket.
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
            let roster = self.0.roster();
            let (rank, fate) = (roster.members[roster.rank], Fate::Dead);
            let failure = Failure::Lost { rank, fate };
            self.0.node().fail(roster.view.generation, failure);
        }
        self.0.queue.close();
    }
}

struct Core {
    queue: Arc<Queue>,
    roster: Mutex<Arc<Roster>>,
    link: Mutex<LinkKind>,
    joined_late: bool,
    /// Only locked by whoever has the queue's turn. Absent after a failed attempt to make it.
    lane: Mutex<Option<Lane>>,
    session: Arc<Session>,
}

impl Core {
    fn new(session: Arc<Session>, roster: Arc<Roster>, joined_late: bool) -> Self {
        Self {
            queue: Arc::default(),
            roster: Mutex::new(roster),
            link: Mutex::new(LinkKind::Tcp),
            joined_late,
            lane: Mutex::new(None),
            session,
        }
    }

    fn node(&self) -> &Arc<Node> {
        &self.session.control.node
    }

    fn roster(&self) -> Arc<Roster> {
        lock(&self.roster).clone()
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
        lock(&self.core.roster).rank
    }

    /// The number of ranks. Regrouping can change it.
    pub fn world_size(&self) -> usize {
        lock(&self.core.roster).members.len()
    }

    /// This process's number on its host, by which to pick a GPU. It never changes.
    pub fn local_rank(&self) -> usize {
        let roster = self.core.roster();
        roster.member(roster.rank).local_rank.unwrap_or_default()
    }

    /// Each rank's host. Two names are equal exactly when the ranks share a host; network
    /// namespaces count as different hosts.
    pub fn hosts(&self) -> Vec<String> {
        let roster = self.core.roster();
        let hosts = roster.view.hosts();
        roster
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
        self.core.node().bytes_sent.load(Ordering::Relaxed)
    }

    /// The collectives that this process has begun, in all generations and subgroups.
    pub fn collectives(&self) -> u64 {
        self.core.node().collectives.load(Ordering::Relaxed)
    }

    /// How long a call may wait for ranks that are alive.
    pub fn collective_timeout(&self) -> Duration {
        self.core.node().config.collective_timeout
    }

    /// The number of the current membership: 0 at first, and higher after each regroup.
    pub fn generation(&self) -> u64 {
        lock(&self.core.roster).view.generation
    }

    /// The fewest ranks that the group goes on with, if it recovers from losing any.
    pub fn min_ranks(&self) -> Option<usize> {
        self.core.node().config.min_ranks
    }

    /// Whether a process is waiting to join. Ranks learn this at slightly different times, so they
    /// must agree on it before they all [`regroup`](Self::regroup).
    pub fn has_waiting_joiners(&self) -> bool {
        self.core.node().state().has_joiners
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
        self.core.roster().abort(self.core.node(), reason);
    }

    /// The failure that has ended this generation, if any has. It does not communicate.
    pub fn check(&self) -> Result<()> {
        self.core.node().check(self.generation(), None)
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
            // The handle goes before the result comes, so that the user's is again the last one.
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
            let roster = self.core.roster();
            Err(Error::Aborted {
                rank: roster.members[roster.rank],
                host: roster.member(roster.rank).host.clone(),
                reason,
            })
        })
    }

    /// Runs a blocking call in its turn.
    fn on_lane<R>(&self, call: impl FnOnce(&mut Lane, Caller) -> Result<R>) -> Result<R> {
        let _turn = self.core.queue.take_turn();
        let caller = Caller {
            label: self.label.as_ref(),
            may_yield: !Queue::is_progress_thread(),
        };
        let mut lane = lock(&self.core.lane);
        match lane.as_mut() {
            Some(lane) => call(lane, caller),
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
