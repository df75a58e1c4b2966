//! What a type's bytes mean to a reader, worked out from DWARF once and only as far as it is needed.

use crate::dwarf::{Language, Node};
use crate::types::{Field, Kind, Record, Role, Scalar, ScalarClass, Type};
use anyhow::Result;
use gimli::constants as dw;
use std::cell::OnceCell;

/// How deep values nest before the rest is left out.
pub const DEEPEST: usize = 24;

pub struct Shape<'a> {
    pub ty: Type<'a>,
    pub size: u64,
    form: OnceCell<Form<'a>>,
}

pub enum Form<'a> {
    /// `void`, a function, a type that is only declared, or one whose DWARF is bad.
    Opaque,
    Scalar(Scalar),
    /// Rust's `char`.
    Character,
    Enum(Scalar, Vec<(&'a str, i128)>),
    Pointer(Box<Shape<'a>>),
    /// A count of `None` is a flexible array.
    Array(Box<Shape<'a>>, Option<u64>),
    Struct(Vec<Member<'a>>),
    /// A Rust enum. Each variant is a struct that spans the whole.
    Variants(Option<Box<Member<'a>>>, Vec<Variant<'a>>),
    Sequence(Sequence<'a>),
}

pub struct Member<'a> {
    pub name: &'a str,
    pub offset: u64,
    /// The shift and the width of a bit-field.
    pub bits: Option<(u32, u32)>,
    pub is_base: bool,
    pub shape: Shape<'a>,
}

pub struct Variant<'a> {
    pub name: &'a str,
    pub tag: Option<i128>,
    pub shape: Shape<'a>,
}

/// A string, slice or vector: a pointer and an extent, at these offsets.
pub struct Sequence<'a> {
    pub pointer: u64,
    pub extent: Extent,
    /// `None` for text.
    pub element: Option<Box<Shape<'a>>>,
}

#[derive(Clone, Copy)]
pub enum Extent {
    Count(u64),
    End(u64),
}

impl<'a> Shape<'a> {
    pub fn of(ty: Type<'a>) -> Self {
        match ty.size().ok().flatten() {
            // clang leaves the definition to libstdc++'s own debug info.
            None if is_std_string(ty) => Self { ty, size: 32, form: OnceCell::new() },
            size => Self { ty, size: size.unwrap_or(0), form: OnceCell::new() },
        }
    }

    pub fn form(&self) -> &Form<'a> {
        self.form.get_or_init(|| Form::of(self.ty).unwrap_or(Form::Opaque))
    }

    /// Whether a pointer to this, or an array of it, is a C string.
    pub fn is_char(&self) -> bool {
        self.size == 1 && self.ty.label().is_ok_and(|label| label == Some("char"))
    }

    fn array(ty: Type<'a>, element: Type<'a>, counts: &[Option<u64>]) -> Self {
        let Some((&count, inner)) = counts.split_first() else { return Self::of(element) };
        let element = Self::array(ty, element, inner);
        let size = element.size.saturating_mul(count.unwrap_or(0));
        Self { ty, size, form: Form::Array(Box::new(element), count).into() }
    }
}

impl<'a> Form<'a> {
    fn of(ty: Type<'a>) -> Result<Self> {
        Ok(match ty.kind()? {
            Kind::Scalar(Scalar { size: 0, .. }) => Self::Struct(Vec::new()),
            Kind::Scalar(Scalar { size: 4, .. }) if ty.label()? == Some("char") => Self::Character,
            Kind::Scalar(scalar) => Self::Scalar(scalar),
            Kind::Enum(enumeration) => Self::Enum(enumeration.scalar()?, enumeration.enumerators()?),
            Kind::Pointer(target) => Self::Pointer(Box::new(Shape::of(target))),
            Kind::Array(array) => Shape::array(ty, array.element, &array.counts).form.take().unwrap_or(Self::Opaque),
            Kind::Record(_) if is_std_string(ty) => {
                Self::Sequence(Sequence { pointer: 0, extent: Extent::Count(8), element: None })
            }
            Kind::Record(record) => match record.definition()? {
                Some(record) => {
                    Sequence::of(record)?.map_or_else(|| Self::of_record(record), |it| Ok(Self::Sequence(it)))?
                }
                None => Self::Opaque,
            },
            Kind::Void | Kind::Function(_) | Kind::MemberPointer(_) | Kind::Other(_) => Self::Opaque,
        })
    }

    fn of_record(record: Record<'a>) -> Result<Self> {
        let layout = record.layout()?;
        let shown = layout.fields.iter().filter(|field| !matches!(field.role, Role::VirtualBase | Role::VtablePointer));
        let mut members = shown.map(Member::of);
        if layout.variants.is_empty() {
            return Ok(Self::Struct(members.collect()));
        }
        let variants = layout.variants.iter().map(|variant| Variant {
            name: variant.name,
            tag: variant.discriminant,
            shape: Shape::of(variant.ty),
        });
        Ok(Self::Variants(members.next().map(Box::new), variants.collect()))
    }
}

impl<'a> Member<'a> {
    fn of(field: &Field<'a>) -> Self {
        Self {
            // Rust calls the fields of a tuple `__0`, `__1` and so on.
            name: field.name.strip_prefix("__").filter(|rest| rest.parse::<u32>().is_ok()).unwrap_or(field.name),
            offset: field.offset(),
            bits: field.bit_size.map(|width| ((field.bit_offset % 8) as u32, width.clamp(1, 64) as u32)),
            is_base: field.role == Role::Base,
            shape: Shape::of(field.ty),
        }
    }
}

impl<'a> Sequence<'a> {
    /// Knows the containers of Rust's standard library and of libstdc++ by their names and fields.
    fn of(record: Record<'a>) -> Result<Option<Self>> {
        let name = record.0.name().unwrap_or_default();
        let is_in = |library| record.0.scope().is_ok_and(|scope| scope.first() == Some(&library));
        let is_rust = record.0.language()? == Language::Rust;
        let boxed = name.strip_prefix("alloc::boxed::Box<").and_then(|rest| rest.rsplit_once(", "));
        let unsized_part = boxed.map_or(name, |(inner, _)| inner);
        let is_str = unsized_part.rsplit([' ', '&']).next() == Some("str");
        let (pointer, extent, is_text) = match name.split('<').next().unwrap_or(name) {
            _ if is_rust && (is_str || unsized_part.ends_with(']')) => ("data_ptr", "length", is_str),
            "String" | "Vec" if is_rust && is_in("alloc") => ("pointer", "len", name == "String"),
            "basic_string_view" if name.contains("<char,") => ("_M_str", "_M_len", true),
            "vector" if is_in("std") && !name.contains("<bool,") => ("_M_start", "_M_finish", false),
            _ => return Ok(None),
        };
        let find = |name| find(record, name, &mut 200);
        let (Some((pointer, pointer_type)), Some((at, _))) = (find(pointer)?, find(extent)?) else { return Ok(None) };
        let argument = record.0.children()?.into_iter().find(|node| node.tag() == dw::DW_TAG_template_type_parameter);
        let element = match (argument.map(Type::of).transpose()?, pointer_type.kind()?) {
            _ if is_text => None,
            (Some(element), _) | (None, Kind::Pointer(element)) => Some(Box::new(Shape::of(element))),
            _ => return Ok(None),
        };
        let extent = if extent == "_M_finish" { Extent::End(at) } else { Extent::Count(at) };
        Ok(Some(Self { pointer, extent, element }))
    }
}

/// The offset and type of the first field called `name`, at any depth, among the next `budget` fields.
fn find<'a>(record: Record<'a>, name: &str, budget: &mut u32) -> Result<Option<(u64, Type<'a>)>> {
    for field in record.layout()?.fields {
        let Some(left) = budget.checked_sub(1) else { break };
        *budget = left;
        if field.name == name {
            return Ok(Some((field.offset(), field.ty)));
        }
        if let Kind::Record(inner) = field.ty.kind()?
            && let Some((offset, ty)) = find(inner, name, budget)?
        {
            return Ok(Some((offset.wrapping_add(field.offset()), ty)));
        }
    }
    Ok(None)
}

/// libstdc++'s, whose layout its ABI fixes.
fn is_std_string(ty: Type) -> bool {
    let is_it = |node: Node| {
        node.name().is_some_and(|name| name.starts_with("basic_string<char, std::char_traits<char>, std::allocator"))
            && node.scope().is_ok_and(|scope| scope == ["std", "__cxx11"])
    };
    ty.bare().ok().flatten().is_some_and(is_it)
}

pub fn is_float(scalar: Scalar) -> bool {
    scalar.class == ScalarClass::Float && matches!(scalar.size, 4 | 8)
}
