//! Digests of the types that a patch adds, for when only one version of it is at hand at a time.

use super::body::Body;
use super::locals::pointee;
use super::model::{Kind, Signature, TOO_DEEP, Type};
use super::record::{Role, template_arguments};
use super::spell::qualified_name;
use super::vtables::slots;
use crate::dwarf::{DebugInfo, Entity, Language, MAX_DEPTH, Node};
use crate::plan::{Digest, digest, fingerprint};
use anyhow::{Result, bail};
use rustc_hash::FxHashSet;
use std::collections::BTreeSet;

/// Equal across builds and compilers if the variable, and all it points to, is laid out the same.
pub fn layout_digest(info: &DebugInfo, variable: &Entity) -> Result<Digest> {
    let (texts, _) = describe(info, variable)?;
    Ok(digest(texts.iter().map(String::as_bytes)))
}

/// The enumerators of C and C++, which that digest leaves out because more may be appended.
pub fn enumerators_of(info: &DebugInfo, variable: &Entity) -> Result<Vec<(String, i128)>> {
    Ok(describe(info, variable)?.1.enumerators)
}

fn describe<'a>(info: &'a DebugInfo, variable: &Entity) -> Result<(Vec<String>, Describer<'a>)> {
    info.naming_file(|| {
        let mut describer = Describer::default();
        let own = describer.mention(Type::of(info.node(variable.die)?)?)?;
        // A set, because how often DWARF repeats a type varies from build to build.
        let mut reached = BTreeSet::new();
        while let Some(ty) = describer.pending.pop() {
            reached.insert(describer.define(ty)?);
        }
        Ok(([own].into_iter().chain(reached).collect(), describer))
    })
}

/// The name and fingerprint of each record that `functions` use through a pointer and that the files of the `replaced`
/// ones lack. In C and C++, any `void *` of the module may come to point to one.
pub fn added_records(
    (old, replaced): (&DebugInfo, &[Entity]),
    (new, functions): (&DebugInfo, &[Entity]),
) -> Result<Vec<(String, u64)>> {
    let homes =
        replaced.iter().map(|function| old.node(function.die)?.source_unit()).collect::<Result<BTreeSet<_>>>()?;
    let (mut describer, mut bodies, mut found) = (Describer::default(), FxHashSet::default(), Vec::new());
    for function in functions {
        let function = new.node(function.die)?;
        if function.origin()?.language()? == Language::Rust {
            continue;
        }
        for local in Body::without(function, &mut bodies)?.locals.into_iter().filter(|local| local.name != "this") {
            if let (ty, true) = pointee(local.ty)? {
                describer.mention(ty)?;
            }
        }
        while let Some(ty) = describer.pending.pop() {
            let (Kind::Record(record), Some(namer)) = (ty.kind()?, ty.namer()?) else { continue };
            let is_old =
                |&unit: &_| old.types_named_in(unit, namer.name().unwrap_or_default()).is_ok_and(|it| !it.is_empty());
            if record.is_defined() && !homes.iter().any(is_old) {
                found.push((qualified_name(namer)?, fingerprint(describer.define(ty)?.as_bytes())));
            }
        }
    }
    Ok(found)
}

#[derive(Default)]
struct Describer<'a> {
    pending: Vec<Type<'a>>,
    seen: FxHashSet<Node<'a>>,
    enumerators: Vec<(String, i128)>,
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
            Kind::Enum(enumeration) if enumeration.0.language()? == Language::Rust => {
                text = format!("{} {:?}", enumeration.scalar()?.size, enumeration.enumerators()?)
            }
            Kind::Enum(enumeration) => {
                text = enumeration.scalar()?.size.to_string();
                self.enumerators
                    .extend(enumeration.enumerators()?.into_iter().map(|(name, value)| (name.into(), value)));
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
                for (slot, method) in slots(&layout) {
                    text += &format!(" {slot} {:?} {}", method.name(), self.mention(Type::at(method))?);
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
