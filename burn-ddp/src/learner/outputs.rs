//! Sends a model's outputs to the other ranks, for metrics that must see every one.

use std::any::Any;

use burn::prelude::*;
use burn::tensor::TensorReadError;
use burn::train::{
    ClassificationOutput, MultiLabelClassificationOutput, RegressionOutput, SequenceOutput,
};
use serde::{Deserialize, Serialize};

use crate::comm::gather;
use crate::{Error, ProcessGroup, Result};

/// The output of a `TrainStep` or an `InferenceStep` that can travel to other ranks. Metrics that
/// cannot be [merged](crate::Merge) need that. Burn's own output types have it.
pub trait PortableOutput: Sized + 'static {
    /// Copies all that the metrics read to the host.
    fn to_data(&self) -> Result<Vec<TensorData>, TensorReadError>;

    /// The inverse of [`to_data`](Self::to_data). `None` if `data` is not from there.
    fn from_data(data: Vec<TensorData>, device: &Device) -> Option<Self>;
}

fn floats<const D: usize>(data: TensorData, device: &Device) -> Tensor<D> {
    let dtype = data.dtype();
    Tensor::from_data(data, (device, dtype))
}

macro_rules! portable {
    ($($type:ty: $targets:expr),*) => {$(
        impl PortableOutput for $type {
            fn to_data(&self) -> Result<Vec<TensorData>, TensorReadError> {
                let Self { loss, output, targets } = self;
                Ok(vec![loss.try_to_data()?, output.try_to_data()?, targets.try_to_data()?])
            }

            fn from_data(data: Vec<TensorData>, device: &Device) -> Option<Self> {
                let [loss, output, targets] = data.try_into().ok()?;
                let (loss, output) = (floats(loss, device), floats(output, device));
                Some(Self::new(loss, output, $targets(targets, device)))
            }
        }
    )*};
}

portable!(
    ClassificationOutput: Tensor::from_data,
    MultiLabelClassificationOutput: Tensor::from_data,
    RegressionOutput: floats
);

impl PortableOutput for SequenceOutput {
    fn to_data(&self) -> Result<Vec<TensorData>, TensorReadError> {
        let mut data = vec![self.loss.try_to_data()?, self.logits.try_to_data()?];
        for tokens in [&self.targets].into_iter().chain(&self.predictions) {
            data.push(tokens.try_to_data()?);
        }
        Ok(data)
    }

    fn from_data(data: Vec<TensorData>, device: &Device) -> Option<Self> {
        let mut data = data.into_iter();
        let (loss, logits) = (floats(data.next()?, device), floats(data.next()?, device));
        let mut tokens = data.map(|it| Tensor::from_data(it, device));
        let targets = tokens.next()?;
        Some(Self::new(loss, logits, tokens.next(), targets))
    }
}

/// One batch's output on the host. Checkpoints store it, so its fields are a format.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Parcel {
    data: Vec<TensorData>,
    pub(super) items: usize,
}

impl Parcel {
    pub(super) fn bytes(&self) -> usize {
        self.data.iter().map(|it| it.as_bytes().len()).sum()
    }
}

/// The functions of a [`PortableOutput`], for code that cannot ask for the trait.
pub(super) struct Courier<O> {
    to_data: fn(&O) -> Result<Vec<TensorData>, TensorReadError>,
    from_data: fn(Vec<TensorData>, &Device) -> Option<O>,
}

impl<O> Clone for Courier<O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<O> Copy for Courier<O> {}

impl<O: PortableOutput> Courier<O> {
    pub(super) fn new() -> Self {
        Self {
            to_data: O::to_data,
            from_data: O::from_data,
        }
    }
}

impl<O: 'static> Courier<O> {
    /// If `O` is one of Burn's own outputs.
    pub(super) fn built_in() -> Option<Self> {
        let all: [&dyn Any; 4] = [
            &Courier::<ClassificationOutput>::new(),
            &Courier::<MultiLabelClassificationOutput>::new(),
            &Courier::<RegressionOutput>::new(),
            &Courier::<SequenceOutput>::new(),
        ];
        all.iter().find_map(|it| it.downcast_ref().copied())
    }

    pub(super) fn pack(self, output: &O) -> Result<Vec<TensorData>> {
        let failed =
            |error| Error::Device(format!("cannot copy an output from its device: {error}"));
        (self.to_data)(output).map_err(failed)
    }

    /// Every rank's outputs, by rank. Each has its number of items. Every rank makes this call.
    pub(super) fn exchange<'a>(
        self,
        group: &ProcessGroup,
        own: impl Iterator<Item = (&'a O, usize)>,
    ) -> Result<Vec<Vec<Parcel>>> {
        let pack = |(output, items)| self.pack(output).map(|data| Parcel { data, items });
        let own = group.report(own.map(pack).collect::<Result<Vec<_>>>())?;
        gather(group.host(), "outputs for the metrics", &own)
    }

    pub(super) fn unpack(self, parcel: Parcel, group: &ProcessGroup) -> Result<O> {
        group.report(
            (self.from_data)(parcel.data, &group.device()).ok_or_else(|| {
                let advice = "`PortableOutput::from_data` has refused what `to_data` made";
                Error::Usage(format!("rank {}: {advice}", group.rank()))
            }),
        )
    }
}
