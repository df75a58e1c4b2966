//! Where a function's arguments are at its entry, and its result at its return. Nothing is guessed: a byte
//! whose place is not certain is unknown.

use super::expression::Path;
use super::path::{Spot, suggestion};
use super::prologue::{Body, Prologue};
use super::result;
use super::shape::Shape;
use super::source::Function;
use crate::dwarf::{Language, Node};
use crate::program::names;
use crate::types::abi::{Call, Location, Passing};
use crate::types::{self, Kind, Parameter, Signature};
use anyhow::{Context, Result};
use gimli::constants as dw;
use hotfix_agent::probe::program::{RETURN_ADDRESS, place_of};

/// How much of an argument on the stack is copied.
const LARGEST: u64 = 256;
/// DWARF's numbers for the registers of [`Location::Integer`].
pub const INTEGER_ARGUMENTS: [u16; 6] = [5, 4, 1, 2, 8, 9];
pub const FIRST_VECTOR: u16 = 17;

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
        let (signature, is_rust) = (Signature::of(node)?, node.origin()?.language()? == Language::Rust);
        let is_optimised_by_llvm = unit.producer.contains("clang") && unit.optimised;
        // LLVM drops a private function's unused parameters and results without renaming it. Old versions do not say so.
        let is_pruned =
            signature.convention == dw::DW_CC_nocall || is_optimised_by_llvm && !is_rust && !entity.external;
        let is_clone = names::is_derived(&function.symbol);
        // A clone for a constant keeps its result. gcc's other clones may not.
        let keeps_result = !is_clone || function.symbol.contains(".constprop.") && !function.symbol.contains(".isra.");
        let call = if !keeps_result || is_rust { None } else { Call::of(&signature)? };
        let is_irregular = is_pruned || is_clone || departs_from_psabi(node, &signature, &unit.producer)?;
        let (described, is_rust_call) = (Described::new(function, node)?, names::is_rust(&function.symbol));

        let mut all = Vec::new();
        for (index, parameter) in signature.parameters.iter().enumerate() {
            let shape = Shape::of(parameter.ty);
            let place = match call.as_ref().filter(|_| !is_irregular).map(|call| &call.arguments[index]) {
                // LLVM's callers pass nothing for a parameter that they know to be unused.
                Some(passing) if is_optimised_by_llvm && !described.is_used(parameter, passing, shape.size) => None,
                Some(passing) => Some(passed(passing, &INTEGER_ARGUMENTS, shape.size)),
                None => described.locate(parameter, shape.size, is_rust_call && result::goes_by_address(&shape))?,
            };
            // A pack's parameters share a name, and some have none.
            let is_unique = |name: &&str| signature.parameters.iter().filter(|it| it.name == Some(name)).count() == 1;
            let name = parameter.name.filter(is_unique).map_or_else(|| format!("arg{index}"), String::from);
            all.push(Operand::new(name, shape, place, false));
        }
        forget_shared(&mut all);
        let shape = Shape::of(signature.result);
        if shape.size > 0 {
            let place = match call.map(|call| call.result) {
                Some(Passing::Indirect(_)) => result::in_memory(&all),
                Some(direct) => Some(passed(&direct, &result::INTEGERS, shape.size)),
                None => (is_rust && !is_clone).then(|| result::of_rust(&shape, &function.symbol, &all)).flatten(),
            };
            let place = place.filter(|(bytes, behind)| !is_pruned || *behind || result::is_used(function, bytes));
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

    /// The place at the entry that `KEPT` stands for, if the result needs it.
    pub fn kept(&self) -> Option<u32> {
        place_of(INTEGER_ARGUMENTS[0]).filter(|_| self.all.iter().any(|it| it.at_return && it.behind_pointer))
    }
}

/// The bytes of a value, or if the flag is set, of its address.
pub type Whereabouts = (Vec<Byte>, bool);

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

    fn is_used(&self, parameter: &Parameter, passing: &Passing, size: u64) -> bool {
        // One on the stack has a location whether or not anything is ever put there.
        let is_idle =
            matches!(*passing, Passing::Stack(at) if !self.prologue.body.mentions(at as i64..(at + size) as i64));
        !is_idle && self.find(parameter).is_some_and(|node| node.has(dw::DW_AT_location))
    }

    fn locate(&self, parameter: &Parameter, size: u64, by_address: bool) -> Result<Option<Whereabouts>> {
        let Some(node) = self.find(parameter) else { return Ok(None) };
        if let Some(constant) = node.wide_number(dw::DW_AT_const_value) {
            return Ok(Some((Byte::fit(Byte::known(constant), size.min(LARGEST)), false)));
        }
        let bases = self.function.locations(dw::DW_AT_frame_base, self.entry)?;
        let base = bases.first().filter(|base| base.from.is_none());
        let mut found: Option<Whereabouts> = None;
        // LLVM describes each part of an argument from where the function first loads it.
        for location in node.locations(dw::DW_AT_location, self.entry)? {
            let Some((mut bytes, mut behind_pointer)) = self.prologue.locate(&location, base, size.min(LARGEST)) else {
                break;
            };
            // Where only the address is on the stack, LLVM describes that place as if the value were there.
            let is_on_stack = Byte::run(&bytes, 8).is_some_and(|at| at / 8 > RETURN_ADDRESS);
            if by_address && is_on_stack && location.operations.len() == 1 {
                (bytes, behind_pointer) = (Byte::fit(bytes, 8), true);
            }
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

/// Whether the signature may mislead as to where the arguments are.
fn departs_from_psabi(function: Node, signature: &Signature, producer: &str) -> Result<bool> {
    // Before version 18, clang splits an `__int128` between the last register and the stack.
    let is_wide = |it: &Parameter| matches!(it.ty.kind(), Ok(Kind::Scalar(it)) if it.is_integer() && it.size == 16);
    let may_split = producer.contains("clang") && signature.parameters.iter().skip(3).any(is_wide);
    Ok(may_split || signature.convention != dw::DW_CC_normal || types::has_hidden_parameter(function)?)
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
