//! Seeded fuzzing of all that a stranger can reach: frames and the handshake.

use std::io::{self, Read};

use fastrand::Rng;

use super::{
    Credentials, Purpose,
    frame::{self, FrameReader, MAX_HANDSHAKE_FRAME},
    handshake::{Handshake, Rejection},
};
use crate::{
    GroupConfig,
    seeds::{for_each_seed, mutate},
};

/// Gives its bytes a few at a time, with pauses, and then ends.
struct Trickle<'a>(&'a [u8], Rng);

impl Read for Trickle<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        assert!(into.len() <= MAX_HANDSHAKE_FRAME, "too much was allocated");
        match self.1.usize(..40).min(into.len()) {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            count => self.0.read(&mut into[..count]),
        }
    }
}

fn read_frames(bytes: &[u8], rng: &mut Rng) -> (Vec<Vec<u8>>, io::ErrorKind) {
    let (mut stream, mut reader) = (Trickle(bytes, rng.fork()), FrameReader::default());
    let mut frames = Vec::new();
    loop {
        match reader.read(&mut stream, MAX_HANDSHAKE_FRAME) {
            Ok(frame) => frames.extend(frame),
            Err(error) => return (frames, error.kind()),
        }
    }
}

fn join(frames: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames.iter().for_each(|f| frame::append(f, &mut bytes));
    bytes
}

#[test]
fn frames_survive_any_splitting_and_damage_stays_within_the_limit() {
    for_each_seed(5000, |rng| {
        let lengths = [0, 1, 5, 42, MAX_HANDSHAKE_FRAME];
        let frame = |_| vec![rng.u8(..); lengths[rng.usize(..lengths.len())]];
        let frames: Vec<_> = (0..3).map(frame).collect();
        let bytes = join(&frames);
        assert_eq!(read_frames(&bytes, rng).0, frames);
        let damaged = mutate(&bytes, rng);
        assert!(damaged.starts_with(&join(&read_frames(&damaged, rng).0)));
    });
}

#[test]
fn a_length_over_the_limit_is_refused_before_its_frame_arrives() {
    for length in [MAX_HANDSHAKE_FRAME as u32 + 1, u32::MAX] {
        let outcome = read_frames(&length.to_le_bytes(), &mut Rng::with_seed(0));
        assert_eq!(outcome, (vec![], io::ErrorKind::InvalidData));
    }
}

type Outcome = Result<Option<Purpose>, Rejection>;

const OPENED: Outcome = Ok(Some(Purpose::Control(1)));

/// Runs a handshake in which `meddle` sees the four flights in turn. Gives the listener's outcome
/// and the dialler's.
fn shake(
    secrets: [&str; 2],
    rng: &mut Rng,
    mut meddle: impl FnMut(usize, Vec<u8>) -> Vec<u8>,
) -> [Outcome; 2] {
    let credentials = |id: usize| {
        let config = GroupConfig::single().with_secret(secrets[id]);
        Credentials::new(&config, id as u64)
    };
    let nonces = [(); 2].map(|()| bytemuck::cast([rng.u128(..), rng.u128(..)]));
    let (request, mut flight) = ((Some(0), Purpose::Control(1)), Vec::new());
    let mut ends = [
        Handshake::listening(credentials(0), nonces[0]),
        Handshake::dialling(credentials(1), nonces[1], request, &mut flight),
    ];
    let mut outcomes = [Ok(None), Ok(None)];
    for turn in 0..4 {
        let arrived = meddle(turn, std::mem::take(&mut flight));
        for frame in read_frames(&arrived, rng).0 {
            if outcomes[turn % 2] == Ok(None) {
                outcomes[turn % 2] = ends[turn % 2].step(&frame, &mut flight);
            }
        }
    }
    outcomes
}

#[test]
fn a_damaged_handshake_never_opens() {
    for_each_seed(5000, |rng| {
        let (target, mut damage, mut is_intact) = (rng.usize(..4), rng.fork(), true);
        let outcomes = shake(["secret"; 2], rng, |turn, flight| {
            if turn != target {
                return flight;
            }
            let damaged = mutate(&flight, &mut damage);
            is_intact = damaged.starts_with(&flight);
            damaged
        });
        // The listener is done before the last flight.
        assert!(is_intact || (outcomes[1] != OPENED && (target == 3 || outcomes[0] != OPENED)));
    });
}

#[test]
fn a_proof_cannot_be_guessed_replayed_or_reflected() {
    let (rng, mut recorded) = (&mut Rng::with_seed(0), Vec::new());
    let record = |_, flight: Vec<u8>| {
        recorded.push(flight.clone());
        flight
    };
    assert_eq!(shake(["secret"; 2], rng, record), [OPENED; 2]);

    const REFUSED: Outcome = Err(Rejection::OtherJob);
    let guessed = shake(["secret", "guess"], rng, |_, flight| flight);
    assert_eq!(guessed, [REFUSED; 2]);
    let replayed = shake(["secret"; 2], rng, |turn, _| recorded[turn].clone());
    assert_eq!(replayed, [REFUSED; 2]);

    let mut diallers_own = Vec::new();
    let [_, reflected] = shake(["secret"; 2], rng, |turn, flight| match turn % 2 {
        0 => std::mem::replace(&mut diallers_own, flight),
        _ => std::mem::take(&mut diallers_own),
    });
    assert_eq!(reflected, REFUSED);
}
