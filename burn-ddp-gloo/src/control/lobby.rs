//! Processes that ask to join a group that is already running.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::{Admission, Application, MAX_HOST_NAME, Member, View, membership::Membership};
use crate::net::{Line, Switchboard, frame};

/// A joiner that has not asked for news for this long may be frozen, and is passed over.
const STALE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Lobby {
    waiting: BTreeMap<Line, (Member, Instant)>,
}

impl Lobby {
    /// The answer to an application, if it is not to wait here.
    fn verdict(application: &Application, group: &Membership, elastic: bool) -> Option<Admission> {
        let Application { rank, member, .. } = application;
        if elastic && application.min_ranks.is_some() && member.host.len() <= MAX_HOST_NAME {
            return None;
        }
        if group.view.rank_of(member.id).is_some() {
            return None;
        }
        if group.status.gone.contains_key(rank) || group.status.failure.is_some() {
            return Some(Admission::Later);
        }
        Some(Admission::Taken(format!(
            "a job of {} ranks is already running at this address, so rank {rank} of {} on {} is a \
             duplicate or belongs elsewhere. Give each process its own RANK and each job its own \
             MASTER_PORT, or set BURN_DDP_MIN_RANKS on every rank to let processes join late",
            group.view.members.len(),
            application.world_size,
            member.host,
        )))
    }

    pub fn arrive(
        &mut self,
        (line, application): (Line, Application),
        (group, elastic): (&Membership, bool),
        board: &mut Switchboard,
    ) {
        let verdict = Self::verdict(&application, group, elastic);
        let mut member = application.member;
        make_reachable(&mut member, board.peer_address(line), &group.view);
        if let Some(answer) = verdict.or_else(|| refuse_if_out_of_reach(&member, &group.view)) {
            return board.send(line, &frame::encode(&answer));
        }
        // A joiner that called again has given up its earlier line.
        self.waiting.retain(|_, (other, _)| other.id != member.id);
        self.waiting.insert(line, (member, Instant::now()));
        self.asked(line, board);
    }

    pub fn asked(&mut self, line: Line, board: &mut Switchboard) {
        if let Some((_, heard)) = self.waiting.get_mut(&line) {
            *heard = Instant::now();
            let reason = "the job is running, and has not regrouped to take this process in";
            board.send(line, &frame::encode(&Admission::Wait(reason.into())));
        }
    }

    pub fn closed(&mut self, line: Line) {
        self.waiting.remove(&line);
    }

    /// Starts those who are now members, and sends the rest to the coordinator if that is not here.
    pub fn dispatch(&mut self, group: &Membership, board: &mut Switchboard) {
        self.waiting.retain(|&line, (member, _)| {
            let answer = match group.coordinator() {
                _ if group.view.rank_of(member.id).is_some() => {
                    Admission::Start(View::clone(&group.view))
                }
                coordinator if coordinator == group.rank => return true,
                coordinator => Admission::Redirect(group.view.members[coordinator].address),
            };
            board.send(line, &frame::encode(&answer));
            false
        });
    }

    pub fn joiners(&self) -> Vec<Member> {
        let awake = self.waiting.values().filter(|(_, at)| at.elapsed() < STALE);
        awake.map(|(member, _)| member.clone()).collect()
    }
}

/// A joiner that knows its host by a loopback address takes the one that it called from, or else
/// that of its host's other members.
fn make_reachable(joiner: &mut Member, called_from: Option<SocketAddr>, view: &View) {
    let neighbours = view
        .members
        .iter()
        .filter(|m| m.host_key == joiner.host_key);
    let mut known = called_from.into_iter().chain(neighbours.map(|m| m.address));
    if let Some(public) = known.find(|address| !address.ip().is_loopback())
        && joiner.address.ip().is_loopback()
    {
        joiner.address.set_ip(public.ip());
    }
}

/// Turns away a joiner that would dial its own host for the members, and take them for dead.
fn refuse_if_out_of_reach(joiner: &Member, view: &View) -> Option<Admission> {
    let is_hidden = |m: &Member| m.address.ip().is_loopback() && m.host_key != joiner.host_key;
    let rank = view.members.iter().position(is_hidden)?;
    (!joiner.address.ip().is_loopback()).then(|| {
        Admission::Refused(format!(
            "{} is only known by a loopback address, which {} cannot reach. To take in other \
             hosts later, start the job with an IP address in MASTER_ADDR",
            view.name(rank),
            joiner.host
        ))
    })
}
