//! Counts Ctrl-C and Ctrl-Break while a job runs.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use windows_sys::Win32::System::Console::{CTRL_BREAK_EVENT, CTRL_C_EVENT, SetConsoleCtrlHandler};

use super::{ProcessTree, check};
use crate::error::INTERRUPT;

static STOPS: AtomicUsize = AtomicUsize::new(0);

extern "system" fn count(event: u32) -> i32 {
    let is_ours = matches!(event, CTRL_C_EVENT | CTRL_BREAK_EVENT);
    STOPS.fetch_add(usize::from(is_ours), SeqCst);
    i32::from(is_ours)
}

pub(crate) struct Signals {
    stops: usize,
}

impl Signals {
    pub fn watch() -> io::Result<Self> {
        let stops = STOPS.load(SeqCst);
        // SAFETY: the handler lives as long as the program and only touches an atomic.
        check(unsafe { SetConsoleCtrlHandler(Some(count), 1) })?;
        Ok(Self { stops })
    }

    /// The signal that asked us to stop, if one came since the last call.
    pub fn take_stop(&mut self) -> Option<i32> {
        let seen = std::mem::replace(&mut self.stops, STOPS.load(SeqCst));
        (seen != self.stops).then_some(INTERRUPT)
    }

    /// Windows has no Ctrl-Z.
    pub fn handle_suspend<'a>(&mut self, _: impl Iterator<Item = &'a ProcessTree>) {}
}

impl Drop for Signals {
    fn drop(&mut self) {
        // SAFETY: this removes the handler that `watch` added.
        unsafe { SetConsoleCtrlHandler(Some(count), 0) };
    }
}
