//! The text, as windows of tokens.

use std::fmt::Display;
use std::fs;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::{Dataset, DatasetError};
use burn::prelude::*;
use flate2::read::GzDecoder;

use crate::Outcome;

const BUILT_IN: &[u8] = include_bytes!("data/moby-dick.txt.gz");

/// The last twentieth of the windows is held out, but no more than these.
const MOST_HELD_OUT: usize = 512;

pub struct Text {
    name: String,
    tokens: Vec<u16>,
}

impl Text {
    /// Each byte is a token.
    pub fn of_bytes(path: Option<&Path>) -> Outcome<Self> {
        let (name, bytes) = path.map_or_else(built_in, read)?;
        let tokens = bytes.into_iter().map(u16::from).collect();
        Ok(Self { name, tokens })
    }

    /// Little-endian ids, below `vocabulary`.
    pub fn of_ids(path: &Path, vocabulary: usize) -> Outcome<Self> {
        let (name, bytes) = read(path)?;
        let (ids, []) = bytes.as_chunks() else {
            return Err(
                format!("{name} has an odd number of bytes, so it holds no u16 ids").into(),
            );
        };
        let tokens = Vec::from_iter(ids.iter().copied().map(u16::from_le_bytes));
        match tokens.iter().find(|&&id| usize::from(id) >= vocabulary) {
            Some(id) => Err(format!("{name} has id {id}, of a model with {vocabulary}").into()),
            None => Ok(Self { name, tokens }),
        }
    }

    /// The windows to train on, and those that are held out.
    pub fn split(self, context: usize) -> Outcome<(Windows, Windows)> {
        let (name, len) = (self.name, self.tokens.len());
        let count = len.saturating_sub(1) / context;
        if count < 2 {
            let least = 2 * context as u128 + 1;
            return Err(format!(
                "{name} is too short: it has {len} tokens, and a context of {context} needs {least}"
            )
            .into());
        }
        let cut = count - (count / 20).clamp(1, MOST_HELD_OUT);
        let tokens = Arc::new(self.tokens);
        let windows = |range| Windows {
            tokens: tokens.clone(),
            context,
            range,
        };
        Ok((windows(0..cut), windows(cut..count)))
    }
}

fn built_in() -> Outcome<(String, Vec<u8>)> {
    let mut bytes = Vec::new();
    GzDecoder::new(BUILT_IN).read_to_end(&mut bytes)?;
    Ok(("the built-in text".into(), bytes))
}

fn read(path: &Path) -> Outcome<(String, Vec<u8>)> {
    let name = path.display().to_string();
    let failed = |why: &dyn Display| format!("cannot read {name}: {why}");
    if !fs::metadata(path).map_err(|it| failed(&it))?.is_file() {
        return Err(failed(&"each rank reads it, so it must be a plain file").into());
    }
    let bytes = fs::read(path).map_err(|it| failed(&it))?;
    Ok((name, bytes))
}

/// A window has `context` tokens and the one after them, with which the next window begins.
#[derive(Clone)]
pub struct Windows {
    tokens: Arc<Vec<u16>>,
    context: usize,
    range: Range<usize>,
}

impl Windows {
    pub fn window(&self, index: usize) -> Vec<u16> {
        self.tokens[(self.range.start + index) * self.context..][..=self.context].to_vec()
    }
}

impl Dataset<Vec<u16>> for Windows {
    fn get(&self, index: usize) -> Result<Vec<u16>, DatasetError> {
        Ok(self.window(index))
    }

    fn len(&self) -> usize {
        self.range.len()
    }
}

/// Makes a row of each window.
pub struct Rows;

impl Batcher<Vec<u16>, Tensor<2, Int>> for Rows {
    fn batch(&self, windows: Vec<Vec<u16>>, device: &Device) -> Tensor<2, Int> {
        let shape = [windows.len(), windows[0].len()];
        let ids = Vec::from_iter(windows.into_iter().flatten().map(i32::from));
        Tensor::from_data(TensorData::new(ids, shape), device)
    }
}
