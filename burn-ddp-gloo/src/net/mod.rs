//! Authenticated connections that carry frames: what rendezvous and the control plane run on, and
//! what data links start as.

pub(crate) mod address;
mod connection;
pub(crate) mod frame;
pub(crate) mod handshake;
mod switchboard;
#[cfg(test)]
mod tests;

pub(crate) use connection::Trouble;
pub(crate) use handshake::{Credentials, LinkKey, Purpose};
pub(crate) use switchboard::{Event, Line, Switchboard};
