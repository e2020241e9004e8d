mod signals;
mod terminal;
mod tree;

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

pub(crate) use signals::Signals;
pub(crate) use terminal::{Terminal, TerminalConnector};
pub(crate) use tree::ProcessTree;

pub(crate) fn fatal_signal(status: ExitStatus) -> Option<i32> {
    status.signal()
}

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}
