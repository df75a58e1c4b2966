//! Structs, classes, unions and Rust enums: where their parts lie.

use super::model::{Kind, Scalar, TOO_DEEP, Type};
use crate::dwarf::{MAX_DEPTH, Node};
use anyhow::{Result, ensure};
use gimli::constants as dw;

/// Anonymous members are flattened, so a small file could otherwise describe any number.
const MAX_FIELDS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Record<'a>(pub Node<'a>);

#[derive(Default)]
pub struct Layout<'a> {
    /// Bases and members, with those of anonymous structs and unions in their place.
    pub fields: Vec<Field<'a>>,
    /// Of a Rust enum. Its discriminant is among the fields.
    pub variants: Vec<Variant<'a>>,
    pub methods: Vec<Node<'a>>,
}

#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub name: &'a str,
    pub role: Role,
    pub ty: Type<'a>,
    pub bit_offset: u64,
    /// The width of a bit-field.
    pub bit_size: Option<u64>,
    /// Where the source states one.
    pub alignment: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Member,
    /// A member of a union, which shares its place.
    Alternative,
    Base,
    /// Its offset is in the vtable, and given here as zero.
    VirtualBase,
    VtablePointer,
    Discriminant,
}

pub struct Variant<'a> {
    pub name: &'a str,
    /// `None` for the variant that every other value stands for.
    pub discriminant: Option<i128>,
    /// A struct that spans the whole enum.
    pub ty: Type<'a>,
}

impl Field<'_> {
    /// In bytes, rounded down.
    pub fn offset(&self) -> u64 {
        self.bit_offset / 8
    }
}

impl<'a> Record<'a> {
    pub fn is_defined(self) -> bool {
        !self.0.flag(dw::DW_AT_declaration)
    }

    pub fn size(self) -> u64 {
        self.0.number(dw::DW_AT_byte_size).unwrap_or(0)
    }

    /// Itself, or if it is only declared, the first definition of its name in any unit.
    pub fn definition(self) -> Result<Option<Self>> {
        if self.is_defined() { Ok(Some(self)) } else { Ok(self.definitions()?.first().copied()) }
    }

    /// Every definition with this record's name and scope.
    pub fn definitions(self) -> Result<Vec<Self>> {
        let Some(name) = self.0.name() else { return Ok(Vec::new()) };
        let scope = self.0.scope()?;
        let mut found = Vec::new();
        for node in self.0.info().types_named(name)? {
            if node.tag() != dw::DW_TAG_typedef
                && let Kind::Record(record) = Type::at(node).kind()?
                && record.is_defined()
                && node.scope()? == scope
            {
                found.push(record);
            }
        }
        Ok(found)
    }

    pub fn layout(self) -> Result<Layout<'a>> {
        let mut layout = Layout::default();
        self.add_to(&mut layout, 0, 0, &mut 0)?;
        Ok(layout)
    }

    fn add_to(self, layout: &mut Layout<'a>, base: u64, depth: usize, visited: &mut usize) -> Result<()> {
        ensure!(depth < MAX_DEPTH, TOO_DEEP);
        for child in self.0.children()? {
            *visited += 1;
            ensure!(depth == 0 || *visited < MAX_FIELDS, "a type has more than {MAX_FIELDS} fields");
            match child.tag() {
                // DWARF 4 describes a static member as a declared one.
                dw::DW_TAG_member if !child.flag(dw::DW_AT_declaration) => {
                    let mut field = Field::of(child, base)?;
                    if field.name.starts_with("_vptr") && child.flag(dw::DW_AT_artificial) {
                        (field.name, field.role) = ("vtable pointer", Role::VtablePointer);
                    } else if self.0.tag() == dw::DW_TAG_union_type {
                        field.role = Role::Alternative;
                    }
                    match field.name.is_empty().then(|| field.ty.kind()).transpose()? {
                        Some(Kind::Record(inner)) => inner.add_to(layout, field.bit_offset, depth + 1, visited)?,
                        _ => layout.fields.push(field),
                    }
                }
                dw::DW_TAG_inheritance => {
                    let field = Field::of(child, base)?;
                    let role = if is_virtual(child) { Role::VirtualBase } else { Role::Base };
                    layout.fields.push(Field { name: bare_name(field.ty.label()?.unwrap_or_default()), role, ..field });
                }
                dw::DW_TAG_variant_part => add_variants(child, layout)?,
                dw::DW_TAG_subprogram => layout.methods.push(child),
                _ => {}
            }
        }
        Ok(())
    }
}

pub(super) fn is_virtual(node: Node) -> bool {
    node.number(dw::DW_AT_virtuality).is_some_and(|virtuality| virtuality != 0)
}

/// A name without its template arguments, which each compiler spells in its own way.
pub(super) fn bare_name(name: &str) -> &str {
    name.split('<').next().unwrap_or(name)
}

/// The types that a record or function is instantiated on.
pub(super) fn template_arguments<'a>(node: Node<'a>) -> Result<Vec<(&'a str, Type<'a>)>> {
    let mut arguments = Vec::new();
    for child in node.children()? {
        let members = match child.tag() {
            dw::DW_TAG_template_type_parameter => vec![child],
            dw::DW_TAG_GNU_template_parameter_pack => child.children()?,
            _ => continue,
        };
        for member in members.into_iter().filter(|member| member.tag() == dw::DW_TAG_template_type_parameter) {
            arguments.push((child.name().unwrap_or_default(), Type::of(member)?));
        }
    }
    Ok(arguments)
}

fn add_variants<'a>(part: Node<'a>, layout: &mut Layout<'a>) -> Result<()> {
    let mut storage = None;
    if let Some(member) = part.follow(dw::DW_AT_discr)? {
        let field = Field { name: "discriminant", role: Role::Discriminant, ..Field::of(member, 0)? };
        if let Kind::Scalar(scalar) = field.ty.kind()? {
            storage = Some(scalar);
        }
        layout.fields.push(field);
    }
    for variant in part.children()?.into_iter().filter(|node| node.tag() == dw::DW_TAG_variant) {
        let value = variant.wide_number(dw::DW_AT_discr_value);
        for member in variant.children()? {
            let ty = Type::of(member)?;
            let name = ty.label()?.unwrap_or_default();
            let discriminant = storage.zip(value).map(|(storage, value)| Scalar::value(storage, value));
            layout.variants.push(Variant { name, discriminant, ty });
        }
    }
    Ok(())
}

impl<'a> Field<'a> {
    fn of(member: Node<'a>, base: u64) -> Result<Self> {
        let ty = Type::of(member)?;
        let mut bit_size = member.number(dw::DW_AT_bit_size);
        let byte = member.position(dw::DW_AT_data_member_location).unwrap_or(0);
        let mut bit_offset = member.number(dw::DW_AT_data_bit_offset).unwrap_or(byte.wrapping_mul(8));
        if let Some(width) = bit_size {
            let type_size = ty.size()?.unwrap_or(0);
            // The older form counts from the most significant bit of a storage unit, and may be negative.
            if let Some(from_top) = member.number(dw::DW_AT_bit_offset) {
                let unit = member.number(dw::DW_AT_byte_size).unwrap_or(type_size).wrapping_mul(8);
                bit_offset = bit_offset.wrapping_add(unit).wrapping_sub(from_top).wrapping_sub(width);
            }
            // clang describes a bit-field that fills its type as a plain member.
            bit_size = bit_size.filter(|_| width != type_size.wrapping_mul(8) || !bit_offset.is_multiple_of(8));
        }
        Ok(Self {
            name: member.name().unwrap_or_default(),
            role: Role::Member,
            ty,
            bit_offset: bit_offset.wrapping_add(base),
            bit_size,
            alignment: member.number(dw::DW_AT_alignment),
        })
    }
}
