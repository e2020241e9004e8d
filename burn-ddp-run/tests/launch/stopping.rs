//! Ctrl-C and SIGTERM.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use crate::job::{Job, launcher, wait_until};
use crate::roles::{linger, mark};

/// Longer than the tests' deadline.
const FLAGS: &str = "--nproc-per-node 2 --grace-period 1000";
/// Long enough for the launcher to tell two presses from one signal sent twice.
const PAUSE: Duration = Duration::from_millis(500);

static SIGNALS: AtomicUsize = AtomicUsize::new(0);

pub fn all() -> Vec<libtest_mimic::Trial> {
    crate::trials![
        ctrl_c_reaches_each_rank_once,
        #[cfg(unix)]
        sigterm_reaches_each_rank_once,
        a_second_ctrl_c_kills,
        the_grace_period_ends,
    ]
}

fn ctrl_c_reaches_each_rank_once() {
    let outcome = system::interrupt(launcher(FLAGS, "count signals"), 1).finish();
    let outcome = outcome.expect(130, "stopped by Ctrl-C");
    assert_eq!(outcome.sorted_lines(), ["[0] got 1", "[1] got 1"]);
}

#[cfg(unix)]
fn sigterm_reaches_each_rank_once() {
    let job = system::start(launcher(FLAGS, "count signals"));
    system::signal(&job, libc::SIGTERM);
    let outcome = job.finish().expect(143, "a request to terminate");
    assert_eq!(outcome.sorted_lines(), ["[0] got 1", "[1] got 1"]);
}

fn a_second_ctrl_c_kills() {
    let mut command = launcher(FLAGS, "count signals");
    command.arg("and ignore them");
    system::interrupt(command, 2)
        .finish()
        .expect(130, "Ctrl-C again");
}

fn the_grace_period_ends() {
    let mut command = launcher("--nproc-per-node 2 --grace-period 1", "count signals");
    command.arg("and ignore them");
    system::interrupt(command, 1)
        .finish()
        .expect(130, "which have 1 s");
}

pub fn count_signals(rank: &str, obeys: bool) {
    system::start_counting();
    mark(&format!("{rank} ready"));
    wait_until("a signal comes", || SIGNALS.load(SeqCst) > 0);
    mark(&format!("{rank} signalled"));
    if !obeys {
        linger();
    }
    sleep(PAUSE);
    println!("got {}", SIGNALS.load(SeqCst));
}

#[cfg(unix)]
mod system {
    use std::os::unix::process::CommandExt;
    use std::process::Command;

    use super::*;

    pub fn start_counting() {
        extern "C" fn count(_: libc::c_int) {
            SIGNALS.fetch_add(1, SeqCst);
        }
        for signal in [libc::SIGINT, libc::SIGTERM] {
            // SAFETY: the handler only touches an atomic.
            unsafe { libc::signal(signal, count as extern "C" fn(_) as libc::sighandler_t) };
        }
    }

    pub fn start(mut command: Command) -> Job {
        let job = Job::start(command.process_group(0));
        job.wait_for(&["0 ready", "1 ready"]);
        job
    }

    /// To the whole process group, as a terminal does.
    pub fn signal(job: &Job, signal: libc::c_int) {
        // SAFETY: no memory is involved.
        let result = unsafe { libc::killpg(job.launcher.id() as libc::pid_t, signal) };
        assert_eq!(result, 0);
    }

    pub fn interrupt(command: Command, presses: usize) -> Job {
        let job = start(command);
        for _ in 0..presses {
            signal(&job, libc::SIGINT);
            job.wait_for(&["0 signalled", "1 signalled"]);
            sleep(PAUSE);
        }
        job
    }
}

#[cfg(windows)]
pub use system::press_ctrl_c;

/// Ctrl-C goes to everything on a console, so the job gets its own, with a process that presses it.
#[cfg(windows)]
mod system {
    use std::os::windows::process::CommandExt;
    use std::process::{Command, ExitCode};

    use windows_sys::Win32::System::Console::{
        CTRL_C_EVENT, GenerateConsoleCtrlEvent, SetConsoleCtrlHandler,
    };
    use windows_sys::Win32::System::Threading::CREATE_NO_WINDOW;

    use super::*;
    use crate::roles::wait_for;

    pub fn start_counting() {
        extern "system" fn count(_: u32) -> i32 {
            SIGNALS.fetch_add(1, SeqCst);
            1
        }
        // SAFETY: the handler only touches an atomic. `None` undoes an inherited "ignore Ctrl-C".
        unsafe {
            SetConsoleCtrlHandler(None, 0);
            SetConsoleCtrlHandler(Some(count), 1);
        }
    }

    pub fn interrupt(command: Command, presses: usize) -> Job {
        let mut presser = Command::new(std::env::current_exe().unwrap());
        presser.args(["role", "press", &presses.to_string()]);
        presser.arg(command.get_program()).args(command.get_args());
        Job::start(presser.creation_flags(CREATE_NO_WINDOW))
    }

    pub fn press_ctrl_c(args: &[String]) -> ExitCode {
        start_counting();
        let mut launcher = Command::new(&args[1]).args(&args[2..]).spawn().unwrap();
        ["0 ready", "1 ready"].into_iter().for_each(wait_for);
        for _ in 0..args[0].parse().unwrap() {
            // SAFETY: no memory is involved.
            let result = unsafe { GenerateConsoleCtrlEvent(CTRL_C_EVENT, 0) };
            assert_ne!(result, 0);
            ["0 signalled", "1 signalled"]
                .into_iter()
                .for_each(wait_for);
            sleep(PAUSE);
        }
        ExitCode::from(launcher.wait().unwrap().code().unwrap() as u8)
    }
}
