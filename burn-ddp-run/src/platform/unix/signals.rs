//! Counts signals while at least one job runs in this process.

use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};

use burn_ddp_gloo::internal::lock;

use super::{ProcessTree, check};

static STOPS: AtomicUsize = AtomicUsize::new(0);
static LAST_STOP: AtomicI32 = AtomicI32::new(0);
static SUSPENDS: AtomicUsize = AtomicUsize::new(0);
static HANDLERS: Mutex<InstalledHandlers> = Mutex::new(InstalledHandlers {
    users: 0,
    replaced: Vec::new(),
});

struct InstalledHandlers {
    users: usize,
    replaced: Vec<(libc::c_int, libc::sigaction)>,
}

extern "C" fn count(signal: libc::c_int) {
    if signal == libc::SIGTSTP {
        SUSPENDS.fetch_add(1, SeqCst);
    } else {
        LAST_STOP.store(signal, SeqCst);
        STOPS.fetch_add(1, SeqCst);
    }
}

fn replace(signal: libc::c_int, new: Option<&libc::sigaction>) -> io::Result<libc::sigaction> {
    let new = new.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: zeroes are a valid `sigaction`, and both pointers are null or valid for the call. The
    // handler is either `count`, which only touches atomics, or the one that was there before.
    unsafe {
        let mut old = std::mem::zeroed();
        check(libc::sigaction(signal, new, &mut old))?;
        Ok(old)
    }
}

pub(crate) struct Signals {
    stops: usize,
    suspends: usize,
}

impl Signals {
    pub fn watch() -> io::Result<Self> {
        let (stops, suspends) = (STOPS.load(SeqCst), SUSPENDS.load(SeqCst));
        let mut handlers = lock(&HANDLERS);
        if handlers.users == 0 {
            for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGTSTP] {
                let old = replace(signal, None)?;
                if signal == libc::SIGHUP && old.sa_sigaction == libc::SIG_IGN {
                    continue; // Under nohup.
                }
                let mut new = old;
                new.sa_sigaction = count as extern "C" fn(libc::c_int) as libc::sighandler_t;
                new.sa_flags = libc::SA_RESTART;
                replace(signal, Some(&new))?;
                handlers.replaced.push((signal, old));
            }
        }
        handlers.users += 1;
        Ok(Self { stops, suspends })
    }

    /// The signal that asked us to stop, if one came since the last call.
    pub fn take_stop(&mut self) -> Option<i32> {
        let seen = std::mem::replace(&mut self.stops, STOPS.load(SeqCst));
        (seen != self.stops).then(|| LAST_STOP.load(SeqCst))
    }

    /// After Ctrl-Z, suspends the ranks and this process, and returns when they go on.
    pub fn handle_suspend<'a>(&mut self, trees: impl Iterator<Item = &'a ProcessTree> + Clone) {
        if std::mem::replace(&mut self.suspends, SUSPENDS.load(SeqCst)) != self.suspends {
            trees.clone().for_each(|tree| tree.send(libc::SIGSTOP));
            // SAFETY: no memory is involved.
            unsafe { libc::raise(libc::SIGSTOP) };
            trees.for_each(|tree| tree.send(libc::SIGCONT));
        }
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let mut handlers = lock(&HANDLERS);
        handlers.users -= 1;
        if handlers.users == 0 {
            for (signal, old) in handlers.replaced.drain(..) {
                let _ = replace(signal, Some(&old));
            }
        }
    }
}
