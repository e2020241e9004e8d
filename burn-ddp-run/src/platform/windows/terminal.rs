//! Lets rank 0 write straight to the console.
//!
//! A dashboard turns the console's line editing off, which is how the launcher sees that it is open.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::windows::io::AsRawHandle;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use windows_sys::Win32::System::Console::{
    ENABLE_LINE_INPUT, ENABLE_PROCESSED_INPUT, GetConsoleMode, SetConsoleMode,
};

use crate::console::write_out;
use crate::relay::RESTORE_SCREEN;

/// A closing dashboard restores line editing a moment before it restores the screen.
const TIME_TO_CLOSE: Duration = Duration::from_millis(250);

pub(crate) struct Terminal {
    keyboard: File,
    saved_mode: u32,
    dashboard_seen_at: Option<Instant>,
}

/// Connects rank 0 to the [`Terminal`].
pub(crate) struct TerminalConnector;

impl Terminal {
    pub fn open() -> Option<(Self, TerminalConnector)> {
        if !io::stdout().is_terminal() {
            return None;
        }
        let keyboard = File::options().read(true).write(true).open("CONIN$").ok()?;
        let terminal = Self {
            saved_mode: mode(&keyboard)?,
            keyboard,
            dashboard_seen_at: None,
        };
        Some((terminal, TerminalConnector))
    }

    pub fn shows_dashboard(&mut self) -> bool {
        if self.dashboard_mode().is_some() {
            self.open_dashboard(0);
        }
        self.dashboard_seen_at
            .is_some_and(|at| at.elapsed() < TIME_TO_CLOSE)
    }

    pub fn belongs_to(&self, rank: usize) -> bool {
        rank == 0
    }

    pub fn open_dashboard(&mut self, _rank: usize) {
        self.dashboard_seen_at = Some(Instant::now());
    }

    /// Closes the dashboard of a rank that died.
    pub fn close_dashboard(&mut self) {
        if self.dashboard_mode().is_some() {
            self.set_mode(self.saved_mode);
            let _ = write_out(RESTORE_SCREEN);
        }
    }

    /// Keeps Ctrl-C working, which a dashboard would turn into a key like any other.
    pub fn serve(&mut self) {
        if let Some(mode) = self.dashboard_mode()
            && mode & ENABLE_PROCESSED_INPUT == 0
        {
            self.set_mode(mode | ENABLE_PROCESSED_INPUT);
        }
    }

    fn dashboard_mode(&self) -> Option<u32> {
        mode(&self.keyboard).filter(|mode| self.saved_mode & !mode & ENABLE_LINE_INPUT != 0)
    }

    fn set_mode(&self, mode: u32) {
        // SAFETY: the handle is open.
        unsafe { SetConsoleMode(self.keyboard.as_raw_handle(), mode) };
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.close_dashboard();
    }
}

impl TerminalConnector {
    /// Whether ranks other than 0 can use the terminal and still have their lines prefixed.
    pub const SUPPORTS_ALL_RANKS: bool = false;

    /// Puts `command` on the console. Its output does not pass through the launcher.
    pub fn attach(&self, _rank: usize, command: &mut Command) -> io::Result<Option<File>> {
        command.stdout(Stdio::inherit());
        Ok(None)
    }
}

fn mode(keyboard: &File) -> Option<u32> {
    let mut mode = 0;
    // SAFETY: the handle is open, and the pointer is valid for the call.
    (unsafe { GetConsoleMode(keyboard.as_raw_handle(), &mut mode) } != 0).then_some(mode)
}
