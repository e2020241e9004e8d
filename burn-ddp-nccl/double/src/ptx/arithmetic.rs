//! The instructions that compute one register from up to three. A register is 64 bits wide.

use half::{bf16, f16};

pub type Compute = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    Unsigned(u32),
    Signed(u32),
    Float(u32),
    Bf16,
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        let bits = || name[1..].parse().ok();
        match name {
            "pred" => Some(Self::Unsigned(1)),
            "bf16" => Some(Self::Bf16),
            _ if name.starts_with(['b', 'u']) => bits().map(Self::Unsigned),
            _ if name.starts_with('s') => bits().map(Self::Signed),
            _ if name.starts_with('f') => bits().map(Self::Float),
            _ => None,
        }
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Unsigned(bits) | Self::Signed(bits) | Self::Float(bits) => bits,
            Self::Bf16 => 16,
        }
    }

    fn is_float(self) -> bool {
        matches!(self, Self::Float(_) | Self::Bf16)
    }

    pub fn integer(self, register: u64) -> i128 {
        let unused = 64 - self.bits();
        match self {
            Self::Signed(_) => ((register << unused) as i64 >> unused).into(),
            _ => (register << unused >> unused).into(),
        }
    }

    fn float(self, register: u64) -> f64 {
        match self {
            Self::Float(32) => f32::from_bits(register as u32).into(),
            Self::Float(16) => f16::from_bits(register as u16).into(),
            Self::Bf16 => bf16::from_bits(register as u16).into(),
            _ => f64::from_bits(register),
        }
    }

    fn round(self, value: f64) -> u64 {
        match self {
            Self::Float(32) => (value as f32).to_bits().into(),
            Self::Float(16) => f16::from_f64(value).to_bits().into(),
            Self::Bf16 => bf16::from_f64(value).to_bits().into(),
            _ => value.to_bits(),
        }
    }
}

/// `words` is an opcode, cut at its dots.
pub fn compute(words: &[&str]) -> Option<Compute> {
    if words.iter().any(|it| matches!(*it, "f16x2" | "bf16x2")) {
        return on_pairs(words);
    }
    let types: Vec<Type> = words[1..].iter().filter_map(|it| Type::named(it)).collect();
    match (words[0], &types[..]) {
        ("mov" | "cvta", _) => Some(Box::new(|a, _, _| a)),
        ("selp", _) => Some(Box::new(|a, b, c| if c & 1 == 1 { a } else { b })),
        ("cvt", &[to, from]) => convert(words, to, from),
        ("setp", &[of]) if words.len() == 3 => compare(words[1], of),
        (_, &[of]) if of.is_float() => on_floats(words, of),
        (_, &[of]) => on_integers(words, of),
        _ => None,
    }
}

/// For two 16-bit floats in one register.
fn on_pairs(words: &[&str]) -> Option<Compute> {
    let single = Vec::from_iter(words.iter().map(|it| match *it {
        "f16x2" => "f16",
        "bf16x2" => "bf16",
        other => other,
    }));
    let one = compute(&single)?;
    let join = |high: u64, low: u64| (high & 0xffff) << 16 | low & 0xffff;
    match words[0] {
        "setp" => None,
        "cvt" => Some(Box::new(move |a, b, _| join(one(a, 0, 0), one(b, 0, 0)))),
        _ => Some(Box::new(move |a, b, c| {
            join(one(a >> 16, b >> 16, c >> 16), one(a, b, c))
        })),
    }
}

fn on_integers(words: &[&str], of: Type) -> Option<Compute> {
    let (bits, int) = (of.bits(), move |register| of.integer(register));
    let count = move |register: u64| (register as u32).min(bits);
    macro_rules! op {
        (|$a:pat_param, $b:pat_param, $c:pat_param| $value:expr) => {
            Some(Box::new(move |$a, $b, $c| $value))
        };
    }
    match words[..words.len() - 1] {
        ["add"] => op!(|a, b, _| a.wrapping_add(b)),
        ["sub"] => op!(|a, b, _| a.wrapping_sub(b)),
        ["neg"] => op!(|a, _, _| a.wrapping_neg()),
        ["abs"] => op!(|a, _, _| int(a).unsigned_abs() as u64),
        ["mul", "lo"] => op!(|a, b, _| a.wrapping_mul(b)),
        ["mad", "lo"] => op!(|a, b, c| a.wrapping_mul(b).wrapping_add(c)),
        ["mul", "wide"] => op!(|a, b, _| (int(a) * int(b)) as u64),
        ["mad", "wide"] => op!(|a, b, c| c.wrapping_add((int(a) * int(b)) as u64)),
        ["mul", "hi"] => op!(|a, b, _| (int(a).wrapping_mul(int(b)) >> bits) as u64),
        ["div"] => op!(|a, b, _| int(a).checked_div(int(b)).unwrap_or(-1) as u64),
        ["rem"] => op!(|a, b, _| int(a).checked_rem(int(b)).unwrap_or(-1) as u64),
        ["min"] => op!(|a, b, _| int(a).min(int(b)) as u64),
        ["max"] => op!(|a, b, _| int(a).max(int(b)) as u64),
        ["and"] => op!(|a, b, _| a & b),
        ["or"] => op!(|a, b, _| a | b),
        ["xor"] => op!(|a, b, _| a ^ b),
        ["not"] => op!(|a, _, _| !a),
        ["shl"] => op!(|a, b, _| (int(a) << count(b)) as u64),
        ["shr"] => op!(|a, b, _| (int(a) >> count(b)) as u64),
        ["bfe"] if of == Type::Unsigned(bits) => {
            op!(|a, b, c| (int(a) >> count(b) & ((1 << count(c)) - 1)) as u64)
        }
        ["shf", "l", "wrap"] => op!(|a, b, c| (b << 32 | int(a) as u64) << (c & 31) >> 32),
        ["prmt"] => op!(|a, b, c| permute(b << 32 | int(a) as u64, c)),
        _ => None,
    }
}

/// Each four bits of `choice` pick a byte, or with their highest, that byte's sign.
fn permute(bytes: u64, choice: u64) -> u64 {
    let pick = |at: u64| {
        let choice = choice >> (4 * at);
        let byte = (bytes >> (8 * (choice & 7))) as i8;
        u64::from(if choice & 8 == 0 { byte } else { byte >> 7 } as u8) << (8 * at)
    };
    (0..4).map(pick).sum()
}

fn on_floats(words: &[&str], of: Type) -> Option<Compute> {
    let operation: fn(f64, f64, f64) -> f64 = match words[0] {
        "add" => |a, b, _| a + b,
        "sub" => |a, b, _| a - b,
        "mul" => |a, b, _| a * b,
        "div" => |a, b, _| a / b,
        "fma" if of == Type::Float(64) => f64::mul_add,
        "fma" => |a, b, c| a * b + c,
        "neg" => |a, _, _| -a,
        "abs" => |a, _, _| a.abs(),
        "min" | "max" if words.contains(&"NaN") => return None,
        "min" => |a, b, _| a.min(b),
        "max" => |a, b, _| a.max(b),
        "copysign" => |a, b, _| b.copysign(a),
        "rcp" => |a, _, _| a.recip(),
        "sqrt" => |a, _, _| a.sqrt(),
        "rsqrt" => |a, _, _| a.sqrt().recip(),
        "ex2" => |a, _, _| a.exp2(),
        "lg2" => |a, _, _| a.log2(),
        "sin" => |a, _, _| a.sin(),
        "cos" => |a, _, _| a.cos(),
        "tanh" => |a, _, _| a.tanh(),
        _ => return None,
    };
    let exact = move |a, b, c| operation(of.float(a), of.float(b), of.float(c));
    match words[1] {
        // libdevice's `exp` takes a floor in this way.
        "rm" if of == Type::Float(32) => Some(Box::new(move |a, b, c| {
            let (exact, nearest) = (exact(a, b, c), exact(a, b, c) as f32);
            let is_above = f64::from(nearest) > exact;
            (if is_above {
                nearest.next_down()
            } else {
                nearest
            })
            .to_bits()
            .into()
        })),
        "rm" | "rp" | "rz" | "sat" => None,
        _ => Some(Box::new(move |a, b, c| of.round(exact(a, b, c)))),
    }
}

fn compare(relation: &str, of: Type) -> Option<Compute> {
    // Whether it holds when the first is less, equal, greater, or either is NaN.
    let holds = match relation.trim_end_matches('u') {
        "lt" => [true, false, false],
        "le" => [true, true, false],
        "eq" => [false, true, false],
        "ne" => [true, false, true],
        "ge" => [false, true, true],
        "gt" => [false, false, true],
        "num" => [true; 3],
        "nan" => [false; 3],
        _ => return None,
    };
    let if_unordered = relation == "nan" || relation.ends_with('u');
    Some(Box::new(move |a, b, _| {
        let order = match of.is_float() {
            true => of.float(a).partial_cmp(&of.float(b)),
            false => Some(of.integer(a).cmp(&of.integer(b))),
        };
        order
            .map_or(if_unordered, |order| holds[(order as i8 + 1) as usize])
            .into()
    }))
}

fn convert(words: &[&str], to: Type, from: Type) -> Option<Compute> {
    let adjust: fn(f64) -> f64 = match words[1] {
        "rni" => f64::round_ties_even,
        "rzi" => f64::trunc,
        "rmi" => f64::floor,
        "rpi" => f64::ceil,
        "sat" if to.is_float() => |value| if value > 0.0 { value.min(1.0) } else { 0.0 },
        "rn" => |value| value,
        _ if words.len() == 3 => |value| value,
        _ => return None,
    };
    Some(match (to.is_float(), from.is_float()) {
        (true, true) => Box::new(move |a, _, _| to.round(adjust(from.float(a)))),
        (true, false) => Box::new(move |a, _, _| to.round(from.integer(a) as f64)),
        (false, false) => Box::new(move |a, _, _| to.integer(from.integer(a) as u64) as u64),
        (false, true) => {
            let lowest = to.integer(1 << (to.bits() - 1)).min(0);
            let highest = lowest + (1 << to.bits()) - 1;
            Box::new(move |a, _, _| (adjust(from.float(a)) as i128).clamp(lowest, highest) as u64)
        }
    })
}
