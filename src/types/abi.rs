//! Where arguments and results travel, by the x86-64 System V psABI (3.2.3) and the Itanium C++ ABI.

use super::model::{Kind, Scalar, ScalarClass, Signature, TOO_DEEP, Type};
use super::record::{Record, Role, bare_name, is_virtual};
use crate::dwarf::{MAX_DEPTH, Node};
use anyhow::{Result, ensure};
use gimli::constants as dw;
use rustc_hash::FxHashSet;

/// The places of one function's arguments and result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// One for each of the signature's parameters.
    pub arguments: Vec<Passing>,
    pub result: Passing,
    /// The size of the named arguments on the stack, a multiple of 8.
    pub stack_bytes: u64,
    pub stack_alignment: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Passing {
    /// A place for each eightbyte of the value; none for `void` and empty types.
    Direct(Vec<Location>),
    /// The value is in memory, at this offset from the first byte above the return address.
    Stack(u64),
    /// The value's address is in this place.
    Indirect(Location),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// For arguments rdi, rsi, rdx, rcx, r8 and r9; for results rax and rdx.
    Integer(u8),
    /// One eightbyte of `xmm<register>`, or of the wider register that holds it.
    Vector {
        register: u8,
        lane: u8,
    },
    /// Part of `st<n>`.
    X87(u8),
    /// An offset from the first byte above the return address.
    Stack(u64),
    Padding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Nothing,
    Integer,
    Sse,
    SseUp,
    X87,
    X87Up,
    Memory,
}

/// How a type travels, before registers run out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Transport {
    Eightbytes(Vec<Class>),
    Memory,
    /// A C++ object that cannot be copied bit by bit.
    Reference,
}

const INTEGER_REGISTERS: u8 = 6;
const VECTOR_REGISTERS: u8 = 8;
/// The widest value that travels in registers: a `__m512`.
const MAX_IN_REGISTERS: u64 = 64;

#[derive(Clone, Copy, Default)]
struct Used {
    integer: u8,
    vector: u8,
}

impl Call {
    /// `None` if a type that travels by value is defined nowhere.
    pub fn of(signature: &Signature) -> Result<Option<Self>> {
        let Some(result) = transport(signature.result)? else { return Ok(None) };
        let mut used = Used::default();
        let result = match result {
            Transport::Eightbytes(classes) => Passing::Direct(Used::default().assign(&classes)),
            Transport::Memory | Transport::Reference => {
                used.integer = 1;
                Passing::Indirect(Location::Integer(0))
            }
        };
        let mut call = Self { arguments: Vec::new(), result, stack_bytes: 0, stack_alignment: 16 };
        for parameter in &signature.parameters {
            let (Some(transport), Some(size)) = (transport(parameter.ty)?, parameter.ty.size()?) else {
                return Ok(None);
            };
            let in_registers = match &transport {
                Transport::Eightbytes(classes) => used.take(classes),
                Transport::Reference => used.take(&[Class::Integer]),
                Transport::Memory => None,
            };
            let passing = match (transport, in_registers) {
                (Transport::Reference, Some(places)) => Passing::Indirect(places[0]),
                (Transport::Reference, None) => Passing::Indirect(Location::Stack(call.push(8, 8)?)),
                (_, Some(places)) => Passing::Direct(places),
                (_, None) => Passing::Stack(call.push(size, Type(parameter.ty.bare()?).alignment()?)?),
            };
            call.arguments.push(passing);
        }
        Ok(Some(call))
    }

    fn push(&mut self, size: u64, alignment: u64) -> Result<u64> {
        let offset = self.stack_bytes.next_multiple_of(alignment.max(8));
        ensure!(size.max(offset) <= u32::MAX.into(), "a function takes more than 4 GiB of arguments");
        self.stack_bytes = offset + size.next_multiple_of(8);
        self.stack_alignment = self.stack_alignment.max(alignment);
        Ok(offset)
    }
}

impl Used {
    /// Registers for a whole argument, or for none of it.
    fn take(&mut self, classes: &[Class]) -> Option<Vec<Location>> {
        let mut after = *self;
        let places = after.assign(classes);
        let fits = after.integer <= INTEGER_REGISTERS && after.vector <= VECTOR_REGISTERS;
        (fits && !classes.contains(&Class::X87)).then(|| {
            *self = after;
            places
        })
    }

    fn assign(&mut self, classes: &[Class]) -> Vec<Location> {
        let next = |counter: &mut u8| std::mem::replace(counter, *counter + 1);
        let (mut places, mut x87) = (Vec::new(), 0);
        for class in classes {
            places.push(match (class, places.last()) {
                (Class::Integer, _) => Location::Integer(next(&mut self.integer)),
                (Class::SseUp, Some(&Location::Vector { register, lane })) => {
                    Location::Vector { register, lane: lane + 1 }
                }
                (Class::Sse | Class::SseUp, _) => Location::Vector { register: next(&mut self.vector), lane: 0 },
                (Class::X87, _) => Location::X87(next(&mut x87)),
                (Class::X87Up, Some(&lower)) => lower,
                _ => Location::Padding,
            });
        }
        places
    }
}

/// `None` if the type, or a part of it, is defined nowhere.
pub(super) fn transport(ty: Type) -> Result<Option<Transport>> {
    match ty.kind()? {
        Kind::Void => return Ok(Some(Transport::Eightbytes(Vec::new()))),
        Kind::Scalar(Scalar { class: ScalarClass::ComplexX87, .. }) => {
            return Ok(Some(Transport::Eightbytes([Class::X87, Class::X87Up].repeat(2))));
        }
        _ => {}
    }
    let (Some(size), Some(is_plain)) = (ty.size()?, copies_bitwise(ty)?) else { return Ok(None) };
    if !is_plain {
        return Ok(Some(Transport::Reference));
    }
    if size > MAX_IN_REGISTERS {
        return Ok(Some(Transport::Memory));
    }
    let mut classifier = Classifier { classes: vec![Class::Nothing; size.div_ceil(8) as usize], seen: <_>::default() };
    classifier.add(ty, 0, 0)?;
    let classes = classifier.classes;
    let is_one_vector = || classes[0] == Class::Sse && classes[1..].iter().all(|&class| class == Class::SseUp);
    let stray_x87 = classes.windows(2).any(|pair| pair[1] == Class::X87Up && pair[0] != Class::X87);
    let in_memory = classes.contains(&Class::Memory) || stray_x87 || (size > 16 && !is_one_vector());
    Ok(Some(if in_memory { Transport::Memory } else { Transport::Eightbytes(classes) }))
}

struct Classifier<'a> {
    classes: Vec<Class>,
    seen: FxHashSet<(Type<'a>, u64)>,
}

impl<'a> Classifier<'a> {
    fn add(&mut self, ty: Type<'a>, offset: u64, depth: usize) -> Result<()> {
        ensure!(depth < MAX_DEPTH, TOO_DEEP);
        let size = ty.size()?.unwrap_or(0).min(MAX_IN_REGISTERS);
        if offset >= MAX_IN_REGISTERS || size == 0 || !self.seen.insert((ty, offset)) {
            return Ok(());
        }
        let (first, rest) = match ty.kind()? {
            Kind::Record(record) => return self.add_record(record, offset, depth),
            Kind::Array(array) if !array.is_vector => {
                let stride = array.element.size()?.unwrap_or(size).max(1) as usize;
                return (0..size).step_by(stride).try_for_each(|at| self.add(array.element, offset + at, depth + 1));
            }
            Kind::Array(_) if size >= 8 => (Class::Sse, Class::SseUp),
            Kind::Scalar(scalar) => match scalar.class {
                ScalarClass::Float => (Class::Sse, Class::SseUp),
                ScalarClass::Other(code) if code == dw::DW_ATE_decimal_float.0 => (Class::Sse, Class::SseUp),
                ScalarClass::Complex => (Class::Sse, Class::Sse),
                ScalarClass::X87 => (Class::X87, Class::X87Up),
                ScalarClass::ComplexX87 => (Class::Memory, Class::Memory),
                _ => (Class::Integer, Class::Integer),
            },
            _ => (Class::Integer, Class::Integer),
        };
        let is_aligned = offset.is_multiple_of(Type(ty.bare()?).alignment()?);
        self.merge(offset / 8, if is_aligned { first } else { Class::Memory });
        (offset / 8 + 1..(offset + size).div_ceil(8)).for_each(|eightbyte| self.merge(eightbyte, rest));
        Ok(())
    }

    fn add_record(&mut self, record: Record<'a>, offset: u64, depth: usize) -> Result<()> {
        let layout = record.definition()?.unwrap_or(record).layout()?;
        for field in layout.fields.iter().filter(|field| field.offset() < MAX_IN_REGISTERS) {
            let Some(width) = field.bit_size else {
                self.add(field.ty, offset + field.offset(), depth + 1)?;
                continue;
            };
            let start = offset * 8 + field.bit_offset;
            (start / 64..(start + width.min(128)).div_ceil(64)).for_each(|at| self.merge(at, Class::Integer));
        }
        layout.variants.iter().try_for_each(|variant| self.add(variant.ty, offset, depth + 1))
    }

    fn merge(&mut self, eightbyte: u64, class: Class) {
        let Some(merged) = self.classes.get_mut(eightbyte as usize) else { return };
        *merged = match (*merged, class) {
            (old, new) if old == new || old == Class::Nothing => new,
            (Class::Memory, _) | (_, Class::Memory) => Class::Memory,
            (Class::Integer, _) | (_, Class::Integer) => Class::Integer,
            (Class::X87 | Class::X87Up, _) | (_, Class::X87 | Class::X87Up) => Class::Memory,
            _ => Class::Sse,
        };
    }
}

/// Whether a type is trivial for the purposes of calls. clang says so; for gcc it follows from the members.
fn copies_bitwise(ty: Type) -> Result<Option<bool>> {
    let (mut pending, mut seen) = (vec![ty], FxHashSet::default());
    let mut verdict = Some(true);
    while let Some(ty) = pending.pop() {
        let Kind::Record(record) = ty.element()?.0.kind()? else { continue };
        let Some(record) = record.definition()? else {
            verdict = None;
            continue;
        };
        match record.0.number(dw::DW_AT_calling_convention).map(|code| gimli::DwCc(code as u8)) {
            Some(dw::DW_CC_pass_by_reference) => return Ok(Some(false)),
            None if seen.insert(record) => {
                let layout = record.layout()?;
                let is_dynamic = layout.fields.iter().any(|field| field.role == Role::VirtualBase);
                if is_dynamic || has_special_copying(record, &layout.methods)? {
                    return Ok(Some(false));
                }
                pending.extend(layout.fields.iter().map(|field| field.ty));
            }
            _ => {}
        }
    }
    Ok(verdict)
}

fn has_special_copying(record: Record, methods: &[Node]) -> Result<bool> {
    let class = record.0.name().map(bare_name);
    let (mut deleted, mut trivial) = (false, false);
    for &method in methods {
        let name = method.name().unwrap_or_default();
        let is_provided = !method.flag(dw::DW_AT_artificial)
            && method.number(dw::DW_AT_defaulted) != Some(dw::DW_DEFAULTED_in_class.0.into());
        let copies = Some(name) == class && takes_only_its_class(method, record)?;
        if copies && method.flag(dw::DW_AT_deleted) {
            deleted = true;
        } else if is_virtual(method) || (is_provided && (copies || name.starts_with('~'))) {
            return Ok(true);
        } else {
            trivial |= copies;
        }
    }
    Ok(deleted && !trivial)
}

fn takes_only_its_class(constructor: Node, record: Record) -> Result<bool> {
    let [_, source] = Signature::of(constructor)?.parameters[..] else { return Ok(false) };
    let is_reference = source.ty.bare()?.is_some_and(|node| node.tag() != dw::DW_TAG_pointer_type);
    let Kind::Pointer(target) = source.ty.kind()? else { return Ok(false) };
    Ok(is_reference && target.label()? == record.0.name())
}
