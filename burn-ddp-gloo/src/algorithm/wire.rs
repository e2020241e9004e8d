//! The two ways of moving a buffer over links, from which every algorithm is built: a transfer with
//! one peer, and a relay from one peer to another.
//!
//! Both send and receive at once, and reduce bytes where they arrive, without an extra copy.

use std::{io, ops::Range};

use crate::{
    Error,
    call::Header,
    link::{Link, Links},
    reduce::{RankCounts, ReduceKernel},
};

/// Why a transfer ended early.
#[derive(Debug)]
pub(crate) enum Stop {
    /// The link to this rank broke. The control plane knows whose fault it is.
    Broken(usize),
    /// That rank is in a different call, which has this header.
    Mismatch(usize, Header),
    /// The generation has failed.
    GenerationFailed,
    /// Something failed on this rank alone.
    Local(Error),
}

/// The ranks that a transfer cannot go on without.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocked {
    pub sending_to: Option<usize>,
    pub receiving_from: Option<usize>,
    /// Bytes that will arrive even if this rank takes none of them meanwhile.
    pub due: usize,
}

/// How a transfer passes the time when no link is ready.
pub(crate) trait Wait {
    /// Returns when it is worth trying again, which may be at once.
    fn idle(&mut self, links: &mut Links, blocked: Blocked) -> Result<(), Stop>;

    fn progressed(&mut self);
}

/// What to do with bytes that arrive.
#[derive(Clone, Copy)]
pub(crate) enum Merge {
    Replace,
    Reduce(ReduceKernel, RankCounts),
}

/// A part of the buffer to send, and the incoming piece that has to fill it first.
pub(crate) struct Outgoing {
    pub range: Range<usize>,
    pub after: Option<usize>,
}

/// A sequence of pieces, of which the first `index` and `offset` bytes of the next are done.
#[derive(Default)]
struct Cursor {
    index: usize,
    offset: usize,
}

/// One call's view of the links.
pub(crate) struct Wire<'a> {
    pub links: &'a mut Links,
    pub wait: &'a mut dyn Wait,
    pub header: Header,
    /// Payload bytes sent so far.
    pub sent: u64,
}

impl Wire<'_> {
    fn on_link<R>(
        &mut self,
        peer: usize,
        action: impl FnOnce(&mut dyn Link) -> io::Result<R>,
    ) -> Result<R, Stop> {
        let link = self.links[peer].as_deref_mut();
        let result = link.and_then(|link| action(link).ok());
        result.ok_or(Stop::Broken(peer))
    }

    fn pause(&mut self, moved: bool, blocked: Blocked) -> Result<(), Stop> {
        if moved {
            self.wait.progressed();
            return Ok(());
        }
        self.wait.idle(self.links, blocked)
    }

    /// Sends more of the header and `data`, of which `done` bytes have gone, and returns how many.
    fn push(&mut self, peer: usize, done: usize, data: &[u8]) -> Result<usize, Stop> {
        let header = self.header;
        let head = header.get(done..).unwrap_or_default();
        let body = &data[done.saturating_sub(header.len())..];
        let count = self.on_link(peer, |link| link.send(head, body))?;
        self.sent += count.saturating_sub(head.len()) as u64;
        Ok(count)
    }

    /// Whether the peer's header has arrived. It is an error if it differs from ours.
    fn check_header(&mut self, peer: usize) -> Result<bool, Stop> {
        let theirs = self.on_link(peer, |link| {
            let header: Option<Header> = link.peek(size_of::<Header>())?.first_chunk().copied();
            Ok(header.inspect(|header| link.consume(header.len())))
        })?;
        match theirs {
            Some(theirs) if theirs != self.header => Err(Stop::Mismatch(peer, theirs)),
            _ => Ok(theirs.is_some()),
        }
    }

    fn pull(&mut self, peer: usize, into: &mut [u8], merge: Merge) -> Result<usize, Stop> {
        self.on_link(peer, |link| match merge {
            Merge::Replace if !into.is_empty() => link.receive(into),
            Merge::Reduce(kernel, counts) if into.len() >= kernel.width => {
                let arrived = link.peek(kernel.width)?;
                let count = arrived.len().min(into.len()) & !(kernel.width - 1);
                if count > 0 {
                    (kernel.apply)(&mut into[..count], &arrived[..count], counts);
                    link.consume(count);
                }
                Ok(count)
            }
            _ => Ok(0),
        })
    }

    /// Sends the header and `data`.
    pub fn send(&mut self, peer: usize, data: &[u8]) -> Result<(), Stop> {
        self.send_from(peer, 0, data)
    }

    /// Sends `data` alone, to a peer that relays it.
    pub fn send_bare(&mut self, peer: usize, data: &[u8]) -> Result<(), Stop> {
        self.send_from(peer, size_of::<Header>(), data)
    }

    fn send_from(&mut self, peer: usize, mut done: usize, data: &[u8]) -> Result<(), Stop> {
        let blocked = Blocked {
            sending_to: Some(peer),
            receiving_from: None,
            due: 0,
        };
        while done < size_of::<Header>() + data.len() {
            let count = self.push(peer, done, data)?;
            done += count;
            self.pause(count > 0, blocked)?;
        }
        Ok(())
    }

    /// Checks the peer's header and merges its data into `data`.
    pub fn receive(&mut self, peer: usize, data: &mut [u8], merge: Merge) -> Result<(), Stop> {
        self.transfer(peer, data, merge, false)
    }

    /// Sends and receives at once, in place.
    pub fn exchange(&mut self, peer: usize, data: &mut [u8], merge: Merge) -> Result<(), Stop> {
        self.transfer(peer, data, merge, true)
    }

    fn transfer(
        &mut self,
        peer: usize,
        data: &mut [u8],
        merge: Merge,
        also_send: bool,
    ) -> Result<(), Stop> {
        let total = size_of::<Header>() + data.len();
        let mut sent = if also_send { 0 } else { total };
        let (mut agreed, mut received) = (false, 0);
        while sent < total || !agreed || received < data.len() {
            let before = (sent, agreed, received);
            if sent < total {
                sent += self.push(peer, sent, data)?;
            }
            agreed = agreed || self.check_header(peer)?;
            if agreed {
                // Only what has been sent may be overwritten.
                let free = &mut data[received..sent.saturating_sub(size_of::<Header>())];
                received += self.pull(peer, free, merge)?;
            }
            let blocked = Blocked {
                sending_to: (sent < total).then_some(peer),
                receiving_from: Some(peer),
                due: if agreed { data.len() - received } else { 0 },
            };
            self.pause(before != (sent, agreed, received), blocked)?;
        }
        Ok(())
    }

    /// Receives `pieces` parts of `data` from one rank while sending as many to another, passing
    /// each byte on as soon as it is merged. It sends no header: the ranks have agreed already.
    pub fn relay(
        &mut self,
        (from, to): (Option<usize>, Option<usize>),
        data: &mut [u8],
        pieces: usize,
        incoming: impl Fn(usize) -> (Range<usize>, Merge),
        outgoing: impl Fn(usize) -> Outgoing,
    ) -> Result<(), Stop> {
        let start = |peer: Option<usize>| Cursor {
            index: if peer.is_some() { 0 } else { pieces },
            offset: 0,
        };
        let (mut received, mut sent) = (start(from), start(to));
        while received.index < pieces || sent.index < pieces {
            let mut moved = false;
            let mut sending_to = None;
            if let Some(to) = to.filter(|_| sent.index < pieces) {
                let Outgoing { range, after } = outgoing(sent.index);
                let ready = match after {
                    Some(piece) if piece > received.index => 0,
                    Some(piece) if piece == received.index => received.offset,
                    _ => range.len(),
                };
                let mut count = 0;
                if sent.offset < ready {
                    let bytes = &data[range.start + sent.offset..range.start + ready];
                    count = self.on_link(to, |link| link.send(&[], bytes))?;
                    self.sent += count as u64;
                    sending_to = Some(to);
                }
                moved |= sent.advance(count, range.len());
            }
            let receiving_from = from.filter(|_| received.index < pieces);
            let mut due = 0;
            if let Some(from) = receiving_from {
                let (range, merge) = incoming(received.index);
                let rest = &mut data[range.start + received.offset..range.end];
                due = rest.len();
                moved |= received.advance(self.pull(from, rest, merge)?, range.len());
            }
            let blocked = Blocked {
                sending_to,
                receiving_from,
                due,
            };
            self.pause(moved, blocked)?;
        }
        Ok(())
    }

    /// Relays the whole of `data`, as one link in a chain of ranks.
    pub fn relay_all(
        &mut self,
        ends: (Option<usize>, Option<usize>),
        data: &mut [u8],
        merge: Merge,
    ) -> Result<(), Stop> {
        let length = data.len();
        let outgoing = |piece| Outgoing {
            range: 0..length,
            after: Some(piece),
        };
        self.relay(ends, data, 1, |_| (0..length, merge), outgoing)
    }
}

impl Cursor {
    /// Moves on by `count` bytes of a piece of `length`, and says whether anything changed.
    fn advance(&mut self, count: usize, length: usize) -> bool {
        self.offset += count;
        let finished = self.offset == length;
        if finished {
            (self.index, self.offset) = (self.index + 1, 0);
        }
        finished || count > 0
    }
}
