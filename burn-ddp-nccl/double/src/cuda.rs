//! The CUDA driver's functions. Handles are numbers, and a context is its GPU's index plus one.

use std::collections::VecDeque;
use std::ffi::c_char;

use crate::machine::{CONTEXTS, Event, Stream, Task, current_gpu, machine};

const SUCCESS: u32 = 0;
const INVALID_VALUE: u32 = 1;
const INVALID_CONTEXT: u32 = 201;
const NOT_READY: u32 = 600;
const STREAM_NON_BLOCKING: u32 = 1;
const GPU_COUNT: i32 = 1024;

fn give<T>(to: &mut T, value: T) -> u32 {
    *to = value;
    SUCCESS
}

fn in_context(call: impl FnOnce(usize) -> u32) -> u32 {
    current_gpu().map_or(INVALID_CONTEXT, call)
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> u32 {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(_error: u32, text: &mut *const c_char) -> u32 {
    give(text, c"an error of the double".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: &mut i32) -> u32 {
    give(count, GPU_COUNT)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: &mut i32, index: i32) -> u32 {
    give(device, index)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: &mut [u8; 16], device: i32) -> u32 {
    give(uuid, (device as u128).to_le_bytes())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: i32) -> u32 {
    cuDeviceGetUuid(uuid, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) -> u32 {
    machine().new_handle(device as usize);
    give(context, device as usize + 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> u32 {
    machine().gpu(device as usize).report.handles -= 1;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: usize) -> u32 {
    CONTEXTS.with_borrow_mut(|contexts| contexts.push(context - 1));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: &mut usize) -> u32 {
    CONTEXTS
        .with_borrow_mut(Vec::pop)
        .map_or(INVALID_CONTEXT, |gpu| give(context, gpu + 1))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(lowest: &mut i32, highest: &mut i32) -> u32 {
    (*lowest, *highest) = (0, -5);
    in_context(|_| SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: &mut usize, flags: u32, _priority: i32) -> u32 {
    in_context(|gpu| {
        let mut machine = machine();
        machine.require(
            gpu,
            flags == STREAM_NON_BLOCKING,
            "a stream waits for the default one",
        );
        let handle = machine.new_handle(gpu);
        machine.streams.insert(
            handle,
            Stream {
                gpu,
                tasks: VecDeque::new(),
                polls: 0,
            },
        );
        give(stream, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: usize) -> u32 {
    in_context(|gpu| {
        machine().require(gpu, stream == 0, "a stream was waited for with no deadline");
        SUCCESS
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: usize) -> u32 {
    let mut machine = machine();
    let gpu = machine.streams[&stream].gpu;
    machine.gpu(gpu).report.handles -= 1;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: &mut usize, _flags: u32) -> u32 {
    in_context(|gpu| {
        let mut machine = machine();
        let handle = machine.new_handle(gpu);
        machine.events.insert(
            handle,
            Event {
                gpu,
                stream: None,
                is_reached: true,
            },
        );
        give(event, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: usize, stream: usize) -> u32 {
    let mut machine = machine();
    let gpu = machine.events[&event].gpu;
    machine.events.insert(
        event,
        Event {
            gpu,
            stream: Some(stream),
            is_reached: false,
        },
    );
    machine
        .streams
        .get_mut(&stream)
        .unwrap()
        .tasks
        .push_back(Task::Event(event));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: usize) -> u32 {
    let mut machine = machine();
    if let Some(stream) = machine.events[&event].stream {
        machine.advance(stream);
    }
    if machine.events[&event].is_reached {
        SUCCESS
    } else {
        NOT_READY
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: usize) -> u32 {
    let mut machine = machine();
    let gpu = machine.events.remove(&event).unwrap().gpu;
    machine.gpu(gpu).report.handles -= 1;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: &mut usize, bytes: usize) -> u32 {
    if bytes == 0 {
        return INVALID_VALUE;
    }
    in_context(|gpu| {
        let mut words = vec![0; bytes.div_ceil(8)];
        let start = words.as_mut_ptr() as usize;
        let mut machine = machine();
        machine.gpu(gpu).memory.insert(start, (words, bytes));
        machine.gpu(gpu).report.allocations += 1;
        give(address, start)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: usize) -> u32 {
    in_context(|gpu| {
        let mut machine = machine();
        let was_allocated = machine.gpu(gpu).memory.remove(&address).is_some();
        machine.require(gpu, was_allocated, "memory was freed twice");
        let returns = !machine.is_stuck(gpu);
        machine.require(gpu, returns, "freeing memory waits for a kernel that hangs");
        machine.gpu(gpu).report.allocations -= usize::from(was_allocated);
        SUCCESS
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoD_v2(device: usize, host: usize, bytes: usize) -> u32 {
    copy(device, host, device, bytes)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoH_v2(host: usize, device: usize, bytes: usize) -> u32 {
    copy(host, device, device, bytes)
}

fn copy(to: usize, from: usize, device_side: usize, bytes: usize) -> u32 {
    in_context(|gpu| {
        let mut machine = machine();
        if !machine.require_memory(gpu, device_side, bytes) {
            return INVALID_VALUE;
        }
        machine.gpu(gpu).report.copies += 1;
        // SAFETY: the device side was just checked, and the host side is the caller's promise.
        unsafe { (to as *mut u8).copy_from(from as *const u8, bytes) };
        SUCCESS
    })
}
