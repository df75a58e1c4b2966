//! Finds the old type that a new one stands for, where no signature or variable pairs them.
//!
//! C lets every file have its own `struct state`, so a name alone does not decide.

use super::graph::Graph;
use super::locals::pointee;
use super::model::{Kind, Type};
use super::record::Record;
use crate::dwarf::{DebugInfo, Language, MAX_DEPTH, Node, UNNAMED, UnitId};
use anyhow::Result;
use gimli::constants as dw;
use rustc_hash::{FxHashMap, FxHashSet};
use std::path::Path;
use std::rc::Rc;

/// Definitions by the side that has them and their qualified name, one for each place in the source.
pub(super) type Definitions<'a> = FxHashMap<(*const DebugInfo, Vec<&'a str>, &'a str), Rc<[Type<'a>]>>;

/// Where in the old program some new code belongs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Home<'a> {
    /// The unit of the function that it replaces or serves.
    pub unit: UnitId,
    /// Whether the new code is from another file, which then holds copies of the types it needs.
    pub is_part: bool,
    /// The names of the old and the new crate, in Rust.
    pub crates: Option<(&'a str, &'a str)>,
}

/// The old type with the name of `new`, if there is one and it is related.
pub(super) fn by_name<'a>(
    graph: &mut Graph<'a>,
    old: &'a DebugInfo,
    home: Home<'a>,
    new: Type<'a>,
) -> Result<Option<Type<'a>>> {
    let Some((namer, name)) = new.namer()?.and_then(|namer| Some((namer, namer.name()?))) else { return Ok(None) };
    let mut scope = namer.scope()?;
    if let (Some((old_crate, new_crate)), Some(first)) = (home.crates, scope.first_mut())
        && *first == new_crate
    {
        *first = old_crate;
    }
    let nearby = matching(old.types_named_in(home.unit, name)?, &scope)?;
    if let Some(found) = closest(graph, &nearby, new)? {
        // A part may have helpers with types of their own, named like any in the file it fixes.
        let is_namesake = home.is_part && !look_related(found, new)? && !same_size(found, new)?;
        return Ok((!is_namesake).then_some(found));
    }
    let is_unique = !home.is_part && has_one_definition(namer, &scope)?;
    let mut related = Vec::new();
    for &candidate in everywhere(graph, old, scope, name)?.iter() {
        let may_be_copy = home.is_part || in_header(new)?;
        if is_unique || same_file(candidate, new)? || may_be_copy && look_related(candidate, new)? {
            related.push(candidate);
        }
    }
    closest(graph, &related, new)
}

/// What the old program meant by a typedef that `new` is written with, under all pointers and arrays.
pub(super) fn by_typedef<'a>(old: &'a DebugInfo, home: Home, new: Type<'a>) -> Result<Option<Type<'a>>> {
    let mut next = new.0;
    for _ in 0..MAX_DEPTH {
        let Some(node) =
            next.filter(|node| !matches!(node.tag(), dw::DW_TAG_enumeration_type | dw::DW_TAG_subroutine_type))
        else {
            break;
        };
        if let Some(name) = node.name().filter(|_| node.tag() == dw::DW_TAG_typedef) {
            if is_from_library(node)? {
                break;
            }
            for namesake in old.types_named_in(home.unit, name)? {
                if namesake.tag() == dw::DW_TAG_typedef && namesake.scope()? == node.scope()? {
                    let (meant, _) = pointee(Type::at(namesake))?;
                    return Ok(is_comparable(meant)?.then_some(meant));
                }
            }
        }
        next = node.follow(dw::DW_AT_type)?;
    }
    Ok(None)
}

/// The definitions to compare for a pair of which one or both are mere declarations.
pub(super) fn of_declaration<'a>(
    graph: &mut Graph<'a>,
    old: Record<'a>,
    new: Record<'a>,
) -> Result<Option<(Type<'a>, Type<'a>)>> {
    // A template's definition is needed for its arguments.
    if is_from_library(new.0)? && !new.0.name().is_some_and(|name| name.contains('<') && !name.starts_with("basic_")) {
        return Ok(None);
    }
    let Some(new) = sole_definition(graph, new)? else { return Ok(None) };
    let mut related = Vec::new();
    for &candidate in definitions(graph, old)?.iter() {
        if same_file(candidate, new)? || look_related(candidate, new)? {
            related.push(candidate);
        }
    }
    Ok(closest(graph, &related, new)?.map(|old| (old, new)))
}

/// With several, nothing says which is meant; but code that knows none of them cannot misread one.
pub(super) fn sole_definition<'a>(graph: &mut Graph<'a>, record: Record<'a>) -> Result<Option<Type<'a>>> {
    Ok(match definitions(graph, record)?[..] {
        [only] => Some(only),
        [first, ..] if has_one_definition(record.0, &record.0.scope()?)? => Some(first),
        _ => None,
    })
}

/// The nameless old enum that shares an enumerator with the nameless `new`.
pub(super) fn by_enumerator<'a>(old: &'a DebugInfo, home: Home, new: Type<'a>) -> Result<Option<Type<'a>>> {
    let Kind::Enum(enumeration) = new.kind()? else { return Ok(None) };
    let names = FxHashSet::from_iter(part_names(new)?);
    for node in old.types_named_in(home.unit, UNNAMED)? {
        if part_names(Type::at(node))?.iter().any(|name| names.contains(name))
            && node.scope()? == enumeration.0.scope()?
        {
            return Ok(Some(Type::at(node)));
        }
    }
    Ok(None)
}

fn definitions<'a>(graph: &mut Graph<'a>, record: Record<'a>) -> Result<Rc<[Type<'a>]>> {
    if record.is_defined() { Ok([Type::at(record.0)].into()) } else { definitions_in(graph, record.0.info(), record) }
}

/// The definitions that one side has for the name of `record`, which may be from the other.
pub(super) fn definitions_in<'a>(
    graph: &mut Graph<'a>,
    info: &'a DebugInfo,
    record: Record<'a>,
) -> Result<Rc<[Type<'a>]>> {
    record.0.name().map_or(Ok([].into()), |name| everywhere(graph, info, record.0.scope()?, name))
}

fn everywhere<'a>(
    graph: &mut Graph<'a>,
    info: &'a DebugInfo,
    scope: Vec<&'a str>,
    name: &'a str,
) -> Result<Rc<[Type<'a>]>> {
    let key = (std::ptr::from_ref(info), scope, name);
    if let Some(known) = graph.definitions.get(&key) {
        return Ok(known.clone());
    }
    let mut seen = FxHashSet::default();
    let mut distinct = Vec::new();
    for ty in matching(info.types_named(name)?, &key.1)? {
        let line = ty.namer()?.and_then(|namer| namer.number(dw::DW_AT_decl_line));
        if seen.insert((line, ty.size()?, part_names(ty)?)) {
            distinct.push(ty);
        }
    }
    Ok(graph.definitions.entry(key).or_insert(distinct.into()).clone())
}

/// Those of `nodes` that give their name to a defined record or enum in `scope`.
fn matching<'a>(nodes: Vec<Node<'a>>, scope: &[&str]) -> Result<Vec<Type<'a>>> {
    let (mut found, mut seen) = (Vec::new(), FxHashSet::default());
    for node in nodes {
        let ty = Type::at(node);
        if is_definition(ty)? && ty.label()? == node.source_name()? && node.scope()? == scope && seen.insert(ty.bare()?)
        {
            found.push(ty);
        }
    }
    Ok(found)
}

pub(super) fn is_definition(ty: Type) -> Result<bool> {
    Ok(match ty.kind()? {
        Kind::Record(record) => record.is_defined(),
        Kind::Enum(enumeration) => !enumeration.0.flag(dw::DW_AT_declaration),
        _ => false,
    })
}

/// Whether `ty` says what an object is, as `void` does not.
pub(super) fn is_comparable(ty: Type) -> Result<bool> {
    Ok(is_definition(ty)? || matches!(ty.kind()?, Kind::Scalar(_) | Kind::Record(_)))
}

/// Such as the struct of `typedef struct {...} *handle`.
pub(super) fn is_nameless(ty: Type) -> Result<bool> {
    Ok(is_definition(ty)? && ty.label()?.is_none())
}

/// Of several candidates, those from the same file; of those, one that agrees, or else the first.
pub(super) fn closest<'a>(graph: &mut Graph<'a>, candidates: &[Type<'a>], new: Type<'a>) -> Result<Option<Type<'a>>> {
    let is_enum = |ty: Type| ty.kind().map(|kind| matches!(kind, Kind::Enum(_)));
    let mut alike = Vec::new();
    for &candidate in candidates {
        // rustc describes an enum as a struct once a variant has data.
        if is_enum(candidate)? == is_enum(new)? || new.bare()?.map(Node::language).transpose()? == Some(Language::Rust)
        {
            alike.push((candidates.len() > 1 && same_file(candidate, new)?, candidate));
        }
    }
    let any_from_same_file = alike.iter().any(|&(same_file, _)| same_file);
    alike.retain(|&(same_file, _)| same_file == any_from_same_file);
    for &(_, candidate) in alike.iter().filter(|_| alike.len() > 1) {
        let pair = graph.pair(candidate, new)?;
        if graph.examine(pair)?.difference.is_none() {
            return Ok(Some(candidate));
        }
    }
    Ok(alike.first().map(|&(_, candidate)| candidate))
}

/// C++ and Rust give a name one meaning in the whole program, outside anonymous namespaces.
fn has_one_definition(node: Node, scope: &[&str]) -> Result<bool> {
    Ok(matches!(node.language()?, Language::Cpp | Language::Rust) && !scope.contains(&UNNAMED))
}

/// The last part of a path: two builds need not share a folder.
pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn source_file(ty: Type) -> Result<Option<String>> {
    Ok(ty.bare()?.map(Node::place).transpose()?.flatten().map(|place| place.file))
}

/// By the last two parts of the paths, where both are relative and have two.
fn same_file(old: Type, new: Type) -> Result<bool> {
    let (Some(old), Some(new)) = (source_file(old)?, source_file(new)?) else { return Ok(false) };
    let depth = if old.starts_with(['/', '.']) || new.starts_with(['/', '.']) { 1 } else { 2 };
    Ok(old.rsplit('/').zip(new.rsplit('/')).take(depth).all(|(old, new)| old == new))
}

/// A header may have been copied or renamed for the patch.
fn in_header(ty: Type) -> Result<bool> {
    let file = source_file(ty)?.unwrap_or_default();
    Ok(Path::new(&file).extension().is_some_and(|extension| extension.to_string_lossy().starts_with('h')))
}

fn same_size(old: Type, new: Type) -> Result<bool> {
    Ok(old.size()? == new.size()?)
}

fn part_names(ty: Type<'_>) -> Result<Vec<&str>> {
    Ok(match ty.kind()? {
        Kind::Record(record) => {
            let layout = record.layout()?;
            layout.fields.iter().map(|field| field.name).chain(layout.variants.iter().map(|v| v.name)).collect()
        }
        Kind::Enum(enumeration) => enumeration.enumerators()?.into_iter().map(|(name, _)| name).collect(),
        _ => Vec::new(),
    })
}

/// Whether at least half of the smaller one's fields or enumerators are in the other.
pub(super) fn look_related(old: Type, new: Type) -> Result<bool> {
    let (old, new) = (FxHashSet::from_iter(part_names(old)?), part_names(new)?);
    Ok(2 * new.iter().filter(|name| old.contains(*name)).count() >= old.len().min(new.len()))
}

/// The types of the C and C++ libraries change only with their arguments, which are compared themselves.
pub(super) fn is_from_library(node: Node) -> Result<bool> {
    let outermost = node.scope()?.first().copied().or(node.name()).unwrap_or_default();
    Ok(outermost == "std" || outermost.starts_with("__") || outermost.starts_with("_IO_"))
}
