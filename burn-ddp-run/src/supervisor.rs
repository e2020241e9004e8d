//! Watches the ranks, and decides when to restart one and when to stop all.

use std::collections::BTreeMap;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use crate::Error;
use crate::cause::{self, RankFailure};
use crate::console::{ConsoleThread, SharedConsole};
use crate::plan::JobPlan;
use crate::platform::{self, ProcessTree, Signals, Terminal};
use crate::rank::{Exit, Program, RankOutput, Starter, may_show_dashboard};
use crate::relay::Relay;

const TICK: Duration = Duration::from_millis(20);
/// After a failure, the time that the others get to notice it and print their own errors.
const TIME_TO_NOTICE: Duration = Duration::from_millis(1500);
/// After that, the time between SIGTERM and SIGKILL.
const TIME_TO_TERMINATE: Duration = Duration::from_secs(2);
/// `timeout` and some schedulers send one signal twice, to the process and to its group.
const SAME_SIGNAL: Duration = Duration::from_millis(200);
/// A rank restarted this shortly before the job finished may have found nobody to join.
const TIME_TO_REJOIN: Duration = Duration::from_secs(60);

pub(crate) fn run(plan: &JobPlan, program: &Program) -> Result<(), Error> {
    let signals = Signals::watch().map_err(Error::system("handle Ctrl-C"))?;
    let needs_terminal = may_show_dashboard(plan, plan.ranks.start);
    let (terminal, connector) = needs_terminal.then(Terminal::open).flatten().unzip();
    let console = SharedConsole::new(terminal);
    let console_thread =
        ConsoleThread::start(console.clone()).map_err(Error::system("start a thread"))?;
    let (exits, queue) = mpsc::channel();
    let mut supervisor = Supervisor {
        plan,
        starter: Starter {
            plan,
            program,
            console,
            connector,
            exits,
        },
        console_thread: &console_thread,
        running: BTreeMap::new(),
        ended: Vec::new(),
        phase: Phase::Training,
        restarts: 0,
        lost: 0,
        first_success: None,
        has_named_stragglers: false,
    };
    let supervised = supervisor.supervise(signals, &queue);
    let outcome = supervisor.finish();
    console_thread.finish();
    supervised.and(outcome)
}

#[derive(Clone, Copy)]
enum Phase {
    Training,
    Failing { since: Instant, terminated: bool },
    Interrupted { since: Instant, signal: i32 },
}

struct Running {
    tree: ProcessTree,
    output: RankOutput,
    restarted_at: Option<Instant>,
}

struct Ended {
    rank: usize,
    at: Instant,
    /// Absent when the rank succeeded, or the launcher ended it.
    failure: Option<ExitStatus>,
    output: RankOutput,
}

struct Supervisor<'a> {
    plan: &'a JobPlan,
    starter: Starter<'a>,
    console_thread: &'a ConsoleThread,
    running: BTreeMap<usize, Running>,
    ended: Vec<Ended>,
    phase: Phase,
    restarts: usize,
    /// Ranks that failed and were not restarted.
    lost: usize,
    first_success: Option<Instant>,
    has_named_stragglers: bool,
}

impl Supervisor<'_> {
    fn supervise(&mut self, mut signals: Signals, exits: &Receiver<Exit>) -> Result<(), Error> {
        for rank in self.plan.ranks.clone() {
            self.start(rank, None)?;
        }
        while !self.running.is_empty() {
            let exit = exits.recv_timeout(TICK);
            // Signals first: on Windows, ranks get Ctrl-C at the same time as we do.
            if let Some(signal) = signals.take_stop() {
                self.on_signal(signal);
            }
            signals.handle_suspend(self.running.values().map(|rank| &rank.tree));
            match exit {
                Ok(exit) => self.on_exit(exit)?,
                Err(_) => self.on_tick(),
            }
        }
        Ok(())
    }

    fn start(&mut self, rank: usize, restarted_at: Option<Instant>) -> Result<(), Error> {
        let (tree, output) = self.starter.start(rank)?;
        let running = Running {
            tree,
            output,
            restarted_at,
        };
        self.running.insert(rank, running);
        Ok(())
    }

    fn on_signal(&mut self, signal: i32) {
        match self.phase {
            Phase::Training => {
                let since = Instant::now();
                self.phase = Phase::Interrupted { since, signal };
                self.trees().for_each(|tree| tree.forward(signal));
                self.console_thread.note(&format!(
                    "stopping the ranks, which have {} s; press Ctrl-C again to kill them",
                    self.plan.grace_period.as_secs_f64()
                ));
            }
            Phase::Interrupted { since, .. } if since.elapsed() < SAME_SIGNAL => {}
            _ => self.trees().for_each(ProcessTree::kill),
        }
    }

    fn on_exit(&mut self, Exit { rank, at, status }: Exit) -> Result<(), Error> {
        let status = status.map_err(Error::system("wait for a rank"))?;
        let Some(Running { tree, output, .. }) = self.running.remove(&rank) else {
            return Ok(());
        };
        let failed = !status.success() && !tree.caused(status);
        drop(tree);
        self.ended.push(Ended {
            rank,
            at,
            failure: failed.then_some(status),
            output,
        });
        if status.success() {
            self.first_success.get_or_insert(at);
        } else if matches!(self.phase, Phase::Training) {
            self.on_failure(rank, at, status)?;
        }
        Ok(())
    }

    fn on_failure(&mut self, rank: usize, at: Instant, status: ExitStatus) -> Result<(), Error> {
        let note = |what: &str| {
            let text = format!("rank {rank} ended ({status}); {what}");
            self.console_thread.note(&text);
        };
        // Once a rank has finished there is no group left to join.
        let is_over = self.plan.min_ranks.is_some() && self.first_success.is_some();
        if self.restarts < self.plan.max_restarts && !is_over {
            self.restarts += 1;
            let (count, most) = (self.restarts, self.plan.max_restarts);
            note(&format!("restarting it ({count} of {most})"));
            return self.start(rank, Some(at));
        }
        self.lost += 1;
        let remaining = self.plan.world_size - self.lost;
        match self.plan.min_ranks {
            Some(least) if remaining >= least && self.lost < self.plan.ranks.len() => {
                note("going on without it");
                return Ok(());
            }
            Some(least) if remaining < least => {
                note(&format!(
                    "fewer than {least} ranks remain, so the job stops"
                ));
            }
            _ => {}
        }
        self.phase = Phase::Failing {
            since: at,
            terminated: false,
        };
        Ok(())
    }

    fn on_tick(&mut self) {
        match self.phase {
            Phase::Training => {
                self.stop_late_restarts();
                self.stop_stragglers();
            }
            Phase::Failing { since, terminated } => {
                if since.elapsed() > TIME_TO_NOTICE + TIME_TO_TERMINATE {
                    self.trees().for_each(ProcessTree::kill);
                } else if since.elapsed() > TIME_TO_NOTICE && !terminated {
                    self.trees().for_each(ProcessTree::terminate);
                    let terminated = true;
                    self.phase = Phase::Failing { since, terminated };
                }
            }
            Phase::Interrupted { since, .. } => {
                if since.elapsed() > self.plan.grace_period {
                    self.trees().for_each(ProcessTree::kill);
                }
            }
        }
    }

    /// Ends restarted ranks that still wait for a group whose other members have all finished.
    fn stop_late_restarts(&mut self) {
        let Some(finish) = self.first_success.filter(|_| self.plan.min_ranks.is_some()) else {
            return;
        };
        let is_late = |rank: &Running| {
            let restart = rank.restarted_at;
            restart.is_some_and(|at| finish.saturating_duration_since(at) < TIME_TO_REJOIN)
        };
        if finish.elapsed() > self.plan.grace_period && self.running.values().all(is_late) {
            self.trees().for_each(ProcessTree::kill);
        }
    }

    /// A job that recovers can finish without a rank that froze. That rank is killed if a signal
    /// has stopped it. Otherwise it may just have more work to do, so it is only reported.
    fn stop_stragglers(&mut self) {
        let finish = self.first_success.filter(|_| self.plan.min_ranks.is_some());
        if finish.is_none_or(|at| at.elapsed() <= self.plan.grace_period) {
            return;
        }
        self.trees()
            .filter(|tree| tree.is_stopped())
            .for_each(ProcessTree::kill);
        if !std::mem::replace(&mut self.has_named_stragglers, true) {
            self.console_thread.note(&format!(
                "others have finished, and ranks {:?} have not; press Ctrl-C if they are stuck",
                self.running.keys()
            ));
        }
    }

    fn trees(&mut self) -> impl Iterator<Item = &mut ProcessTree> {
        self.running.values_mut().map(|rank| &mut rank.tree)
    }

    fn finish(self) -> Result<(), Error> {
        let cut_short: Vec<RankOutput> =
            self.running.into_values().map(|rank| rank.output).collect();
        let outputs = self.ended.iter().map(|rank| &rank.output).chain(&cut_short);
        outputs.flat_map(RankOutput::relays).for_each(Relay::drain);
        match self.phase {
            Phase::Training => Ok(()),
            Phase::Interrupted { signal, .. } => Err(Error::Interrupted { signal }),
            Phase::Failing { since, .. } => Err(first_failure(&self.ended, since)),
        }
    }
}

/// The rank to blame for the failure at `fatal`, which stopped the job. Failures that the job
/// survived long before do not count.
fn first_failure(ended: &[Ended], fatal: Instant) -> Error {
    let mut recent: Vec<(&Ended, ExitStatus)> = ended
        .iter()
        .filter(|rank| fatal.saturating_duration_since(rank.at) < TIME_TO_NOTICE)
        .filter_map(|rank| Some((rank, rank.failure?)))
        .collect();
    recent.sort_by_key(|(rank, _)| rank.at);
    let Some(&(first, _)) = recent.first() else {
        let cause = std::io::ErrorKind::TimedOut.into();
        return Error::system("keep the minimum of ranks: a restarted one came too late")(cause);
    };
    let mut failures: Vec<RankFailure> = recent
        .iter()
        .map(|(ended, status)| RankFailure {
            rank: ended.rank,
            delay: ended.at - first.at,
            by_signal: platform::fatal_signal(*status).is_some(),
            last_words: ended.output.last_words(),
        })
        .collect();
    let index = cause::find(&failures);
    let cause = failures.swap_remove(index);
    Error::RankFailed {
        rank: cause.rank,
        status: recent[index].1,
        last_words: cause.last_words,
    }
}
