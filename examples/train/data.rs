//! Turns images into batches.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::prelude::*;

use crate::idx::Images;

/// An image and its class.
pub type Item = ([u8; 28 * 28], u8);

pub fn dataset(images: Images) -> InMemDataset<Item> {
    InMemDataset::new(images.pixels.into_iter().zip(images.labels).collect())
}

#[derive(Clone, Debug)]
pub struct ImageBatch {
    pub images: Tensor<4>,
    pub labels: Tensor<1, Int>,
}

/// Clones share the count of items batched.
#[derive(Clone, Default)]
pub struct ImageBatcher(Arc<AtomicUsize>);

impl ImageBatcher {
    pub fn items_seen(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

impl Batcher<Item, ImageBatch> for ImageBatcher {
    fn batch(&self, items: Vec<Item>, device: &Device) -> ImageBatch {
        let count = items.len();
        self.0.fetch_add(count, Ordering::Relaxed);
        let pixels = items.iter().flat_map(|(pixels, _)| pixels);
        let pixels: Vec<f32> = pixels
            .map(|&pixel| f32::from(pixel) / 127.5 - 1.0)
            .collect();
        let labels: Vec<i32> = items.iter().map(|&(_, label)| label.into()).collect();
        ImageBatch {
            images: Tensor::from_data(TensorData::new(pixels, [count, 1, 28, 28]), device),
            labels: Tensor::from_data(TensorData::new(labels, [count]), device),
        }
    }
}
