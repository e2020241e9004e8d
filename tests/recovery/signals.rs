//! Ranks that freeze, and ranks that are asked to stop.

use std::process::{self, Command};

use burn_ddp::{Ddp, DdpConfig, Launch};

use crate::common::Job;
use crate::deaths::recovering;
use crate::journal::{Journal, assert_fails_with, survivors};
use crate::probe::Point::*;
use crate::probe::{Probe, await_mark, mark};
use crate::training::{Driver, EPOCHS, Training};

for_each_driver!(
    a_frozen_rank_0_that_wakes_disturbs_nobody,
    ctrl_c_on_one_rank_stops_all_at_one_step,
    sigterm_on_one_rank_stops_all_at_one_step,
    the_launcher_counts_a_stopped_job_as_unfinished,
);

fn a_frozen_rank_0_that_wakes_disturbs_nobody(driver: Driver) {
    let job = recovering(1).with_env("BURN_DDP_HEARTBEAT_TIMEOUT", "8");
    let script = |probe: &Probe, moment| match moment {
        (0, Forward, 2) => {
            probe.mark("freeze");
            probe.await_mark("wake");
        }
        (1, Stepped, 3) => {
            probe.mark("wake");
            probe.await_mark("gone");
        }
        _ => {}
    };
    let play = |group| Training::new(driver).play(group, job.folder(), script);
    let endings = job.direct(3, play, |processes| {
        await_mark(job.folder(), "freeze");
        processes.signal(0, "STOP");
        await_mark(job.folder(), "wake");
        processes.signal(0, "CONT");
        processes.wait(0);
        mark(job.folder(), "gone");
    });
    assert_fails_with(&endings[0], &["the group cannot go on"]);
    assert!(endings[2].output.contains("stopped answering"));
    let journal = Journal::read(job.folder());
    journal.audit(&survivors(&endings, &[0]), EPOCHS);
    assert_eq!(journal.sizes()[..3], [3, 3, 2]);
}

fn ctrl_c_on_one_rank_stops_all_at_one_step(driver: Driver) {
    stop_with("INT", driver);
}

fn sigterm_on_one_rank_stops_all_at_one_step(driver: Driver) {
    stop_with("TERM", driver);
}

fn stop_with(signal: &str, driver: Driver) {
    let job = Job::new();
    let training = Training {
        checkpoint_every: 1000,
        ..Training::new(driver)
    };
    let script = |probe: &Probe, moment| {
        if moment == (1, Forward, 2) {
            probe.mark("in step 2");
            probe.await_mark("sent");
        }
    };
    let play = |group| training.play(group, job.folder(), script);
    let endings = job.direct(3, play, |processes| {
        await_mark(job.folder(), "in step 2");
        processes.signal(1, signal);
        mark(job.folder(), "sent");
    });
    if job.is_test() {
        let (trained, journal) = (survivors(&endings, &[]), Journal::read(job.folder()));
        assert!(trained.interrupted);
        assert_eq!(journal.sizes(), [3, 3, 3]);
        journal.replay(&trained);
    }
    if driver == Driver::Learner {
        let resumed = Training { run: 1, ..training };
        let endings = job.try_run(2, |group| resumed.play(group, job.folder(), |_, _| ()));
        let journal = Journal::read(job.folder());
        journal.audit(&survivors(&endings, &[]), EPOCHS);
        assert_eq!(journal.sizes()[..4], [3, 3, 3, 2]);
    }
}

fn the_launcher_counts_a_stopped_job_as_unfinished(driver: Driver) {
    let job = Job::new();
    let script = |_: &Probe, moment| {
        if moment == (1, Forward, 2) {
            let kill = format!("kill -TERM {}", process::id());
            Command::new("sh").args(["-c", &kill]).status().unwrap();
        }
    };
    let play = |group| drop(Training::new(driver).play(group, job.folder(), script));
    let error = job.failed_launch(Launch::new(2).with_max_restarts(2), play);
    assert!(error.contains("signal"), "{error}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_sigterm_after_the_last_step_ends_the_process_once_the_wrapper_is_gone() {
    let job = Job::new();
    let endings = job.try_run(1, |group| {
        let model = burn::nn::LinearConfig::new(1, 1).init(&group.device().autodiff());
        let (ddp, _) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
        // SAFETY: no memory is involved. The handler has run when this returns.
        unsafe { libc::raise(libc::SIGTERM) };
        mark(job.folder(), "went on");
        drop(ddp);
    });
    await_mark(job.folder(), "went on");
    assert!(endings[0].result.is_none());
    assert!(endings[0].output.contains("a signal came after the last"));
}

#[cfg(target_os = "linux")]
#[test]
fn a_signal_that_comes_when_the_ranks_have_already_stopped_does_not_end_the_process() {
    Job::new().run(2, |group| {
        let model = burn::nn::LinearConfig::new(1, 1).init(&group.device().autodiff());
        let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
        // SAFETY: no memory is involved. The handler has run when this returns.
        let signal = |rank| (group.rank() == rank).then(|| unsafe { libc::raise(libc::SIGTERM) });
        signal(1);
        let stop = ddp.step(&mut model, |_| Default::default()).unwrap_err();
        assert!(matches!(stop, burn_ddp::Error::Stopped { rank: 1, .. }));
        signal(0);
    });
}
