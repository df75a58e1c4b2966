//! Pairs the types of a new function's locals with the old program's.

use super::body::{Body, Local};
use super::counterpart::{self, Home, is_comparable, is_definition, is_from_library, is_nameless};
use super::graph::{Link, Via};
use super::instances::of_one_template;
use super::model::{Kind, Signature, TOO_DEEP, Type};
use super::reach::{Reach, Root};
use super::record::template_arguments;
use super::rust::is_standard;
use super::spell::qualified_name;
use super::untyped::leads_to_void;
use crate::dwarf::{MAX_DEPTH, Node};
use anyhow::{Result, bail};
use rustc_hash::{FxHashMap, FxHashSet};

impl<'a> Reach<'a> {
    /// A local may change its type freely, so it is its type that is paired, and by name.
    pub fn add_locals(&mut self, root: &mut Root<'a>, home: Home<'a>) -> Result<()> {
        let mut old_locals = None;
        let locals = Body::without(root.new, &mut self.bodies)?.locals;
        let casts = Casts::among(&locals, self.uses_void_pointer)?;
        for local in locals {
            let (via, (new, through_pointer)) = (Via::new(local.name, local.ty), pointee(local.ty)?);
            let is_known = self.seek(via, home, &mut root.links)?;
            if !through_pointer || !is_comparable(new)? {
                continue;
            }
            let may_be_cast = casts.may_yield(local)?;
            let mut old = None;
            if may_be_cast || is_nameless(new)? {
                old = counterpart::by_typedef(self.old, home, local.ty)?;
            }
            let may_be_other_instance = may_be_cast && new.label()?.is_some_and(|name| name.contains('<'));
            if let Some(function) = root.old.filter(|_| old.is_none() && (!is_known || may_be_other_instance)) {
                if old_locals.is_none() {
                    old_locals = Some(locals_by_name(function)?);
                }
                let namesakes = old_locals.as_ref().and_then(|locals| locals.get(&local_key(local).ok()?));
                old = self.by_variable(namesakes.map_or(&[], Vec::as_slice), local, is_known, may_be_cast)?;
            }
            if let Some(old) = old {
                root.links.push(Link { to: self.graph.pair(old, new)?, via: Via { through_pointer, ..via } });
            }
        }
        Ok(())
    }

    /// A type with no name, a new one, or another instance of a template may still be what the same variable pointed to.
    fn by_variable(
        &mut self,
        namesakes: &[Type<'a>],
        local: Local<'a>,
        is_known: bool,
        may_be_cast: bool,
    ) -> Result<Option<Type<'a>>> {
        let (new, _) = pointee(local.ty)?;
        let mut candidates = Vec::new();
        for &namesake in namesakes {
            let (old, _) = pointee(namesake)?;
            let is_meant = match old.label()? {
                // One of several variables of this name is as it was.
                name if is_known && name == new.label()? => return Ok(None),
                Some(name) if name.contains('<') => may_be_cast && of_one_template(old, new)?.is_some(),
                _ if is_known || !is_definition(old)? => false,
                Some(name) => self.new.types_named_in(local.function.source_unit()?, name)?.is_empty(),
                None => new.label()?.is_none(),
            };
            if is_meant && counterpart::look_related(old, new)? {
                candidates.push(old);
            }
        }
        counterpart::closest(&mut self.graph, &candidates, new)
    }

    /// Links to the old types that `via.ty` is or is made of. False if it is a record or enum that
    /// the old program does not have.
    pub fn seek(&mut self, via: Via<'a>, home: Home<'a>, links: &mut Vec<Link<'a>>) -> Result<bool> {
        let (first, _) = pointee(via.ty)?;
        let mut is_known = !is_definition(first)? || first.label()?.is_some();
        let mut pending = vec![first];
        while let Some(ty) = pending.pop() {
            let (mut ty, _) = pointee(ty)?;
            if !ty.namer()?.or(ty.bare()?).is_some_and(|node| self.sought.insert((node, home))) {
                continue;
            }
            match ty.kind()? {
                Kind::Function(function) => pending.extend(Signature::of(function)?.types()),
                Kind::Record(record) if !record.is_defined() => {
                    match counterpart::sole_definition(&mut self.graph, record)? {
                        Some(defined) => ty = defined,
                        None => continue,
                    }
                }
                _ => {}
            }
            if !is_definition(ty)? {
                continue;
            }
            if let Some(old) = counterpart::by_name(&mut self.graph, self.old, home, ty)? {
                links.push(Link { to: self.graph.pair(old, ty)?, via });
                continue;
            }
            is_known &= ty != first;
            if let Kind::Record(record) = ty.kind()? {
                let layout = record.layout()?;
                pending.extend(layout.fields.iter().map(|field| field.ty));
                pending.extend(layout.variants.iter().map(|variant| variant.ty));
                pending.extend(template_arguments(record.0)?.into_iter().map(|(_, ty)| ty));
            }
        }
        Ok(is_known)
    }
}

/// Which of a function's pointers may have come from a `void *`.
struct Casts<'a> {
    /// The program's own functions in the code, if it has a `void *` at hand.
    with_source: FxHashSet<Node<'a>>,
    /// The types of the variables that are no pointers: a pointer to such a type is taken to lead to one of them.
    held: FxHashSet<Option<&'a str>>,
}

impl<'a> Casts<'a> {
    /// `is_global` says that a variable with a `void *` is in use, by whichever function.
    fn among(locals: &[Local<'a>], is_global: bool) -> Result<Self> {
        let mut casts = Self { with_source: FxHashSet::default(), held: FxHashSet::default() };
        let mut has_source = is_global;
        for local in locals {
            // The library's containers have such pointers for their own use.
            if is_from_library(local.function)? || local.function.scope()?.first().is_some_and(|it| is_standard(it)) {
                continue;
            }
            has_source = has_source || leads_to_void(local.ty)?;
            casts.with_source.insert(local.function);
            // A result or a single number is as likely to be a copy of what a pointer leads to.
            let is_object = !local.name.is_empty() && !matches!(local.ty.kind()?, Kind::Scalar(_));
            if is_object && let (ty, false) = pointee(local.ty)? {
                casts.held.insert(written_name(ty)?);
            }
        }
        casts.with_source.retain(|_| has_source);
        Ok(casts)
    }

    fn may_yield(&self, local: Local<'a>) -> Result<bool> {
        Ok(self.with_source.contains(&local.function) && !self.held.contains(&written_name(pointee(local.ty)?.0)?))
    }
}

/// A scalar goes by its typedef, since most functions hold some `long`.
fn written_name(ty: Type<'_>) -> Result<Option<&str>> {
    let mut typedef = None;
    ty.peel(|node| typedef = typedef.or(node.name()))?;
    if matches!(ty.kind()?, Kind::Scalar(_)) { Ok(typedef) } else { ty.label() }
}

/// What is left under all pointers and arrays, and whether there was a pointer.
pub(super) fn pointee(ty: Type<'_>) -> Result<(Type<'_>, bool)> {
    let (mut ty, mut through_pointer) = (ty, false);
    for _ in 0..MAX_DEPTH {
        match ty.kind()? {
            Kind::Pointer(target) => (ty, through_pointer) = (target, true),
            Kind::Array(array) => ty = array.element,
            _ => return Ok((ty, through_pointer)),
        }
    }
    bail!(TOO_DEEP)
}

fn local_key(local: Local<'_>) -> Result<(String, &str)> {
    Ok((qualified_name(local.function)?, local.name))
}

fn locals_by_name(function: Node<'_>) -> Result<FxHashMap<(String, &str), Vec<Type<'_>>>> {
    let mut locals: FxHashMap<_, Vec<_>> = FxHashMap::default();
    for local in Body::of(function)?.locals {
        if pointee(local.ty)?.1 {
            locals.entry(local_key(local)?).or_default().push(local.ty);
        }
    }
    Ok(locals)
}
