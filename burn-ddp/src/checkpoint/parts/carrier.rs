//! Moves tensors out of Burn's opaque `OptimizerRecord` and back in, without a copy.
//!
//! Burn shows a record's contents only to an optimizer that loads it, and fills one only from an
//! optimizer that saves. So [`Carrier`] poses as an optimizer. Both directions count what arrived,
//! and fail if a later Burn has changed these rules.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use burn::module::ParamGroup;
use burn::optim::{
    DynOptimizer, DynState, LearningRate, ModuleOptimizer, OptimizerRecord, SgdConfig, StateSink,
    StateSource,
};
use burn::prelude::*;
use burn::tensor::kind::BridgeTensor;

use super::{Record, about};
use crate::Result;
use crate::support::lock;

/// The names in an optimizer's record are a parameter's id, a dot, and a field of its state.
pub(super) fn split_name(name: &str) -> (&str, &str) {
    name.split_once('.').unwrap_or((name, ""))
}

/// Picks the state of the parameter `id` out of an optimizer's record.
pub(in crate::checkpoint) fn state_of(id: Option<u64>) -> impl Fn(&str) -> bool {
    let id = id.map(|id| id.to_string());
    move |name| Some(split_name(name).0) == id.as_deref()
}

impl Record {
    pub(crate) fn of_optimizer(record: OptimizerRecord) -> Result<Self> {
        let (counts, carrier) = (format!("{record:?}"), Carrier::default());
        let emptied = carrier.as_optimizer().load_record(record);
        // What is left has each parameter's path.
        let mut record = Self::unpack(emptied.into_bytes().map_err(about("optimizer"))?)?;
        let cargo = &mut lock(&carrier.0);
        record.append(std::mem::take(&mut cargo.taken));
        ensure_counts(&counts, [record.tensors.len(), record.scalars.len()])?;
        Ok(record)
    }

    pub(super) fn into_optimizer(mut self) -> Result<OptimizerRecord> {
        let (carrier, expected) = (Carrier::default(), [self.tensors.len(), self.scalars.len()]);
        let mut states = HashMap::<String, StateSink>::new();
        for (name, (_, data)) in std::mem::take(&mut self.tensors) {
            let state = states.entry(split_name(&name).0.into()).or_default();
            state.tensors.push((name, data));
        }
        for (name, value) in &self.scalars {
            let state = states.entry(split_name(name).0.into()).or_default();
            state.scalars.push((name.clone(), *value));
        }
        let empty = carrier.as_optimizer().from_bytes(self.pack()?);
        lock(&carrier.0).to_give = states;
        let record = empty.map_err(about("optimizer"))?.to_record();
        ensure_counts(&format!("{record:?}"), expected)?;
        Ok(record)
    }
}

/// A record tells its number of scalars only in its `Debug` text.
fn ensure_counts(described: &str, [tensors, scalars]: [usize; 2]) -> Result<()> {
    match described.contains(&format!("num_tensors: {tensors}, num_scalars: {scalars} ")) {
        true => Ok(()),
        false => Err(about("optimizer")(format!(
            "Burn's {described} does not hold {tensors} tensors and {scalars} scalars, as its \
             names imply"
        ))),
    }
}

/// The state of all parameters but `others`.
pub(super) fn record_without(optimizer: &ModuleOptimizer, others: ParamGroup) -> OptimizerRecord {
    // Burn forgets the state of the parameters that move to a new group.
    optimizer
        .clone()
        .with_group(others, Carrier::default(), None)
        .to_record()
}

#[derive(Clone, Default)]
struct Carrier(Arc<Mutex<Cargo>>);

#[derive(Default)]
struct Cargo {
    taken: Record,
    /// By the parameter's id.
    to_give: HashMap<String, StateSink>,
}

impl Carrier {
    fn as_optimizer(&self) -> ModuleOptimizer {
        let all = ParamGroup::all();
        SgdConfig::new().init().with_group(all, self.clone(), None)
    }
}

impl DynOptimizer for Carrier {
    fn step_dyn(
        &self,
        _: usize,
        _: LearningRate,
        tensor: BridgeTensor,
        _: BridgeTensor,
        state: Option<DynState>,
    ) -> (BridgeTensor, Option<DynState>) {
        (tensor, state)
    }

    fn to_device_dyn(&self, state: DynState, _: &Device) -> DynState {
        state
    }

    fn state_flatten(&self, id: &str, _: &DynState, sink: &mut StateSink) {
        *sink = lock(&self.0).to_give.remove(id).unwrap_or_default();
    }

    /// The first call takes the state of all parameters.
    fn state_unflatten(
        &self,
        rank: usize,
        _: &str,
        source: &mut StateSource,
        _: &Device,
    ) -> Option<DynState> {
        let (mut source, taken) = (std::mem::take(source), &mut lock(&self.0).taken);
        // A source cannot list its names, but its `Debug` text has them in quotes.
        for name in format!("{source:?}").split('"').skip(1).step_by(2) {
            if let Some(data) = source.take_tensor("", name) {
                let id = split_name(name).0.parse().ok();
                taken.tensors.insert(name.into(), (id, data));
            } else if let Some(value) = source.take_scalar("", name) {
                taken.scalars.insert(name.into(), value);
            }
        }
        Some(DynState::create((), rank))
    }
}
