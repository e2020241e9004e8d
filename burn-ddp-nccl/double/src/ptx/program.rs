//! From a kernel's text to instructions on numbered registers. Constants get registers too.

use std::collections::HashMap;

use super::Parameter;
use super::arithmetic::{Compute, Type, compute};

/// The first registers, each with an `.x`, a `.y` and a `.z`.
pub const SPECIAL: [&str; 4] = ["%tid", "%ntid", "%ctaid", "%nctaid"];

#[derive(Clone, Copy)]
pub enum Space {
    Global,
    Shared,
    Local,
    Parameter,
}

/// Elements that lie side by side, from a register's value plus an offset on.
pub struct Address {
    pub space: Space,
    pub base: usize,
    pub offset: u64,
    pub element: Type,
}

pub enum Action {
    Compute(Compute, usize, [usize; 3]),
    Load(Address, Vec<usize>),
    Store(Address, Vec<usize>),
    /// With the registers of the old value and of the operand.
    Atomic(Address, Compute, usize, usize),
    /// Cuts a register into parts of so many bits, or puts it together.
    Split(usize, Vec<usize>, u32),
    Join(usize, Vec<usize>, u32),
    /// To the target that the register picks.
    Branch(usize, Vec<usize>),
    Barrier,
    Return,
    Trap,
}

pub struct Instruction {
    /// A predicate, and the value at which the instruction runs.
    pub guard: Option<(usize, bool)>,
    pub action: Action,
}

#[derive(Default)]
pub struct Program {
    pub instructions: Vec<Instruction>,
    /// What each register holds at the start.
    pub registers: Vec<u64>,
    pub local_bytes: usize,
}

#[derive(Default)]
struct Parser<'a> {
    program: Program,
    registers: HashMap<String, usize>,
    /// Where each label leads, or each label of a table.
    targets: HashMap<&'a str, Vec<usize>>,
}

pub fn parse(text: &str, parameters: &[Parameter]) -> Result<Program, String> {
    let entry = &text[text.find(".entry").unwrap()..];
    let body = &entry[entry.find("\n{").unwrap() + 2..entry.find("\n}").unwrap()];
    let lines = body
        .lines()
        .map(|line| line.split("//").next().unwrap().trim());
    let body = lines
        .filter(|line| !["{", "}"].contains(line))
        .collect::<Vec<_>>()
        .join(" ");

    let mut parser = Parser::default();
    for name in SPECIAL
        .iter()
        .flat_map(|it| ["x", "y", "z"].map(|axis| format!("{it}.{axis}")))
    {
        parser.define(&name, 0);
    }
    for parameter in parameters {
        parser.define(&parameter.name, parameter.bytes.start as u64);
    }
    parser.define("cube_shared", 0);
    parser.define("__local_depot0", 0);

    let (mut statements, mut tables) = (Vec::new(), Vec::new());
    for mut statement in body.split(';').map(str::trim) {
        let mut label = "";
        while let Some((name, rest)) = statement.split_once(':').filter(|it| it.0.starts_with('$'))
        {
            parser.targets.insert(name, vec![statements.len()]);
            (label, statement) = (name, rest.trim());
        }
        if let Some(labels) = statement.strip_prefix(".branchtargets") {
            tables.push((label, labels));
        } else if statement.starts_with(".local") {
            let size = statement.split(['[', ']']).nth(1).unwrap();
            parser.program.local_bytes = size.parse().unwrap();
        } else if !statement.is_empty() && !statement.starts_with('.') {
            statements.push(statement);
        }
    }
    for (name, labels) in tables {
        let targets = labels
            .split(',')
            .map(|it| parser.targets[it.trim()][0])
            .collect();
        parser.targets.insert(name, targets);
    }
    for statement in statements {
        let instruction = parser.instruction(statement);
        let instruction =
            instruction.ok_or_else(|| format!("the double cannot run `{statement}`"))?;
        parser.program.instructions.push(instruction);
    }
    Ok(parser.program)
}

/// Cuts at the commas that are not inside braces.
fn operands(text: &str) -> Vec<&str> {
    let mut is_inside = false;
    let is_cut = |letter| {
        is_inside = is_inside && letter != '}' || letter == '{';
        letter == ',' && !is_inside
    };
    text.split(is_cut)
        .map(str::trim)
        .filter(|it| !it.is_empty())
        .collect()
}

fn constant(text: &str) -> Option<u64> {
    let text = text.trim_end_matches('U');
    match text.split_at_checked(2) {
        Some(("0x" | "0f" | "0d", digits)) => u64::from_str_radix(digits, 16).ok(),
        _ => text.parse::<i128>().ok().map(|value| value as u64),
    }
}

impl Parser<'_> {
    fn define(&mut self, name: &str, value: u64) -> usize {
        self.registers
            .insert(name.into(), self.program.registers.len());
        self.program.registers.push(value);
        self.program.registers.len() - 1
    }

    fn register(&mut self, name: &str) -> Option<usize> {
        if let Some(&known) = self.registers.get(name) {
            return Some(known);
        }
        let kind = name.trim_end_matches(char::is_numeric);
        let is_plain = ["%r", "%rd", "%rs", "%p", "%SP", "%SPL", "_", "tmp"].contains(&kind);
        let value = if is_plain { 0 } else { constant(name)? };
        Some(self.define(name, value))
    }

    fn list(&mut self, text: &str) -> Option<Vec<usize>> {
        let names = text.trim_matches(['{', '}']).split(',');
        names.map(|name| self.register(name.trim())).collect()
    }

    fn address(&mut self, words: &[&str], text: &str) -> Option<Address> {
        let text = text.trim_matches(['[', ']']);
        let (base, offset) = text.split_once('+').unwrap_or((text, "0"));
        Some(Address {
            space: words.iter().find_map(|word| match *word {
                "global" => Some(Space::Global),
                "shared" => Some(Space::Shared),
                "local" => Some(Space::Local),
                "param" => Some(Space::Parameter),
                _ => None,
            })?,
            base: self.register(base)?,
            offset: constant(offset)?,
            element: Type::named(words.last()?)?,
        })
    }

    fn instruction(&mut self, statement: &str) -> Option<Instruction> {
        // LLVM wraps some instructions in a scope, for a register of their own.
        let statement = statement.trim_start_matches(['{', '}', ' ']);
        let (first, rest) = statement.split_once([' ', '\t']).unwrap_or((statement, ""));
        if let Some(predicate) = first.strip_prefix('@') {
            let register = self.register(predicate.trim_start_matches('!'))?;
            let guard = Some((register, !predicate.starts_with('!')));
            let action = self.instruction(rest)?.action;
            return Some(Instruction { guard, action });
        }
        let words: Vec<&str> = first.split('.').collect();
        let width = || Some(Type::named(words.last()?)?.bits());
        let action = match (words[0], &operands(rest)[..]) {
            ("ret" | "exit", []) => Action::Return,
            ("trap", []) => Action::Trap,
            ("bar", [_]) if first == "bar.sync" => Action::Barrier,
            ("bra", [label]) => {
                Action::Branch(self.register("0")?, self.targets.get(label)?.clone())
            }
            ("brx", [index, table]) => {
                Action::Branch(self.register(index)?, self.targets.get(table)?.clone())
            }
            ("ld", [to, from]) => Action::Load(self.address(&words, from)?, self.list(to)?),
            ("st", [to, from]) => Action::Store(self.address(&words, to)?, self.list(from)?),
            ("atom", [old, at, operand]) => Action::Atomic(
                self.address(&words, at)?,
                compute(&words[words.len() - 2..])?,
                self.register(old)?,
                self.register(operand)?,
            ),
            ("mov", [to, from]) if to.starts_with('{') => {
                let parts = self.list(to)?;
                let bits = width()? / parts.len() as u32;
                Action::Split(self.register(from)?, parts, bits)
            }
            ("mov", [to, from]) if from.starts_with('{') => {
                let parts = self.list(from)?;
                let bits = width()? / parts.len() as u32;
                Action::Join(self.register(to)?, parts, bits)
            }
            (_, [to, from @ ..]) if from.len() <= 3 => {
                let mut inputs = [0; 3];
                for (input, name) in inputs.iter_mut().zip(from) {
                    *input = self.register(name)?;
                }
                Action::Compute(compute(&words)?, self.register(to)?, inputs)
            }
            _ => return None,
        };
        Some(Instruction {
            guard: None,
            action,
        })
    }
}
