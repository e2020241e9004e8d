//! Control connections in memory, which open, end and are released as the real ones do.

use std::collections::VecDeque;

use fastrand::Rng;

use crate::control::{
    MemberId,
    membership::{Input, Output},
    message::Message,
};

enum Item {
    Call,
    Answer,
    Refusal,
    Message(Message),
    Release,
    HangUp,
    Reset,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Opening,
    Open,
    Released,
    Closed,
}

struct End {
    owner: MemberId,
    stage: Stage,
    inbox: VecDeque<Item>,
}

/// The ends of one connection are neighbours, the dialler's first: `end ^ 1` is the other.
#[derive(Default)]
pub struct Connections(Vec<End>);

impl Connections {
    /// The ends that have something to read, each with its owner and the sender.
    pub fn pending(&self) -> impl Iterator<Item = (usize, MemberId, MemberId)> {
        let ends = (0..self.0.len()).filter(|&end| !self.0[end].inbox.is_empty());
        ends.map(|end| (end, self.0[end].owner, self.0[end ^ 1].owner))
    }

    /// Reads the next item at `end`, and gives what its owner makes of it.
    pub fn deliver(&mut self, end: usize, is_listening: bool) -> Option<Input> {
        let (stage, sender) = (self.0[end].stage, self.0[end ^ 1].owner);
        let (next, reply, input) = match self.0[end].inbox.pop_front()? {
            Item::Call if !is_listening => (Stage::Closed, Some(Item::Refusal), None),
            _ if stage == Stage::Closed => (stage, None, None),
            Item::Call => (Stage::Open, Some(Item::Answer), Some(Input::Linked(sender))),
            Item::Answer => (Stage::Open, None, Some(Input::Linked(sender))),
            Item::Refusal => (Stage::Closed, None, Some(Input::Closed(sender))),
            Item::Message(message) => (stage, None, Some(Input::Received(sender, message))),
            Item::Release => (Stage::Closed, Some(Item::HangUp), None),
            Item::HangUp => {
                let input = (stage == Stage::Open).then_some(Input::Closed(sender));
                (Stage::Closed, None, input)
            }
            Item::Reset => {
                let input = (stage == Stage::Open).then_some(Input::Reset(sender));
                (Stage::Closed, None, input)
            }
        };
        self.0[end].stage = next;
        self.0[end ^ 1].inbox.extend(reply);
        if (self.0[end].stage, self.0[end ^ 1].stage) == (Stage::Closed, Stage::Closed) {
            self.0.drain(end & !1..=end | 1);
        }
        input
    }

    fn open_ends(&self, owner: MemberId) -> Vec<usize> {
        let is_open = |&end: &usize| self.0[end].owner == owner && self.0[end].stage == Stage::Open;
        (0..self.0.len()).filter(is_open).collect()
    }

    pub fn send(&mut self, from: MemberId, (to, message): Output) {
        for end in self.open_ends(from) {
            let other = &mut self.0[end ^ 1];
            if to.is_none_or(|to| to == other.owner) {
                other.inbox.push_back(Item::Message(message.clone()));
            }
        }
    }

    /// Releases connections by the other end's owner, and by whether this end dialled.
    pub fn release(&mut self, owner: MemberId, condition: impl Fn(MemberId, bool) -> bool) {
        for end in self.open_ends(owner) {
            if condition(self.0[end ^ 1].owner, end % 2 == 0) {
                self.0[end].stage = Stage::Released;
                self.0[end ^ 1].inbox.push_back(Item::Release);
            }
        }
    }

    pub fn dial_unless_linked(&mut self, from: MemberId, to: MemberId) {
        let is_linked = self.0.chunks(2).any(|connection| {
            (connection[0].owner, connection[1].owner) == (from, to)
                && matches!(connection[0].stage, Stage::Opening | Stage::Open)
        });
        if !is_linked {
            let end = |owner, inbox| End {
                owner,
                stage: Stage::Opening,
                inbox,
            };
            self.0.push(end(from, VecDeque::new()));
            self.0.push(end(to, [Item::Call].into()));
        }
    }

    /// The network resets a process's open connections at both ends, and what was on its way is
    /// lost.
    pub fn reset(&mut self, owner: MemberId) {
        for end in self.open_ends(owner) {
            self.0[end].inbox = [Item::Reset].into();
            self.0[end ^ 1].inbox = [Item::Reset].into();
        }
    }

    /// A process has ended. Its last messages may have reached some peers and not others.
    pub fn hang_up(&mut self, owner: MemberId, rng: &mut Rng) {
        for end in 0..self.0.len() {
            if self.0[end].owner == owner && self.0[end].stage != Stage::Closed {
                self.0[end].stage = Stage::Closed;
                let inbox = &mut self.0[end ^ 1].inbox;
                inbox.truncate(rng.usize(..=inbox.len()));
                inbox.push_back(Item::HangUp);
            }
        }
    }
}
