//! Frames: a little-endian `u32` length, then that many bytes.

use std::io::{self, Read};

use serde::{Serialize, de::DeserializeOwned};

use crate::link::attempt;

/// The longest frame from a peer that has not yet proved itself.
pub(crate) const MAX_HANDSHAKE_FRAME: usize = 512;
/// The longest frame from one that has.
pub(crate) const MAX_FRAME: usize = 1 << 20;

const PREFIX: usize = size_of::<u32>();

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    // Writing plain data to a growing buffer cannot fail, and an empty frame decodes as nothing.
    postcard::to_allocvec(message).unwrap_or_default()
}

pub(crate) fn decode<T: DeserializeOwned>(frame: &[u8]) -> Option<T> {
    let (message, rest) = postcard::take_from_bytes(frame).ok()?;
    rest.is_empty().then_some(message)
}

pub(crate) fn append(frame: &[u8], to: &mut Vec<u8>) {
    to.extend((frame.len() as u32).to_le_bytes());
    to.extend(frame);
}

/// Collects one frame at a time. It never reads past a frame's end, so the stream can be put to
/// another use afterwards.
#[derive(Default)]
pub(crate) struct FrameReader {
    prefix: [u8; PREFIX],
    body: Vec<u8>,
    filled: usize,
}

impl FrameReader {
    /// The next frame, or `None` if the rest of it has not arrived.
    pub fn read(&mut self, stream: &mut impl Read, limit: usize) -> io::Result<Option<Vec<u8>>> {
        loop {
            let rest = match self.filled.checked_sub(PREFIX) {
                None => &mut self.prefix[self.filled..],
                Some(done) => {
                    let length = u32::from_le_bytes(self.prefix) as usize;
                    if length > limit {
                        let text = format!("a frame of {length} bytes, over the limit of {limit}");
                        return Err(io::Error::new(io::ErrorKind::InvalidData, text));
                    }
                    if done == length {
                        self.filled = 0;
                        return Ok(Some(std::mem::take(&mut self.body)));
                    }
                    self.body.resize(length, 0);
                    &mut self.body[done..]
                }
            };
            match attempt(|| stream.read(rest))? {
                0 => return Ok(None),
                count => self.filled += count,
            }
        }
    }
}
