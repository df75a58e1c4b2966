//! Pairs the types of a new function's locals with the old program's.

use super::body::{Body, Local};
use super::counterpart::{self, Home, is_definition};
use super::graph::{Link, Via};
use super::model::{Kind, Signature, TOO_DEEP, Type};
use super::reach::{Reach, Root};
use super::record::template_arguments;
use super::spell::qualified_name;
use crate::dwarf::{MAX_DEPTH, Node};
use anyhow::{Result, bail};
use rustc_hash::FxHashMap;

impl<'a> Reach<'a> {
    /// A local may change its type freely, so it is its type that is paired, and by name.
    pub fn add_locals(&mut self, root: &mut Root<'a>, home: Home<'a>) -> Result<()> {
        let mut old_locals = None;
        for local in Body::without(root.new, &mut self.bodies)?.locals {
            let via = Via::new(local.name, local.ty);
            if self.seek(via, home, &mut root.links)? {
                continue;
            }
            let Some(old) = root.old else { continue };
            if old_locals.is_none() {
                old_locals = Some(locals_by_name(old)?);
            }
            let namesakes = old_locals.as_ref().and_then(|locals| locals.get(&local_key(local).ok()?));
            self.pair_by_variable(namesakes.map_or(&[], Vec::as_slice), via, root)?;
        }
        Ok(())
    }

    /// A type with no name, or a new one, may still be what the same variable pointed to before.
    fn pair_by_variable(&mut self, namesakes: &[Type<'a>], via: Via<'a>, root: &mut Root<'a>) -> Result<()> {
        let (new, through_pointer) = pointee(via.ty)?;
        let mut candidates = Vec::new();
        for &namesake in namesakes.iter().filter(|_| through_pointer) {
            let (old, _) = pointee(namesake)?;
            let is_gone = match old.label()? {
                Some(name) => self.new.types_named_in(root.new.source_unit()?, name)?.is_empty() && !name.contains('<'),
                None => new.label()?.is_none(),
            };
            if is_gone && is_definition(old)? && counterpart::look_related(old, new)? {
                candidates.push(old);
            }
        }
        if let Some(old) = counterpart::closest(&mut self.graph, &candidates, new)? {
            root.links.push(Link { to: self.graph.pair(old, new)?, via: Via { through_pointer, ..via } });
        }
        Ok(())
    }

    /// Links to the old types that `via.ty` is or is made of. False if it is a record or enum that
    /// the old program does not have.
    pub fn seek(&mut self, via: Via<'a>, home: Home<'a>, links: &mut Vec<Link<'a>>) -> Result<bool> {
        let (first, _) = pointee(via.ty)?;
        let mut is_known = !is_definition(first)? || first.label()?.is_some();
        let mut pending = vec![first];
        while let Some(ty) = pending.pop() {
            let (mut ty, _) = pointee(ty)?;
            if !ty.bare()?.is_some_and(|node| self.sought.insert((node, home))) {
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
