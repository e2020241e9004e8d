//! Packs many tensors with one launch, where Burn's `cat` takes one each, and unpacks with none.

use std::ops::Range;

use burn::backend::Cube;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::prelude::{Device, Shape, Tensor};
use burn_cubecl::cubecl;
use burn_cubecl::cubecl::prelude::*;
use burn_cubecl::kernel::{into_contiguous, slice};
use burn_cubecl::ops::numeric::empty_device_dtype;
use burn_cubecl::tensor::CubeTensor;

use super::Layer;
use crate::tensor::launches_kernels;

/// The most tensors in one launch.
const SLOTS: usize = 32;
/// How many elements a thread copies, until a launch has [`MOST_CUBES`] for each tensor.
const ELEMENTS_PER_THREAD: usize = 8;
const MOST_CUBES: usize = 1024;

/// The kernel counts in 32 bits, and a binding cannot be empty.
pub(crate) fn can_pack(device: &Device, ranges: &[Range<usize>]) -> bool {
    let fits = |range: &Range<usize>| !range.is_empty() && range.end < 1 << 31;
    launches_kernels(device) && !device.is_autodiff() && ranges.iter().all(fits)
}

/// Puts each of `tensors` at its range, with zeros between them.
pub(crate) fn pack(tensors: Vec<Tensor<1>>, ranges: Vec<Range<usize>>) -> Tensor<1> {
    let len = ranges.last().map_or(0, |last| last.end);
    let compute = move |inputs| vec![launch(inputs, &ranges)];
    apply("burn-ddp pack", tensors, vec![len], compute).swap_remove(0)
}

pub(crate) fn unpack(flat: Tensor<1>, ranges: Vec<Range<usize>>) -> Vec<Tensor<1>> {
    let lengths = ranges.iter().map(Range::len).collect();
    let compute = move |mut inputs: Vec<CubeTensor>| {
        let flat = into_contiguous(inputs.swap_remove(0));
        ranges.iter().map(|range| part(&flat, range)).collect()
    };
    apply("burn-ddp unpack", vec![flat], lengths, compute)
}

/// Burn's own `copy` writes in place if it can.
#[cfg(any(feature = "cuda", all(test, feature = "cpu")))]
pub(super) fn copy(tensor: CubeTensor) -> CubeTensor {
    let whole = 0..tensor.meta.num_elements();
    match whole.end < 1 << 31 {
        true => launch(vec![tensor], &[whole]),
        false => tensor.clone().copy(),
    }
}

fn apply(
    name: &'static str,
    inputs: Vec<Tensor<1>>,
    lengths: Vec<usize>,
    compute: impl Fn(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + Sync + 'static,
) -> Vec<Tensor<1>> {
    let primitive = |tensor: Tensor<1>| tensor.try_into_primitive::<Cube>();
    let inputs = inputs.into_iter().map(primitive).collect::<Result<_, _>>();
    let inputs = inputs.expect("`can_pack` has checked the device");
    let outputs = Cube::apply(name, inputs, lengths, Box::new(compute));
    let tensor = Tensor::from_primitive::<Cube>;
    outputs.into_iter().map(tensor).collect()
}

/// A view if it can be. Burn's `slice` copies unless the part's end is aligned too.
fn part(flat: &CubeTensor, range: &Range<usize>) -> CubeTensor {
    let size = flat.elem_size() as u64;
    let (start, end) = (range.start as u64 * size, range.end as u64 * size);
    // wgpu binds whole words.
    if !start.is_multiple_of(flat.client.properties().memory.alignment) || !end.is_multiple_of(4) {
        return slice(flat.clone(), std::slice::from_ref(range));
    }
    let rest = flat.handle.size_in_used() - end;
    let handle = flat.handle.clone().offset_start(start).offset_end(rest);
    let (client, device) = (flat.client.clone(), flat.device.clone());
    CubeTensor::new_contiguous(
        client,
        device,
        Shape::new([range.len()]),
        handle,
        flat.dtype,
    )
}

fn launch(inputs: Vec<CubeTensor>, ranges: &[Range<usize>]) -> CubeTensor {
    let inputs: Vec<CubeTensor> = inputs.into_iter().map(into_contiguous).collect();
    let (client, dtype) = (inputs[0].client.clone(), inputs[0].dtype);
    let len = ranges.last().map_or(0, |last| last.end);
    let shape = Shape::new([len]);
    let flat = empty_device_dtype(client.clone(), inputs[0].device.clone(), shape, dtype);
    // The output and the kernel's numbers take bindings too.
    let bindings = client.properties().hardware.max_bindings as usize;
    let slots = bindings.saturating_sub(3).clamp(1, SLOTS);

    for first in (0..inputs.len()).step_by(slots) {
        let count = slots.min(inputs.len() - first);
        let mut sources = SequenceArg::new();
        let (mut lengths, mut starts) = (SequenceArg::new(), SequenceArg::new());
        let (mut spans, mut longest) = (SequenceArg::new(), 0);
        // Spare slots repeat the last tensor and get no cubes, so that one kernel serves any count.
        for index in (0..slots).map(|slot| first + slot.min(count - 1)) {
            let range = &ranges[index];
            let span = ranges.get(index + 1).map_or(len, |next| next.start) - range.start;
            sources.push(inputs[index].clone().into_buffer_arg());
            lengths.push(range.len());
            starts.push(range.start);
            spans.push(span);
            longest = longest.max(span);
        }
        let threads = longest.div_ceil(ELEMENTS_PER_THREAD);
        let cube = CubeDim::new_1d(CubeDim::new(&client, threads).num_elems());
        let cubes = threads.div_ceil(cube.x as usize).min(MOST_CUBES);
        pack_kernel::launch(
            &client,
            CubeCount::Static(cubes as u32, count as u32, 1),
            cube,
            sources,
            flat.clone().into_buffer_arg(),
            lengths,
            starts,
            spans,
            dtype_to_storage_type(dtype),
        );
    }
    flat
}

/// Row `y` of the cubes fills `spans[y]` elements from `starts[y]` on: with source `y`, then zeros.
#[cube(launch)]
fn pack_kernel<E: Numeric>(
    sources: Sequence<Box<[E]>>,
    flat: &mut [E],
    lengths: Sequence<usize>,
    starts: Sequence<usize>,
    spans: Sequence<usize>,
    #[define(E)] _dtype: ElemType,
) {
    let first = (CUBE_POS_X * CUBE_DIM_X + UNIT_POS_X) as usize;
    let stride = (CUBE_COUNT_X * CUBE_DIM_X) as usize;
    #[unroll]
    for slot in 0..comptime![sources.len()] {
        if CUBE_POS_Y as usize == slot {
            let source = sources.index(slot);
            for at in range_stepped(first, spans[slot], stride) {
                let mut value = E::from_int(0);
                if at < lengths[slot] {
                    value = source[at];
                }
                flat[starts[slot] + at] = value;
            }
        }
    }
}
