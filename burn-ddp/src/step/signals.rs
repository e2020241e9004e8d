//! Turns Ctrl-C and SIGTERM into a request that all ranks honour at the same step.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex};

use signal_hook::{consts, flag, low_level};

use crate::support::{lock, warn};
use crate::{HostGroup, ProcessGroup};

struct Handlers {
    requested: Arc<AtomicBool>,
    /// Whether training has heard of the request, and so stops for it.
    was_heard: AtomicBool,
    /// While set, a signal ends the process as it would without us.
    unwatched: Arc<AtomicBool>,
    watchers: Mutex<usize>,
}

static HANDLERS: LazyLock<Handlers> = LazyLock::new(|| {
    let handlers = Handlers {
        requested: Arc::default(),
        was_heard: AtomicBool::new(false),
        unwatched: Arc::new(AtomicBool::new(true)),
        watchers: Mutex::new(0),
    };
    if let Err(error) = handlers.install() {
        warn(&format!(
            "a signal will not stop all ranks at one step: {error}"
        ));
    }
    handlers
});

impl Handlers {
    fn install(&self) -> std::io::Result<()> {
        // Only Ctrl-C is fatal the second time: schedulers and launchers may each send a SIGTERM.
        flag::register_conditional_default(consts::SIGINT, self.requested.clone())?;
        for signal in [consts::SIGINT, consts::SIGTERM] {
            flag::register_conditional_default(signal, self.unwatched.clone())?;
            flag::register(signal, self.requested.clone())?;
        }
        #[cfg(windows)]
        {
            // signal-hook knows no default for Ctrl-Break. The C runtime's is to exit with 3.
            flag::register_conditional_shutdown(consts::SIGBREAK, 3, self.unwatched.clone())?;
            flag::register(consts::SIGBREAK, self.requested.clone())?;
        }
        Ok(())
    }
}

/// While one lives, a signal is noted and does not end the process. One that no step hears of
/// ends it afterwards.
pub(super) struct SignalWatch(HostGroup);

impl SignalWatch {
    pub(super) fn start(group: &ProcessGroup) -> Self {
        let mut watchers = lock(&HANDLERS.watchers);
        *watchers += 1;
        HANDLERS.unwatched.store(false, SeqCst);
        Self(group.host().clone())
    }

    pub(super) fn stop_requested(&self) -> bool {
        let requested = HANDLERS.requested.load(SeqCst);
        HANDLERS.was_heard.fetch_or(requested, SeqCst);
        requested
    }

    pub(super) fn answer(&self) {
        HANDLERS.was_heard.store(true, SeqCst);
    }
}

impl Drop for SignalWatch {
    fn drop(&mut self) {
        let mut watchers = lock(&HANDLERS.watchers);
        *watchers -= 1;
        HANDLERS.unwatched.store(*watchers == 0, SeqCst);
        let is_unheard = HANDLERS.requested.load(SeqCst) && !HANDLERS.was_heard.load(SeqCst);
        // A rank that is failing has yet to say why, and a launcher signals it for that very failure.
        let is_failing = std::thread::panicking() || self.0.check().is_err();
        if *watchers == 0 && is_unheard && !is_failing {
            warn("a signal came after the last step, and ends the process now");
            drop(low_level::raise(consts::SIGTERM));
        }
    }
}
