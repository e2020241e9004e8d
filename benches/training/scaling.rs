//! How the overhead grows with the model.

use burn_ddp::ProcessGroup;

use crate::Row;
use crate::harness::Result;
use crate::models::Heap;
use crate::variants::{self, Variant};

/// Tensors, and the length of each: ten times the tensors twice, then ten times the length twice.
const SIZES: [(usize, usize); 6] = [
    (100, 100),
    (1000, 100),
    (10_000, 100),
    (100, 10_000),
    (100, 100_000),
    (100, 1_000_000),
];

pub fn measure(
    group: &ProcessGroup,
    steps: usize,
    print: impl Fn(Row) -> Result<()>,
) -> Result<()> {
    for (tensors, length) in SIZES {
        let model = Heap::new(tensors, length, &group.device().autodiff());
        let times = variants::time(group, model, 1, steps, &[Variant::Local, Variant::Ddp])?;
        let size = [("tensors", tensors), ("parameters", tensors * length)];
        let size = size.map(|(name, count)| (name, count.into()));
        print(size.into_iter().chain(times.medians(group)?).collect())?;
    }
    Ok(())
}
