//! The CUDA driver's functions. Handles are numbers, and a context is its GPU's index plus one.

mod device;
mod launch;
mod memory;
mod stream;

use std::ffi::c_char;

use crate::machine::{Machine, current_gpu, machine};

const SUCCESS: u32 = 0;
const INVALID_VALUE: u32 = 1;
const INVALID_CONTEXT: u32 = 201;
const NOT_READY: u32 = 600;
const LAUNCH_FAILED: u32 = 719;

fn give<T>(to: &mut T, value: T) -> u32 {
    *to = value;
    SUCCESS
}

/// Runs a call that needs a current context, and one that has not failed.
fn in_context(call: impl FnOnce(&mut Machine, usize) -> u32) -> u32 {
    current_gpu().map_or(INVALID_CONTEXT, |gpu| on_gpu(&mut machine(), gpu, call))
}

fn on_gpu(machine: &mut Machine, gpu: usize, call: impl FnOnce(&mut Machine, usize) -> u32) -> u32 {
    match machine.gpu(gpu).report.has_failed {
        true => LAUNCH_FAILED,
        false => call(machine, gpu),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(_error: u32, text: &mut *const c_char) -> u32 {
    give(text, c"an error of the double".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: u32, text: &mut *const c_char) -> u32 {
    cuGetErrorString(error, text)
}
