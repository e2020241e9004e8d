//! The launcher on a terminal, with a rank 0 that behaves as Burn's dashboard does.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use crate::job::{Job, launcher, wait_until};
use crate::roles::{mark, wait_for};

const ENTER: &str = "\x1b[?1049h";
const LEAVE: &str = "\x1b[?1049l";

pub fn all() -> Vec<libtest_mimic::Trial> {
    crate::trials![
        the_dashboard_gets_keys_and_other_lines_wait_for_it,
        ctrl_c_works_in_the_dashboard_and_the_terminal_is_restored,
        the_dashboard_passes_to_the_rank_that_takes_over,
    ]
}

fn the_dashboard_gets_keys_and_other_lines_wait_for_it() {
    let (screen, code) = type_in_dashboard("", "dashboard", b"q");
    assert_eq!(code, Some(0), "{screen:?}");
    let (before, rest) = screen.split_once(ENTER).unwrap();
    let (during, after) = rest.split_once(LEAVE).unwrap();
    assert_eq!(before, "[0] starting\r\n");
    assert!(
        during.starts_with("100x30 got q") && !during.contains('\n'),
        "{during:?}"
    );
    for line in ["[1] meanwhile\r\n", "[0] warning\r\n", "[0] finished\r\n"] {
        assert!(after.contains(line), "{after:?}");
    }
}

fn ctrl_c_works_in_the_dashboard_and_the_terminal_is_restored() {
    let (screen, code) = type_in_dashboard("", "dashboard", b"\x03");
    assert_eq!(code, Some(130), "{screen:?}");
    let (_, after) = screen.split_once(LEAVE).unwrap();
    assert!(
        after.contains("[1] meanwhile") && after.contains("Ctrl-C"),
        "{after:?}"
    );
}

fn the_dashboard_passes_to_the_rank_that_takes_over() {
    let (screen, code) = type_in_dashboard("--min-ranks 1", "succession", b"q");
    assert_eq!(code, Some(0), "{screen:?}");
    let (_, rest) = screen.rsplit_once(ENTER).unwrap();
    let (during, after) = rest.split_once(LEAVE).unwrap();
    assert!(during.starts_with("100x30 got q"), "{screen:?}");
    assert!(after.contains("[1] finished"), "{after:?}");
}

/// Returns all that the terminal was sent, and the launcher's exit code.
fn type_in_dashboard(flags: &str, role: &str, keys: &[u8]) -> (String, Option<i32>) {
    let (mut master, slave) = open_terminal();
    let job = Job::start_with(
        &mut launcher(&format!("--nproc-per-node 2 {flags}"), role),
        |command, _| take_terminal(command, &slave),
    );
    let sent = Arc::new(Mutex::new(Vec::new()));
    let (mut reader, record) = (master.try_clone().unwrap(), sent.clone());
    std::thread::spawn(move || {
        let mut buffer = [0; 1024];
        while let Ok(count @ 1..) = reader.read(&mut buffer) {
            record.lock().unwrap().extend(&buffer[..count]);
        }
    });
    let screen = || String::from_utf8(sent.lock().unwrap().clone()).unwrap();

    wait_until("a dashboard opens", || screen().contains(ENTER));
    job.mark("0 seen");
    wait_until("the last dashboard opens", || screen().contains("100x30"));
    job.mark("shown");
    job.wait_for(&["0 spoke", "1 spoke"]);
    master.write_all(keys).unwrap();
    let code = job.finish().code;
    assert_ne!(
        modes(&slave).c_lflag & libc::ICANON,
        0,
        "line editing is still off"
    );
    (&slave).write_all(b"THE END").unwrap();
    wait_until("the screen is read", || screen().contains("THE END"));
    (screen(), code)
}

pub fn play(rank: &str) -> ExitCode {
    if rank != "0" {
        wait_for("shown");
        println!("meanwhile");
        mark("1 spoke");
        return ExitCode::SUCCESS;
    }
    show_dashboard(rank)
}

/// Rank 0 still draws, then dies, after rank 1 has opened a dashboard of its own.
pub fn play_succession(rank: &str) -> ExitCode {
    if rank != "0" {
        wait_for("0 seen");
        return show_dashboard(rank);
    }
    print!("{ENTER}first");
    io::stdout().flush().unwrap();
    wait_for("shown");
    print!("stale");
    io::stdout().flush().unwrap();
    mark("0 spoke");
    ExitCode::FAILURE
}

fn show_dashboard(rank: &str) -> ExitCode {
    assert!(io::stdout().is_terminal());
    let mut keyboard = File::open("/dev/tty").unwrap();
    let mut raw = modes(&keyboard);
    // SAFETY: zeroes are a valid `winsize`, and the pointers are valid for the calls.
    let size = unsafe {
        libc::cfmakeraw(&mut raw);
        libc::tcsetattr(keyboard.as_raw_fd(), libc::TCSANOW, &raw);
        let mut size: libc::winsize = std::mem::zeroed();
        libc::ioctl(keyboard.as_raw_fd(), libc::TIOCGWINSZ, &mut size);
        size
    };
    print!("starting\n{ENTER}{}x{}", size.ws_col, size.ws_row);
    io::stdout().flush().unwrap();
    wait_for("shown");
    eprintln!("warning");
    mark(&format!("{rank} spoke"));
    let mut key = [0];
    keyboard.read_exact(&mut key).unwrap();
    println!(" got {}{LEAVE}finished", char::from(key[0]));
    ExitCode::SUCCESS
}

fn open_terminal() -> (File, File) {
    let (mut master, mut slave) = (-1, -1);
    let mut size = libc::winsize {
        ws_row: 30,
        ws_col: 100,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: the pointers are null or valid, and on success both descriptors are new and ours.
    unsafe {
        assert_eq!(
            libc::openpty(
                &mut master,
                &mut slave,
                null_mut(),
                null_mut(),
                &raw mut size
            ),
            0
        );
        (File::from_raw_fd(master), File::from_raw_fd(slave))
    }
}

fn take_terminal(command: &mut Command, terminal: &File) {
    let copy = || terminal.try_clone().unwrap();
    command.stdin(copy()).stdout(copy()).stderr(copy());
    // SAFETY: the closure makes only async-signal-safe calls, which take no pointer.
    unsafe {
        command.pre_exec(|| {
            libc::setsid();
            libc::ioctl(0, libc::TIOCSCTTY as _, 0);
            Ok(())
        })
    };
}

fn modes(terminal: &File) -> libc::termios {
    // SAFETY: zeroes are a valid `termios`, and the pointer is valid for the call.
    unsafe {
        let mut modes = std::mem::zeroed();
        assert_eq!(libc::tcgetattr(terminal.as_raw_fd(), &mut modes), 0);
        modes
    }
}
