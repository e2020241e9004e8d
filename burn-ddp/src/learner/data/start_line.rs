//! The line at the start of training that says how the data is split.

use super::survey::Survey;
use super::{Sharding, Source};
use crate::comm::gather;
use crate::support::{announce, even_part};
use crate::{ProcessGroup, Result};

/// How one rank's share comes about.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// `None` for our sampler.
    sharding: Option<Sharding>,
    /// `None` for a stream.
    len: Option<usize>,
    batch_size: usize,
}

impl Layout {
    /// This rank's first batch has so many `items`.
    pub(super) fn of<O: Send + 'static>(
        source: &Source<O>,
        sharding: Sharding,
        items: usize,
    ) -> Self {
        let (sampler, survey) = (source.sampler(), source.known_survey());
        let is_own = sharding == Sharding::AlreadySharded;
        let is_stream =
            survey == Some(Survey::Stream) || source.len() == 0 && (items > 0 || !is_own);
        Self {
            sharding: (is_own || sampler.is_none()).then_some(sharding),
            len: (!is_stream).then(|| source.len()),
            batch_size: match (sampler, survey) {
                (Some(sampler), _) => sampler.batch_size(),
                (_, Some(Survey::Batches(size))) => size,
                _ => items,
            },
        }
    }

    /// Every rank makes this call, and the first prints the line.
    pub(super) fn announce(
        self,
        group: &ProcessGroup,
        accumulation: usize,
        has_checked: bool,
    ) -> Result<()> {
        let (rank, ranks) = (group.rank(), group.world_size());
        let own = (self.items_of(rank, ranks), self.batch_size);
        let all = gather(group.host(), "shares", &own)?;
        let (items, sizes): (Vec<_>, Vec<usize>) = all.into_iter().unzip();
        let all_items = items.iter().copied().sum::<Option<usize>>();
        let global_batch = accumulation * sizes.iter().sum::<usize>();
        if rank == 0 {
            announce(&format!(
                "{ranks} rank(s) on {:?} through `{}`, global batch {}, {}. {}",
                group.device(),
                group.transport().name(),
                all_items.map_or(global_batch, |items| items.min(global_batch)),
                list_items(&items),
                self.describe(ranks, has_checked),
            ));
        }
        Ok(())
    }

    fn items_of(self, rank: usize, ranks: usize) -> Option<usize> {
        let (len, size) = (self.len?, self.batch_size.max(1));
        let (rounds, rest) = (len / (size * ranks), len % (size * ranks));
        Some(match self.sharding {
            None => rounds * size + even_part(rest, rank, ranks).len(),
            Some(Sharding::AlreadySharded) => len,
            Some(Sharding::Slices) => even_part(len, rank, ranks).len(),
            Some(_) => rounds * size + rest.saturating_sub(rank * size).min(size),
        })
    }

    /// With what it costs, and what it takes for granted unless a trial `has_checked` that.
    fn describe(self, ranks: usize, has_checked: bool) -> String {
        let mut text = match self.sharding {
            None => return "Items are dealt out by a `SampledLoader`".into(),
            Some(Sharding::AlreadySharded) => return "Each rank has data of its own".into(),
            Some(Sharding::Blocks) => {
                "`Sharding::Blocks` shuffles whole batches of neighbouring items, in place of the \
                 loader's own shuffle"
            }
            _ if ranks == 1 => "The loader is left as it is",
            Some(Sharding::Slices) => "`Sharding::Slices` gives each rank one run of the items",
            Some(_) if has_checked => {
                "`Sharding::Interleaved` has each rank load every batch, which a `SampledLoader` avoids"
            }
            Some(_) => "`Sharding::Interleaved` has each rank load every batch, and needs one order on all",
        }
        .to_owned();
        if ranks > 1 && !has_checked {
            text += "; if each rank has data of its own, say `Sharding::AlreadySharded`";
        }
        text
    }
}

/// Such as `5000, 5000`, or `5000 on each of 64`.
fn list_items(by_rank: &[Option<usize>]) -> String {
    let Some(items) = by_rank.iter().copied().collect::<Option<Vec<_>>>() else {
        return "a stream of unknown length".into();
    };
    let runs = items.chunk_by(|a, b| a == b).map(|run| match run.len() {
        ..=4 => vec![run[0].to_string(); run.len()].join(", "),
        ranks => format!("{} on each of {ranks}", run[0]),
    });
    format!("items by rank: {}", runs.collect::<Vec<_>>().join(", "))
}
