//! Turns Ctrl-C and SIGTERM into a request that all ranks honour at the same step.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex};

use signal_hook::{consts, flag};

use crate::support::{lock, warn};

struct Handlers {
    requested: Arc<AtomicBool>,
    /// While set, a signal ends the process as it would without us.
    unwatched: Arc<AtomicBool>,
    watchers: Mutex<usize>,
}

static HANDLERS: LazyLock<Handlers> = LazyLock::new(|| {
    let handlers = Handlers {
        requested: Arc::default(),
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

/// While one lives, a signal is noted and does not end the process.
#[derive(Debug)]
pub(super) struct SignalWatch(());

impl SignalWatch {
    pub(super) fn start() -> Self {
        let mut watchers = lock(&HANDLERS.watchers);
        *watchers += 1;
        HANDLERS.unwatched.store(false, SeqCst);
        Self(())
    }

    pub(super) fn stop_requested(&self) -> bool {
        HANDLERS.requested.load(SeqCst)
    }
}

impl Drop for SignalWatch {
    fn drop(&mut self) {
        let mut watchers = lock(&HANDLERS.watchers);
        *watchers -= 1;
        HANDLERS.unwatched.store(*watchers == 0, SeqCst);
    }
}
