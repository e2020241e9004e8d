//! A link through shared memory: one ring buffer in each direction.
//!
//! The pair's TCP connection stays open as a doorbell. A byte on it (a bell) wakes a peer that has
//! said it is asleep, and its closing shows that the peer is gone.

use std::{
    io, ptr, slice,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
};

use mio::Registry;

use super::{Link, MAX_PEEK, Segment, Wants, segment::TOKEN_BYTES};

/// Bytes handed over at a time, so that the reader works on one piece while the next is written.
const PIECE: usize = 32 << 10;
/// The token and both rings' counters come before the data.
const PREAMBLE: usize = 4096;

/// A cache line of its own, and the one that is prefetched with it.
#[repr(C, align(128))]
struct CacheLine<T>(T);

#[repr(C)]
struct Counters {
    written: CacheLine<AtomicU64>,
    read: CacheLine<AtomicU64>,
    reader_asleep: CacheLine<AtomicU32>,
    writer_asleep: CacheLine<AtomicU32>,
}

#[repr(C)]
struct Preamble {
    token: CacheLine<[u8; TOKEN_BYTES]>,
    rings: [Counters; 2],
}

const _: () = assert!(size_of::<Preamble>() <= PREAMBLE);

pub(crate) struct SharedLink {
    segment: Segment,
    doorbell: Box<dyn Link>,
    capacity: usize,
    /// The ring that this end writes. It reads the other.
    side: usize,
    written: u64,
    read: u64,
    /// The peer's counters as last seen, which spares a cache miss while they leave room to work.
    peer_written: u64,
    peer_read: u64,
    peer_gone: bool,
    /// Joins the two parts of a value that straddles the end of the ring.
    seam: [u8; MAX_PEEK],
}

impl SharedLink {
    /// The length of a segment whose rings each hold `capacity` bytes, a power of two.
    pub fn segment_length(capacity: usize) -> usize {
        PREAMBLE + 2 * capacity
    }

    pub fn new(mut segment: Segment, created_here: bool, doorbell: Box<dyn Link>) -> Self {
        segment.seal();
        Self {
            capacity: (segment.len() - PREAMBLE) / 2,
            segment,
            doorbell,
            side: usize::from(created_here),
            written: 0,
            read: 0,
            peer_written: 0,
            peer_read: 0,
            peer_gone: false,
            seam: [0; MAX_PEEK],
        }
    }

    fn counters(&self, ring: usize) -> &Counters {
        // SAFETY: the segment is page-aligned, longer than a preamble and mapped while `self`
        // lives. Any bits are valid counters, and both processes access them atomically.
        unsafe { &(*self.segment.base().cast::<Preamble>()).rings[ring] }
    }

    /// Where byte number `position` of a ring lies, and how many bytes follow before the ring wraps.
    fn locate(&self, ring: usize, position: u64) -> (*mut u8, usize) {
        let offset = position as usize & (self.capacity - 1);
        let from_base = PREAMBLE + ring * self.capacity + offset;
        let address = self.segment.base().wrapping_add(from_base);
        (address, self.capacity - offset)
    }

    /// Bytes between two counters, whatever the peer may have written in its own.
    fn distance(&self, written: u64, read: u64) -> usize {
        written.wrapping_sub(read).min(self.capacity as u64) as usize
    }

    fn append(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (address, until_wrap) = self.locate(self.side, self.written);
            let (now, later) = bytes.split_at(bytes.len().min(until_wrap));
            // SAFETY: the range is inside the ring, and `send` saw that the peer has read past it.
            unsafe { ptr::copy_nonoverlapping(now.as_ptr(), address, now.len()) };
            self.written += now.len() as u64;
            bytes = later;
        }
    }

    fn ring_bell(&mut self) {
        // If this fails the peer is gone, or has unread bells enough to wake it.
        let _ = self.doorbell.send(&[], &[0]);
    }

    fn drain_bells(&mut self) -> io::Result<()> {
        while self.doorbell.receive(&mut [0; 64])? > 0 {}
        Ok(())
    }

    fn stalled<T>(&self, nothing: T) -> io::Result<T> {
        match self.peer_gone {
            true => Err(io::ErrorKind::UnexpectedEof.into()),
            false => Ok(nothing),
        }
    }
}

fn take_flag(asleep: &CacheLine<AtomicU32>) -> bool {
    asleep.0.load(SeqCst) != 0 && asleep.0.swap(0, SeqCst) != 0
}

impl Link for SharedLink {
    fn send(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        let wanted = head.len() + body.len().min(PIECE);
        if self.capacity - self.distance(self.written, self.peer_read) < wanted {
            self.peer_read = self.counters(self.side).read.0.load(SeqCst);
        }
        let count = wanted.min(self.capacity - self.distance(self.written, self.peer_read));
        if count == 0 {
            return self.stalled(0);
        }
        let of_head = count.min(head.len());
        self.append(&head[..of_head]);
        self.append(&body[..count - of_head]);
        let counters = self.counters(self.side);
        counters.written.0.store(self.written, SeqCst);
        if take_flag(&counters.reader_asleep) {
            self.ring_bell();
        }
        Ok(count)
    }

    fn peek(&mut self, least: usize) -> io::Result<&[u8]> {
        let ring = 1 - self.side;
        if self.distance(self.peer_written, self.read) < least {
            self.peer_written = self.counters(ring).written.0.load(SeqCst);
        }
        let arrived = self.distance(self.peer_written, self.read);
        if arrived < least {
            return self.stalled(&[]);
        }
        let (address, until_wrap) = self.locate(ring, self.read);
        if until_wrap >= least {
            let count = arrived.min(until_wrap).min(PIECE);
            // SAFETY: the range is inside the ring. The peer has finished writing it, and leaves
            // it alone until `consume`, which cannot be called while the slice is borrowed.
            return Ok(unsafe { slice::from_raw_parts(address, count) });
        }
        for index in 0..least {
            // SAFETY: as above, a byte at a time.
            self.seam[index] = unsafe { *self.locate(ring, self.read + index as u64).0 };
        }
        Ok(&self.seam[..least])
    }

    fn consume(&mut self, count: usize) {
        self.read += count as u64;
        let counters = self.counters(1 - self.side);
        counters.read.0.store(self.read, SeqCst);
        if take_flag(&counters.writer_asleep) {
            self.ring_bell();
        }
    }

    fn arm(&mut self, registry: &Registry, wants: Wants) -> io::Result<()> {
        let (data, space, due) = (true, false, 0);
        self.doorbell.arm(registry, Wants { data, space, due })?;
        // Before raising the flags: draining after could swallow the one bell that the peer rings
        // for them.
        self.peer_gone |= self.drain_bells().is_err();
        if wants.data {
            let incoming = self.counters(1 - self.side);
            incoming.reader_asleep.0.store(1, SeqCst);
        }
        if wants.space {
            self.counters(self.side).writer_asleep.0.store(1, SeqCst);
        }
        Ok(())
    }
}
