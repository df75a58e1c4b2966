//! Turns bytes into values, following pointers into a live process or into what a probe has copied.

use super::path::Spot;
use super::shape::{DEEPEST, Extent, Form, Member, Sequence, Shape, Variant};
use super::value::{Fields, Value};
use crate::types::{Scalar, ScalarClass};
use hotfix_injector::{Address, Process};

/// How many values one decoding makes, and how many bytes of one object it reads, at most.
const MOST_VALUES: usize = 200_000;
const LARGEST: u64 = 1 << 24;

/// How much of a value is shown.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many pointers are followed in a row. Strings, slices and vectors do not count.
    pub depth: u32,
    /// The most bytes of a string. A list gets an eighth as many elements.
    pub length: u64,
}

impl Limits {
    pub(super) fn elements(self) -> u64 {
        self.length.div_ceil(8)
    }
}

pub trait Memory {
    /// As many of the bytes as are known; none if the address is bad. `None` if it was never looked at.
    fn fetch(&self, address: Address, length: u64) -> Option<Vec<u8>>;
}

impl Memory for Process {
    fn fetch(&self, address: Address, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length.min(LARGEST) as usize];
        let read = self.read_some(address, &mut bytes);
        bytes.truncate(read);
        Some(bytes)
    }
}

/// Some of a value's bytes may be unknown, and those past the end were left out.
pub type Bytes = [Option<u8>];

pub struct Decoder<'m> {
    memory: &'m dyn Memory,
    limits: Limits,
    values_left: usize,
    nesting: usize,
}

impl<'m> Decoder<'m> {
    pub fn new(memory: &'m dyn Memory, limits: Limits) -> Self {
        Self { memory, limits, values_left: MOST_VALUES, nesting: 0 }
    }

    /// The value at `spot`, within the one that `root` holds.
    pub fn spot(&mut self, spot: &Spot, root: &Bytes) -> Value {
        let mut bytes = from(root, spot.offset).to_vec();
        for (offset, length) in spot.reads(self.limits) {
            let Some(pointer) = word(&bytes, 0).map(Address) else { return Value::Unknown };
            match self.fetch(pointer, offset, length) {
                Ok(more) => bytes = more,
                Err(Value::Null | Value::BadPointer(_)) => return Value::BadPointer(pointer),
                Err(_) => return Value::Unknown,
            }
        }
        match word(&bytes, 0) {
            Some(pointer) if spot.as_text => self.c_string(Address(pointer)),
            _ => self.field(spot.shape, spot.bits, &bytes, self.limits.depth),
        }
    }

    fn field(&mut self, shape: &Shape, bits: Option<(u32, u32)>, bytes: &Bytes, depth: u32) -> Value {
        let Some((shift, width)) = bits else { return self.value(shape, bytes, depth) };
        let Some(unit) = number(bytes, u64::from(shift + width).div_ceil(8)) else { return Value::Unknown };
        let (top, unused) = (unit << (128 - shift - width), 128 - width);
        let widened = match shape.form() {
            Form::Scalar(scalar) | Form::Enum(scalar, _) if scalar.class == ScalarClass::Signed => {
                (top as i128 >> unused) as u128
            }
            _ => top >> unused,
        };
        self.value(shape, &widened.to_le_bytes().map(Some), depth)
    }

    fn value(&mut self, shape: &Shape, bytes: &Bytes, depth: u32) -> Value {
        if self.values_left == 0 || self.nesting == DEEPEST || bytes.is_empty() && shape.size > 0 {
            return Value::Omitted;
        }
        if shape.size > 0 && bytes.iter().take(shape.size as usize).all(Option::is_none) {
            return Value::Unknown;
        }
        self.values_left -= 1;
        self.nesting += 1;
        let value = self.by_form(shape, bytes, depth);
        self.nesting -= 1;
        value.unwrap_or(Value::Unknown)
    }

    fn by_form(&mut self, shape: &Shape, bytes: &Bytes, depth: u32) -> Option<Value> {
        Some(match shape.form() {
            Form::Opaque => return None,
            Form::Scalar(kind) => scalar(*kind, bytes)?,
            Form::Character => Value::Text(char::from_u32(number(bytes, 4)? as u32)?.into(), false),
            Form::Enum(kind, names) => {
                let value = kind.value(number(bytes, kind.size)?);
                let name = names.iter().find(|&&(_, other)| other == value);
                name.map_or(Value::Signed(value), |&(name, _)| Value::Name(name.into()))
            }
            Form::Pointer(target) => self.pointer(target, Address(word(bytes, 0)?), depth),
            Form::Array(element, count) if element.is_char() => {
                let (known, count) = (bytes.iter().map_while(|&byte| byte), count.unwrap_or(u64::MAX));
                let known: Vec<u8> = known.take(count.min(self.limits.length + 1) as usize).collect();
                self.terminated(&known, known.len() as u64 == count)
            }
            Form::Array(element, Some(count)) => self.list(element, *count, bytes, depth),
            Form::Array(_, None) => Value::Omitted,
            Form::Struct(members) => Value::Struct(Fields(self.members(members, bytes, depth))),
            Form::Variants(tag, variants) => self.variant(tag.as_deref(), variants, bytes, depth)?,
            Form::Sequence(sequence) => self.sequence(sequence, bytes, depth)?,
        })
    }

    fn members(&mut self, members: &[Member], bytes: &Bytes, depth: u32) -> Vec<(String, Value)> {
        let mut fields = Vec::new();
        for member in members {
            // A flexible array's bytes are not the struct's.
            let bytes = if member.shape.size == 0 { &[] } else { from(bytes, member.offset) };
            match self.field(&member.shape, member.bits, bytes, depth) {
                Value::Struct(inherited) if member.is_base => fields.extend(inherited.0),
                value => fields.push((member.name.into(), value)),
            }
        }
        fields
    }

    fn variant(&mut self, tag: Option<&Member>, variants: &[Variant], bytes: &Bytes, depth: u32) -> Option<Value> {
        let tag = match tag.map(|tag| (tag.offset, tag.shape.form())) {
            Some((offset, Form::Scalar(kind))) => Some(kind.value(number(from(bytes, offset), kind.size)?)),
            _ => None,
        };
        let with = |tag| variants.iter().find(|variant| variant.tag == tag);
        let variant = with(tag).or_else(|| with(None))?;
        Some(match self.value(&variant.shape, bytes, depth) {
            Value::Struct(fields) if fields.0.is_empty() => Value::Name(variant.name.into()),
            data => Value::Variant(variant.name.into(), data.into()),
        })
    }

    fn pointer(&mut self, target: &Shape, address: Address, depth: u32) -> Value {
        match depth.checked_sub(1) {
            _ if address.is_null() => Value::Null,
            _ if target.is_char() => self.c_string(address),
            Some(depth) if target.size > 0 => match self.fetch(address, 0, target.size) {
                Ok(bytes) => Value::Pointer(self.value(target, &bytes, depth).into()),
                Err(value) => value,
            },
            _ => Value::Address(address),
        }
    }

    fn sequence(&mut self, sequence: &Sequence, bytes: &Bytes, depth: u32) -> Option<Value> {
        let start = Address(word(bytes, sequence.pointer)?);
        let size = sequence.element.as_ref().map_or(1, |element| element.size);
        let count = match sequence.extent {
            Extent::Count(at) => word(bytes, at)?,
            Extent::End(at) => (Address(word(bytes, at)?) - start).checked_div(size)?,
        };
        let length = count.saturating_mul(size).min(sequence.most_bytes(self.limits));
        let contents = if length == 0 { Ok(Vec::new()) } else { self.fetch(start, 0, length) };
        Some(match (contents, &sequence.element) {
            (Err(value), _) => value,
            (Ok(contents), Some(element)) => self.list(element, count, &contents, depth),
            (Ok(contents), None) => {
                text(&Vec::from_iter(contents.iter().flatten().copied()), count > contents.len() as u64)
            }
        })
    }

    fn list(&mut self, element: &Shape, count: u64, bytes: &Bytes, depth: u32) -> Value {
        let whole = (bytes.len() as u64).checked_div(element.size).unwrap_or(count);
        let shown = count.min(self.limits.elements()).min(whole).min(self.values_left as u64);
        let values = (0..shown).map(|index| self.value(element, from(bytes, index * element.size), depth));
        Value::List(values.chain((shown < count).then_some(Value::Omitted)).collect())
    }

    fn c_string(&self, address: Address) -> Value {
        match self.fetch(address, 0, self.limits.length + 1) {
            Ok(bytes) => self.terminated(&Vec::from_iter(bytes.into_iter().flatten()), false),
            Err(value) => value,
        }
    }

    /// The text before the first NUL. It may go on unless `bytes` has one, or `is_all` there is.
    fn terminated(&self, bytes: &[u8], is_all: bool) -> Value {
        let end = memchr::memchr(0, bytes).or(is_all.then_some(bytes.len()));
        let shown = end.unwrap_or(bytes.len()).min(self.limits.length as usize);
        text(&bytes[..shown], end != Some(shown))
    }

    /// The bytes behind a pointer, or else how the pointer is shown.
    fn fetch(&self, pointer: Address, offset: u64, length: u64) -> Result<Vec<Option<u8>>, Value> {
        match self.memory.fetch(pointer + offset, length) {
            _ if pointer.is_null() => Err(Value::Null),
            None => Err(Value::Address(pointer)),
            Some(bytes) if bytes.is_empty() && length > 0 => Err(Value::BadPointer(pointer)),
            Some(bytes) => Ok(bytes.into_iter().map(Some).collect()),
        }
    }
}

impl Sequence<'_> {
    /// How much of its contents is ever shown.
    pub(super) fn most_bytes(&self, limits: Limits) -> u64 {
        self.element.as_ref().map_or(limits.length, |element| element.size.saturating_mul(limits.elements()))
    }
}

fn scalar(kind: Scalar, bytes: &Bytes) -> Option<Value> {
    let bits = || number(bytes, kind.size);
    Some(match (kind.class, kind.size) {
        (ScalarClass::Bool, _) => Value::Bool(bits()? & 1 != 0),
        (ScalarClass::Signed, _) => Value::Signed(kind.value(bits()?)),
        (ScalarClass::Unsigned, _) => Value::Unsigned(bits()?),
        (ScalarClass::Float, 4) => Value::Float(f32::from_bits(bits()? as u32)),
        (ScalarClass::Float, 8) => Value::Double(f64::from_bits(bits()? as u64)),
        (ScalarClass::X87, _) => Value::Double(from_x87(number(bytes, 10)?)),
        (ScalarClass::Complex, _) => {
            let part = Scalar { class: ScalarClass::Float, size: kind.size / 2 };
            Value::List(vec![scalar(part, bytes)?, scalar(part, from(bytes, part.size))?])
        }
        _ => return None,
    })
}

/// The nearest `double` to a `long double`.
fn from_x87(bits: u128) -> f64 {
    let (significand, exponent) = (bits as u64, (bits >> 64) as i32 & 0x7fff);
    let size = match exponent {
        0x7fff if significand << 1 != 0 => f64::NAN,
        _ => significand as f64 / 2_f64.powi(63) * 2_f64.powi(exponent - 16383),
    };
    if bits >> 79 == 0 { size } else { -size }
}

fn text(bytes: &[u8], goes_on: bool) -> Value {
    Value::Text(String::from_utf8_lossy(bytes).into(), goes_on)
}

/// What is left of a value from `offset` on.
pub fn from<T>(bytes: &[T], offset: u64) -> &[T] {
    bytes.get(offset as usize..).unwrap_or_default()
}

fn number(bytes: &Bytes, size: u64) -> Option<u128> {
    let bytes = bytes.get(..size as usize).filter(|bytes| bytes.len() <= 16)?;
    bytes.iter().rev().try_fold(0, |number, &byte| Some(number << 8 | u128::from(byte?)))
}

fn word(bytes: &Bytes, offset: u64) -> Option<u64> {
    number(from(bytes, offset), 8).map(|number| number as u64)
}
