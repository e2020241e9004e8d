mod signals;
mod terminal;
mod tree;

use std::io;
use std::process::ExitStatus;

pub(crate) use signals::Signals;
pub(crate) use terminal::{Terminal, TerminalConnector};
pub(crate) use tree::ProcessTree;

pub(crate) fn fatal_signal(_: ExitStatus) -> Option<i32> {
    None
}

fn check(succeeded: i32) -> io::Result<()> {
    match succeeded {
        0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
