//! How two ends prove to each other that they know the job's secret, without sending it.
//!
//! ```text
//! dialler:  magic, version, nonce
//! listener: magic, version, nonce
//! dialler:  proof, request
//! listener: proof, member id, revision    (an empty frame if the dialler's proof is wrong)
//! ```
//!
//! The dialler proves itself first, so a stranger who connects gets nothing to guess the secret
//! from.

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Serialize};

use super::frame;
use crate::{
    GroupConfig,
    control::{JoinRequest, MemberId},
};

const MAGIC: &[u8; 8] = b"burn-ddp";
/// Changes with the greeting and the proofs.
pub(crate) const VERSION: u16 = 1;
/// Changes with anything else on the wire, the algorithms' tuning included.
const REVISION: u16 = 5;

pub(crate) type Nonce = [u8; 32];

/// Names a data link among all that a process accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct LinkKey {
    pub generation: u64,
    pub channel: u64,
    /// The dialler's rank in the channel.
    pub from: usize,
    /// Whether it is for send and receive rather than collectives.
    pub direct: bool,
}

/// What a connection is for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// A process asks to become a member.
    Join(JoinRequest),
    /// A member tells whoever holds the master address that the job is running, and where.
    Announce(SocketAddr),
    /// Heartbeats and membership messages, from this member.
    Control(MemberId),
    Data(LinkKey),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Request {
    /// The member that the dialler means to reach, since ports get reused.
    target: Option<MemberId>,
    purpose: Purpose,
}

#[derive(Clone, Copy)]
pub(crate) struct Credentials {
    key: [u8; 32],
    pub id: MemberId,
}

impl Credentials {
    pub fn new(config: &GroupConfig, id: MemberId) -> Self {
        let secret = config.secret.as_ref().map_or("", |secret| &secret.0);
        let material = frame::encode(&(&config.job_id, secret));
        let key = blake3::derive_key("burn-ddp-gloo handshake key", &material);
        Self { key, id }
    }
}

/// Why the other end is not who it should be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rejection {
    NotOurProtocol,
    Version(u16),
    Revision,
    OtherJob,
    OtherMember,
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotOurProtocol => f.write_str("it does not speak burn-ddp's protocol"),
            Self::Version(theirs) => write!(
                f,
                "it speaks version {theirs} of the protocol and this process version {VERSION}; \
                 build every rank with the same release"
            ),
            Self::Revision => f.write_str(
                "it is of another release of burn-ddp; build every rank with the same release",
            ),
            Self::OtherJob => f.write_str(
                "it belongs to another job or has another secret; set the same BURN_DDP_SECRET on \
                 every rank, and give each job its own MASTER_PORT",
            ),
            Self::OtherMember => f.write_str("another process has taken over its port"),
        }
    }
}

/// One end of the handshake. It takes frames in and gives frames out.
pub(crate) struct Handshake {
    credentials: Credentials,
    nonce: Nonce,
    peer_nonce: Option<Nonce>,
    /// Set at the dialling end.
    request: Option<Request>,
}

impl Handshake {
    pub fn listening(credentials: Credentials, nonce: Nonce) -> Self {
        Self {
            credentials,
            nonce,
            peer_nonce: None,
            request: None,
        }
    }

    /// Also writes the first frame to `out`.
    pub fn dialling(
        credentials: Credentials,
        nonce: Nonce,
        (target, purpose): (Option<MemberId>, Purpose),
        out: &mut Vec<u8>,
    ) -> Self {
        let mut handshake = Self::listening(credentials, nonce);
        handshake.request = Some(Request { target, purpose });
        handshake.greet(out);
        handshake
    }

    pub fn has_greeted(&self) -> bool {
        self.peer_nonce.is_some()
    }

    /// Takes the peer's next frame and writes the answer, which is worth sending even on an error.
    /// Gives the connection's purpose once the peer has proved itself.
    pub fn step(&mut self, input: &[u8], out: &mut Vec<u8>) -> Result<Option<Purpose>, Rejection> {
        let Some(peer_nonce) = self.peer_nonce else {
            return self.read_greeting(input, out).map(|()| None);
        };
        let body = self.verify(&peer_nonce, input);
        let (wanted, found, purpose) = match &self.request {
            Some(request) => {
                let Some((id, REVISION)) = frame::decode(body.ok_or(Rejection::OtherJob)?) else {
                    return Err(Rejection::Revision);
                };
                (request.target, id, request.purpose.clone())
            }
            None => {
                let Some(body) = body else {
                    frame::append(&[], out);
                    return Err(Rejection::OtherJob);
                };
                let request: Request = frame::decode(body).ok_or(Rejection::NotOurProtocol)?;
                let answer = (self.credentials.id, REVISION);
                self.prove(&peer_nonce, &frame::encode(&answer), out);
                (request.target, self.credentials.id, request.purpose)
            }
        };
        match wanted {
            Some(wanted) if wanted != found => Err(Rejection::OtherMember),
            _ => Ok(Some(purpose)),
        }
    }

    fn greet(&self, out: &mut Vec<u8>) {
        let greeting = [&MAGIC[..], &VERSION.to_le_bytes(), &self.nonce].concat();
        frame::append(&greeting, out);
    }

    fn read_greeting(&mut self, input: &[u8], out: &mut Vec<u8>) -> Result<(), Rejection> {
        let rest = input
            .strip_prefix(MAGIC)
            .and_then(<[u8]>::split_first_chunk);
        let (version, nonce) = rest.ok_or(Rejection::NotOurProtocol)?;
        if self.request.is_none() {
            self.greet(out);
        }
        match u16::from_le_bytes(*version) {
            VERSION => {}
            other => return Err(Rejection::Version(other)),
        }
        let nonce: Nonce = nonce.try_into().map_err(|_| Rejection::NotOurProtocol)?;
        self.peer_nonce = Some(nonce);
        if let Some(request) = &self.request {
            self.prove(&nonce, &frame::encode(request), out);
        }
        Ok(())
    }

    /// The role keeps a proof from being reflected, and the nonces from being replayed.
    fn proof(&self, by_dialler: bool, nonces: [&Nonce; 2], body: &[u8]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.credentials.key);
        hasher.update(&[u8::from(by_dialler)]);
        hasher.update(nonces[0]).update(nonces[1]).update(body);
        hasher.finalize()
    }

    fn prove(&self, peer_nonce: &Nonce, body: &[u8], out: &mut Vec<u8>) {
        let proof = self.proof(self.request.is_some(), [&self.nonce, peer_nonce], body);
        frame::append(&[proof.as_bytes(), body].concat(), out);
    }

    fn verify<'a>(&self, peer_nonce: &Nonce, input: &'a [u8]) -> Option<&'a [u8]> {
        let (proof, body) = input.split_first_chunk::<32>()?;
        // Comparing a `blake3::Hash` takes constant time.
        let expected = self.proof(self.request.is_none(), [peer_nonce, &self.nonce], body);
        (expected == *proof).then_some(body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_of_another_release_is_named() {
        let credentials = Credentials {
            key: [0; 32],
            id: 7,
        };
        let other_answers = [frame::encode(&7_u64), frame::encode(&(7_u64, REVISION + 1))];
        for answer in other_answers {
            let (wish, mut out) = ((None, Purpose::Control(7)), Vec::new());
            let mut dialler = Handshake::dialling(credentials, [1; 32], wish, &mut out);
            dialler.peer_nonce = Some([2; 32]);
            out.clear();
            Handshake::listening(credentials, [2; 32]).prove(&[1; 32], &answer, &mut out);
            assert_eq!(
                dialler.step(&out[4..], &mut Vec::new()),
                Err(Rejection::Revision)
            );
        }
    }
}
