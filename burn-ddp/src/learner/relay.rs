//! Shows every rank's batches to each rank's metrics, where one of those cannot be merged.

use super::metrics::{Recorder, Shown, Whose};
use super::outputs::{Courier, Parcel};
use crate::comm::{gather, on_any_rank};
use crate::{ProcessGroup, Result};

/// The most bytes of an epoch's outputs that a checkpoint holds.
const JOURNAL_BYTES: usize = 64 << 20;

/// What a model made of one of this rank's batches.
pub(super) struct Own<O> {
    pub(super) output: O,
    pub(super) items: usize,
    pub(super) weight: f64,
    /// Whether no lower rank has a batch in the same micro-batch.
    pub(super) leads: bool,
}

/// The batches of one micro-batch that this rank's metrics get, in the order of the ranks.
pub(super) type Round<O> = Vec<(O, Shown)>;

pub(super) struct Relay<O> {
    group: ProcessGroup,
    courier: Option<Courier<O>>,
    state: State,
    /// The outputs of the split so far, with which a resumed run rebuilds the metrics' state, and
    /// their bytes. `None` if no checkpoint will want them, or if they have grown too large.
    journal: Option<(Vec<Parcel>, usize)>,
}

#[derive(PartialEq)]
enum State {
    Off,
    /// Burn tells which metrics a split has only once they have seen a batch.
    OnTrial,
    On,
}

impl<O: 'static> Relay<O> {
    pub(super) fn new(group: &ProcessGroup, courier: Option<Courier<O>>) -> Self {
        Self {
            group: group.clone(),
            courier,
            state: State::Off,
            journal: None,
        }
    }

    pub(super) fn is_on(&self) -> bool {
        self.state != State::Off
    }

    /// Starts a split or takes it up again. It `is_shared` if other ranks have batches of it.
    /// Every rank makes this call.
    pub(super) fn begin(&mut self, recorder: &Recorder, is_shared: bool) -> Result<()> {
        let is_wanted = is_shared && self.group.world_size() > 1 || self.journal.is_some();
        let own = is_wanted && self.courier.is_some() && recorder.has_an_unmergeable();
        let [any] = on_any_rank(self.group.host(), "metrics that cannot merge", [own])?;
        self.state = if any { State::OnTrial } else { State::Off };
        Ok(())
    }

    /// Stops unless the metrics of this very split need it. Every rank makes this call, after it
    /// has shown them its first batches. `flush` waits until they have seen those.
    pub(super) fn end_trial(&mut self, recorder: &Recorder, flush: impl FnOnce()) -> Result<()> {
        if self.state == State::OnTrial {
            flush();
            let own = recorder.unmergeable_so_far();
            let names = gather(self.group.host(), "metrics that cannot merge", &own)?.concat();
            self.state = if names.is_empty() {
                State::Off
            } else {
                State::On
            };
            if self.group.world_size() > 1 {
                recorder.warn_of_relaying(names);
            }
        }
        Ok(())
    }

    /// `own` has this rank's batch of each of the first micro-batches. Every rank makes this call.
    pub(super) fn rounds(&mut self, own: Vec<Own<O>>) -> Result<Vec<Round<O>>> {
        let shown = |it: Own<O>| {
            let (items, weight, leads) = (it.items, it.weight, it.leads);
            let whose = Whose::Own { weight, leads };
            (it.output, Shown { items, whose })
        };
        let Some(courier) = self.courier.filter(|_| self.is_on()) else {
            return Ok(own.into_iter().map(|it| vec![shown(it)]).collect());
        };
        let all = courier.exchange(&self.group, own.iter().map(|it| (&it.output, it.items)))?;
        let mut rounds: Vec<Round<O>> = Vec::new();
        rounds.resize_with(all.iter().map(Vec::len).max().unwrap_or(0), Vec::new);
        let mut own = own.into_iter();
        let mut all = Vec::from_iter(all.into_iter().map(Vec::into_iter));
        for round in &mut rounds {
            for (rank, parcel) in all.iter_mut().map(Iterator::next).enumerate() {
                let Some(parcel) = parcel else { continue };
                self.note(&parcel);
                match rank == self.group.rank() {
                    true => round.extend(own.next().map(shown)),
                    false => round.push(self.unpack(courier, parcel, Whose::OtherRank)?),
                }
            }
        }
        Ok(rounds)
    }

    fn unpack(&self, courier: Courier<O>, parcel: Parcel, whose: Whose) -> Result<(O, Shown)> {
        let items = parcel.items;
        Ok((courier.unpack(parcel, &self.group)?, Shown { items, whose }))
    }

    fn note(&mut self, parcel: &Parcel) {
        if let Some((parcels, bytes)) = &mut self.journal {
            parcels.push(parcel.clone());
            *bytes += parcel.bytes();
        }
        self.journal.take_if(|(_, bytes)| *bytes > JOURNAL_BYTES);
    }

    /// Keeps the outputs from now on, after the `earlier` ones of a checkpoint, which it returns.
    pub(super) fn keep_journal(&mut self, earlier: Vec<Parcel>) -> Result<Round<O>> {
        self.journal = Some(Default::default());
        earlier.iter().for_each(|parcel| self.note(parcel));
        let Some(courier) = self.courier else {
            return Ok(Vec::new());
        };
        let unpack = |parcel| self.unpack(courier, parcel, Whose::Earlier);
        earlier.into_iter().map(unpack).collect()
    }

    pub(super) fn end_journal(&mut self) {
        self.journal = None;
    }

    pub(super) fn journal(&self) -> Vec<Parcel> {
        let journal = self.journal.as_ref().filter(|_| self.is_on());
        journal.map(|it| it.0.clone()).unwrap_or_default()
    }
}
