//! Modules and launches. A module has one kernel, whose handle is the module's.

use std::ffi::{CStr, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::{SUCCESS, give, in_context};
use crate::machine::machine;
use crate::ptx::{Launch, Module};
use crate::schedule::Task;
use crate::setting;

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(module: &mut usize, text: *const c_char) -> u32 {
    // SAFETY: both CubeCL and burn-ddp-nccl pass PTX, which is a C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    if let Some(folder) = setting("PTX") {
        let mut name = DefaultHasher::new();
        text.hash(&mut name);
        std::fs::write(format!("{folder}/{:016x}.ptx", name.finish()), &*text).unwrap();
    }
    let loaded = Arc::new(Module::new(&text));
    in_context(|machine, _| {
        let handle = machine.new_number();
        machine.modules.insert(handle, loaded);
        give(module, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleGetFunction(function: &mut usize, module: usize, _name: usize) -> u32 {
    give(function, module)
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: usize) -> u32 {
    machine().modules.remove(&module);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute() -> u32 {
    SUCCESS
}

#[unsafe(no_mangle)]
#[allow(clippy::too_many_arguments, reason = "NVIDIA's signature")]
extern "C" fn cuLaunchKernel(
    function: usize,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: usize,
    arguments: *const *const u8,
) -> u32 {
    in_context(|machine, gpu| {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let module = machine.modules[&function].clone();
        // SAFETY: the caller passes one value for each of the kernel's parameters.
        let launch = unsafe { Launch::new(module, grid, block, shared_bytes, arguments) };
        let named: Vec<_> = launch.pointers().map(|start| start..start + 1).collect();
        machine.gpu(gpu).report.kernels += 1;
        // A kernel with no buffers is there for its effect on the context.
        let runs = named.is_empty() || setting("SKIP_KERNELS").is_none();
        machine.enqueue(stream, Task::Launch(runs.then_some(launch)), &named);
        SUCCESS
    })
}
