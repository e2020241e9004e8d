//! The control connections: which member each leads to, and which to dial or give up.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{Member, MemberId, View, message::Packet};
use crate::net::{ConnectionError, ConnectionId, Endpoint, Purpose, frame};

const REDIAL_DELAY: Duration = Duration::from_millis(20);
/// How long a released connection is kept for its other end to read the last frames and close it.
const LINGER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
enum PeerState {
    Dialling,
    Open,
    Released(Instant),
}

/// How a connection ended without a release.
pub(super) enum Disconnect {
    Closed,
    Reset,
    Refused,
}

struct Peer {
    id: MemberId,
    dialled: bool,
    state: PeerState,
}

#[derive(Default)]
pub(super) struct Peers {
    connections: BTreeMap<ConnectionId, Peer>,
    /// Members not to dial again before this time.
    redial_after: BTreeMap<MemberId, Instant>,
}

impl Peers {
    pub fn member_on(&self, connection: ConnectionId) -> Option<MemberId> {
        self.connections.get(&connection).map(|peer| peer.id)
    }

    /// Gives the member at the other end. `dialler` counts only if this end did not dial.
    pub fn opened(&mut self, connection: ConnectionId, dialler: MemberId) -> MemberId {
        let peer = self.connections.entry(connection).or_insert(Peer {
            id: dialler,
            dialled: false,
            state: PeerState::Open,
        });
        peer.state = PeerState::Open;
        peer.id
    }

    /// Gives the member at the other end, if the way the connection ended suggests that it is gone.
    pub fn closed(
        &mut self,
        connection: ConnectionId,
        error: &ConnectionError,
    ) -> Option<(MemberId, Disconnect)> {
        let peer = self.forget(connection)?;
        let disconnect = match peer.state {
            PeerState::Dialling if error.proves_absence() => Disconnect::Refused,
            PeerState::Open if error.is_hang_up() => Disconnect::Closed,
            PeerState::Open if error.is_reset() => Disconnect::Reset,
            _ => return None,
        };
        Some((peer.id, disconnect))
    }

    /// The other end has released the connection, and waits for this end to close it.
    pub fn released(&mut self, connection: ConnectionId, endpoint: &mut Endpoint) {
        self.forget(connection);
        endpoint.close(connection);
    }

    fn forget(&mut self, connection: ConnectionId) -> Option<Peer> {
        let peer = self.connections.remove(&connection)?;
        self.redial_after
            .insert(peer.id, Instant::now() + REDIAL_DELAY);
        Some(peer)
    }

    /// Sends on every open connection to one member, or to all.
    pub fn send(&self, to: Option<MemberId>, packet: &Packet, endpoint: &mut Endpoint) {
        let frame = frame::encode(packet);
        for (&connection, peer) in &self.connections {
            if peer.state == PeerState::Open && to.is_none_or(|id| id == peer.id) {
                endpoint.send(connection, &frame);
            }
        }
    }

    /// Dials the wanted members and lets go of others that this end dialled. Says whether all the
    /// wanted are connected.
    pub fn maintain(&mut self, wanted: &[&Member], endpoint: &mut Endpoint) -> bool {
        let now = Instant::now();
        self.redial_after.retain(|_, until| *until > now);
        // A dial in progress is left to finish: hanging up on it would look like a death.
        let unwanted = |peer: &Peer| peer.dialled && wanted.iter().all(|m| m.id != peer.id);
        self.release_if(endpoint, unwanted);
        self.connections.retain(|&connection, peer| {
            let expired = matches!(peer.state, PeerState::Released(since) if now > since + LINGER);
            if expired {
                endpoint.close(connection);
            }
            !expired
        });
        let mut all_open = true;
        for member in wanted {
            let mut own = self
                .connections
                .values()
                .filter(|p| p.dialled && p.id == member.id);
            let state = own.find(|p| !matches!(p.state, PeerState::Released(_)));
            let state = state.map(|peer| peer.state);
            all_open &= state == Some(PeerState::Open);
            if state.is_none() && !self.redial_after.contains_key(&member.id) {
                let purpose = Purpose::Control(endpoint.credentials.id);
                let peer = Peer {
                    id: member.id,
                    dialled: true,
                    state: PeerState::Dialling,
                };
                let connection = endpoint.dial(member.address, Some(member.id), purpose);
                self.connections.insert(connection, peer);
            }
        }
        all_open
    }

    pub fn release_outsiders(&mut self, view: &View, endpoint: &mut Endpoint) {
        self.release_if(endpoint, |peer| view.rank_of(peer.id).is_none());
    }

    pub fn release_all(&mut self, endpoint: &mut Endpoint) {
        self.release_if(endpoint, |_| true);
    }

    fn release_if(&mut self, endpoint: &mut Endpoint, condition: impl Fn(&Peer) -> bool) {
        for (&connection, peer) in &mut self.connections {
            if peer.state == PeerState::Open && condition(peer) {
                endpoint.send(connection, &frame::encode(&Packet::Release));
                peer.state = PeerState::Released(Instant::now());
            }
        }
    }

    /// When it is worth calling [`Self::maintain`] again, if sooner than usual.
    pub fn next_redial(&self) -> Option<Duration> {
        (!self.redial_after.is_empty()).then_some(REDIAL_DELAY)
    }

    pub fn members(&self) -> impl Iterator<Item = MemberId> {
        self.connections.values().map(|peer| peer.id)
    }
}
