//! A digest of a variable's type, for when only one version of it is at hand at a time.

use super::model::{Kind, Signature, TOO_DEEP, Type};
use super::record::{Role, template_arguments};
use crate::dwarf::{DebugInfo, Entity, MAX_DEPTH, Node};
use crate::plan::{Digest, digest};
use anyhow::{Result, bail};
use rustc_hash::FxHashSet;
use std::collections::BTreeSet;

/// Equal across builds and compilers if the variable, and all it points to, is laid out the same.
pub fn layout_digest(info: &DebugInfo, variable: &Entity) -> Result<Digest> {
    info.naming_file(|| {
        let mut describer = Describer::default();
        let own = describer.mention(Type::of(info.node(variable.die)?)?)?;
        // A set, because how often DWARF repeats a type varies from build to build.
        let mut reached = BTreeSet::new();
        while let Some(ty) = describer.pending.pop() {
            reached.insert(describer.define(ty)?);
        }
        Ok(digest([&own].into_iter().chain(&reached).map(String::as_bytes)))
    })
}

#[derive(Default)]
struct Describer<'a> {
    pending: Vec<Type<'a>>,
    seen: FxHashSet<Node<'a>>,
}

impl<'a> Describer<'a> {
    /// Describes a type as far as the next record, enum or function, which is left for later.
    fn mention(&mut self, mut ty: Type<'a>) -> Result<String> {
        let mut text = String::new();
        for _ in 0..MAX_DEPTH {
            let (step, next) = match ty.kind()? {
                Kind::Pointer(target) => ("*".into(), target),
                Kind::MemberPointer(target) => ("::*".into(), target),
                Kind::Array(array) => (format!("{:?}", array.counts), array.element),
                Kind::Scalar(scalar) => return Ok(format!("{text}{scalar:?};")),
                Kind::Void | Kind::Other(_) => return Ok(text + ";"),
                Kind::Record(_) | Kind::Enum(_) | Kind::Function(_) => {
                    if ty.bare()?.is_some_and(|node| self.seen.insert(node)) {
                        self.pending.push(ty);
                    }
                    return Ok(text + "{};");
                }
            };
            text += &step;
            ty = next;
        }
        bail!(TOO_DEEP)
    }

    fn define(&mut self, ty: Type<'a>) -> Result<String> {
        let mut text = String::new();
        match ty.kind()? {
            Kind::Enum(enumeration) => {
                text = format!("{} {:?}", enumeration.scalar()?.size, enumeration.enumerators()?)
            }
            Kind::Function(function) => {
                for ty in Signature::of(function)?.types() {
                    text += &self.mention(ty)?;
                }
            }
            Kind::Record(record) if record.is_defined() => {
                let layout = record.layout()?;
                text = record.size().to_string();
                for field in layout.fields.iter().filter(|field| field.role != Role::VtablePointer) {
                    let ty = self.mention(field.ty)?;
                    text += &format!(" {} {} {:?} {ty}", field.name, field.bit_offset, field.bit_size);
                }
                for variant in &layout.variants {
                    text += &format!(" {} {:?} {}", variant.name, variant.discriminant, self.mention(variant.ty)?);
                }
                for (_, argument) in template_arguments(record.0)? {
                    text += &self.mention(argument)?;
                }
            }
            _ => {}
        }
        Ok(text)
    }
}
