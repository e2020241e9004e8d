//! Finds out whether the user has given one of Burn's builders a renderer.
//!
//! Without a terminal, Burn's default prints a line of no use for each batch, so it has to go. The
//! user's own has to stay. But the builders have only a setter, and nothing that they hand on tells
//! the two apart. So this looks at the builder's memory, where a blank one shows the field to be.

use std::sync::Arc;

use burn::data::dataloader::DataLoader;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::prelude::*;
use burn::train::renderer::MetricsRenderer;

use super::renderer::StandbyRenderer;
use crate::{ProcessGroup, SampledLoader};

/// `blank` is a builder with no renderer, and `set` is the setter. In doubt the answer is yes,
/// which leaves the builder as it is.
pub(super) fn has_own_renderer<B>(
    builder: &B,
    blank: B,
    set: impl FnOnce(B, Box<dyn MetricsRenderer>) -> B,
) -> bool {
    let marker = StandbyRenderer::silent();
    let address = std::ptr::from_ref(&*marker).addr();
    let (before, after) = (words(&blank), words(&set(blank, marker)));
    // A box is never null, so a renderer cannot hide behind a zero.
    let places = (0..after.len()).filter(|&at| before[at] == 0 && after[at] == address);
    let (places, users) = (Vec::from_iter(places), words(builder));
    places.is_empty() || places.iter().any(|&at| users[at] != 0)
}

/// The memory of `value`. What lies in its padding is arbitrary.
fn words<T>(value: &T) -> Vec<usize> {
    let mut words = vec![0_usize; size_of::<T>() / size_of::<usize>()];
    let (to, bytes) = (words.as_mut_ptr(), size_of_val(&*words));
    // SAFETY: `value` has at least `bytes`, and `words` has exactly as many. Padding may be copied,
    // but not read as a number. For all that the compiler knows, the empty assembly overwrites
    // `words`, so from then on they are numbers. They are compared, and never followed.
    unsafe {
        std::ptr::copy_nonoverlapping(std::ptr::from_ref(value).cast::<u8>(), to.cast(), bytes);
        std::arch::asm!("/* {} */", in(reg) to, options(nostack, preserves_flags));
    }
    words
}

/// A loader with no items, for a blank builder.
pub(super) fn no_data<O: Send + 'static>(group: &ProcessGroup) -> Arc<dyn DataLoader<O>> {
    struct Never;
    impl<O> Batcher<(), O> for Never {
        fn batch(&self, _: Vec<()>, _: &Device) -> O {
            unreachable!("an empty data set has no batch")
        }
    }
    SampledLoader::new(InMemDataset::new(Vec::new()), Never, 1, 0).build(group)
}
