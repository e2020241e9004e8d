//! The control connections: which member each leads to, and which to dial or give up.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{Member, MemberId, View, message::Packet};
use crate::net::{Line, Purpose, Switchboard, Trouble, frame};

const REDIAL_DELAY: Duration = Duration::from_millis(20);
/// How long a released connection is kept for its other end to read the last words and close it.
const LINGER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Dialling,
    Open,
    Released(Instant),
}

/// How a connection ended without a release.
pub(super) enum Ending {
    Closed,
    Reset,
    Refused,
}

struct Peer {
    id: MemberId,
    dialled: bool,
    stage: Stage,
}

#[derive(Default)]
pub(super) struct Peers {
    lines: BTreeMap<Line, Peer>,
    /// Members not to dial again before this time.
    resting: BTreeMap<MemberId, Instant>,
}

impl Peers {
    pub fn member_on(&self, line: Line) -> Option<MemberId> {
        self.lines.get(&line).map(|peer| peer.id)
    }

    /// Gives the member at the other end. `caller` counts only if this end did not dial.
    pub fn opened(&mut self, line: Line, caller: MemberId) -> MemberId {
        let peer = self.lines.entry(line).or_insert(Peer {
            id: caller,
            dialled: false,
            stage: Stage::Open,
        });
        peer.stage = Stage::Open;
        peer.id
    }

    /// Gives the member at the other end, if the way the connection ended suggests that it is gone.
    pub fn closed(&mut self, line: Line, trouble: &Trouble) -> Option<(MemberId, Ending)> {
        let peer = self.forget(line)?;
        let ending = match peer.stage {
            Stage::Dialling if trouble.proves_absence() => Ending::Refused,
            Stage::Open if trouble.is_hang_up() => Ending::Closed,
            Stage::Open if trouble.is_reset() => Ending::Reset,
            _ => return None,
        };
        Some((peer.id, ending))
    }

    /// The other end has released the connection, and waits for this end to close it.
    pub fn released(&mut self, line: Line, board: &mut Switchboard) {
        self.forget(line);
        board.close(line);
    }

    fn forget(&mut self, line: Line) -> Option<Peer> {
        let peer = self.lines.remove(&line)?;
        self.resting.insert(peer.id, Instant::now() + REDIAL_DELAY);
        Some(peer)
    }

    /// Sends on every open connection to one member, or to all.
    pub fn send(&self, to: Option<MemberId>, packet: &Packet, board: &mut Switchboard) {
        let frame = frame::encode(packet);
        for (&line, peer) in &self.lines {
            if peer.stage == Stage::Open && to.is_none_or(|id| id == peer.id) {
                board.send(line, &frame);
            }
        }
    }

    /// Dials the wanted members and lets go of others that this end dialled. Says whether all the
    /// wanted are connected.
    pub fn maintain(&mut self, wanted: &[&Member], board: &mut Switchboard) -> bool {
        let now = Instant::now();
        self.resting.retain(|_, until| *until > now);
        // A call in progress is let finish: hanging up on it would look like a death.
        let unwanted = |peer: &Peer| peer.dialled && wanted.iter().all(|m| m.id != peer.id);
        self.release_if(board, unwanted);
        self.lines.retain(|&line, peer| {
            let expired = matches!(peer.stage, Stage::Released(since) if now > since + LINGER);
            if expired {
                board.close(line);
            }
            !expired
        });
        let mut all_open = true;
        for member in wanted {
            let mut own = self
                .lines
                .values()
                .filter(|p| p.dialled && p.id == member.id);
            let stage = own.find(|p| !matches!(p.stage, Stage::Released(_)));
            let stage = stage.map(|peer| peer.stage);
            all_open &= stage == Some(Stage::Open);
            if stage.is_none() && !self.resting.contains_key(&member.id) {
                let purpose = Purpose::Control(board.credentials.id);
                let peer = Peer {
                    id: member.id,
                    dialled: true,
                    stage: Stage::Dialling,
                };
                let line = board.dial(member.address, Some(member.id), purpose);
                self.lines.insert(line, peer);
            }
        }
        all_open
    }

    pub fn release_outsiders(&mut self, view: &View, board: &mut Switchboard) {
        self.release_if(board, |peer| view.rank_of(peer.id).is_none());
    }

    pub fn release_all(&mut self, board: &mut Switchboard) {
        self.release_if(board, |_| true);
    }

    fn release_if(&mut self, board: &mut Switchboard, condition: impl Fn(&Peer) -> bool) {
        for (&line, peer) in &mut self.lines {
            if peer.stage == Stage::Open && condition(peer) {
                board.send(line, &frame::encode(&Packet::Release));
                peer.stage = Stage::Released(Instant::now());
            }
        }
    }

    /// When it is worth calling [`Self::maintain`] again, if sooner than usual.
    pub fn next_redial(&self) -> Option<Duration> {
        (!self.resting.is_empty()).then_some(REDIAL_DELAY)
    }

    pub fn members(&self) -> impl Iterator<Item = MemberId> {
        self.lines.values().map(|peer| peer.id)
    }
}
