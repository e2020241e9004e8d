//! One non-blocking connection: connecting, then the handshake, then frames.

use std::{
    fmt,
    io::{self, Write},
    time::Instant,
};

use mio::{Interest, Registry, Token, net::TcpStream};

use super::{
    ConnectionId, NetEvent, Purpose,
    frame::{self, FrameReader, MAX_FRAME, MAX_HANDSHAKE_FRAME},
    handshake::{Handshake, Rejection},
};
use crate::link::attempt;

/// Why a connection ended.
#[derive(Debug)]
pub(crate) enum ConnectionError {
    Io(io::Error),
    Rejected(Rejection),
}

impl ConnectionError {
    /// Whether the process that was dialled is certainly not at that address any more.
    pub fn proves_absence(&self) -> bool {
        match self {
            Self::Io(error) => error.kind() == io::ErrorKind::ConnectionRefused,
            Self::Rejected(_) => true,
        }
    }

    /// Whether the other host ended the connection, as opposed to falling out of reach.
    pub fn is_hang_up(&self) -> bool {
        matches!(self, Self::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof)
    }

    /// Whether the connection was torn down: by the peer's death, or by the network in between.
    pub fn is_reset(&self) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset};
        matches!(self, Self::Io(error) if matches!(
            error.kind(),
            ConnectionReset | ConnectionAborted | BrokenPipe
        ))
    }
}

impl From<io::Error> for ConnectionError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::InvalidData => Self::Rejected(Rejection::NotOurProtocol),
            _ => Self::Io(error),
        }
    }
}

impl fmt::Display for ConnectionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::Rejected(rejection) => rejection.fmt(f),
        }
    }
}

pub(super) struct Connection {
    pub stream: TcpStream,
    pub started: Instant,
    pub dialled: bool,
    /// Present until the peer has proved itself.
    pub handshake: Option<Handshake>,
    pub outbox: Vec<u8>,
    id: ConnectionId,
    connecting: bool,
    reader: FrameReader,
    interest: Interest,
    write_error: Option<io::Error>,
}

impl Connection {
    /// `greeting` is what to send first, which only the dialling end has.
    pub fn new(
        mut stream: TcpStream,
        handshake: Handshake,
        greeting: Vec<u8>,
        id: ConnectionId,
        registry: &Registry,
    ) -> io::Result<Self> {
        let dialled = !greeting.is_empty();
        let interest = interest(dialled);
        registry.register(&mut stream, Token(id), interest)?;
        Ok(Self {
            stream,
            started: Instant::now(),
            dialled,
            handshake: Some(handshake),
            outbox: greeting,
            id,
            connecting: dialled,
            reader: FrameReader::default(),
            interest,
            write_error: None,
        })
    }

    /// Does all that can be done without waiting.
    pub fn advance(
        &mut self,
        registry: &Registry,
        events: &mut Vec<NetEvent>,
    ) -> Result<(), ConnectionError> {
        let outcome = self.exchange(registry, events);
        // The system reports a reset once. If a write got it, reading sees an orderly end.
        outcome.map_err(|cause| match self.write_error.take() {
            Some(error) if cause.is_hang_up() && error.kind() != io::ErrorKind::BrokenPipe => {
                ConnectionError::Io(error)
            }
            _ => cause,
        })
    }

    fn exchange(
        &mut self,
        registry: &Registry,
        events: &mut Vec<NetEvent>,
    ) -> Result<(), ConnectionError> {
        if self.connecting {
            if let Some(error) = self.stream.take_error()? {
                return Err(error.into());
            }
            let Ok(peer) = self.stream.peer_addr() else {
                return Ok(());
            };
            // Dialling a free local port can connect a socket to itself.
            if peer == self.stream.local_addr()? {
                return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
            }
            self.connecting = false;
        }
        self.flush(registry);
        loop {
            let Some(handshake) = &mut self.handshake else {
                while let Some(frame) = self.reader.read(&mut self.stream, MAX_FRAME)? {
                    events.push(NetEvent::Frame(self.id, frame));
                }
                return Ok(());
            };
            let Some(frame) = self.reader.read(&mut self.stream, MAX_HANDSHAKE_FRAME)? else {
                return Ok(());
            };
            let outcome = handshake.step(&frame, &mut self.outbox);
            // Not sooner, since the connection is only now known to be up.
            let _ = self.stream.set_nodelay(true);
            self.flush(registry);
            if let Some(purpose) = outcome.map_err(ConnectionError::Rejected)? {
                self.handshake = None;
                let carries_frames = !matches!(purpose, Purpose::Data(_));
                events.push(NetEvent::Opened(self.id, purpose));
                if !carries_frames {
                    return Ok(());
                }
            }
        }
    }

    pub fn send(&mut self, frame: &[u8], registry: &Registry) {
        frame::append(frame, &mut self.outbox);
        self.flush(registry);
    }

    fn flush(&mut self, registry: &Registry) {
        while !self.outbox.is_empty() {
            match attempt(|| self.stream.write(&self.outbox)) {
                Ok(0) => break,
                Ok(count) => drop(self.outbox.drain(..count)),
                // Reading reports the failure, after whatever the peer said before it.
                Err(error) => {
                    self.write_error.get_or_insert(error);
                    self.outbox.clear();
                }
            }
        }
        let wanted = interest(!self.outbox.is_empty());
        let token = Token(self.id);
        if wanted != self.interest && registry.reregister(&mut self.stream, token, wanted).is_ok() {
            self.interest = wanted;
        }
    }
}

fn interest(writing: bool) -> Interest {
    match writing {
        true => Interest::READABLE | Interest::WRITABLE,
        false => Interest::READABLE,
    }
}
