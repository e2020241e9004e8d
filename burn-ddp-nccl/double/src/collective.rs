//! What the collectives compute, as NCCL's manual defines them. The numbers are `nccl.h`'s.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    AllReduce { op: u32 },
    Broadcast { root: usize },
    Reduce { op: u32, root: usize },
    AllGather,
    ReduceScatter { op: u32 },
}

/// What must be equal on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// What a rank posts: a line that describes its call, then its input.
///
/// # Safety
/// The kernel's memory is allocated.
pub unsafe fn input(kernel: &Kernel, world_size: usize) -> Vec<u8> {
    let (start, bytes) = (kernel.send as *const u8, kernel.send_bytes(world_size));
    // SAFETY: the caller's promise.
    [&*heading(kernel), unsafe {
        std::slice::from_raw_parts(start, bytes)
    }]
    .concat()
}

/// Like [`input`], with every element NaN.
pub fn garbage(kernel: &Kernel, world_size: usize) -> Vec<u8> {
    [heading(kernel), vec![0xff; kernel.send_bytes(world_size)]].concat()
}

fn heading(kernel: &Kernel) -> Vec<u8> {
    format!("{:?}\n", kernel.call).into_bytes()
}

/// Runs this rank's kernel on what all ranks have `posted`, unless their calls differ.
///
/// # Safety
/// The kernel's memory is allocated.
pub unsafe fn run(kernel: &Kernel, rank: usize, posted: &[Vec<u8>]) -> bool {
    let heading = heading(kernel);
    let inputs = posted.iter().map(|it| it.strip_prefix(&*heading));
    let Some(inputs) = inputs.collect::<Option<Vec<&[u8]>>>() else {
        return false;
    };
    let (data_type, share) = (kernel.call.data_type, kernel.share_bytes());
    let result = match kernel.call.kind {
        Kind::AllReduce { op } => reduce(&inputs, data_type, op),
        Kind::ReduceScatter { op } => {
            reduce(&inputs, data_type, op)[rank * share..][..share].into()
        }
        Kind::Reduce { op, root } if root == rank => reduce(&inputs, data_type, op),
        Kind::Reduce { .. } => vec![0xff; share],
        Kind::Broadcast { root } => inputs[root].to_vec(),
        Kind::AllGather => inputs.concat(),
    };
    // SAFETY: the caller's promise.
    unsafe { (kernel.receive as *mut u8).copy_from(result.as_ptr(), result.len()) };
    true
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
