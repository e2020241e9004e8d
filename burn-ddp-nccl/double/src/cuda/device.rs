//! Devices and contexts.

use super::{INVALID_CONTEXT, INVALID_VALUE, SUCCESS, give};
use crate::machine::{CONTEXTS, current_gpu, machine};
use crate::setting;

const MEMORY: usize = 2 << 30;
const NOT_SUPPORTED: u32 = 801;

fn number(name: &str, default: i32) -> i32 {
    setting(name).map_or(default, |value| value.parse().expect("a number"))
}

fn write_text(to: *mut u8, room: i32, text: &str) -> u32 {
    if text.len() >= room as usize {
        return INVALID_VALUE;
    }
    // SAFETY: the caller has room for the text and its zero.
    unsafe { to.copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> u32 {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: &mut i32) -> u32 {
    give(version, 13000)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: &mut i32) -> u32 {
    give(count, number("GPUS", 1024))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: &mut i32, index: i32) -> u32 {
    give(device, index)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(name: *mut u8, room: i32, _device: i32) -> u32 {
    write_text(name, room, "Test double")
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetPCIBusId(id: *mut u8, room: i32, device: i32) -> u32 {
    write_text(id, room, &format!("{device:04x}:01:00.0"))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetLuid() -> u32 {
    NOT_SUPPORTED
}

/// Every two GPUs pretend to be MIG slices of one, which this first version cannot tell apart.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: &mut [u8; 16], device: i32) -> u32 {
    cuDeviceGetUuid_v2(uuid, device / 2)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: i32) -> u32 {
    give(uuid, (device as u128).to_le_bytes())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: &mut usize, _device: i32) -> u32 {
    give(bytes, MEMORY)
}

/// The numbers are those of `CUdevice_attribute`.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, _device: i32) -> u32 {
    let found = match attribute {
        1..=3 => 1024, // threads in a block, and along x and y
        4 => 64,
        5 => i32::MAX, // blocks along x, y and z
        6 | 7 => 65535,
        10 => 32, // threads in a warp
        16 => 2,  // multiprocessors
        75 => number("ARCH", 90) / 10,
        76 => number("ARCH", 90) % 10,
        97 => 227 << 10, // shared memory
        115 => 1,        // memory pools
        _ => 0,
    };
    give(value, found)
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
extern "C" fn cuCtxSetCurrent(context: usize) -> u32 {
    CONTEXTS.with_borrow_mut(Vec::pop);
    cuCtxPushCurrent_v2(context)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: &mut usize) -> u32 {
    give(context, current_gpu().map_or(0, |gpu| gpu + 1))
}
