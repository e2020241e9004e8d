//! Copies one output of one rank to the console, in whole lines that start with the rank.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use burn_ddp_gloo::internal::lock;

use crate::console::{SharedConsole, StdStream};

/// A longer line is cut, so that a rank cannot fill the launcher's memory.
const LONGEST_LINE: usize = 4 << 20;
const LAST_LINES: usize = 4;
const LONGEST_QUOTE: usize = 1000;
pub(crate) const ENTER_SCREEN: &[u8] = b"\x1b[?1049h";
const LEAVE_SCREEN: &[u8] = b"\x1b[?1049l";
/// Undoes all that a dashboard sets: mouse reports, the alternate screen and the hidden cursor.
pub(crate) const RESTORE_SCREEN: &[u8] =
    b"\x1b[?1006l\x1b[?1015l\x1b[?1003l\x1b[?1002l\x1b[?1000l\x1b[?1049l\x1b[?25h";

#[derive(Clone, Copy)]
pub(crate) enum OutputSource {
    Pipe(StdStream),
    /// Lines, and between them perhaps a dashboard on the alternate screen.
    Terminal,
}

pub(crate) struct Relay {
    thread: JoinHandle<()>,
    state: Arc<RelayState>,
}

#[derive(Default)]
struct RelayState {
    is_reading: AtomicBool,
    last_lines: Mutex<VecDeque<String>>,
}

impl Relay {
    pub fn start(
        rank: usize,
        source: OutputSource,
        mut input: impl Read + Send + 'static,
        console: SharedConsole,
    ) -> io::Result<Self> {
        let state = Arc::new(RelayState::default());
        let shared = state.clone();
        let thread = thread::Builder::new().spawn(move || {
            let mut splitter = Splitter::new(matches!(source, OutputSource::Terminal));
            let mut emit = |piece: Piece<'_>| show(piece, rank, source, &console, &shared);
            let mut buffer = [0; 16 << 10];
            loop {
                shared.is_reading.store(true, Ordering::Relaxed);
                let result = input.read(&mut buffer);
                shared.is_reading.store(false, Ordering::Relaxed);
                match result {
                    Ok(count @ 1..) => splitter.feed(&buffer[..count], &mut emit),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    // At its end, a pseudo-terminal gives an error and a pipe an empty read.
                    _ => return splitter.finish(&mut emit),
                }
            }
        })?;
        Ok(Self { thread, state })
    }

    /// Waits until the output of a rank that has ended is printed. A process out of our reach may
    /// hold the pipe open, so it gives up after a second without data.
    pub fn drain(&self) {
        let mut idle_polls = 0;
        while !self.thread.is_finished() && idle_polls < 500 {
            idle_polls += usize::from(self.state.is_reading.load(Ordering::Relaxed));
            thread::sleep(Duration::from_millis(2));
        }
    }

    pub fn last_lines(&self) -> Vec<String> {
        let lines = lock(&self.state.last_lines);
        lines.iter().cloned().collect()
    }
}

impl RelayState {
    fn remember(&self, line: &[u8]) {
        let line = String::from_utf8_lossy(&line[..line.len().min(LONGEST_QUOTE)]);
        if line.trim().is_empty() {
            return;
        }
        let mut lines = lock(&self.last_lines);
        if lines.len() == LAST_LINES {
            lines.pop_front();
        }
        lines.push_back(line.into_owned());
    }
}

fn show(
    piece: Piece<'_>,
    rank: usize,
    source: OutputSource,
    console: &SharedConsole,
    state: &RelayState,
) {
    let mut console = console.lock();
    match (piece, &mut console.terminal) {
        (Piece::Line(line), _) => {
            let stream = match source {
                OutputSource::Pipe(stream) => stream,
                OutputSource::Terminal => StdStream::Out,
            };
            if stream == StdStream::Err {
                state.remember(line);
            }
            // A Windows console refuses bytes that are not UTF-8.
            let text = cfg!(windows).then(|| String::from_utf8_lossy(line));
            let line = text.as_ref().map_or(line, |text| text.as_bytes());
            let prefix = format!("[{rank}] ");
            console.print(stream, &[prefix.as_bytes(), line, b"\n"].concat());
        }
        (Piece::Enter, Some(terminal)) => terminal.open_dashboard(rank),
        // The dashboard of a rank that died or froze must not close or spoil its successor's.
        (_, Some(terminal)) if !terminal.belongs_to(rank) => {}
        (Piece::Leave, Some(terminal)) => terminal.close_dashboard(),
        (Piece::Raw(bytes), _) => drop(crate::console::write_out(bytes)),
        (_, None) => {}
    }
}

enum Piece<'a> {
    Line(&'a [u8]),
    Enter,
    Raw(&'a [u8]),
    Leave,
}

/// Cuts a stream into lines and dashboard output, wherever the reads happen to end.
struct Splitter {
    may_show_dashboard: bool,
    is_in_dashboard: bool,
    pending: Vec<u8>,
}

impl Splitter {
    fn new(may_show_dashboard: bool) -> Self {
        Self {
            may_show_dashboard,
            is_in_dashboard: false,
            pending: Vec::new(),
        }
    }

    fn feed(&mut self, bytes: &[u8], emit: &mut impl FnMut(Piece<'_>)) {
        for &byte in bytes {
            self.pending.push(byte);
            if self.is_in_dashboard {
                if let Some(before) = self.pending.strip_suffix(LEAVE_SCREEN) {
                    emit(Piece::Raw(before));
                    emit(Piece::Leave);
                    self.is_in_dashboard = false;
                    self.pending.clear();
                }
            } else if self.may_show_dashboard && self.pending.ends_with(ENTER_SCREEN) {
                self.pending
                    .truncate(self.pending.len() - ENTER_SCREEN.len());
                self.end_line(emit);
                emit(Piece::Enter);
                self.is_in_dashboard = true;
            } else if self.may_show_dashboard && self.pending.ends_with(LEAVE_SCREEN) {
                // Burn's dashboard leaves once for each thread that panics. Each time would put
                // the cursor back to where it was before, and later lines over earlier ones.
                let start = self.pending.len() - LEAVE_SCREEN.len();
                self.pending.truncate(start);
            } else if byte == b'\n' || self.pending.len() >= LONGEST_LINE {
                self.end_line(emit);
            }
        }
        if self.is_in_dashboard {
            let may_be_leaving = (1..LEAVE_SCREEN.len())
                .rfind(|&length| self.pending.ends_with(&LEAVE_SCREEN[..length]));
            let ready = self.pending.len() - may_be_leaving.unwrap_or(0);
            emit(Piece::Raw(self.pending.drain(..ready).as_slice()));
        }
    }

    fn finish(mut self, emit: &mut impl FnMut(Piece<'_>)) {
        if self.is_in_dashboard {
            emit(Piece::Leave);
        } else {
            self.end_line(emit);
        }
    }

    fn end_line(&mut self, emit: &mut impl FnMut(Piece<'_>)) {
        if !self.pending.is_empty() {
            let line = self.pending.strip_suffix(b"\n").unwrap_or(&self.pending);
            emit(Piece::Line(line.strip_suffix(b"\r").unwrap_or(line)));
            self.pending.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(input: &[u8], read_size: usize, may_show_dashboard: bool) -> String {
        let mut seen = String::new();
        let mut emit = |piece: Piece<'_>| match piece {
            Piece::Line(line) => seen += &format!("({})", String::from_utf8_lossy(line)),
            Piece::Raw(bytes) => seen += &String::from_utf8_lossy(bytes),
            Piece::Enter => seen += "<",
            Piece::Leave => seen += ">",
        };
        let mut splitter = Splitter::new(may_show_dashboard);
        for read in input.chunks(read_size) {
            splitter.feed(read, &mut emit);
        }
        splitter.finish(&mut emit);
        seen
    }

    #[test]
    fn pieces_do_not_depend_on_where_reads_end() {
        let input = b"a\r\n\nb\x1b[?1049hplot\n\x1b[?25l\x1b[?1049lc\nd";
        for read_size in 1..=input.len() {
            let seen = split(input, read_size, true);
            assert_eq!(seen, "(a)()(b)<plot\n\x1b[?25l>(c)(d)");
        }
    }

    #[test]
    fn a_dashboard_that_dies_is_closed() {
        assert_eq!(split(b"\x1b[?1049hplot", 3, true), "<plot>");
    }

    #[test]
    fn a_dashboard_leaves_only_once() {
        let input = b"\x1b[?1049hplot\x1b[?1049la\x1b[?1049lb\n\x1b[?1049l";
        assert_eq!(split(input, 3, true), "<plot>(ab)");
    }

    #[test]
    fn a_pipe_has_only_lines() {
        assert_eq!(split(b"\x1b[?1049hx\n", 3, false), "(\x1b[?1049hx)");
    }
}
