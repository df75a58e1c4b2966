//! Where a function's arguments are at its entry, and its result at its return. Nothing is guessed: a byte
//! whose place is not certain is unknown.

use super::expression::Path;
use super::path::{Spot, suggestion};
use super::prologue::{Body, Prologue};
use super::shape::{DEEPEST, Form, Shape, is_float};
use super::source::Function;
use crate::dwarf::{Language, Node};
use crate::program::names;
use crate::types::abi::{Call, Location, Passing};
use crate::types::{Parameter, Signature};
use anyhow::{Context, Result};
use gimli::constants as dw;
use hotfix_agent::probe::program::{KEPT, RETURN_ADDRESS, place_of};
use std::collections::BTreeSet;

/// How much of an argument on the stack is copied.
const LARGEST: u64 = 256;
/// DWARF's numbers for the registers of [`Location::Integer`].
const INTEGER_ARGUMENTS: [u16; 6] = [5, 4, 1, 2, 8, 9];
const INTEGER_RESULTS: [u16; 2] = [0, 1];
const FIRST_VECTOR: u16 = 17;

/// One byte of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Byte {
    Unknown,
    /// The compiler has made a copy of the function for this constant.
    Known(u8),
    /// At this offset in the probe's frame, or later in its record.
    At(u32),
}

/// An argument, or the result.
pub struct Operand<'a> {
    pub name: String,
    pub shape: Shape<'a>,
    /// Those of the value, or of its address.
    pub bytes: Vec<Byte>,
    pub behind_pointer: bool,
    pub at_return: bool,
}

#[derive(Default)]
pub struct Operands<'a> {
    pub all: Vec<Operand<'a>>,
    /// Whether DWARF describes the function.
    pub is_described: bool,
}

impl Byte {
    pub fn at(place: Option<u32>, length: u64) -> Vec<Self> {
        (0..length as u32).map(|index| place.map_or(Self::Unknown, |place| Self::At(place * 8 + index))).collect()
    }

    pub fn known(value: u128) -> Vec<Self> {
        value.to_le_bytes().map(Self::Known).into()
    }

    pub fn fit(mut bytes: Vec<Self>, length: u64) -> Vec<Self> {
        bytes.resize(length as usize, Self::Unknown);
        bytes
    }

    /// Where the first `length` of `bytes` are, if they are in a row.
    pub fn run(bytes: &[Self], length: u32) -> Option<u32> {
        let &Self::At(first) = bytes.first()? else { return None };
        (first..first + length).map(Self::At).eq(bytes.iter().copied().take(length as usize)).then_some(first)
    }
}

impl<'a> Operands<'a> {
    pub fn of(function: &Function<'a>) -> Result<Self> {
        let (Some(info), Some(entity)) = (function.source.info()?, function.entity()?) else {
            return Ok(Self::default());
        };
        let (node, unit) = (info.node(entity.die)?, info.unit(entity.unit)?);
        if !unit.has_types {
            return Ok(Self::default());
        }
        let signature = Signature::of(node)?;
        // LLVM changes a private function's parameters without renaming it, and does not always say so.
        let is_llvm = unit.producer.contains("clang") && unit.optimised;
        let is_rewritten = names::is_derived(&function.symbol)
            || node
                .lineage()?
                .iter()
                .any(|it| it.number(dw::DW_AT_calling_convention) == Some(dw::DW_CC_nocall.0.into()));
        let is_rust = node.origin()?.language()? == Language::Rust;
        let call = if is_rewritten || is_rust { None } else { Call::of(&signature)? };
        let by_convention = call.as_ref().filter(|_| !is_llvm || entity.external);
        let described = Described::new(function, node)?;

        let mut all = Vec::new();
        for (index, parameter) in signature.parameters.iter().enumerate() {
            let shape = Shape::of(parameter.ty);
            let place = match by_convention {
                // LLVM's callers pass nothing for a parameter that they know to be unused.
                Some(_) if is_llvm && !described.is_used(parameter) => None,
                Some(call) => Some(passed(&call.arguments[index], &INTEGER_ARGUMENTS, shape.size)),
                None => described.locate(parameter, shape.size)?,
            };
            // A pack's parameters share a name, and some have none.
            let is_unique = |name: &&str| signature.parameters.iter().filter(|it| it.name == Some(name)).count() == 1;
            let name = parameter.name.filter(is_unique).map_or_else(|| format!("arg{index}"), String::from);
            all.push(Operand::new(name, shape, place, false));
        }
        forget_shared(&mut all);
        let shape = Shape::of(signature.result);
        if shape.size > 0 {
            let by_rust = (is_rust && !is_rewritten).then(|| rust_result(&shape, &function.symbol, &all)).flatten();
            let place = by_rust.or(call.map(|call| match call.result {
                Passing::Indirect(_) => in_memory(),
                direct => passed(&direct, &INTEGER_RESULTS, shape.size),
            }));
            all.push(Operand::new("return".into(), shape, place, true));
        }
        Ok(Self { all, is_described: true })
    }

    pub fn has(&self, name: &str) -> bool {
        self.all.iter().any(|operand| operand.name == name)
    }

    pub fn follow(&self, path: &Path) -> Result<(&Operand<'a>, Spot<'_, 'a>)> {
        let operand = self.all.iter().find(|operand| operand.name == path.root).with_context(|| {
            let names: Vec<_> = self.all.iter().map(|operand| operand.name.as_str()).chain(["ns"]).collect();
            let hint = if self.is_described { suggestion(&path.root, &names) } else { "; it has no debug info".into() };
            format!("it has nothing called `{}`{hint}", path.root)
        })?;
        Ok((operand, operand.whole().follow(path)?))
    }

    /// The place at the entry that [`KEPT`] stands for, if the result needs it.
    pub fn kept(&self) -> Option<u32> {
        place_of(INTEGER_ARGUMENTS[0]).filter(|_| self.all.iter().any(|it| it.at_return && it.behind_pointer))
    }
}

type Whereabouts = (Vec<Byte>, bool);

impl<'a> Operand<'a> {
    fn new(name: String, shape: Shape<'a>, place: Option<Whereabouts>, at_return: bool) -> Self {
        let (bytes, behind_pointer) = place.unwrap_or_else(|| (Byte::at(None, shape.size.min(LARGEST)), false));
        Self { name, shape, bytes, behind_pointer, at_return }
    }

    pub fn whole(&self) -> Spot<'_, 'a> {
        Spot::whole(&self.shape, self.behind_pointer)
    }
}

/// What DWARF says of the parameters of one piece of code.
struct Described<'a> {
    prologue: Prologue<'a>,
    function: Node<'a>,
    parameters: Vec<Node<'a>>,
    entry: crate::address::FileAddress,
}

impl<'a> Described<'a> {
    fn new(function: &Function<'a>, node: Node<'a>) -> Result<Self> {
        let body = Body::read(&function.source.binary, function.source.frames()?, function.span)?;
        let parameters = node.children()?.into_iter().filter(|it| it.tag() == dw::DW_TAG_formal_parameter).collect();
        Ok(Self { prologue: Prologue::follow(body), function: node, parameters, entry: function.span.start })
    }

    fn find(&self, parameter: &Parameter) -> Option<Node<'a>> {
        let is_it = |node: &&Node| node.source_name().is_ok_and(|name| name.is_some() && name == parameter.name);
        let mut found = self.parameters.iter().filter(is_it);
        found.next().copied().filter(|_| found.next().is_none())
    }

    fn is_used(&self, parameter: &Parameter) -> bool {
        self.find(parameter).is_some_and(|node| node.has(dw::DW_AT_location))
    }

    fn locate(&self, parameter: &Parameter, size: u64) -> Result<Option<Whereabouts>> {
        let Some(node) = self.find(parameter) else { return Ok(None) };
        if let Some(constant) = node.wide_number(dw::DW_AT_const_value) {
            return Ok(Some((Byte::fit(Byte::known(constant), size.min(LARGEST)), false)));
        }
        let bases = self.function.locations(dw::DW_AT_frame_base, self.entry)?;
        let base = bases.first().filter(|base| base.from.is_none());
        let mut found: Option<Whereabouts> = None;
        // LLVM describes each part of an argument from where the function first loads it.
        for location in node.locations(dw::DW_AT_location, self.entry)? {
            let Some((bytes, behind_pointer)) = self.prologue.locate(&location, base, size.min(LARGEST)) else { break };
            let (known, was_behind) =
                found.get_or_insert_with(|| (Byte::fit(Vec::new(), bytes.len() as u64), behind_pointer));
            // A constant that appears only after the entry has been assigned.
            let is_first = location.from.is_none_or(|from| from == self.entry);
            for (known, byte) in known.iter_mut().zip(bytes).filter(|_| *was_behind == behind_pointer) {
                if *known == Byte::Unknown && (is_first || matches!(byte, Byte::At(_))) {
                    *known = byte;
                }
            }
        }
        Ok(found)
    }
}

/// If two arguments seem to arrive in one place, one has been assigned from the other.
fn forget_shared(arguments: &mut [Operand]) {
    let mut owners = rustc_hash::FxHashMap::default();
    for (index, argument) in arguments.iter().enumerate() {
        for &byte in argument.bytes.iter().filter(|byte| matches!(byte, Byte::At(_))) {
            owners.entry(byte).or_insert(Some(index)).take_if(|owner| *owner != index);
        }
    }
    let all = arguments.iter_mut().flat_map(|argument| &mut argument.bytes);
    all.filter(|byte| owners.get(byte) == Some(&None)).for_each(|byte| *byte = Byte::Unknown);
}

fn passed(passing: &Passing, integers: &[u16], size: u64) -> Whereabouts {
    let on_stack = |offset: u64| u16::try_from(offset / 8).ok().map(|words| RETURN_ADDRESS + 1 + u32::from(words));
    let word = |location: &Location| {
        let place = match *location {
            Location::Integer(index) => integers.get(usize::from(index)).and_then(|&register| place_of(register)),
            Location::Vector { register, lane: lane @ 0..2 } => {
                place_of(FIRST_VECTOR + u16::from(register)).map(|place| place + u32::from(lane))
            }
            Location::Stack(offset) => on_stack(offset),
            _ => None,
        };
        Byte::at(place, 8)
    };
    match passing {
        Passing::Direct(locations) => (locations.iter().flat_map(word).collect(), false),
        Passing::Stack(offset) => (Byte::at(on_stack(*offset), size.min(LARGEST)), false),
        Passing::Indirect(location) => (word(location), true),
    }
}

/// A result in memory is found by the address that the caller passed: LLVM's private functions do not return it.
fn in_memory() -> Whereabouts {
    (Byte::at(Some(KEPT), 8), true)
}

/// rustc returns a scalar, or a pair of them, in a register each; any other word in rax; and the rest in memory.
fn rust_result(shape: &Shape, symbol: &str, arguments: &[Operand]) -> Option<Whereabouts> {
    let mut leaves = BTreeSet::new();
    let is_plain = add_leaves(shape, 0, &mut leaves, 0).is_some();
    let leaves = Vec::from_iter(leaves);
    let in_registers = is_plain
        && match leaves[..] {
            [(0, size, _)] => size == shape.size,
            [(0, first, _), (offset, second, _)] => {
                second <= 8 && offset == first.next_multiple_of(second) && offset <= 8
            }
            _ => false,
        };
    // A function with a name of C's may have C's convention too, and DWARF does not say.
    let is_scalar = in_registers && leaves.len() == 1;
    if !is_scalar && !names::is_rust(symbol) {
        return None;
    }
    if in_registers {
        let (mut bytes, mut integers, mut vectors) = (Vec::new(), INTEGER_RESULTS.into_iter(), FIRST_VECTOR..);
        for (offset, size, is_float) in leaves {
            let register = if is_float { vectors.next() } else { integers.next() };
            bytes = [Byte::fit(bytes, offset), Byte::at(place_of(register?), size)].concat();
        }
        return Some((bytes, false));
    }
    if shape.size <= 8 {
        return Some((Byte::at(place_of(INTEGER_RESULTS[0]), 8), false));
    }
    let first_register = Byte::at(place_of(INTEGER_ARGUMENTS[0]), 1)[0];
    (!arguments.iter().any(|argument| argument.bytes.contains(&first_register))).then(in_memory)
}

/// The offset and size of each scalar in any variant, and whether it is a float. `None` if there are surely many.
fn add_leaves(shape: &Shape, offset: u64, leaves: &mut BTreeSet<(u64, u64, bool)>, depth: usize) -> Option<()> {
    let mut add = |shape, at: u64| add_leaves(shape, offset.checked_add(at)?, leaves, depth + 1);
    match shape.form() {
        _ if shape.size == 0 => Some(()),
        _ if shape.size > 16 || depth == DEEPEST => None,
        Form::Struct(members) => members.iter().try_for_each(|member| add(&member.shape, member.offset)),
        Form::Variants(tag, variants) => {
            tag.iter().try_for_each(|tag| add(&tag.shape, tag.offset))?;
            variants.iter().try_for_each(|variant| add(&variant.shape, 0))
        }
        Form::Opaque | Form::Array(..) => None,
        form => {
            let is_float = matches!(form, Form::Scalar(scalar) if is_float(*scalar));
            leaves.extend((0..shape.size).step_by(8).map(|word| (offset + word, shape.size.min(8), is_float)));
            Some(())
        }
    }
}
