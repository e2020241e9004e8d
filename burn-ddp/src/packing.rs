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
        let tensors = match <[_; 1]>::try_from(tensors.collect::<Vec<_>>()) {
            Ok([only]) => return only,
            Err(tensors) => tensors,
        };
        let (device, dtype) = (tensors[0].device(), tensors[0].dtype());
        let ranges = self.ranges(dtype, tensors.iter().map(|tensor| tensor.dims()[0]));
        #[cfg(feature = "cubecl")]
        if crate::cube::can_pack(&device, &ranges) {
            return crate::cube::pack(tensors, ranges);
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
        if crate::cube::can_pack(&flat.device(), &ranges) {
            return crate::cube::unpack(flat, ranges);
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
