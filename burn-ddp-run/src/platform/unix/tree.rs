//! A rank and all that it starts.
//!
//! Each rank leads a session of its own, so that it gets signals from the launcher alone. A killed
//! launcher cannot clean up, so each rank also has a guardian: a shell that waits on a pipe from the
//! launcher, and kills the rank's processes when that pipe closes, for whatever reason.

use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use super::check;
use crate::plan::RUN_ID;

/// Reads the rank's process group. Daemons leave that group, but on Linux they can still be found
/// by the random mark (`$1`) in the environment that they inherited.
const GUARDIAN: &str = r#"
trap '' HUP INT TERM
read -r group
read -r _
[ -z "$group" ] || kill -s KILL -- "-$group"
for _ in 1 2 3 4 5; do
  marked=$(grep -lsF -e "$1" /proc/[0-9]*/environ)
  [ -n "$marked" ] || break
  for file in $marked; do file=${file#/proc/}; kill -s KILL "${file%/environ}"; done
done
"#;
const GUARDIAN_LIMIT: Duration = Duration::from_secs(20);

/// Dropping it kills every process in it.
pub(crate) struct ProcessTree {
    group: libc::pid_t,
    guardian: Option<Guardian>,
    was_signalled: bool,
}

struct Guardian(Child);

impl Guardian {
    fn start(run_id: &str) -> io::Result<Self> {
        Command::new("/bin/sh")
            .args(["-c", GUARDIAN, "guardian", &format!("{RUN_ID}={run_id}")])
            // An outer launcher's guardian must not kill this one before it has done its work.
            .env_remove(RUN_ID)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(Self)
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        // Its search can block on any process of the user's that is stuck in the kernel.
        let deadline = Instant::now() + GUARDIAN_LIMIT;
        while matches!(self.0.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl ProcessTree {
    pub fn spawn(mut command: Command, run_id: &str) -> io::Result<(Self, Child)> {
        let guardian = Guardian::start(run_id)
            .inspect_err(|error| {
                tracing::warn!(%error, "no /bin/sh: processes that ranks start may outlive the launcher");
            })
            .ok();
        let prepare = || {
            // SAFETY: plain system calls on the calling process. `setsid` fails, harmlessly, when
            // attaching the terminal has already called it.
            unsafe {
                libc::setsid();
                #[cfg(target_os = "linux")]
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            }
            Ok(())
        };
        // SAFETY: the closure makes only async-signal-safe calls, and does not allocate.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        let mut tree = Self {
            group: child.id() as libc::pid_t,
            guardian,
            was_signalled: false,
        };
        if let Some(Guardian(Child {
            stdin: Some(pipe), ..
        })) = &mut tree.guardian
        {
            let _ = pipe.write_all(format!("{}\n", tree.group).as_bytes());
        }
        Ok((tree, child))
    }

    /// Passes on a request to stop. A hang-up becomes SIGTERM, which ranks know how to handle.
    pub fn forward(&mut self, signal: i32) {
        match signal {
            libc::SIGINT => self.send(libc::SIGINT),
            _ => self.send(libc::SIGTERM),
        }
    }

    pub fn terminate(&mut self) {
        self.was_signalled = true;
        self.send(libc::SIGTERM);
    }

    pub fn kill(&mut self) {
        self.was_signalled = true;
        self.send(libc::SIGKILL);
    }

    /// Whether a signal such as SIGSTOP has frozen the rank.
    pub fn is_stopped(&self) -> bool {
        let options = libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT;
        // SAFETY: zeroes are a valid `siginfo_t`, and the pointer is valid for the call.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_PID, self.group as libc::id_t, &mut info, options);
            info.si_code == libc::CLD_STOPPED
        }
    }

    /// Whether `status` is the launcher's own doing.
    pub fn caused(&self, status: ExitStatus) -> bool {
        self.was_signalled && matches!(status.signal(), Some(libc::SIGTERM | libc::SIGKILL))
    }

    pub(super) fn send(&self, signal: libc::c_int) {
        // SAFETY: no memory is involved, and the group is the one that `spawn` made.
        if let Err(error) = check(unsafe { libc::killpg(self.group, signal) }) {
            tracing::trace!(%error, "the rank's processes are already gone");
        }
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        self.send(libc::SIGKILL);
    }
}
