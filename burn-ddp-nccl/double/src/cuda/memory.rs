//! Memory and copies.

use super::{INVALID_VALUE, SUCCESS, give, in_context};
use crate::schedule::Task;
use crate::setting;

const ALIGNMENT: usize = 512;
const ON_THE_HOST: u32 = 1;

/// Zeroed, and the address of its first aligned byte.
fn allocate(bytes: usize) -> (Vec<u8>, usize) {
    let mut memory = vec![0; bytes + ALIGNMENT];
    let start = (memory.as_mut_ptr() as usize).next_multiple_of(ALIGNMENT);
    (memory, start)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: &mut usize, bytes: usize) -> u32 {
    if bytes == 0 {
        return INVALID_VALUE;
    }
    in_context(|machine, gpu| {
        let (memory, start) = allocate(bytes);
        machine.gpu(gpu).memory.insert(start, (memory, bytes));
        machine.gpu(gpu).report.allocations += 1;
        give(address, start)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: &mut usize, bytes: usize, _stream: usize) -> u32 {
    cuMemAlloc_v2(address, bytes)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: usize) -> u32 {
    in_context(|machine, gpu| {
        let returns = !machine.is_stuck(gpu);
        machine.require(gpu, returns, "freeing memory waits for a kernel that hangs");
        machine.advance(gpu);
        let was_allocated = machine.gpu(gpu).memory.remove(&address).is_some();
        machine.require(gpu, was_allocated, "memory was freed twice");
        machine.gpu(gpu).report.allocations -= usize::from(was_allocated);
        SUCCESS
    })
}

/// The stream's earlier tasks may still use the memory, so it is kept for good.
#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: usize, stream: usize) -> u32 {
    in_context(|machine, gpu| {
        let Some(&(_, bytes)) = machine.gpu(gpu).memory.get(&address) else {
            return INVALID_VALUE;
        };
        let freed = address..address + bytes;
        machine.enqueue(stream, Task::Launch(None), &[freed]);
        SUCCESS
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(address: &mut usize, bytes: usize) -> u32 {
    let (memory, start) = allocate(bytes);
    memory.leak();
    give(address, start)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(_address: usize) -> u32 {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoD_v2(device: usize, host: usize, bytes: usize) -> u32 {
    copy_now(device, host, device, bytes)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoH_v2(host: usize, device: usize, bytes: usize) -> u32 {
    copy_now(host, device, device, bytes)
}

fn copy_now(to: usize, from: usize, device_side: usize, bytes: usize) -> u32 {
    in_context(|machine, gpu| {
        if !machine.require_memory(gpu, device_side, bytes) {
            return INVALID_VALUE;
        }
        machine.use_on_the_host(gpu, device_side..device_side + bytes);
        let report = &mut machine.gpu(gpu).report;
        report.copies += 1;
        report.copies_to_host += usize::from(from == device_side);
        // SAFETY: the device side was just checked, and the host side is the caller's promise.
        unsafe { (to as *mut u8).copy_from(from as *const u8, bytes) };
        SUCCESS
    })
}

/// One end of a `CUDA_MEMCPY2D`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct End {
    x: usize,
    y: usize,
    kind: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

#[repr(C)]
struct Copy2d {
    from: End,
    to: End,
    width: usize,
    height: usize,
}

impl End {
    fn host(host: usize) -> Self {
        Self {
            kind: ON_THE_HOST,
            host,
            ..Self::default()
        }
    }

    fn device(device: usize) -> Self {
        Self {
            device,
            ..Self::default()
        }
    }

    fn row(&self, row: usize) -> usize {
        let start = if self.kind == ON_THE_HOST {
            self.host
        } else {
            self.device
        };
        start + self.x + (self.y + row) * self.pitch
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpy2DAsync_v2(
    &Copy2d {
        from,
        to,
        width,
        height,
    }: &Copy2d,
    stream: usize,
) -> u32 {
    in_context(|machine, gpu| {
        let on_device = [from, to].into_iter().filter(|end| end.kind != ON_THE_HOST);
        let ranges: Vec<_> = on_device
            .map(|it| it.row(0)..it.row(height - 1) + width)
            .collect();
        if !ranges
            .iter()
            .all(|range| machine.require_memory(gpu, range.start, range.len()))
        {
            return INVALID_VALUE;
        }
        let report = &mut machine.gpu(gpu).report;
        report.copies += usize::from(ranges.len() == 1);
        report.copies_to_host += usize::from(to.kind == ON_THE_HOST);
        // With kernels skipped, memory would differ from rank to rank, so the host reads zeros.
        let gives_zeros = to.kind == ON_THE_HOST && setting("SKIP_KERNELS").is_some();
        let copy = move || {
            for row in 0..height {
                let (to, from) = (to.row(row) as *mut u8, from.row(row) as *const u8);
                // SAFETY: the device side was checked, and is never freed on a stream. The caller
                // keeps the host side until the stream has come this far.
                unsafe {
                    match gives_zeros {
                        true => to.write_bytes(0, width),
                        false => to.copy_from(from, width),
                    }
                }
            }
        };
        machine.enqueue(stream, Task::Copy(Box::new(copy)), &ranges);
        SUCCESS
    })
}

fn copy_row(to: End, from: End, width: usize, stream: usize) -> u32 {
    let height = 1;
    cuMemcpy2DAsync_v2(
        &Copy2d {
            from,
            to,
            width,
            height,
        },
        stream,
    )
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: usize) -> u32 {
    copy_row(End::device(to), End::host(from), bytes, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, stream: usize) -> u32 {
    copy_row(End::host(to), End::device(from), bytes, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: usize) -> u32 {
    copy_row(End::device(to), End::device(from), bytes, stream)
}
