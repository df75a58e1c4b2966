//! Rust's `TypeId`s, which change with a crate's version and its `-C metadata`.
//!
//! A live `dyn Any` gets its id from a function, which a rebuild replaces like any other. That leaves two ways for an
//! old id to meet a new one: it is stored, or its function stays.

use super::Touched;
use super::body::Body;
use super::reach::{Reach, RootRole, Source};
use super::rust::is_standard;
use super::spell::qualified_name;
use crate::dwarf::{DebugInfo, Entity, Language, Node};
use crate::refusal::{Rule, Violation};
use anyhow::Result;
use rustc_hash::FxHashSet;

pub(super) fn violation(reach: &Reach, touched: &Touched) -> Result<Option<Violation>> {
    let (is_stored, mut seen) = (is_stored(reach)?, FxHashSet::default());
    let mut origins = FxHashSet::default();
    for root in reach.roots.iter().filter(|root| matches!(root.role, RootRole::Replaced | RootRole::Added)) {
        if root.new.language()? != Language::Rust {
            continue;
        }
        for function in Body::without(root.new, &mut origins)?.functions {
            let Some((name, ty)) = identified(function)?.filter(|&(name, _)| seen.insert(name)) else { continue };
            let getter = format!("type_id<{ty}>");
            if !(is_rehashed(reach, &getter)? || is_rehashed(reach, name)?) {
                continue;
            }
            let consequence = if is_stored {
                "The process stores ids, which the new ones would not match."
            } else if stays(reach, touched, &getter, ty)? {
                "Live `dyn Any` values would keep the old id, so downcasts of them would fail."
            } else {
                continue;
            };
            let violation = Violation::new(Rule::Layout, ty, format!("changes the TypeId of `{ty}`"))
                .because(consequence)
                .advise("Build it with the version number and the `-C metadata` of the running crate, or restart the process.");
            return Ok(Some(violation));
        }
    }
    Ok(None)
}

/// The name of a function such as `TypeId::of::<T>` or `is::<T>`, and `T`, unless that is all the standard library's.
fn identified(function: Node<'_>) -> Result<Option<(&str, &str)>> {
    let Some(name) = function.source_name()? else { return Ok(None) };
    let Some((base, ty)) = name.strip_suffix('>').and_then(|name| name.split_once('<')) else { return Ok(None) };
    // Every error type has a `type_id` in its vtable, whose result nothing outside `core` can keep.
    let is_getter = match base {
        "of" | "type_id" => function.scope()?.starts_with(&["core", "any"]),
        "is" => function.scope()?.starts_with(&["core"]),
        _ => false,
    };
    Ok((is_getter && own_paths(ty).next().is_some()).then_some((name, ty)))
}

fn own_paths(ty: &str) -> impl Iterator<Item = &str> {
    let words = ty.split(|it: char| !it.is_alphanumeric() && !matches!(it, '_' | ':'));
    words.filter(|word| word.contains("::") && !word.starts_with(':') && !is_standard(word))
}

/// The hash in an instance's symbol comes from the same crate ids as the `TypeId` of its argument.
fn is_rehashed(reach: &Reach, name: &str) -> Result<bool> {
    let symbols = |info: &DebugInfo| -> Result<FxHashSet<_>> {
        Ok(info.functions_named(name)?.into_iter().filter_map(|function| function.linkage_name).collect())
    };
    let (old, new) = (symbols(reach.old)?, symbols(reach.new)?);
    Ok(!old.is_empty() && !new.is_empty() && old.is_disjoint(&new))
}

/// Whether new code reaches an id in a variable, a field or a container, rather than only in its own locals.
fn is_stored(reach: &Reach) -> Result<bool> {
    for pair in &reach.order {
        let is_kept = |&(source, _): &(Source, _)| match source {
            Source::Pair(_) => true,
            Source::Root(root) => reach.roots[root].role == RootRole::Variable,
        };
        if let Some(node) = reach.graph.pairs[*pair].new.bare()?.filter(|node| node.name() == Some("TypeId"))
            && qualified_name(node)? == "core::any::TypeId"
            && reach.sources[pair].iter().any(is_kept)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// An instance is also rehashed with the crate that makes it, so only for a type of that crate is the id sure to differ.
fn stays(reach: &Reach, touched: &Touched, getter: &str, ty: &str) -> Result<bool> {
    let is_replaced = |function: &Entity| touched.functions.iter().any(|(old, _)| old.entry == function.entry);
    let is_patched = |path: &str| {
        let name = path.split("::").next();
        touched.functions.iter().any(|(old, _)| old.scope.first().map(String::as_str) == name)
    };
    let getters = reach.old.functions_named(getter)?;
    Ok(own_paths(ty).any(is_patched)
        && getters.iter().any(|function| function.entry.is_some() && !is_replaced(function)))
}
