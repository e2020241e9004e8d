//! Lays many tensors into one, so that they travel in one call, and takes them out again.

use std::ops::Range;

use burn::prelude::*;
use burn::tensor::DType;

/// The most bytes that are packed at once outside a step's buckets, which bounds the extra memory.
pub(crate) const CHUNK_BYTES: usize = 16 << 20;

/// A GPU can use a part of a tensor in place only if it starts at a multiple of this.
const GPU_ALIGNMENT: usize = 512;

/// Where the parts lie. All ranks must pack alike.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Packing {
    EndToEnd,
    /// With zeros between the parts, so that a GPU unpacks them without a copy.
    Aligned,
}

impl Packing {
    pub(crate) fn aligned_if(is_aligned: bool) -> Self {
        match is_aligned {
            true => Self::Aligned,
            false => Self::EndToEnd,
        }
    }

    pub(crate) fn ranges(
        self,
        dtype: DType,
        lengths: impl Iterator<Item = usize>,
    ) -> Vec<Range<usize>> {
        let step = match self {
            Self::EndToEnd => 1,
            Self::Aligned => GPU_ALIGNMENT / dtype.size(),
        };
        let place = |end: &mut usize, len| {
            let start = end.next_multiple_of(step);
            *end = start + len;
            Some(start..*end)
        };
        lengths.scan(0, place).collect()
    }

    /// Takes one or more tensors of one type. A single one is not copied.
    pub(crate) fn pack(self, tensors: impl Iterator<Item = Tensor<1>>) -> Tensor<1> {
        self.pack_like(tensors, None)
    }

    /// Lays them out as tensors of type `like` would lie, if that is given.
    pub(crate) fn pack_like(
        self,
        tensors: impl Iterator<Item = Tensor<1>>,
        like: Option<DType>,
    ) -> Tensor<1> {
        let tensors = match <[_; 1]>::try_from(tensors.collect::<Vec<_>>()) {
            Ok([only]) => return only,
            Err(tensors) => tensors,
        };
        let (device, dtype) = (tensors[0].device(), tensors[0].dtype());
        let ranges = self.ranges(
            like.unwrap_or(dtype),
            tensors.iter().map(|tensor| tensor.dims()[0]),
        );
        #[cfg(feature = "cubecl")]
        if super::cube::can_pack(&device, &ranges) {
            return super::cube::pack(tensors, ranges);
        }
        let (mut parts, mut end) = (Vec::with_capacity(tensors.len()), 0);
        for (tensor, range) in tensors.into_iter().zip(ranges) {
            if range.start > end {
                parts.push(Tensor::zeros([range.start - end], (&device, dtype)));
            }
            parts.push(tensor);
            end = range.end;
        }
        Tensor::cat(parts, 0)
    }

    /// The inverse of [`pack`](Self::pack).
    pub(crate) fn unpack(
        self,
        flat: Tensor<1>,
        lengths: impl Iterator<Item = usize>,
    ) -> Vec<Tensor<1>> {
        let ranges = self.ranges(flat.dtype(), lengths);
        if ranges.len() == 1 && ranges[0].len() == flat.dims()[0] {
            return vec![flat];
        }
        #[cfg(feature = "cubecl")]
        if super::cube::can_pack(&flat.device(), &ranges) {
            return super::cube::unpack(flat, ranges);
        }
        let part = |range| flat.clone().slice([range]);
        ranges.into_iter().map(part).collect()
    }
}

pub(crate) fn pack(tensors: impl Iterator<Item = Tensor<1>>) -> Tensor<1> {
    Packing::EndToEnd.pack(tensors)
}

pub(crate) fn unpack(flat: Tensor<1>, lengths: impl Iterator<Item = usize>) -> Vec<Tensor<1>> {
    Packing::EndToEnd.unpack(flat, lengths)
}

/// Cuts `items` into groups of one kind and at most `cap` bytes, ordered by their last item. An
/// item of over half the cap is alone, which saves copying it, and does not cut the others' group
/// short.
pub(crate) fn group_by_size<K: PartialEq>(
    items: &[usize],
    cap: usize,
    kind_and_bytes: impl Fn(usize) -> (K, usize),
) -> Vec<Vec<usize>> {
    let mut groups: Vec<(usize, Vec<usize>)> = Vec::new();
    // For each kind: the group being filled, and its bytes.
    let mut open: Vec<(K, usize, usize)> = Vec::new();
    for (position, &item) in items.iter().enumerate() {
        let (kind, bytes) = kind_and_bytes(item);
        if bytes > cap / 2 {
            groups.push((position, vec![item]));
            continue;
        }
        open.retain(|(other, _, filled)| *other != kind || filled + bytes <= cap);
        match open.iter_mut().find(|(other, ..)| *other == kind) {
            Some((_, group, filled)) => {
                *filled += bytes;
                groups[*group].0 = position;
                groups[*group].1.push(item);
            }
            None => {
                open.push((kind, groups.len(), bytes));
                groups.push((position, vec![item]));
            }
        }
    }
    groups.sort_by_key(|(last, _)| *last);
    groups.into_iter().map(|(_, group)| group).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_capped_and_of_one_kind() {
        let items = [
            ('a', 4),
            ('b', 2),
            ('a', 4),
            ('a', 4),
            ('a', 20),
            ('b', 2),
            ('a', 1),
        ];
        let groups = group_by_size(&[0, 1, 2, 3, 4, 5, 6], 8, |item| items[item]);
        assert_eq!(groups, [vec![0, 2], vec![4], vec![1, 5], vec![3, 6]]);
    }
}
