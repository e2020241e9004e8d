//! Listeners and connections under one poll. No peer can make it wait.

use std::{collections::BTreeMap, io, net::SocketAddr, time::Duration};

use mio::{
    Events, Interest, Poll, Token, Waker,
    net::{TcpListener, TcpStream},
};

use super::{
    Credentials, Purpose, Trouble, connection::Connection, frame::MAX_FRAME, handshake::Handshake,
};
use crate::{control::MemberId, system::random};

/// How long a connection may take to prove itself.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Callers that have not proved themselves yet. One more displaces the oldest, silent ones first.
const MAX_UNPROVEN: usize = 128;
/// Unsent bytes beyond which a peer is taken to have stopped reading, and gets no more frames.
const MAX_BACKLOG: usize = 4 * MAX_FRAME;

const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);

/// Names a connection. Never reused.
pub(crate) type Line = usize;

#[derive(Debug)]
pub(crate) enum Event {
    /// The peer has proved itself.
    Opened(Line, Purpose),
    Frame(Line, Vec<u8>),
    /// Not reported for callers that never proved themselves.
    Closed(Line, Trouble),
}

pub(crate) struct Switchboard {
    pub credentials: Credentials,
    poll: Poll,
    ready: Events,
    listeners: Vec<TcpListener>,
    connections: BTreeMap<Line, Connection>,
    last_line: Line,
    events: Vec<Event>,
    more_callers: bool,
}

impl Switchboard {
    pub fn new(credentials: Credentials) -> io::Result<Self> {
        Ok(Self {
            credentials,
            poll: Poll::new()?,
            ready: Events::with_capacity(256),
            listeners: Vec::new(),
            connections: BTreeMap::new(),
            last_line: LISTENER.0,
            events: Vec::new(),
            more_callers: false,
        })
    }

    pub fn waker(&self) -> io::Result<Waker> {
        Waker::new(self.poll.registry(), WAKER)
    }

    pub fn listen(&mut self, listener: std::net::TcpListener) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let mut listener = TcpListener::from_std(listener);
        let registry = self.poll.registry();
        registry.register(&mut listener, LISTENER, Interest::READABLE)?;
        self.listeners.push(listener);
        Ok(())
    }

    pub fn stop_listening(&mut self) {
        self.listeners.clear();
    }

    /// Starts a call, which ends in [`Event::Opened`] or [`Event::Closed`].
    pub fn dial(&mut self, to: SocketAddr, callee: Option<MemberId>, purpose: Purpose) -> Line {
        self.last_line += 1;
        let line = self.last_line;
        let connect = || {
            let mut greeting = Vec::new();
            let request = (callee, purpose);
            let handshake = Handshake::calling(self.credentials, random()?, request, &mut greeting);
            let stream = TcpStream::connect(to)?;
            Connection::new(stream, handshake, greeting, line, self.poll.registry())
        };
        match connect() {
            Ok(connection) => drop(self.connections.insert(line, connection)),
            Err(error) => self.events.push(Event::Closed(line, error.into())),
        }
        line
    }

    pub fn send(&mut self, line: Line, frame: &[u8]) {
        if let Some(connection) = self.connections.get_mut(&line)
            && connection.outbox.len() < MAX_BACKLOG
        {
            connection.send(frame, self.poll.registry());
        }
    }

    pub fn close(&mut self, line: Line) {
        self.connections.remove(&line);
    }

    /// Gives up a connection, for use as a data link.
    pub fn detach(&mut self, line: Line) -> Option<TcpStream> {
        let mut stream = self.connections.remove(&line)?.stream;
        self.poll.registry().deregister(&mut stream).ok()?;
        Some(stream)
    }

    pub fn local_address(&self, line: Line) -> Option<SocketAddr> {
        self.connections.get(&line)?.stream.local_addr().ok()
    }

    pub fn peer_address(&self, line: Line) -> Option<SocketAddr> {
        self.connections.get(&line)?.stream.peer_addr().ok()
    }

    /// Waits until something happens, for `timeout` at most.
    pub fn wait(&mut self, mut timeout: Duration) -> Vec<Event> {
        if self.more_callers || !self.events.is_empty() {
            timeout = Duration::ZERO;
        }
        if let Err(error) = self.poll.poll(&mut self.ready, Some(timeout))
            && error.kind() != io::ErrorKind::Interrupted
        {
            tracing::debug!("waiting for sockets failed: {error}");
            std::thread::sleep(timeout);
        }
        let mut tokens: Vec<Token> = self.ready.iter().map(|event| event.token()).collect();
        // A data link must not be read again once it has opened.
        tokens.sort_unstable();
        tokens.dedup();
        for &Token(line) in &tokens {
            self.advance(line);
        }
        // Also when idle, for callers that were left waiting for lack of descriptors.
        if self.more_callers || tokens.is_empty() || tokens.contains(&LISTENER) {
            self.accept();
        }
        let overdue = |connection: &Connection| connection.started.elapsed() > HANDSHAKE_TIMEOUT;
        let expired = self
            .unproven()
            .filter(|(_, connection)| overdue(connection));
        for line in expired.map(|(line, _)| line).collect::<Vec<_>>() {
            self.end(line, io::Error::from(io::ErrorKind::TimedOut).into());
        }
        std::mem::take(&mut self.events)
    }

    fn unproven(&self) -> impl Iterator<Item = (Line, &Connection)> {
        let all = self.connections.iter().map(|(&line, found)| (line, found));
        all.filter(|(_, connection)| connection.handshake.is_some())
    }

    fn advance(&mut self, line: Line) {
        if let Some(connection) = self.connections.get_mut(&line)
            && let Err(trouble) = connection.advance(self.poll.registry(), &mut self.events)
        {
            self.end(line, trouble);
        }
    }

    fn end(&mut self, line: Line, trouble: Trouble) {
        let Some(connection) = self.connections.remove(&line) else {
            return;
        };
        if connection.dialled || connection.handshake.is_none() {
            self.events.push(Event::Closed(line, trouble));
        } else {
            let from = connection.stream.peer_addr().ok();
            tracing::debug!("dropped a stray connection from {from:?}: {trouble}");
        }
    }

    /// Takes a few callers at a time, so that a flood neither starves nor displaces the others.
    fn accept(&mut self) {
        const BATCH: usize = MAX_UNPROVEN / 8;
        self.more_callers = false;
        for index in 0..self.listeners.len() {
            let accept = || self.listeners[index].accept().ok();
            let callers: Vec<_> = std::iter::from_fn(accept).take(BATCH).collect();
            self.more_callers |= callers.len() == BATCH;
            for (stream, _) in callers {
                if let Err(error) = self.admit(stream) {
                    tracing::debug!("could not take a connection: {error}");
                }
            }
        }
    }

    fn admit(&mut self, stream: TcpStream) -> io::Result<()> {
        let callers = || self.unproven().filter(|(_, caller)| !caller.dialled);
        let greeted = |caller: &Connection| caller.handshake.iter().any(Handshake::has_greeted);
        if callers().count() >= MAX_UNPROVEN
            && let Some((line, _)) = callers().min_by_key(|&(line, caller)| (greeted(caller), line))
        {
            self.close(line);
        }
        self.last_line += 1;
        let line = self.last_line;
        let handshake = Handshake::listening(self.credentials, random()?);
        let connection = Connection::new(stream, handshake, Vec::new(), line, self.poll.registry());
        self.connections.insert(line, connection?);
        Ok(())
    }
}
