//! Gives a rank a pseudo-terminal that stands for the launcher's real one.
//!
//! That way the launcher sees when a dashboard opens and closes, keeps Ctrl-C for itself, and can
//! put the screen back when its rank dies.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use burn_ddp_gloo::internal::lock;
use libc::{STDIN_FILENO, STDOUT_FILENO};

use super::check;
use crate::console::write_out;
use crate::relay::{ENTER_SCREEN, RESTORE_SCREEN};

/// Our ends of the pseudo-terminals, by rank. Each run of a rank gets a new one.
type Masters = Arc<Mutex<BTreeMap<usize, File>>>;

/// The real terminal.
pub(crate) struct Terminal {
    masters: Masters,
    /// The rank that gets the keys: the last to have opened a dashboard.
    owner: usize,
    shows_dashboard: bool,
    /// The keyboard's settings from before the dashboard opened.
    saved: Option<libc::termios>,
}

/// Connects ranks to the [`Terminal`].
pub(crate) struct TerminalConnector(Masters);

impl Terminal {
    pub fn open() -> Option<(Self, TerminalConnector)> {
        is_foreground(STDOUT_FILENO).then(|| {
            let masters = Masters::default();
            let terminal = Self {
                masters: masters.clone(),
                owner: 0,
                shows_dashboard: false,
                saved: None,
            };
            (terminal, TerminalConnector(masters))
        })
    }

    pub fn shows_dashboard(&mut self) -> bool {
        self.shows_dashboard
    }

    pub fn belongs_to(&self, rank: usize) -> bool {
        self.owner == rank
    }

    pub fn open_dashboard(&mut self, rank: usize) {
        (self.owner, self.shows_dashboard) = (rank, true);
        self.pass_keys_at_once();
        let _ = write_out(ENTER_SCREEN);
    }

    pub fn close_dashboard(&mut self) {
        if std::mem::take(&mut self.shows_dashboard) {
            let _ = write_out(RESTORE_SCREEN);
        }
        if let Some(saved) = self.saved.take().filter(|_| is_foreground(STDIN_FILENO)) {
            let _ = set_modes(STDIN_FILENO, &saved);
        }
    }

    /// Passes on the window's size, and what was typed.
    pub fn serve(&mut self) {
        if self.shows_dashboard {
            // Again and again, because the shell resets the keyboard after Ctrl-Z.
            self.pass_keys_at_once();
        }
        let masters = lock(&self.masters);
        masters.values().for_each(copy_size);
        let Some(mut master) = masters.get(&self.owner) else {
            return;
        };
        if is_foreground(STDIN_FILENO)
            && is_ready(STDIN_FILENO, libc::POLLIN)
            && is_ready(master.as_raw_fd(), libc::POLLOUT)
        {
            let mut keys = [0u8; 256];
            // SAFETY: the buffer is valid for its length.
            let count = unsafe { libc::read(STDIN_FILENO, keys.as_mut_ptr().cast(), keys.len()) };
            let _ = master.write_all(&keys[..usize::try_from(count).unwrap_or(0)]);
        }
    }

    fn pass_keys_at_once(&mut self) {
        if is_foreground(STDIN_FILENO)
            && let Ok(mut modes) = modes(STDIN_FILENO)
            && modes.c_lflag & libc::ICANON != 0
        {
            self.saved.get_or_insert(modes);
            modes.c_lflag &= !(libc::ICANON | libc::ECHO);
            modes.c_iflag &= !libc::ICRNL;
            modes.c_cc[libc::VMIN] = 1;
            modes.c_cc[libc::VTIME] = 0;
            let _ = set_modes(STDIN_FILENO, &modes);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.close_dashboard();
    }
}

impl TerminalConnector {
    /// Whether ranks other than 0 can use the terminal and still have their lines prefixed.
    pub const SUPPORTS_ALL_RANKS: bool = true;

    /// Puts `command` on a new pseudo-terminal, and returns what it will write there.
    pub fn attach(&self, rank: usize, command: &mut Command) -> io::Result<Option<File>> {
        let Ok((master, slave)) = open_pseudo_terminal() else {
            return Ok(None);
        };
        // The real terminal already echoes and translates.
        let mut modes = modes(slave.as_raw_fd())?;
        modes.c_lflag &= !libc::ECHO;
        modes.c_oflag &= !libc::OPOST;
        set_modes(slave.as_raw_fd(), &modes)?;
        copy_size(&master);

        if rank == 0 && io::stdin().is_terminal() {
            command.stdin(slave.try_clone()?);
        }
        command.stdout(slave);
        // SAFETY: the closure makes only async-signal-safe calls, which take no pointer.
        unsafe {
            command.pre_exec(|| {
                libc::setsid();
                check(libc::ioctl(STDOUT_FILENO, libc::TIOCSCTTY as _, 0)).map(drop)
            })
        };
        let mut masters = lock(&self.0);
        masters.insert(rank, master.try_clone()?);
        Ok(Some(master))
    }
}

fn open_pseudo_terminal() -> io::Result<(File, File)> {
    let (mut master, mut slave) = (-1, -1);
    // SAFETY: the optional pointers are null, and on success both descriptors are new and ours.
    let (master, slave) = unsafe {
        check(libc::openpty(
            &mut master,
            &mut slave,
            null_mut(),
            null_mut(),
            null_mut(),
        ))?;
        (File::from_raw_fd(master), File::from_raw_fd(slave))
    };
    // Unlike the originals, the copies are not inherited by other ranks.
    Ok((master.try_clone()?, slave.try_clone()?))
}

fn is_foreground(terminal: RawFd) -> bool {
    // SAFETY: no memory is involved.
    unsafe { libc::tcgetpgrp(terminal) == libc::getpgrp() }
}

fn is_ready(fd: RawFd, events: libc::c_short) -> bool {
    let mut request = libc::pollfd {
        fd,
        events,
        revents: 0,
    };
    // SAFETY: the pointer is to one valid entry.
    unsafe { libc::poll(&mut request, 1, 0) == 1 && request.revents == events }
}

fn modes(terminal: RawFd) -> io::Result<libc::termios> {
    // SAFETY: zeroes are a valid `termios`, and the pointer is valid for the call.
    unsafe {
        let mut modes = std::mem::zeroed();
        check(libc::tcgetattr(terminal, &mut modes))?;
        Ok(modes)
    }
}

fn set_modes(terminal: RawFd, modes: &libc::termios) -> io::Result<()> {
    // SAFETY: the pointer is valid for the call.
    check(unsafe { libc::tcsetattr(terminal, libc::TCSANOW, modes) }).map(drop)
}

/// The system sends the rank SIGWINCH only if the size differs.
fn copy_size(master: &File) {
    // SAFETY: zeroes are a valid `winsize`, which is what both requests take.
    unsafe {
        let mut size: libc::winsize = std::mem::zeroed();
        if libc::ioctl(STDOUT_FILENO, libc::TIOCGWINSZ, &mut size) == 0 {
            libc::ioctl(master.as_raw_fd(), libc::TIOCSWINSZ, &size);
        }
    }
}
