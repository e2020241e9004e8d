//! Runs the PTX that CubeCL makes: the instructions that the tests meet on a GPU without tensor
//! cores. Any other is a breach.

mod arithmetic;
mod block;
mod program;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

pub enum Stop {
    Trap,
    Breach(String),
}

struct Parameter {
    name: String,
    /// Where its value lies among the kernel's arguments.
    bytes: Range<usize>,
    is_pointer: bool,
}

/// One kernel.
pub struct Module {
    text: String,
    parameters: Vec<Parameter>,
    /// Parsed when first run, so that a kernel that is only skipped may use any instruction.
    program: OnceLock<Result<program::Program, String>>,
}

impl Module {
    pub fn new(text: &str) -> Self {
        let (_, entry) = text.split_once(".entry").expect("a module has a kernel");
        let list = &entry[entry.find('(').unwrap() + 1..entry.find(')').unwrap()];
        let mut end: usize = 0;
        let declarations = list.split(',').filter(|it| !it.trim().is_empty());
        let parameters = declarations.map(|declaration| {
            // Such as `.param .u64 .ptr .align 4 name`, or `.param .align 8 .b8 name[24]`.
            let last = declaration.split_whitespace().last().unwrap();
            let (name, len) = match last.split_once('[') {
                Some((name, len)) => (name, len.trim_end_matches(']').parse().unwrap()),
                None if declaration.contains("64 ") => (last, 8),
                None => (last, 4),
            };
            let start = end.next_multiple_of(64);
            end = start + len;
            Parameter {
                name: name.into(),
                bytes: start..end,
                is_pointer: name == last && len == 8,
            }
        });
        Self {
            text: text.into(),
            parameters: parameters.collect(),
            program: OnceLock::new(),
        }
    }
}

pub struct Launch {
    module: Arc<Module>,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    arguments: Vec<u8>,
}

impl Launch {
    /// # Safety
    /// `values` points at one pointer for each parameter, to a value of that parameter's size.
    pub unsafe fn new(
        module: Arc<Module>,
        grid: [u32; 3],
        block: [u32; 3],
        shared_bytes: u32,
        values: *const *const u8,
    ) -> Self {
        let mut arguments = Vec::new();
        for (index, Parameter { bytes, .. }) in module.parameters.iter().enumerate() {
            arguments.resize(bytes.start, 0);
            // SAFETY: the caller's promise.
            arguments
                .extend(unsafe { std::slice::from_raw_parts(*values.add(index), bytes.len()) });
        }
        Self {
            module,
            grid,
            block,
            shared_bytes,
            arguments,
        }
    }

    pub fn pointers(&self) -> impl Iterator<Item = usize> {
        let pointers = self.module.parameters.iter().filter(|it| it.is_pointer);
        pointers
            .map(|it| usize::from_le_bytes(self.arguments[it.bytes.clone()].try_into().unwrap()))
    }

    /// # Safety
    /// `memory` is allocated, and nothing else uses it meanwhile.
    pub unsafe fn run(&self, memory: &[Range<usize>]) -> Result<(), Stop> {
        let module = &*self.module;
        let parse = || program::parse(&module.text, &module.parameters);
        match module.program.get_or_init(parse) {
            // SAFETY: the caller's promise.
            Ok(program) => unsafe { block::run(self, program, memory) },
            Err(problem) => Err(Stop::Breach(problem.clone())),
        }
    }
}
