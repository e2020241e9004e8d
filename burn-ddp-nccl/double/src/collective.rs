//! What the collectives compute, as NCCL's manual defines them. The numbers are `nccl.h`'s.

use half::{bf16, f16};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    AllReduce { op: u32 },
    Broadcast { root: usize },
    AllGather,
    ReduceScatter { op: u32 },
}

/// What must be equal on every rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Call {
    pub kind: Kind,
    pub count: usize,
    pub data_type: u32,
}

#[derive(Clone, Copy)]
pub struct Kernel {
    pub call: Call,
    pub communicator: usize,
    pub send: usize,
    pub receive: usize,
}

const F16: u32 = 6;
const F32: u32 = 7;
const F64: u32 = 8;
const BF16: u32 = 9;

impl Kernel {
    pub fn share_bytes(&self) -> usize {
        self.call.count * size(self.call.data_type)
    }

    pub fn send_bytes(&self, world_size: usize) -> usize {
        let is_whole = matches!(self.call.kind, Kind::ReduceScatter { .. });
        self.share_bytes() * if is_whole { world_size } else { 1 }
    }

    pub fn receive_bytes(&self, world_size: usize) -> usize {
        self.share_bytes()
            * if self.call.kind == Kind::AllGather {
                world_size
            } else {
                1
            }
    }

    pub fn is_in_place(&self, rank: usize) -> bool {
        match self.call.kind {
            Kind::AllGather => self.send == self.receive + rank * self.share_bytes(),
            Kind::ReduceScatter { .. } => self.receive == self.send + rank * self.share_bytes(),
            _ => self.send == self.receive,
        }
    }
}

/// # Safety
/// The kernel's memory is allocated.
pub unsafe fn scribble(kernel: &Kernel, world_size: usize) {
    // SAFETY: the caller's promise.
    unsafe { (kernel.receive as *mut u8).write_bytes(0xff, kernel.receive_bytes(world_size)) };
}

/// Runs one collective, given every rank's kernel.
///
/// # Safety
/// The calls are equal and their memory is allocated.
pub unsafe fn run(kernels: &[Kernel]) {
    let Call {
        kind, data_type, ..
    } = kernels[0].call;
    let bytes = kernels[0].send_bytes(kernels.len());
    let inputs: Vec<&[u8]> = kernels
        .iter()
        // SAFETY: the caller's promise. Nothing is written while these are in use.
        .map(|kernel| unsafe { std::slice::from_raw_parts(kernel.send as *const u8, bytes) })
        .collect();
    let result = match kind {
        Kind::AllReduce { op } | Kind::ReduceScatter { op } => reduce(&inputs, data_type, op),
        Kind::Broadcast { root } => inputs[root].to_vec(),
        Kind::AllGather => inputs.concat(),
    };
    for (rank, kernel) in kernels.iter().enumerate() {
        let part = match kind {
            Kind::ReduceScatter { .. } => {
                &result[rank * kernel.share_bytes()..][..kernel.share_bytes()]
            }
            _ => &result[..],
        };
        // SAFETY: the caller's promise.
        unsafe { (kernel.receive as *mut u8).copy_from(part.as_ptr(), part.len()) };
    }
}

fn reduce(inputs: &[&[u8]], data_type: u32, op: u32) -> Vec<u8> {
    let round = |value| decode(&encode(value, data_type), data_type);
    let (scale, combine): (f64, fn(f64, f64) -> f64) = match op {
        0 => (1.0, |a, b| a + b),
        1 => (1.0, |a, b| a * b),
        2 => (1.0, f64::max),
        3 => (1.0, f64::min),
        4 => (round(1.0 / inputs.len() as f64), |a, b| a + b),
        _ => panic!("unknown reduction {op}"),
    };
    let size = size(data_type);
    let element = |at: usize| {
        let values = inputs
            .iter()
            .map(|input| round(scale * decode(&input[at..], data_type)));
        encode(
            values.reduce(|a, b| round(combine(a, b))).unwrap(),
            data_type,
        )
        .into_iter()
        .take(size)
    };
    (0..inputs[0].len())
        .step_by(size)
        .flat_map(element)
        .collect()
}

fn size(data_type: u32) -> usize {
    match data_type {
        F16 | BF16 => 2,
        F32 => 4,
        F64 => 8,
        _ => panic!("unknown data type {data_type}"),
    }
}

fn decode(bytes: &[u8], data_type: u32) -> f64 {
    match data_type {
        F16 => f16::from_le_bytes(*bytes.first_chunk().unwrap()).to_f64(),
        BF16 => bf16::from_le_bytes(*bytes.first_chunk().unwrap()).to_f64(),
        F32 => f32::from_le_bytes(*bytes.first_chunk().unwrap()).into(),
        _ => f64::from_le_bytes(*bytes.first_chunk().unwrap()),
    }
}

fn encode(value: f64, data_type: u32) -> [u8; 8] {
    let bits: u64 = match data_type {
        F16 => f16::from_f64(value).to_bits().into(),
        BF16 => bf16::from_f64(value).to_bits().into(),
        F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    };
    bits.to_le_bytes()
}
