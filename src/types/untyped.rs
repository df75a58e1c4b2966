//! Memory that does not say what it holds, into which code may cast or copy an object of any type.

use super::locals::pointee;
use super::model::{Kind, Type, any};
use crate::dwarf::{Language, Node};
use anyhow::Result;
use gimli::constants as dw;
use rustc_hash::FxHashSet;

pub(super) fn is_void_pointer(ty: Type) -> Result<bool> {
    let Kind::Pointer(target) = ty.kind()? else { return Ok(false) };
    Ok(target.bare()?.is_none_or(|target| matches!(target.name(), Some("c_void" | "()"))))
}

/// Whether `ty` is a `void *`, or is or points to a record with one.
pub(super) fn leads_to_void(ty: Type) -> Result<bool> {
    let fields = if let Kind::Record(record) = pointee(ty)?.0.kind()? { record.layout()?.fields } else { Vec::new() };
    any(fields.iter().map(|field| field.ty).chain([ty]), |ty| is_void_pointer(ty.element()?.0))
}

/// Whether an object of type `holder` has room for `size` bytes of another type: in an integer or an array of them, or
/// behind a pointer to `void` or to writable bytes.
pub(super) fn has_room(holder: Type, size: u64) -> Result<bool> {
    let (mut pending, mut seen) = (vec![holder], FxHashSet::default());
    while let Some(ty) = pending.pop() {
        let (element, _) = ty.element()?;
        let fits = match element.kind()? {
            Kind::Scalar(scalar) => scalar.is_integer() && ty.size()?.is_none_or(|room| room == 0 || room >= size),
            Kind::Record(record) if record.0.name() != Some("String") && seen.insert(record) => {
                let layout = record.layout()?;
                pending.extend(layout.fields.iter().map(|field| field.ty));
                pending.extend(layout.variants.iter().map(|variant| variant.ty));
                is_buffer(element)?
            }
            _ => is_buffer(element)?,
        };
        if fits {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether `ty` lets code write bytes somewhere else.
pub(super) fn is_buffer(ty: Type) -> Result<bool> {
    const IN_RUST: [&str; 4] = ["*mut u8", "&mut [u8]", "Box<[u8]", "Vec<u8,"];
    let Some(node) = ty.bare()? else { return Ok(false) };
    if node.language()? == Language::Rust {
        let is_named =
            |name: &str| IN_RUST.iter().any(|start| name.trim_start_matches("alloc::boxed::").starts_with(start));
        return Ok(is_void_pointer(ty)? || node.name().is_some_and(is_named));
    }
    let Kind::Pointer(target) = ty.kind()? else { return Ok(false) };
    let is_byte = matches!(target.kind()?, Kind::Scalar(_) | Kind::Enum(_)) && target.size()? == Some(1);
    Ok((is_byte || is_void_pointer(ty)?) && target.0.map(Node::tag) != Some(dw::DW_TAG_const_type))
}
