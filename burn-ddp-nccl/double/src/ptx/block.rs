//! Runs the threads of a block, one after another, from barrier to barrier.

use std::ops::Range;

use super::program::{Action, Address, Program, Space};
use super::{Launch, Stop};

#[derive(Clone)]
struct Thread {
    registers: Vec<u64>,
    local: Vec<u8>,
    /// `None` once it has returned.
    next: Option<usize>,
}

struct Block<'a> {
    program: &'a Program,
    global: &'a [Range<usize>],
    shared: Vec<u8>,
    arguments: Vec<u8>,
}

fn places([x, y, z]: [u32; 3]) -> impl Iterator<Item = [u32; 3]> {
    (0..z).flat_map(move |z| (0..y).flat_map(move |y| (0..x).map(move |x| [x, y, z])))
}

/// # Safety
/// `global` is allocated, and nothing else uses it meanwhile.
pub unsafe fn run(launch: &Launch, program: &Program, global: &[Range<usize>]) -> Result<(), Stop> {
    let mut block = Block {
        program,
        global,
        shared: vec![0; launch.shared_bytes as usize],
        arguments: launch.arguments.clone(),
    };
    let fresh = Thread {
        registers: program.registers.clone(),
        local: vec![0; program.local_bytes],
        next: None,
    };
    // A thread that has returned lends its registers to the next.
    let mut threads = vec![fresh.clone()];
    for block_place in places(launch.grid) {
        let mut waiting = 0;
        for place in places(launch.block) {
            if waiting == threads.len() {
                threads.push(fresh.clone());
            }
            let thread = &mut threads[waiting];
            let special = [place, launch.block, block_place, launch.grid];
            for (register, value) in thread.registers.iter_mut().zip(special.as_flattened()) {
                *register = (*value).into();
            }
            thread.next = Some(0);
            block.resume(thread)?;
            waiting += usize::from(thread.next.is_some());
        }
        while threads.iter().any(|thread| thread.next.is_some()) {
            threads
                .iter_mut()
                .try_for_each(|thread| block.resume(thread))?;
        }
    }
    Ok(())
}

impl Block<'_> {
    fn resume(&mut self, thread: &mut Thread) -> Result<(), Stop> {
        let Some(mut next) = thread.next.take() else {
            return Ok(());
        };
        let (registers, local) = (&mut thread.registers[..], &mut thread.local[..]);
        while let Some(instruction) = self.program.instructions.get(next) {
            next += 1;
            if instruction
                .guard
                .is_some_and(|(it, runs)| (registers[it] & 1 == 1) != runs)
            {
                continue;
            }
            match &instruction.action {
                Action::Compute(compute, to, [a, b, c]) => {
                    registers[*to] = compute(registers[*a], registers[*b], registers[*c]);
                }
                Action::Load(from, to) => {
                    for (bytes, to) in self.elements(from, to.len(), registers, local)?.zip(to) {
                        registers[*to] = from.element.integer(read(bytes)) as u64;
                    }
                }
                Action::Store(to, from) => {
                    for (bytes, from) in self.elements(to, from.len(), registers, local)?.zip(from)
                    {
                        write(bytes, registers[*from]);
                    }
                }
                Action::Atomic(at, compute, old, operand) => {
                    for bytes in self.elements(at, 1, registers, local)? {
                        let found = read(bytes);
                        write(bytes, compute(found, registers[*operand], 0));
                        registers[*old] = found;
                    }
                }
                Action::Split(whole, parts, bits) => {
                    for (at, part) in (0..).zip(parts) {
                        registers[*part] = registers[*whole] >> (at * bits);
                    }
                }
                Action::Join(whole, parts, bits) => {
                    let add = |high: u64, part: &usize| {
                        high << bits | registers[*part] & ((1 << bits) - 1)
                    };
                    registers[*whole] = parts.iter().rev().fold(0, add);
                }
                Action::Branch(index, targets) => next = targets[registers[*index] as u32 as usize],
                Action::Barrier => {
                    thread.next = Some(next);
                    break;
                }
                Action::Return => break,
                Action::Trap => return Err(Stop::Trap),
            }
        }
        Ok(())
    }

    /// As on a GPU, an access must be in bounds, and aligned to its whole size.
    fn elements<'b>(
        &'b mut self,
        address: &Address,
        count: usize,
        registers: &[u64],
        local: &'b mut [u8],
    ) -> Result<std::slice::ChunksMut<'b, u8>, Stop> {
        let start = registers[address.base].wrapping_add(address.offset) as usize;
        let size = address.element.bits() as usize / 8;
        let range = start..start.wrapping_add(count * size);
        let holds = |memory: &Range<usize>| memory.contains(&start) && range.end <= memory.end;
        let bytes = match address.space {
            Space::Shared => self.shared.get_mut(range),
            Space::Local => local.get_mut(range),
            Space::Parameter => self.arguments.get_mut(range),
            // SAFETY: it lies in the memory that `run` was promised.
            Space::Global => (self.global.iter().any(holds))
                .then(|| unsafe { std::slice::from_raw_parts_mut(start as *mut u8, range.len()) }),
        };
        let bytes = bytes.filter(|_| start & (count * size - 1) == 0);
        let breach = || Stop::Breach("a kernel's access was out of bounds or misaligned".into());
        Ok(bytes.ok_or_else(breach)?.chunks_mut(size))
    }
}

fn read(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .rev()
        .fold(0, |high, &byte| high << 8 | u64::from(byte))
}

fn write(bytes: &mut [u8], value: u64) {
    bytes
        .iter_mut()
        .zip(value.to_le_bytes())
        .for_each(|(to, from)| *to = from);
}
