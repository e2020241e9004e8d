//! The launcher's own output, which all ranks share.
//!
//! While a dashboard (the full-screen display of a rank) covers the terminal, lines wait here. They
//! are printed when it closes.

use std::io::{self, IsTerminal, Seek, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use burn_ddp_gloo::internal::lock;
use tempfile::SpooledTempFile;

use crate::platform::Terminal;

const HELD_IN_MEMORY: usize = 1 << 20;
const TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StdStream {
    Out,
    Err,
}

pub(crate) struct Console {
    /// Present when a rank here may use the terminal.
    pub terminal: Option<Terminal>,
    held: Option<SpooledTempFile>,
}

#[derive(Clone)]
pub(crate) struct SharedConsole(Arc<Mutex<Console>>);

impl SharedConsole {
    pub fn new(terminal: Option<Terminal>) -> Self {
        let held = None;
        Self(Arc::new(Mutex::new(Console { terminal, held })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Console> {
        lock(&self.0)
    }
}

impl Console {
    /// Prints whole lines, or keeps them for later. A closed output must not stop the job.
    pub fn print(&mut self, stream: StdStream, lines: &[u8]) {
        if self.shows_dashboard() && (stream == StdStream::Out || io::stderr().is_terminal()) {
            let new = || SpooledTempFile::new(HELD_IN_MEMORY);
            if self.held.get_or_insert_with(new).write_all(lines).is_ok() {
                return;
            }
        }
        self.release();
        let _ = match stream {
            StdStream::Out => write_out(lines),
            StdStream::Err => io::stderr().write_all(lines),
        };
    }

    /// Prints the lines that were kept, unless the dashboard is still there.
    pub fn release(&mut self) {
        if !self.shows_dashboard()
            && let Some(mut held) = self.held.take()
        {
            let _ = held
                .rewind()
                .and_then(|()| io::copy(&mut held, &mut io::stdout()));
        }
    }

    fn shows_dashboard(&mut self) -> bool {
        self.terminal
            .as_mut()
            .is_some_and(Terminal::shows_dashboard)
    }
}

pub(crate) fn write_out(bytes: &[u8]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes)?;
    out.flush()
}

/// A thread that prints the launcher's notes and serves the terminal, so that the supervisor never
/// waits on an output that is full.
pub(crate) struct ConsoleThread {
    notes: mpsc::Sender<String>,
    thread: JoinHandle<()>,
    console: SharedConsole,
}

impl ConsoleThread {
    pub fn start(console: SharedConsole) -> io::Result<Self> {
        let (notes, queue) = mpsc::channel::<String>();
        let shared = console.clone();
        let thread = thread::Builder::new().spawn(move || {
            loop {
                match queue.recv_timeout(TICK) {
                    Ok(note) => shared.lock().print(StdStream::Err, note.as_bytes()),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {}
                }
                let mut console = shared.lock();
                if let Some(terminal) = &mut console.terminal {
                    terminal.serve();
                }
                console.release();
            }
        })?;
        Ok(Self {
            notes,
            thread,
            console,
        })
    }

    pub fn note(&self, text: &str) {
        let _ = self.notes.send(format!("burn-ddp-run: {text}\n"));
    }

    /// Puts the terminal back as it was, and prints what is left.
    pub fn finish(self) {
        drop(self.notes);
        let _ = self.thread.join();
        let mut console = self.console.lock();
        console.terminal = None;
        console.release();
    }
}
