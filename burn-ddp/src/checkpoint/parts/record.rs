//! The contents of one `.bpk` file, with each tensor in a buffer of its own.
//!
//! Burn's own records are opaque, and turn into one block of bytes only by a second copy.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use burn::prelude::*;
use burn::tensor::{Bytes, DType};
use burn_pack::{Reader, Scalar, Writer};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::comm::{decode, encode};
use crate::tensor::read;
use crate::{Error, Result};

/// The name of the one tensor in a record that holds plain bytes.
const BYTES: &str = "bytes";

#[derive(Default)]
pub(crate) struct Record {
    /// By name, each with the id of its parameter.
    pub(in crate::checkpoint) tensors: BTreeMap<String, (Option<u64>, TensorData)>,
    pub(in crate::checkpoint) scalars: BTreeMap<String, Scalar>,
    pub(in crate::checkpoint) metadata: BTreeMap<String, String>,
}

impl Record {
    pub(crate) fn of_bytes(bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        Self::of_data([(BYTES.into(), TensorData::new(bytes, [len]))])
    }

    pub(crate) fn of_value<T: Serialize>(value: &T) -> Result<Self> {
        encode(value).map(Self::of_bytes)
    }

    pub(crate) fn of_data(tensors: impl IntoIterator<Item = (String, TensorData)>) -> Self {
        let tensors = tensors.into_iter().map(|(name, data)| (name, (None, data)));
        Self {
            tensors: tensors.collect(),
            ..Self::default()
        }
    }

    pub(crate) fn of_tensors(tensors: &BTreeMap<String, Tensor<1>>) -> Result<Self> {
        let copy =
            |(name, tensor): (&String, &Tensor<1>)| Ok((name.clone(), read(tensor.clone())?));
        tensors
            .iter()
            .map(copy)
            .collect::<Result<Vec<_>>>()
            .map(Self::of_data)
    }

    pub(super) fn as_bytes(&self) -> Option<&[u8]> {
        self.tensors.get(BYTES).map(|(_, data)| data.as_bytes())
    }

    pub(crate) fn into_bytes(mut self) -> Result<Vec<u8>> {
        match self.tensors.remove(BYTES) {
            Some((_, data)) if data.dtype() == DType::U8 => {
                let bytes = data.into_bytes().try_into_vec();
                Ok(bytes.unwrap_or_else(|bytes| bytes.to_vec()))
            }
            _ => Err(Error::State("it is another kind of state".into())),
        }
    }

    pub(crate) fn into_value<T: DeserializeOwned>(self) -> Result<T> {
        decode(&self.into_bytes()?)
    }

    pub(crate) fn into_tensors(self, device: &Device) -> BTreeMap<String, Tensor<1>> {
        let device = device.clone().inner();
        let upload = |(name, (_, data)): (String, (_, TensorData))| {
            let dtype = data.dtype();
            (name, Tensor::from_data(data, (&device, dtype)))
        };
        self.tensors.into_iter().map(upload).collect()
    }

    pub(crate) fn append(&mut self, other: Self) {
        self.tensors.extend(other.tensors);
        self.scalars.extend(other.scalars);
        self.metadata.extend(other.metadata);
    }

    /// Removes all that has a `wanted` name.
    pub(in crate::checkpoint) fn take(&mut self, wanted: impl Fn(&str) -> bool) -> Self {
        Self {
            tensors: self.tensors.extract_if(.., |it, _| wanted(it)).collect(),
            scalars: self.scalars.extract_if(.., |it, _| wanted(it)).collect(),
            metadata: self.metadata.extract_if(.., |it, _| wanted(it)).collect(),
        }
    }

    /// A checksum that does not depend on how a file lays the record out. Manifests store it.
    pub(crate) fn checksum(&self) -> Result<String> {
        let mut hasher = self.begin_checksum()?;
        self.hash_tensors(&mut hasher)?;
        Ok(hasher.finalize().to_string())
    }

    /// With all but the tensors.
    fn begin_checksum(&self) -> Result<blake3::Hasher> {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&encode(&(&self.scalars, &self.metadata))?);
        Ok(hasher)
    }

    fn hash_tensors(&self, hasher: &mut blake3::Hasher) -> Result<()> {
        for (name, (id, data)) in &self.tensors {
            hasher.update(&encode(&(name, id, data.shape().as_slice()))?);
            hasher.update(data.as_bytes());
        }
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.tensors.is_empty() && self.scalars.is_empty()
    }

    /// From the bytes of a `.bpk` file.
    pub(crate) fn unpack(bytes: Bytes) -> Result<Self> {
        Self::read_all(Reader::from_bytes(bytes).map_err(failure)?)
    }

    /// Into the bytes of a `.bpk` file.
    pub(crate) fn pack(self) -> Result<Bytes> {
        self.into_writer().into_bytes().map_err(failure)
    }

    pub(crate) fn read_file(path: &Path) -> Result<Self> {
        Self::read_all(Reader::from_file_exact(path).map_err(failure)?)
    }

    pub(crate) fn write_file(self, path: &Path) -> Result<()> {
        self.into_writer()
            .write_to_file_in_place(path)
            .map_err(failure)?;
        // Burn's reader has limits on sizes that its writer does not check.
        Reader::from_file_exact(path).map(drop).map_err(failure)
    }

    fn read_all(reader: Reader) -> Result<Self> {
        LazyRecord::new(reader)?.take(|_| true)
    }

    fn into_writer(self) -> Writer {
        self.into_writer_with(Vec::new())
    }

    pub(in crate::checkpoint) fn into_writer_with(self, more: Vec<burn_pack::Tensor>) -> Writer {
        let tensors = self.tensors.into_iter().map(|(name, (id, data))| {
            let (bytes, shape, dtype) = data.into_parts();
            burn_pack::Tensor::new(name, dtype, shape, id, bytes)
        });
        let mut writer = Writer::new(tensors.chain(more).collect());
        for (key, value) in self.scalars {
            writer = writer.with_scalar(&key, value);
        }
        for (key, value) in self.metadata {
            writer = writer.with_metadata(&key, &value);
        }
        writer
    }
}

/// A record whose tensors stay in their file until they are taken.
pub(in crate::checkpoint) struct LazyRecord {
    pub(in crate::checkpoint) tensors: BTreeMap<String, burn_pack::Tensor>,
    /// Its scalars and metadata.
    rest: Record,
}

impl LazyRecord {
    pub(in crate::checkpoint) fn open(path: &Path) -> Result<Self> {
        Self::new(Reader::from_file_exact(path).map_err(failure)?)
    }

    fn new(reader: Reader) -> Result<Self> {
        let rest = Record {
            tensors: BTreeMap::new(),
            scalars: reader.scalars().clone(),
            metadata: reader.metadata().clone(),
        };
        let tensors = reader.into_tensors().map_err(failure)?.into_iter();
        let tensors = tensors.map(|it| (it.name.clone(), it)).collect();
        Ok(Self { tensors, rest })
    }

    /// Reads and removes all that has a `wanted` name.
    pub(in crate::checkpoint) fn take(&mut self, wanted: impl Fn(&str) -> bool) -> Result<Record> {
        let mut record = self.rest.take(&wanted);
        for (_, tensor) in self.tensors.extract_if(.., |name, _| wanted(name)) {
            let (name, dtype, shape, id, view) = tensor.into_parts().map_err(failure)?;
            // A view would read its file only when first used, or keep a whole block alive.
            let bytes = view
                .read(Default::default())
                .map_err(|it| failure(format!("{it:?}")))?;
            let data = TensorData::try_from_bytes_vec(bytes.to_vec(), shape, dtype);
            record.tensors.insert(name, (id, data.map_err(failure)?));
        }
        Ok(record)
    }

    /// The [`Record::checksum`] of the whole, one tensor at a time.
    pub(in crate::checkpoint) fn checksum(mut self) -> Result<String> {
        let mut hasher = self.rest.begin_checksum()?;
        while let Some(first) = self.tensors.keys().next().cloned() {
            self.take(|name| name == first)?.hash_tensors(&mut hasher)?;
        }
        Ok(hasher.finalize().to_string())
    }
}

pub(in crate::checkpoint) fn failure(cause: impl Display) -> Error {
    Error::State(cause.to_string())
}
